"""Reduces a call to its tensors and a hashable *structure*. This runs on every call, so it is written for speed.

Equal structures have equal circumstances, but for the layouts of the tensors, while what they name by id is alive.
Modules and the function's surroundings seldom change, so they are flattened once and then only watched.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from .fast_check import can_watch, watch
from .state import Place, settings
from .walk import PLAIN, open_module, open_tensor, opener

_MOST_TOKENS = 1024

_modules: dict[int, "_FlatModule"] = {}  # by id
_tokens: dict[Any, object] = {}  # one for each watched structure, and quicker to hash


class Flattener:
    def __init__(self, function: Callable[..., Any], places: Sequence[Place]) -> None:
        self.places, self._function = places, function
        variables = [place for place in places if place.is_variable]
        self._namespaces = [place.namespace(function) for place in variables]
        self._names = [place.name for place in variables]
        self._queries = [(place.namespace(function).get, place.name) for place in places if not place.is_variable]
        self._surroundings: _Flat | None = None
        self._is_watchable = True

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
        structure: list[Any] = [settings(), torch.is_grad_enabled(), len(args), *kwargs]
        if self._queries:
            structure += [get(name) for get, name in self._queries]
        values, tensors = (*args, *kwargs.values()), []  # type: ignore[var-annotated]
        roots = [self._function, *map(dict.get, self._namespaces, self._names)]
        if (flat := self._watched(roots)) is None:
            _flatten((*values, *roots), structure, tensors, {}, None)
        else:
            structure.append(flat.token)
            _flatten(values, structure, tensors, flat.seen.copy(), None)
        if len(set(map(id, tensors))) < len(tensors):
            first: dict[int, int] = {}
            structure.append(tuple([first.setdefault(id(each), len(first)) for each in tensors]))
        return tuple(structure), tensors

    def _watched(self, roots: list[Any]) -> "_Flat | None":
        flat = self._surroundings
        if flat is not None and all(map(operator.is_, roots, flat.roots)) and flat.is_unchanged():
            return flat
        self._surroundings = None
        if self._is_watchable:
            flat = _Flat(roots)
            self._is_watchable = flat.is_watchable and not flat.tensors  # which we must not keep alive
            self._surroundings = flat if self._is_watchable else None
        return self._surroundings


class _Flat:
    """Some values, flattened once: a token for their structure, their tensors, and a test that they are unchanged."""

    def __init__(self, roots: list[Any], module: Any = None) -> None:
        structure: list[Any] = []
        opened: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.seen: dict[int, int] = {}
        _flatten(roots, structure, self.tensors, self.seen, opened)
        if len(_tokens) >= _MOST_TOKENS:
            _tokens.clear()
        self.token = _tokens.setdefault(tuple(structure), object())
        self.roots = [each for each in roots if each is not module or module is None]
        # If the module holds itself, we would keep it alive for ever.
        held = (item for value in opened for item in opener(type(value))(value)[2])
        self.is_watchable = all(map(can_watch, opened)) and (module is None or all(each is not module for each in held))
        self.is_unchanged = watch(opened if self.is_watchable else (), module)


class _FlatModule(_Flat):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__([module], module)
        identity, self.kind, self.state = id(module), type(module), vars(module)
        self._reference = weakref.ref(module, lambda _: _modules.pop(identity, None))
        _modules.pop(identity, None)
        if self.is_watchable:
            _modules[identity] = self


def _flatten(
    values: Collection[Any], structure: list[Any], tensors: list[Any], seen: dict[int, int], opened: list[Any] | None
) -> None:
    """Appends the values to `structure` and `tensors`. `opened`, if given, collects what a watch must look at."""
    for value in values:
        kind = type(value)
        if kind is torch.Tensor and not value.__dict__ and opened is None:
            tensors.append(value)
            structure.append(value.dtype)
        elif kind in PLAIN:
            structure += kind, value
        elif kind is float:
            structure += kind, value.hex()  # 0.0 equals -0.0, and NaN not even itself
        elif (identity := id(value)) in seen:
            structure.append(seen[identity])
        elif (open_value := opener(kind)) is open_module and opened is None:
            seen[identity], flat = len(seen), _modules.get(identity)
            if flat is None or kind is not flat.kind or value.__dict__ is not flat.state or not flat.is_unchanged():
                flat = _FlatModule(value)
            structure.append(flat.token)
            tensors += flat.tensors
        else:
            seen[identity] = len(seen)
            if open_value is open_tensor:
                tensors.append(value)
            if opened is not None:
                opened.append(value)
            mark, names, items = open_value(value)
            structure += kind, mark, names
            if items:
                _flatten(items, structure, tensors, seen, opened)
