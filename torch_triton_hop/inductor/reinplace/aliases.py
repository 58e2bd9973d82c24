"""Which nodes of a functional graph may come to share memory, once launches write in place."""

import operator
from collections.abc import Iterator

import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Node

from ...compat.private import OpOverload
from ...ops.graph_utils import is_launch_result
from ...ops.hop import functional, written_bases
from ...ops.in_place.schemas import bind

aten = torch.ops.aten


def write_backs_of(node: Node) -> list[Node]:
    return [user for user in node.users if user.target is aten.copy_.default and user.args[0] is node]


def aliases_within(start: Node, write_back: Node) -> dict[Node, bool]:
    """Every node that may come to share the memory of `start`, and whether a launch lies between the two."""
    follows_launch, pending = {start: False}, [start]
    while pending:
        node = pending.pop()
        for user in (user for user in node.users if user < write_back):
            for alias in _possible_aliases(node, user):
                follows = follows_launch[node] or user.target is functional
                if alias not in follows_launch or (follows and not follows_launch[alias]):
                    follows_launch[alias] = follows
                    pending.append(alias)
    return follows_launch


def _possible_aliases(node: Node, user: Node) -> Iterator[Node]:
    if user.target is functional:
        written = written_nodes(user)
        results = filter(is_launch_result, user.users)  # an event that follows the launch uses it too
        yield from (result for result in results if written[result.args[1]] is node)
    elif not isinstance(user.target, OpOverload):
        if user.target is operator.getitem or not isinstance(user.meta.get("val"), torch.SymInt):
            yield user
    elif _returns_alias_of(node, user) or (is_tensor(user) and get_node_storage(user) == get_node_storage(node)):
        yield user


def _returns_alias_of(node: Node, user: Node) -> bool:
    schema = user.target._schema
    if not any(result.alias_info for result in schema.returns):
        return False
    return any(formal.alias_info and value is node for formal, value in bind(schema, user.args, user.kwargs))


def written_nodes(launch: Node) -> list[Node]:
    return [launch.kwargs["arguments"][base.operands[0]] for base in written_bases(launch.args[0], launch.kwargs)]


def give_copy(value: Node, users: list[Node], before: Node) -> Node:
    with value.graph.inserting_before(before):
        copy = value.graph.call_function(aten.clone.default, (value,))
    with value.meta["val"].fake_mode:
        copy.meta["val"] = value.meta["val"].clone()
    for user in users:
        user.replace_input_with(value, copy)
    return copy


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def stores_into(node: Node, destination: Node) -> bool:
    """Whether the node replaces the destination's value, and does not read it."""
    return node.target is aten.copy_.default and node.args[0] is destination
