"""Puts an input's new value into the input before a launch writes it further, as eager does.

    x.add_(1); kernel(x)

is `x.copy_(kernel(x + 1))` once it is functional. The launch would work in a temporary, which is then copied back.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..ops.definitions import written_bases
from ..ops.launch_nodes import is_launch_result
from ..ops.layouts import same_view
from .aliases import aliases_within, give_copy, reads_only_metadata, write_backs_of, written_nodes

aten = torch.ops.aten

# As `copy_`, but it is no write-back. It exists only between the last pass and the lowering, so it never runs.
torch.library.define("triton_hop::write_early", "(Tensor(a!) destination, Tensor value) -> Tensor(a!)")
write_early = torch.ops.triton_hop.write_early.default


class _Chain(NamedTuple):
    """Launches that write a value one after another, whose last result is written back."""

    value: Node
    first_result: Node


def stores_into(node: Node, destination: Node) -> bool:
    """Whether the node replaces the destination's value, and does not read it."""
    return node.target in (aten.copy_.default, write_early) and node.args[0] is destination


def add_early_writes(graph: Graph) -> None:
    for write_back, chain in _chains(graph).items():
        if _can_write_early(write_back, chain):
            _write_early(write_back.args[0], chain)


@contextlib.contextmanager
def keeping_assignments(graph: Graph) -> Iterator[None]:
    """For a pass that folds `x.copy_(y)`, after which the launches that wrote `y` would seem to have written `x`.

    They may count on the alignment of `y`. A clone keeps them apart, and costs nothing once it is fused.
    """
    true_chains = _chains(graph)
    yield
    for write_back in [each for each in _chains(graph) if each not in true_chains]:
        give_copy(write_back.args[1], [write_back], before=write_back)


def _chains(graph: Graph) -> dict[Node, _Chain]:
    """By write-back, those that do not start from the input itself."""
    chains = {}
    for write_back in graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, value = write_back.args[:2]
        first_result = None
        while is_launch_result(value):
            first_result, value = value, written_nodes(value.args[0])[value.args[1]]
        is_input = destination.op in ("placeholder", "get_attr") and len(write_backs_of(destination)) == 1
        if is_input and first_result is not None and value is not destination:
            chains[write_back] = _Chain(value, first_result)
    return chains


def _can_write_early(write_back: Node, chain: _Chain) -> bool:
    """Whether the value fits the input, and nothing from the first launch on needs what the input's memory holds."""
    destination, launch = write_back.args[0], chain.first_result.args[0]
    later_users = (user for alias in aliases_within(destination, write_back) for user in alias.users if user >= launch)
    is_needed = any(user is not write_back and not reads_only_metadata(user) for user in later_users)
    return not is_needed and same_view(chain.value.meta["val"], destination.meta["val"])


def _write_early(destination: Node, chain: _Chain) -> None:
    launch, index = chain.first_result.args
    with launch.graph.inserting_before(launch):
        written = launch.graph.call_function(write_early, (destination, chain.value))
    written.meta["val"] = destination.meta["val"]
    operands = dict.fromkeys(written_bases(launch.args[0], launch.kwargs)[index].operands, written)
    launch.update_kwarg("arguments", {**launch.kwargs["arguments"], **operands})
