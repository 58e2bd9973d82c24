"""Python's arithmetic on symbolic floats, where sympy would give another result.

Sympy knows no NaN or infinity, so to it `x != x` is false, `x - x` is 0 and `max` may swap its operands. Such a step
becomes an op instead.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ops.arithmetic import FUNCTIONS, LOGICAL, compute
from ..ops.hints import SYMBOLIC
from ..ops.symfloat import floats_from_tensors
from ..utils.patching import replace
from ..utils.user_code import runs_users_code
from .guards.export_strides import may_launch, traced_frames

# PyTorch's symbolic forms of these go wrong for other floats than NaN too.
_NEVER_SYMBOLIC = (operator.floordiv, operator.mod, operator.pow, math.isinf, math.isfinite)


def call_op(name: str, is_logical: bool, *numbers: Any) -> Any:
    """Dynamo traces this, and non-strict export runs it."""
    operands = [float(each) if type(each) is int else each for each in numbers]  # an int may not fit into 64 bits
    result = compute(name, *operands)
    return result != 0 if is_logical else result


def needs_op(function: Any, numbers: Sequence[Any]) -> bool:
    """Dynamo guards that no symbolic float is NaN, except for those from tensors."""
    if function is operator.floordiv and _rounds_quotient(*numbers):
        return True
    if not (symbols := _unknown_floats(function, numbers)):
        return False
    if function in _NEVER_SYMBOLIC:
        return True
    if function not in (min, max) and not _is_simplified(function, numbers, symbols):
        return False
    shape_env = next(each for each in numbers if isinstance(each, SYMBOLIC)).node.shape_env
    is_right_for_infinity = function in (min, max, *LOGICAL)
    return not (is_right_for_infinity and symbols <= _checked(shape_env))


def _unknown_floats(function: Any, numbers: Sequence[Any]) -> set[sympy.Symbol]:
    """Those from tensors. A truth counts only as in `(x < 1) | (x >= 1)`; PyTorch guards on one in arithmetic."""
    truths = [each for each in numbers if isinstance(each, torch.SymBool)]
    if truths and not (function in (operator.and_, operator.or_) and len(truths) == 2):
        return set()
    floats = truths or [each for each in numbers if isinstance(each, torch.SymFloat)]
    return set().union(*map(floats_from_tensors, floats))


def _checked(shape_env: Any) -> set[sympy.Symbol]:
    """The symbols in a `torch._check` that a NaN would have failed."""
    checks = (each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group)
    refusing = (check for check in checks if check.is_Relational and not isinstance(check, sympy.Ne))
    return {symbol for check in refusing for symbol in check.free_symbols}


def _is_simplified(function: Any, numbers: Sequence[Any], symbols: set[sympy.Symbol]) -> bool:
    with disable_proxy_modes_tracing():
        result = function(*numbers)
        if not symbols <= floats_from_tensors(result):
            return True
        return isinstance(result, torch.SymBool) and any(map(statically_known_true, (result, torch.sym_not(result))))


def _rounds_quotient(number: Any, divisor: Any) -> bool:
    """PyTorch's `//` does, so that 1.0 // 0.1 is 10. With few bits in the divisor it cannot reach the next integer."""
    has_many_bits = isinstance(divisor, float) and not (math.frexp(divisor)[0] * 2**24).is_integer()
    return isinstance(divisor, torch.SymFloat) or (has_many_bits and isinstance(number, SYMBOLIC))


def patch_export_for_floats(original_export: Callable[..., Any]) -> Callable[..., Any]:
    """For non-strict export. There `min`, `max` and `math` ask for a float's value, which is an error."""

    def export_to_aten_ir(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for kind, name, function, order in _METHODS:
                stack.enter_context(replace(kind, name, _exact_method(vars(kind)[name], function, order)))
            return original_export(*args, **kwargs)

    return export_to_aten_ir


_METHODS = [
    (kind, name, function, order)
    for kind in SYMBOLIC
    for function in (_NEVER_SYMBOLIC if kind is torch.SymInt else FUNCTIONS.values())
    for prefix, order in (("", 1), ("r", -1))
    if (name := f"__{prefix}{function.__name__.rstrip('_')}__") in vars(kind)
]


def _exact_method(original: Callable[..., Any], function: Any, order: int) -> Callable[..., Any]:
    def method(number: Any, other: Any) -> Any:
        numbers, frame = (number, other)[::order], sys._getframe(1)
        is_ours = isinstance(other, (int, float, *SYMBOLIC)) and runs_users_code(frame) and get_proxy_mode()
        if is_ours and needs_op(function, numbers) and _may_launch(frame):
            return call_op(function.__name__, function in LOGICAL, *numbers)
        return original(number, other)

    return method


def _may_launch(frame: Any) -> bool:
    return may_launch(get_proxy_mode().tracer, list(traced_frames(frame)))
