"""TTIR's arithmetic on scalar integers, on NumPy arrays. Each integer is sign-extended to 64 bits, so true is -1."""

import operator
import re
from collections.abc import Callable, Mapping

import numpy as np

from .ttir import Operation, Value

Rule = Callable[..., np.ndarray]

DIVISIONS = frozenset({"arith.divsi", "arith.divui", "arith.remsi", "arith.remui"})

_SIGNED: dict[str, Rule] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # rounds towards zero
    "arith.remsi": np.fmod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.select": np.where,
    "math.absi": np.abs,
    **dict.fromkeys(("arith.extsi", "arith.trunci", "arith.bitcast", "tt.bitcast"), np.asarray),
}
_UNSIGNED: dict[str, Rule] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
    "arith.shrui": np.right_shift,
    "arith.extui": np.asarray,
}
_COMPARISON = re.compile(r"arith\.cmpi ([su]?)(eq|ne|lt|le|gt|ge),")
_CONSTANT = re.compile(r"arith\.constant (-?\d+|true|false)\b")


def width(type_name: str) -> int | None:
    """The bits of a scalar integer type."""
    return int(type_name[1:]) if type_name in ("i1", "i8", "i16", "i32", "i64") else None


def constant(number: int, bits: int) -> np.ndarray:
    return _wrapped(np.array([number % 2**64], np.uint64), bits)


def rule_for(operation: Operation, types: Mapping[Value, str]) -> Rule | None:
    """What computes the operation's result from its operands, if all of them are scalar integers."""
    widths = [width(types[value]) or 0 for value in (*operation.results, *operation.operands)]
    if len(operation.results) != 1 or not all(widths):
        return None
    if found := _CONSTANT.search(operation.text):
        value = constant(int({"true": "1", "false": "0"}.get(found[1], found[1])), widths[0])
        return lambda: value
    if found := _COMPARISON.search(operation.text):
        compute, is_unsigned = getattr(operator, found[2]), found[1] == "u"
    else:
        compute, is_unsigned = _SIGNED.get(operation.name) or _UNSIGNED.get(operation.name), operation.name in _UNSIGNED
    if compute is None:
        return None
    if is_unsigned:
        mask = np.uint64(2 ** widths[1] - 1)
        return lambda *operands: _wrapped(compute(*(each.view(np.uint64) & mask for each in operands)), widths[0])
    return lambda *operands: _wrapped(compute(*operands), widths[0])


def _wrapped(values: np.ndarray, bits: int) -> np.ndarray:
    return values.astype(np.int64, copy=False) << (64 - bits) >> (64 - bits)
