"""A hash of a kernel's source and of everything that it refers to.

Triton's `cache_key` will not do: it changes when the kernel moves in its file, depends on which helpers were
hashed before, misses constants reached as `module.NAME`, and does not exist under TRITON_INTERPRET=1.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from ..compat.triton_language import compilable
from ..user_code import is_users

_JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CONSTANT_TYPES = (int, float, str, type(None), tuple, tl.constexpr, tl.dtype, JITCallable)


def fingerprint(kernel: Any) -> str:
    return Survey(kernel).digest


def visible_names(function: Any) -> dict[str, Any]:
    """The globals and closure variables that a Python function's body can see."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


class Survey:
    """All that some values, such as a kernel and its constexprs, mean to Triton's compiler."""

    def __init__(self, *values: Any) -> None:
        self.facts: list[str] = []
        self.functions: list[Any] = []  # the user's
        self.is_complete = True  # False if code may read what the facts leave out, or they differ in the next process
        self.goes_beyond_triton = False  # they hold something that Triton's own key may lack
        self._visited: dict[int, tuple[int, Any]] = {}  # keeps each alive, or another could get its id
        for value in values:
            self._add(value, is_nested=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.facts).encode()).hexdigest()[:20]

    @property
    def places(self) -> list[tuple[str, int]]:
        codes = (_python_function(each).__code__ for each in self.functions)
        return [(code.co_filename, code.co_firstlineno) for code in codes]

    def mentions(self, *words: str) -> bool:
        return any(word in fact for fact in self.facts for word in words)

    def _add(self, value: Any, is_nested: bool = True) -> None:
        value = compilable(value)
        if isinstance(value, tl.constexpr):
            self._add(value.value, is_nested)
        elif isinstance(value, types.ModuleType):
            self.facts.append(value.__name__)
            self.is_complete &= not is_users(value.__name__)
        elif isinstance(value, JITCallable | types.FunctionType | type):
            self.goes_beyond_triton |= is_nested or not isinstance(value, JITCallable)
            self._add_definition(value)
        else:
            self._add_value(value)

    def _add_value(self, value: Any) -> None:
        if isinstance(value, tuple | list):
            self.facts.append(f"{len(value)} items {getattr(value, '_fields', '')}")
            parts = list(value)
        elif dataclasses.is_dataclass(value) and is_users(type(value).__module__):
            fields = () if self._was_visited(value) else dataclasses.fields(value)
            parts = [(field.name, getattr(value, field.name, None)) for field in fields]
        else:
            self.facts.append(text := repr(value))
            self.is_complete &= " at 0x" not in text
            parts = []
        for part in (*parts, *([type(value)] if _own_attributes(type(value)) else [])):
            self._add(part)

    def _was_visited(self, value: Any) -> bool:
        if id(value) in self._visited:
            self.facts.append(f"as {self._visited[id(value)][0]}")
            return True
        self._visited[id(value)] = len(self._visited), value
        return False

    def _add_definition(self, definition: Any) -> None:
        if self._was_visited(definition):
            return
        # Of the user's code, only the source counts: its module is `__main__` in one process and not in the next.
        module = definition.__module__ if is_tritons(definition.__module__) else ""
        self.facts.append(f"{module}:{definition.__qualname__}")
        if isinstance(definition, type):  # a Triton aggregate lists the methods that it compiles
            attributes = _own_attributes(definition)
            constants = [item for item in attributes if isinstance(item[1], _CONSTANT_TYPES)]
            self.is_complete &= len(constants) == len(attributes)  # a method's references could lead anywhere
            self._add([*getattr(definition, "hash_attrs", ()), *constants])
        elif not module:
            self._add_function(definition)

    def _add_function(self, definition: Any) -> None:
        function = _python_function(definition)
        source = definition.src if isinstance(definition, JITCallable) else _python_source(function)
        self.functions.append(definition)
        self.facts += [source, repr([getattr(definition, setting, None) for setting in _JIT_SETTINGS])]
        self._add([function.__defaults__, list((function.__kwdefaults__ or {}).values())])
        self.is_complete &= not any(map(is_users, _imports(source)))
        names = visible_names(function)
        for root, *attributes in _references(source):
            if root in names and root not in function.__code__.co_varnames:
                *owners, value = _follow(names[root], attributes)
                self.goes_beyond_triton |= bool(owners) and not isinstance(value, JITCallable | types.ModuleType)
                for each in (*(owner for owner in owners if not isinstance(owner, types.ModuleType | type)), value):
                    self._add(each, is_nested=False)


def _python_function(definition: Any) -> Any:
    return definition.fn if isinstance(definition, JITCallable) else inspect.unwrap(definition)


def _own_attributes(cls: type) -> list[tuple[str, Any]]:
    """What a kernel can reach through any instance of a user's class."""
    members = {
        name: each for base in cls.__mro__[::-1] if is_users(base.__module__) for name, each in vars(base).items()
    }
    fields = {*getattr(cls, "_fields", ()), *getattr(cls, "__slots__", ()), *getattr(cls, "__members__", ())}
    return [
        (name, compilable(each)) for name, each in members.items() if not name.startswith("_") and name not in fields
    ]


def _is_tritons_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_tritons(value.__name__)


def _python_source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        return repr((function.__code__.co_code, function.__code__.co_names))


def _follow(value: Any, attributes: list[str]) -> Iterator[Any]:
    """The value, and each attribute in turn."""
    yield value
    for attribute in attributes:
        if _is_tritons_module(value):
            break
        if not hasattr(value, attribute) or inspect.ismethod(getattr(value, attribute)):
            break
        yield (value := getattr(value, attribute))


def is_tritons(module: str | None) -> bool:
    """Triton's own library is no part of a kernel's identity: a stored graph outlives a Triton upgrade."""
    return (module or "").partition(".")[0] == "triton"


@functools.lru_cache(maxsize=1024)
def _references(source: str) -> list[tuple[str, ...]]:
    """Every `name` and `name.attribute...` in the source. Of each chain, only the whole."""
    nodes = _nodes(source)
    owners = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    return sorted({chain for node in nodes if id(node) not in owners and (chain := _dotted_name(node))})


@functools.lru_cache(maxsize=1024)
def _imports(source: str) -> list[str]:
    nodes = _nodes(source)
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return plain + [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]


def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)))
    except SyntaxError:  # a lambda's source is a piece of some larger statement
        return []


def _dotted_name(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _dotted_name(node.value)):
        return (*owner, node.attr)
    return ()
