"""Prepares the finished FX graph for launches that write a graph input in place.

A mutated input gets its new value from a `copy_` at the end of the graph: its *write-back*. Until then a launch
may use the input's memory for its result. Inductor folds `y.copy_(x)` into `x`, so that memory may also stand for
a tensor that eager keeps apart. This pass gives such a tensor its copy back:

    old.copy_(x); kernel(x); return old                 a value that outlives the launch
    new.copy_(x); kernel(new); x.zero_(); return new    a result that outlives the write-back
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node

from ...compat.private import OutputType
from ...compat.workarounds.inductor import no_inplace_index_put_on_retyped_views, separate_results_of_regions
from ...ops.checks.assertions import raise_if
from ...ops.graph_utils import holds_launches, is_launch_result, subgraphs_of
from ...ops.hop import LaunchOperator
from ...ops.in_place.operators import claim, keeps_in_place
from ...ops.strides import same_view
from .aliases import aliases_within, give_copy, is_tensor, stores_into, write_backs_of, written_nodes
from .report import ADDED_CLONES, RemainingCopy, forward_metadata, written_operand

_LENDS_MEMORY = "triton_hop_lends_memory"


def patch_post_grad_passes(original: Callable[..., Any]) -> Callable[..., Any]:
    def post_grad_passes(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            has_checks = module.graph.find_nodes(op="call_function", target=raise_if)
            if holds_launches(module) or keeps_in_place(module.graph) or has_checks:
                separate_results_of_regions(module)
                # That pass moves reads of a tensor below the launch that overwrites it, which then needs a copy.
                # It may also move a random op below a check.
                stack.enter_context(torch._inductor.config.patch(reorder_for_locality=False))
                stack.enter_context(no_inplace_index_put_on_retyped_views())
            result = original(module, *args, **kwargs)
        if not (holds_launches(module) or keeps_in_place(module.graph)):  # a pass may have put one in
            return result
        _prepare(module.graph)
        _fix_strides_of_operands(module)
        module.recompile()
        return result

    return post_grad_passes


def write_back_of(node: Node) -> Node | None:
    """For an input whose memory launches may use, the `copy_` up to which they may."""
    return write_backs_of(node)[0] if node.meta.get(_LENDS_MEMORY) else None


def _prepare(graph: Graph) -> None:
    for launch in (node for node in graph.nodes if isinstance(node.target, LaunchOperator) or node.target is claim):
        for operand in launch.all_input_nodes:
            operand.meta["dislike_padding"] = True  # padded strides would have to be copied away again
    for node in list(graph.nodes):
        write_backs = write_backs_of(node)
        if node.op in ("placeholder", "get_attr") and len(write_backs) == 1:
            _protect_old_values(node, write_backs[0])
            node.meta[_LENDS_MEMORY] = _protect_results(node, write_backs[0])


def _fix_strides_of_operands(module: GraphModule) -> None:
    """Inductor may give `cond` an operand with other strides than its branches were traced with."""
    for node in module.graph.nodes:
        if any(map(holds_launches, subgraphs_of(module, node))):
            for operand in filter(is_tensor, node.all_input_nodes):
                operand.meta.update(inductor_realize_to_strides=True, dislike_padding=True)


def _protect_old_values(destination: Node, write_back: Node) -> None:
    """Gives a clone to those who read an input's old value after a launch has overwritten it.

    The kernel does not get the copy, because it may count on the memory around the input.
    """
    for result in filter(is_launch_result, _results_within(destination, write_back)):
        launch, index = result.args
        readers = {}
        for view in _views_before(written_nodes(launch)[index], launch):
            if users := [user for user in view.users if user > launch and not stores_into(user, destination)]:
                readers[view] = users
        if len(readers) == 1 and write_back.args[1] in aliases_within(result, write_back):
            clone = give_copy(*readers.popitem(), before=launch)
            _note_clone(clone, result, "the launch overwrites an input whose old value is used afterwards")


def _views_before(base: Node, launch: Node) -> list[Node]:
    views = [base]
    for view in views:
        views += [each for each in view.users if each < launch and get_node_storage(each) == get_node_storage(base)]
    return views


def _note_clone(clone: Node, result: Node, reason: str) -> None:
    result.args[0].meta.setdefault(ADDED_CLONES, {})[clone.name] = RemainingCopy(written_operand(result), reason)


def _launch_result_behind(value: Node, results: list[Node]) -> Node:
    """The result of a launch that `value` is, or follows from by way of `results`."""
    while not is_launch_result(value):
        value = next(each for each in _sources(value) if each in results)
    return value


def _sources(node: Node) -> Iterator[Node]:
    """The tensors that it is made from, also by way of a tuple."""
    for source in node.all_input_nodes:
        yield from [source] if is_tensor(source) else _sources(source)


def _protect_results(destination: Node, write_back: Node) -> bool:
    """Clones each result that is needed apart from the destination after the write-back.

    Returns whether launches may now use the destination's memory.
    """
    results = _results_within(destination, write_back)
    endangered = {}
    for result in results:
        if users := [each for each in result.users if _needs_own_memory(result, each, write_back, results)]:
            endangered[result] = users
    if any(count > 1 for count in collections.Counter(map(get_node_storage, endangered)).values()):
        return False  # separate copies of two views would no longer alias each other
    for result, users in endangered.items():
        clone = give_copy(result, users, before=write_back)
        reason = "its new value lies in an input's memory, and is needed apart from that input"
        _note_clone(clone, _launch_result_behind(result, results), reason)
    return True


def _results_within(destination: Node, write_back: Node) -> list[Node]:
    """The results of launches, and their views, that may come to live in the destination's memory."""
    aliases = aliases_within(destination, write_back)
    return sorted(node for node, follows_launch in aliases.items() if follows_launch and is_tensor(node))


def _needs_own_memory(result: Node, user: Node, write_back: Node, results: list[Node]) -> bool:
    destination, source = write_back.args[:2]
    if user < write_back:
        return False
    survives = source in results and get_node_storage(result) == get_node_storage(source)
    if not (survives and same_view(source.meta["val"], destination.meta["val"])):
        return True
    return user.op == "output" and not _returned_as_alias(result, user, destination)


def _returned_as_alias(result: Node, output: Node, destination: Node) -> bool:
    """Tells `return x` from `return y.copy_(x)`, which look alike once Inductor has folded the copy."""
    metadata = forward_metadata()
    inputs = output.graph.find_nodes(op="placeholder")
    if metadata is None or destination not in inputs or any(each.name.startswith("tangents") for each in inputs):
        return False
    aliases = {
        position
        for position, info in enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices)
        if info.output_type in (OutputType.is_input, OutputType.alias_of_input)
        and info.base_idx == inputs.index(destination)
    }
    return all(position in aliases for position, value in enumerate(output.args[0]) if value is result)
