"""Unpacks one Python value into its children, as a pytree node does, but for any object.

The guards, their fast check and the undoing of side effects all walk values through this module. To support another
type, add a row to `_UNPACKERS`. Manifests store the contexts and the children's names as text, so keep those as is.
"""

import argparse
import collections
import configparser
import contextvars
import dataclasses
import enum
import functools
import numbers
import operator
import os
import re
import threading
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime.jit import JITCallable, KernelInterface, TensorWrapper

from ...compat.private import FakeTensor, OperatorBase, OpOverloadPacket
from ...description.kernel_id import current_digest, layers
from ...errors import UncacheableError, explained
from ...utils.user_code import is_users
from ..library_calls import is_allowed_call, locate_builtin

# The context (all that matters of the value besides its children), the names of the children, and the children.
Unpacked = tuple[Hashable, Any, Collection[Any]]
Unpacker = Callable[[Any], Unpacked]

CONSTANT_TYPES = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device))
MUTABLE = (dict, list, set, collections.deque)
LRU_CACHE = type(functools.cache(id))
EMPTY_CELL = types.CellType()  # comparing a cell with this one does not touch the cell's contents
STATE = "<state>"  # the name of the child that `_library_state` gives

_BY_REPR: tuple[Any, ...] = (numbers.Number, str, bytes, range, slice, os.PathLike, re.Pattern)
_BY_REPR += (operator.itemgetter, operator.attrgetter, operator.methodcaller, types.EllipsisType, numpy.generic)
_BY_REPR += (tl.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
# Library classes that keep all their state in attributes, as a class of the user's does.
_RECORDS: tuple[Any, ...] = (types.SimpleNamespace, argparse.Namespace, configparser.RawConfigParser, threading.local)
_RECORDS += (collections.UserDict, collections.UserList, collections.ChainMap)
_RECORDS += (TensorWrapper, torch.distributions.Distribution, torch.distributions.Transform)
# Locks, loggers, annotations and the like. What the function computes does not depend on their state.
_STATELESS_MODULES = ("_abc", "_thread", "dataclasses", "inspect", "logging", "typing", "typing_extensions")
_STATELESS_TYPES = ("_CudaDeviceProperties", "_Environ", "NotImplementedType", "nullcontext", "Stream", "UnionType")
_WRAPPED = ("__wrapped__", "registry", "_abstract_fn")  # the last two are of singledispatch and triton_op
_MODULE_DICTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}
_TENSOR_INTERNALS = re.compile(r"_(is_param|(has_)?dynamo|specialize_on|is_buffer)")


def _choose_unpacker(kind: type) -> Unpacker:
    for kinds, unpack in _UNPACKERS:
        if issubclass(kind, kinds):
            return unpack
    if issubclass(kind, dict | list | tuple | collections.deque):
        if is_users(kind.__module__):
            return unpack_users_container
        return unpack_dict if issubclass(kind, dict) else unpack_sequence
    if is_users(kind.__module__) or dataclasses.is_dataclass(kind) or issubclass(kind, _RECORDS):
        return unpack_object
    return unpack_library_object


def _find_slots(kind: type) -> list[str]:
    members = ((name, each) for base in kind.__mro__ for name, each in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType) and name != "__dict__"]


# These are no decorators, because mypy would then not accept a class as a hashable argument.
unpacker_for: Callable[[type], Unpacker] = functools.lru_cache(maxsize=4096)(_choose_unpacker)
_slots_of: Callable[[type], list[str]] = functools.lru_cache(maxsize=4096)(_find_slots)
_is_users = functools.lru_cache(maxsize=4096)(is_users)


def unpack_sequence(sequence: Any) -> Unpacked:
    return None, range(len(sequence)), sequence


def unpack_dict(mapping: Any) -> Unpacked:
    return None, tuple(mapping), mapping.values()


def unpack_set(items: Any) -> Unpacked:
    return tuple(sorted(map(key_text, items))), (), ()


def unpack_by_repr(value: Any) -> Unpacked:
    return repr(value), (), ()


def unpack_enum(member: Any) -> Unpacked:
    return repr(member), ("__class__",), (type(member),)


def unpack_array(array: Any) -> Unpacked:
    return (str(array.dtype), array.shape, array.tobytes()), (), ()


def unpack_method(method: Any) -> Unpacked:
    return None, ("__self__", "__func__"), (method.__self__, method.__func__)


def unpack_partial(partial: Any) -> Unpacked:
    return None, ("func", "args", "keywords"), (partial.func, partial.args, partial.keywords)


