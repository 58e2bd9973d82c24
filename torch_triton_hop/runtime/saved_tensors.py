"""Protects a compiled backward from launches that overwrite what it recomputes from. See ops/saved_tensors.py.

Such a tensor is copied before the first launch that may write it, and the backward gets the copy. Where the copy cannot
stand in, the backward compares the two and raises, since the kernel may have written only other parts of the storage.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree

from ..analysis.accesses import find_accesses, target_for
from ..analysis.op_effects import Access
from ..compat.frames import never_compiled
from ..compat.private import (
    DisableTorchFunction,
    ImperativeEngine,
    current_graph_task_id,
    disable_current_modes,
    has_storage,
    is_non_overlapping_and_dense_or_false,
    keeps_graph,
    storage_address,
)
from ..compat.triton_language import compilable
from ..description.launch import Call
from ..description.parameters import parameter_name
from ..errors import UnsafeGradientError, explained
from ..utils.user_code import users_line
from .backward_check import add_check
from .launcher.dispatch_cache import remember
from .subclasses import base_of

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_NUMBERS = frozenset((int, float, bool, types.NoneType))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By the address of a storage, then by the id of a `_Watch`. While it is empty, a launch need do nothing.
WATCHED: dict[int, dict[int, "weakref.ref[_Watch]"]] = {}
_written: dict[Any, frozenset[str]] = {}


class _Watch:
    """One call's watched tensors. Its `ctx` owns it, and it holds no tensor until a launch may write one."""

    def __init__(self, ctx: Any, positions: Mapping[int, bool]) -> None:
        self._ctx, self._needs_original = weakref.ref(ctx), positions
        self._task = current_graph_task_id()
        self._tensors: dict[int, dict[int, int]] = {}  # by storage and position: the id of the tensor
        self._copies: list[tuple[torch.Tensor, torch.Tensor, str | None]] = []
        saved, reference = (*ctx.to_save, *ctx._tensors_no_vc_check), weakref.ref(self)
        for position in positions:
            if (address := _storage_of(saved[position])) is not None:
                self._tensors.setdefault(address, {})[position] = id(saved[position])
                WATCHED.setdefault(address, {})[id(self)] = reference

    def __del__(self) -> None:
        for address in list(self._tensors):
            self._forget(address)

    def _forget(self, address: int) -> dict[int, int]:
        if (watches := WATCHED.get(address, {})).pop(id(self), None) and not watches:
            WATCHED.pop(address, None)
        return self._tensors.pop(address, {})

    def copy_tensors_in(self, address: int) -> None:
        for position, identity in self._forget(address).items():
            for tensor in (each for each in self._saved(position) if _storage_of(each) == address):
                is_freed = not tensor.untyped_storage().nbytes()
                if not is_freed and (self._needs_original[position] or not self._replace(position, tensor, identity)):
                    self._compare_later(tensor)

    def _saved(self, position: int) -> list[Any]:
        """The tensor, or what a hook has packed it into. Nothing once the backward has freed it."""
        ctx: Any = self._ctx()
        try:
            slots = ctx._raw_saved_tensors
        except RuntimeError:
            return []
        if position >= len(slots):
            return [ctx._tensors_no_vc_check[position - len(slots)]]
        return pytree.tree_leaves(slots[position].data)

    def _replace(self, position: int, tensor: torch.Tensor, identity: int) -> bool:
        """Sharded training frees a parameter after the forward, so a launch in the backward may be refilling it."""
        may_be_refilled = isinstance(tensor, torch.nn.Parameter) and _is_in_backward()
        if may_be_refilled or not is_non_overlapping_and_dense_or_false(tensor):
            return False
        ctx: Any = self._ctx()
        slots = ctx._raw_saved_tensors
        if position >= len(slots):
            ctx._tensors_no_vc_check[position - len(slots)] = _copy(tensor)
        elif slots[position].unpack_hook is None:
            slots[position].register_hooks(_copy, lambda copy: copy)
        elif id(tensor) != identity and not tensor.requires_grad:
            tensor.data = _copy(tensor)  # an alias that a hook has made, as a checkpoint's does when it recomputes
        else:
            return False
        return True

    def _compare_later(self, tensor: torch.Tensor) -> None:
        if not self._copies:
            add_check(self._ctx(), self)
            # A checkpoint that recomputes hands the tensor to another `ctx`, so this one's hook never runs.
            if _is_in_backward() and self._task == current_graph_task_id():
                ImperativeEngine().queue_callback(self.check)
        self._copies.append((tensor.detach(), _bits(tensor).clone(), users_line()))

    def check(self) -> None:
        for now, before, line in self._copies:
            if not torch.equal(_bits(now), before):
                cause = (
                    f"A launch has overwritten a tensor of shape {tuple(now.shape)} after a compiled forward pass. The "
                    "compiled backward pass needs its old contents, to recompute values that eager has saved."
                )
                remedy = "Launch on a clone, run the backward pass first, or put the launch in the compiled function."
                raise UnsafeGradientError(explained(cause, remedy, line))


