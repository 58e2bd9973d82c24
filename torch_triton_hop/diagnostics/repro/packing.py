"""Pickles kernels with all of the user's code that they lead to, so that loading them imports none of that code."""

import contextlib
import dataclasses
import enum
import functools
import importlib
import io
import marshal
import pickle
import types
from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction, KernelInterface

from ...compat.triton_language import KERNEL_TYPES, compilable, unmade_aggregate
from ...description.constants import is_frozen_record
from ...description.kernel_id import import_object
from ...description.source_hash import JIT_SETTINGS, is_handwritten, is_tritons
from ...fast.api import plain_type
from ...runtime.bytecode import names_in
from ...utils.user_code import is_users
from . import unpacking
from .sources import names_in_source, source_of

_MOST_BYTES = 1 << 20  # a hook may lead to a whole program, and torch writes a script for every graph that it compiles
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_METHODS = (staticmethod, classmethod, property, JITCallable, *KERNEL_TYPES)

Reduced = tuple[Any, ...]


@dataclasses.dataclass(eq=False)
class Source:
    """It stays outside of the pickle, where it can be read and edited."""

    text: str
    origin: str


@dataclasses.dataclass(eq=False)
class _Scope:
    """The globals of a module of the user's, of which only those that are named are packed."""

    values: dict[str, Any]
    wanted: set[str] = dataclasses.field(default_factory=set)
    packed: set[str] = dataclasses.field(default_factory=set)
    is_value: bool = False  # code holds the module itself, and may read any attribute that it names


class _Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _MOST_BYTES:
            raise pickle.PicklingError("it refers to more than a megabyte of objects")
        return super().write(data)


