"""Compiles the function, and runs it forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...compat.recompile import Request, leaving_no_trace, request_behind
from ...utils.own_frame import own_frame
from .backward import run_backward
from .collector import Journal
from .compiler_listener import watching_compiler
from .eager_listener import watching_eager
from .graph_listener import watching_graphs
from .report import Report

# A cache hit would skip the stages that are watched, and a CUDA graph would outlive the call.
_OPTIONS = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "triton.cudagraphs": False}


def run_and_report(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    request, journal = request_behind(fn), Journal()
    notes, backend = list(_departures(request)), _inductor({**request.options, **_OPTIONS})
    with (
        leaving_no_trace(),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        watching_compiler(journal),
        watching_graphs(journal),
        watching_eager(journal),
        # The settings above, and the journal, hold for this thread only.
        torch.autograd.set_multithreading_enabled(False),
        # Compiled functions that it calls would otherwise run their own graphs, unseen.
        torch.compiler.set_stance("default", force_backend=backend),
    ):
        first_node = torch._C._autograd._get_sequence_nr()
        results = torch.compile(own_frame(request.function), backend=backend, dynamic=request.dynamic)(*args, **kwargs)
        if not journal.has_run_backward():
            notes += run_backward(results, first_node, (args, kwargs))
    return journal.finish(notes)


def _inductor(options: dict[str, Any]) -> Callable[..., Any]:
    """A new backend that calls Inductor. Dynamo keeps graphs by backend, so it takes none of the user's."""

    def explain(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        return torch._inductor.compile_fx.compile_fx(module, inputs, config_patches=options)

    return explain


def _departures(request: Request) -> Iterator[str]:
    if request.backend not in ("inductor", "triton_hop"):
        yield f"This is what Inductor does. The function was compiled for the backend `{request.backend}`."
    if request.options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
        yield "CUDA graphs were left off. They record these launches, and copy inputs whose address is not static."
