"""The sizes and strides that a variant takes, as data: a number, a symbol's name, or `[operator, operand, ...]`."""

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
# What every tensor of a trace lacks.
BLANKS: dict[str, Callable[[torch.Tensor], bool]] = {
    "storage_offset": lambda tensor: tensor.storage_offset() != 0,
    "grad": lambda tensor: tensor.is_leaf and tensor.grad is not None,
}
_SIGNS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "Mod": "%", "PythonMod": "%", "Equality": "==", "Unequality": "!="}
_SIGNS |= {"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">"}


@dataclasses.dataclass(frozen=True)
class Sizes:
    layouts: dict[str, list[list[Any]]]  # by a tensor's path, in the order of the inputs: its shape and its strides
    conditions: list[Any]
    residues: dict[str, list[int]]  # by path, if the function tests the tensor's address: a modulus and a remainder
    blanks: list[str]  # those of BLANKS that the function names

    @property
    def sees_only_layouts(self) -> bool:
        return not (self.residues or self.blanks)

    def validate(self) -> None:
        """Raises KeyError or TypeError for an unknown operator or symbol."""
        pending = [*self.conditions, *(each for layout in self.layouts.values() for part in layout for each in part)]
        for each in pending:
            if isinstance(each, list) and each[0] in OPERATORS:
                pending += each[1:]
            elif not isinstance(each, int | float) and each not in self._origins:
                raise KeyError(each)

    def misfit(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Why the variant does not take these tensors, or None if it does."""
        symbols: dict[str, int] = {}
        for symbol, (index, kind, dimension) in self._origins.items():
            symbols[symbol] = (tensors[index].stride() if kind else tensors[index].shape)[dimension]
        try:
            for condition in self.conditions:
                if not _evaluate(condition, symbols):
                    return f"it takes sizes with {self._text(condition)[:300]}"
            misfits = (self._misfit(path, tensor, symbols) for path, tensor in zip(self.layouts, tensors, strict=True))
            return next(filter(None, misfits), None)
        except ArithmeticError as error:
            return f"its sizes cannot be worked out ({error})"

    def _misfit(self, path: str, tensor: torch.Tensor, symbols: Mapping[str, int]) -> str | None:
        shape, strides = ([_evaluate(each, symbols) for each in expected] for expected in self.layouts[path])
        if list(tensor.shape) != shape:
            return f"`{path}` has the shape {list(tensor.shape)}, and it takes {self._texts(self.layouts[path][0])}"
        matter = [size > 1 and tensor.numel() > 0 for size in shape]
        if any(counts and has != wanted for counts, has, wanted in zip(matter, tensor.stride(), strides, strict=True)):
            return f"`{path}` has the strides {list(tensor.stride())}, and it takes {strides}"
        if path in self.residues:
            modulus, remainder = self.residues[path]
            if tensor.data_ptr() % modulus != remainder:
                return f"the address of `{path}` modulo {modulus} is not {remainder}"
        if name := next((name for name in self.blanks if BLANKS[name](tensor)), None):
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

    def _texts(self, expressions: list[Any]) -> str:
        return f"[{', '.join(map(self._text, expressions))}]"

    def _text(self, expression: Any) -> str:
        if isinstance(expression, str):
            index, kind, dimension = self._origins[expression]
            return f"{list(self.layouts)[index]}.{'stride' if kind else 'size'}({dimension})"
        if not isinstance(expression, list):
            return str(expression)
        name, operands = expression[0], map(self._text, expression[1:])
        return f"({f' {_SIGNS[name]} '.join(operands)})" if name in _SIGNS else f"{name}({', '.join(operands)})"


def _evaluate(expression: Any, symbols: Mapping[str, int]) -> Any:
    if type(expression) is list:
        return OPERATORS[expression[0]](*[_evaluate(each, symbols) for each in expression[1:]])
    return symbols[expression] if type(expression) is str else expression
