"""An `autograd.Function` with launches, under a transform of `torch.func`.

Eager unwraps the tensors and picks the Function's rules by the transforms that are on, also when the backward runs.
Dynamo would trace the forward on the wrappers. So the call becomes one node, which AOTAutograd runs as plain Python,
like the body of a `triton_op`. rule_state.py stands in for Dynamo's guards and side effects.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import TorchRuntimeError, Unsupported, UserError
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ...compat.dynamo import Handler, break_graph
from ...compat.private import are_functorch_transforms_active
from ...errors import UnsupportedLaunchError, explained
from ...runtime.kernel_search import reaches_kernel
from ..dynamo.restart import CallLocation, break_at, call_location
from ..dynamo.side_effects import changed_by_traced_code
from ..guards.calls import guarded_call
from .rule_state import RuleState, rules_of

_IMPURE = "changes a Python object"


def patch_apply_under_transform(original_apply: Handler) -> Handler:
    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not (are_functorch_transforms_active() and _has_rules_that_launch(function := variable.fn_cls)):
            return original_apply(variable, tx, args, kwargs)
        state = _guard_state(tx, function)
        try:
            node = tx.output.create_proxy("call_function", _applying(function), *proxy_args_kwargs(args, kwargs))
            result = wrap_fx_proxy(tx, node)
        except UnsupportedLaunchError:
            raise
        except (TorchRuntimeError, Unsupported, UserError) as error:
            _refuse(function, f"cannot run on fake tensors and constants: {str(error).splitlines()[0].rstrip('.')}")
        finally:
            is_impure = state.restore()
        return _refuse(function, _IMPURE) if is_impure else result

    return call_apply


def _has_rules_that_launch(function: Any) -> bool:
    has_rules = function.setup_context is not torch.autograd.Function.setup_context
    return has_rules and reaches_kernel([function], [rules_of(function).__code__])


def _applying(function: Any) -> Callable[..., Any]:
    def apply_function(*args: Any, **kwargs: Any) -> Any:
        return function.apply(*args, **kwargs)

    return apply_function


def _guard_state(tx: Any, function: Any) -> RuleState:
    location, applied = call_location(tx), _applied(tx.output)
    if function not in applied:
        state = RuleState(function, tx.output.global_scope)
        if state.obstacle is not None:
            _refuse(function, state.obstacle)
        guarded_call(tx, state.is_unchanged).as_python_constant()
        applied[function] = location, state
    return applied[function][1]


def _applied(output: Any) -> dict[Any, tuple[CallLocation, RuleState]]:
    return vars(output).setdefault("triton_hop_transformed", {})


def patch_compiler_for_transforms(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """Only when the backend is done have all the rules run."""

    def call_user_compiler(output: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            compiled = original_call(output, *args, **kwargs)
        finally:
            impure = [function for function, (_, state) in _applied(output).items() if state.restore()]
        for function, (location, state) in _applied(output).items():
            if function in impure:
                break_at(output.root_tx, location, _error(function, _IMPURE))
            if name := changed_by_traced_code(output.root_tx, state.reach.objects.keys(), state.reach.names):
                break_at(output.root_tx, location, _error(function, f"reads {name}, which the compiled code changes"))
        return compiled

    return call_user_compiler


def _error(function: Any, what: str) -> UnsupportedLaunchError:
    cause = f"`{function.__name__}` launches a kernel under a `torch.func` transform, and {what}."
    remedy = "Have its methods use only their arguments and constants, or allow a graph break."
    return UnsupportedLaunchError(explained(cause, remedy))


def _refuse(function: Any, what: str) -> NoReturn:
    break_graph(_error(function, what))
