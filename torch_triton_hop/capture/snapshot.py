"""Undoes what a hook, a pruning function or a guarded call does to Python objects when it is tried during tracing."""

import builtins
import collections
import enum
import functools
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from ..description.source_hash import instructions_of
from ..runtime import bytecode
from ..runtime.bytecode import is_library, module_name, reach_of

_STATELESS = (int, float, str, bytes, tuple, frozenset, range, type(None), enum.Enum, functools.partial)
_STATELESS += (types.MethodType, staticmethod, classmethod, property, type(functools.cache(id)), type(os.environ))  # type: ignore[assignment]
_STATELESS += (torch.Tensor, torch.dtype, torch.device)  # type: ignore[assignment]
_BUILTINS_WITH_EFFECTS = ("breakpoint", "eval", "exec", "globals", "input", "open", "print")
_HARMLESS_PACKAGES = (
    "builtins",
    "collections",
    "dataclasses",
    "functools",
    "itertools",
    "math",
    "operator",
    "torch",
    "triton",
)
_MUTATING_METHODS = {*bytecode.ADDING_METHODS, *bytecode.REMOVING_METHODS, "setdefault"}
_CONTAINERS = (list, set, collections.deque)
_ABSENT = object()


class Snapshot:
    """The contents of the objects, cells and globals that a function can reach without its arguments.

    `is_complete` is False if it can reach state that cannot be put back, such as an iterator, a file or `random`.
    """

    def __init__(self, function: Any) -> None:
        reach = reach_of(function)
        objects = [
            each for each in reach.objects.values() if each is not os or reach.names.isdisjoint(("environ", "getenv"))
        ]
        objects += {base for each in objects for base in type(each).__mro__ if not is_library(base)}
        self._saved = [(each, contents) for each in objects if (contents := _contents(each)) is not None]
        instructions = list(reach.instructions())
        rebound = [(function, each.argval) for function, each in instructions if each.opname in bytecode.GLOBAL_STORES]
        self._globals = [(each.__globals__, name, each.__globals__.get(name, _ABSENT)) for each, name in rebound]
        self.unrestorable = [each for each in objects if not _can_be_restored(each)]
        self.is_complete = not self.unrestorable
        # What some call may change, though the one during tracing need not. A descriptor's block shape is no state.
        stores = any(each.opname in bytecode.ITEM_STORES and each.argval != "block_shape" for _, each in instructions)
        may_write = stores or not reach.names.isdisjoint(_MUTATING_METHODS)
        holders = (each for each in objects if _holds_state(each))
        self.changed_objects = {id(each) for each in holders if may_write or not _can_be_restored(each)}
        self.changed_globals = {name for _, name, _ in self._globals}
        self.was_restored = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        self.restore()

    def leave_out(self, namespace: dict[str, Any]) -> None:
        """Stops watching the module that has these globals."""
        self._saved = [pair for pair in self._saved if getattr(pair[0], "__dict__", None) is not namespace]

    def changed(self) -> list[Any]:
        return [owner for owner, contents in self._saved if _differs(owner, contents)]

    def has_changed(self) -> bool:
        is_rebound = any(space.get(name, _ABSENT) is not value for space, name, value in self._globals)
        return is_rebound or bool(self.changed())

    def restore(self) -> None:
        """Puts back what has changed, and notes it in `changed_objects`."""
        for owner, contents in self._saved:
            if _differs(owner, contents):
                self.changed_objects.add(id(owner))
                _restore_contents(owner, contents)
                self.was_restored = True
        for space, name, value in self._globals:
            self.was_restored |= space.get(name, _ABSENT) is not value
            space.pop(name, None) if value is _ABSENT else space.update({name: value})

    @property
    def may_have_changed(self) -> bool:
        return not self.is_complete or self.was_restored or bool(self.changed_globals)


def _differs(owner: Any, contents: list[Any]) -> bool:
    return list(map(id, _contents(owner) or ())) != list(map(id, contents))


def _can_be_restored(value: Any) -> bool:
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | type | None):
        return False
    if isinstance(value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type):
        if (module_name(value) or "").partition(".")[0] in _HARMLESS_PACKAGES:
            return True
        if isinstance(value, types.FunctionType) and not is_library(value):
            return all(map(functools.partial(_is_harmless, value), instructions_of(value.__code__)))
    is_tritons = type(value).__module__.startswith("triton.")
    return is_tritons or isinstance(value, _STATELESS) or _contents(value) is not None


def _holds_state(value: Any) -> bool:
    return not (is_library(value) or isinstance(value, (*_STATELESS, types.CellType, types.FunctionType)))


def _is_harmless(function: types.FunctionType, instruction: Any) -> bool:
    name = instruction.argval
    if instruction.opname != "LOAD_GLOBAL" or name in function.__globals__ or not hasattr(builtins, name):
        return instruction.opname != "IMPORT_NAME" or name.partition(".")[0] in _HARMLESS_PACKAGES
    return name not in _BUILTINS_WITH_EFFECTS


def _contents(value: Any) -> list[Any] | None:
    """What the value holds; for a mapping, keys and values in turn. None if it cannot be restored."""
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, _CONTAINERS):
        return list(value)
    mapping = value if isinstance(value, dict) else vars(value) if _is_plain_object(value) else None
    return None if mapping is None else [each for item in mapping.items() for each in item]


def _is_plain_object(value: Any) -> bool:
    if isinstance(value, types.ModuleType | types.FunctionType | type):
        return not is_library(value)
    is_users = not is_library(type(value)) and not isinstance(value, torch.Tensor) and hasattr(value, "__dict__")
    return is_users or type(value) is types.SimpleNamespace


def _restore_contents(owner: Any, contents: list[Any]) -> None:
    if isinstance(owner, types.CellType):
        setattr(owner, "cell_contents", contents[0]) if contents else delattr(owner, "cell_contents")
    elif isinstance(owner, _CONTAINERS):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(contents)
    elif isinstance(owner, type):
        _restore_items(vars(owner), contents, functools.partial(setattr, owner), functools.partial(delattr, owner))
    else:
        mapping = owner if isinstance(owner, dict) else vars(owner)
        _restore_items(mapping, contents, mapping.__setitem__, mapping.pop)
        for key in contents[::2] if list(mapping) != contents[::2] else ():  # their order
            mapping[key] = mapping.pop(key)


def _restore_items(now: Any, contents: list[Any], assign: Callable[..., Any], delete: Callable[..., Any]) -> None:
    before = dict(zip(contents[::2], contents[1::2], strict=True))
    for key in now.keys() - before.keys():
        delete(key)
    for key, value in before.items():
        if now.get(key, _ABSENT) is not value:
            assign(key, value)
