"""Takes apart the Python values that a function can see: its arguments, its closure and the globals that it reads."""

import argparse
import collections
import dataclasses
import enum
import functools
import numbers
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable, KernelInterface, TensorWrapper

from ..user_code import is_users

# All that matters of the value itself, the names of its parts, and the parts.
Parts = tuple[Hashable, Any, Collection[Any]]
Opener = Callable[[Any], Parts]

PLAIN = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device))

_BY_REPR = (numbers.Number, str, bytes, range, slice, enum.Enum, os.PathLike, re.Pattern, types.EllipsisType)
_BY_REPR += (tl.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)  # type: ignore[assignment]
_RECORDS = (types.SimpleNamespace, argparse.Namespace, TensorWrapper)
_WRAPPED = ("__wrapped__", "__func__", "fget", "_abstract_fn")  # the last is the body of a triton_op
_MODULE_DICTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}


def _choose_opener(kind: type) -> Opener:
    for kinds, chosen in _OPENERS:
        if issubclass(kind, kinds):
            return chosen
    if issubclass(kind, dict | list | tuple | collections.deque):
        items = open_dict if issubclass(kind, dict) else open_sequence
        return functools.partial(_open_users_container, items) if is_users(kind.__module__) else items
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return open_array
    if is_users(kind.__module__) or dataclasses.is_dataclass(kind) or issubclass(kind, _RECORDS):
        return open_object
    return open_library_object


opener: Callable[[type], Opener] = functools.lru_cache(maxsize=4096)(_choose_opener)


def open_sequence(sequence: Any) -> Parts:
    return None, range(len(sequence)), sequence


def open_dict(mapping: Any) -> Parts:
    return None, tuple(mapping), mapping.values()


def open_set(items: Any) -> Parts:
    return tuple(sorted(map(repr, items))), (), ()


def open_by_repr(value: Any) -> Parts:
    return repr(value), (), ()


def open_array(array: Any) -> Parts:
    return (str(array.dtype), array.shape, array.tobytes()), (), ()


def open_object(value: Any) -> Parts:
    in_slots = {name: getattr(value, name) for name in slots(type(value)) if hasattr(value, name)}
    parts = {**getattr(value, "__dict__", {}), **in_slots, "__class__": type(value)}
    return None, tuple(parts), parts.values()


def _find_slots(kind: type) -> list[str]:
    members = ((name, each) for base in kind.__mro__ for name, each in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType) and name != "__dict__"]


slots: Callable[[type], list[str]] = functools.lru_cache(maxsize=4096)(_find_slots)


def _open_users_container(open_items: Opener, value: Any) -> Parts:
    (_, keys, items), (_, names, attributes) = open_items(value), open_object(value)
    return None, (*keys, *names), (*items, *attributes)


def open_module(module: Any) -> Parts:
    state = module.__dict__
    parts = {name: state[name] for name in state if name not in _MODULE_INTERNALS}
    parts = {**parts, **state["_parameters"], **state["_buffers"], **state["_modules"], "__class__": type(module)}
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:  # their keys differ from one process to the next
        hooks = (*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values())
        parts.update({f"hook{index}": hook for index, hook in enumerate(hooks)})
    return None, tuple(parts), parts.values()


def open_tensor(tensor: Any) -> Parts:
    """Only what has been attached to it."""
    parts = {name: each for name, each in vars(tensor).items() if name[0] != "_" and name not in _OF_FAKE_TENSORS}
    return None, tuple(parts), parts.values()


_OF_FAKE_TENSORS = ("constant", "fake_device", "fake_mode", "pytype", "dispatch_keys", "real_tensor")


def open_function(function: Any) -> Parts:
    if not is_users_function(function):
        return open_library_object(function)
    code = function.__code__
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return id(code), (), ()
    parts = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            parts[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            parts[name] = None
    return id(code), tuple(parts), parts.values()


def is_users_function(value: Any) -> bool:
    """`functools.wraps` gives a library's wrapper the user's `__module__`, but not the user's globals."""
    return type(value) is types.FunctionType and _is_users(value.__globals__.get("__name__"))


_is_users = functools.lru_cache(maxsize=4096)(is_users)


def open_class(cls: Any) -> Parts:
    if not _is_users(cls.__module__):
        return cls, (), ()
    if issubclass(cls, enum.Enum):
        return repr(list(cls)), (), ()
    parts = {name: each for name, each in vars(cls).items() if name[:2] != "__" or type(each) is types.FunctionType}
    parts["__bases__"] = cls.__bases__
    return None, tuple(parts), parts.values()


def open_by_identity(value: Any) -> Parts:
    return id(value), (), ()


def open_method(method: Any) -> Parts:
    return None, ("__self__", "__func__"), (method.__self__, method.__func__)


def open_partial(partial: Any) -> Parts:
    return None, ("func", "args", "keywords"), (partial.func, partial.args, partial.keywords)


def open_constexpr(constexpr: Any) -> Parts:
    return None, ("value",), (constexpr.value,)


def open_library_object(value: Any) -> Parts:
    """Of a function or an op, the name and what it wraps. Of a logger or a lock, nothing."""
    own = getattr(value, "__dict__", {})
    names = tuple(name for name in _WRAPPED if name in own or hasattr(type(value), name))
    return (library_name(value) if callable(value) else None), names, [getattr(value, name) for name in names]


def library_name(value: Any) -> str:
    if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(value)
    home = getattr(value, "__module__", None) or ""
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name if home in sys.modules and _is_users(home) else f"{home}.{name}"


_OPENERS: list[tuple[Any, Opener]] = [
    (torch.Tensor, open_tensor),
    (torch.nn.Module, open_module),
    (types.FunctionType, open_function),
    (type, open_class),
    ((KernelInterface, JITCallable, types.ModuleType), open_by_identity),
    (types.MethodType, open_method),
    (functools.partial, open_partial),
    (tl.constexpr, open_constexpr),
    ((set, frozenset), open_set),
    (_BY_REPR, open_by_repr),
]


def named_by_id(value: Any) -> Any:
    """The object whose id stands for the value, if any."""
    if is_users_function(value):
        return value.__code__
    return value if opener(type(value)) is open_by_identity else None


def has_attributes(value: Any) -> bool:
    """Whether its attributes are among its parts."""
    chosen = opener(type(value))
    return chosen in (open_object, open_module) or isinstance(chosen, functools.partial)


def attribute_dicts(value: Any) -> list[dict[Any, Any]]:
    """The dicts in which an object keeps its parts."""
    if not (has_attributes(value) and hasattr(value, "__dict__")):
        return []
    return [vars(value), *(vars(value)[name] for name in _MODULE_DICTS if isinstance(value, torch.nn.Module))]


def is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