def _is_in_backward() -> bool:
    return current_graph_task_id() != -1


def _storage_of(value: Any) -> int | None:
    """None for all but a tensor with memory of its own."""
    is_plain = getattr(type(value), "__torch_dispatch__", None) is _NO_DISPATCH
    return storage_address(value) if is_plain and has_storage(value) else None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """So that a NaN equals itself."""
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.element_size()])


def watch(ctx: Any, positions: Mapping[int, bool]) -> None:
    """At the end of a compiled forward. `positions` says of some saved tensors whether no copy can stand in."""
    ctx.triton_hop_watch = _Watch(ctx, positions)


def unwatch(ctx: Any) -> None:
    """At the start of a compiled backward. The `ctx` may live on for long."""
    if not keeps_graph():
        ctx.triton_hop_watch = None


def is_any_watched(arguments: Iterable[Any]) -> bool:
    """The quick test that each launch makes while WATCHED is not empty."""
    for each in arguments:
        if (kind := type(each)) in _NUMBERS:
            continue
        if kind is torch.Tensor:
            if has_storage(each) and storage_address(each) in WATCHED:
                return True
        elif is_any_watched(each) if isinstance(each, tuple) else _storage_of(base_of(each)) in WATCHED:
            return True
    return False


@never_compiled
def before_eager_launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments between the launch's parentheses."""
    if is_any_watched((*args, *kwargs.values())):
        arguments = Call(args, kwargs).by_operand(kernel)
        given = {name: base_of(value) for name, value in arguments.items() if is_any_watched([value])}
        written = _written_operands(kernel, Call(args, kwargs), arguments, next(iter(given.values())).device)
        before_writes(given[name] for name in written & given.keys())


def _written_operands(kernel: Any, call: Call, arguments: dict[str, Any], device: torch.device) -> frozenset[str]:
    """The analysis has a cache too, but its key takes many times as long to make as a launch."""
    constexprs = {each.name for each in compilable(kernel).params if each.is_constexpr}
    kinds = (repr(each) if parameter_name(name) in constexprs else _kind(each) for name, each in arguments.items())
    key = kernel.fn, *arguments, *kinds
    if (written := _written.get(key)) is None:
        try:
            written = find_accesses(kernel, call, target_for(device)).operands(Access.WRITE)
        except Exception:  # Triton's interpreter runs kernels that do not compile. If not, the launch will raise.
            written = frozenset(arguments)
        remember(_written, key, written)
    return written


def _kind(value: Any) -> Any:
    """What a kernel can tell of an argument at compile time."""
    if type(value) is int:
        return value == 1, value.bit_length() // 32
    if type(value) in _NUMBERS or hasattr(base_of(value), "data_ptr"):
        return type(value), getattr(base_of(value), "dtype", None)
    return repr(value)


def call_writing(graph: Callable[..., Any], written: Sequence[int], /, *inputs: Any) -> Any:
    """Calls a compiled graph whose launches write the inputs at these positions."""
    if WATCHED:
        before_writes(inputs[position] for position in written)
    return graph(*inputs)


def before_writes(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if (address := _storage_of(tensor)) is None or address not in WATCHED:
            continue
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            continue  # a CUDA graph cannot hold a comparison
        with disable_current_modes(), DisableTorchFunction():
            for each in filter(None, [reference() for reference in list(WATCHED.get(address, {}).values())]):
                each.copy_tensors_in(address)
