"""What a repro script calls to make its kernels again. Scripts name these functions, so they must keep working."""

import ast
import base64
import collections
import dataclasses
import hashlib
import io
import linecache
import marshal
import os
import pickle
import types
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton

from ...description.constants import adopt_class
from ...description.kernel_id import KernelId, TunerId
from ...errors import DescriptionFormatError, explained
from ...runtime.write_check import CHECK_VARIABLE

FORMAT_VERSION = 1


def restore(version: int, sources: Sequence[str], checksum: str, state: str) -> None:
    """Registers the kernels, autotuners and classes under the names that the graph has for them.

    `state` is a series of pickles: the named objects, and then assignments that fill their globals and closures.
    """
    if version != FORMAT_VERSION:
        cause = f"The kernels of this repro script have the format version {version}, and ours is {FORMAT_VERSION}."
        raise DescriptionFormatError(explained(cause, "Upgrade torch_triton_hop, or write the script again."))
    if checksum_of(sources) != checksum:
        os.environ[CHECK_VARIABLE] = "1"  # the graph still says what the kernel wrote before it was edited
    unpickler = _Unpickler(zlib.decompress(base64.b64decode(state)), sources)
    named = unpickler.load()
    for assignment in iter(unpickler.load, None):
        setattr(*assignment)
    for kind, name, value in named:
        if kind == "class":
            adopt_class(name, value)
        else:
            (KernelId if kind == "kernel" else TunerId).parse(name).adopt(value)


def checksum_of(sources: Iterable[str]) -> str:
    lines = [line.rstrip() for source in sources for line in source.splitlines()]
    return hashlib.sha256(repr(lines).encode()).hexdigest()[:12]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, sources: Sequence[str]) -> None:
        super().__init__(io.BytesIO(data))
        self._sources = sources

    def persistent_load(self, index: int) -> str:
        return self._sources[index]


def compile_function(source: str, free_names: Iterable[str], file: str) -> types.CodeType:
    """The code of a `def` or a lambda. Nothing is run, so its defaults and annotations need not be found."""
    tree: Any = ast.parse(f"def outer({', '.join(free_names)}): pass")
    tree.body[0].body = ast.parse(source).body
    code = compile(tree, file, "exec", dont_inherit=True)
    for _ in range(2):
        *_, code = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return code


def make_function(body: str | bytes, scope: types.ModuleType, cells: Mapping[str, types.CellType]) -> Any:
    """`body` is its source, which `inspect` will then find, or else its code."""
    if isinstance(body, str):
        file = f"<repro-{checksum_of([body])}>"
        linecache.cache[file] = len(body), None, body.splitlines(keepends=True), file
        code = compile_function(body, cells, file)
    else:
        code = marshal.loads(body)
    return types.FunctionType(code, vars(scope), None, None, tuple(cells[name] for name in code.co_freevars))


def make_cell() -> types.CellType:
    return types.CellType()


def make_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def make_kernel(cls: type | None, function: Any, settings: Mapping[str, Any]) -> Any:
    """Without a class it is what `triton.jit` makes in this process, which TRITON_INTERPRET decides."""
    return (cls or triton.jit)(function, **settings)


def make_class(name: str, bases: tuple[type, ...]) -> type:
    return types.new_class(name, bases)


def make_enum(name: str, bases: tuple[Any, ...], members: Mapping[str, Any]) -> type:
    def fill(namespace: Any) -> None:
        for member, value in members.items():
            namespace[member] = value

    return types.new_class(name, bases, exec_body=fill)


def make_dataclass(name: str, fields: Sequence[str], is_frozen: bool) -> type:
    return dataclasses.make_dataclass(name, fields, frozen=is_frozen)


def make_named_tuple(name: str, fields: Sequence[str], defaults: Sequence[Any]) -> type:
    return collections.namedtuple(name, fields, defaults=defaults)


def set_attributes(owner: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def same(value: Any) -> Any:
    return value
