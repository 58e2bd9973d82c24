"""What eager has done by the time the error of a check leaves the function, and a graph would do only at its end.

The inputs that have changed are kept in place. The changes to Python objects are replayed by Dynamo's own bytecode,
made as if the function ended at the check.
"""

import contextlib
import copy
import dis
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.bytecode_transformation import create_instruction, transform_code_object
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.variables import ConstDictVariable, SliceVariable, SymNodeVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationNew
from torch._dynamo.variables.ctx_manager import GenericContextWrappingVariable, WithExitFunctionVariable
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.lazy import LazySymNodeFormatString, LazyVariableTracker
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import StringFormatVariable
from torch._dynamo.variables.tensor import UnspecializedPythonVariable
from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable, TorchFunctionModeVariable

from ...compat.dynamo import trackers_in
from ...errors import UnsafeGradientError, explained
from ...ops.in_place.effects import CHANGED_BEFORE_CHECK, example_of, storage_of
from ...ops.in_place.schemas import was_mutated
from ...utils.patching import replace
from ...utils.user_code import is_users
from ..guards.data import Writes
from .scope import runs_once

_OUTPUTS, _CELLS, _DRAWS = "___check_outputs", "___check_cells", "random_values"  # locals; Dynamo numbers the last


class Unavailable(Exception):
    """A failed check cannot have this value, or make this change. The text, if any, says why."""


def keep_changed_inputs(tx: Any) -> list[Any]:
    """Has the changes so far made in place, before the check.

    It returns the proxies of the inputs that get a new history. AOTAutograd copies those back, so a check does too.
    """
    inputs = (writes := Writes.so_far(tx.output)).changed_inputs()
    if writes.replace_data or not all(map(storage_of, inputs)):
        raise Unavailable("a tensor subclass or a tensor's `.data` has changed before it")
    if inputs and not runs_once(tx, torch.ops.higher_order.invoke_subgraph):
        raise Unavailable("it is in `cond` or a loop op, and an input has changed before it")
    with_history = {node for node in inputs if was_mutated(fake := example_of(node)) and fake.grad_fn is not None}
    for node in inputs:
        node.meta[CHANGED_BEFORE_CHECK] = node not in with_history
    return [each for each in tx.output.root_tracer.input_name_to_proxy.values() if each.node in with_history]


def open_contexts(tx: Any, is_backward: bool) -> Iterator[VariableTracker]:
    """The context managers whose `__exit__` the error passes, innermost first, without those that Dynamo models."""
    while tx is not None:
        yield from _contexts_of_frame(tx)
        tx = None if is_backward and tx.f_code.co_name == "backward" else tx.parent  # those have returned by then


def _contexts_of_frame(tx: Any) -> Iterator[VariableTracker]:
    # PyTorch's own `except` clauses, as around a module's hooks, raise again.
    if _is_in_try(tx) and (is_users(tx.f_globals.get("__name__")) or not has_except(tx)):
        raise Unavailable(f"the error would skip a `finally` or an `except` in `{tx.f_code.co_name}`")
    for context in (each.ctx for each in reversed(tx.stack) if type(each) is WithExitFunctionVariable):
        stored = tx.output.side_effects.store_attr_mutations.get(context, {})
        if isinstance(generator := stored.get("gen"), LocalGeneratorObjectVariable):  # of `contextlib.contextmanager`
            yield from _contexts_of_frame(generator.inline_tracer)
        elif isinstance(context, GenericContextWrappingVariable) and not isinstance(context, TorchFunctionModeVariable):
            yield context


def _is_in_try(tx: Any) -> bool:
    handler = tx.current_instruction
    while handler := handler.exn_tab_entry and handler.exn_tab_entry.target:
        if handler.opname == "PUSH_EXC_INFO" and tx.instructions[tx.indexof[handler] + 1].opname != "WITH_EXCEPT_START":
            return True
    return any(each.inst.opname == "SETUP_FINALLY" for each in tx.block_stack)  # in Python 3.10


