"""Follows what the body of a `vmap` asks of a batched tensor: its address, and its strides.

PyTorch has no `data_ptr()` for an example. A stride is marked, since another number may equal it.
"""

import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.overrides import TorchFunctionMode

from ..compat.dynamo import get_items
from ..compat.frames import never_compiled
from ..compat.private import guard_if_dyn
from ..ops.address_table import TABLE_CONSTRUCTORS
from ..ops.vmap.batch import Batch
from ..ops.vmap.history import history_of
from ..runtime.batched import is_example, refuse_address_of_example
from ..runtime.kernel_search import reaches_kernel
from ..utils.user_code import runs_tritons_code, runs_users_code, users_line
from .nonstrict.data_ptr import AddressOf, calling_frame
from .values import Stride

_this_thread = threading.local()


class _ExampleQueries(TorchFunctionMode):
    """For a body that runs as plain Python, in eager or while it is traced."""

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the body calls a compiled function
            return function(*args, **(kwargs or {}))
        if function is torch.Tensor.data_ptr and is_example(args[0]) and runs_users_code(calling_frame()):
            return AddressOf(args[0])
        if function is torch.Tensor.stride and is_example(args[0]) and _may_pass_strides(calling_frame()):
            return _marked_strides(*args, **(kwargs or {}))
        if function in TABLE_CONSTRUCTORS:
            for each in pytree.tree_leaves(args):
                refuse_address_of_example(each.tensor if isinstance(each, AddressOf) else None, users_line())
        return function(*args, **(kwargs or {}))


def _may_pass_strides(frame: types.FrameType) -> bool:
    return runs_users_code(frame) or runs_tritons_code(frame)  # as `TensorDescriptor.from_tensor` does


def _marked_strides(example: torch.Tensor, dim: int | None = None) -> Any:
    strides = example.stride() if dim is None else (example.stride(dim),)
    marked = (_marked(each) if read else each for each, read in zip(strides, _note_read(example, dim), strict=True))
    return tuple(marked) if dim is None else next(marked)


def _marked(stride: Any) -> Any:
    if not isinstance(stride, torch.SymInt):
        return Stride(stride)
    marked = torch.SymInt(stride.node)
    vars(marked)["is_stride"] = True
    return marked


def _note_read(example: torch.Tensor, dim: int | None) -> list[bool]:
    """For each stride that `example.stride(dim)` returns, whether it steps over other examples."""
    batch = Batch.of(example)
    dims = batch.example_dims if dim is None else [batch.example_dims[dim]]
    stretched = [each in batch.stretched_dims for each in dims]
    history_of(example).strides_read |= any(stretched)
    return stretched


def patch_enter_vmap(original_enter: Callable[..., int]) -> Callable[..., int]:
    """Only a body whose names lead to a kernel gets the mode."""

    @never_compiled
    def enter(*args: Any) -> int:
        level = original_enter(*args)
        body = _body()
        _modes().append(_ExampleQueries().__enter__() if reaches_kernel([body]) else None)
        return level

    return enter


def _body() -> Any:
    """The function that `vmap` is about to call, from its frame above the context manager."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("vmap_increment_nesting", "__enter__"):
        frame = frame.f_back
    return frame and frame.f_locals.get("func")


def patch_leave_vmap(original_leave: Callable[[], int]) -> Callable[[], int]:
    @never_compiled
    def leave() -> int:
        if _modes() and (mode := _modes().pop()) is not None:
            mode.__exit__(None, None, None)
        return original_leave()

    return leave


def _modes() -> list[_ExampleQueries | None]:
    """One for each vmap that this thread is in."""
    return vars(_this_thread).setdefault("modes", [])


def patch_stride_of_example(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """For a body that Dynamo traces."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        result = original_call(tensor, tx, name, args, kwargs)
        if name == "stride" and is_example(example := tensor.as_proxy().node.meta.get("example_value")):
            given = (*args, *kwargs.values())
            dim = guard_if_dyn(given[0].realize()) if given else None
            strides = zip(get_items(tx, result) if dim is None else [result], _note_read(example, dim), strict=True)
            strides_read_by(tx).update({id(each): each for each, is_stretched in strides if is_stretched})
        return result

    return call_method


def strides_read_by(tx: Any) -> dict[int, Any]:
    """By their ids, the variables that stand for a `Stride`."""
    return vars(tx.output).setdefault("triton_hop_strides", {})
