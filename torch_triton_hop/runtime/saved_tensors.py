"""Protects a compiled backward from launches that overwrite what it recomputes from. See ops/saved_tensors.py.

Such a tensor is copied before the first launch that may write it, and the backward gets the copy. Where the copy cannot
stand in, the backward compares the two and raises, since the kernel may have written only other parts of the storage.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..analysis.accesses import find_accesses, target_for
from ..analysis.op_effects import Access
from ..compat.frames import never_compiled
from ..compat.private import (
    FakeTensor,
    disable_current_modes,
    has_storage,
    is_non_overlapping_and_dense_or_false,
    keeps_graph,
    storage_address,
)
from ..compat.triton_language import compilable
from ..description.launch import Call
from ..errors import UnsafeGradientError, explained
from ..utils.user_code import users_line
from .backward_check import add_check
from .launcher.dispatch_cache import remember
from .subclasses import base_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# By the address of a storage, then by the id of a `_Watch`. While it is empty, a launch need do nothing.
WATCHED: dict[int, dict[int, "weakref.ref[_Watch]"]] = {}
_written: dict[Any, frozenset[str]] = {}


class _Watch:
    """One call's watched tensors. Its `ctx` owns it, and it holds no tensor until a launch may write one."""

    def __init__(self, ctx: Any, positions: Mapping[int, bool]) -> None:
        self._ctx, self._is_read_in_eager = weakref.ref(ctx), positions
        self._positions: dict[int, list[int]] = {}  # by storage
        self._copies: list[tuple[torch.Tensor, torch.Tensor, str | None]] = []
        saved, reference = (*ctx.to_save, *ctx._tensors_no_vc_check), weakref.ref(self)
        for position in positions:
            if type(saved[position]) in _PLAIN and has_storage(saved[position]):
                self._positions.setdefault(storage_address(saved[position]), []).append(position)
        for address in self._positions:
            WATCHED.setdefault(address, {})[id(self)] = reference

    def __del__(self) -> None:
        for address in list(self._positions):
            self._forget(address)

    def _forget(self, address: int) -> list[int]:
        if (watches := WATCHED.get(address, {})).pop(id(self), None) and not watches:
            WATCHED.pop(address, None)
        return self._positions.pop(address, [])

    def copy_tensors_in(self, address: int) -> None:
        for position in self._forget(address):
            tensor = self._saved(position)
            if tensor is not None and storage_address(tensor) == address and not self._replace(position, tensor):
                if not self._copies:
                    add_check(self._ctx(), self)
                self._copies.append((tensor.detach(), _bits(tensor).clone(), users_line()))

    def _replace(self, position: int, tensor: torch.Tensor) -> bool:
        """Not for a parameter: sharded training frees one after the forward, and the launch may be refilling it."""
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if self._is_read_in_eager[position] or is_parameter or not is_non_overlapping_and_dense_or_false(tensor):
            return False
        ctx: Any = self._ctx()
        slots = ctx._raw_saved_tensors
        if position >= len(slots):
            ctx._tensors_no_vc_check[position - len(slots)] = _copy(tensor)
        elif slots[position].unpack_hook is None:
            slots[position].register_hooks(_copy, lambda copy: copy)
        else:
            return False
        return True

    def _saved(self, position: int) -> torch.Tensor | None:
        """None once the backward has freed it, or if a hook has packed it into something else."""
        ctx: Any = self._ctx()
        try:
            tensor = (*(each.data for each in ctx._raw_saved_tensors), *ctx._tensors_no_vc_check)[position]
        except RuntimeError:
            return None
        return tensor if type(tensor) in _PLAIN and tensor.untyped_storage().nbytes() else None

    def check(self) -> None:
        for now, before, line in self._copies:
            if not torch.equal(_bits(now), before):
                cause = (
                    f"A launch has overwritten a tensor of shape {tuple(now.shape)} after a compiled forward pass. The "
                    "compiled backward pass needs its old contents, to recompute values that eager has saved."
                )
                remedy = "Launch on a clone, run the backward pass first, or put the launch in the compiled function."
                raise UnsafeGradientError(explained(cause, remedy, line))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """So that a NaN equals itself."""
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.element_size()])


def watch(ctx: Any, positions: Mapping[int, bool]) -> None:
    """At the end of a compiled forward. `positions` says of some saved tensors whether eager's backward reads them."""
    ctx.triton_hop_watch = _Watch(ctx, positions)


def unwatch(ctx: Any) -> None:
    """At the start of a compiled backward. The `ctx` may live on for long."""
    if not keeps_graph():
        ctx.triton_hop_watch = None


@never_compiled
def before_eager_launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    """Takes the arguments between the launch's parentheses. Call it only if WATCHED is not empty."""
    if not any(map(_is_watched, (call := Call(args, kwargs)).flattened())):
        return
    given = {name: base_of(value) for name, value in call.by_operand(kernel).items() if _is_watched(value)}
    written = _written_operands(kernel, call, next(iter(given.values())).device)
    _before_writes(given[name] for name in written & given.keys())


def _written_operands(kernel: Any, call: Call, device: torch.device) -> frozenset[str]:
    """The analysis has a cache too, but its key takes many times as long to make as a launch."""
    constexprs = {each.name for each in compilable(kernel).params if each.is_constexpr}
    arguments = call.by_operand(kernel).items()
    key = kernel.fn, *((name, repr(value) if name in constexprs else _kind(value)) for name, value in arguments)
    if (written := _written.get(key)) is None:
        written = find_accesses(kernel, call, target_for(device)).operands(Access.WRITE)
        remember(_written, key, written)
    return written


def _kind(value: Any) -> Any:
    """What a kernel can tell of an argument at compile time."""
    if type(value) is int:
        return value == 1, value.bit_length() // 32
    return type(value), getattr(base_of(value), "dtype", None)


def call_writing(graph: Callable[..., Any], written: Sequence[int], /, *inputs: Any) -> Any:
    """Calls a compiled graph whose launches write the inputs at these positions."""
    if WATCHED:
        _before_writes(filter(_is_watched, (inputs[position] for position in written)))
    return graph(*inputs)


def _is_watched(argument: Any) -> bool:
    tensor = base_of(argument)
    is_real = isinstance(tensor, torch.Tensor) and not isinstance(tensor, FakeTensor) and has_storage(tensor)
    return is_real and storage_address(tensor) in WATCHED


def _before_writes(tensors: Iterable[torch.Tensor]) -> None:
    with disable_current_modes():
        for tensor in tensors:
            if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                continue  # a CUDA graph cannot hold the comparison, which its warm-up has made
            for reference in list(WATCHED.get(storage_address(tensor), {}).values()):
                if (alive := reference()) is not None:
                    alive.copy_tensors_in(storage_address(tensor))
