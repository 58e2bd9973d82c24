"""A hash of a kernel's source and of everything that it refers to.

Triton's `cache_key` will not do: it changes when the kernel moves in its file, depends on which helpers were
hashed before, misses constants reached as `module.NAME`, and does not exist under TRITON_INTERPRET=1.
"""

import ast
import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from ..compat.triton_language import compilable
from ..utils.user_code import is_users

JIT_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_ANNOTATIONS = "__annotate_func__"  # what Python 3.14 makes of those in a class; it can see every member
_USUAL_NAMES = {"tl": "triton.language", "gl": "triton.experimental.gluon.language"}


def fingerprint(kernel: Any) -> str:
    return SourceHash(kernel).digest


def visible_names(function: Any) -> dict[str, Any]:
    """The globals and closure variables that a Python function's body can see."""
    return {**function.__globals__, **closure_variables(function)}


def closure_variables(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Also those of its nested functions."""
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from instructions_of(each)


class SourceHash:
    """A source hash: collects, as text, all that Triton's compiler can see of some values.

    The values are typically a kernel and its constexprs. Whatever their source refers to is included.
    """

    def __init__(self, *values: Any) -> None:
        self._texts: list[str] = []
        self.functions: list[Any] = []  # the user's
        self.is_complete = True  # False if code may read what the hash leaves out, or it differs in the next process
        self.exceeds_triton_key = False  # it covers something that Triton's own key may lack
        self.lookups: list[tuple[Callable[[], Any], Any]] = []  # of globals and attributes, each with its result
        self._visited: dict[int, tuple[int, Any]] = {}  # keeps each alive, or another could get its id
        self._namespaces: list[dict[str, Any]] = []  # of the user's classes and objects: what is not added yet
        self._attributes: set[str] = set()  # the names that some source may read
        for value in values:
            self._add(value, is_nested=False)
        while self._add_attributes():
            pass

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self._texts).encode()).hexdigest()[:20]

    @property
    def portable_digest(self) -> str:
        """Like `digest`, but without the addresses of objects, so that it is the same in the next process."""
        return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(self._texts)).encode()).hexdigest()[:20]

    @property
    def places(self) -> list[tuple[str, int]]:
        """The file and first line of each of the user's functions."""
        codes = (_python_function(each).__code__ for each in self.functions)
        return [(code.co_filename, code.co_firstlineno) for code in codes]

    def mentions(self, *words: str) -> bool:
        return any(word in text for text in self._texts for word in words)

    def _add(self, value: Any, is_nested: bool = True) -> None:
        value = compilable(value)
        if isinstance(value, tl.constexpr):
            self._add(value.value, is_nested)
        elif isinstance(value, types.ModuleType):
            self._texts.append(value.__name__)
            self.is_complete &= not is_users(value.__name__)
        elif isinstance(value, JITCallable | types.FunctionType | type):
            self.exceeds_triton_key |= is_nested or not isinstance(value, JITCallable)
            self._add_definition(value)
        else:
            self._add_value(value)

    def _add_value(self, value: Any) -> None:
        is_own = is_users(type(value).__module__)
        if is_own and self._was_visited(value):
            return
        parts: Iterable[Any] = ()
        if isinstance(value, tuple | list | dict):
            self._texts.append(f"{len(value)} items {getattr(value, '_fields', '')}")
            parts = value.items() if isinstance(value, dict) else value
        elif is_own and dataclasses.is_dataclass(value):
            self._texts.append(type(value).__qualname__)
            parts = [[(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr]]
        else:
            text = repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
            self._texts.append(text)
            self.is_complete &= " at 0x" not in text
        for part in parts:
            self._add(part)
        if is_own:
            self._namespaces.append({**_own_members(type(value)), **getattr(value, "__dict__", {})})

    def _add_attributes(self) -> bool:
        """Adds the members of the user's classes and objects that code may read. Returns whether there were new ones.

        The others are left out, because a counter among them would change the digest.
        """
        wanted = [(space, name) for space in self._namespaces for name in space if self._may_read(name, space[name])]
        for space, name in wanted:
            member = space.pop(name)
            self.exceeds_triton_key = True
            self._add((name, getattr(member, "fget", None) or getattr(member, "__func__", member)))
        return bool(wanted)

    def _may_read(self, name: str, member: Any) -> bool:
        if name.startswith("__"):
            return is_handwritten(member) and name not in (*_CONSTRUCTORS, _ANNOTATIONS)
        return name in self._attributes or ("getattr" in self._attributes and not name.startswith("_"))

    def _was_visited(self, value: Any) -> bool:
        """Marks the value as visited. If it was already, adds a reference to that visit and returns True."""
        if id(value) in self._visited:
            self._texts.append(f"as {self._visited[id(value)][0]}")
            return True
        self._visited[id(value)] = len(self._visited), value
        return False

    def _add_definition(self, definition: Any) -> None:
        if self._was_visited(definition):
            return
        # Of the user's code, only the source counts: its module is `__main__` in one process and not in the next.
        module = definition.__module__ if is_tritons(definition.__module__) else ""
        self._texts.append(f"{module}:{definition.__qualname__}")
        if isinstance(definition, type):  # a Triton aggregate lists the methods that it compiles
            self._add(getattr(definition, "hash_attrs", ()))
            members = _own_members(definition)
            self._namespaces.append(members)
            is_aggregate = hasattr(definition, "hash_attrs")
            self.is_complete &= is_aggregate or not any(is_handwritten(members.get(name)) for name in _CONSTRUCTORS)
        elif not module:
            self._add_function(definition)

    def _add_function(self, definition: Any) -> None:
        function, source = _python_function(definition), _source(definition)
        self.functions.append(definition)
        self._texts += [source, repr([getattr(definition, setting, None) for setting in JIT_SETTINGS])]
        self._add([function.__defaults__, list((function.__kwdefaults__ or {}).values())])
        self.is_complete &= not any(map(is_users, _imports(source)))
        self._attributes.update(re.findall(r"""(?<=[.'"])\w+|getattr""", source))
        names = visible_names(function)
        for root, *attributes in _references(source):
            if root in names and root not in function.__code__.co_varnames:
                self._add_reference(root, names[root], attributes)
                if root not in function.__code__.co_freevars and not _is_tritons_module(names[root]):
                    self.lookups.append((functools.partial(function.__globals__.get, root), names[root]))

    def _add_reference(self, name: str, root: Any, attributes: list[str]) -> None:
        """Adds what `name.attribute...` comes to, and the objects on the way there."""
        *owners, value = _follow(root, attributes)
        for owner, attribute, found in zip(owners, attributes, [*owners[1:], value], strict=False):
            self.lookups.append((functools.partial(getattr, owner, attribute, None), found))
        self.exceeds_triton_key |= bool(owners) and not isinstance(value, JITCallable | types.ModuleType)
        self.exceeds_triton_key |= _is_renamed_module(name, root)
        objects = [owner for owner in owners if not isinstance(owner, types.ModuleType | type)]
        for each in (*objects, value):
            self._add(each, is_nested=False)


def source_nodes(definition: Any) -> list[ast.AST]:
    """Every node in the source of one of a source hash's `functions`; none if the source cannot be had or parsed."""
    nodes = _nodes(_source(definition))
    return nodes if any(isinstance(each, ast.FunctionDef | ast.Lambda) for each in nodes) else []


def _source(definition: Any) -> str:
    return definition.src if isinstance(definition, JITCallable) else _python_source(_python_function(definition))


def _python_function(definition: Any) -> Any:
    return definition.fn if isinstance(definition, JITCallable) else inspect.unwrap(definition)


def _own_members(cls: type) -> dict[str, Any]:
    return {name: each for base in cls.__mro__[::-1] if is_users(base.__module__) for name, each in vars(base).items()}


def is_handwritten(member: Any) -> bool:
    """Whether it is a function of the user's, and not one that `dataclass` or `namedtuple` has generated."""
    function = inspect.unwrap(member) if isinstance(member, types.FunctionType) else None
    is_from_file = isinstance(function, types.FunctionType) and not function.__code__.co_filename.startswith("<string")
    return is_from_file and is_users(getattr(function, "__globals__", {}).get("__name__"))


def _is_renamed_module(name: str, value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    return is_module and value.__name__ != _USUAL_NAMES.get(name) and value.__name__.rpartition(".")[2] != name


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
        value = getattr(value, attribute)
        yield value


def is_tritons(module: str | None) -> bool:
    """Whether the module of this name is part of Triton.

    Triton's own library is no part of a kernel's identity: a stored graph outlives a Triton upgrade.
    """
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


@functools.lru_cache(maxsize=64)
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
