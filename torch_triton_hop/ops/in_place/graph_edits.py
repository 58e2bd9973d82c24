"""Changes to a graph that last while it is traced. The graph may be the user's own, as in an exported program."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..graph_utils import subgraphs_of


class Edits(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._graphs: set[Graph] = set()
        self._visited: set[GraphModule] = set()
        self.callback(self.apply)

    def apply(self) -> None:
        for graph in self._graphs:
            graph.owning_module.recompile()

    def is_first_visit(self, module: GraphModule) -> bool:
        is_first = module not in self._visited
        self._visited.add(module)
        return is_first

    def before(self, node: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.call_function(op, args, kwargs)
        self._graphs.add(node.graph)
        self.callback(node.graph.erase_node, added)
        return added

    def at_start(self, inputs: list[Node], op: Callable[..., Any], **kwargs: Any) -> None:
        """Calls the op on some inputs before anything uses one of them."""
        anchor = max(inputs[0].graph.find_nodes(op="placeholder"), default=min(inputs)).next
        while anchor in inputs:
            anchor = anchor.next
        for node in inputs:
            if node > anchor:
                anchor.prepend(node)
        self.before(anchor, op, inputs, **kwargs)

    def attribute_before(self, node: Node, name: str) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.get_attr(name)
        self.callback(node.graph.erase_node, added)
        return added

    def redirect(self, node: Node, added: Node) -> None:
        """Gives an added node to the node's users after it."""
        added.meta.update({key: node.meta[key] for key in ("example_value", "val") if key in node.meta})
        node.replace_all_uses_with(added, lambda user: user > added)
        self.callback(added.replace_all_uses_with, node)

    def inline_region(self, call: Node) -> None:
        for region in subgraphs_of(call.graph.owning_module, call):
            region.recompile()  # Dynamo may have changed its graph, and not its code
        self.replace_call(call, torch.ops.higher_order.wrap, (call.args[0], *call.args[2:]))

    def replace_call(self, node: Node, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        for name, value in (("target", target), ("args", args)):
            self.callback(setattr, node, name, getattr(node, name))
            setattr(node, name, value)
        self._graphs.add(node.graph)
