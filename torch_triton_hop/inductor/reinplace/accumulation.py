"""In a graph with launches, `addmm` adds into its first operand if nothing needs that any more.

Kernels that save memory work chunk by chunk, with `torch.addmm(total, a, b, out=total)` between the launches. Inductor
would keep two totals, and copy one into the other for each chunk.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from ...ops.graph_utils import holds_launches
from ...ops.in_place.operators import claim, load
from .input_mutations import write_back_of
from .liveness import memory_of, realize_readers_of, sharers_of, why_not_overwrite

_PRODUCTS = torch.ops.aten.addmm, torch.ops.aten.baddbmm


def patch_call_function(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def call_function(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if not (_is_product(target) and _may_accumulate_in(graph) and _is_spare(args[0], len(args[1].get_size()))):
            return original_call(graph, target, args, kwargs)
        realize_readers_of(args[0])
        result = original_call(graph, target, args, kwargs)
        product = result.data.data
        if not _can_accumulate(product, args[0]):
            return result
        product.codegen_reference = product.inputs[0].codegen_reference  # which it passes as `out`
        product.layout = ir.NoneLayout(device=product.get_device())
        product.mutation_outputs = [ir.MutationOutput(product.layout, args[0], product)]
        return args[0]

    return call_function


def _is_product(target: Any) -> bool:
    return getattr(target, "overloadpacket", None) in _PRODUCTS


def _may_accumulate_in(graph: Any) -> bool:
    """Not under `fx_wrapper`, which finds `out` only if that is a whole buffer."""
    if not hasattr(graph, "triton_hop_accumulates"):
        graph.triton_hop_accumulates = holds_launches(graph.module) and not graph.fx_wrapper
    return graph.triton_hop_accumulates


def _is_spare(total: ir.TensorBox, rank: int) -> bool:
    """Not a bias, nor a tensor that is kept in place, which may be read through its address."""
    if len(total.get_size()) != rank:
        return False
    total.realize()
    if not ir.is_storage_and_layout(total):
        return False
    sharers = sharers_of(memory := memory_of(total))
    if any(node.target in (claim, load) for node in sharers) or why_not_overwrite(total) is not None:
        return False
    return not any(map(write_back_of, sharers)) or _ends_in_write_back(V.graph.current_node, memory)


def _ends_in_write_back(product: Node, memory: set[str]) -> bool:
    """An input's memory is lent only until its write-back, so the sum must go nowhere else."""
    if len(product.users) != 1:
        return False
    (user,) = product.users
    if user.target is torch.ops.aten.copy_.default:
        return memory_of(V.graph.env.get(user.args[0])) == memory
    return _is_product(user.target) and _ends_in_write_back(user, memory)


def _can_accumulate(product: Any, total: ir.TensorBox) -> bool:
    """Not if it is a template, or if the total is broadcast, has another layout or is a factor too."""
    if type(product) is not ir.ExternKernelOut or len(product.inputs) != 3:
        return False
    given, *factors = product.inputs
    if memory_of(given) != memory_of(total) or memory_of(factors) & memory_of(total):
        return False
    layouts = [[*each.get_size(), *each.get_stride()] for each in (product, total)]
    return product.get_dtype() == total.get_dtype() and V.graph.sizevars.statically_known_list_equals(*layouts)
