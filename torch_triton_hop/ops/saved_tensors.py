"""Finds the saved tensors that a compiled backward needs unchanged, although eager's backward would not.

AOTAutograd may save an input or an output, and recompute from it what eager saves. runtime/saved_tensors.py watches
those tensors, because a launch that writes one bumps no version counter. It also watches those that only eager saves.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node

from ..compat.frames import never_compiled
from ..compat.private import get_node_storage
from ..runtime.saved_tensors import unwatch, watch
from ..runtime.subclasses import inner_tensors
from .graph_utils import reads_only_metadata
from .in_place.partitioning import RECOMPUTED, is_forward

_WATCHED = "triton_hop_watched"  # on AOTAutograd's metadata, which its cache stores


class _Watched(NamedTuple):
    """Positions in the `autograd.Function` that AOTAutograd makes."""

    saved: dict[int, bool]
    unsaved_inputs: list[int]
    unsaved_outputs: list[int]


def patch_partition(original_partition: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def partition(joint: GraphModule, inputs: Any, subclasses: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        examples = [node.meta.get("val") for node in joint.graph.nodes]  # so that no storage's address is used again
        reads = _storages_read(node for node in joint.graph.nodes if not _is_forward_in_eager(node))
        read_in_eager = reads & _visible(joint.graph, joint.graph.output_node().all_input_nodes)
        used = _storages_read(filter(_uses_contents_in_backward, joint.graph.nodes))
        is_used = [[_storage(each) in used for each in side] for side in _inputs_and_outputs(joint.graph)]
        forward, backward, count, *_ = result = original_partition(joint, inputs, subclasses, metadata, *args, **kwargs)
        positions = _positions(forward.graph, backward.graph, count, read_in_eager)
        setattr(metadata, _WATCHED, _Watched(positions, *_unsaved(forward.graph, count, is_used, metadata)))
        del examples
        return result

    return partition


def _positions(forward: Graph, backward: Graph, saved_count: int, read_in_eager: set[int]) -> dict[int, bool]:
    """The saved tensors that other code can write, but for those which are read only as eager's backward reads them.

    Each comes with whether the backward needs the tensor itself, and not a copy of its old contents.
    """
    results = forward.output_node().args[0]
    returned, saved = results[: len(results) - saved_count], results[len(results) - saved_count :]
    recomputing = (node for node in backward.nodes if _is_forward_in_eager(node) or _is_region(node))
    watched = _visible(forward, returned) - (read_in_eager - _storages_read(recomputing))
    strided = backward.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    needed = read_in_eager | set(map(get_node_storage, strided))
    storages = (get_node_storage(node) for node in saved if isinstance(node.meta.get("val"), torch.Tensor))
    return {position: each in needed for position, each in enumerate(storages) if each in watched}


def _unsaved(forward: Graph, saved_count: int, is_used: list[list[bool]], metadata: Any) -> list[list[int]]:
    """The inputs and the outputs that eager's backward reads and the compiled one does not: it may save a mask."""
    inputs, results = _inputs_and_outputs(forward)
    saved = set(map(_storage, results[len(results) - saved_count :]))
    found, tokens = [], len(metadata.tokens)
    layouts = metadata.subclass_inp_meta, metadata.subclass_fw_graph_out_meta
    for nodes, flags, layout in zip((inputs, results), is_used, layouts, strict=True):
        owners = (index for index, each in enumerate(layout) for _ in range(getattr(each, "arg_count", 1)))
        triples = zip(owners, nodes[tokens:], flags[tokens:], strict=False)  # a subclass is several nodes
        found.append(sorted({owner for owner, node, flag in triples if flag and _storage(node) not in saved}))
    return found


def _inputs_and_outputs(graph: Graph) -> tuple[list[Any], list[Any]]:
    return graph.find_nodes(op="placeholder"), pytree.arg_tree_leaves(*graph.output_node().args)


def _storage(value: Any) -> int:
    """0 for all but a tensor."""
    return (isinstance(value, Node) and get_node_storage(value)) or 0


def _uses_contents_in_backward(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return not (_is_forward_in_eager(node) or name.startswith("new_") or name.endswith("_like"))


def _is_region(node: Node) -> bool:
    """Its backward may recompute inside."""
    return node.target is torch.ops.higher_order.invoke_subgraph


def _is_forward_in_eager(node: Node) -> bool:
    """A checkpoint runs its ops in the backward in eager too."""
    return is_forward(node) and node.meta.get("recompute") not in RECOMPUTED


def _visible(graph: Graph, outputs: Iterable[Any]) -> set[int]:
    nodes = (*graph.find_nodes(op="placeholder"), *(each for each in outputs if isinstance(each, Node)))
    return set(map(get_node_storage, nodes)) - {None}


def _storages_read(nodes: Iterable[Node]) -> set[int]:
    """A view reads nothing."""
    readers = (node for node in nodes if node.op == "call_function" and not reads_only_metadata(node))
    pairs = ((get_node_storage(node), get_node_storage(each)) for node in readers for each in node.all_input_nodes)
    return {read for own, read in pairs if read != own}


def patch_runtime_wrapper(original_post_compile: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph with gradients it is given the `apply` of AOTAutograd's `autograd.Function`, from the cache too."""

    def post_compile(wrapper: Any, compiled: Any, *args: Any, runtime_metadata: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint and any(watched := getattr(runtime_metadata, _WATCHED, ())):
            _add_watch(compiled.__self__, watched)
        return original_post_compile(wrapper, compiled, *args, runtime_metadata=runtime_metadata, **kwargs)

    return post_compile


def _add_watch(function: Any, watched: Any) -> None:
    original_forward, original_backward = function.forward, function.backward

    def forward(ctx: Any, *args: Any) -> Any:
        results = original_forward(ctx, *args)
        unsaved = [args[each] for each in watched.unsaved_inputs] + [results[each] for each in watched.unsaved_outputs]
        watch(ctx, watched.saved, (*unsaved, *(inner for each in unsaved for _, inner in inner_tensors(each))))
        return results

    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> Any:
        unwatch(ctx)
        return original_backward(ctx, *gradients)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
