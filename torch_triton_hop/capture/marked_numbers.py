"""Marks the strides that step over other examples of a `vmap`, and the numbers computed from them.

Such a number may equal a size or a constant, so only its mark tells a launch which layout it describes. The code may
compare it or pass it on. Any use that loses the mark is noted, and later launches in that `vmap` raise.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.utils._pytree as pytree

from ..compat.frames import never_compiled
from ..compat.private import custom_function_call, disabled_torch_function
from ..ops.vmap.history import open_vmaps
from .dynamo.scope import current_translator

_LOST = "triton_hop_lost_a_mark"
_OPERATORS = ("add", "sub", "mul", "floordiv", "truediv", "mod", "lshift", "rshift", "and", "or", "xor")
_BINARY: dict[str, Any] = {name: getattr(operator, f"__{name}__") for name in _OPERATORS}
_BINARY |= {"pow": pow, "divmod": divmod}
_OTHERS: dict[str, Any] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
}
_OTHERS |= {"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_QUERIES: dict[str, Any] = {"bool": bool, "hash": hash, "str": str, "repr": repr, "format": format}
_CONVERSIONS: dict[str, Any] = {"index": operator.index, "int": int, "float": float}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def note_lost_mark() -> None:
    for each in _notes():
        each[_LOST] = True


def forget_lost_mark(tx: Any) -> None:
    vars(tx.output).pop(_LOST, None)


def has_lost_mark() -> bool:
    return any(_LOST in each for each in _notes())


def _notes() -> list[dict[str, Any]]:
    """Those of the graph that Dynamo is tracing, and of the outermost vmap that runs as plain Python."""
    tx = current_translator()
    return [vars(each) for each in (*([tx.output] if tx else []), *open_vmaps.stack[:1])]


class MarkedNumber:
    """For a body that runs as plain Python.

    It is no subclass of `int`, whose value C code would read unseen, as in `2.0 * stride` or `range(stride)`.
    """

    is_in_use = False  # until then no call needs a search for one

    def __init__(self, number: Any, is_stride: bool = False) -> None:
        MarkedNumber.is_in_use = True
        self.number, self.is_stride = number, is_stride

    # For `isinstance`. If it said SymInt, torch's operators would take the node, and not ask ours.
    __class__: Any = property(lambda self: float if isinstance(self.number, float | torch.SymFloat) else int)

    @property
    def unmarked(self) -> Any:
        """Each read is noted, also that by the guard of a compiled function."""
        note_lost_mark()
        return self.number

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmarked if hasattr(self.number, name) else self.number, name)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.array(self.unmarked, *args, **kwargs)

    def __reduce_ex__(self, _: Any) -> Any:
        return operator.pos, (self.unmarked,)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = arguments_for(function, args, kwargs or {})
        return function(*args, **kwargs)


class _ArgumentOfFunction(MarkedNumber):
    """Goes through `autograd.Function.apply` to its `forward`."""

    __torch_function__ = disabled_torch_function


def arguments_for(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """With plain numbers, which is all that torch's and Triton's C code takes."""
    if not (MarkedNumber.is_in_use and pytree.tree_any(is_marked, (args, kwargs))):
        return args, kwargs
    replace = _passed_on if function is custom_function_call else operator.attrgetter("unmarked")
    return pytree.tree_map_only(is_marked, replace, (args, kwargs))


def _passed_on(marked: MarkedNumber) -> MarkedNumber:
    return _ArgumentOfFunction(marked.number, marked.is_stride)


def is_marked(value: Any) -> bool:
    return issubclass(type(value), MarkedNumber)


def _marked(result: Any) -> Any:
    if type(result) in _NUMBERS:
        return MarkedNumber(result)
    if type(result) not in (bool, torch.SymBool):
        note_lost_mark()  # as in `stride * [0]`
    return result


def _passing_mark_on(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _marked(operation(*(each.number if is_marked(each) else each for each in operands)))

    return method


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(MarkedNumber, f"__{name}__", never_compiled(method))


for _name, _operation in (_BINARY | _OTHERS).items():
    _define(_name, _passing_mark_on(_operation))
for _name, _operation in _BINARY.items():
    _define(f"r{_name}", _passing_mark_on(lambda right, left, apply=_operation: apply(left, right)))
for _name, _operation in _QUERIES.items():
    _define(_name, lambda marked, *args, apply=_operation: apply(marked.number, *args))
for _name, _operation in _CONVERSIONS.items():
    _define(_name, lambda marked, apply=_operation: apply(marked.unmarked))
