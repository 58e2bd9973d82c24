"""Learns from Triton's own launch of a jitted function how to repeat it in C. csrc/eager.h is the other half."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.driver import driver

from ..compat.frames import never_compiled
from ..compat.modes import PRE_DISPATCH_MODES
from ..compat.triton_compiler import OPTION_KNOBS, star_position
from ..compat.triton_descriptors import DESCRIPTOR_TYPES
from ..description.launch import Call
from ..description.parameters import Descriptor, Pointer, Scalar, leaves
from ..runtime.launch_hooks import guard_no_hooks, profile_range
from ..runtime.launcher import extension
from ..runtime.launcher.dispatch_cache import CacheEntry, Guard, LauncherLog, remember, still_empty
from ..runtime.launcher.kernel_guards import guard_cached_binary, guard_globals, guard_settings
from ..runtime.launcher.packing import Argument, NotCovered, Slot, pack_launch
from ..runtime.saved_tensors import WATCHED, before_eager_launch
from ..runtime.scratch import from_allocator
from ..utils import events

_ARGUMENT, _CONSTANT = "a", "c"
_UNREADABLE = "it cannot read these arguments, or a dispatch mode is on"

_log = logging.getLogger(__name__)


def can_be_learned(kernel: Any) -> bool:
    """False for a kernel with `*args`, or with a parameter named like a keyword that Triton's launch overwrites."""
    return star_position(kernel) is None and {"debug", *OPTION_KNOBS}.isdisjoint(kernel.arg_names)


class FastKernel:
    """The Python half of a jitted function's dispatcher. `slow` launches through Triton."""

    def __init__(self, kernel: Any, slow: Callable[..., Any]) -> None:
        self._kernel, self._slow = kernel, slow
        self._cache: dict[Any, CacheEntry] = {}
        self._events = LauncherLog(_log, [kernel.__name__], is_eager=True)

    def make_dispatcher(self) -> Any:
        roles = "".join(_CONSTANT if each.is_constexpr else _ARGUMENT for each in self._kernel.params)
        places = {each.name: each.num for each in self._kernel.params}
        return extension.launcher().kernel_dispatcher(roles.encode(), self._cache, self.learn, places, self._slow)

    @never_compiled
    def learn(self, key: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launches through Triton, and stores a cache entry for `key`. That is None if C cannot repeat the call."""
        kernel = self._kernel
        no_hooks = None if key is None or kernel.pre_run_hooks else guard_no_hooks()
        if no_hooks is None:
            binary = self._launch_through_triton(grid, args, kwargs)
            self._events.report_fallback(_UNREADABLE if key is None else "a launch hook or a pre-run hook is set")
            return binary
        guards = [*no_hooks, *_guard_settings(kernel)]
        arguments, grid_slots = _read_call(kernel, Call(args, kwargs))
        binary = self._launch_through_triton(grid, args, kwargs)
        device = driver.active.get_current_device()
        if isinstance(binary, CompiledKernel) and (cached := guard_cached_binary(kernel, device, binary)):
            guards += [*cached, *guard_globals(kernel)]
            target = self._pack(binary, arguments, grid_slots, device)
            remember(self._cache, key, CacheEntry(target, tuple(guards), (), self._details(binary)))
        return binary

    def _pack(self, binary: Any, arguments: dict[str, Argument], grid: list[Slot], device: int) -> tuple[Any] | None:
        """The target of the binary's cache entry, which is None if only Triton can launch it."""
        try:
            packed = pack_launch(binary, arguments, grid, device, from_allocator)
        except NotCovered as need:
            self._events.report_fallback(str(need))
            return None
        self._events.report_packed()
        return (packed,)

    def _launch_through_triton(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with profile_range(self._kernel.__name__):
            return self._slow(grid, *args, **kwargs)

    def _details(self, binary: Any) -> tuple[Any, ...]:
        defaults = {each.name: each.default for each in self._kernel.params}
        launch_binary, announce = (
            functools.partial(_launch_binary, binary),
            functools.partial(before_eager_launch, self._kernel),
        )
        return binary, tuple(defaults), defaults, _call_grid, launch_binary, WATCHED, announce


def _read_call(kernel: Any, call: Call) -> tuple[dict[str, Argument], list[Slot]]:
    """The call's arguments by operand, and its grid, with the slots into which csrc/key.h reads them."""
    slots, passed = map(Slot, itertools.count()), call.by_name(kernel)
    parameters = {each.name: each for each in kernel.params if not each.is_constexpr}
    given = (leaf for name in passed if name in parameters for leaf in leaves(name, passed[name]))
    arguments = {operand: _read_argument(value, slots) for operand, value in given}
    for name in parameters.keys() - passed.keys():
        numbers = (leaf for leaf in leaves(name, parameters[name].default) if isinstance(leaf[1], int | float))
        arguments.update({operand: Argument(Scalar, value, value) for operand, value in numbers})
    return arguments, list(itertools.islice(slots, 3))


def _read_argument(value: Any, slots: Iterator[Slot]) -> Argument:
    slot = next(slots)
    if type(value) in DESCRIPTOR_TYPES.values():
        sizes = {"shape": [next(slots) for _ in value.shape], "strides": [next(slots) for _ in value.strides]}
        return Argument(Descriptor, slot, fields={**vars(value), **sizes})
    is_pointer = hasattr(value, "data_ptr") and not isinstance(value, int | float)
    return Argument(Pointer if is_pointer else Scalar, slot, value)


@never_compiled
def _call_grid(function: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
    return function(arguments)


@never_compiled
def _launch_binary(binary: Any, grid: Any, arguments: dict[str, Any]) -> Any:
    with profile_range(binary.name):
        binary[(grid[0], *grid[1:], 1, 1)](*arguments.values())
    return binary


def _guard_settings(kernel: Any) -> Iterator[Guard]:
    """Guards on all that decides, beside the arguments, what Triton's launch does."""
    yield PRE_DISPATCH_MODES, 0, None  # the launcher sees only the other modes
    yield still_empty(events.LISTENERS)  # a listener sees only the launches that come through Python
    yield from guard_settings(kernel)
