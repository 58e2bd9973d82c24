"""Where the first element of the first program is sure to access memory, in terms of the kernel's integer arguments.

That shows a kernel which steps from one tensor into another by a number that is known when it is traced. Whatever is
loaded is unknown, so a gather shows nothing. A loop counts by its first iteration.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .ttir import Block, Module, Operation, Value

Formula = tuple[int | str, ...]  # in postfix order: numbers, names of operands, and keys of _OPERATORS

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.shli": lambda a, b: a << (b & 63),
    ".eq": operator.eq,
    ".ne": operator.ne,
    ".slt": operator.lt,
    ".sle": operator.le,
    ".sgt": operator.gt,
    ".sge": operator.ge,
    "arith.divsi": lambda a, b: b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "arith.remsi": lambda a, b: b and abs(a) % abs(b) * (-1 if a < 0 else 1),
}
_ZERO_STAYS = ("arith.muli", "arith.andi", "arith.shli", "arith.divsi", "arith.remsi")
_KEEPS_FIRST_ELEMENT = (
    *(
        "arith.bitcast",
        "arith.extsi",
        "tt.bitcast",
        "tt.broadcast",
        "tt.expand_dims",
        "tt.int_to_ptr",
    ),
    *("tt.ptr_to_int", "tt.splat", "tt.trans", "ttg.convert_layout"),
)
_ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas")
_CONSTANT = re.compile(r"(?:constant |dense<|start = )(-?\d+|true|false)(?![\w.])")
_MOST_TERMS, _MOST_DEPTH = 64, 6  # these keep the work linear


class FirstAccess(NamedTuple):
    operand: str
    offset: Formula  # in bytes
    condition: Formula

    def given(self, numbers: Mapping[str, int]) -> "FirstAccess | None":
        """With a plain number for its offset. None unless it is made with these arguments."""
        offset = _evaluate(self.offset, numbers) if _evaluate(self.condition, numbers) else None
        return None if offset is None else FirstAccess(self.operand, (offset,), (1,))


class _Known(NamedTuple):
    formula: Formula
    operand: str | None = None  # the formula is added to its address


_ZERO, _TRUE = _Known((0,)), _Known((1,))


def find_first_accesses(module: Module, entries: Sequence[tuple[str, bool]]) -> frozenset[FirstAccess]:
    """Those at a nonzero offset. Each entry is the operand of an argument, and whether that is its address."""
    walk = _Walk(module)
    walk.call(module.entry, tuple(_Known((0,), name) if is_at else _Known((name,)) for name, is_at in entries), _TRUE)
    return frozenset(walk.found)


def _evaluate(formula: Formula, numbers: Mapping[str, int]) -> int | None:
    stack: list[int] = []
    for term in formula:
        if isinstance(term, int):
            stack.append(term)
        elif term in _OPERATORS:
            stack[-2:] = [int(_OPERATORS[term](*stack[-2:]))]
        elif term in numbers:
            stack.append(numbers[term])
        else:
            return None
    return stack[0]


def _combine(name: str, first: _Known | None, second: _Known | None) -> _Known | None:
    if (first == _ZERO and name in _ZERO_STAYS) or (second == _ZERO and name in _ZERO_STAYS[:2]):
        return _ZERO
    if first is None or second is None or name not in _OPERATORS:
        return None
    if name == "arith.addi" and second.operand:
        first, second = second, first
    if second.operand or (first.operand and name not in ("arith.addi", "arith.subi")):
        return None
    formula = (*first.formula, *second.formula, name)
    formula = formula if (value := _evaluate(formula, {})) is None else (value,)
    return _Known(formula, first.operand) if len(formula) <= _MOST_TERMS else None


def _both(condition: _Known, other: _Known | None) -> _Known | None:
    """None if it is false or unknown."""
    result = other if condition == _TRUE else _combine("arith.andi", condition, other)
    return None if result == _ZERO else result


class _Walk:
    def __init__(self, module: Module) -> None:
        self.found: set[FirstAccess] = set()
        self._module, self._depth = module, 0
        self._values: dict[Value, _Known | None] = {}
        self._results: dict[object, list[_Known | None]] = {}

    def call(self, name: str, arguments: tuple[_Known | None, ...], condition: _Known) -> list[_Known | None]:
        if (key := (name, arguments, condition)) not in self._results and self._depth < _MOST_DEPTH:
            (body,), outer = self._module.functions[name].regions, self._values
            self._values, self._depth = {}, self._depth + 1
            self._enter(body, arguments, condition)
            last = body[0].operations[-1]
            self._results[key] = list(map(self._values.get, last.operands)) if last.name == "tt.return" else []
            self._values, self._depth = outer, self._depth - 1
        return self._results.get(key, [])

    def _enter(self, region: list[Block], arguments: Sequence[_Known | None], condition: _Known | None) -> None:
        """An early `return` splits a function into blocks, each of which comes after those that lead to it."""
        conditions = {0: condition}
        for index, block in enumerate(region):
            if (reached := conditions.get(index)) is None:
                continue
            self._values.update(zip(block.arguments, () if index else arguments, strict=False))
            for operation in block.operations:
                self._values.update(zip(operation.results, self._run(operation, reached), strict=False))
            if (last := block.operations[-1]).name.startswith("cf."):
                tests = self._branches(last, reached) if last.name == "cf.cond_br" else [reached]
                for target, test in zip(re.findall(r"\^bb(\d+)", last.text), tests, strict=False):
                    conditions[int(target)] = conditions.get(int(target)) or test

    def _branches(self, operation: Operation, condition: _Known) -> list[_Known | None]:
        test = self._values.get(operation.operands[0])
        return [_both(condition, test), _both(condition, _combine(".eq", test, _ZERO))]

    def _run(self, operation: Operation, condition: _Known) -> list[_Known | None]:
        name, operands = operation.name, [self._values.get(each) for each in operation.operands]
        if name == "tt.call":
            return self.call(operation.symbol or "", tuple(operands), condition)
        if name == "scf.if":
            for region, test in zip(operation.regions, self._branches(operation, condition), strict=False):
                self._enter(region, (), test)
        elif name == "scf.for":
            is_entered = _both(condition, _combine(".slt", operands[0], operands[1]))
            self._enter(operation.regions[0], [operands[0], *operands[3:]], is_entered)
        elif name in _ACCESSES:
            self._note(operation, operands[0], condition)
        elif len(operation.results) == 1:
            return [self._compute(operation, operands)]
        return []

    def _note(self, access: Operation, address: _Known | None, condition: _Known) -> None:
        masks = [each for each in access.operands if re.search(r"(^|x)i1\b", self._module.types[each])]
        is_made = _both(condition, self._values.get(masks[0])) if masks else condition
        if is_made and address and address.operand and address.formula != _ZERO.formula:
            self.found.add(FirstAccess(address.operand, address.formula, is_made.formula))

    def _compute(self, operation: Operation, operands: list[_Known | None]) -> _Known | None:
        if (name := operation.name) in _KEEPS_FIRST_ELEMENT:
            return operands[0]
        if name == "tt.get_program_id":
            return _ZERO
        if name in ("arith.constant", "tt.make_range") and (found := _CONSTANT.search(operation.text)):
            return _Known((int({"true": "1", "false": "0"}.get(found[1], found[1])),))
        if name == "tt.addptr" and (bits := re.search(r"ptr<[a-z]+(\d+)", self._module.types[operation.results[0]])):
            step = _combine("arith.muli", operands[1], _Known((max(int(bits[1]) // 8, 1),)))
            return _combine("arith.addi", operands[0], step)
        if name == "arith.cmpi" and (predicate := re.search(r"cmpi (\w+)", operation.text)):
            name = f".{predicate[1]}"
        return _combine(name, *operands) if len(operands) == 2 else None
