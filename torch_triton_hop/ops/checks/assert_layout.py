"""`triton_hop::assert_layout`: checks strides on which the trace of a graph without guards has depended.

Python code has branched on them, or they have decided whether `contiguous()` copies what a launch then writes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.private import storage_address
from ...description.launch import Launch
from ...errors import InputMismatchError, explained
from ...runtime.batched import whole_batch
from ...utils.user_code import UNKNOWN_LINE, users_line
from ..strides import is_strided_fake, is_whole
from .launch_layouts import TRACE_AGAIN

# In place of a stride, which may be symbolic: whether a step continues where the dimensions listed before it end.
_DENSE, _NOT_DENSE = -1, -2


def layout_of(tensor: torch.Tensor, dim: int | None = None) -> tuple[list[int], list[int]]:
    """Dimensions and their strides, innermost first. If the stride of `dim` is a constant, only that."""
    if dim is not None and isinstance(stride := tensor.stride(dim), int):
        return [dim], [stride]
    left = [each for each in range(tensor.dim()) if not statically_known_true(tensor.shape[each] == 1)]
    dims, strides, extent = [], [], 1
    while left:
        dense = [each for each in left if statically_known_true(tensor.stride(each) == extent)]
        left.remove(dim := (dense or left)[-1])
        stride = tensor.stride(dim)
        dims.append(dim)
        strides.append(_DENSE if dense else stride if isinstance(stride, int) else _NOT_DENSE)
        extent = tensor.shape[dim] * stride
    return dims, strides


def _has_layout(tensor: torch.Tensor, dims: Sequence[int], strides: Sequence[int]) -> bool:
    extent = 1
    for dim, traced in zip(dims, strides, strict=True):
        size, stride = tensor.shape[dim], tensor.stride(dim)
        if traced >= 0 and stride != traced:
            return False
        if size != 1:
            if traced < 0 and bool(stride == extent) != (traced == _DENSE):
                return False
            extent = size * stride
    return True


def _check(tensor: torch.Tensor, dims: Sequence[int], strides: Sequence[int], line: str) -> None:
    if tensor.numel() and not _has_layout(tensor, dims, strides):
        cause = (
            f"A tensor has the strides {tensor.stride()}, but code that depends on them was traced with another layout."
        )
        raise InputMismatchError(explained(cause, TRACE_AGAIN, line))


def _check_for_dynamo(*args: Any) -> None:
    """Its guards then take the op's place."""
    from ...compat.private import get_current_node  # a process that only loads a program must not import Dynamo

    if get_current_node() is not None:
        _check(*args)


torch.library.custom_op("triton_hop::assert_layout", _check, mutates_args=()).register_fake(_check_for_dynamo)
assert_layout = torch.fx.node.has_side_effect(torch.ops.triton_hop.assert_layout.default)


@torch.library.register_vmap(assert_layout)
def _check_batch(_: Any, batch_dims: Sequence[Any], tensor: torch.Tensor, *args: Any) -> tuple[None, None]:
    """With the batch last, the example's dimensions keep their numbers."""
    assert_layout(tensor.movedim(batch_dims[0], -1), *args)
    return None, None


def note_maybe_copied(tracer: Any, tensor: torch.Tensor, line: str) -> None:
    """For a tensor that is copied only for some layouts. That matters if a launch writes it, or the copy."""
    _maybe_copied(tracer)[_storage(tensor)] = tensor, line


def note_contiguous(tracer: Any, tensor: torch.Tensor, result: torch.Tensor, line: str) -> None:
    if result is tensor:  # it leaves no node in the graph
        note_maybe_copied(tracer, tensor, line)
    elif (noted := _maybe_copied(tracer).get(_storage(tensor))) is not None:
        _maybe_copied(tracer)[_storage(result)] = noted[0], noted[1], result  # which keeps its address


def assert_copied_as_traced(mode: Any, written: Iterable[torch.Tensor]) -> None:
    for storage in map(_storage, written):
        if (noted := _maybe_copied(mode.tracer).pop(storage, None)) is not None:
            with mode:  # it is off while it calls our rule
                assert_layout(noted[0], *layout_of(noted[0]), noted[1])


def assert_outer_strides(tracer: Any, launch: Launch) -> None:
    """A stride of a dimension of size 1 leads out of the view. It counts if the input has memory there."""
    constants = (getattr(each, "value", None) for each in launch.description.parameters.values())
    numbers = {each for each in (*launch.operands.values(), *constants) if type(each) is int}
    storages = {_storage(launch.operands[name]) for name in launch.description.tensors}
    for node in _views_among_inputs(tracer):
        view = node.meta["val"]
        single = [dim for dim, size in enumerate(view.shape) if statically_known_true(size == 1)]
        passed = [dim for dim in single if type(view.stride(dim)) is int and view.stride(dim) in numbers]
        if passed and storage_address(view) in storages:
            layout = passed, list(map(view.stride, passed))
            arguments = torch.fx.Proxy(node, tracer), *layout, users_line() or UNKNOWN_LINE
            tracer.create_proxy("call_function", assert_layout, arguments, {}).node.meta["val"] = None


def _views_among_inputs(tracer: Any) -> list[torch.fx.Node]:
    if "triton_hop_views" not in vars(tracer):
        inputs = (node for node in tracer.graph.find_nodes(op="placeholder") if is_strided_fake(node.meta.get("val")))
        tracer.triton_hop_views = [node for node in inputs if not is_whole(node.meta["val"])]
    return tracer.triton_hop_views


def _storage(tensor: torch.Tensor) -> int:
    return storage_address(whole_batch(tensor))


def _maybe_copied(tracer: Any) -> dict[int, tuple[Any, ...]]:
    return vars(tracer).setdefault("triton_hop_maybe_copied", {})
