"""Protects a compiled backward from launches that overwrite what it recomputes from. See ops/saved_tensors.py.

Such a tensor is copied before the first launch that may write it, and the backward gets the copy. Where the copy cannot
stand in, the backward compares the two and raises, since the kernel may have written only other parts of the storage.
It does the same for a tensor that eager's backward would read as overwritten, and that the compiled one has not saved.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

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
from ..compat.triton_language import KERNEL_TYPES, compilable
from ..description.kernel_id import current_digest
from ..description.launch import Call, Launch
from ..description.parameters import leaves, parameter_name
from ..errors import UnsafeGradientError, explained
from ..utils.user_code import users_line
from .backward_check import add_check
from .launcher.dispatch_cache import remember
from .subclasses import NO_MEMORY, PLAIN_TENSORS, base_of
from .triton_launch import choose_device

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_NUMBERS = frozenset((int, float, bool, types.NoneType))
SMALLEST_ADDRESS = 2**31
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By the address of a storage, then by the id of a `_Watch`. While it is empty, a launch need do nothing.
WATCHED: dict[int, dict[int, "weakref.ref[_Watch]"]] = {}
CAPTURES: dict[int, "CapturedWrites"] = {}  # by the id of each CUDA graph that is being captured; see graph_replay.py
_written: dict[Any, frozenset[str]] = {}


class _Unsaved(NamedTuple):
    """A tensor that only eager's backward reads. The compiled one does not keep it alive."""

    storage: Callable[[], Any]
    dtype: torch.dtype
    layout: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Unsaved":
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls(weakref.ref(tensor.untyped_storage()), tensor.dtype, layout)

    def tensor(self) -> torch.Tensor | None:
        if (storage := self.storage()) is None or not storage.nbytes():
            return None
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class _Watch:
    """One call's watched tensors. Its `ctx` owns it, and it holds no tensor until a launch may write one."""

    def __init__(self, ctx: Any, positions: Mapping[int, bool], unsaved: Iterable[Any]) -> None:
        self._ctx, self._needs_original = weakref.ref(ctx), positions
        self._task, self.is_captured = current_graph_task_id(), _is_capturing()
        self._unsaved: dict[int, list[_Unsaved]] = {}  # by storage
        self._tensors: dict[int, dict[int, int]] = {}  # by storage and position: the id of the tensor
        self._copies: list[tuple[torch.Tensor, torch.Tensor | None, str | None]] = []
        saved, reference = (*ctx.to_save, *ctx._tensors_no_vc_check), weakref.ref(self)
        for position in positions:
            if (address := _storage_of(saved[position])) is not None:
                self._tensors.setdefault(address, {})[position] = id(saved[position])
        for tensor in unsaved:
            if (address := _storage_of(tensor)) is not None:
                self._unsaved.setdefault(address, []).append(_Unsaved.of(tensor))
        for address in (*self._tensors, *self._unsaved):
            WATCHED.setdefault(address, {})[id(self)] = reference

    def __del__(self) -> None:
        for address in (*self._tensors, *self._unsaved):
            self._forget(address)

    def _forget(self, address: int) -> dict[int, int]:
        if (watches := WATCHED.get(address, {})).pop(id(self), None) and not watches:
            WATCHED.pop(address, None)
        return self._tensors.pop(address, {})

    def tensors_in(self, address: int) -> list[torch.Tensor]:
        saved = (each for position in self._tensors.get(address, ()) for each in self._saved(position))
        unsaved = (each.tensor() for each in self._unsaved.get(address, ()))
        return [each for each in (*saved, *unsaved) if _storage_of(each) == address]

    def copy_tensors_in(self, address: int) -> None:
        for unsaved in self._unsaved.pop(address, ()):
            if (tensor := unsaved.tensor()) is not None:
                self._compare_later(tensor)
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
        before = None if self.is_captured else _bits(tensor).clone()  # a CUDA graph cannot hold a comparison
        self._copies.append((tensor.detach(), before, users_line()))

    def check(self) -> None:
        for now, before, line in self._copies:
            if before is None or not torch.equal(_bits(now), before):
                cause = (
                    f"A launch has overwritten a tensor of shape {tuple(now.shape)} after a compiled forward pass. The "
                    "compiled backward pass does not save the same tensors as eager's, so its result would differ."
                )
                remedy = "Launch on a clone, run the backward pass first, or put the launch in the compiled function."
                raise UnsafeGradientError(explained(cause, remedy, line))


def _is_in_backward() -> bool:
    return current_graph_task_id() != -1


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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


def watch(ctx: Any, positions: Mapping[int, bool], unsaved: Iterable[Any]) -> None:
    """At the end of a compiled forward. `positions` says of some saved tensors whether no copy can stand in."""
    ctx.triton_hop_watch = _Watch(ctx, positions, unsaved)


def unwatch(ctx: Any) -> None:
    """At the start of a compiled backward. The `ctx` may live on for long."""
    if not keeps_graph():
        ctx.triton_hop_watch = None


def may_be_address(value: Any) -> bool:
    """Triton gives a kernel a smaller integer as 32 bits, of which it can make no pointer."""
    return isinstance(value, int) and value >= SMALLEST_ADDRESS