def unpack_constexpr(constexpr: Any) -> Unpacked:
    return None, ("value",), (constexpr.value,)


def unpack_context_variable(variable: Any) -> Unpacked:
    return None, ("value",), (variable.get(None),)


def unpack_object(value: Any) -> Unpacked:
    in_slots = {name: getattr(value, name) for name in _slots_of(type(value)) if hasattr(value, name)}
    children = {**getattr(value, "__dict__", {}), **in_slots, "__class__": type(value)}
    return None, tuple(children), children.values()


def unpack_users_container(value: Any) -> Unpacked:
    _, keys, items = unpack_dict(value) if isinstance(value, dict) else unpack_sequence(value)
    _, names, attributes = unpack_object(value)
    return None, (*keys, *names), (*items, *attributes)


def unpack_module(module: Any) -> Unpacked:
    state = module.__dict__
    own = {name: state[name] for name in state if name not in _MODULE_INTERNALS}
    children = {**own, **state["_parameters"], **state["_buffers"], **state["_modules"], "__class__": type(module)}
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:  # their keys differ from one process to the next
        hooks = (*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values())
        children.update({f"hook{index}": hook for index, hook in enumerate(hooks)})
    return None, tuple(children), children.values()


def unpack_tensor(tensor: Any) -> Unpacked:
    """The children are the attributes that the user has set. Those of a fake tensor are all torch's."""
    own = vars(tensor)
    names = [name for name in own if type(tensor) is not FakeTensor and not _TENSOR_INTERNALS.match(name)]
    return None, tuple(names), [own[name] for name in names]


def unpack_function(function: Any) -> Unpacked:
    """Globals are no children. A build finds the ones that are read, in trace/find_globals.py."""
    if not is_users_function(function):
        return unpack_library_object(function)
    children = {name: each for name, each in vars(function).items() if name[:2] != "__"} | closure_of(function)
    children |= {name: each for name in ("__defaults__", "__kwdefaults__") if (each := getattr(function, name))}
    return id(function.__code__), tuple(children), children.values()


def unpack_class(cls: Any) -> Unpacked:
    if not _is_users(cls.__module__):
        return cls, (), ()
    internal = "_" if issubclass(cls, enum.Enum) else "__"
    own = {name: each for name, each in vars(cls).items() if not name.startswith(internal) or is_users_function(each)}
    return None, (*own, "__bases__"), (*own.values(), cls.__bases__)


def unpack_by_id(value: Any) -> Unpacked:
    return id(value), (), ()


def unpack_kernel(kernel: Any) -> Unpacked:
    """The context holds what may change within a process: the configs, and the globals that the kernel reads."""
    configs = (config for layer in layers(kernel) for config in vars(layer).get("configs", ()))
    settings = [(id(config.pre_hook), repr(config.all_kwargs())) for config in configs]
    *_, jitted = layers(kernel)
    return (id(kernel), *settings, current_digest(jitted)), (), ()


def unpack_library_object(value: Any) -> Unpacked:
    """A function or an op has its name as context, and what it wraps as children. A logger or a lock has neither."""
    own = getattr(value, "__dict__", {})
    wrapped = (name for name in _WRAPPED if callable(value) and (name in own or hasattr(type(value), name)))
    children = {name: getattr(value, name) for name in wrapped}
    if isinstance(value, staticmethod | classmethod | property):
        children = {"function": value.fget if isinstance(value, property) else value.__func__}
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | type | None):
        children["__self__"] = value.__self__
    if (state := _library_state(value)) is not None or "__wrapped__" in children:
        children[STATE] = state  # also None, or another decorator's state would pass as one that old variants lack
    context = qualified_name(value) + _decorator_state(value) if callable(value) else None
    return context, tuple(children), children.values()


def _refuse(value: Any) -> Unpacked:
    cause = f"The function can see a {type(value).__qualname__}, which the cache cannot look into."
    raise UncacheableError(explained(cause, "Use the module that it was made from."))


# The first row that matches a value's type wins.
_UNPACKERS: list[tuple[Any, Unpacker]] = [
    (torch.Tensor, unpack_tensor),
    (torch.jit.ScriptModule, _refuse),
    (torch.nn.Module, unpack_module),
    (enum.Enum, unpack_enum),
    (types.FunctionType, unpack_function),
    (type, unpack_class),
    (types.ModuleType, unpack_by_id),
    ((KernelInterface, JITCallable), unpack_kernel),
    (types.MethodType, unpack_method),
    (functools.partial, unpack_partial),
    (tl.constexpr, unpack_constexpr),
    ((set, frozenset), unpack_set),
    (types.MappingProxyType, unpack_dict),
    (contextvars.ContextVar, unpack_context_variable),
    (numpy.ndarray, unpack_array),
    (_BY_REPR, unpack_by_repr),
]


