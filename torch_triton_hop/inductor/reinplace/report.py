"""Finds the copies that generated code makes for a launch, once all of its graph has been lowered."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from ...compat.private import TracingContext
from ...description.launch import Description
from ...ops.hop import Base, written_bases

# In the `meta` of a launch's node: a RemainingCopy for each clone that a pass has added for it, by the clone's name.
ADDED_CLONES = "triton_hop_added_clones"

_COPIED_BACK = "the launch works in other memory, and its result is copied back into an input of the graph"
_COPIED_BACK_LATER = "AOTAutograd copies the result back into the input, since an in-place op with a gradient writes it"


class RemainingCopy(NamedTuple):
    operand: str
    reason: str


def copies_around(launch: Node) -> Iterator[RemainingCopy]:
    """The copies for a launch that are nodes of their own, and are still made in the end.

    Inductor may have fused one into an op that eager has too, or dropped it.
    """
    live = [each for each in V.graph.operations if each.get_operation_name() not in V.graph.removed_operations]
    stored = {node.name for each in live if (node := each.get_origin_node()) is not None}
    yield from (copy for clone, copy in launch.meta.get(ADDED_CLONES, {}).items() if clone in stored)
    mutations = (each for each in live if isinstance(getattr(each, "layout", None), ir.MutationLayoutSHOULDREMOVE))
    performed = {origin for each in mutations for origin in each.origins}
    for result in (user for user in launch.users if user.target is operator.getitem):
        values = _same_values(result)
        if any(user in performed and _writes_back(user, value) for value in values for user in value.users):
            yield RemainingCopy(written_operand(result), _COPIED_BACK)
        if any(value in values for value in _returned_for_inputs(launch.graph)):
            yield RemainingCopy(written_operand(result), _COPIED_BACK_LATER)


def note_copy(ref: ir.IRNode, reason: str) -> None:
    """Records a copy that is made of or for a ref. The next launch that is given the ref reports it."""
    vars(V.graph).setdefault("triton_hop_copies", {})[ref.get_name()] = reason


def copies_for_ref(ref: ir.IRNode, name: str) -> Iterator[RemainingCopy]:
    if (reason := vars(V.graph).get("triton_hop_copies", {}).pop(ref.get_name(), None)) is not None:
        yield RemainingCopy(name, reason)
    inputs = V.graph.graph_input_names
    if _returned_for_inputs(V.graph.current_node.graph) and ref.get_name() in inputs:
        metadata = forward_metadata()
        if inputs.index(ref.get_name()) - len(metadata.tokens) in metadata.mutated_inp_runtime_indices:
            yield RemainingCopy(name, _COPIED_BACK_LATER)


def written_operand(result: Node) -> str:
    """The operand that one of a launch's results is the new value of."""
    launch, index = result.args
    return name_of(written_bases(launch.args[0], launch.kwargs)[index], launch)


def name_of(base: Base, launch: Node) -> str:
    """An operand to call the base by: a written one, if there is any."""
    writes = Description.from_text(launch.args[0]).writes
    return next((name for name in base.operands if name in writes), base.operands[0])


def is_backward() -> bool:
    graph = V.graph
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    return graph.is_backward


def forward_metadata() -> Any:
    """AOTAutograd's record of the forward graph's inputs and outputs. None if it has not made this graph."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def _same_values(result: Node) -> list[Node]:
    values = [result]
    for value in values:
        values += [user for user in value.users if getattr(user.target, "is_view", False)]
    return values


def _writes_back(node: Node, value: Node) -> bool:
    is_copy = node.target is torch.ops.aten.copy_.default and node.args[1] is value
    return is_copy and node.args[0].op in ("placeholder", "get_attr")


def _returned_for_inputs(graph: torch.fx.Graph) -> Any:
    """The new values of the inputs that the graph does not update itself."""
    metadata = forward_metadata()
    if metadata is None or is_backward() or getattr(V.graph, "parent", None) is not None:
        return ()
    return graph.output_node().args[0][len(metadata.tokens) :][: metadata.num_mutated_inp_runtime_indices]
