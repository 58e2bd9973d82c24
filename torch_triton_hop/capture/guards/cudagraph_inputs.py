"""CUDA graphs replay on a copy of each input that is not static. A kernel that steps out of a view needs the original.

So if a launch is given an input that is only a part of its storage, all that reads such an input runs between the
replays: a replay hands its copy on to the rest of the graph, and to the backward. A guard keeps the other inputs whole.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._guards import Guard, Source, TracingContext
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from ...compat.compile_notes import compile_notes
from ...ops.graph_utils import launches_in
from ...ops.strides import is_strided_fake, owns_storage
from .input_memory import comes_from_frame

_log = logging.getLogger("torch_triton_hop.capture")

_REASON = "a Triton launch is given an input that is a part of a larger storage, and whose address is not static"


def note_launched_on(inputs: Iterable[tuple[Node, Source, torch.Tensor]]) -> None:
    """Only the backend knows whether it uses CUDA graphs, so the guards wait for it."""
    copied = [
        (source, owns_storage(tensor))
        for node, source, tensor in inputs
        if comes_from_frame(source) and not node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
    notes = compile_notes()
    notes.whole_inputs = [source for source, is_whole in copied if is_whole]
    notes.copies_view = len(notes.whole_inputs) < len(copied)


def patch_backend_for_cudagraphs(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        replays_whole = getattr(backend.kwargs.get("fw_compiler"), "__module__", "").endswith("backends.cudagraphs")
        if not (replays_whole or inductor_config.triton.cudagraphs):
            return original_call(backend, module, inputs, **kwargs)
        notes = compile_notes()
        if not notes.has_launches and isinstance(module, torch.fx.GraphModule) and launches_in(module):
            notes.copies_view, notes.is_guarded = True, False  # `aot_compile` has built its guards
        if replays_whole and notes.copies_view:
            _log.info("Running a graph without its backend: %s", _REASON)
            return module.forward
        for source in notes.whole_inputs:
            install_guard(source.make_guard(WHOLE_STORAGE))
        return original_call(backend, module, inputs, **kwargs)

    return compile_graph


def WHOLE_STORAGE(builder: Any, guard: Guard) -> None:
    summary = f"{guard.name}, which CUDA graphs copy for a Triton launch, fills its storage"
    builder.get_guard_manager(guard).add_lambda_guard(_fills_its_storage, [summary], None)


def _fills_its_storage(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or owns_storage(value)


def _may_be_view(example: Any) -> bool:
    is_tensor = isinstance(example, torch.Tensor) and (is_strided_fake(example) or torch._C._has_storage(example))
    return is_tensor and not (compile_notes().is_guarded and owns_storage(example))


def _has_view() -> bool:
    return inductor_config.triton.cudagraphs and compile_notes().copies_view


def patch_cache_key_for_views(original_init: Callable[..., None]) -> Callable[..., None]:
    def init(details: Any, module: Any, examples: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        original_init(details, module, examples, *args, **kwargs)
        details.triton_hop_views = _has_view() and list(map(_may_be_view, examples))

    return init


def patch_placeholder_for_views(original_placeholder: Callable[..., Any]) -> Callable[..., Any]:
    def placeholder(graph: Any, target: str, *args: Any, **kwargs: Any) -> Any:
        if _has_view() and not hasattr(graph, "parent") and _may_be_view(graph.current_node.meta.get("val")):
            metadata = TracingContext.get().fw_metadata
            if graph.is_backward or len(graph.graph_input_names) not in metadata.static_input_indices:
                vars(graph).setdefault("triton_hop_copied_views", set()).add(target)
                if not inductor_config.graph_partition:
                    graph.disable_cudagraphs_reason = _REASON
        return original_placeholder(graph, target, *args, **kwargs)

    return placeholder


def patch_partition_for_views(original_should_partition: Callable[..., str | None]) -> Callable[..., str | None]:
    def should_partition(scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> str | None:
        if views := getattr(V.graph, "triton_hop_copied_views", ()):
            reads = node.node.inputs[0].get_reads() if isinstance(node.node, ir.MultiOutput) else node.read_writes.reads
            if any(each.name in views for each in reads):  # an op's results stay with it
                return _REASON
        return original_should_partition(scheduler, node, *args, **kwargs)

    return should_partition
