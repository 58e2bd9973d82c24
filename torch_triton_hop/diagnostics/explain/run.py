"""Compiles the function, and runs it forward and backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...compat import private
from ...compat.private import get_sequence_nr
from ...compat.recompile import CompileRequest, isolate_dynamo, read_compile_request
from ...utils import events
from ...utils.own_frame import own_frame
from .backward import run_backward
from .collector import Collector
from .listeners import listen_to_all
from .report import Report

# A cache hit would skip the stages that emit events, and a CUDA graph would outlive the call.
_OPTIONS = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "triton.cudagraphs": False}
_IMPLIED_BY_FULLGRAPH = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}


def run_and_report(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    request, collector = read_compile_request(fn), Collector()
    notes, backend = list(_list_differences(request)), _make_backend(collector, {**request.options, **_OPTIONS})
    with (
        isolate_dynamo(),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        torch._dynamo.config.patch(_IMPLIED_BY_FULLGRAPH if request.fullgraph else {}),
        listen_to_all(collector),
        # The settings above, and the listener, hold for this thread only.
        torch.autograd.set_multithreading_enabled(False),
        # Compiled functions that it calls would otherwise run their own graphs, unseen.
        torch.compiler.set_stance("default", force_backend=backend),
    ):
        first_node = get_sequence_nr()
        results = torch.compile(own_frame(request.function), backend=backend, dynamic=request.dynamic)(*args, **kwargs)
        if not any(each.backward for each in collector.launches):
            notes += run_backward(results, first_node, (args, kwargs))
    return collector.finish(notes)


def _make_backend(collector: Collector, options: dict[str, Any]) -> Callable[..., Any]:
    """A new backend that calls Inductor. Dynamo keeps graphs by backend, so it takes none of the user's."""

    def explain(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with collector.record_graph(module) if events.is_listening() else contextlib.nullcontext():
            return private.compile_fx(module, inputs, config_patches=options)

    return explain


def _list_differences(request: CompileRequest) -> Iterator[str]:
    """Notes on how this compilation differs from the user's."""
    if request.backend not in ("inductor", "triton_hop"):
        yield f"This is what Inductor does. The function was compiled for the backend `{request.backend}`."
    if request.options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
        yield "CUDA graphs were left off. They record these launches, and copy inputs whose address is not static."
