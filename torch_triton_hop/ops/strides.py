"""Questions about strides and storages that hold for real, fake and symbolic tensors alike."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..compat.private import FakeTensor, is_non_overlapping_and_dense_or_false
from .hints import hint_of


def is_strided_fake(value: Any) -> bool:
    """Whether it is a fake tensor with a storage, which a sparse one lacks."""
    return isinstance(value, FakeTensor) and value.layout is torch.strided


def has_strides(tensor: torch.Tensor, strides: Sequence[Any]) -> bool:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(statically_known_true(has == wanted) or statically_known_true(n <= 1) for n, has, wanted in dimensions)


def same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the two would be the same elements, given one storage."""
    if first.dtype != second.dtype:
        return False
    places = [(*each.shape, each.storage_offset()) for each in (first, second)]
    return statically_known_true(sym_eq(*places)) and has_strides(first, second.stride())


def owns_storage(tensor: torch.Tensor) -> bool:
    """Whether its storage holds its elements and nothing else. Symbolic sizes count with their examples, unguarded."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint_of(stride) != 0)
    spare = hint_of(tensor.untyped_storage().nbytes() - math.prod(sizes) * tensor.element_size())
    return spare is not None and spare <= 0


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether its storage is known to hold each of its elements once, and nothing else."""
    fills_storage = statically_known_true(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size())
    return fills_storage and is_non_overlapping_and_dense_or_false(tensor)


def may_overlap(tensors: Iterable[torch.Tensor]) -> bool:
    """For views of one storage: whether one starts before another has ended."""
    ranges = sorted(_byte_range(each) for each in tensors if each.numel())
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(ranges))


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.element_size(), (tensor.storage_offset() + extent) * tensor.element_size()


def allocate_like(tensor: torch.Tensor, strides: Sequence[Any]) -> torch.Tensor:
    """An uninitialized tensor with these strides, and otherwise like `tensor`.

    It keeps the storage offset, which later `as_strided` views count from.
    """
    # Not `new_empty`: on a fake tensor with a known value, that would make the garbage a known value too.
    offset, kind = tensor.storage_offset(), {"dtype": tensor.dtype, "device": tensor.device}
    if statically_known_true(offset == 0):
        return torch.empty_strided(tensor.shape, strides, **kind)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return torch.empty(offset + torch.sym_max(extent, 0), **kind).as_strided(tensor.shape, strides, offset).detach()
