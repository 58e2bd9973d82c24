"""Lets Dynamo trace a graph that already holds launches, such as the module of an exported program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ..ops.definitions import LaunchOperator, mutation, read_launch
from ..ops.stale_values import forget_written_values


class LaunchOperatorVariable(VariableTracker):
    def __init__(self, value: LaunchOperator, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = value

    def call_function(
        self, tx: Any, args: Sequence[VariableTracker], kwargs: Mapping[str, VariableTracker]
    ) -> VariableTracker:
        description, values = args[0].as_python_constant(), {name: each.as_proxy() for name, each in kwargs.items()}
        proxy = tx.output.create_proxy("call_function", self.value, (description,), values)
        if self.value is not mutation:
            return wrap_fx_proxy(tx, proxy)
        forget_written_values(tx, read_launch(description, values))
        return ConstantVariable.create(None)


def tracking_operators(original_make: Callable[..., VariableTracker]) -> Any:
    def make(value: Any, source: Any = None, **kwargs: Any) -> VariableTracker:
        if isinstance(value, LaunchOperator):
            return LaunchOperatorVariable(value, source=source)
        return original_make(value, source, **kwargs)

    return staticmethod(make)
