"""Finds the memory behind a tensor that `torch.vmap` has wrapped, which shows the shape and strides of one example."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..compat.private import get_unwrapped, is_batched, transform_level
from ..errors import UnbatchedWriteError, WrapperTensorError, explained


def whole_batch(value: Any) -> Any:
    """The tensor inside all the wrappers of `vmap`. Any other value stays."""
    while is_example(value):
        value = get_unwrapped(value)
    return value


def is_example(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_batched(value)


def check_writes_are_batched(kernel: str, tensors: Mapping[str, torch.Tensor], writes: Collection[str]) -> None:
    """Raises UnbatchedWriteError if the examples of some `vmap` would all write the same operand."""
    levels = {name: _levels(tensor) for name, tensor in tensors.items()}
    for written in writes:
        if other := next((name for name in tensors if not levels[name] <= levels[written]), None):
            cause = (
                f"`{kernel}` writes `{written}`, which is not batched by the `vmap` that batches `{other}`. "
                "Each example would overwrite the result of the one before."
            )
            remedy = (
                "Allocate it from a tensor that each `vmap` batches, with `torch.empty_like(x)` or `x.new_empty()`."
            )
            raise UnbatchedWriteError(explained(cause, remedy))


def address_error(location: str | None = None) -> WrapperTensorError:
    cause = "The `data_ptr()` of a tensor that `vmap` has batched is another number for each example."
    return WrapperTensorError(explained(cause, "Only add an offset to it, and pass it to a kernel.", location))


def refuse_address_of_example(tensor: Any, location: str | None = None) -> None:
    """For code that needs the value of its address."""
    if is_example(tensor):
        raise address_error(location)


def _levels(tensor: torch.Tensor) -> set[int]:
    return {transform_level(tensor), *_levels(get_unwrapped(tensor))} if is_batched(tensor) else set()
