"""The side of a branch that only raises. Dynamo does not trace it: a check that fails runs it as Python.

It reads the user's objects from the compiled frame at that time, so what only a message names needs no guard.
"""

import builtins
import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch._dynamo.variables import ConstDictVariable, SymNodeVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import UnspecializedPythonVariable

from ...compat.dynamo import get_attribute, get_items, has_attribute, type_of
from ...ops.checks.assertions import RAISING_BLOCKS
from ...ops.symfloat import note_floats
from ..guards.data import reader_of
from .early_exit import PendingChanges, Unavailable, copy_instructions, make_code, with_lost_history
from .scope import compiled_frames, runs_once

_ENDS_OF_BLOCK = ("RAISE_VARARGS", "RETURN_", "YIELD_", "STORE_", "DELETE_", "POP_", "RERAISE")
_STAYS_IN_BLOCK = ("STORE_FAST", "POP_TOP", "POP_ITER")
_LOADS_OF_LOCAL = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_LOADS_OF_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_SAVES_LOCAL = "LOAD_FAST_AND_CLEAR"
_LOAD_FAST = "LOAD_FAST_CHECK" if "LOAD_FAST_CHECK" in dis.opmap else "LOAD_FAST"  # of an unset local, it must raise
_METADATA = {"shape", "ndim", "dtype", "device"}

Builder = Callable[[types.FrameType, Sequence[torch.Tensor], Sequence[Any]], Any]  # from the check's operands

_KEYS: dict[Any, str] = {}  # a block keeps its key when it is traced again, so that the graph caches hit


class RaisingBlock:
    def __init__(self, instructions: Sequence[Any]) -> None:
        self.instructions, self._inlined = instructions, _in_comprehensions(instructions)
        self._looping = {each.argval for each in instructions if each.opname == _SAVES_LOCAL}
        # As a whole, a comprehension puts its result in the place of its iterator.
        effects = (0 if each in self._inlined else _stack_effect(each) for each in instructions)
        *depths, self._depth = itertools.accumulate(effects)
        statement = instructions[max((index + 1 for index, depth in enumerate(depths) if depth == 0), default=0) :]
        self._raised = [each for each in statement if each.opname not in ("NOP", "NOT_TAKEN", "PUSH_NULL")]

    @classmethod
    def at(cls, tx: Any, start: int) -> "RaisingBlock | None":
        """The instructions from there, if they are whole statements that end in a `raise`, with no jump or `try`."""
        while (first := tx.instructions[start]).opname in ("POP_TOP", "NOT_TAKEN", "JUMP_FORWARD"):  # after `a < b < c`
            start = start + 1 if first.target is None else tx.indexof[first.target]
        before = list(itertools.takewhile(_goes_on, tx.instructions[start:]))
        if (last := tx.instructions[start + len(before)]).opname != "RAISE_VARARGS" or not last.arg:
            return None
        return block if (block := cls([*before, last]))._stands_alone(tx) else None

    def _stands_alone(self, tx: Any) -> bool:
        straight = [each for each in self.instructions if each not in self._inlined]
        has_try = not {*map(_handler_of, straight)} <= {None, _handler_of(tx.instructions[tx.instruction_pointer])}
        jumps = any(each.target for each in straight)
        leaves = not {each.target for each in self._inlined} <= {None, *self.instructions}
        return not (self._depth or has_try or jumps or leaves or self._looping.intersection(tx.cell_and_freevars()))

    @property
    def is_plain_assert(self) -> bool:
        """With no message or a constant one. Dynamo has its own check for those, which needs no sync."""
        is_constant = all(each.opname.startswith(("LOAD_CONST", "PRECALL", "CALL")) for each in self._raised[1:-1])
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
            is_own = each.opname in ("STORE_FAST", _SAVES_LOCAL) or each in self._inlined
            if is_own and each.opcode in dis.haslocal and each.argval in self._looping:
                continue
            if each.opname == "STORE_FAST":
                stored.add(each.argval)
            elif each.opname.startswith(_LOADS_OF_LOCAL) and each.argval not in stored:
                is_attribute = following.opname in _LOADS_OF_ATTRIBUTE
                uses.setdefault(each.argval, set()).add(following.argval if is_attribute else None)
        return uses

    def as_function(self, code: types.CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
        """It takes `locals()` in their order. It has the lines of `code`, for the traceback."""
        names, cells = tuple(self.locals()), {*code.co_cellvars, *code.co_freevars}
        parameters = (*names, *(f"{name}.cell" for name in names))
        for each in (instructions := copy_instructions(self.instructions)):
            _make_local_plain(each, cells)
        function = types.FunctionType(make_code(code, instructions, parameters), scope)
        return lambda *values: function(*values, *map(types.CellType, values))


def _goes_on(instruction: Any) -> bool:
    is_jump = instruction.target is not None
    return is_jump or instruction.opname in _STAYS_IN_BLOCK or not instruction.opname.startswith(_ENDS_OF_BLOCK)


def _in_comprehensions(instructions: Sequence[Any]) -> set[Any]:
    """From Python 3.12 on they are inlined, under a handler that restores their variables. Some jumps lack it."""
    first: dict[Any, int] = {}
    found: set[Any] = set()
    for index, each in enumerate(instructions):
        if (handler := _handler_of(each)) is not None and handler.opname == "SWAP":
            found.update(instructions[first.setdefault(handler, index) : index + 1])
    return found


def _handler_of(instruction: Any) -> Any:
    return instruction.exn_tab_entry and instruction.exn_tab_entry.target


def _stack_effect(instruction: Any) -> int:
    takes_argument = instruction.opcode >= dis.HAVE_ARGUMENT
    return dis.stack_effect(instruction.opcode, (instruction.arg or 0) if takes_argument else None)


def _text_of(instruction: Any, following: Any) -> str:
    if following.opname.startswith("FORMAT_"):  # a constant just before that is a format, such as ".2f"
        return "{...}"
    return instruction.argval if instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str) else ""


