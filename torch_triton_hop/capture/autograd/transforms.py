"""An `autograd.Function` with launches, under a transform of `torch.func`.

Eager unwraps the tensors and picks the Function's rules by the transforms that are on, also when the backward runs.
Dynamo would trace the forward on the wrappers. So the call becomes one node, which AOTAutograd runs as plain Python,
like the body of a `triton_op`. rule_state.py stands in for Dynamo's guards and side effects.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import TorchRuntimeError, Unsupported, UserError
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from ...compat.dynamo import Handler, break_graph
from ...compat.private import are_functorch_transforms_active
from ...compat.workarounds.autograd_function import has_setup_context
from ...errors import UnsupportedLaunchError, explained
from ...ops.graph_utils import needs_gradient
from ...runtime.backward_check import check_in_backward_of
from ...runtime.kernel_search import reaches_kernel
from ...utils.patching import Undo, replace
from ..dynamo.restart import CallLocation, break_at, call_location
from ..dynamo.side_effects import changed_by_traced_code
from ..guards.calls import guarded_call
from .backward_state import has_new_history
from .rule_state import BackwardState, RuleState, rules_of

_IMPURE = "changes a Python object"


def patch_apply_under_transform(original_apply: Handler) -> Handler:
    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not (are_functorch_transforms_active() and _has_rules_that_launch(function := variable.fn_cls)):
            return original_apply(variable, tx, args, kwargs)
        state = _guard_state(tx, function)
        _keep_backward_on_this_thread(tx.output)
        try:
            node = tx.output.create_proxy("call_function", _applying(function), *proxy_args_kwargs(args, kwargs))
            with _noting_contexts(state.in_contexts):
                result = wrap_fx_proxy(tx, node)
        except UnsupportedLaunchError:
            raise
        except (TorchRuntimeError, Unsupported, UserError) as error:
            _refuse(function, f"cannot run on fake tensors and constants: {str(error).splitlines()[0].rstrip('.')}")
        finally:
            is_impure = state.restore()
        return _refuse(function, _IMPURE) if is_impure else result

    return call_apply


def _keep_backward_on_this_thread(output: Any) -> None:
    """`grad` runs the backward on fakes. A GPU's would run on another thread, which knows nothing of this trace."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    output.add_cleanup_hook(stack.close)


def _has_rules_that_launch(function: Any) -> bool:
    return has_setup_context(function) and reaches_kernel([function], [rules_of(function).__code__])


def _applying(function: Any) -> Callable[..., Any]:
    def apply_function(*args: Any, **kwargs: Any) -> Any:
        return function.apply(*args, **kwargs)

    return apply_function


def _noting_contexts(values: list[Any]) -> Undo:
    def set_attribute(ctx: Any, name: str, value: Any) -> None:
        values.append(value)
        super(BackwardCFunction, ctx).__setattr__(name, value)

    return replace(BackwardCFunction, "__setattr__", set_attribute)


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

    def call_user_compiler(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        try:
            compiled = original_call(output, module, *args, **kwargs)
        finally:
            impure = [function for function, (_, state) in _applied(output).items() if state.restore()]
        for function, (location, state) in _applied(output).items():
            if function in impure:
                break_at(output.root_tx, location, _error(function, _IMPURE))
            if name := changed_by_traced_code(output.root_tx, state.reach.objects.keys(), state.reach.names):
                break_at(output.root_tx, location, _error(function, f"reads {name}, which the compiled code changes"))
        return _with_checks(output, module, compiled) if _applied(output) and not output.export else compiled

    return call_user_compiler


def _with_checks(output: Any, module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The guards hold when the graph is called, but the backward of its results may run much later."""
    checks = [BackwardState(function, state) for function, (_, state) in _applied(output).items()]
    for _, state in _applied(output).values():
        state.in_contexts.clear()  # they hold fake tensors
    written = [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if has_new_history(node)]
    has_backward = written or any(map(needs_gradient, module.graph.output_node().all_input_nodes))
    return functools.partial(_call_and_check_later, compiled, checks, written) if has_backward else compiled


def _call_and_check_later(graph: Any, checks: list[BackwardState], written: list[int], /, *inputs: Any) -> Any:
    outputs = graph(*inputs)
    for check in checks:
        check_in_backward_of((*outputs, *(inputs[index] for index in written)), check)
    return outputs


def _error(function: Any, what: str) -> UnsupportedLaunchError:
    cause = f"`{function.__name__}` launches a kernel under a `torch.func` transform, and {what}."
    remedy = "Have its methods use only their arguments and constants, or allow a graph break."
    return UnsupportedLaunchError(explained(cause, remedy))


def _refuse(function: Any, what: str) -> NoReturn:
    break_graph(_error(function, what))
