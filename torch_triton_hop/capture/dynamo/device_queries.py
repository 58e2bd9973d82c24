"""Questions about the device, to Triton's driver or to `torch.cuda`, become constants guarded by the current device."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import SkipFunctionVariable, VariableTracker
from torch._guards import Guard
from triton.runtime.driver import driver

from ...compat.dynamo import break_graph
from ...compat.triton_compiler import has_driver
from ...description.launch import Call
from ...errors import UnsupportedLaunchError, explained
from ..values import specialized
from .tracer import DynamoTracer

_IS_GUARDED = "triton_hop_guards_device"
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_OF_DRIVER = ("get_active_torch_device", "get_current_device", "get_current_target", "get_device_capability")
_OF_TORCH = (
    torch.cuda.current_device,
    torch.cuda.device_count,
    torch.cuda.get_device_capability,
    torch.cuda.get_device_name,
    torch.cuda.get_device_properties,
    torch.cuda.is_bf16_supported,
)


class QueryVariable(SkipFunctionVariable):
    def call_function(self, tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, Any]) -> VariableTracker:
        return _answer(self.value, tx, *args, **kwargs)


def patch_builder_for_queries(original_wrap: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    def wrap(builder: Any, value: Any) -> VariableTracker:
        if value is driver and has_driver():
            _ = driver.active  # Dynamo could not trace its creation
        elif isinstance(value, _FUNCTIONS) and _is_query(value):
            builder.install_guards(GuardBuilder.ID_MATCH)
            return QueryVariable(value, source=builder.source)
        return original_wrap(builder, value)

    return wrap


def _is_query(function: Any) -> bool:
    return function in _OF_TORCH or function in _queries_of(driver._active)


def driver_query(code: types.CodeType) -> Callable[..., VariableTracker] | None:
    """The handler for a query that is a method, which Dynamo finds on a class and would inline."""
    methods = (each for each in _queries_of(driver._active) if isinstance(each, types.MethodType))
    return next((functools.partial(_answer_method, each) for each in methods if each.__code__ is code), None)


def _queries_of(active: Any) -> list[Any]:
    if active is None:
        return []
    found = (getattr(active, name, None) for name in _OF_DRIVER)
    return [*found, getattr(getattr(active, "utils", None), "get_device_properties", None)]


def _answer_method(method: Any, tx: Any, owner: VariableTracker, /, *args: Any, **kwargs: Any) -> VariableTracker:
    """Asks the query of `owner`, which may be another object of the driver's class."""
    owner = owner.realize()
    if owner.source is not None:
        install_guard(owner.source.make_guard(GuardBuilder.ID_MATCH))
    return _answer(types.MethodType(method.__func__, owner.value), tx, *args, **kwargs)


def _answer(
    query: Callable[..., Any], tx: Any, /, *args: VariableTracker, **kwargs: VariableTracker
) -> VariableTracker:
    tracer = DynamoTracer(tx)
    if not vars(tx.output).get(_IS_GUARDED):
        vars(tx.output)[_IS_GUARDED] = True
        install_guard(Guard(GlobalStateSource(), functools.partial(CURRENT_DEVICE, index=_current_device())))
    call = Call(args, kwargs).map(lambda each: specialized(tracer.read(each)))
    try:
        answer = query(*call.args, **call.kwargs)
    except Exception as error:
        break_graph(UnsupportedLaunchError(explained(f"A query about the device fails: {error!r}", "Fix the call.")))
    return tracer.constant(answer)


def CURRENT_DEVICE(builder: Any, guard: Guard, index: int) -> None:
    summary = f"the current device, about which the code has asked, is {index}"
    builder.guard_manager.root.add_epilogue_lambda_guard(lambda _: _current_device() == index, [summary], None)


def _current_device() -> int:
    if driver._active is not None:
        return driver._active.get_current_device()
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
