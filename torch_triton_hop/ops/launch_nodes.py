"""Finds the launches in a graph of Dynamo's: its own, and those inside a `torch.library.triton_op`."""

import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from ..description.launch import Description, Launch
from .definitions import LaunchOperator, mutation

_HIDDEN = "triton_hop_hidden_launches"


@dataclasses.dataclass(frozen=True)
class TracedLaunch:
    description: Description
    fakes: dict[str, torch.Tensor]  # by operand

    def __deepcopy__(self, memo: object) -> "TracedLaunch":
        return self


def note_hidden_launch(node: Node, launch: Launch) -> None:
    """`launch` holds fake tensors. AOTAutograd will put it in the place of `node`."""
    fakes = {name: launch.operands[name] for name in launch.description.tensors}
    node.meta.setdefault(_HIDDEN, []).append(TracedLaunch(launch.description, fakes))


def launches_of(node: Node) -> list[TracedLaunch]:
    if node.target is not mutation:
        return node.meta.get(_HIDDEN, [])
    description, operands = Description.from_text(node.args[0]), node.kwargs["arguments"]
    return [TracedLaunch(description, {name: operands[name].meta["example_value"] for name in description.tensors})]


def holds_launches(module: GraphModule) -> bool:
    return any(isinstance(node.target, LaunchOperator) for node in all_nodes(module))


def hides_launches(module: GraphModule) -> bool:
    return any(_HIDDEN in node.meta for node in all_nodes(module))


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """Those of its subgraphs too."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes
