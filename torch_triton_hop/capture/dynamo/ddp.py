"""Keeps launches right when DistributedDataParallel has Dynamo split their graph, at the end of each bucket.

The parts are compiled one by one and know only of the values that pass between them. A launch returns none.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import GraphModule, Node

from ...compat.private import storage_address
from ...ops.graph_utils import launches_in, storages_given, storages_written
from ...ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW, setting
from ...ops.in_place.effects import MemoryUsage
from ...ops.in_place.schemas import was_mutated
from ...ops.strides import is_strided_fake, is_whole
from ...utils.patching import wrap

_CAN_END_BUCKET = "torch._dynamo.backends.distributed:bucket_has_external_output"


def patch_ddp_compile(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    def compile_fn(optimizer: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not COMPILING_LAUNCHES.get():
            return original_compile(optimizer, module, *args, **kwargs)
        if (usage := MemoryUsage.of(module)) is not None and usage.sees_all_inputs:  # any input may matter to any part
            return optimizer.backend_compile_fn(module, *args, **kwargs)
        with (
            wrap(_CAN_END_BUCKET, _ending_only_at_safe_cuts(module)),
            wrap("torch.fx.passes.split_module:split_module", _in_order),
            setting(LAUNCH_MAY_FOLLOW, True),
        ):
            return original_compile(optimizer, module, *args, **kwargs)

    return compile_fn


def _in_order(original_split: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Keeps the parts in the graph's order, or one that reads a tensor could run before the one that writes it."""
    return lambda *args, **kwargs: original_split(*args, **{**kwargs, "keep_original_order": True})


def _ending_only_at_safe_cuts(module: GraphModule) -> Callable[[Any], Any]:
    """A wrapper for Dynamo's test of whether a bucket may end, which also says no at each unsafe cut.

    A bucket grows towards the start of the graph for as long as the answer is no.
    """
    unsafe = _unsafe_cuts(module)
    return lambda can_end: lambda bucket: bucket.nodes[-1] not in unsafe and can_end(bucket)


def _unsafe_cuts(module: GraphModule) -> set[Node]:
    """The nodes before which a cut would part a kernel from memory that it uses.

    AOTAutograd does not keep views of changed memory tied, and Inductor computes no more of a tensor than a view shows.
    """
    launches, nodes = launches_in(module), list(module.graph.nodes)
    used, written = storages_given(launches), storages_written(launches)
    unsafe: set[Node] = set()
    passed_on: dict[int, set[Node]] = collections.defaultdict(set)  # by storage, the cuts that a view of it crosses
    for node, fake, crossed in _crossings(nodes, used):
        storage = storage_address(fake)
        if node.op != "placeholder" and not is_whole(fake):
            unsafe.update(crossed)
        if storage in written or was_mutated(fake):
            unsafe.update(passed_on[storage].intersection(crossed))
            passed_on[storage].update(crossed)
    return unsafe


def _crossings(nodes: list[Node], storages: set[int]) -> Iterator[tuple[Node, torch.Tensor, list[Node]]]:
    """Each tensor in one of the storages, with the nodes before which it is live."""
    positions = {node: index for index, node in enumerate(nodes)}
    for node in nodes:
        for fake in pytree.tree_leaves(node.meta.get("example_value")):
            if is_strided_fake(fake) and storage_address(fake) in storages:
                start = 0 if node.op == "placeholder" else positions[node] + 1
                last_use = max((positions[user] for user in node.users), default=-1)
                yield node, fake, nodes[start : last_use + 1]
