"""A package stores each buffer by itself, so buffers that overlap are given to it as views of one."""

import collections
import contextlib
import operator
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from ..compat.private import unset_fake_temporarily
from ..ops.in_place.effects import MemoryUsage
from ..ops.in_place.graph_edits import Edits
from ..ops.strides import may_overlap
from ..runtime.storages import as_bytes

aten = torch.ops.aten


@contextlib.contextmanager
def merge_overlapping_buffers(model: GraphModule) -> Iterator[None]:
    usage, groups = MemoryUsage(model), collections.defaultdict(list)
    for node in usage.inputs:
        if node.op == "get_attr" and usage.total.changes(usage.memory[node]):
            groups[usage.memory[node]].append(node)
    with Edits() as edits:
        for number, nodes in enumerate(each for each in groups.values() if _may_overlap(model, each)):
            _merge(model, f"triton_hop_pool_{number}", nodes, edits)
        edits.apply()
        yield


def _may_overlap(model: GraphModule, nodes: list[Node]) -> bool:
    return may_overlap(operator.attrgetter(target)(model) for target in {node.target for node in nodes})


def _merge(model: GraphModule, name: str, nodes: list[Node], edits: Edits) -> None:
    """The pool stays in the model, since Inductor looks each buffer up there when it has been traced."""
    tensors = {node: operator.attrgetter(node.target)(model) for node in nodes}
    with unset_fake_temporarily():
        narrowest = min(tensors.values(), key=torch.Tensor.element_size)
        model.register_buffer(name, as_bytes(narrowest.untyped_storage()).view(narrowest.dtype))
    pool = edits.attribute_before(min(nodes), name)
    pool.meta["val"] = nodes[0].meta["val"].fake_mode.from_tensor(getattr(model, name), static_shapes=True)
    for node, tensor in tensors.items():
        typed = pool if tensor.dtype == narrowest.dtype else edits.before(node, aten.view.dtype, pool, tensor.dtype)
        view = edits.before(
            node, aten.as_strided.default, typed, tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        edits.redirect(node, view)
