"""Marks the strides that step over other examples of a `vmap`, and the numbers computed from them.

Such a number may equal a size or a constant, so only its mark tells a launch which layout it describes. The code may
compare it or pass it on. Any use that loses the mark is noted, and later launches in that `vmap` raise.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree

from ..compat.frames import never_compiled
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

    def __init__(self, number: Any, is_stride: bool = False) -> None:
        self.number, self.is_stride = number, is_stride

    __class__: Any = property(lambda self: type(self.number))  # for `isinstance`

    @property
    def unmarked(self) -> Any:
        note_lost_mark()
        return self.number

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmarked if hasattr(self.number, name) else self.number, name)

    def __reduce_ex__(self, _: Any) -> Any:
        return operator.pos, (self.unmarked,)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_without_marks(function, args, kwargs or {})


def call_without_marks(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if pytree.tree_any(_is_marked, (args, kwargs)):  # otherwise the containers stay the caller's
        args, kwargs = pytree.tree_map_only(_is_marked, lambda each: each.unmarked, (args, kwargs))
    return function(*args, **kwargs)


def _is_marked(value: Any) -> bool:
    return type(value) is MarkedNumber


def _marked(result: Any) -> Any:
    if type(result) in _NUMBERS:
        return MarkedNumber(result)
    if type(result) not in (bool, torch.SymBool):
        note_lost_mark()  # as in `stride * [0]`
    return result


def _passing_mark_on(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _marked(operation(*(each.number if _is_marked(each) else each for each in operands)))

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
