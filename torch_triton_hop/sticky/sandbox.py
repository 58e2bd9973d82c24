"""Runs a function on fake tensors, and refuses or undoes its side effects."""

import contextlib
import importlib
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import UncacheableError, explained
from ..ops.layouts import same_view
from ..patching import replace
from ..user_code import runs_users_code
from . import bytecode, parts
from .circumstances import ENVIRONMENT, Circumstances, Place, home_of
from .discovery import Discovery
from .editing import Substitution, restorer, variable_restorer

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

    def is_tally(self, path: str) -> bool:
        """Whether the function counts or logs there, and never looks."""
        names = re.findall(r"[^\W\d]\w*", re.sub(r"\[\d+\].*", "", path))  # of an entry in a log, the log's
        return bool(names) and bytecode.is_only_tallied(names[-1], self.discovery.codes)

    @contextlib.contextmanager
    def with_tensors(self, seen: Circumstances, fakes: Sequence[torch.Tensor]) -> Iterator[tuple[Any, Any]]:
        """Gives the function and its arguments, with `fakes` for the tensors there and in every variable."""
        places = self.discovery.places
        with Substitution(zip(seen.tensors.values(), fakes, strict=True)) as substitution:
            function, arguments = substitution.of(self._function), substitution.of(dict(self._arguments))
            for place in places:
                namespace = place.namespace(self._function)
                substitution.in_variable(namespace, place.name, namespace.get(place.name))
            before, chance = Circumstances.of(function, arguments, places), _state_of_chance()
            with _importing_for_real(), replace(FakeTensor, "data", _DATA), self.discovery.watching():
                yield function, arguments
            _check_changes(before, Circumstances.of(function, arguments, places))
            self._check_hidden_effects(chance)
        if any(map(is_fake, self.circumstances().tensors.values())):  # in a list that it has made anew, as an LSTM does
            self.undo()

    def _take_stock(self, new: list[Place]) -> list[Any]:
        """Prepares to restore all that the function can now see, and returns those values.

        Raises TensorsFound if one of the new places holds a real tensor.
        """
        variables = {place: place.namespace(self._function) for place in new if place.module != ENVIRONMENT}
        self._restorers.update({place: variable_restorer(home, place.name) for place, home in variables.items()})
        values = self.circumstances().values
        for value in values:
            if id(value) not in self._restorers:
                self._restorers[id(value)] = restorer(value)
                self._values.append(value)
        found = Circumstances.of_values([home.get(place.name) for place, home in variables.items()])
        if not all(map(is_fake, found.tensors.values())):
            raise TensorsFound
        return values

    def _check_hidden_effects(self, chance: Any) -> None:
        if chance != _state_of_chance():
            cause = "The function draws from `random` or `numpy.random`, and a cached call would repeat that draw."
            raise UncacheableError(explained(cause, "Draw outside of it, or with torch."))
        for cache in (each for each in self._values if isinstance(each, parts.LRU_CACHE)):
            if parts.tensors_in_cache(cache):
                name = cache.__qualname__
                cause = f"`{name}` keeps a tensor in a `functools.lru_cache`, where it could change unseen."
                raise UncacheableError(explained(cause, "Pass it as an argument, or keep it in a module or a global."))


def _check_changes(before: Circumstances, after: Circumstances) -> None:
    for path in before.differences(after):
        if any(path in each.passed or each.is_tensor(path) for each in (before, after)):
            cause = f"The function changes `{path}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Return the value, or write it into a tensor in place."))


def _state_of_chance() -> Any:
    _, words, position, *_ = numpy.random.get_state()
    return random.getstate(), words.tobytes(), position


def _get_data(tensor: torch.Tensor) -> torch.Tensor:
    """`.data` as a `detach()` for the user's code, since export cannot trace it."""
    return tensor.detach() if runs_users_code(sys._getframe(1)) else torch.Tensor.data.__get__(tensor)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if not runs_users_code(sys._getframe(1)):
        torch.Tensor.data.__set__(tensor, value)
    elif _storage_address(value) != _storage_address(tensor) or not same_view(value, tensor):  # not `x.data += 1`
        raise UncacheableError(explained("The function assigns to a tensor's `.data`.", "Use `copy_`."))


_DATA = property(_get_data, _set_data)


def _importing_for_real() -> contextlib.AbstractContextManager[None]:
    """Turns tracing off inside imports, so that no module is left with fake tensors."""
    machinery: Any = importlib._bootstrap
    original = machinery._find_and_load

    def find_and_load(*args: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return original(*args)

    return replace(machinery, "_find_and_load", find_and_load)
