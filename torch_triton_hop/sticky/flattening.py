"""Reduces a call to its tensors and a hashable *structure*. This runs on every call, so it is written for speed.

Equal structures have equal circumstances, but for the layouts of the tensors, while what they name by id is alive.
"""

import collections
import contextlib
import itertools
import operator
import types
import weakref
from collections.abc import Collection
from typing import Any

import torch

from . import parts
from .parts import PLAIN, open_by_identity, open_module, open_tensor, opener

_MOST_STRUCTURES = 1024

_unchanging: dict[int, Any] = {}  # by id
_watches: dict[int, "_Watch"] = {}  # by the id of a module
_module_structures: dict[Any, object] = {}  # a token for each, which is quicker to hash


def flatten(values: Collection[Any], structure: list[Any]) -> list[torch.Tensor]:
    """Adds to `structure`."""
    tensors: list[torch.Tensor] = []
    _flatten(values, structure, tensors, {}, None)
    if len(set(map(id, tensors))) < len(tensors):
        first: dict[int, int] = {}
        structure.append(tuple([first.setdefault(id(each), len(first)) for each in tensors]))
    return tensors


def _flatten(
    values: Collection[Any], structure: list[Any], tensors: list[Any], seen: dict[int, int], opened: list[Any] | None
) -> None:
    """Inside a module, `opened` collects what its watch must look at."""
    for value in values:
        kind = type(value)
        if kind is torch.Tensor and not value.__dict__ and opened is None:
            tensors.append(value)
            structure.append(value.dtype)
        elif (identity := id(value)) in _unchanging:
            structure.append(identity)
        elif kind in PLAIN:
            structure += kind, value
        elif kind is float:
            structure += kind, value.hex()  # 0.0 equals -0.0, and NaN not even itself
        elif identity in seen:
            structure.append(seen[identity])
        else:
            seen[identity] = len(seen)
            open_value = opener(kind)
            if open_value is open_module and opened is None:
                watch = _watches.get(identity)
                watch = watch if watch is not None and watch.holds(value) else _Watch(value)
                structure.append(watch.token)
                tensors += watch.tensors
                continue
            if open_value is open_tensor:
                tensors.append(value)
            if opened is not None:
                opened.append(value)
            mark, names, items = open_value(value)
            structure += kind, mark, names
            if items:
                _flatten(items, structure, tensors, seen, opened)


def note_unchanging(values: Collection[Any]) -> None:
    """Python modules, kernels, and the classes and functions of libraries need not be opened again."""
    for value in values:
        open_value = opener(type(value))
        is_definition = isinstance(value, type | types.FunctionType) and not parts.is_users_function(value)
        if open_value is open_by_identity or (is_definition and not open_value(value)[1]):
            _unchanging[id(value)] = value


class _Watch:
    """A flattened module, and a test that nothing in it has been assigned since. The test's loops all run in C."""

    def __init__(self, module: torch.nn.Module) -> None:
        structure: list[Any] = []
        opened: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        _flatten([module], structure, self.tensors, {}, opened)
        if len(_module_structures) >= _MOST_STRUCTURES:
            _module_structures.clear()
        self.token = _module_structures.setdefault(tuple(structure), object())
        self._kind, self._state = type(module), vars(module)
        self._views = [view for value in opened for view in _live_views(value)]
        self._lengths = list(map(len, self._views))
        attributes = [each for value in opened[1:] for each in _attributes(value)]
        self._owners, self._names = [owner for owner, _ in attributes], [name for _, name in attributes]
        with contextlib.suppress(ValueError):  # an empty cell
            self._contents = list(self._read())
            self._keep_for(module, opened)

    def _keep_for(self, module: torch.nn.Module, opened: list[Any]) -> None:
        held = (item for value in opened for item in opener(type(value))(value)[2])
        has_array = any(opener(type(each)) is parts.open_array for each in opened)  # whose contents have no identity
        if has_array or any(each is module for each in held):  # if it holds itself, we would keep it for ever
            _watches.pop(id(module), None)
            return
        identity = id(module)
        self._module = weakref.ref(module, lambda _: _watches.pop(identity, None))
        _watches[identity] = self

    def holds(self, module: torch.nn.Module) -> bool:
        if type(module) is not self._kind or module.__dict__ is not self._state:
            return False
        try:
            return list(map(len, self._views)) == self._lengths and all(map(operator.is_, self._read(), self._contents))
        except (AttributeError, ValueError):  # something has been deleted
            return False

    def _read(self) -> Any:
        return itertools.chain(*self._views, map(getattr, self._owners, self._names))


def _live_views(value: Any) -> list[Collection[Any]]:
    views: list[Collection[Any]] = [each.values() for each in parts.attribute_dicts(value)]
    if isinstance(value, dict):
        return [*views, value.keys(), value.values()]
    if isinstance(value, type) or opener(type(value)) is open_tensor:
        return [vars(value).values()]
    return [*views, value] if isinstance(value, list | set | collections.deque) else views


def _attributes(value: Any) -> list[tuple[Any, str]]:
    """Those that no dict holds."""
    if parts.is_users_function(value):
        cells = [(cell, "cell_contents") for cell in value.__closure__ or ()]
        return [*cells, *((value, name) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    if parts.has_attributes(value):
        return [(value, name) for name in ("__class__", "__dict__", *parts.slots(type(value))) if hasattr(value, name)]
    return []