def is_any_watched(arguments: Iterable[Any]) -> bool:
    """A quick test for while WATCHED is not empty. csrc/shortcut.c makes it too, for the commonest arguments."""
    for each in arguments:
        if (kind := type(each)) in PLAIN_TENSORS:
            if CAPTURES or (has_storage(each) and storage_address(each) in WATCHED):
                return True
        elif kind is int:
            if each >= SMALLEST_ADDRESS:
                return True
        elif kind not in NO_MEMORY and (is_any_watched(each) if isinstance(each, tuple) else _may_be_watched(each)):
            return True
    return False


def _may_be_watched(argument: Any) -> bool:
    memory = _memory_of(argument)
    return bool(CAPTURES) or may_be_address(memory) or _storage_of(memory) in WATCHED


def _memory_of(argument: Any) -> Any:
    """The tensor or the address that an argument stands for. To Triton, all with a `data_ptr` is a pointer."""
    base = base_of(argument)
    return base.data_ptr() if hasattr(base, "data_ptr") and not isinstance(base, torch.Tensor) else base


def before_launch(launch: Launch) -> None:
    """For one in a graph that runs op by op."""
    description = launch.description
    before_writes(launch.operands[name] for name in description.writes)
    if description.may_write_anything:
        before_writes(filter(may_be_address, launch.operands.values()))


@never_compiled
def before_eager_launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments between the launch's parentheses."""
    if is_any_watched((*args, *kwargs.values())):
        arguments = Call(args, kwargs).by_name(kernel)
        written = _written_operands(kernel, Call(args, kwargs), arguments)
        parameters = arguments.keys() & map(parameter_name, written)
        given = (leaf for name in parameters for leaf in leaves(name, arguments[name]))
        before_writes(_memory_of(each) for name, each in given if name in written)


def _written_operands(kernel: Any, call: Call, arguments: dict[str, Any]) -> frozenset[str]:
    """The analysis has a cache too, but its key takes many times as long to make as a launch."""
    constexprs = {each.name for each in compilable(kernel).params if each.is_constexpr}
    kinds = [_kind(each, name in constexprs) for name, each in arguments.items()]
    key = kernel.fn, current_digest(kernel), *arguments, *kinds
    if (written := _written.get(key)) is None:
        operands = call.by_operand(kernel)
        addresses = [name for name, each in operands.items() if may_be_address(each)]
        devices = (each.device for each in map(base_of, operands.values()) if isinstance(each, torch.Tensor))
        try:
            written = find_accesses(kernel, call, target_for(choose_device(devices)), addresses).operands(Access.WRITE)
        except Exception:  # Triton's interpreter runs kernels that do not compile. If not, the launch will raise.
            written = frozenset(operands)
        remember(_written, key, written)
    return written


def _kind(value: Any, is_constexpr: bool) -> Any:
    """What a kernel can tell of an argument at compile time."""
    if type(value) in PLAIN_TENSORS:
        return value.dtype
    if not is_constexpr and isinstance(value, int) and type(value) is not bool:
        return value == 1, value < 0, value.bit_length() // 32
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), *(_kind(each, is_constexpr) for each in value)
    if isinstance(value, KERNEL_TYPES):
        return current_digest(value)
    if not is_constexpr and (type(value) in _NUMBERS or hasattr(base_of(value), "data_ptr")):
        return type(value), getattr(base_of(value), "dtype", None)
    return repr(value)


class CapturedWrites:
    """What the launches in a CUDA graph write."""

    def __init__(self) -> None:
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their addresses
        self.addresses: set[int] = set()

    def add(self, target: Any) -> None:
        if may_be_address(target):
            self.addresses.add(int(target))
        elif (address := _storage_of(target)) is not None:
            self.storages[address] = target.untyped_storage()

    def repeat(self) -> None:
        for address in [each for each in list(WATCHED) if each in self.storages]:
            _protect(address)
        before_writes(self.addresses)


def before_writes(targets: Iterable[Any]) -> None:
    """Each is a tensor, or an address within one. Anything else is ignored."""
    for target in targets:
        for capture in list(CAPTURES.values()) if CAPTURES and _is_capturing() else ():
            capture.add(target)
        for address in _storages_around(target) if may_be_address(target) else [_storage_of(target)]:
            if address in WATCHED:
                _protect(address)


def _storages_around(pointer: int) -> list[int]:
    tensors = (each for address in list(WATCHED) for watch in _watches(address) for each in watch.tensors_in(address))
    pairs = ((tensor, tensor.untyped_storage()) for tensor in tensors)
    return [storage_address(tensor) for tensor, each in pairs if 0 <= pointer - each.data_ptr() < each.nbytes()]


def _watches(address: int) -> list[_Watch]:
    """A launch that is being captured writes nothing yet, and a forward that was captured has saved nothing."""
    alive = filter(None, [reference() for reference in list(WATCHED.get(address, {}).values())])
    return [each for each in alive if each.is_captured == _is_capturing()]


def _protect(address: int) -> None:
    with disable_current_modes(), DisableTorchFunction():
        for each in _watches(address):
            each.copy_tensors_in(address)
