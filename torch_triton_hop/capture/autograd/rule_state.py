"""The Python state that the methods of an `autograd.Function` can get at, as far as the names in them show."""

import functools
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd import Function
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import KernelInterface

from ...description.kernel_id import layers
from ...errors import UnsafeGradientError, explained
from ...runtime.backward_check import STATE_REMEDY
from ...runtime.bytecode import Reach, is_library, module_name, names_in, reach_of
from ...utils.user_code import cite
from ..snapshot import Snapshot
from ..trace_through.purity import may_make_tensor

_WITHOUT_EFFECT_ON_RESULTS = ("abc", "contextlib", "enum", "logging", "typing", "warnings")


def rules_of(function: Any) -> Callable[[], Any]:
    """Code that names the methods, so that a search by names follows them, also in each Function that they apply."""
    return lambda: (function.forward, function.setup_context, function.backward, function.vmap, function.jvp)


class _Values:
    """The globals, attributes and items within a reach, as they are now."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self._readers = reach, list(_readers(reach))
        self._values = self._read()

    def is_unchanged(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(_is_same, values, self._values))

    def _read(self) -> list[Any]:
        return [value for read in self._readers for value in read()]


class RuleState(_Values):
    def __init__(self, function: Any, frame_globals: dict[str, Any]) -> None:
        super().__init__(_whole_reach(rules_of(function)))
        self.in_contexts: list[Any] = []  # what the methods have put in a `ctx`
        self._snapshot = Snapshot(tuple(self.reach.objects.values()))
        self._snapshot.leave_out(frame_globals)  # Dynamo adds to them

    @property
    def obstacle(self) -> str | None:
        """Why the methods cannot be run once for all calls, if that shows before they run."""
        caches = (each for each in self.reach.objects.values() if type(each) is type(functools.cache(id)))
        if self.reach.has_tensor or any(map(may_make_tensor, caches)):
            return "uses a tensor that is no argument"
        for each in self._snapshot.unrestorable:
            if (module_name(each) or "").partition(".")[0] not in _WITHOUT_EFFECT_ON_RESULTS:
                return f"uses `{getattr(each, '__name__', type(each).__name__)}`, which may have side effects"
        return None

    def restore(self) -> bool:
        """Puts back what has changed. False if nothing had."""
        self._snapshot.restore()
        return self._snapshot.was_restored or not self.is_unchanged()


class BackwardState(_Values):
    """The part of a RuleState that eager would read only when a later backward pass runs."""

    def __init__(self, function: Any, state: RuleState) -> None:
        known = state.reach.objects
        applied: Any = (each for each in known.values() if isinstance(each, type) and issubclass(each, Function))
        reach = _whole_reach(rules_of(Function), *(each.backward for each in applied), *state.in_contexts)
        super().__init__(Reach({key: known[key] for key in reach.objects if key in known}, reach.names))
        self._function = function

    def check(self) -> None:
        if not self.is_unchanged():
            name, code = self._function.__name__, inspect.unwrap(self._function.backward).__code__
            cause = f"The backward of `{name}` reads Python state which has changed since the forward."
            raise UnsafeGradientError(explained(cause, STATE_REMEDY, cite(code.co_filename, code.co_firstlineno)))


def _whole_reach(*roots: Any) -> Reach:
    """`reach_of` goes a few steps far, and does not look into kernels."""
    reach = reach_of(*roots)
    while True:
        kernels = [each for each in reach.objects.values() if issubclass(type(each), KernelInterface)]
        stacks = (layer for kernel in kernels for layer in layers(kernel) if isinstance(layer, Heuristics))
        wider = reach_of(*reach.objects.values(), *(layer.values for layer in stacks))
        if len(wider.objects) == len(reach.objects):
            return wider
        reach = wider


def _readers(reach: Reach) -> Iterator[Callable[[], Any]]:
    """Each returns some of the values."""
    for function in reach.functions:
        yield _entries(function.__globals__, names_in(function.__code__))
        if not reach.names.isdisjoint(("environ", "getenv")):
            yield _entries(os.environ, {each for each in function.__code__.co_consts if isinstance(each, str)})
    for each in reach.objects.values():
        if isinstance(each, types.CellType):
            yield lambda cell=each: [] if cell == types.CellType() else [cell.cell_contents]  # type: ignore[misc]
        elif isinstance(each, dict):
            yield lambda mapping=each: (*mapping, *mapping.values())  # type: ignore[misc]
        elif isinstance(each, list | set):
            yield each.copy
        elif not (is_library(each) or issubclass(type(each), KernelInterface)):
            owners = (each, *(each if isinstance(each, type) else type(each)).__mro__)
            spaces = (getattr(owner, "__dict__", {}) for owner in owners if not is_library(owner))
            yield from (_entries(space, reach.names) for space in spaces)


def _entries(mapping: Any, names: set[str]) -> Callable[[], Any]:
    keys = list(names if mapping is os.environ else names & mapping.keys())
    return lambda: map(mapping.get, keys)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (int, float, str) and one == other)