def has_except(tx: Any) -> bool:
    names = [each.opname for each in tx.instructions]
    handlers = [each.target.opname for each in tx.instructions if each.opname == "SETUP_FINALLY"]  # in Python 3.10
    has_bare = "POP_TOP" in handlers or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return has_bare or any(name.endswith("EXC_MATCH") for name in names) or "suppress" in tx.f_code.co_names


def _changed_objects(tx: Any) -> list[VariableTracker]:
    """Those from outside the call. A `with` changes the stack of modes, and would restore it."""
    effects = tx.output.side_effects
    outside = (each for each in effects.id_to_variable.values() if each.source is not None)
    return [each for each in outside if effects.is_modified(each) and type(each) is not TorchFunctionModeStackVariable]


class PendingChanges:
    """The changed objects, and all that those and the `contexts` lead to."""

    def __init__(self, tx: Any, contexts: Sequence[VariableTracker]) -> None:
        self._output, self._effects = tx.output, tx.output.side_effects.clone()
        reached = trackers_in(tx, [_changed_objects(tx), contexts, self._effects.tensor_hooks])
        if any(issubclass(type(each), LocalGeneratorObjectVariable) for each in reached):  # Dynamo would exhaust it
            raise Unavailable("a generator has been stored before it")
        self._reached = {id(each): each for each in reached}
        tracked = self._effects.id_to_variable.items()
        self._effects.id_to_variable = {key: each for key, each in tracked if each in self}

    def __contains__(self, variable: VariableTracker) -> bool:
        return id(variable.unwrap()) in self._reached

    def __bool__(self) -> bool:
        return bool(self._reached)

    def compile(self, results: Sequence[VariableTracker]) -> tuple["Replay", list[VariableTracker]]:
        """Code that makes the changes and returns the `results`, and the values that it needs from the graph."""
        reason = GraphCompileReason("a check fails", [], graph_break=False)
        at_end = {"side_effects": self._effects, "random_values_var": _DRAWS, "compile_subgraph_reason": reason}
        with contextlib.ExitStack() as stack:
            for name, value in at_end.items():
                stack.enter_context(replace(self._output, name, value))
            options = self._output.code_options  # or the compiled frame would have a slot for each of the temporaries
            stack.callback(options.update, co_varnames=options["co_varnames"])
            for each in self._effects.id_to_variable.values():
                if isinstance(each.mutation_type, AttributeMutationNew):  # Dynamo gives it a temporary
                    stack.callback(setattr, each, "source", each.source)
            try:
                uses = self._generate(results, {}).uses
                codegen = self._generate(results, {each: None for each, count in uses.items() if count > 1})
            except Unsupported as error:
                error.remove_from_stats()
                raise Unavailable("an object has been stored before it that Dynamo cannot rebuild") from None
        return Replay(self._output, codegen.get_instructions()), codegen.graph_output_vars()

    def _generate(self, results: Sequence[VariableTracker], shared: dict[Any, None]) -> PyCodegen:
        """`shared` has what is used twice, and so must be built once."""
        codegen = _Codegen(self._output.root_tx, graph_output_var=_OUTPUTS, tempvars=shared)
        self._effects.codegen_save_tempvars(codegen)
        self._effects.codegen_hooks(codegen)
        codegen.foreach(results)
        codegen.append_output(create_instruction("BUILD_LIST", arg=len(results)))
        self._effects.codegen_update_mutated(codegen)
        codegen.append_output(create_instruction("RETURN_VALUE"))
        return codegen


