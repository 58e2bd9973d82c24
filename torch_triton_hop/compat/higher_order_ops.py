"""What differs between versions in PyTorch's handling of higher-order ops."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch.fx import GraphModule, Node

from ..utils.patching import wrap

CONTROL_FLOW_OPS = ("associative_scan", "cond", "map_impl", "scan", "switch", "while_loop")


def never_eliminate(op: Any) -> None:
    """Keeps a higher-order op that returns nothing from dead code elimination.

    Older versions ignore `has_side_effect` on such ops and need an effect. Newer ones must not be given that, because
    they never recompute an op that has one.
    """
    torch.fx.node.has_side_effect(op)
    if not torch.fx.Graph().call_function(op).is_impure():
        _register_effectful_op(op, _EffectType.ORDERED)


def scan_repeats_first_step() -> bool:
    """Until `scan` allowed in-place ops, it ran its body once more than it has steps, to learn the results' shapes."""
    return "mutated_arg_indices" not in inspect.signature(scan_op.__call__).parameters


def tag_nested_subgraphs() -> contextlib.AbstractContextManager[None]:
    """Has a checkpoint cover the `autograd.Function`s in it, where it still works by tags on its own graph's nodes."""
    if not hasattr(TagActivationCheckpoint, "tag_nodes"):
        return contextlib.nullcontext()
    return wrap("torch._higher_order_ops.wrap:TagActivationCheckpoint.tag_nodes", _tagging_forwards)


def _tagging_forwards(original_tag: Callable[..., GraphModule]) -> Any:
    def tag_nodes(region: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        tagged = original_tag(region, *args, **kwargs)
        for call in tagged.graph.nodes:
            _pass_tags_on(tagged, call)
        return tagged

    return staticmethod(tag_nodes)


def _pass_tags_on(module: GraphModule, call: Node) -> None:
    if getattr(call.target, "__name__", None) == "autograd_function_apply":
        forward = getattr(module, call.args[0].target)
        for node in forward.graph.nodes:
            if node.op.startswith("call"):
                node.meta.update({key: call.meta[key] for key in ("recompute", "ac_graph_id")})
                _pass_tags_on(forward, node)
