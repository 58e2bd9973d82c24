"""Launches in PyTorch's higher-order ops.

A subgraph writes its operands where they are, unseen by PyTorch, and the calling graph keeps them there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...compat.features import CONTROL_FLOW
from ...compat.higher_order_ops import CONTROL_FLOW_OPS, scan_repeats_first_step
from ...compat.private import HigherOrderOperator, is_non_overlapping_and_dense_or_false
from ...errors import UnsupportedModeError, explained
from ...runtime.batched import whole_batch
from ...utils.user_code import line_of_node
from ..checks.assertions import raise_if
from ..graph_utils import all_nodes, needs_gradient, subgraphs_of
from ..hop import mutation
from .effects import Memory, MemoryUsage, example_of
from .graph_edits import Edits
from .operators import keep, release, settle
from .recomputation import mark_checkpoint, mark_control_flow
from .schemas import name_of

# AOTAutograd traces through these, so that their launches are those of the calling graph.
_INLINED = {
    "autograd_function_apply",
    "dynamo_bypassing_wrapper",
    "tag_activation_checkpoint",
    "wrap",
    "wrap_activation_checkpoint",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}


def mark_nodes(usage: MemoryUsage, edits: Edits, is_nested: bool = False) -> set[Memory]:
    """Marks what a graph's nodes and subgraphs need kept in place from where they stand. Returns that memory.

    `is_nested`: the graph is traced before it is functionalized, and PyTorch would reuse that trace of a region in it.
    """
    _mark_allocations(usage, edits)
    needed = set()
    for call in usage.subgraphs:
        if name_of(call) == "tag_activation_checkpoint":
            needed |= mark_checkpoint(usage, call, edits)
        if name_of(call) == "invoke_subgraph" and (is_nested or _must_inline(usage, call)):
            edits.inline_region(call)
        if name_of(call) in _INLINED:
            needed |= _mark_inlined_call(usage, call, edits, is_nested)
        else:
            needed |= _mark_opaque_call(usage, call, edits)
    return needed


def _mark_allocations(usage: MemoryUsage, edits: Edits) -> None:
    """Keeps a flag in place, and a tensor with gaps that an op changes: its result has none, and a kernel sees them."""
    seen, changed = set(usage.inputs_by_memory), usage.total.mutated & usage.total.given
    for node, memory in usage.memory.items():
        if memory not in seen and isinstance(example := example_of(node), torch.Tensor):
            seen.add(memory)
            if memory in usage.shared_flags or (
                memory in changed and not is_non_overlapping_and_dense_or_false(whole_batch(example))
            ):
                edits.before(node.next, keep, [node])


def _must_inline(usage: MemoryUsage, call: Node) -> bool:
    """A nested region only saves compile time, so it gives way where PyTorch would copy or recompute its memory."""
    (region,) = usage.subgraphs[call]
    if any(node.target is raise_if for node in all_nodes(region.module)):  # or drop, repeat or reorder a check
        return True
    if region.total.given and not region.total.mutated.isdisjoint(region.memory[node] for node in region.inputs):
        return True
    changes_state = _changed_operands(usage, call) or region.is_ordered or region.total.overwrites_saved
    if changes_state and any("unbacked_bindings" in node.meta for node in call.graph.nodes):
        return True  # or a second call, which is not traced, would not end what `.item()` remembers
    return needs_gradient(call) and bool(
        changes_state or usage.may_be_written_after(call, [*call.all_input_nodes, *call.users])
    )


def _mark_inlined_call(usage: MemoryUsage, call: Node, edits: Edits, is_nested: bool) -> set[Memory]:
    needed = set()
    for subgraph in usage.subgraphs[call]:
        for each, outer in usage.operands(call, subgraph):
            if usage.written_after(call, [outer]):
                subgraph.note_written_by_caller(each)
            if usage.memory[outer] in usage.writable_later:
                subgraph.writable_later.add(subgraph.memory[each])
        inner = mark_nodes(subgraph, edits, is_nested)
        needed |= {
            usage.memory[outer] for each, outer in usage.operands(call, subgraph) if subgraph.memory[each] in inner
        }
    if call.kwargs.get("dirty_idx"):
        _show_new_history(usage, call, edits)
    return needed


def _show_new_history(usage: MemoryUsage, call: Node, edits: Edits) -> None:
    """After `mark_dirty` an input has a new gradient function. AOTAutograd looks for that only if an op changes it."""
    for operand in dict.fromkeys(_changed_operands(usage, call)):
        if (
            usage.memory[operand] in usage.inputs_by_memory
            and example_of(operand).requires_grad
            and usage.memory[operand] in usage.total.mutated
        ):
            edits.before(call.next, torch.ops.aten.mul_.Scalar, operand, 1)


def _mark_opaque_call(usage: MemoryUsage, call: Node, edits: Edits) -> set[Memory]:
    changed, subgraphs = _changed_operands(usage, call), usage.subgraphs[call]
    _check_writes(usage, call)
    if name_of(call).startswith("while_loop"):  # Inductor may copy what it carries
        _check_not_carried(call, changed)
    if name_of(call) in CONTROL_FLOW_OPS and needs_gradient(call):
        mark_control_flow(usage, call, edits)
    for subgraph in subgraphs:
        if edits.is_first_visit(subgraph.module):
            mark_nodes(subgraph, edits, is_nested=True)
            if subgraph.inputs and (changed or subgraph.is_ordered):
                edits.at_start(subgraph.inputs, keep)  # as one group: any two may overlap, at some call
                edits.before(subgraph.module.graph.output_node(), release, subgraph.inputs)
    if any(subgraph.sees_all_inputs for subgraph in subgraphs):
        changed = [outer for subgraph in subgraphs for _, outer in usage.operands(call, subgraph)]
    for operand in dict.fromkeys(changed):
        edits.before(call, keep, [operand], escapes=usage.effects[call].uses_addresses)
    mutated = (each for each in call.all_input_nodes if usage.memory.get(each) in usage.effects[call].mutated)
    if operands := list(mutated):  # by an ordinary op, which PyTorch functionalizes in its own way
        edits.before(call.next, settle, operands)
    return {usage.memory[operand] for operand in changed}


def _changed_operands(usage: MemoryUsage, call: Node) -> list[Node]:
    pairs = ((subgraph, *pair) for subgraph in usage.subgraphs[call] for pair in usage.operands(call, subgraph))
    return [outer for subgraph, inner, outer in pairs if subgraph.memory[inner] in subgraph.total.written]


def check_subgraphs(usage: MemoryUsage) -> None:
    """Refuses the writes that a higher-order op would lose or repeat, even if the graph is run as it is."""
    for call, subgraphs in usage.subgraphs.items():
        if name_of(call) not in (*_INLINED, "invoke_subgraph"):
            _check_writes(usage, call)
        for subgraph in subgraphs:
            check_subgraphs(subgraph)


def _check_writes(usage: MemoryUsage, call: Node) -> None:
    CONTROL_FLOW.require()
    name, changed = name_of(call).removesuffix("_impl"), _changed_operands(usage, call)
    if changed and needs_gradient(call):
        remedy = f"Write a tensor that the body makes, and return it. Or call `{name}` without gradients."
        raise _refusal(call, f"writes `{changed[0].name}`, and the backward pass would launch it again", remedy)
    if name == "scan" and needs_gradient(call) and any(each.is_ordered for each in usage.subgraphs[call]):
        raise _refusal(call, "prints, waits or follows addresses, but training reorders the body", "Use a Python loop.")
    if name == "scan" and changed and scan_repeats_first_step():
        cause = f"writes `{changed[0].name}`, and this version of `scan` repeats its first step"
        raise _refusal(call, cause, "Use `torch.while_loop`, or upgrade torch.")
    if name.endswith("scan"):
        _check_not_carried(call, changed)


def _check_not_carried(call: Node, changed: list[Node]) -> None:
    """A loop's last argument has the tensors that its body uses from outside."""
    if carried := [each for each in changed if each not in call.args[-1]]:
        remedy = "Let the body use the tensor from outside, or write a clone and return that."
        raise _refusal(call, f"writes `{carried[0].name}`, which the loop carries or slices, and may copy", remedy)


def _refusal(call: Node, what: str, remedy: str) -> UnsupportedModeError:
    cause = f"A launch in `{name_of(call).removesuffix('_impl')}` {what}."
    return UnsupportedModeError(explained(cause, remedy, line_of_node(call)))


def patch_is_impure(original_is_impure: Callable[..., bool]) -> Callable[..., bool]:
    """Keeps a call whose results are unused from dead code elimination, until its launches have been functionalized."""

    def is_impure(node: Node, *args: Any, **kwargs: Any) -> bool:
        if isinstance(node.target, HigherOrderOperator) and (module := node.graph.owning_module) is not None:
            inner = (each for subgraph in subgraphs_of(module, node) for each in all_nodes(subgraph))
            if any(each.target in (mutation, raise_if) for each in inner):
                return True
        return original_is_impure(node, *args, **kwargs)

    return is_impure
