"""Tells AOTAutograd's partitioner what it may not recompute, and what it should not save.

It takes a tensor to stay as it is until the backward, unless a version counter says otherwise. A launch bumps none.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import ParamAOTInput
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...compat.private import get_node_storage
from ..checks.assertions import raise_if
from ..graph_utils import functional_launches, is_launch_result, reads_only_metadata
from ..hop import LAUNCH_MAY_FOLLOW, functional
from ..symfloat import floats_from_tensors
from .operators import claim, keeps_in_place

RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)
# In the `meta` of a load: a checkpoint reads it again in the backward, and then finds what the ref holds.
IS_READ_AGAIN = "triton_hop_is_read_again"
SAVED_UNCHECKED = "saved_tensor_with_no_vc_check"  # PyTorch's own key
_FORWARD_ONLY = "triton_hop_forward_only"


def is_forward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_forward"


def keep_from_recomputation(node: Node) -> None:
    node.meta.update({"recompute": CheckpointPolicy.MUST_SAVE, _FORWARD_ONLY: True})
    for user in node.users:
        if user.target is operator.getitem:
            keep_from_recomputation(user)


def tag_for_partitioner(graph: Graph) -> None:
    if LAUNCH_MAY_FOLLOW.get() and any(map(is_forward, graph.nodes)):
        _read_when_eager_does(graph)
    for check in filter(is_forward, graph.find_nodes(op="call_function", target=raise_if)):
        check.meta.pop("recompute", None)  # or a checkpoint would save its operands
        check.meta["partitioner_tag"] = "must_be_in_forward"


def _read_when_eager_does(graph: Graph) -> None:
    """Moves no read of an input or an output between the passes, since a launch may write it in between."""
    outputs = [node for node in filter(is_forward, graph.output_node().all_input_nodes) if node.op != "placeholder"]
    inputs = list(filter(is_forward, graph.find_nodes(op="placeholder")))
    if config.activation_memory_budget < 1:  # or next to nothing could be recomputed
        inputs = [node for node in inputs if not _is_trained(node)]
    visible = set(map(get_node_storage, (*inputs, *outputs))) - {None}
    for node in graph.nodes:
        if node.op != "call_function" or node.meta.get("recompute") in RECOMPUTED or reads_only_metadata(node):
            continue
        reads = not visible.isdisjoint(map(get_node_storage, node.all_input_nodes))
        is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if is_forward(node) and not is_view and (reads or get_node_storage(node) in visible):
            keep_from_recomputation(node)
        elif reads and not is_view and node.meta.get("partitioner_tag") == "is_backward":
            node.meta["partitioner_tag"] = "must_be_in_backward"


def _is_trained(placeholder: Node) -> bool:
    return isinstance(placeholder.meta.get("desc"), ParamAOTInput) or isinstance(
        placeholder.meta.get("val"), torch.nn.Parameter
    )


def patch_is_fusible(original_is_fusible: Callable[[Any, Node], bool]) -> Callable[[Any, Node], bool]:
    """A launch's result is in memory anyway, so saving it costs less than saving what is computed from it."""
    return lambda op_types, node: not is_launch_result(node) and original_is_fusible(op_types, node)


def patch_saved_values(original_choose: Callable[..., list[Node]]) -> Callable[..., list[Node]]:
    def choose_saved_values_set(graph: Graph, node_info: Any, *args: Any, **kwargs: Any) -> list[Node]:
        saved = original_choose(graph, node_info, *args, **kwargs)
        if not (functional_launches(graph) or LAUNCH_MAY_FOLLOW.get() or keeps_in_place(graph)):
            return saved
        kept = {
            node for node in saved if not isinstance(node.meta.get("val"), tuple | list) and not _is_constant_fill(node)
        }
        order = {node: index for index, node in enumerate(graph.nodes)}
        return sorted(_without_float_expressions(kept | _also_needed(node_info, kept)), key=order.__getitem__)

    return choose_saved_values_set


def _without_float_expressions(saved: set[Node]) -> set[Node]:
    """In the place of a number such as `1 / loss.item()`, the numbers from which the backward can compute it.

    Inductor's backward would spell out the expression, and the partitioner saves the symbols only of integers.
    """
    reached, expressions = list(saved), set()
    for node in reached:
        value = node.meta.get("val")
        if node not in expressions and floats_from_tensors(value) and not value.node.expr.is_Symbol:
            expressions.add(node)
            reached += node.all_input_nodes
    return set(reached) - expressions


def _is_constant_fill(node: Node) -> bool:
    """Whether it is the zeros, or the like, that a launch starts from.

    The partitioner merges those of the backward with equal ones of the forward, and would then save them.
    """
    creates = node.target in (torch.ops.aten.full.default, torch.ops.aten.zeros.default, torch.ops.aten.ones.default)
    return creates and any(user.target in (functional, claim) for user in node.users)


def _also_needed(node_info: Any, saved: set[Node]) -> set[Node]:
    """What the backward needs beside `saved`. Under a small memory budget the partitioner ignores our tags."""
    needed, seen, inputs = set(), set(saved), set(node_info.inputs)
    pending: list[Node] = [node for node in node_info.required_bw_nodes if node.op != "output"]
    for node in pending:
        if node not in seen:
            seen.add(node)
            if node in inputs or _is_forward_only(node, node_info):
                needed.add(node)
            else:
                pending += node.all_input_nodes
    return needed


def _is_forward_only(node: Node, node_info: Any) -> bool:
    """Even if only the backward uses it, so that the partitioner would move it. A size is, to spare its tensor."""
    source = node.args[0] if node.target is operator.getitem else node
    if node_info.is_required_fw(source) and isinstance(node.meta.get("val"), torch.SymInt):
        # `scan` can save only a plain symbol, and tags the others. A checkpoint's tags come with its number.
        return node.meta.get("recompute") != CheckpointPolicy.MUST_RECOMPUTE or "ac_graph_id" in node.meta
    return bool(source.meta.get(_FORWARD_ONLY)) and (is_forward(source) or node_info.is_required_fw(source))
