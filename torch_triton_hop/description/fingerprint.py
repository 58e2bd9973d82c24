"""A hash of a kernel's source and of everything that it refers to.

Triton's `cache_key` will not do: it changes when the kernel moves in its file, depends on which helpers were
hashed before, misses constants reached as `module.NAME`, and does not exist under TRITON_INTERPRET=1.
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from ..compat.triton_language import compilable
from ..user_code import is_users

_JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_FIELDS = (types.MemberDescriptorType, types.DynamicClassAttribute, enum.Enum)  # of slots, and of an enum


def fingerprint(kernel: Any) -> str:
    return hashlib.sha256(repr(list(_facts(kernel, {}))).encode()).hexdigest()[:20]


def mentions(kernel: Any, words: Iterable[str]) -> bool:
    """Whether one of the words occurs in the kernel or in anything that it refers to."""
    text = "\n".join(_facts(kernel, {}))
    return any(word in text for word in words)


@dataclasses.dataclass(frozen=True)
class Surroundings:
    constants: str | None  # a hash of the values that it refers to; None if their text does not say all about them
    places: list[tuple[str, int]]  # where its functions start


def surroundings(value: Any) -> Surroundings:
    facts = list(_facts(value, {}))
    constants = [each for each in facts if isinstance(each, _Constant)]
    digest = hashlib.sha256(repr(constants).encode()).hexdigest() if all(each.says_all for each in constants) else None
    return Surroundings(digest, [each.place for each in facts if isinstance(each, _Source)])


class _Constant(str):
    says_all: bool

    def __new__(cls, value: Any) -> "_Constant":
        text = super().__new__(cls, repr(value))
        text.says_all = " at 0x" not in text and not _has_users_methods(type(value))
        return text


class _Source(str):
    place: tuple[str, int]


def _has_users_methods(cls: type) -> bool:
    members = (item for each in cls.__mro__ if is_users(each.__module__) for item in vars(each).items())
    return any(
        hasattr(member, "__get__") and not name.startswith("_") and not isinstance(member, _FIELDS)
        for name, member in members
    )


def visible_names(function: Any) -> dict[str, Any]:
    """The globals and closure variables that a Python function's body can see."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


def _facts(value: Any, visited: dict[int, int]) -> Iterator[str]:
    """Strings that between them determine what `value` means to Triton's compiler."""
    value = compilable(value)
    if isinstance(value, tl.constexpr):
        yield from _facts(value.value, visited)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items {getattr(value, '_fields', '')}"
        for item in value:
            yield from _facts(item, visited)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, JITCallable | types.FunctionType | type):
        yield from _definition_facts(value, visited)
    else:
        yield _Constant(value)


def _definition_facts(definition: Any, visited: dict[int, int]) -> Iterator[str]:
    if id(definition) in visited:
        yield f"as {visited[id(definition)]}"
        return
    visited[id(definition)] = len(visited)
    # Of the user's code, only the source counts: its module is `__main__` in one process and not in the next.
    yield f"{definition.__module__ if is_tritons(definition.__module__) else ''}:{definition.__qualname__}"
    if isinstance(definition, type):  # a Triton aggregate lists the methods that it compiles
        yield from _facts(getattr(definition, "hash_attrs", ()), visited)
    elif not is_tritons(definition.__module__):
        yield from _function_facts(definition, visited)


def _function_facts(definition: Any, visited: dict[int, int]) -> Iterator[str]:
    jitted = isinstance(definition, JITCallable)
    function = definition.fn if jitted else inspect.unwrap(definition)
    source = _Source(definition.src if jitted else _python_source(function))
    source.place = function.__code__.co_filename, function.__code__.co_firstlineno
    yield source
    yield repr([getattr(definition, setting, None) for setting in _JIT_SETTINGS])
    yield from _facts([function.__defaults__, list((function.__kwdefaults__ or {}).values())], visited)
    names = visible_names(function)
    for root, *attributes in _references(source):
        if root in names and root not in function.__code__.co_varnames:
            yield from _facts(_follow(names[root], attributes), visited)


def _python_source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        return repr((function.__code__.co_code, function.__code__.co_names))


def _follow(value: Any, attributes: list[str]) -> Any:
    for attribute in attributes:
        if isinstance(value, types.ModuleType) and is_tritons(value.__name__):
            break
        if not hasattr(value, attribute) or inspect.ismethod(getattr(value, attribute)):
            break
        value = getattr(value, attribute)
    return value


def is_tritons(module: str | None) -> bool:
    """Triton's own library is no part of a kernel's identity: a stored graph outlives a Triton upgrade."""
    return (module or "").partition(".")[0] == "triton"


@functools.lru_cache(maxsize=1024)
def _references(source: str) -> list[tuple[str, ...]]:
    """Every `name` and `name.attribute...` in the source."""
    try:
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except SyntaxError:  # a lambda's source is a piece of some larger statement
        return []
    return sorted({chain for node in ast.walk(tree) if (chain := _dotted_name(node))})


def _dotted_name(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _dotted_name(node.value)):
        return (*owner, node.attr)
    return ()
