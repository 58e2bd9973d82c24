"""Edits Inductor's schedule: a launch takes over another node, with its buffers and its place among the others."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor.dependencies import ReadWrites, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, NodeUser
from torch._inductor.virtualized import V

from ...compat.private import OrderedSet


class Schedule:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._nodes: list[BaseSchedulerNode | None] = list(scheduler.nodes)  # with None where one was taken over
        self._positions = {node: position for position, node in enumerate(scheduler.nodes)}
        _order_random_ops(scheduler.nodes)

    def finish(self) -> None:
        self._scheduler.nodes = [node for node in self._nodes if node is not None]

    def buffer(self, name: str) -> Any:
        return self._scheduler.name_to_buf[name]

    def producer(self, name: str) -> BaseSchedulerNode | None:
        """None for an input or a constant of the graph."""
        buffer = self._scheduler.name_to_buf.get(name)
        return buffer and self._scheduler.name_to_fused_node[buffer.defining_op_name()]

    def users(self, name: str) -> list[BaseSchedulerNode | None]:
        """The nodes that need the buffer's value, with None for the graph's caller."""
        users = (each.node for each in self.buffer(name).users if not each.is_weak)
        return list(dict.fromkeys(self._scheduler.name_to_fused_node.get(each.get_name()) for each in users))

    def can_merge(self, first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
        """Whether nothing must run between them."""
        return self._waiting_for(first, second).keys().isdisjoint(self._needed_by(second))

    def merge(self, launch: BaseSchedulerNode, other: BaseSchedulerNode, removed: Iterable[str]) -> None:
        """The launch takes the later place of the two. The `removed` buffers stay its outputs, for the order's sake."""
        first, second = sorted((launch, other), key=self._positions.__getitem__)
        waiting, start = self._waiting_for(first, second), self._positions[first]
        between = self._nodes[start + 1 : self._positions[second]]
        for position, node in enumerate([None, *(each for each in between if each not in waiting), launch, *waiting]):
            self._nodes[start + position] = node
            self._positions[node] = start + position
        self._take_over(launch, other)
        V.graph.removed_buffers.update(removed)

    def _needed_by(self, node: BaseSchedulerNode) -> list[BaseSchedulerNode | None]:
        return [self.producer(each.name) for each in node.unmet_dependencies]

    def _waiting_for(self, first: BaseSchedulerNode, second: BaseSchedulerNode) -> dict[Any, None]:
        """The nodes between the two that must follow the first, in their order."""
        found: dict[Any, None] = {}
        for node in self._nodes[self._positions[first] + 1 : self._positions[second]]:
            if node is not None and any(each is first or each in found for each in self._needed_by(node)):
                found[node] = None
        return found

    def _take_over(self, launch: BaseSchedulerNode, other: BaseSchedulerNode) -> None:
        scheduler, parts = self._scheduler, set(other.get_nodes())
        for name in {each.name for part in parts for each in part.read_writes.reads}:
            buffer = scheduler.name_to_donated_buffer.get(name) or scheduler.name_to_buf.get(name)
            if buffer is not None:  # or a later node would overwrite it in the belief that it is its last user
                buffer.set_users([_as_user(launch, each) if each.node in parts else each for each in buffer.users])
        for buffer in other.get_outputs():
            buffer.defining_op = launch
        scheduler.name_to_fused_node.update({part.get_name(): launch for part in parts})
        unmet = [*launch.unmet_dependencies, *other.unmet_dependencies]
        launch.outputs = [*launch.outputs, *other.get_outputs()]
        launch.outputs_by_name = {each.get_name(): each for each in launch.outputs}
        merged = ReadWrites.merge_list([launch.read_writes, other.read_writes])
        merged.reads = OrderedSet(each for each in merged.reads if each.name not in launch.outputs_by_name)
        launch.set_read_writes(merged)
        launch.unmet_dependencies = OrderedSet(each for each in unmet if each.name not in launch.outputs_by_name)
        launch.ancestors = (launch.ancestors | other.ancestors) - {each.get_name() for each in (launch, *parts)}
        for cached in (launch.get_buffer_names, launch.get_read_write_buffers_sizes):
            cached.clear_cache(launch)


def _order_random_ops(nodes: Iterable[BaseSchedulerNode]) -> None:
    """They share a generator, yet nothing else keeps a fusion, or a later pass that sees one, from swapping them."""
    drawing = (node for node in nodes if _draws_random_numbers(node) and node.get_outputs())
    for before, after in itertools.pairwise(drawing):
        after.add_fake_dep(WeakDep(before.get_outputs()[0].get_name(), after.get_name(), is_fake=True))


def _draws_random_numbers(node: BaseSchedulerNode) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(getattr(node.node, "op_overload", None), "tags", ())


def _as_user(launch: BaseSchedulerNode, user: NodeUser) -> NodeUser:
    return NodeUser(launch, can_inplace=False, is_weak=user.is_weak)
