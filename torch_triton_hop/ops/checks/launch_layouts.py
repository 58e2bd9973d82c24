"""Keeps a launch right in a graph that has no guards, when it is called with other tensors than it was traced with.

ATen ops adapt to strides and dtypes. A kernel has those of the trace built in, and tracing has dropped each
`.contiguous()` that had nothing to do.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...compat.private import storage_address
from ...description.launch import Description
from ...description.parameters import dtype_name
from ...errors import InputMismatchError, explained
from ...runtime.batched import whole_batch
from ..strides import is_whole

TRACE_AGAIN = "Pass inputs like the examples, or trace again with these."


def layouts_of(description: Description, arguments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The `traced` argument of the mutation op."""
    return {name: _layout(arguments[name]) for name in description.tensors}


def _layout(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "strides": list(tensor.stride()), "whole": is_whole(whole_batch(tensor))}


@contextlib.contextmanager
def laid_out_as_traced(description: Description, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the op's `arguments`, with a copy in place of each tensor whose strides have changed."""
    given, copies = values["arguments"], {}
    for name, traced in values.get("traced", {}).items():
        tensor = given[name]
        check_dtype(description, name, tensor, traced["dtype"])
        if _strides_differ(tensor, traced["strides"]):
            _check_movable(description, name, given, traced)
            copies[id(tensor)] = tensor.new_empty_strided(tensor.shape, traced["strides"]).copy_(tensor.detach())
    yield {name: copies.get(id(value), value) for name, value in given.items()}
    for name in description.writes:
        if id(given[name]) in copies:
            given[name].detach().copy_(copies.pop(id(given[name])))


def check_dtype(description: Description, name: str, tensor: torch.Tensor, traced: str) -> None:
    # In an autocast region, strict export in torch 2.11 traces the op again with the dtypes from before the cast.
    given, described = dtype_name(tensor.dtype), getattr(description.operands[name], "dtype", None)
    if given != traced and not (given == described and {given, traced} <= {"float32", "float16", "bfloat16"}):
        raise _mismatch(description, name, f"the dtype {given}", traced)


def check_in_place(description: Description, name: str, base: torch.Tensor, view: Mapping[str, Any]) -> None:
    """For the in-place op, which can use no copy."""
    check_dtype(description, name, base, view["dtype"])
    if _strides_differ(base, view["strides"]):
        raise _mismatch(description, name, f"the strides {base.stride()}", tuple(view["strides"]))


def _strides_differ(tensor: torch.Tensor, strides: list[Any]) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=False)
    differ = any(guard_or_false(has != traced) and guard_or_false(size > 1) for size, has, traced in pairs)
    return tensor.dim() != len(strides) or (differ and not guard_or_false(tensor.numel() == 0))


def _check_movable(description: Description, name: str, given: Mapping[str, Any], traced: Mapping[str, Any]) -> None:
    """Raises InputMismatchError unless a copy with the traced strides can stand in for the operand."""
    tensor = given[name]
    storages = {each: storage_address(whole_batch(given[each])) for each in description.tensors}
    sharers = [each for each in storages if storages[each] == storages[name]]
    is_tied = any(given[each] is not tensor for each in sharers) and not set(sharers).isdisjoint(description.writes)
    if is_tied or not traced["whole"] or not _are_dense(traced["strides"], tensor.shape):
        raise _mismatch(description, name, f"the strides {tensor.stride()}", tuple(traced["strides"]))


def _are_dense(strides: list[Any], shape: torch.Size) -> bool:
    """Whether the strides leave neither gaps nor overlaps in this shape.

    They did not when traced, but the graph may have read some of them from this very tensor.
    """
    if len(strides) != len(shape):
        return False
    steps = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1)
    return all(stride == math.prod(size for _, size in steps[:index]) for index, (stride, _) in enumerate(steps))


def _mismatch(description: Description, name: str, actual: str, traced: object) -> InputMismatchError:
    cause = f"`{name}` of `{description.kernel.short_name}` has {actual}, but the launch was traced with {traced}."
    return InputMismatchError(explained(cause, TRACE_AGAIN))
