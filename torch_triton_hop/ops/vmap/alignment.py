"""Aligns each example of a tensor that was allocated under `vmap`, as a loop's own allocations would be.

Triton lays out a kernel's values by the alignment of its pointers, and the layout decides the order of its sums.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, mb_unwrap_functional_tensor

from ...analysis.accesses import Accesses
from ...description.launch import Launch
from ...errors import BatchLayoutError, explained
from ..bases import find_base
from ..strides import is_whole
from .batch import Batch, hint, holds
from .layout import depends_on_alignment, is_accessed

ALIGNMENT = 16


@contextlib.contextmanager
def aligned_for_kernel(
    launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]
) -> Iterator[dict[str, Batch]]:
    """Gives the batches, with some of them moved to a copy of their storage that has a gap after each example."""
    moved, written = dict(batches), []
    for sharers in plan_padding(launch, batches, accesses):
        rows = _rows(batches[sharers[0]])
        count = ALIGNMENT // rows.element_size()
        gap = (rows.shape[1] // count + 1) * count - rows.shape[1]  # never 0, which export would make a guard of
        padded = torch.nn.functional.pad(rows, (0, gap))
        moved |= {name: _view_in(padded, batches[name]) for name in sharers}
        if not set(sharers).isdisjoint(launch.description.writes):
            written.append((rows, padded))
    yield moved
    for rows, padded in written:
        rows.copy_(padded[:, : rows.shape[1]])


def plan_padding(launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]) -> list[list[str]]:
    """The operands to move, grouped by their storage. Raises BatchLayoutError."""
    groups: list[list[str]] = []
    for name, batch in batches.items():
        sharers = [each for each in batches if batches[each].shares_storage(batch)]
        if sharers in groups or not _row_dims(batch) or any(batches[each].is_allocated_interleaved for each in sharers):
            continue
        matters = name in launch.descriptors or depends_on_alignment(accesses())
        if matters and is_accessed(launch, name, accesses()) and not holds(_row_bytes(batch) % ALIGNMENT == 0):
            _check_movable(launch, name, [batches[each] for each in sharers])
            groups.append(sharers)
    return groups


def _check_movable(launch: Launch, name: str, sharers: list[Batch]) -> None:
    if launch.description.sees_other_writes or not all(map(_has_a_row_for_each_example, sharers)):
        kernel = launch.description.kernel.short_name
        cause = f"Under `vmap`, the examples of `{name}` of `{kernel}` are not aligned, and no copy can stand in."
        raise BatchLayoutError(explained(cause, f"Pad each example to a multiple of {ALIGNMENT} bytes."))


def _has_a_row_for_each_example(batch: Batch) -> bool:
    tensor = batch.tensor
    if not (dims := _row_dims(batch)):
        return False
    is_nested = all(
        hint(tensor.stride(dim)) == hint(each) for dim, each in _strides(batch, tensor.stride(dims[0])).items()
    )
    stored = mb_unwrap_functional_tensor(tensor).untyped_storage().nbytes()
    return is_nested and hint(_row_count(batch) * _row_bytes(batch)) == hint(stored)


def _row_dims(batch: Batch) -> list[int]:
    """The dimensions along which a loop would allocate, innermost first."""
    dims = (dim for dim in batch.spread_dims if dim in batch.allocated and hint(batch.tensor.numel()))
    return sorted(dims, key=lambda dim: hint(batch.tensor.stride(dim)))


def _row_bytes(batch: Batch) -> Any:
    return batch.tensor.stride(_row_dims(batch)[0]) * batch.tensor.element_size()


def _row_count(batch: Batch) -> Any:
    return math.prod(batch.tensor.shape[dim] for dim in _row_dims(batch))


def _strides(batch: Batch, row: Any) -> dict[int, Any]:
    """The strides of those dimensions, for rows of this many elements."""
    dims = _row_dims(batch)
    return {dim: row * math.prod(batch.tensor.shape[each] for each in dims[:index]) for index, dim in enumerate(dims)}


def _rows(batch: Batch) -> torch.Tensor:
    """The whole storage, since a kernel may step out of a view."""
    base = next((each for each in (find_base(batch.tensor), batch.tensor._base) if each is not None), batch.tensor)
    if not (isinstance(base, FunctionalTensor) or is_whole(base)):
        length = batch.tensor.stride(_row_dims(batch)[0])
        return batch.tensor.detach().as_strided((_row_count(batch), length), (length, 1), 0)
    order = sorted(range(base.dim()), key=lambda dim: -hint(base.stride(dim)))
    return base.detach().permute(order).view(_row_count(batch), -1)  # functionalization cannot write `as_strided`


def _view_in(padded: torch.Tensor, batch: Batch) -> Batch:
    tensor = batch.tensor
    padded = padded if padded.dtype == tensor.dtype else padded.view(tensor.dtype)
    strides = dict(enumerate(tensor.stride())) | _strides(batch, padded.shape[1])
    return Batch(padded.as_strided(tensor.shape, [*strides.values()], tensor.storage_offset()), batch.dims)
