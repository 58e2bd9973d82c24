"""Follows what the body of a `vmap` asks of a batched tensor: its address, and its strides.

PyTorch has no `data_ptr()` for an example. And a number that equals a stride only is one if the code has read that.
"""

import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.overrides import TorchFunctionMode

from ..compat.frames import never_compiled
from ..ops.address_table import TABLE_CONSTRUCTORS
from ..runtime.batched import is_example, note_strides_read, refuse_address_of_example
from ..runtime.kernel_search import reaches_kernel
from ..utils.user_code import runs_users_code, users_line
from .nonstrict.data_ptr import AddressOf, calling_frame

_QUERIES = (torch.Tensor.data_ptr, torch.Tensor.stride)
_this_thread = threading.local()


class _ExampleQueries(TorchFunctionMode):
    """For a body that runs as plain Python, in eager or while it is traced."""

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the body calls a compiled function
            return function(*args, **(kwargs or {}))
        if function in _QUERIES and is_example(args[0]) and runs_users_code(calling_frame()):
            if function is torch.Tensor.data_ptr:
                return AddressOf(args[0])
            note_strides_read(args[0])
        if function in TABLE_CONSTRUCTORS:
            for each in pytree.tree_leaves(args):
                refuse_address_of_example(each.tensor if isinstance(each, AddressOf) else None, users_line())
        return function(*args, **(kwargs or {}))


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
        if name == "stride" and is_example(example := tensor.as_proxy().node.meta.get("example_value")):
            note_strides_read(example)
        return original_call(tensor, tx, name, args, kwargs)

    return call_method
