"""Makes it an error to differentiate the gradients of a graph with launches, which have no history.

PyTorch raises only under AOTAutograd, and only if a saved tensor or an incoming gradient leads to what is asked for.
"""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.utils._pytree as pytree
from torch.fx import GraphModule

from ..compat.frames import never_compiled
from ..compat.private import are_functorch_transforms_active, function_of_node
from ..errors import UnsafeGradientError, explained
from .graph_utils import uses_plugin_ops

_IS_OURS = "triton_hop_uses_plugin_ops"  # on AOTAutograd's metadata, which its cache stores


class _OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: tuple[Any, ...], *sources: Any) -> tuple[Any, ...]:
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        cause = "A graph with launches does not currently support double backward."
        raise UnsafeGradientError(explained(cause, "Put the code that needs it under `torch.compiler.disable`."))


def _leaves(node: Any) -> Iterator[torch.Tensor]:
    """They stand for the node's inputs, which may be gone. Autograd runs only what leads to the tensors asked for."""
    nodes, seen = [node], {node, None}
    for each in nodes:
        nodes += (new := {before for before, _ in each.next_functions} - seen)
        seen |= new
    return (each.variable for each in nodes if each.name() == "torch::autograd::AccumulateGrad")


def _refuse_double_backward(function: Any) -> None:
    original_backward = function.backward

    @never_compiled
    def backward(ctx: Any, *incoming: Any) -> Any:
        if not torch.is_grad_enabled() or are_functorch_transforms_active():
            return original_backward(ctx, *incoming)
        sources = [*pytree.tree_leaves(incoming), *_leaves(ctx)]
        gradients = original_backward(ctx, *incoming)
        with torch.enable_grad():  # a backward from Dynamo leaves it off
            return _OnceDifferentiable.apply(
                (gradients,) if isinstance(gradients, torch.Tensor) else tuple(gradients), *sources
            )

    function.backward = staticmethod(backward)


def patch_partition(original_partition: Callable[..., Any]) -> Callable[..., Any]:
    def partition(joint: GraphModule, inputs: Any, subclasses: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(metadata, _IS_OURS, uses_plugin_ops(joint))
        return original_partition(joint, inputs, subclasses, metadata, *args, **kwargs)

    return partition


def patch_runtime_wrapper(original_post_compile: Callable[..., Any]) -> Callable[..., Any]:
    def post_compile(wrapper: Any, compiled: Any, *args: Any, runtime_metadata: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint and getattr(runtime_metadata, _IS_OURS, False):
            _refuse_double_backward(compiled.__self__)
        return original_post_compile(wrapper, compiled, *args, runtime_metadata=runtime_metadata, **kwargs)

    return post_compile


def patch_function_apply(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend that runs Dynamo's graph as it is. Each call makes a Function of its own."""

    def call(op: Any, forward: Any, backward: Any, *args: Any, **kwargs: Any) -> Any:
        results = original_call(op, forward, backward, *args, **kwargs)
        if any(isinstance(each, GraphModule) and uses_plugin_ops(each) for each in (forward, backward)):
            nodes = (each.grad_fn for each in pytree.tree_leaves(results) if type(each) is torch.Tensor)
            for function in set(map(function_of_node, nodes)) - {None}:
                _refuse_double_backward(function)
        return results

    return call
