"""Scratch memory, which a kernel needs to make descriptors on the device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch.accelerator import current_accelerator

from ..compat.private import NullAllocator, triton_allocator


def from_allocator(size: int, alignment: int, stream: int | None) -> Any:
    """Calls the allocator that `triton.set_allocator` has set."""
    return triton_allocator.get()(size, alignment, stream)


def from_torch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    """Allocates from torch, in place of an allocator that the traced code has set.

    In eager an allocator stays set, so this one sets itself if there is none.
    """
    if isinstance(triton_allocator.get(), NullAllocator):
        triton.set_allocator(from_torch)
    memory = torch.empty(size + alignment, dtype=torch.int8, device=current_accelerator())
    skipped = -memory.data_ptr() % alignment
    return memory[skipped:] if skipped else memory


@contextlib.contextmanager
def use_torch_allocator() -> Iterator[None]:
    previous = triton_allocator.get()
    triton.set_allocator(from_torch)
    try:
        yield
    finally:
        if not isinstance(previous, NullAllocator):
            triton.set_allocator(previous)
