"""The marks of `marked_numbers.py` for a body that Dynamo traces, where they follow variables through instructions."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.variables import VariableTracker

from ...compat.dynamo import type_of
from ...compat.private import are_functorch_transforms_active
from ...utils.patching import wrap
from ..marked_numbers import forget_lost_mark, note_lost_mark

_MARKS = "triton_hop_marks"
_OPERATORS = ("UNARY", "BINARY", "INPLACE")  # how the names of those instructions start
_INDEX_SIZES = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2}  # on top of the stack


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
        if not are_functorch_transforms_active():
            forget_lost_mark(tx)  # the next vmap starts afresh
            return original_step(tx)
        name, before = tx.instructions[tx.instruction_pointer].opname, list(tx.stack)
        for_caller, marks.handed_back = marks.handed_back, []
        try:
            if goes_on := original_step(tx):
                _follow(marks, name, before, tx.stack)
            return goes_on
        finally:
            if name.startswith(("RETURN", "YIELD")):
                for_caller.append(before[-1] if name == "YIELD_VALUE" else getattr(tx, "symbolic_result", None))
            marks.handed_back = for_caller

    return step


def _follow(marks: _Marks, name: str, before: list[Any], after: list[Any]) -> None:
    """Takes an instruction's name, and the stack before and after it."""
    taken = before[len(after) - 1 :]  # for one that leaves a single result in the place of its operands
    if name in _INDEX_SIZES:
        if not marks.numbers.keys().isdisjoint(_variables_in(before[-_INDEX_SIZES[name] :])):
            note_lost_mark()
    elif name.startswith(_OPERATORS) and any(id(each) in marks.numbers for each in taken):
        _mark_results(marks, taken, after[-1])
        if id(after[-1]) not in marks.numbers:
            note_lost_mark()  # as in `[0] * stride`
    elif name == "LOAD_ATTR" and id(before[-1]) in marks.numbers:
        _mark_results(marks, before[-1:], after[-1])
    elif name.startswith("CALL") and not _is_trivial_call(taken, marks.handed_back, after[-1]):
        _mark_results(marks, [*taken, *marks.handed_back], after[-1])


def _is_trivial_call(taken: list[Any], handed_back: list[Any], result: Any) -> bool:
    """Whether it computes nothing unseen. Its arguments may be long lists, which need no search then."""
    is_len = any(getattr(each, "__dict__", {}).get("fn") is len for each in taken)
    return is_len or any(each is result for each in handed_back) or type_of(result) in (bool, types.NoneType)


def _mark_results(marks: _Marks, taken: list[Any], result: Any) -> None:
    if marks.numbers.keys().isdisjoint(given := _variables_in(taken)):
        return
    found = _variables_in([result])
    new = [each for key, each in found.items() if key not in given]
    if any(each.is_tensor() or type_of(each) in (range, map) for each in new):
        note_lost_mark()
    elif marks.numbers.keys().isdisjoint(found):  # otherwise it is a container, whose other numbers are its own
        marks.numbers.update({id(each): each for each in new if _is_number(each)})


def _variables_in(variables: list[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    VariableTracker.visit(lambda each: found.update({id(each): each}), variables)
    return {key: each for key, each in found.items() if each.is_realized()}


def _is_number(variable: Any) -> bool:
    return issubclass(kind := type_of(variable), int | float) and kind is not bool
