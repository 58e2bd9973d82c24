"""Makes Inductor's graph passes right for launches: those that meet one, and those that put one in."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Graph, GraphModule, Node

from ..compat.private import detect_fake_mode, lookup_backend
from ..description.launch import Description
from ..errors import UnsupportedModeError, explained
from ..ops.functionalize import functionalized
from ..ops.graph_utils import all_nodes, functional_launches, holds_launches
from ..ops.hop import COMPILING_LAUNCHES, PluginOperator, mutation


def patch_compile_for_negative_views(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    """Such a graph runs op by op. Resolving the input instead would give a launch other memory than in eager."""

    def compile_fx(module: GraphModule, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if COMPILING_LAUNCHES.get() and any(isinstance(each, torch.Tensor) and each.is_neg() for each in inputs):
            return lookup_backend("aot_eager")(module, inputs)
        return original_compile(module, inputs, *args, **kwargs)

    return compile_fx


def patch_pre_grad_passes(original: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """These optional fusions give a tensor other strides, and a kernel's arguments were computed from the old ones."""

    def pre_grad_passes(module: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
        if not (COMPILING_LAUNCHES.get() or holds_launches(module)):
            return original(module, *args, **kwargs)
        with config.patch(pre_grad_fusion_options={}, permute_fusion=False):
            return original(module, *args, **kwargs)

    return pre_grad_passes


def patch_constant_folder(original_run_node: Callable[[Any, Node], Any]) -> Callable[[Any, Node], Any]:
    """A kernel may read a clock, or unpack weights into more memory. The other ops stand for memory that changes."""

    def run_node(folder: Any, node: Node) -> Any:
        return folder.unknown_value if isinstance(node.target, PluginOperator) else original_run_node(folder, node)

    return run_node


def patch_replace_with_graph(original_replace: Callable[..., Any]) -> Any:
    """The pattern matcher traces a replacement without functionalization, and puts it into a functional graph."""

    def replace_with_graph(match: Any, graph: Graph, replacement: Any, *args: Any, **kwargs: Any) -> Any:
        is_functional = not any("example_value" in node.meta for node in match.nodes)  # or it is Dynamo's graph
        if is_functional and isinstance(replacement, GraphModule) and _mutating_launches(replacement):
            replacement = _functional_replacement(replacement, graph)
        return original_replace(match, graph, replacement, *args, **kwargs)

    return staticmethod(replace_with_graph)


def _mutating_launches(replacement: GraphModule) -> list[Node]:
    """Not those that are functional already, as in the loop with which Inductor replaces a `map`."""
    return [node for node in all_nodes(replacement) if node.target is mutation]


def _functional_replacement(replacement: GraphModule, graph: Graph) -> GraphModule:
    for description in (Description.from_text(node.args[0]) for node in _mutating_launches(replacement)):
        if description.has_other_effects:
            cause = (
                f"`{description.kernel.short_name}` cannot replace a pattern, because it does more than write its "
                "arguments, and the graph's order is already fixed."
            )
            remedy = "Use a kernel that does not print, wait or follow addresses, or launch it in the compiled code."
            raise UnsupportedModeError(explained(cause, remedy, description.kernel.location()))
    examples = [node.meta["val"] for node in replacement.graph.find_nodes(op="placeholder")]
    with detect_fake_mode(examples):
        result = functionalized(replacement, examples)
    serials = vars(graph).setdefault("triton_hop_serials", itertools.count(-1, -1))  # the traced ones count upwards
    for node in functional_launches(result.graph):
        node.update_kwarg("serial", next(serials))
    return result
