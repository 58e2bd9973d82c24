"""The side of a branch that only raises. Dynamo does not trace it: a check that fails runs it as Python.

It reads the user's objects from the compiled frame at that time, so what only a message names needs no guard.
"""

import builtins
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_instruction, transform_code_object
from torch._dynamo.variables import ConstDictVariable, SymNodeVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import UnspecializedPythonVariable

from ...compat.dynamo import get_attribute, get_items, has_attribute, type_of
from ...ops.checks.assertions import RAISING_BLOCKS
from ...ops.symfloat import note_floats
from ..guards.data import reader_of
from .scope import compiled_frames

_ENDS_OF_STATEMENT = ("STORE_FAST", "POP_TOP")
_ENDS_OF_BLOCK = ("RAISE_VARARGS", "RETURN_", "YIELD_", "STORE_", "DELETE_", "POP_", "RERAISE")
_LOADS_OF_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_LOADS_OF_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_METADATA = {"shape", "ndim", "dtype", "device"}

Builder = Callable[[types.FrameType, Sequence[torch.Tensor], Sequence[Any]], Any]  # from the check's operands

_KEYS: dict[Any, str] = {}  # a block keeps its key when it is traced again, so that the graph caches hit


class RaisingBlock:
    def __init__(self, instructions: Sequence[Any]) -> None:
        self.instructions = instructions
        ends = [index + 1 for index, each in enumerate(instructions) if each.opname in _ENDS_OF_STATEMENT]
        statement = instructions[max(ends, default=0) : -1]
        self._raised = [each for each in statement if each.opname not in ("NOP", "NOT_TAKEN", "PUSH_NULL")]

    @classmethod
    def at(cls, tx: Any, start: int) -> "RaisingBlock | None":
        """The instructions from there, if they are whole statements that end in a `raise`, with no jump before that."""
        while (first := tx.instructions[start]).opname in ("POP_TOP", "NOT_TAKEN", "JUMP_FORWARD"):  # after `a < b < c`
            start = start + 1 if first.target is None else tx.indexof[first.target]
        block = list(itertools.takewhile(_goes_on, tx.instructions[start:]))
        block.append(last := tx.instructions[start + len(block)])
        if last.opname != "RAISE_VARARGS" or not last.arg:
            return None
        return None if sum(map(_stack_effect, block)) else cls(block)

    @property
    def is_plain_assert(self) -> bool:
        """With no message or a constant one. Dynamo has its own check for those, which needs no sync."""
        is_constant = all(each.opname.startswith(("LOAD_CONST", "PRECALL", "CALL")) for each in self._raised[1:])
        return self._is_assertion and is_constant and torch._dynamo.config.rewrite_assert_with_torch_assert

    @property
    def _is_assertion(self) -> bool:
        return self._raised[0].opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")  # the second from 3.14 on

    def error_class(self, scope: dict[str, Any]) -> str | None:
        """The name by which another process can import it, if the source spells the class out."""
        if self._is_assertion:
            return "builtins:AssertionError"
        first, *rest = self._raised
        kind = {**vars(builtins), **scope}.get(first.argval) if first.opname == "LOAD_GLOBAL" else None
        for each in itertools.takewhile(lambda each: each.opname in _LOADS_OF_ATTRIBUTE, rest):
            kind = inspect.getattr_static(kind, each.argval, None)
        is_importable = isinstance(kind, type) and issubclass(kind, Exception) and "<" not in kind.__qualname__
        return f"{kind.__module__}:{kind.__qualname__}" if is_importable else None  # type: ignore[union-attr]

    @property
    def message(self) -> str:
        """The constant parts of the text."""
        return "".join(itertools.starmap(_text_of, itertools.pairwise(self.instructions)))

    def locals(self) -> dict[str, set[str | None]]:
        """Each local that it needs, with the attributes that it reads of that. None stands for any other use."""
        uses: dict[str, set[str | None]] = {}
        stored = set()
        for each, following in itertools.pairwise(self.instructions):
            if each.opname == "STORE_FAST":
                stored.add(each.argval)
            elif each.opname.startswith(_LOADS_OF_LOCAL) and each.argval not in stored:
                is_attribute = following.opname in _LOADS_OF_ATTRIBUTE
                uses.setdefault(each.argval, set()).add(following.argval if is_attribute else None)
        return uses

    def as_function(self, code: types.CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
        """It takes `locals()` in their order. It has the lines of `code`, for the traceback."""
        names, cells = tuple(self.locals()), {*code.co_cellvars, *code.co_freevars}
        stored = {each.argval for each in self.instructions if each.opname == "STORE_FAST"}.difference(names)
        parameters = (*names, *(f"{name}.cell" for name in names))

        def keep_block(instructions: list[Any], options: dict[str, Any]) -> None:
            start = [create_instruction("RESUME", arg=0)] if "RESUME" in dis.opmap else []
            instructions[:] = [*start, *(_with_plain_locals(each, cells) for each in self.instructions)]
            options.update(co_argcount=len(parameters), co_posonlyargcount=0, co_kwonlyargcount=0)
            options.update(co_varnames=(*parameters, *stored), co_nlocals=len(parameters) + len(stored))
            options.update(co_cellvars=(), co_freevars=(), co_flags=inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS)

        function = types.FunctionType(transform_code_object(code, keep_block)[0], scope)
        return lambda *values: function(*values, *map(types.CellType, values))


def _goes_on(instruction: Any) -> bool:
    ends = instruction.opname.startswith(_ENDS_OF_BLOCK) and instruction.opname not in _ENDS_OF_STATEMENT
    return not (ends or instruction.opcode in (*dis.hasjrel, *dis.hasjabs))


def _stack_effect(instruction: Any) -> int:
    takes_argument = instruction.opcode >= dis.HAVE_ARGUMENT
    return dis.stack_effect(instruction.opcode, (instruction.arg or 0) if takes_argument else None)


def _text_of(instruction: Any, following: Any) -> str:
    if following.opname.startswith("FORMAT_"):  # a constant just before that is a format, such as ".2f"
        return "{...}"
    return instruction.argval if instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str) else ""


