"""Decides which tensors of a graph are kept in place, and marks them, just before AOTAutograd traces it.

A value stands for a tensor while nothing else can see its memory change. Other inputs, a subgraph, the backward pass,
another stream, a kernel that follows addresses and the caller after a failed check all can.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import config as inductor_config
from torch.fx import Node

from ...compat.higher_order_ops import tag_nested_subgraphs
from ...compat.private import storage_address
from ...runtime.subclasses import inner_tensors
from ..hop import LAUNCH_MAY_FOLLOW, PLANNED, setting
from .effects import Memory, MemoryUsage, example_of, is_plain
from .graph_edits import Edits
from .layout_checks import check_inputs_are_apart, check_inputs_instead, drop_layout_checks
from .operators import keep, release
from .schemas import name_of
from .subgraphs import mark_nodes

_log = logging.getLogger("torch_triton_hop.capture")


def patch_backend_to_plan(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        if (usage := MemoryUsage.of(module)) is None:
            return original_call(backend, module, inputs, **kwargs)
        if reason := _why_not_functional(usage, inputs):
            _log.info("Running a graph without its backend: %s", reason)
            return module.forward
        with _planned(usage, inductor_config.freezing, _runs_write_backs(backend)) as edits:
            drop_layout_checks(usage, edits)
            return original_call(backend, module, inputs, **kwargs)

    return compile_graph


def _runs_write_backs(backend: Any) -> bool:
    """Whether it would copy a written input back by an ordinary op, and so bump its version, as `aot_eager` does."""
    is_inductor = isinstance(backend.kwargs.get("fw_compiler"), SerializableAOTDispatchCompiler)
    return bool(backend.kwargs.get("keep_inference_input_mutations")) and not is_inductor


def patch_export_to_plan(original_export: Callable[..., Any]) -> Callable[..., Any]:
    def export(module: Any, *args: Any, **kwargs: Any) -> Any:
        if (usage := MemoryUsage.of(module)) is None:
            return original_export(module, *args, **kwargs)
        with _planned(usage, inputs_may_be_constants=True) as edits:
            check_inputs_instead(usage, edits)
            check_inputs_are_apart(usage, edits)
            return original_export(module, *args, **kwargs)

    return export


def patch_overlapping_inputs(original_overlapping: Callable[..., set[int]]) -> Callable[..., set[int]]:
    """Keeps AOTAutograd from merging inputs that overlap into one base. They are kept in place instead."""
    return lambda *args, **kwargs: set() if PLANNED.get() else original_overlapping(*args, **kwargs)


@contextlib.contextmanager
def _planned(usage: MemoryUsage, inputs_may_be_constants: bool, keeps_all_written: bool = False) -> Iterator[Edits]:
    with Edits() as edits, setting(PLANNED, True), tag_nested_subgraphs():
        needs_grad = not torch.compiler.is_exporting() and any(example_of(each).requires_grad for each in usage.inputs)
        groups = usage.inputs_by_memory
        if LAUNCH_MAY_FOLLOW.get():
            usage.mark_writable_later()
        kept = _inputs_to_keep(usage, groups, needs_grad or keeps_all_written) | (
            mark_nodes(usage, edits) & groups.keys()
        )
        adjoining = set() if inputs_may_be_constants else _inputs_reached_by_offsets(usage, groups)
        # A constant must be known to change. Anywhere else, that would have AOTAutograd copy it back.
        reported = usage.total.written | usage.total.mutated if inputs_may_be_constants else set()
        marked = kept | adjoining
        for memory in filter(marked.__contains__, groups):
            edits.at_start(groups[memory], keep, reported=memory in reported, adjoins=memory in adjoining)
        if nodes := [node for node in usage.inputs if usage.memory[node] in marked]:
            edits.before(usage.module.graph.output_node(), release, nodes)
        edits.apply()
        yield edits


def _inputs_to_keep(usage: MemoryUsage, groups: dict[Memory, list[Node]], all_written: bool) -> set[Memory]:
    total = usage.total
    seen = _on_devices_of(total.given, usage, groups) if usage.sees_all_inputs else set()

    def is_needed(memory: Memory, nodes: list[Node]) -> bool:
        # Even if nothing is seen to write them: AOTAutograd does not merge them, and some ops write without saying so.
        if len({(node.target, *node.args) for node in nodes}) > 1:
            return not torch.compiler.is_exporting() or total.changes(memory)
        if memory in total.mutated:  # the op would move the value away from the memory around it
            return memory in total.given or functorch_config.activation_memory_budget < 1  # or it is recomputed from
        overlaps_itself = any(0 in map(_static, example_of(node).stride()) for node in nodes)
        return memory in total.written and (overlaps_itself or all_written)

    seen |= usage.changed_before_checks
    return {memory for memory, nodes in groups.items() if memory in seen or is_needed(memory, nodes)}


def _on_devices_of(operands: set[Memory], usage: MemoryUsage, groups: dict[Memory, list[Node]]) -> set[Memory]:
    """The inputs that a kernel with these operands can reach. That is not the CPU scalar in which a float arrives."""
    views = (example_of(node) for node, memory in usage.memory.items() if memory in operands)
    on_gpu = any(is_plain(each) and not each.is_cpu for each in views)  # `split` gives a list of them
    examples = {memory: example_of(nodes[0]) for memory, nodes in groups.items()}
    return {memory for memory, each in examples.items() if not (on_gpu and each.is_cpu and each.dim() == 0)}


def _static(number: Any) -> int | None:
    return number if isinstance(number, int) else None


def _inputs_reached_by_offsets(usage: MemoryUsage, groups: dict[Memory, list[Node]]) -> set[Memory]:
    """The inputs that must be used in order, because a table made outside may hold the distance from one to another.

    It cannot lead to a tensor that the graph makes. So a gather costs nothing in a graph that changes no input.
    """
    total = usage.total
    indexed, changed = total.indexed & groups.keys(), (total.written | total.mutated) & groups.keys()
    if indexed & total.written:
        return _on_devices_of(indexed, usage, groups)
    return indexed | changed if indexed and changed else set()


def _why_not_functional(usage: MemoryUsage, inputs: Sequence[Any]) -> str | None:
    """Mostly what ordinary ops do to inputs that share a storage, and that cannot be done to each by itself."""
    if usage.total.given and not usage.memory:  # as when torch 2.11 freezes a graph for the CPU
        return "a pass has dropped its example values, which tell what shares memory"
    if any(
        name_of(node).startswith(("set_.", "shallow_copy_data_")) or name_of(node) == "set_" for node in usage.effects
    ):
        storages = [storage_address(each) for each in inputs if is_plain(each)]  # the fakes have their last ones
        if len(set(storages)) < len(storages):
            return "it gives a tensor another storage, and some inputs share one"
    given = zip(usage.module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    written = {
        storage_address(each)
        for node, each in given
        if usage.memory.get(node) in usage.total.written and is_plain(each)
    }
    if any(storage_address(inner) in written for each in inputs for _, inner in inner_tensors(each)):
        return "a launch writes memory that a tensor subclass among the inputs wraps"
    shared = {memory: nodes for memory, nodes in usage.inputs_by_memory.items() if len(nodes) > 1}
    for memory in shared.keys() & usage.total.mutated:
        if any(_has_history(example_of(node)) for node in shared[memory]):
            return f"an op changes `{shared[memory][0].name}` or an input in its storage, and they have gradients"
    return None


def _has_history(fake: torch.Tensor) -> bool:
    base = fake if fake._base is None else fake._base
    return base.grad_fn is not None
