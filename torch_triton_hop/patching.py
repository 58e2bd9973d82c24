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
    original = getattr(owner, name)
    replacement = replace(owner, name, ours := wrapper(original))

    def undo() -> None:
        if not _unlink(getattr(owner, name), ours, original):
            replacement.__exit__()

    return Undo(undo)


def _unlink(outer: Any, ours: Any, original: Any) -> bool:
    """If a library has wrapped our function since, its wrapper stays, and calls the original from now on."""
    while outer is not ours and (inner := getattr(outer, "__wrapped__", None)) is not None:
        if inner is ours:
            cells = [cell for cell in getattr(outer, "__closure__", None) or () if cell.cell_contents is ours]
            for cell in cells:
                outer.__wrapped__ = cell.cell_contents = original
            return bool(cells)
        outer = inner
    return False
