"""Keeps the copies around a launch as they are in eager: the user's clones stay, and none is added."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_passes.post_grad import noop_registry
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, GraphModule, Node

from ...ops.graph_utils import functional_launches, is_launch_result
from ...ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW, LaunchOperator, functional
from ...ops.in_place.operators import claim
from ...ops.strides import same_view

aten = torch.ops.aten

_VIEW_OF_SCATTER = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_SCATTERS = (reinplace._generalized_scatter, reinplace._inplace_generalized_scatter)


def patch_remove_noop_ops(original_remove_noop_ops: Callable[..., Any]) -> Callable[..., Any]:
    """Hides from Inductor's removal of no-ops each clone that decides which memory a kernel overwrites."""

    def remove_noop_ops(graph: Graph, *args: Any, **kwargs: Any) -> Any:
        launches = [node for node in graph.nodes if isinstance(node.target, LaunchOperator) or node.target is claim]
        if not launches and not COMPILING_LAUNCHES.get():
            return original_remove_noop_ops(graph, *args, **kwargs)
        with _hidden(_copies_that_matter(graph, launches)):
            result = original_remove_noop_ops(graph, *args, **kwargs)
        _remove_self_assignments(graph)
        return result

    return remove_noop_ops


@contextlib.contextmanager
def _hidden(nodes: list[Node]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.callback(setattr, node, "target", node.target)
            node.target = aten.alias_copy.default  # a name that the pass ignores
        yield


def patch_remove_no_ops(original_remove_no_ops: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph with launches, does not fold `x + 0` or `x * 1` into `x`: eager has two tensors there."""

    def remove_no_ops(module: GraphModule, *args: Any, **kwargs: Any) -> None:
        if not (COMPILING_LAUNCHES.get() or functional_launches(module.graph)):
            original_remove_no_ops(module, *args, **kwargs)

    return remove_no_ops


def _copies_that_matter(graph: Graph, launches: list[Node]) -> list[Node]:
    write_backs = graph.find_nodes(op="call_function", target=aten.copy_.default)
    touched = _storages(node for user in (*launches, *write_backs) for node in (*user.all_input_nodes, *user.users))
    visible = _storages(graph.output_node().all_input_nodes if LAUNCH_MAY_FOLLOW.get() else ())

    def matters(copy: Node) -> bool:
        is_assignment = copy.target is aten.copy.default or copy.target in _VIEW_OF_SCATTER  # keeping it would add one
        is_next_to_launch = not is_assignment and not touched.isdisjoint(_storages([copy, *copy.all_input_nodes]))
        return is_next_to_launch or get_node_storage(copy) in visible

    removable = (node for node in graph.nodes if node.target in noop_registry)
    return [node for node in removable if not getattr(node.target, "is_view", False) and matters(node)]


def _storages(nodes: Iterable[Node]) -> set[int]:
    return {get_node_storage(node) for node in nodes} - {None}


def _remove_self_assignments(graph: Graph) -> None:
    """Removes the assignment in `part = x[a:b]; kernel(part); x[a:b] = part`.

    It copies nothing in eager, but torch 2.11 would copy all of `x`.
    """
    for node in list(graph.nodes):
        if node.target in _VIEW_OF_SCATTER and _assigns_to_itself(node):
            base, output = node.args[0], graph.output_node()
            if output not in node.users or (_follows_launch(base) and output not in base.users):
                node.replace_all_uses_with(base)
                graph.erase_node(node)


def _assigns_to_itself(scatter: Node) -> bool:
    if get_node_storage(scatter.args[0]) != get_node_storage(scatter.args[1]):
        return False
    (base, source, *where), options = torch.fx.map_arg((scatter.args, scatter.kwargs), lambda each: each.meta["val"])
    with base.fake_mode:
        return same_view(_VIEW_OF_SCATTER[scatter.target](base, *where, **options), source)


def patch_is_node_realized(original_is_node_realized: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Tells Inductor that a launch's operands and results are in memory.

    It does `x[i] = row` in place only if it knows that of `x`, before and after.
    """

    def is_node_realized(node: Node) -> bool:
        if original_is_node_realized(node):
            return True
        return not _scatters_into_itself(node) and (_follows_launch(node) or _leads_to_launch(node))

    return is_node_realized


def _scatters_into_itself(node: Node) -> bool:
    """Whether the node assigns one part of a storage to another.

    `x[1:] = copy_of(x[:-1])` may have lost its temporary, and torch 2.11 would do it in place all the same.
    """
    return node.target in _SCATTERS and get_node_storage(node.args[0]) == get_node_storage(node.args[1])


def _follows_launch(node: Node) -> bool:
    while node.target in _SCATTERS:
        node = node.args[0]
    return is_launch_result(node)


def _leads_to_launch(node: Node) -> bool:
    versions = [node]
    for version in versions:
        if any(user.target is functional for user in version.users):
            return True
        versions += [user for user in version.users if user.target in _SCATTERS and user.args[0] is version]
    return False
