"""Follows what the body of a `vmap` asks of a batched tensor: its address, and its strides.

PyTorch has no `data_ptr()` for an example. A stride is marked, since another number may equal it.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode

from ..compat.dynamo import get_items
from ..compat.frames import never_compiled
from ..compat.private import function_modes, guard_if_dyn, remove_batch_dim
from ..description.launch import Launch
from ..description.source_hash import closure_variables
from ..errors import BatchLayoutError, explained
from ..ops.address_table import TABLE_CONSTRUCTORS
from ..ops.hop import HAS_LAUNCHED
from ..ops.vmap.batch import Batch, hint
from ..ops.vmap.history import OpenVmap, history_of, open_vmaps
from ..ops.vmap.layout import REMEDY
from ..runtime.batched import is_example, refuse_address_of_example
from ..runtime.bytecode import wrapped_by
from ..runtime.kernel_search import reaches_kernel
from ..runtime.launcher.dispatch_cache import remember
from ..utils.user_code import runs_tritons_code, runs_users_code, users_line
from .dynamo.marked_variables import mark_strides
from .dynamo.scope import current_translator
from .marked_numbers import MarkedNumber, arguments_for, has_lost_mark, is_marked, note_lost_mark
from .nonstrict.data_ptr import AddressOf, calling_frame

_BODIES_WITHOUT_KERNEL: dict[Any, None] = {}  # by `_key_of`


class _ExampleQueries(TorchFunctionMode):
    """For a body that runs as plain Python, in eager or while it is traced."""

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the body calls a compiled function
            return function(*args, **(kwargs or {}))
        if function is torch.Tensor.data_ptr and is_example(args[0]) and runs_users_code(calling_frame()):
            return AddressOf(args[0])
        if function is torch.Tensor.stride and is_example(args[0]) and _may_pass_strides(calling_frame()):
            return _marked_strides(function(*args, **(kwargs or {})), *args, **(kwargs or {}))
        if function is torch.Tensor.storage_offset and is_example(args[0]) and runs_users_code(calling_frame()):
            _note_offset_read(args[0])
        if function in TABLE_CONSTRUCTORS:
            for each in pytree.tree_leaves(args):
                refuse_address_of_example(each.tensor if isinstance(each, AddressOf) else None, users_line())
        args, kwargs = arguments_for(function, args, kwargs or {})
        return function(*args, **kwargs)  # from this frame, which the modes below look past for the user's


def _may_pass_strides(frame: types.FrameType) -> bool:
    return runs_users_code(frame) or runs_tritons_code(frame)  # as `TensorDescriptor.from_tensor` does


def _marked_strides(answer: Any, example: torch.Tensor, dim: int | None = None) -> Any:
    pairs = zip(answer if dim is None else [answer], _note_read(example, dim), strict=True)
    marked = (_marked(each) if is_stretched else each for each, is_stretched in pairs)
    return tuple(marked) if dim is None else next(marked)


def _marked(stride: Any) -> MarkedNumber:
    return stride if is_marked(stride) else MarkedNumber(stride, is_stride=True)  # an outer vmap's mode comes first


def _note_read(example: torch.Tensor, dim: int | None) -> list[bool]:
    """For each stride that `example.stride(dim)` returns, whether it steps over other examples."""
    batch = Batch.of(example)
    dims = batch.example_dims if dim is None else [batch.example_dims[dim]]
    stretched = [each in batch.stretched_dims for each in dims]
    history_of(example).strides_read |= any(stretched)
    return stretched


def _note_offset_read(example: torch.Tensor) -> None:
    """The offset of a view is a sum of multiples of its base's strides."""
    batch = Batch.of(example)
    if batch.stretched_dims and hint(batch.tensor.storage_offset()):
        note_lost_mark()


