"""Faults in how Dynamo traces an `autograd.Function` before torch 2.14. No Triton is involved, but libraries meet them.

Every value that the forward computes is made one more output of the function, in case it is kept somewhere. If such a
value shares memory with a real output, autograd can send that output's gradient to it, and the backward gets zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy

from ..errors import UnsupportedLaunchError, explained
from .dynamo import break_graph
from .dynamo_gaps import HAS_GAPS

_IS_MENDED = torch.__version__ >= "2.14"


def keeping_outputs_apart(original_collect: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    if _IS_MENDED:
        return original_collect

    def collect_intermediate_outputs(tx: Any, tracer: Any, outputs: Sequence[Any], *rest: Any) -> list[Any]:
        extras = original_collect(tx, tracer, outputs, *rest)
        if tracer.source_target != "autograd.Function":
            return extras
        tensors = [each for each in outputs if each.is_tensor()]
        return [apart for extra in extras if (apart := _apart_from(tensors, extra, tx)) is not None]

    return collect_intermediate_outputs


def _apart_from(outputs: list[Any], extra: Any, tx: Any) -> VariableTracker | None:
    """What to output for `extra`. Its tracker is noted on the one whose result it will take."""
    if not extra.is_tensor() or not any(_share_memory(_fake(extra), _fake(each)) for each in outputs):
        return extra
    same = next((each for each in outputs if _fake(each) is _fake(extra)), None)  # as after a `.to()` that does nothing
    leader = same or wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "detach", (extra.as_proxy(),), {}))
    vars(leader).setdefault("triton_hop_followers", []).append(extra)
    return None if same else leader


def _fake(variable: Any) -> torch.Tensor:
    return variable.as_proxy().node.meta["example_value"]


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    have_memory = torch._C._has_storage(one) and torch._C._has_storage(other)
    return one is other or (have_memory and _storage_address(one) == _storage_address(other))


def taking_results(original_overwrite: Callable[..., None]) -> Callable[..., None]:
    """Also for a size that a later guard has fixed: it comes back as a constant, which Dynamo refuses."""
    if _IS_MENDED:
        return original_overwrite

    def overwrite_tensor_vt_proxy(variables: Sequence[Any], results: Any) -> None:
        pairs = [pair for pair in zip(variables, results.items, strict=False) if type(pair[1]) is not ConstantVariable]
        original_overwrite([variable for variable, _ in pairs], type(results)([result for _, result in pairs]))
        for variable, result in pairs:
            for follower in vars(variable).pop("triton_hop_followers", ()):
                follower.proxy, follower.requires_grad = result.proxy, result.requires_grad

    return overwrite_tensor_vt_proxy


def refusing_repeated_inputs(original_call: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    """Of the gradients for a tensor that is passed twice, Dynamo keeps only the last."""
    if _IS_MENDED:
        return original_call

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        proxies = [each.as_proxy() for each in args if each.is_tensor() and _fake(each).requires_grad]
        if len({each.node for each in proxies}) < len(proxies):
            cause = "One tensor is passed twice to an autograd.Function, and torch before 2.14 would lose a gradient."
            break_graph(UnsupportedLaunchError(explained(cause, "Pass `x.view_as(x)` the second time.")))
        return original_call(variable, tx, args, kwargs)

    return call_function


def allowing_no_gradient(original_rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward that reads strides Dynamo makes each gradient contiguous, also that of an output that is None."""

    def autograd_function_backward_rewritten(backward: Callable[..., Any]) -> Callable[..., Any]:
        def with_contiguous_gradients(ctx: Any, *gradients: torch.Tensor | None) -> Any:
            return backward(ctx, *[None if each is None else each.contiguous() for each in gradients])

        return with_contiguous_gradients

    return autograd_function_backward_rewritten if HAS_GAPS else original_rewrite
