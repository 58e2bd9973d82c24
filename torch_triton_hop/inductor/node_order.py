"""Offers the program's own order to Inductor's search for the least memory, in a graph with launches.

People who write kernels also order them to save memory, as a loss does that works chunk by chunk. Inductor loses that
order when it fuses an early op with a late one, since it then runs all that the late one needs first.
"""

import heapq
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .launch_ir import TritonLaunch


def patch_reorder_for_peak_memory(original_reorder: Callable[..., Any]) -> Callable[..., Any]:
    methods = inspect.signature(original_reorder).parameters["methods"].default

    def reorder_for_peak_memory(nodes: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each.node, TritonLaunch) for each in nodes):
            kwargs.setdefault("methods", [program_order, *methods])
        return original_reorder(nodes, *args, **kwargs)

    return reorder_for_peak_memory


def program_order(nodes: Sequence[Any]) -> list[Any]:
    """A topological order in which a fused node stands where its last op did."""
    keys = {node: (node.max_order, index) for index, node in enumerate(nodes)}
    waiting = {node: len(node.mpi_node.pred_nodes) for node in nodes}
    ready, order = sorted(keys[node] for node in nodes if not waiting[node]), []
    while ready:
        order.append(node := nodes[heapq.heappop(ready)[1]])
        for successor in node.mpi_node.succ_nodes:
            waiting[successor] -= 1
            if not waiting[successor]:
                heapq.heappush(ready, keys[successor])
    return order