def pack(value: Any) -> tuple[list[Source], bytes]:
    """The sources and the series of pickles that `unpacking.restore` takes."""
    pickler = _Pickler(buffer := _Buffer())
    pickler.dump(value)
    while assignments := list(pickler.take_assignments()):
        for each in assignments:
            pickler.dump(each)
    pickler.dump(None)
    return pickler.sources, buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Globals and closures are filled afterwards, since they may lead back to the function."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.sources: list[Source] = []
        self._scopes: dict[int, _Scope] = {}
        self._cells: list[types.CellType] = []
        self._attributes: set[str] = set()
        self._jitted: dict[Any, str] = {}  # the source of a kernel, by its function

    def take_assignments(self) -> Iterator[tuple[Any, str, Any]]:
        while self._cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                yield (cell := self._cells.pop()), "cell_contents", cell.cell_contents
        for scope in self._scopes.values():
            wanted = scope.wanted | self._attributes if scope.is_value else scope.wanted
            for name in sorted(wanted & scope.values.keys() - scope.packed):
                scope.packed.add(name)
                yield scope, name, scope.values[name]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Source:
            return None
        self.sources.append(value)
        return len(self.sources) - 1

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Scope:
            return unpacking.make_module, (value.values.get("__name__", ""),)
        if kind is types.CellType:
            self._cells.append(value)
            return unpacking.make_cell, ()
        if issubclass(kind, types.ModuleType):
            return self._reduce_module(value)
        if kind is types.FunctionType and _is_packed(value):
            return self._reduce_function(value)
        if issubclass(kind, (JITCallable, *KERNEL_TYPES)):
            return self._reduce_jitted(value)
        if issubclass(kind, type) and is_users(value.__module__):
            return _reduce_class(value)
        return _reduce_object(value)

    def _scope_of(self, values: dict[str, Any]) -> _Scope:
        return self._scopes.setdefault(id(values), _Scope(values))

    def _reduce_module(self, module: types.ModuleType) -> Reduced:
        if not is_users(module.__name__) or (vars(module).get("__file__") or "").endswith(".so"):
            return importlib.import_module, (module.__name__,)
        scope = self._scope_of(vars(module))
        scope.is_value = True
        return unpacking.same, (scope,)

    def _reduce_function(self, function: Any) -> Reduced:
        code, module = function.__code__, function.__globals__.get("__name__")
        text = self._jitted.get(function) or source_of(function)
        variables, attributes = names_in_source(text) if text else (names_in(code), names_in(code))
        self._attributes.update(attributes)
        scope: Any = self._scope_of(function.__globals__) if is_users(module) else importlib.import_module(module)
        if type(scope) is _Scope:
            scope.wanted.update(set(variables) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars})
        body = Source(text, f"{code.co_filename}:{code.co_firstlineno}") if text else marshal.dumps(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        names = (*_FUNCTION_ATTRIBUTES, *vars(function), *["__annotations__"] * (function in self._jitted))
        state = {name: getattr(function, name) for name in names}
        return unpacking.make_function, (body, scope, cells), state, None, None, unpacking.set_attributes

    def _reduce_jitted(self, kernel: Any) -> Reduced:
        if is_tritons(kernel.fn.__module__):
            return import_object, (kernel.fn.__module__, kernel.fn.__qualname__)
        jitted = compilable(kernel)
        self._jitted[kernel.fn] = jitted.src
        settings = {name: getattr(jitted, name) for name in JIT_SETTINGS if isinstance(jitted, JITFunction)}
        cls = plain_type(jitted)
        return unpacking.make_kernel, (None if cls is JITFunction else cls, kernel.fn, settings)


def _is_packed(function: Any) -> bool:
    """A library's function is imported instead, unless it is local, as the hooks that an autotuner makes are."""
    return is_users(function.__globals__.get("__name__")) or "<" in function.__qualname__


def _reduce_object(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, KernelInterface):  # an autotuner or heuristics
        state = {name: each for name, each in vars(value).items() if not name.startswith(("_triton_hop", "do_bench"))}
        return object.__new__, (plain_type(value),), state
    if kind is tl.constexpr:
        return kind, (value.value,)
    if issubclass(kind, torch.Tensor):  # a script has the data of no tensor
        return functools.partial(torch.zeros, dtype=value.dtype, device=value.device), (tuple(value.shape),)
    if kind in (staticmethod, classmethod):
        return kind, (value.__func__,)
    if kind is property:
        return kind, (value.fget, value.fset)
    if callable(value) and hasattr(kind, "cache_info"):
        return functools.cache, (value.__wrapped__,)
    return NotImplemented


def _reduce_class(cls: Any) -> Reduced:
    if aggregate := unmade_aggregate(cls):
        return aggregate
    name, members = cls.__name__, {key: each for key, each in vars(cls).items() if _is_method(each)}
    if issubclass(cls, enum.Enum):
        values = {key: each.value for key, each in cls.__members__.items()}
        made: Reduced = unpacking.make_enum, (name, cls.__bases__, values)
    elif "_fields" in vars(cls) and issubclass(cls, tuple):
        made = unpacking.make_named_tuple, (name, cls._fields, list(cls._field_defaults.values()))
    else:
        members |= {key: each for key, each in vars(cls).items() if _is_constant(key, each)}
        made = unpacking.make_class, (name, cls.__bases__)
        if dataclasses.is_dataclass(cls):
            fields = [each.name for each in dataclasses.fields(cls)]
            made = unpacking.make_dataclass, (name, fields, is_frozen_record(cls))
    state = {**members, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return *made, state, None, None, unpacking.set_attributes


def _is_method(member: Any) -> bool:
    """Of the user's own writing. The makers of enums, named tuples and dataclasses add theirs again."""
    function = getattr(member, "__func__", member)
    return is_handwritten(function) or (isinstance(member, _METHODS) and function is member)


def _is_constant(name: str, member: Any) -> bool:
    is_slot = isinstance(member, types.MemberDescriptorType)
    return name == "__annotations__" or not (is_slot or name.startswith(("__", "_abc_")))
