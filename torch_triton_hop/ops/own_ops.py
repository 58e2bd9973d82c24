"""Tells the plugin's ops from all others: launches, fences, loads, assertions and the like."""

from torch.fx import GraphModule

from .graph_utils import all_nodes
from .hop import PluginOperator


def uses_plugin_ops(module: GraphModule) -> bool:
    targets = (node.target for node in all_nodes(module))
    return any(isinstance(each, PluginOperator) or getattr(each, "namespace", "") == "triton_hop" for each in targets)
