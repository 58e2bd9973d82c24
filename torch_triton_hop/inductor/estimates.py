"""The bytes that Inductor's scheduler takes a launch to move. It would count each buffer whole."""

import collections
from collections.abc import Callable
from typing import Any

from torch._inductor.virtualized import V

from ..ops.costs import node_costs
from .launch_ir import TritonLaunch


def patch_buffer_accesses(original_accesses: Callable[..., dict[str, int]]) -> Callable[..., dict[str, int]]:
    def get_read_write_buffer_accesses(node: Any, include_reads: bool, include_writes: bool) -> dict[str, int]:
        launch = node.node
        is_plain = isinstance(launch, TritonLaunch) and not launch.fusion.rules
        if not is_plain or (costs := node_costs(launch.origin_node)) is None:
            return original_accesses(node, include_reads, include_writes)
        directions = [costs.loaded] * include_reads + [costs.stored] * include_writes
        moved: collections.Counter[str] = collections.Counter()
        for name in launch.template.description.tensors:
            _, tensor = launch.slots[launch.template.operands[name].index]
            size = V.graph.sizevars.optimization_hint(tensor.get_numel(), fallback=0) * tensor.get_dtype().itemsize
            for elements in (each.get(name) for each in directions):
                # What a kernel requests more than once mostly comes from a cache.
                requested = size if elements is None else elements * costs.element_sizes[name]
                moved[tensor.get_name()] += min(size, requested)
        return moved

    return get_read_write_buffer_accesses
