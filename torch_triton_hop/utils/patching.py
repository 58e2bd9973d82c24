"""Reversible changes to other people's modules and classes."""

import contextlib
import pkgutil
import types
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
        if (current := vars(owner).get(name)) is ours:
            replacement.__exit__()
        else:
            _unlink(current, ours, original)

    return Undo(undo)


def _unlink(outer: Any, ours: Any, original: Any) -> None:
    """A library has wrapped our function since. Its wrapper stays, and if it can be made to, calls the original."""
    waiting, seen = [outer], set()
    while waiting:
        if not isinstance(function := waiting.pop(), types.FunctionType) or function in seen:
            continue
        seen.add(function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                if cell.cell_contents is ours:
                    cell.cell_contents = original
                    if vars(function).get("__wrapped__") is ours:
                        vars(function)["__wrapped__"] = original
                else:
                    waiting.append(cell.cell_contents)
