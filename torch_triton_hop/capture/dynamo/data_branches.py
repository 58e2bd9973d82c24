"""Branches on the values in tensors, where the graph may not break.

A branch that only raises becomes a check in the graph. Any other is taken as in this call, and guarded.
"""

import dataclasses
import operator
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ...compat.dynamo import Handler, break_graph, is_exported, may_break_graph
from ...compat.private import are_functorch_transforms_active
from ...errors import UnsupportedLaunchError, UnsupportedModeError, explained
from ...ops.checks.assertions import raise_if
from ...ops.graph_utils import all_nodes
from ...ops.hints import hint_of
from ...ops.symfloat import floats_from_tensors
from ...utils.user_code import cite, is_users
from ..guards.data import guard_condition
from ..guards.saved import will_be_saved
from .early_exit import PendingChanges, Unavailable, has_except, keep_changed_inputs, open_contexts
from .raising_block import BlockOperands, RaisingBlock
from .random_numbers import is_drawn
from .restart import restart
from .scope import current_translator, is_in_scope, runs_once

_BRANCHES = {f"POP_JUMP_{way}IF_{truth}" for way in ("", "FORWARD_", "BACKWARD_") for truth in ("TRUE", "FALSE")}
_TESTS = {*_BRANCHES, "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP", "UNARY_NOT"}
_WITHOUT_BLOCK: tuple[Any, ...] = ("", [], None)  # export cannot save a `Scalar[]`
_DRAWS = "triton_hop_draws"  # in a check's `meta`: how many calls of `random` precede it, its message and its line
_CAPTURES_DATA = "triton_hop_captures_data"  # in the speculation log, which outlives a restart


