"""Keeps what reads a view out of CUDA graphs, if a launch is given that view. A replay would work on a copy of it.

capture/guards/cudagraph_inputs.py finds out whether there is such an input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.virtualized import V

from ..compat.compile_notes import COPIES_VIEW, compile_notes
from ..compat.private import TracingContext, has_storage
from ..ops.strides import is_strided_fake, owns_storage


def _may_be_view(example: Any) -> bool:
    is_tensor = isinstance(example, torch.Tensor) and (is_strided_fake(example) or has_storage(example))
    return is_tensor and not (compile_notes().can_add_guards and owns_storage(example))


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
                    graph.disable_cudagraphs_reason = COPIES_VIEW
        return original_placeholder(graph, target, *args, **kwargs)

    return placeholder


def patch_partition_for_views(original_should_partition: Callable[..., str | None]) -> Callable[..., str | None]:
    def should_partition(scheduler: Any, node: Any, *args: Any, **kwargs: Any) -> str | None:
        if views := getattr(V.graph, "triton_hop_copied_views", ()):
            reads = node.node.inputs[0].get_reads() if isinstance(node.node, ir.MultiOutput) else node.read_writes.reads
            if any(each.name in views for each in reads):  # an op's results stay with it
                return COPIES_VIEW
        return original_should_partition(scheduler, node, *args, **kwargs)

    return should_partition
