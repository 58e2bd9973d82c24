"""Subgraphs that the backward runs again, and whose inputs or outputs a launch writes in the meantime.

Eager runs a checkpoint again on its inputs as they are by then, and into new outputs. AOTAutograd traces it once,
so there the backward would find the inputs as they were, and the outputs as the launch leaves them.
Control flow is the other way round: it stands for plain Python, but its backward runs the body again.
"""

import collections
import operator
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node

from ...compat.private import (
    CreationMeta,
    apply_view_meta_sequence,
    get_creation_meta,
    get_node_storage,
    get_view_meta_sequence,
)
from ..bases import base_of
from ..hop import LAUNCH_MAY_FOLLOW
from ..strides import allocate_like, is_whole, owns_storage
from .effects import Memory, MemoryUsage, example_of
from .graph_edits import Edits
from .operators import keep, load


@torch.library.custom_op("triton_hop::snapshot", mutates_args=())
def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides. `remove_snapshots` takes it out again wherever values never change."""
    return allocate_like(tensor, tensor.stride()).copy_(tensor)


_snapshot.register_fake(lambda tensor: allocate_like(tensor, tensor.stride()))
_snapshot.register_autograd(lambda _, gradient: gradient)
snapshot = torch.ops.triton_hop.snapshot.default


def mark_checkpoint(usage: MemoryUsage, region: Node, edits: Edits) -> set[Memory]:
    """Returns the memory that it keeps in place."""
    operands = usage.written_after(region, region.all_input_nodes)
    for operand in operands:
        edits.before(region, keep, [operand])
    changed = usage.total.written | usage.total.mutated
    for memory, results in _own_results(usage, region).items():
        if memory in changed or usage.written_after(region, results):
            end = max(results).next
            copy = edits.before(end, _snapshot_of_base, results[0])
            for result in results:
                edits.redirect(result, moved := edits.before(end, _same_view_of, copy, result))
                usage.memory[moved] = memory
    return {usage.memory[operand] for operand in operands}


def _own_results(usage: MemoryUsage, region: Node) -> dict[Memory, list[Node]]:
    """The results that lie in each allocation which the region makes."""
    given, found = set(map(usage.memory.get, region.all_input_nodes)), collections.defaultdict(list)
    for user in region.users:
        if user.target is operator.getitem and user in usage.memory and usage.memory[user] not in given:
            found[usage.memory[user]].append(user)
    return found


def _snapshot_of_base(view: torch.Tensor) -> torch.Tensor:
    return snapshot(_base(view))


def _base(view: torch.Tensor) -> torch.Tensor:
    """Control flow also traces its body without functionalization, to look for mutations."""
    if isinstance(view, FunctionalTensor) or (view._base is None and not owns_storage(view)):
        return base_of(view)
    return view if view._base is None else view._base


def _same_view_of(copy: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    base = _base(view)
    if view is base:
        return copy
    if not isinstance(view, FunctionalTensor):
        return view._view_func_unsafe(copy)
    if view._base is base and view.dtype == base.dtype and get_creation_meta(view) == CreationMeta.DEFAULT:
        return _replayed(view, copy)
    return _Moved.apply(view, copy.detach())


def _replayed(view: Any, base: torch.Tensor) -> torch.Tensor:
    """By the ops that made the view. Functionalization allows no write through an `as_strided`."""
    return apply_view_meta_sequence(base, get_view_meta_sequence(view.elem))


class _Moved(torch.autograd.Function):
    """For a view whose gradient does not simply go to its base, as after `detach()` or from an autograd.Function."""

    @staticmethod
    def forward(ctx: Any, view: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        return _replayed(view, copy).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def mark_control_flow(usage: MemoryUsage, call: Node, edits: Edits) -> None:
    operands = usage.may_be_written_after(call, call.all_input_nodes)
    copies = {operand: edits.before(call, snapshot, operand) for operand in operands}
    edits.replace_call(call, call.target, torch.fx.map_arg(call.args, lambda each: copies.get(each, each)))


def remove_snapshots(graph: Graph) -> None:
    """For a functional graph that has been ordered. Only refs can change, and what later launches can get at."""
    changing = graph.find_nodes(op="call_function", target=load)
    if LAUNCH_MAY_FOLLOW.get():
        changing += [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    storages = set(map(get_node_storage, changing))
    for node in graph.find_nodes(op="call_function", target=snapshot):
        source = node.args[0]
        if get_node_storage(source) not in storages and is_whole(example_of(source)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
