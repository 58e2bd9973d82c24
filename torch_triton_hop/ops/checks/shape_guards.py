"""What tracing and compiling have assumed of symbolic sizes."""

from collections.abc import Iterator
from typing import Any

import sympy
from sympy.core.relational import Relational

from ...compat.private import Max, Min

_HUGE = 2**62


def size_conditions(shape_env: Any) -> list[Any]:
    """The guards and ranges of a shape environment, as sympy conditions.

    Left out: that a symbol equals what has replaced it, and that it is neither 0 nor 1.
    """
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards)
    conditions = map(_without_open_ends, (*guards, *_ranges(shape_env)))
    return [each for each in dict.fromkeys(conditions) if each is not sympy.true]


def _without_open_ends(condition: Any) -> Any:
    """Settles each comparison with a number like `sys.maxsize`, the open end of a slice. No size comes near."""
    if not any(abs(number) >= _HUGE for number in condition.atoms(sympy.Integer)):
        return condition
    return condition.replace(lambda part: isinstance(part, Relational | Min | Max | sympy.Min | sympy.Max), _settled)


def _settled(choice: Any) -> Any:
    """Of a comparison, a minimum or a maximum."""
    signs = list(map(_sign_if_huge, choice.args))
    if isinstance(choice, Relational):
        return choice if signs[0] == signs[1] else choice.func(*signs)
    best = min(signs) if isinstance(choice, Min | sympy.Min) else max(signs)
    return choice.func(*(each for each, sign in zip(choice.args, signs, strict=True) if sign == best))


def _sign_if_huge(value: Any) -> int:
    constant = value.as_coeff_Add()[0] if isinstance(value, sympy.Expr) else 0
    return int(sympy.sign(constant)) if abs(constant) >= _HUGE else 0


def _ranges(shape_env: Any) -> Iterator[Any]:
    for symbol, bounds in shape_env.var_to_range.items():
        size = shape_env.replace(symbol)
        if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 2:
            yield sympy.Ge(size, bounds.lower)
        if isinstance(bounds.upper, sympy.Integer):
            yield sympy.Le(size, bounds.upper)