def _library_state(value: Any) -> Any:
    """The state of the few kinds of library objects that are immutable and that we can read. None for any other."""
    if isinstance(value, torch.autocast):
        return value.device, value.fast_dtype, value._enabled
    is_pybind_enum = hasattr(type(value), "__members__")
    if is_pybind_enum or isinstance(value, numpy.dtype | numpy.finfo | numpy.iinfo | torch.qscheme):
        return repr(value)
    if _is_defined_in(value, "contextlib") and (manager := closure_of(value).get("self")) is not None:
        made_from = tuple(getattr(manager, name, None) for name in ("func", "args", "kwds"))
        return manager if _is_users(type(manager).__module__) else made_from  # it is used as a decorator
    return None


def _decorator_state(function: Any) -> str:
    """What `torch.jit.script` and the autocast decorators keep inside the function that they return, as text."""
    if isinstance(function, torch.jit.ScriptFunction):
        return function.code
    held = closure_of(function).values() if _is_defined_in(function, "torch.amp.autocast_mode") else ()
    casts = [_library_state(each) for each in held if isinstance(each, torch.autocast)]
    return "".join(f" {each}" for each in (*casts, *(each for each in held if type(each) in CONSTANT_TYPES)))


def _is_defined_in(value: Any, module: str) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") == module


def is_opaque(value: Any) -> bool:
    """Whether it is a library object that may have state or side effects which its children do not show."""
    kind = type(value)
    if unpacker_for(kind) is not unpack_library_object or kind is object or _library_state(value) is not None:
        return False
    if isinstance(value, types.BuiltinFunctionType):
        return not is_allowed_call(*locate_builtin(value))
    is_torchs_code = callable(value) and kind.__module__.startswith("torch.")
    is_code = is_torchs_code or hasattr(kind, "__get__") or isinstance(value, numpy.ufunc | types.GenericAlias)
    return not (is_code or kind.__module__ in _STATELESS_MODULES or kind.__name__ in _STATELESS_TYPES)


def mutable_storage(value: Any) -> tuple[list[Any], list[tuple[Any, str]]]:
    """Where an assignment could change the value's children: containers, and attributes as `(owner, name)`.

    A slot or a cell may be unassigned. The container of a class is the read-only proxy of its dict.
    """
    unpack = unpacker_for(type(value))
    if is_users_function(value):
        cells = [(cell, "cell_contents") for cell in value.__closure__ or ()]
        return [vars(value)], [*cells, *((value, name) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    if unpack is unpack_tensor or (unpack is unpack_class and _is_users(value.__module__)):
        return [vars(value)], []
    containers = [value] if isinstance(value, (*MUTABLE, types.MappingProxyType)) else []
    if unpack not in (unpack_object, unpack_module, unpack_users_container):
        return containers, []
    names = ["__class__", *_slots_of(type(value))]
    if hasattr(value, "__dict__"):
        names.append("__dict__")
        containers += vars(value), *(vars(value)[name] for name in _MODULE_DICTS if unpack is unpack_module)
    return containers, [(value, name) for name in names]


def object_named_by_id(value: Any) -> Any:
    """The object whose id is in the value's context, or None. Whoever keeps the context must keep that alive."""
    if is_users_function(value):
        return value.__code__
    return value if unpacker_for(type(value)) in (unpack_by_id, unpack_kernel) else None


def is_users_function(value: Any) -> bool:
    """Goes by the function's globals, since `functools.wraps` gives a library's wrapper the user's `__module__`."""
    return type(value) is types.FunctionType and _is_users(value.__globals__.get("__name__"))


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function closes over, by name, with None for one that has not been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: None if cell == EMPTY_CELL else cell.cell_contents for name, cell in cells}


def qualified_name(value: Any) -> str:
    """The name of a function, class or op. It leaves out a module of the user's, which is `__main__` only at times."""
    if isinstance(value, OperatorBase | OpOverloadPacket):
        return str(value)
    module = getattr(value, "__module__", None) or ""
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name if _is_users(module) else f"{module}.{name}"


def key_text(key: Any) -> str:
    """A dict's key or a set's item, as text that is the same in every process."""
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    return qualified_name(key) if isinstance(key, type | types.FunctionType) else repr(key)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
