"""Takes apart the Python values that a function can see: its arguments, its closure and the globals that it reads."""

import argparse
import collections
import configparser
import contextvars
import dataclasses
import enum
import functools
import gc
import numbers
import operator
import os
import re
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy
import torch
import torch.utils._pytree as pytree
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensor
from triton.runtime.jit import JITCallable, KernelInterface, TensorWrapper

from ...description.kernel_id import current_digest, layers
from ...errors import UncacheableError, explained
from ...utils.user_code import is_users
from ..library_calls import names_of_builtin, only_computes

# All that matters of the value itself, the names of its parts, and the parts.
Parts = tuple[Hashable, Any, Collection[Any]]
Opener = Callable[[Any], Parts]

PLAIN = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device))

STATE = "<state>"  # the name of a part; see `_known_state`

LRU_CACHE = type(functools.cache(id))

_BY_REPR: tuple[Any, ...] = (numbers.Number, str, bytes, range, slice, os.PathLike, re.Pattern)
_BY_REPR += (operator.itemgetter, operator.attrgetter, operator.methodcaller, types.EllipsisType, numpy.generic)
_BY_REPR += (tl.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
_RECORDS: tuple[Any, ...] = (types.SimpleNamespace, argparse.Namespace, configparser.RawConfigParser, threading.local)
_RECORDS += (collections.UserDict, collections.UserList, collections.ChainMap)
_RECORDS += (TensorWrapper, torch.distributions.Distribution, torch.distributions.Transform)
_WRAPPED = ("__wrapped__", "registry", "_abstract_fn")  # the last two: singledispatch, triton_op
_MODULE_DICTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}


def _choose_opener(kind: type) -> Opener:
    """The function that takes the values of this type apart."""
    for kinds, chosen in _OPENERS:
        if issubclass(kind, kinds):
            return chosen
    if issubclass(kind, dict | list | tuple | collections.deque):
        items = open_dict if issubclass(kind, dict) else open_sequence
        return functools.partial(_open_users_container, items) if is_users(kind.__module__) else items
    if is_users(kind.__module__) or dataclasses.is_dataclass(kind) or issubclass(kind, _RECORDS):
        return open_object
    return open_library_object


# Not as a decorator, with which mypy would not take a class for hashable.
opener: Callable[[type], Opener] = functools.lru_cache(maxsize=4096)(_choose_opener)


def open_sequence(sequence: Any) -> Parts:
    return None, range(len(sequence)), sequence


def open_dict(mapping: Any) -> Parts:
    return None, tuple(mapping), mapping.values()


def open_set(items: Any) -> Parts:
    return tuple(sorted(map(key_text, items))), (), ()


def open_by_repr(value: Any) -> Parts:
    return repr(value), (), ()


def open_member(member: Any) -> Parts:
    return repr(member), ("__class__",), (type(member),)


def refuse(value: Any) -> Parts:
    cause = f"The function can see a {type(value).__qualname__}, which the cache cannot look into."
    raise UncacheableError(explained(cause, "Use the module that it was made from."))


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
    _, keys, items = open_items(value)
    _, names, attributes = open_object(value)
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
    """The parts are what the user has attached to it. A fake one has much else."""
    own = vars(tensor)
    names = [name for name in own if type(tensor) is not FakeTensor and not _IS_TORCHS(name)]
    return None, tuple(names), [own[name] for name in names]


_IS_TORCHS = re.compile(r"_(is_param|(has_)?dynamo|specialize_on|is_buffer)").match


def open_function(function: Any) -> Parts:
    if not is_users_function(function):
        return open_library_object(function)
    parts = {name: each for name, each in vars(function).items() if name[:2] != "__"} | closure_of(function)
    parts |= {name: each for name in ("__defaults__", "__kwdefaults__") if (each := getattr(function, name))}
    return id(function.__code__), tuple(parts), parts.values()


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function closes over, by name, with None for one that has not been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: None if cell == EMPTY_CELL else cell.cell_contents for name, cell in cells}


EMPTY_CELL = types.CellType()  # it is compared without a look at the other's contents


def is_users_function(value: Any) -> bool:
    """Goes by the function's globals, since `functools.wraps` gives a library's wrapper the user's `__module__`."""
    return type(value) is types.FunctionType and _is_users(value.__globals__.get("__name__"))


_is_users = functools.lru_cache(maxsize=4096)(is_users)


def open_class(cls: Any) -> Parts:
    if not _is_users(cls.__module__):
        return cls, (), ()
    is_enum = issubclass(cls, enum.Enum)
    parts = {
        name: each
        for name, each in vars(cls).items()
        if not name.startswith("_" if is_enum else "__") or is_users_function(each)
    }
    parts["__bases__"] = cls.__bases__
    return None, tuple(parts), parts.values()


def open_by_identity(value: Any) -> Parts:
    return (id(value) if isinstance(value, types.ModuleType) else (id(value), *kernel_state(value))), (), ()


def kernel_state(kernel: Any) -> Iterator[Any]:
    """What may change about a kernel within a process: its configs, and the globals that it reads."""
    for layer in layers(kernel):
        for config in vars(layer).get("configs", ()):
            yield id(config.pre_hook), repr(config.all_kwargs())
    yield current_digest(layer)