class _Codegen(PyCodegen):
    def create_load(self, name: str) -> Any:
        """Also of a local that only the replay has."""
        return create_instruction("LOAD_FAST", argval=name)

    def __call__(self, value: Any, allow_cache: bool = True) -> None:
        """Adds no node and no guard: the value may be gone by the end of a call whose checks pass."""
        kind = type(value := value.unwrap()) if isinstance(value, VariableTracker) else object
        if issubclass(kind, SymNodeVariable | UnspecializedPythonVariable) and value.source is None:
            self.load_graph_output(self.graph_outputs[self.add_graph_output(value)].index)  # not a float in a tensor
            self.top_of_stack = value  # or Dynamo would take it for the value before it
        elif issubclass(kind, BaseListVariable | ConstDictVariable | SliceVariable):
            with replace(value, "is_python_constant", lambda: False):  # to answer, it would specialize its items
                super().__call__(value, allow_cache)
        elif kind is LazyVariableTracker and isinstance(text := value.peek_value(), LazySymNodeFormatString):
            self(StringFormatVariable(text.fmt_var.as_python_constant(), [text.sym_node_var], {}))
        else:
            super().__call__(value, allow_cache)


class Replay:
    """Runs bytecode that was made for the compiled frame, with its locals, cells and globals."""

    def __init__(self, output: Any, instructions: list[Any]) -> None:
        self._code, self._instructions = output.root_tx.f_code, instructions
        cells = sorted(output.root_tx.cell_and_freevars())
        self._cells = tuple(cells) if any(each.argval in cells for each in instructions) else ()
        if self._cells and _CELLS not in output.code_options["co_varnames"]:  # `f_locals` has only their contents
            output.code_options["co_varnames"] += (_CELLS,)
            codegen = PyCodegen(output.root_tx)
            output.pregraph_bytecode += [
                *map(codegen.create_load_closure, cells),
                create_instruction("BUILD_TUPLE", arg=len(cells)),
                codegen.create_store(_CELLS),
            ]

    def __repr__(self) -> str:
        return repr([(each.opname, each.arg, each.argval) for each in self._instructions])

    def __call__(self, frame: types.FrameType, outputs: Sequence[Any]) -> list[Any]:
        given = {**frame.f_locals, _OUTPUTS: outputs}
        given[_DRAWS] = next((given[name] for name in reversed(given) if name.startswith(f"{_DRAWS}_")), None)
        given = {name: value for name, value in given.items() if name not in self._cells}
        code = make_code(self._code, self._instructions, tuple(given), self._cells)
        return types.FunctionType(code, frame.f_globals, closure=given[_CELLS] if self._cells else None)(
            *given.values()
        )


def make_code(
    like: types.CodeType, instructions: Sequence[Any], parameters: tuple[str, ...], cells: tuple[str, ...] = ()
) -> types.CodeType:
    """The code of a function with these instructions. It has the file and the name of `like`, for the traceback."""
    stored = {each.argval for each in instructions if each.opname == "STORE_FAST"}.difference(parameters)

    def fill(body: list[Any], options: dict[str, Any]) -> None:
        start = [("COPY_FREE_VARS", len(cells))] * bool(cells) + [("RESUME", 0)]
        body[:] = [create_instruction(name, arg=arg) for name, arg in start if name in dis.opmap]
        body += copy_instructions(instructions)
        options.update(co_argcount=len(parameters), co_posonlyargcount=0, co_kwonlyargcount=0)
        options.update(co_varnames=(*parameters, *stored), co_nlocals=len(parameters) + len(stored))
        options.update(co_cellvars=(), co_freevars=cells, co_flags=inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS)

    return transform_code_object(like, fill)[0]


def copy_instructions(instructions: Sequence[Any]) -> list[Any]:
    """Without their handlers. Assembling changes them."""
    copies = {each: copy.copy(each) for each in instructions}
    for each in copies.values():
        each.target, each.exn_tab_entry = copies.get(each.target), None
    return list(copies.values())


class _LostHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        cause = "This tensor was computed by a compiled call in which a check then failed, so it has no backward graph."
        raise UnsafeGradientError(explained(cause, "Compute it again, or compile without `fullgraph=True`."))


def with_lost_history(tensor: torch.Tensor) -> torch.Tensor:
    """Changes the tensor so that a backward pass through it raises, where it would silently miss a gradient."""
    with torch.enable_grad():
        return _LostHistory.apply(tensor, torch.empty(0, requires_grad=True))
