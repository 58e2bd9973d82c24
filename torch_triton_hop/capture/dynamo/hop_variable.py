"""Lets Dynamo trace a graph that already holds launches, such as the module of an exported program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ...ops.hop import PluginOperator, mutation
from ...ops.in_place.operators import finish


class LaunchOperatorVariable(VariableTracker):
    def __init__(self, value: PluginOperator, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.value = value

    def call_function(
        self, tx: Any, args: Sequence[VariableTracker], kwargs: Mapping[str, VariableTracker]
    ) -> VariableTracker:
        args, kwargs = proxy_args_kwargs(args, kwargs)
        proxy = tx.output.create_proxy("call_function", self.value, args, kwargs)
        return ConstantVariable.create(None) if self.value in (mutation, finish) else wrap_fx_proxy(tx, proxy)


def patch_hop_variable(original_make: Callable[..., VariableTracker]) -> Any:
    def make(value: Any, source: Any = None, **kwargs: Any) -> VariableTracker:
        if isinstance(value, PluginOperator):
            return LaunchOperatorVariable(value, source=source)
        return original_make(value, source, **kwargs)

    return staticmethod(make)
