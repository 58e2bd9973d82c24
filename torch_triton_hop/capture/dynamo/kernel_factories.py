"""Functions that make a kernel on first use, and keep it. Dynamo cannot trace the making, but it can trace the lookup.

So such a function is called for real, as eager is about to call it, and tracing starts again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.utils._pytree as pytree
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import KernelInterface

from ...compat.dynamo import Handler, function_of
from ...description import constants
from ...description.launch import Call
from ...errors import UnsupportedLaunchError
from ...ops.hints import hint_of
from ...runtime.bytecode import is_library, reach_of
from ..guards.calls import guarded_call
from ..snapshot import Snapshot
from ..trace_through.purity import is_memo
from ..values import example_of, specialized
from .side_effects import changed_by_traced_code
from .tracer import DynamoTracer

_MAKERS = {"jit", "JITFunction", "autotune", "Autotuner"}


def patch_inline_for_factories(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function = function_of(callee)
        if function is not None and not is_library(function) and is_memo(function.__code__):
            call = _real_arguments(tx, function, Call(tuple(args), kwargs), takes_objects=True)
            if call is not None and _fill_memo(functools.partial(function, *call.args, **call.kwargs)):
                tx.speculation_log.clear()
                raise RestartAnalysis(restart_reason="a kernel has been made, and can now be looked up")
        return original_inline(tx, callee, args, kwargs, *rest, **options)

    return inline


def patch_cached_factory(original_call: Handler) -> Handler:
    """Dynamo ignores `functools.cache`, and would trace the making each time."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        cached, given = variable.wrapper_obj, Call((*variable.self_args(), *args), kwargs)
        call = _real_arguments(tx, cached.__wrapped__, given) if hasattr(cached, "cache_info") else None
        if call is None or _kernels_from(bound := functools.partial(cached, *call.args, **call.kwargs)) is None:
            return original_call(variable, tx, args, kwargs)
        given.map(lambda each: specialized(DynamoTracer(tx).read(each)))  # guards the sizes among them
        return guarded_call(tx, bound)

    return call_function


def _real_arguments(tx: Any, function: Any, call: Call, takes_objects: bool = False) -> Call | None:
    """None unless the function may make a kernel, and all that it is given or can reach is as it is in eager."""
    given = [*call.args, *call.kwargs.values()]
    if any(each.is_realized() and each.is_tensor() for each in given):
        return None
    objects = {id(each): each.value for each in given if takes_objects and _is_object_from_outside(each)}
    reach = reach_of(function, *objects.values(), opaque=(KernelInterface,))
    if reach.names.isdisjoint(_MAKERS) or reach.has_tensor:
        return None
    if changed_by_traced_code(tx, reach.objects.keys(), reach.names) is not None:
        return None
    try:
        return call.map(lambda each: objects[id(each)] if id(each) in objects else _constant_now(tx, each))
    except (TypeError, UnsupportedLaunchError):
        return None


def _is_object_from_outside(variable: VariableTracker) -> bool:
    is_object = variable.is_realized() and isinstance(variable.unwrap(), UserDefinedObjectVariable)
    return is_object and variable.source is not None


def _constant_now(tx: Any, variable: VariableTracker) -> Any:
    """Raises TypeError for a tensor, a number from one, or an object that a graph could not store either."""
    value = pytree.tree_map(lambda each: _hint(example_of(each)), DynamoTracer(tx).read(variable))
    constants.encode(value)
    return value


def _hint(value: Any) -> Any:
    return value if hint_of(value) is None else hint_of(value)


def _fill_memo(call: Callable[[], Any]) -> bool:
    """Whether the call has made kernels, which a second one only looks up. If not, what they did is undone."""
    before = Snapshot(call)
    if (made := _kernels_from(call)) is not None and before.has_changed():
        after = Snapshot(call)
        if _kernels_from(call) is made and not after.has_changed():
            return True
    before.restore()
    return False


def _kernels_from(call: Callable[[], Any]) -> Any:
    """The result of the call, if that is a kernel or holds one, and else None."""
    try:
        with _WithoutTensors():
            result = call()
    except Exception:  # the traced code meets it again
        return None
    held = pytree.tree_leaves([result, getattr(result, "__dict__", None)])
    return result if any(isinstance(each, KernelInterface) for each in held) else None


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError("the function also computes with tensors")