def _make_local_plain(instruction: Any, cells: set[str]) -> None:
    if instruction.opname.startswith(_LOADS_OF_LOCAL) and instruction.opname != _SAVES_LOCAL:
        is_cell = instruction.argval in cells and instruction.opname != "LOAD_DEREF"
        instruction.opname, instruction.opcode, instruction.arg = _LOAD_FAST, dis.opmap[_LOAD_FAST], None
        instruction.argval = f"{instruction.argval}.cell" if is_cell else instruction.argval


@dataclasses.dataclass
class _Failure:
    """What a check does when it fails. It returns if it cannot, as when the graph is called on its own."""

    make_function: Callable[[], Callable[..., Any]]
    values: dict[str, Builder]  # the block's locals
    contexts: int = 0  # the first results of the replay
    replayed: Sequence[str] = ()  # the locals that are its other results
    replay: Builder = lambda *_: []

    def __call__(self, *operands: Any) -> None:
        frame: Any = next(compiled_frames(), None)
        try:
            values = {name: build(frame, *operands) for name, build in self.values.items()}
            results = self.replay(frame, *operands)  # only now, since a value may be one that it replaces
        except (AttributeError, LookupError):
            return
        values.update(zip(self.replayed, results[self.contexts :], strict=True))
        with contextlib.ExitStack() as stack:  # if one swallows the error, the graph cannot go on
            for context in reversed(results[: self.contexts]):
                stack.push(context)
            self.make_function()(*values.values())


class BlockOperands:
    """What a check must be given to run a block. `has_frame` is false in a backward, which runs after the call.

    Raises Unavailable if a local of the block exists only in the trace, or RecursionError for a cycle of objects.
    """

    def __init__(self, tx: Any, block: RaisingBlock, has_frame: bool) -> None:
        self._tx, self._block, self._has_frame = tx, block, has_frame
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self._recipe: list[Any] = []  # all that tells these builders from others
        values = {name: self._add(self._local(name), uses) for name, uses in block.locals().items()}
        self._failure = _Failure(functools.partial(block.as_function, tx.f_code, tx.f_globals), values)

    def register(self) -> str:
        """The key by which the check finds the block."""
        code, scopes = self._tx.f_code, (id(self._tx.f_globals), id(self._tx.output.global_scope))
        identity = code, scopes, self._block.instructions[0].offset, repr(self._recipe)
        RAISING_BLOCKS[key := _KEYS.setdefault(identity, f"{code.co_name} {len(_KEYS)}")] = self._failure
        return key

    def add_replay(self, changes: PendingChanges, contexts: Sequence[Any], with_history: Sequence[Any]) -> None:
        """Has the changes made and the inputs `with_history` stored before the block, and the contexts left after."""
        named = {name: self._local(name).unwrap() for name in self._failure.values}
        made = {name: each for name, each in named.items() if each.source is None and each in changes}
        replay, outputs = changes.compile([*contexts, *made.values()])
        needs_tensors = with_history or any(type_of(each) is not int for each in outputs)
        if needs_tensors and not runs_once(self._tx):  # as operands they might alias others, which PyTorch refuses
            raise Unavailable("it is in `cond`, a loop op or a nested region, and a result has been stored before it")
        builders = list(map(self._stored, outputs))
        stores = list(map(self._store_of_input, with_history))
        self._recipe += [replay, len(contexts), *made]

        def run(frame: types.FrameType, *operands: Any) -> list[Any]:
            for store in stores:
                store(frame, *operands)
            return replay(frame, [each(frame, *operands) for each in builders])

        self._failure.replay, self._failure.contexts, self._failure.replayed = run, len(contexts), [*made]

    def _store_of_input(self, proxy: Any) -> Builder:
        source, index = proxy.node.meta["grapharg"].source, len(self.tensors)
        read = reader_of(source, self._tx.output.global_scope)
        self.tensors.append(proxy)
        self._recipe.append((source.name, index))

        def store(frame: types.FrameType, tensors: Sequence[torch.Tensor], _: Any) -> None:
            (given := read(frame.f_locals)).data.copy_(tensors[index].data)
            with_lost_history(given)

        return store

    def _stored(self, variable: Any) -> Builder:
        build, has_history = self._from_graph(variable), variable.is_tensor() and variable.requires_grad
        self._recipe.append((type_of(variable), has_history, len(self.tensors), len(self.numbers)))
        return (lambda *given: with_lost_history(build(*given).detach())) if has_history else build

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
                raise Unavailable("a tensor subclass or an array has been stored before it")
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
