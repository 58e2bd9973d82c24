"""A quick test that nothing in some values has been assigned. Its loops all run in C."""

import collections
import contextvars
import itertools
import operator
import threading
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy

from . import parts


class Watch:
    def __init__(self, values: Sequence[Any], unreferenced: Any = None) -> None:
        """`values` must include each other's parts. No reference to `unreferenced`, one of them, is kept."""
        self._views = [view for value in values for view in _live_views(value)]
        self._lengths = list(map(len, self._views))
        attributes = [each for value in values if value is not unreferenced for each in _attributes(value)]
        self._owners, self._names = [owner for owner, _ in attributes], [name for _, name in attributes]
        self._contents = list(self._read())

    @staticmethod
    def can_see(value: Any) -> bool:
        """An empty cell cannot be read. An array's contents have no identity, and the others' are the thread's."""
        if parts.is_users_function(value):
            return all(cell != parts.EMPTY_CELL for cell in value.__closure__ or ())
        return not isinstance(value, numpy.ndarray | contextvars.ContextVar | threading.local)

    def holds(self) -> bool:
        try:
            return list(map(len, self._views)) == self._lengths and all(map(operator.is_, self._read(), self._contents))
        except (AttributeError, ValueError):  # something has been deleted
            return False

    def _read(self) -> Iterator[Any]:
        return itertools.chain(*self._views, map(getattr, self._owners, self._names))


def _live_views(value: Any) -> list[Collection[Any]]:
    if isinstance(value, type) or parts.opener(type(value)) is parts.open_tensor:
        is_library_class = isinstance(value, type) and not parts.open_class(value)[1]
        return [] if is_library_class else [vars(value).values()]
    views: list[Collection[Any]] = [each.values() for each in parts.attribute_dicts(value)]
    if isinstance(value, dict | types.MappingProxyType):
        return [*views, value.keys(), value.values()]
    return [*views, value] if isinstance(value, list | set | collections.deque) else views


def _attributes(value: Any) -> list[tuple[Any, str]]:
    """Those that no dict holds."""
    if parts.is_users_function(value):
        cells = [(cell, "cell_contents") for cell in value.__closure__ or ()]
        return [*cells, *((value, name) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    if parts.has_attributes(value):
        return [(value, name) for name in ("__class__", "__dict__", *parts.slots(type(value))) if hasattr(value, name)]
    return []
