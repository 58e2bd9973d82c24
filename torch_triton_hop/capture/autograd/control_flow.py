"""Gradients that Dynamo would lose in `cond` and in loops."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import ObservedException, SkipFrame, Unsupported, UserError
from torch._dynamo.variables import ConstantVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ...compat.dynamo import end_compilation
from ...compat.higher_order_ops import CONTROL_FLOW_OPS
from ...compat.private import HigherOrderOperator
from ...compat.workarounds.autograd_function import fake_of
from ...errors import UnsafeGradientError, explained
from ...ops.graph_utils import all_nodes, needs_gradient
from ..dynamo.restart import call_location, restart
from ..dynamo.scope import is_in_scope


def patch_call_function(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """Makes every graph break in control flow an error, while gradients are on.

    Dynamo allows some, as from a Function or a value that depends on data. It then runs the op on the Python functions,
    and the tensors that those capture get no gradient.
    """

    def call_function(tx: Any, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        needs_gradients = torch.is_grad_enabled()
        try:
            return original_call(tx, function, args, kwargs)
        except (Unsupported, UserError, ObservedException) as error:
            if needs_gradients and (name := _control_flow_name(function, args)) and is_in_scope():
                _refuse(name, error)
            raise

    return call_function


def patch_backend_call(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a break that comes from the backend, after which Dynamo runs the whole function in eager."""

    def call_user_compiler(output: Any, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        calls = [node for node in all_nodes(module) if _is_control_flow(node.target)]
        if not (calls and is_in_scope()):
            return original_call(output, module, inputs)
        # The usual cause: loops are lowered with `.item()`, which Dynamo allows only under `fullgraph=True`.
        output.shape_env.settings = dataclasses.replace(output.shape_env.settings, allow_scalar_outputs=True)
        try:
            return original_call(output, module, inputs)
        except (Unsupported, SkipFrame) as error:
            for call in filter(needs_gradient, calls):
                _refuse(call.target.__name__, error)
            raise

    return call_user_compiler


def _refuse(op_name: str, error: Exception) -> NoReturn:
    name, reason = op_name.removesuffix("_impl"), str(error).strip().partition("\n")[0]
    cause = f"The graph breaks inside `{name}`, whose captured tensors would get no gradient: {reason}"
    remedy = f"Remove that break, use Python's own `if` or loop in place of `{name}`, or use `torch.no_grad()`."
    end_compilation(UnsafeGradientError(explained(cause, remedy)))


def _is_control_flow(op: Any) -> bool:
    return isinstance(op, HigherOrderOperator) and op.__name__ in CONTROL_FLOW_OPS


def _control_flow_name(function: Any, args: Sequence[Any]) -> str | None:
    """None for any other function, and for a `cond` on a constant, which Dynamo traces as a plain call."""
    op: Any = vars(function.unwrap()).get("value")
    is_constant = bool(args) and isinstance(args[0].unwrap(), ConstantVariable)
    return op.__name__ if _is_control_flow(op) and not is_constant else None


def patch_loop_variable(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """What a loop carries needs gradients from the second turn on, if anything in the loop does.

    Dynamo traces the body for the first turn, where an autograd.Function gives an initial value none. And `while_loop`
    passes a gradient between turns only if the initial value needs one. So the initial values are made to need one.
    """

    def _call_function(loop: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not (torch.is_grad_enabled() and is_in_scope()):
            return original_call(loop, tx, args, kwargs)
        position = 1 if loop.value is torch.ops.higher_order.scan else 2
        carried = [each.realize() for each in args[position].unpack_var_sequence(tx)]
        location, needing_grad = (
            call_location(tx),
            vars(tx.speculation_log).setdefault("triton_hop_loops_needing_grad", set()),
        )
        if location in needing_grad:
            tracked = TupleVariable(
                [_with_requires_grad(tx, each) if _lacks_gradient(each) else each for each in carried]
            )
            return original_call(loop, tx, [*args[:position], tracked, *args[position + 1 :]], kwargs)
        result = original_call(loop, tx, args, kwargs)
        if any(map(_lacks_gradient, carried)) and _holds_gradient(result):
            needing_grad.add(location)
            restart(tx, "a loop turns out to need gradients")
        return result

    return _call_function


def _lacks_gradient(value: Any) -> bool:
    return bool(value.is_tensor() and fake_of(value).is_floating_point() and not fake_of(value).requires_grad)


def _holds_gradient(result: Any) -> bool:
    if result.is_tensor():
        return bool(fake_of(result).requires_grad)
    return any(map(_holds_gradient, getattr(result, "items", ())))


def _with_requires_grad(tx: Any, value: Any) -> VariableTracker:
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", _requiring_grad, (value.as_proxy(),), {}))


def _requiring_grad(value: torch.Tensor) -> torch.Tensor:
    """The loop around this one may have given it a gradient since."""
    return value if value.requires_grad else value.detach().requires_grad_()
