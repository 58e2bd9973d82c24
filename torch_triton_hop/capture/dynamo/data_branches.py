"""Branches on the values in tensors, where the graph may not break.

A branch that only raises becomes a check in the graph. Any other is taken as in this call, and guarded.
"""

import builtins
import dis
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ...compat.dynamo import Handler
from ...compat.private import are_functorch_transforms_active
from ...ops.checks.assertions import raise_if
from ...utils.user_code import cite, is_users
from ..guards.data import guard_condition
from ..guards.saved import will_be_saved
from .scope import is_in_scope, must_be_whole, runs_once

_ENDS_OF_BLOCK = ("RAISE_VARARGS", "RETURN_", "YIELD_", "STORE_", "DELETE_", "POP_", "RERAISE")


def patch_step(original_step: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a constant in the place of the condition, just before Dynamo jumps on it."""
    branches = {f"POP_JUMP_{way}IF_{truth}" for way in ("", "FORWARD_", "BACKWARD_") for truth in ("TRUE", "FALSE")}

    def step(tx: Any) -> Any:
        jump = None if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer]
        if jump is not None and jump.opname in branches and _may_decide(tx) and _depends_on_data(tx.stack[-1]):
            answer = _decide(tx, jump)
            tx.stack[-1] = tx.stack[-1] if answer is None else ConstantVariable.create(answer)
        return original_step(tx)

    return step


def _may_decide(tx: Any) -> bool:
    return must_be_whole(tx) and not are_functorch_transforms_active()


def _depends_on_data(condition: Any) -> bool:
    if not isinstance(condition := condition.realize(), SymNodeVariable):
        return condition.is_tensor()
    truth = condition.sym_num if condition.python_type() is bool else condition.sym_num != 0
    is_known = statically_known_true(truth) or statically_known_true(torch.sym_not(truth))
    return has_free_unbacked_symbols(truth) and not is_known


def _decide(tx: Any, jump: Any) -> bool | None:
    condition, jumps_if = tx.stack[-1].realize(), jump.opname.endswith("TRUE")
    sides = {jumps_if: tx.indexof[jump.target], not jumps_if: tx.instruction_pointer + 1}
    raising = {truth: block for truth, start in sides.items() if (block := _raising_block(tx.instructions[start:]))}
    if not is_in_scope() or ((not jumps_if) in raising and jumps_if and _is_plain_assert(raising[False])):
        return None
    for truth, block in raising.items():
        if (error := _exception_type(tx, block[0])) is not None and not _may_be_caught(tx):
            _add_check(tx, condition, truth, error, _message(block), cite(tx.f_code.co_filename, tx.lineno))
            return not truth
    output = tx.output
    is_unguarded = output.export or torch.compiler.is_exporting() or will_be_saved(output)
    if is_unguarded or not runs_once(tx) or getattr(output, "triton_hop_in_backward", False):
        return None
    return guard_condition(output, condition.as_proxy().node)


def _raising_block(instructions: Sequence[Any]) -> list[Any]:
    """The first instructions, if they make an exception and raise it, and do nothing else."""
    for index, each in enumerate(instructions):
        if each.opname.startswith(_ENDS_OF_BLOCK) or each.opcode in (*dis.hasjrel, *dis.hasjabs):
            block = [each for each in instructions[:index] if each.opname not in ("NOP", "NOT_TAKEN", "PUSH_NULL")]
            return block if each.opname == "RAISE_VARARGS" else []
    return []


def _is_assertion(first: Any) -> bool:
    return first.opname in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")  # the second from Python 3.14 on


def _is_plain_assert(block: list[Any]) -> bool:
    """With no message or a constant one. Dynamo has its own check for those, which needs no sync."""
    is_constant = all(each.opname.startswith(("LOAD_CONST", "PRECALL", "CALL")) for each in block[1:])
    return _is_assertion(block[0]) and is_constant and torch._dynamo.config.rewrite_assert_with_torch_assert


def _exception_type(tx: Any, first: Any) -> str | None:
    """Its name, by which another process can import it."""
    if _is_assertion(first):
        return "builtins:AssertionError"
    kind = {**vars(builtins), **tx.f_globals}.get(first.argval) if first.opname == "LOAD_GLOBAL" else None
    is_importable = isinstance(kind, type) and issubclass(kind, Exception) and "<" not in kind.__qualname__
    return f"{kind.__module__}:{kind.__qualname__}" if is_importable else None  # type: ignore[union-attr]


def _message(block: list[Any]) -> str:
    """The constant parts of the text."""
    parts = ("{...}" if each.opname.startswith("FORMAT_") else each.argval for each in block if _is_text(each))
    return "".join(parts)


def _is_text(instruction: Any) -> bool:
    is_string = instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
    return is_string or instruction.opname.startswith("FORMAT_")


def _may_be_caught(tx: Any) -> bool:
    """Whether it is in a `try` or a `with` of a user's function with an `except`. The graph would raise past that."""
    if tx is None:
        return False
    names = [each.opname for each in tx.instructions]
    handlers = [each.target.opname for each in tx.instructions if each.opname == "SETUP_FINALLY"]  # in Python 3.10
    has_bare = "POP_TOP" in handlers or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    has_except = has_bare or any(name.endswith("EXC_MATCH") for name in names) or "suppress" in tx.f_code.co_names
    is_protected = tx.block_stack or tx.current_instruction.exn_tab_entry
    return bool(has_except and is_protected and is_users(tx.f_globals.get("__name__"))) or _may_be_caught(tx.parent)


def _add_check(tx: Any, condition: Any, fails_if: bool, error: str, message: str, line: str) -> None:
    def call(kind: str, target: Any, *args: Any) -> Any:
        return wrap_fx_proxy(tx, tx.output.create_proxy(kind, target, args, {})).as_proxy()

    truth = condition.as_proxy()
    if condition.is_tensor():
        truth = call("call_method", "item", call("call_method", "int", call("call_method", "bool", truth)))
    if condition.is_tensor() or condition.python_type() is not bool:
        truth = call("call_function", operator.ne, truth, 0)
    fails = call("call_function", torch.sym_ite, truth, int(fails_if), int(not fails_if))
    tx.output.create_proxy("call_function", raise_if, (fails, error, f"{message}\n  at {line}"), {})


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