def open_method(method: Any) -> Parts:
    return None, ("__self__", "__func__"), (method.__self__, method.__func__)


def open_partial(partial: Any) -> Parts:
    return None, ("func", "args", "keywords"), (partial.func, partial.args, partial.keywords)


def open_constexpr(constexpr: Any) -> Parts:
    return None, ("value",), (constexpr.value,)


def open_context_variable(variable: Any) -> Parts:
    return None, ("value",), (variable.get(None),)


def open_library_object(value: Any) -> Parts:
    """Of a function or an op, the name and what it wraps. Of a logger or a lock, nothing."""
    own = getattr(value, "__dict__", {})
    parts = {
        name: getattr(value, name)
        for name in _WRAPPED
        if callable(value) and (name in own or hasattr(type(value), name))
    }
    if isinstance(value, staticmethod | classmethod | property):
        parts = {"function": value.fget if isinstance(value, property) else value.__func__}
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | type | None):
        parts["__self__"] = value.__self__
    if (state := _known_state(value)) is not None:
        parts[STATE] = state
    return (library_name(value) + _settings_of(value) if callable(value) else None), tuple(parts), parts.values()


def _known_state(value: Any) -> Any:
    """For the few kinds of libraries' objects that never change, and that the cache can look into."""
    if isinstance(value, torch.autocast):
        return value.device, value.fast_dtype, value._enabled
    if isinstance(value, numpy.dtype | numpy.finfo | numpy.iinfo | torch.qscheme) or hasattr(
        type(value), "__members__"
    ):
        return repr(value)
    if type(value) is types.FunctionType and value.__globals__.get("__name__") == "contextlib":
        manager = closure_of(value).get("self")  # in a context manager that is used as a decorator
        return None if manager is None else tuple(getattr(manager, name, None) for name in ("func", "args", "kwds"))
    return None


def is_opaque(value: Any) -> bool:
    """Whether it is a library's object that may hold state or have an effect, which its parts do not show."""
    kind = type(value)
    if opener(kind) is not open_library_object or kind is object or _known_state(value) is not None:
        return False
    if isinstance(value, types.BuiltinFunctionType):
        return not only_computes(*names_of_builtin(value))
    is_torchs_code = callable(value) and kind.__module__.startswith("torch.")
    is_code = is_torchs_code or hasattr(kind, "__get__") or isinstance(value, numpy.ufunc | types.GenericAlias)
    return not (is_code or kind.__module__ in _STATELESS_MODULES or kind.__name__ in _STATELESS)


# Locks, loggers, annotations and the like. What the function computes does not depend on their state.
_STATELESS_MODULES = ("_abc", "_thread", "dataclasses", "inspect", "logging", "typing", "typing_extensions")
_STATELESS = ("_CudaDeviceProperties", "_Environ", "NotImplementedType", "nullcontext", "Stream", "UnionType")


def _settings_of(function: Any) -> str:
    """As text, the settings that torch's decorators keep to themselves."""
    if isinstance(function, torch.jit.ScriptFunction):
        return function.code
    if type(function) is not types.FunctionType or function.__globals__.get("__name__") != "torch.amp.autocast_mode":
        return ""
    held = closure_of(function).values()
    casts = [(each.device, each.fast_dtype, each._enabled) for each in held if isinstance(each, torch.autocast)]
    return "".join(f" {each}" for each in (*casts, *(each for each in held if type(each) in PLAIN)))


def library_name(value: Any) -> str:
    """The name of a function, class or op. It leaves out a module of the user's, which is `__main__` only at times."""
    if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(value)
    home = getattr(value, "__module__", None) or ""
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name if _is_users(home) else f"{home}.{name}"


def key_text(key: Any) -> str:
    """A dict's key or a set's item, as text that is the same in every process."""
    if isinstance(key, tuple):
        return f"({', '.join(map(key_text, key))})"
    return library_name(key) if isinstance(key, type | types.FunctionType) else repr(key)


_OPENERS: list[tuple[Any, Opener]] = [
    (torch.Tensor, open_tensor),
    (torch.jit.ScriptModule, refuse),
    (torch.nn.Module, open_module),
    (enum.Enum, open_member),
    (types.FunctionType, open_function),
    (type, open_class),
    ((KernelInterface, JITCallable, types.ModuleType), open_by_identity),
    (types.MethodType, open_method),
    (functools.partial, open_partial),
    (tl.constexpr, open_constexpr),
    ((set, frozenset), open_set),
    (types.MappingProxyType, open_dict),
    (contextvars.ContextVar, open_context_variable),
    (numpy.ndarray, open_array),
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
    if not ((has_attributes(value) or is_users_function(value)) and hasattr(value, "__dict__")):
        return []
    return [vars(value), *(vars(value)[name] for name in _MODULE_DICTS if isinstance(value, torch.nn.Module))]


def tensors_in_cache(cache: Any) -> list[torch.Tensor]:
    """The tensors in a `functools.lru_cache`, which shows its contents only to the garbage collector."""
    return [each for each in pytree.tree_leaves(gc.get_referents(cache)) if isinstance(each, torch.Tensor)]


def is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
