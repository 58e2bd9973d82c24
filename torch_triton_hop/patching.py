"""Reversible changes to other people's modules and classes."""

import pkgutil
from collections.abc import Callable
from typing import Any


class Undo:
    """What a change returns. Ignoring it leaves the change in effect; the end of a `with` block takes it back."""

    def __init__(self, undo: Callable[[], object] | None) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        if self._undo is not None:
            self._undo()


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute. Undoing puts back exactly what `owner` itself held: a staticmethod, or nothing at all."""
    had_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    return Undo(lambda: setattr(owner, name, original) if had_own else delattr(owner, name))


def wrap(target: str, wrapper: Callable[[Any], Any]) -> Undo:
    """Replace `target`, given as "module:Class.attribute" or "module:attribute", with `wrapper(its value)`."""
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    return replace(owner, name, wrapper(getattr(owner, name)))
