"""What the C launcher remembers for each key, in the form that csrc/router.h reads."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...utils import events

MOST_ROUTES = 1024  # for each site or kernel

# A condition that the launcher checks before each launch. It is one of:
#   (dict, key, value)           the dict has this very object there, or with `...` for the value, nothing
#   (dict or list, ..., size)    it has this many items
#   (list, 0, value)             this very object is its first item
Watch = tuple[Any, Any, Any]

# A dict, a key, and what each launch stores there.
Note = tuple[dict[Any, Any], Any, Any]


class Route(NamedTuple):
    target: Any
    watches: tuple[Watch, ...] = ()  # the route holds for as long as they all do
    notes: tuple[Note, ...] = ()
    details: tuple[Any, ...] = ()


class LauncherLog:
    """Emits the events of one call site or kernel. Each reason for a fallback is logged only once."""

    def __init__(self, log: logging.Logger, kernels: Iterable[str], is_eager: bool) -> None:
        self._log, self._is_eager = log, is_eager
        self._kernels = ", ".join(f"`{name}`" for name in dict.fromkeys(kernels))
        self._logged: set[str] = set()

    def report_packed(self) -> None:
        events.emit(events.LaunchPacked(self._kernels, self._is_eager), self._log)

    def report_fallback(self, reason: str) -> None:
        log = None if reason in self._logged else self._log
        self._logged.add(reason)
        events.emit(events.LauncherFellBack(self._kernels, self._is_eager, reason), log)


def remember(routes: dict[Any, Any], key: Any, route: Any) -> None:
    """Stores the route, and drops the oldest ones beyond MOST_ROUTES."""
    routes[key] = route
    while len(routes) > MOST_ROUTES:
        with contextlib.suppress(RuntimeError):  # another thread has just changed it
            routes.pop(next(iter(routes)), None)


def same_entries(mapping: dict[Any, Any], keys: Iterable[Any]) -> list[Watch]:
    """Watches that the dict keeps what it now has, or lacks, for these keys."""
    return [(mapping, key, mapping.get(key, ...)) for key in keys] if mapping else [same_size(mapping)]


def same_attributes(owner: Any, *names: str) -> list[Watch]:
    return same_entries(vars(owner), names)


def still_empty(container: dict[Any, Any] | list[Any]) -> Watch:
    return container, ..., 0


def same_size(container: dict[Any, Any] | list[Any]) -> Watch:
    return container, ..., len(container)
