"""The C launcher's cache entries and their guards, in the form that csrc/dispatcher.h reads."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...utils import events

MAX_ENTRIES = 1024  # for each call site or kernel

# A guard is a condition that the launcher checks before each launch. It is one of:
#   (dict, key, value)           the dict has this very object there, or with `...` for the value, nothing
#   (dict or list, ..., size)    it has this many items
#   (list, 0, value)             this very object is its first item
Guard = tuple[Any, Any, Any]

# An assignment that each launch makes: a dict, a key, and the value to store there.
Assignment = tuple[dict[Any, Any], Any, Any]


class CacheEntry(NamedTuple):
    """A cache entry: what the dispatcher does for one key."""

    target: Any
    guards: tuple[Guard, ...] = ()  # the entry holds for as long as they all do
    assignments: tuple[Assignment, ...] = ()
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


def remember(cache: dict[Any, Any], key: Any, entry: Any) -> None:
    """Stores the entry, and drops the oldest ones beyond MAX_ENTRIES."""
    cache[key] = entry
    while len(cache) > MAX_ENTRIES:
        with contextlib.suppress(RuntimeError):  # another thread has just changed it
            cache.pop(next(iter(cache)), None)


def same_entries(mapping: dict[Any, Any], keys: Iterable[Any]) -> list[Guard]:
    """Guards that the dict keeps what it now has, or lacks, for these keys."""
    return [(mapping, key, mapping.get(key, ...)) for key in keys] if mapping else [same_size(mapping)]


def same_attributes(owner: Any, *names: str) -> list[Guard]:
    return same_entries(vars(owner), names)


def still_empty(container: dict[Any, Any] | list[Any]) -> Guard:
    return container, ..., 0


def same_size(container: dict[Any, Any] | list[Any]) -> Guard:
    return container, ..., len(container)
