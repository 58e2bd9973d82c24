"""Finds the launches in an FX graph. In one of Dynamo's, that includes those inside a `torch.library.triton_op`."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node

from ..compat.custom_ops import OP_TYPES, names_triton_op, op_name
from ..compat.private import storage_address
from ..description.launch import Description, Launch
from ..runtime.batched import whole_batch
from .distances import byte_distance
from .hop import LaunchOperator, PluginOperator, functional, mutation

aten = torch.ops.aten

_HIDDEN = "triton_hop_hidden_launches"


@dataclasses.dataclass(frozen=True)
class TracedLaunch:
    description: Description
    fakes: dict[str, torch.Tensor]  # by operand

    def __deepcopy__(self, memo: object) -> "TracedLaunch":
        return self


def note_hidden_launch(node: Node, launch: Launch) -> None:
    """Records a launch on fake tensors that is inside the `triton_op` of `node`. AOTAutograd will inline it."""
    fakes = {name: whole_batch(launch.operands[name]) for name in launch.description.tensors}
    node.meta.setdefault(_HIDDEN, []).append(TracedLaunch(launch.description, fakes))


def launches_of(node: Node) -> list[TracedLaunch]:
    """The launches that a node of Dynamo's graph makes: it is one, it hides some, or it has none."""
    if node.target is not mutation:
        return node.meta.get(_HIDDEN, [])
    description, operands = Description.from_text(node.args[0]), node.kwargs["arguments"]
    fakes = {name: whole_batch(operands[name].meta["example_value"]) for name in description.tensors}
    return [TracedLaunch(description, fakes)]


def descriptions_of(node: Node) -> list[Description]:
    """Unlike `launches_of`, it needs no example values."""
    is_launch = isinstance(node.target, LaunchOperator)
    return [Description.from_text(node.args[0])] if is_launch else [each.description for each in launches_of(node)]


def launches_in(module: GraphModule) -> list[TracedLaunch]:
    return [launch for node in all_nodes(module) for launch in launches_of(node)]


def storages_given(launches: Iterable[TracedLaunch]) -> set[int]:
    """The identities of the fake storages behind all their tensors."""
    return {storage_address(fake) for launch in launches for fake in launch.fakes.values()}


def storages_written(launches: Iterable[TracedLaunch]) -> set[int]:
    return {storage_address(launch.fakes[name]) for launch in launches for name in launch.description.writes}


def functional_launches(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=functional)


def is_launch_result(node: Node) -> bool:
    """Whether the node is the new value of a base that the functional op writes."""
    return node.target is operator.getitem and node.args[0].target is functional


def is_plugin_op(node: Node) -> bool:
    """A launch, a fence, a load, an assertion or the like."""
    return isinstance(node.target, PluginOperator) or getattr(node.target, "namespace", None) == "triton_hop"


def uses_plugin_ops(module: GraphModule) -> bool:
    return any(map(is_plugin_op, all_nodes(module)))


def holds_launches(module: GraphModule) -> bool:
    return any(isinstance(node.target, LaunchOperator) for node in all_nodes(module))


def hides_launches(module: GraphModule) -> bool:
    return any(_HIDDEN in node.meta for node in all_nodes(module))


def triton_ops_in(module: GraphModule) -> set[str]:
    """Their names. One may launch only in its backward, which Dynamo does not see."""
    return set(filter(None, map(triton_op_of, all_nodes(module))))


def triton_op_of(node: Node) -> str | None:
    is_triton_op = isinstance(node.target, OP_TYPES) and names_triton_op(op_name(node.target))
    return op_name(node.target) if is_triton_op else None


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of a graph and of all its subgraphs."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def subgraphs_of(module: GraphModule, node: Node) -> list[GraphModule]:
    """The subgraphs that a node of `module` runs."""
    attributes = (operator.attrgetter(each.target)(module) for each in node.all_input_nodes if each.op == "get_attr")
    return [each for each in attributes if isinstance(each, GraphModule)]


def needs_gradient(call: Node) -> bool:
    """For a node of Dynamo's graph."""
    results = pytree.tree_leaves(call.meta.get("example_value"))
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in results)


def reads_only_metadata(node: Node) -> bool:
    metadata = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default
    return node.target in metadata or node.target is byte_distance
