"""Runs a function on fake tensors, and refuses or undoes its side effects."""

import contextlib
import importlib
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ...capture.nonstrict.tracer import STAND_INS
from ...capture.values import SYMBOLIC
from ...errors import UncacheableError, explained
from ...utils.patching import replace
from ..guards import walk
from ..guards.state import Circumstances, Place, home_of
from .fakes import StandIns, sizes_as_text
from .find_globals import Discovery, uses_hidden_state
from .undo import restorer, variable_restorer

# Code with none of these names cannot tell whether autograd is on, so one variant serves either way.
_OF_AUTOGRAD = frozenset(("requires_grad", "is_leaf", "Parameter", "is_grad_enabled", "is_inference_mode_enabled"))


class TensorsFound(BaseException):
    """A global holds tensors, so the trace must start again with more inputs."""


class Sandbox:
    """The surroundings in which a function is traced.

    Each trace sees the side effects of the last. The end of a `with` block takes them all back.
    """

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._restorers: dict[Any, Callable[[], None]] = {}  # by place, or by the id of a value
        self._values: list[Any] = []
        self.discovery = Discovery(home_of(function), self._take_stock)

    def __enter__(self) -> None:
        self._take_stock([])

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        for restore in self._restorers.values():
            restore()

    @property
    def sees_autograd(self) -> bool:
        return not _OF_AUTOGRAD.isdisjoint(self.discovery.names)

    def circumstances(self) -> Circumstances:
        return Circumstances.of(self._function, self._arguments, self.discovery.places, self.sees_autograd)

    @contextlib.contextmanager
    def with_tensors(self, seen: Circumstances, fakes: Sequence[torch.Tensor]) -> Iterator[dict[str, Any]]:
        """Gives the arguments for a call in which `fakes` stand for the tensors in `seen`."""
        by_id, places = dict(zip(map(id, seen.tensors.values()), fakes, strict=True)), self.discovery.places
        direct = {name for name in self._arguments.keys() & seen.tensors.keys() if _is_bare(seen, name)}
        arguments = {name: by_id[id(each)] if name in direct else each for name, each in self._arguments.items()}
        stand_ins = StandIns(by_id, (each for path, each in seen.tensors.items() if path not in direct))
        before, chance = Circumstances.of(self._function, self._arguments, places), _state_of_chance()
        was_grad_enabled = torch.is_grad_enabled()
        with _importing_for_real(), sizes_as_text(), self.discovery.watching(), stand_ins.everywhere():
            yield arguments
        if stand_ins.uses_offsets:
            self.discovery.names["storage_offset"] = None
        if torch.is_grad_enabled() != was_grad_enabled:
            raise uses_hidden_state("`torch.set_grad_enabled` outside of a `with` statement")
        _check_changes(before, Circumstances.of(self._function, self._arguments, places))
        self._check_hidden_effects(chance)

    def check_all_was_seen(self) -> None:
        """Raises if the function's code names an object that the cache cannot look into."""
        for path, kind in self.circumstances().opaque.items():
            names = re.findall(r"(?<!\w)(?!__|(?:args|keywords|func)\b)[^\W\d]\w*", re.sub(r"\[.*?\]", "", path))
            if names[-1] in self.discovery.names:
                raise uses_hidden_state(f"`{path}`, a {kind.__qualname__}")

    def _take_stock(self, new: list[Place]) -> list[Any]:
        """Prepares to restore all that the function can now see, and returns those values.

        Raises TensorsFound if one of the new places holds a real tensor.
        """
        variables = {place: place.namespace(self._function) for place in new if place.is_variable}
        self._restorers.update({place: variable_restorer(home, place.name) for place, home in variables.items()})
        values = self.circumstances().values
        for value in values:
            if id(value) not in self._restorers:
                self._restorers[id(value)] = restorer(value)
                self._values.append(value)
        found = Circumstances.of_values([home.get(place.name) for place, home in variables.items()])
        if not all(is_fake(each) or id(each) in STAND_INS.get() for each in found.tensors.values()):
            raise TensorsFound
        return values

    def _check_hidden_effects(self, chance: Any) -> None:
        if chance != _state_of_chance():
            cause = "The function draws from `random` or `numpy.random`, and a cached call would repeat that draw."
            raise UncacheableError(explained(cause, "Draw outside of it, or with torch."))
        for cache in (each for each in self._values if isinstance(each, walk.LRU_CACHE)):
            if walk.tensors_in_cache(cache):
                name = cache.__qualname__
                cause = f"`{name}` keeps a tensor in a `functools.lru_cache`, where it could change unseen."
                raise UncacheableError(explained(cause, "Pass it as an argument, or keep it in a module or a global."))


def _is_bare(seen: Circumstances, name: str) -> bool:
    """Whether nothing would tell this argument from its fake: it has no attributes, and is nowhere else."""
    tensor = seen.tensors[name]
    return type(tensor) is torch.Tensor and not walk.open_tensor(tensor)[1] and seen.is_seen_once(name)


def _check_changes(before: Circumstances, after: Circumstances) -> None:
    for path in before.differences(after):
        if (
            any(path in each.passed or each.is_tensor(path) for each in (before, after))
            or after.opaque.get(path) in SYMBOLIC
        ):
            cause = f"The function changes `{path}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Return the value, or write it into a tensor in place."))


def _state_of_chance() -> Any:
    _, words, position, *_ = numpy.random.get_state()
    return random.getstate(), words.tobytes(), position


def _importing_for_real() -> contextlib.AbstractContextManager[None]:
    """Turns tracing off inside imports, so that no module is left with fake tensors."""
    machinery: Any = importlib._bootstrap
    original = machinery._find_and_load

    def find_and_load(*args: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return original(*args)

    return replace(machinery, "_find_and_load", find_and_load)
