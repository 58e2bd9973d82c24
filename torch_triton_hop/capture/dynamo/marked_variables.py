"""The marks of `marked_numbers.py` for a body that Dynamo traces, where they follow variables through instructions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.variables import VariableTracker

from ...compat.dynamo import type_of
from ...utils.patching import wrap
from ..marked_numbers import note_lost_mark

_MARKS = "triton_hop_marks"
_OPERATORS = ("UNARY", "BINARY", "INPLACE")  # how the names of those instructions start
_MAKE_VALUES = (*_OPERATORS, "CALL", "BUILD", "LOAD_ATTR")


@dataclasses.dataclass
class _Marks:
    """Variables by their ids."""

    strides: dict[int, Any] = dataclasses.field(default_factory=dict)
    numbers: dict[int, Any] = dataclasses.field(default_factory=dict)  # the strides too
    handed_back: list[Any] = dataclasses.field(default_factory=list)  # returned or yielded to the current instruction


def mark_strides(tx: Any, variables: Sequence[Any]) -> None:
    """From the first one to the end of this trace, each instruction is looked at. Other code pays nothing.

    The end of a backward's trace puts back the `step` from before it, so a later stride must wrap that again.
    """
    if variables and type(tx).step.__module__ != __name__:
        undo = wrap("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step", _patch_step)
        tx.output.add_cleanup_hook(undo.__exit__)
    marks = vars(tx.output).setdefault(_MARKS, _Marks())
    for each in variables:
        marks.strides[id(each)] = marks.numbers[id(each)] = each


def read_mark(tx: Any, variable: Any) -> bool:
    """Whether a launch's argument is a stride itself. A launch keeps no other mark."""
    marks = vars(tx.output).get(_MARKS)
    if marks is None or id(variable) not in marks.numbers:
        return False
    if id(variable) not in marks.strides:
        note_lost_mark()
    return id(variable) in marks.strides


def _patch_step(original_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def step(tx: Any) -> Any:
        if (marks := vars(tx.output).get(_MARKS)) is None or tx.instruction_pointer is None:
            return original_step(tx)
        name, before = tx.instructions[tx.instruction_pointer].opname, list(tx.stack)
        for_caller, marks.handed_back = marks.handed_back, []
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            for_caller += before[-1:]
        try:
            if (goes_on := original_step(tx)) and tx.stack and name.startswith(_MAKE_VALUES):
                _follow(marks, name, [*before[len(tx.stack) - 1 :], *marks.handed_back], tx.stack[-1])
            return goes_on
        finally:
            marks.handed_back = for_caller

    return step


def _follow(marks: _Marks, instruction: str, taken: list[Any], result: Any) -> None:
    """Marks the new numbers in the result of an instruction that has taken a marked one."""
    given = _variables_in(taken)
    if marks.numbers.keys().isdisjoint(given) or any(vars(each).get("fn") is len for each in given.values()):
        return
    for key, each in _variables_in([result]).items():
        if key not in given and _is_number(each):
            marks.numbers[key] = each
        elif key not in given and (each.is_tensor() or type_of(each) in (range, slice)):
            note_lost_mark()
    is_operand = instruction.startswith(_OPERATORS) and any(id(each) in marks.numbers for each in taken)
    if is_operand and id(result) not in marks.numbers and type_of(result) is not bool:
        note_lost_mark()  # as in `[0] * stride` or `table[stride]`


def _variables_in(variables: list[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    VariableTracker.visit(lambda each: found.update({id(each): each}), variables)
    return {key: each for key, each in found.items() if each.is_realized()}


def _is_number(variable: Any) -> bool:
    return issubclass(kind := type_of(variable), int | float) and kind is not bool