def patch_step(original_step: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a constant in the place of the condition, just before Dynamo asks for its truth."""

    def step(tx: Any) -> Any:
        test = None if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer]
        if not (test is not None and test.opname in _TESTS and _may_decide(tx) and _depends_on_data(tx.stack[-1])):
            return original_step(tx)
        condition = tx.stack[-1].realize()
        if test.opname == "UNARY_NOT" and is_drawn(condition):  # which is computed before the graph
            return original_step(tx)
        if test.opname == "UNARY_NOT" and _negates_symbolically(condition):
            negated = tx.output.create_proxy("call_function", torch.sym_not, (condition.as_proxy(),), {})
            return step_on(tx, True, leaving=wrap_fx_proxy(tx, negated))
        if (answer := _decide(tx, test) if test.opname in _BRANCHES else _truth_of(tx, condition)) is None:
            return original_step(tx)
        is_value = test.opname == f"JUMP_IF_{str(answer).upper()}_OR_POP"  # of an `and` or an `or`
        return step_on(tx, answer, leaving=condition if is_value else None)

    def step_on(tx: Any, answer: bool, leaving: VariableTracker | None) -> Any:
        tx.stack[-1] = ConstantVariable.create(answer)
        result = original_step(tx)
        if leaving is not None:
            tx.stack[-1] = leaving
        return result

    return step


def patch_run_to_capture_data(original_run: Callable[[Any], None]) -> Callable[[Any], None]:
    """If a region of `error_on_graph_break` fails, traces again with `.item()` and `nonzero()` as in a full graph."""

    def run(tx: Any) -> None:
        if _CAPTURES_DATA in (log := vars(tx.speculation_log)):
            shape_env, allowed = tx.output.shape_env, ("allow_scalar_outputs", "allow_dynamic_output_shape_ops")
            shape_env.settings = dataclasses.replace(shape_env.settings, **dict.fromkeys(allowed, True))
            with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
                return original_run(tx)
        try:
            return original_run(tx)
        except Unsupported:
            if tx.one_graph or not tx.error_on_graph_break or not is_in_scope():
                raise
        log[_CAPTURES_DATA] = True
        restart(tx, "code that may not break the graph may depend on data")

    return run


def _may_decide(tx: Any) -> bool:
    return not (may_break_graph(tx) or are_functorch_transforms_active())


def _negates_symbolically(condition: Any) -> bool:
    """For a bool, which then needs no guard. Sympy would turn `not x < 1` into `x >= 1`, which differs for a NaN."""
    is_bool = isinstance(condition, SymNodeVariable) and condition.python_type() is bool
    return is_bool and not floats_from_tensors(condition.sym_num) and is_in_scope()


def _depends_on_data(condition: Any) -> bool:
    if not isinstance(condition := condition.realize(), SymNodeVariable):
        return condition.is_tensor()
    truth = condition.sym_num if condition.python_type() is bool else condition.sym_num != 0
    is_known = statically_known_true(truth) or statically_known_true(torch.sym_not(truth))
    return has_free_unbacked_symbols(truth) and not is_known


def _decide(tx: Any, jump: Any) -> bool | None:
    condition, jumps_if = tx.stack[-1].realize(), jump.opname.endswith("TRUE")
    sides = {jumps_if: tx.indexof[jump.target], not jumps_if: tx.instruction_pointer + 1}
    raising = {truth: block for truth, start in sides.items() if (block := RaisingBlock.at(tx, start))}
    # Dynamo asserts a tensor without a sync. It learns from an assertion on a number, but can lose it afterwards.
    is_plain_assert = jumps_if and False in raising and raising[False].is_plain_assert
    if not is_in_scope() or (is_plain_assert and condition.is_tensor()):
        return None
    for truth, block in raising.items():
        if not _may_be_caught(tx) and (arguments := _how_to_raise(tx, block)) is not None:
            fails = _as_number(tx, condition, truth)
            check = tx.output.create_proxy("call_function", raise_if, (fails, *arguments), {}).node
            if not (is_exported(tx.output) or _is_backward(tx)):
                check.meta[_DRAWS] = len(tx.output.random_calls), block.message, _line_of(tx)
            return None if is_plain_assert else not truth
    return None if is_plain_assert else _truth_of(tx, condition)


def _truth_of(tx: Any, condition: Any) -> bool | None:
    if not is_in_scope():
        return None
    if is_drawn(condition):
        cause = "The code branches on a number from `random`, which is drawn only after a graph has been chosen."
        remedy = "Draw it outside and pass in the result, or allow a graph break."
        break_graph(UnsupportedLaunchError(explained(cause, remedy)))
    return _guard(tx, condition.as_proxy(), bool)


def as_guarded_constant(tx: Any, number: VariableTracker) -> VariableTracker:
    """For an integer or a bool from a tensor, where only a constant will do. It stays if no guard can compute it."""
    is_number = isinstance(number.realize(), SymNodeVariable) and (kind := number.python_type()) in (int, bool)
    if is_number and hint_of(number.realize().sym_num) is None and _may_decide(tx):
        return number if (value := _guard(tx, number.as_proxy(), kind)) is None else ConstantVariable.create(value)
    return number


def patch_evaluate(original_evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo asks for the value of a symbolic number where Python needs one, as in `range(count)` or a dict's key."""

    def evaluate_expr(number: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original_evaluate(number, *args, **kwargs)
        except UserError:
            if (constant := as_guarded_constant(current_translator(), number)) is number:
                raise
        return constant.as_python_constant()

    return evaluate_expr


def patch_bit_length(original_call: Handler) -> Handler:
    """As in `1 << (longest - 1).bit_length()`, for which PyTorch has no symbolic form."""

    def call_method(number: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "bit_length" and number.python_type() is int and _may_decide(tx):
            if hint_of(number.sym_num) is not None:  # no node, since AOTAutograd lacks the hint of a CPU scalar's item
                return ConstantVariable.create(number.sym_num.bit_length())
            proxy = tx.output.create_proxy("call_method", name, (number.as_proxy(),), {})
            length = _guard(tx, proxy, int)
            tx.output.remove_node(proxy.node)
            if length is not None:
                return ConstantVariable.create(length)
        return original_call(number, tx, name, args, kwargs)

    return call_method


def _guard(tx: Any, proxy: Any, kind: type[int]) -> Any:
    if _is_stored(tx) or _is_backward(tx) or not runs_once(tx):
        return None
    return guard_condition(tx.output, proxy.node, kind)


def _is_stored(tx: Any) -> bool:
    return is_exported(tx.output) or will_be_saved(tx.output)


def _is_backward(tx: Any) -> bool:
    return getattr(tx.output, "triton_hop_in_backward", False)


def _line_of(tx: Any) -> str:
    return cite(tx.f_code.co_filename, tx.lineno)


def _how_to_raise(tx: Any, block: RaisingBlock) -> tuple[Any, ...] | None:
    """The later arguments of `raise_if`. A graph for another process has no operands, and cannot run the block."""
    error, line = block.error_class(tx.f_globals), _line_of(tx)
    try:
        operands = None if _is_stored(tx) else BlockOperands(tx, block, has_frame=not _is_backward(tx))
    except (Unavailable, RecursionError):
        return None
    if operands is None and error is None:
        return None
    try:
        needs_python = _prepare_exit(tx, operands)
    except Unavailable as reason:
        return *_refusal(block.message, line, str(reason)), *_WITHOUT_BLOCK
    without_block = error or "builtins:RuntimeError", f"{block.message}\n  at {line}"
    if operands is None:
        return *without_block, *_WITHOUT_BLOCK
    if needs_python:
        without_block = _refusal(block.message, line, "it could not change Python objects, or leave a `with`")
    return *without_block, operands.register(), operands.tensors, operands.numbers


def _prepare_exit(tx: Any, operands: BlockOperands | None) -> bool:
    """Sees to it that a failed check leaves what eager does. Returns whether that takes Python code."""
    for tracer in tx.output.tracers:  # or Dynamo would reuse a nested region, and not trace its next check
        if tracer.source_target is torch.ops.higher_order.invoke_subgraph:
            tracer.side_effect_stack = getattr(tracer, "side_effect_stack", None) or traceback.StackSummary()
    with_history, contexts = keep_changed_inputs(tx), list(open_contexts(tx, _is_backward(tx)))
    if is_exported(tx.output) or _is_backward(tx):  # neither changes Python objects, even if no check fails
        if contexts:
            raise Unavailable("it cannot call an `__exit__` in an exported graph or a backward")
        return False
    if not ((changes := PendingChanges(tx, contexts)) or with_history):
        return False
    if operands is None:
        raise Unavailable("it is precompiled, and a Python object or a tensor's history has changed before it")
    operands.add_replay(changes, contexts, with_history)
    return True


def refuse_checks_before_draws(output: Any, module: torch.fx.GraphModule) -> None:
    """Dynamo calls `random` before the graph runs. To undo that, each call would have to copy the generator's state."""
    functions = (function for function, _, _ in output.random_calls)
    last = max((index for index, each in enumerate(functions) if _advances_generator(each)), default=-1)
    checks = [node for node in all_nodes(module) if _DRAWS in node.meta and node.meta[_DRAWS][0] <= last]
    for node in checks:
        _, message, line = node.meta[_DRAWS]
        reason = "it has already drawn a number from `random` that eager draws after the check"
        node.args = node.args[0], *_refusal(message, line, reason, "Draw before the check"), *_WITHOUT_BLOCK
    for graph in {node.graph for node in checks}:
        graph.owning_module.recompile()


def _advances_generator(function: Any) -> bool:
    """A plain function is Dynamo's own, and draws from a copy of a generator that the traced code has seeded."""
    return not isinstance(function, types.FunctionType)


def _refusal(message: str, line: str, reason: str, remedy: str = "Make the check earlier") -> tuple[str, str]:
    """The error for a check that fails and cannot leave what eager does. A check that passes is not affected."""
    cause = f"A check has failed: {message!r}. The graph cannot leave what eager leaves, because {reason}."
    remedy += ", or compile without `fullgraph=True`."
    return f"{UnsupportedModeError.__module__}:{UnsupportedModeError.__name__}", explained(cause, remedy, line)


def _may_be_caught(tx: Any) -> bool:
    """Whether it is in a `try` or a `with` of a user's function with an `except`. The graph would raise past that."""
    if tx is None:
        return False
    is_protected = tx.block_stack or tx.current_instruction.exn_tab_entry
    return bool(is_protected and is_users(tx.f_globals.get("__name__")) and has_except(tx)) or _may_be_caught(tx.parent)


def _as_number(tx: Any, condition: Any, fails_if: bool) -> Any:
    """1 if the check fails, else 0."""

    def call(kind: str, target: Any, *args: Any) -> Any:
        return wrap_fx_proxy(tx, tx.output.create_proxy(kind, target, args, {})).as_proxy()

    truth = condition.as_proxy()
    if condition.is_tensor():
        truth = call("call_method", "item", call("call_method", "int", call("call_method", "bool", truth)))
    if condition.is_tensor() or condition.python_type() is not bool:
        truth = call("call_function", operator.ne, truth, 0)
    return call("call_function", torch.sym_ite, truth, int(fails_if), int(not fails_if))


def patch_comparison_function(original_call: Handler) -> Handler:
    """`torch.equal` and `torch.allclose` give a bool that depends on data, like one from `.item()`."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        traced = _equal if variable.value is torch.equal else _allclose if variable.value is torch.allclose else None
        if traced is None or not _may_decide(tx):
            return original_call(variable, tx, args, kwargs)
        return UserFunctionVariable(traced).call_function(tx, list(args), kwargs)

    return call_function


def patch_comparison_method(original_call: Handler) -> Handler:
    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name not in ("equal", "allclose") or not _may_decide(tx):
            return original_call(tensor, tx, name, args, kwargs)
        return UserFunctionVariable(_equal if name == "equal" else _allclose).call_function(tx, [tensor, *args], kwargs)

    return call_method


def _equal(input: torch.Tensor, other: torch.Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _allclose(input: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return input.isclose(other, *args, **kwargs).all().item()
