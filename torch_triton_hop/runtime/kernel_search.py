"""Whether code that has not been traced may launch a kernel, as far as the names in it show.

Unlike `bytecode.reach_of`, this walks whole models, so it has no depth limit, skips plain data, and stops at a kernel.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import triton
from triton.runtime.jit import KernelInterface

from ..description.source_hash import closure_variables
from ..utils.user_code import is_users
from .bytecode import names_in, wrapped_by

Frame = tuple[types.CodeType, dict[str, Any], dict[str, Any]]  # its code, globals and locals
_CACHED: type = type(functools.cache(id))


def frames_reach_kernel(frames: list[Frame]) -> bool:
    values = (each for code, outer, own in frames for each in (*globals_named(code, outer), *own.values()))
    return reaches_kernel(values, (code for code, _, _ in frames))


def globals_named(code: types.CodeType, values: dict[str, Any]) -> list[Any]:
    return _named(names_in(code), values.items())


def reaches_kernel(values: Iterable[Any], codes: Iterable[types.CodeType] = ()) -> bool:
    """Follows the user's functions through the globals and attributes that they name, and through their closures.

    `codes` are running already, and name further attributes.
    """
    waiting, seen = list(values), {}
    names = {"__call__", "__wrapped__", "forward", "backward"}.union(*map(names_in, codes))
    namespaces: list[Any] = []
    while waiting:
        while waiting:
            if id(value := waiting.pop()) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), KernelInterface) or value is triton:
                return True
            waiting += _held_by(value)
            namespaces += _namespaces_of(value)
            if type(value) is types.FunctionType and is_users(value.__globals__.get("__name__")):
                names |= names_in(value.__code__)
        waiting = [each for space in namespaces for each in _named(names, space.items()) if id(each) not in seen]
    return False


def _held_by(value: Any) -> Iterator[Any]:
    if type(value) is types.FunctionType:
        yield from closure_variables(value).values()
    elif issubclass(type(value), torch.nn.Module):
        yield from vars(value).get("_modules", {}).values()
    elif type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        yield from (each for each in items if callable(each) or is_users(type(each).__module__))
    elif type(value) is _CACHED:
        yield vars(value).get("__wrapped__")
    else:
        yield from wrapped_by(value)


def _namespaces_of(value: Any) -> list[Any]:
    """The dicts in which a name may be looked up on the value. None of the user's code is run to find them."""
    if type(value) is types.FunctionType:
        return [vars(value), *([value.__globals__] if is_users(value.__globals__.get("__name__")) else [])]
    if type(value) is types.ModuleType:
        return [vars(value)] if is_users(value.__name__) else []
    is_class = issubclass(type(value), type)
    spaces = [vars(each) for each in inspect.getmro(value if is_class else type(value)) if is_users(each.__module__)]
    if spaces and not is_class:
        with contextlib.suppress(AttributeError):
            spaces.append(object.__getattribute__(value, "__dict__"))
    return spaces


def _named(names: set[str], items: Iterable[tuple[str, Any]]) -> list[Any]:
    return [value for name, value in list(items) if name in names]
