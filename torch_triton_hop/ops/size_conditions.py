"""What tracing and compiling have assumed of symbolic sizes."""

from collections.abc import Iterator
from typing import Any

import sympy


def size_conditions(shape_env: Any) -> list[Any]:
    """The guards and ranges of a shape environment, as sympy conditions.

    Left out: that a symbol equals what has replaced it, and that it is neither 0 nor 1.
    """
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards)
    return [each for each in dict.fromkeys((*guards, *_ranges(shape_env))) if not _always_holds(each)]


def _always_holds(condition: Any) -> bool:
    """Also true of a comparison with the 2**63 that stands for the open end of a slice: no size comes near."""
    return condition is sympy.true or any(abs(number) >= 2**62 for number in condition.atoms(sympy.Integer))


def _ranges(shape_env: Any) -> Iterator[Any]:
    for symbol, bounds in shape_env.var_to_range.items():
        size = shape_env.replace(symbol)
        if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 2:
            yield sympy.Ge(size, bounds.lower)
        if isinstance(bounds.upper, sympy.Integer):
            yield sympy.Le(size, bounds.upper)
