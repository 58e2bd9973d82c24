"""Ordinary Python with which launchers work out their options, and which Dynamo does not trace."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import VariableTracker

from .tracer import constant_variable


def patch_default_argument(original_wrap: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    """Dynamo does not know where a constructor is from, and then takes only the plainest values as its defaults."""

    def wrap_bound_arg(tx: Any, value: Any, source: Any = None) -> VariableTracker:
        try:
            return original_wrap(tx, value, source)
        except Unsupported:
            return constant_variable(tx, value)

    return wrap_bound_arg
