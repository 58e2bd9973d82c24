"""Guards on the sizes, strides and alignment of a variant's inputs, which are checked without sympy.

An expression is JSON data: a number, a symbol's name, or `[operator, operand, ...]`. `building.py` writes them.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# By the name of sympy's class. A stored artifact may use any of them, so none is ever removed.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Abs": abs,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), pow),
    "ToFloat": float,
    "TruncToInt": int,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "OpaqueUnaryFn_log2": math.log2,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "BitwiseFn_bitwise_and": operator.and_,
    "BitwiseFn_bitwise_or": operator.or_,
    "Equality": operator.eq,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
}
# What no example input of a trace has. If the function reads one of these, no real input may have it either.
UNTRACED_ATTRIBUTES: dict[str, Callable[[torch.Tensor], bool]] = {
    "storage_offset": lambda tensor: tensor.storage_offset() != 0,
    "grad": lambda tensor: tensor.is_leaf and tensor.grad is not None,
}
_SIGNS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "Mod": "%", "PythonMod": "%", "Equality": "==", "Unequality": "!="}
_SIGNS |= {"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"}


@dataclasses.dataclass(frozen=True)
class ShapeGuards:
    layouts: dict[str, list[list[Any]]]  # by a tensor's path, in the order of the inputs: its shape and its strides
    conditions: list[Any]  # expressions that must be true
    alignments: dict[str, list[int]]  # by path, if the function tests the address: a modulus and a remainder
    absent_attributes: list[str]  # the keys of UNTRACED_ATTRIBUTES that the function names

    @property
    def depends_only_on_layouts(self) -> bool:
        return not (self.alignments or self.absent_attributes)

    def validate(self) -> None:
        """Raises KeyError or TypeError for an unknown operator or symbol."""
        pending = [*self.conditions, *(each for layout in self.layouts.values() for part in layout for each in part)]
        for each in pending:
            if isinstance(each, list) and each[0] in OPERATORS:
                pending += each[1:]
            elif not isinstance(each, int | float) and each not in self._origins:
                raise KeyError(each)

    def find_mismatch(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Why the variant does not take these tensors, or None if it does."""
        symbols: dict[str, int] = {}
        for symbol, (index, kind, dimension) in self._origins.items():
            symbols[symbol] = (tensors[index].stride() if kind else tensors[index].shape)[dimension]
        try:
            for condition in self.conditions:
                if not _evaluate(condition, symbols):
                    return f"it takes sizes with {self._format(condition)[:300]}"
            reasons = (self._check_input(*each, symbols) for each in zip(self.layouts, tensors, strict=True))
            return next(filter(None, reasons), None)
        except ArithmeticError as error:
            return f"its sizes cannot be worked out ({error})"

    def _check_input(self, path: str, tensor: torch.Tensor, symbols: Mapping[str, int]) -> str | None:
        shape, strides = ([_evaluate(each, symbols) for each in expected] for expected in self.layouts[path])
        if list(tensor.shape) != shape:
            expected = ", ".join(map(self._format, self.layouts[path][0]))
            return f"`{path}` has the shape {list(tensor.shape)}, and it takes [{expected}]"
        dimensions = zip(shape, tensor.stride(), strides, strict=True)
        if tensor.numel() > 0 and any(size > 1 and has != wanted for size, has, wanted in dimensions):
            return f"`{path}` has the strides {list(tensor.stride())}, and it takes {strides}"
        if path in self.alignments:
            modulus, remainder = self.alignments[path]
            if tensor.data_ptr() % modulus != remainder:
                return f"the address of `{path}` modulo {modulus} is not {remainder}"
        if name := next((name for name in self.absent_attributes if UNTRACED_ATTRIBUTES[name](tensor)), None):
            return f"`{path}` has a `{name}`, which the function would not see"
        return None

    @functools.cached_property
    def _origins(self) -> dict[str, tuple[int, int, int]]:
        """Where each symbol first stands alone: the input, 0 for its shape or 1 for its strides, and the dimension."""
        origins: dict[str, tuple[int, int, int]] = {}
        for kind in (0, 1):
            for index, layout in enumerate(self.layouts.values()):
                for dimension, each in enumerate(layout[kind]):
                    if isinstance(each, str):
                        origins.setdefault(each, (index, kind, dimension))
        return origins

    def _format(self, expression: Any) -> str:
        if isinstance(expression, str):
            index, kind, dimension = self._origins[expression]
            return f"{list(self.layouts)[index]}.{'stride' if kind else 'size'}({dimension})"
        if not isinstance(expression, list):
            return str(expression)
        name, operands = expression[0], map(self._format, expression[1:])
        return f"({f' {_SIGNS[name]} '.join(operands)})" if name in _SIGNS else f"{name}({', '.join(operands)})"


def _evaluate(expression: Any, symbols: Mapping[str, int]) -> Any:
    if type(expression) is list:
        return OPERATORS[expression[0]](*[_evaluate(each, symbols) for each in expression[1:]])
    return symbols[expression] if type(expression) is str else expression