def find_strides_read(launch: Launch, examples: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
    """The launch's `strides_read`. Raises BatchLayoutError."""
    if not any(map(is_example, examples.values())):
        return ()
    if has_lost_mark() or any(getattr(each, "is_stride", False) for each in launch.grid):
        cause = (
            "`vmap` has interleaved the examples of a tensor in memory. The code has computed with its strides or made "
            f"a constant of one, so the arguments of `{launch.description.kernel.short_name}` may count on any layout."
        )
        raise BatchLayoutError(explained(cause, REMEDY))
    is_seen = current_translator() is not None or any(isinstance(each, _ExampleQueries) for each in function_modes())
    if not is_seen:
        _BODIES_WITHOUT_KERNEL.clear()  # one of them has a kernel by now
    tensors = (name for name, each in examples.items() if history_of(each).strides_read or not is_seen)
    numbers = [
        *launch.operands.items(),
        *(each for name in launch.descriptors for each in launch.descriptor_strides(name).items()),
    ]
    marked = (name for name, each in numbers if getattr(each, "is_stride", False))
    return *(name for name in tensors if is_example(examples[name])), *marked


def patch_enter_vmap(original_enter: Callable[..., int]) -> Callable[..., int]:
    """Only a body whose names lead to a kernel gets the mode."""

    @never_compiled
    def enter(batch_size: Any, randomness: str) -> int:
        level = original_enter(batch_size, randomness)
        variables = _locals_of_vmap()
        open_vmaps.stack.append(opened := OpenVmap(level, variables))
        if _reaches_kernel(variables.get("func")):
            opened.note_inputs(is_starting=True)
            opened.mode = _ExampleQueries().__enter__()
        return level

    return enter


def _locals_of_vmap() -> dict[str, Any]:
    """From its frame above the context manager."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("vmap_increment_nesting", "__enter__"):
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _reaches_kernel(body: Any) -> bool:
    """The search takes longer than a small vmap. If a body gets a kernel later, its launch is safe without the mode."""
    if (key := _key_of(body)) in _BODIES_WITHOUT_KERNEL:
        return False
    if not (is_found := reaches_kernel([body])):
        remember(_BODIES_WITHOUT_KERNEL, key, None)
    return is_found


def _key_of(value: Any, depth: int = 4) -> Any:
    """Equal for the closures that are made anew for each call. It keeps nothing of theirs alive."""
    kind = type(value)
    if kind is types.FunctionType:
        if value.__closure__ is None or not depth:
            return value.__code__
        return value.__code__, *[_key_of(each, depth - 1) for each in closure_variables(value).values()]
    if kind in (types.MethodType, functools.partial) and depth:
        return tuple([_key_of(each, depth - 1) for each in wrapped_by(value)])
    return weakref.ref(value) if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__ else kind


def patch_leave_vmap(original_leave: Callable[[], int]) -> Callable[[], int]:
    @never_compiled
    def leave() -> int:
        if open_vmaps.stack and (mode := open_vmaps.stack.pop().mode) is not None:
            mode.__exit__(None, None, None)
        elif sys.exc_info()[0] is not None:  # perhaps for lack of the mode
            _BODIES_WITHOUT_KERNEL.clear()
        return original_leave()

    return leave


def patch_export_of_result(original_torch_function: Callable[..., Any]) -> Callable[..., Any]:
    """Export records the call that unwraps a result. It must not record that call's `permute` of the batch too."""

    def __torch_function__(mode: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is not remove_batch_dim or HAS_LAUNCHED not in vars(mode.tracer):
            return original_torch_function(mode, function, *args, **kwargs)
        with disable_proxy_modes_tracing():
            return original_torch_function(mode, function, *args, **kwargs)

    return __torch_function__


def patch_stride_of_example(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """For a body that Dynamo traces."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        result = original_call(tensor, tx, name, args, kwargs)
        if name == "storage_offset" and is_example(example := tensor.as_proxy().node.meta.get("example_value")):
            _note_offset_read(example)
        if name == "stride" and is_example(example := tensor.as_proxy().node.meta.get("example_value")):
            given = (*args, *kwargs.values())
            dim = guard_if_dyn(given[0].realize()) if given else None
            strides = zip(get_items(tx, result) if dim is None else [result], _note_read(example, dim), strict=True)
            mark_strides(tx, [each for each, is_stretched in strides if is_stretched])
        return result

    return call_method
