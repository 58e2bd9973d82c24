"""A backward that overwrites `grad.contiguous()`, where a residual connection needs the same gradient.

Eager copies a gradient there that is expanded, as that of a sum is, or strided. AOTAutograd makes it contiguous before
the graph, so `contiguous()` would do nothing, and the launch would overwrite the residual's gradient too.
"""

import operator

import torch
from torch.fx import Node

from ...ops.in_place.effects import MemoryUsage
from ...ops.in_place.schemas import name_of

_SHARE_GRADIENT = ("add", "add_", "iadd", "sub", "sub_", "isub")
_PASS_GRADIENT_ON = ("cat", "clone", "contiguous", "stack")


def copy_shared_gradients(usage: MemoryUsage) -> None:
    for call, subgraphs in usage.subgraphs.items():
        if name_of(call) != "autograd_function_apply":
            continue
        backward = subgraphs[1]
        copies = backward.module.graph.find_nodes(op="call_method", target="contiguous")
        gradients = backward.module.graph.find_nodes(op="placeholder")[: len(call.meta["example_value"])]
        written = [
            each for each in copies if each.args[0] in gradients and backward.total.changes(backward.memory[each])
        ]
        if written and _shares_callers_gradient(usage, call):
            for node in written:
                node.target, node.kwargs = "clone", {"memory_format": torch.contiguous_format, **node.kwargs}
            backward.module.recompile()


def _shares_callers_gradient(usage: MemoryUsage, call: Node) -> bool:
    """Whether a result reaches an output through an addition, and only through ops that pass a gradient on as it is."""
    pending = [(user, False) for user in call.users if user.target is operator.getitem]
    seen = set(pending)
    for node, is_shared in pending:
        for user in node.users:
            if user.op == "output" and is_shared:
                return True
            name = getattr(user.target, "__name__", user.target)
            is_view = user in usage.memory and usage.memory[user] == usage.memory.get(node)
            if (is_view or name in _SHARE_GRADIENT + _PASS_GRADIENT_ON) and (
                step := (user, is_shared or name in _SHARE_GRADIENT)
            ) not in seen:
                seen.add(step)
                pending.append(step)
    return False
