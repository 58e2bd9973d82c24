"""Launches under `mode="lite"`, in which Inductor runs no passes and calls ATen for each op.

To let a launch write in place, Inductor must still see which tensors share memory with its operands.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config, lowering
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import proxy_tensor

from ..compat.private import OpOverload, SelectiveDecomposeInterpreter
from ..compat.workarounds.inductor import reinplace_ops
from ..ops.graph_utils import all_nodes, is_launch_result, is_plugin_op, reads_only_metadata, uses_plugin_ops
from ..ops.hop import LAUNCH_MAY_FOLLOW
from ..utils.patching import replace
from .reinplace.input_mutations import patch_post_grad_passes

# What a node's `meta` says of its value, and not of its place in the program.
_OF_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals")


def patch_selective_decompose(original_decompose: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """That traces the graph again, to decompose the ops that the user has marked for Inductor."""

    def selective_decompose(module: GraphModule, *args: Any, should_decompose: Any, **kwargs: Any) -> GraphModule:
        if not (LAUNCH_MAY_FOLLOW.get() or uses_plugin_ops(module)):
            return original_decompose(module, *args, should_decompose=should_decompose, **kwargs)
        if not any(map(should_decompose, all_nodes(module))):
            return module
        run_node = _keeping_tags(SelectiveDecomposeInterpreter.run_node)
        with replace(SelectiveDecomposeInterpreter, "run_node", run_node):
            traced = original_decompose(module, *args, should_decompose=should_decompose, **kwargs)
        for old, new in zip(*(each.graph.find_nodes(op="placeholder") for each in (module, traced)), strict=True):
            _copy_tags(old, new)
        return traced

    return selective_decompose


def _keeping_tags(original_run: Callable[[Any, Node], Any]) -> Callable[[Any, Node], Any]:
    def run_node(interpreter: Any, node: Node) -> Any:
        nodes = proxy_tensor.get_proxy_mode().tracer.graph.nodes
        last = next(iter(reversed(nodes)), None)
        result = original_run(interpreter, node)
        for new in itertools.takewhile(lambda each: each is not last, reversed(nodes)):
            _copy_tags(node, new)
        return result

    return run_node


def _copy_tags(old: Node, new: Node) -> None:
    new.meta.update({key: value for key, value in old.meta.items() if key not in _OF_THE_VALUE})


def patch_recursive_passes(original_passes: Callable[..., Any]) -> Callable[..., Any]:
    def recursive_post_grad_passes(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        result = original_passes(module, *args, **kwargs)
        for each in reversed([each for each in module.modules() if isinstance(each, GraphModule)]):
            if not config.use_post_grad_passes:
                _needed_passes(each)
            if config.fallback_by_default:
                _keep_lowerings(each.graph)
        return result

    return recursive_post_grad_passes


@patch_post_grad_passes
def _needed_passes(module: GraphModule) -> None:
    """Without this, `cache[i] = row` next to a launch would copy all of the cache."""
    if any(map(is_plugin_op, module.graph.nodes)):
        reinplace_ops(module)


def _keep_lowerings(graph: Graph) -> None:
    """Has Inductor lower our own ops, and those that view or write the memory of a launch, as in any other mode."""
    ours = [node for node in graph.nodes if is_plugin_op(node)]
    tensors = (each for node in ours for each in (node, *node.all_input_nodes, *filter(is_launch_result, node.users)))
    storages = set(map(get_node_storage, tensors)) - {None}
    aliases = [node for node in graph.nodes if _returns_alias(node) and get_node_storage(node) in storages]
    # As a call of ATen, a size would be no symbol, and torch 2.11 could not put it in a package.
    sizes = [node for node in graph.nodes if ours and reads_only_metadata(node) and node.target in lowering.lowerings]
    for node in (*ours, *aliases, *sizes):
        node.meta["custom"] = {"compile_with_inductor": {}, **(node.meta.get("custom") or {})}


def _returns_alias(node: Node) -> bool:
    """False for a view such as `t` that Inductor would have decomposed. As a call of ATen, it still shows its alias."""
    if not isinstance(node.target, OpOverload) or node.target not in lowering.lowerings:
        return False
    is_declared = any(result.alias_info for result in node.target._schema.returns)
    return is_declared or node.target is torch.ops.aten._unsafe_view.default