def _with_plain_locals(instruction: Any, cells: set[str]) -> Any:
    result = copy.copy(instruction)
    result.exn_tab_entry = None
    if instruction.opname.startswith(_LOADS_OF_LOCAL):
        is_cell = instruction.argval in cells and instruction.opname != "LOAD_DEREF"
        result.opname, result.opcode, result.arg = "LOAD_FAST", dis.opmap["LOAD_FAST"], None
        result.argval = f"{instruction.argval}.cell" if is_cell else instruction.argval
    return result


class Unavailable(Exception):
    """A local of the block exists only in the trace."""


class BlockOperands:
    """What a check must be given to run a block. `has_frame` is false in a backward, which runs after the call."""

    def __init__(self, tx: Any, has_frame: bool) -> None:
        self._tx, self._has_frame = tx, has_frame
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self._recipe: list[Any] = []  # all that tells these builders from others

    def register(self, block: RaisingBlock) -> str:
        """The key by which the check finds the block. Raises Unavailable, or RecursionError for a cycle of objects."""
        code, scope = self._tx.f_code, self._tx.f_globals
        builders = [self._add(self._local(name), uses) for name, uses in block.locals().items()]
        identity = code, id(scope), block.instructions[0].offset, repr(self._recipe)
        key = _KEYS.setdefault(identity, f"{code.co_name} {len(_KEYS)}")
        RAISING_BLOCKS[key] = functools.partial(_run, functools.partial(block.as_function, code, scope), builders)
        return key

    def _local(self, name: str) -> Any:
        if (variable := self._tx.symbolic_locals.get(name)) is None:
            raise Unavailable
        is_cell = name in self._tx.cell_and_freevars()
        return self._tx.output.side_effects.load_cell(variable) if is_cell else variable

    def _add(self, variable: Any, uses: Set[str | None] = frozenset([None])) -> Builder:
        is_in_graph = variable.is_realized() and variable.is_tensor()
        if not is_in_graph and (builder := self._from_frame(variable.source)) is not None:
            return builder
        variable = variable.realize()
        self._recipe.append(kind := type_of(variable))
        stored = self._stored_attributes(variable)
        if None not in uses and (uses <= (_METADATA if variable.is_tensor() else stored.keys()) or _is_context(kind)):
            return self._with_attributes(variable, sorted(map(str, uses)))
        if stored and isinstance(variable, UserDefinedObjectVariable) and kind.__new__ is object.__new__:
            return self._composed(functools.partial(_instance, kind, [*stored]), stored.values())
        if variable.is_tensor() or isinstance(variable, SymNodeVariable):
            return self._from_graph(variable)
        if kind in (tuple, list, torch.Size):
            return self._composed(kind, get_items(self._tx, variable))
        if kind is dict and isinstance(variable, ConstDictVariable):
            return self._composed(dict, get_items(self._tx, variable.call_method(self._tx, "items", [], {})))
        if not variable.is_python_constant():
            raise Unavailable
        self._recipe.append(value := variable.as_python_constant())
        return lambda *_: value

    def _stored_attributes(self, variable: Any) -> dict[str, Any]:
        """Of an object that the traced code has made."""
        is_new = variable.source is None and not variable.is_tensor()
        return self._tx.output.side_effects.store_attr_mutations.get(variable, {}) if is_new else {}

    def _with_attributes(self, owner: Any, names: list[str]) -> Builder:
        """A stand-in, which spares the graph from computing a tensor for its shape."""
        if not all(has_attribute(self._tx, owner, name) for name in names):
            raise Unavailable
        values = (get_attribute(self._tx, owner, name) for name in names)
        return self._composed(lambda items: types.SimpleNamespace(**dict(zip(names, items, strict=True))), values)

    def _composed(self, make: Callable[[list[Any]], Any], items: Any) -> Builder:
        builders = [self._add(each) for each in items]
        self._recipe.append(len(builders))
        return lambda *given: make([each(*given) for each in builders])

    def _from_frame(self, source: Any) -> Builder | None:
        output = self._tx.output
        with contextlib.suppress(Exception):  # some sources stand for what only Dynamo's own bytecode can make
            if source is not None and self._has_frame:
                (read := reader_of(source, output.global_scope))(output.root_tx.f_locals)
                self._recipe.append(source.name)
                return lambda frame, *_: read(frame.f_locals)
        return None

    def _from_graph(self, variable: Any) -> Builder:
        if variable.is_tensor():
            if variable.python_type() not in (torch.Tensor, torch.nn.Parameter, int, float):
                raise Unavailable
            index, is_number = len(self.tensors), isinstance(variable, UnspecializedPythonVariable)
            self.tensors.append(variable.as_proxy())
            return lambda _, tensors, __: tensors[index].item() if is_number else tensors[index]
        note_floats(variable.sym_num)
        index, kind = len(self.numbers), variable.python_type()
        number = variable.as_proxy()
        if kind is bool:  # Inductor does not see the symbols in a comparison
            choice = self._tx.output.create_proxy("call_function", torch.sym_ite, (number, 1, 0), {})
            number = wrap_fx_proxy(self._tx, choice).as_proxy()
        self.numbers.append(number)
        return lambda _, __, numbers: kind(numbers[index])


def _instance(kind: type, names: list[str], values: list[Any]) -> Any:
    instance: Any = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def _is_context(kind: type) -> bool:
    return issubclass(kind, torch.autograd.function.FunctionCtx)


def _run(make_function: Callable[[], Any], builders: Sequence[Builder], *operands: Any) -> None:
    """Returns only if a local is out of reach, as when the graph is called on its own."""
    frame = next(compiled_frames(), None)
    try:
        values = [each(frame, *operands) for each in builders]  # type: ignore[arg-type]
    except (AttributeError, LookupError):
        return
    make_function()(*values)
