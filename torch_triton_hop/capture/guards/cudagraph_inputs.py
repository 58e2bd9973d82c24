"""CUDA graphs replay on a copy of each input that is not static. A kernel that steps out of a view needs the original.

So if a launch is given an input that is only a part of its storage, all that reads such an input runs between the
replays: a replay hands its copy on to the rest of the graph, and to the backward. A guard keeps the other inputs whole.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._guards import Guard, Source
from torch._inductor import config as inductor_config
from torch.fx import Node

from ...compat.compile_notes import COPIES_VIEW, compile_notes
from ...ops.graph_utils import launches_in
from ...ops.strides import owns_storage
from .input_memory import comes_from_frame

_log = logging.getLogger("torch_triton_hop.capture")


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
            notes.copies_view, notes.can_add_guards = True, False
        if replays_whole and notes.copies_view:
            _log.info("Running a graph without its backend: %s", COPIES_VIEW)
            return module.forward
        for source in notes.whole_inputs:
            install_guard(source.make_guard(WHOLE_STORAGE))
        return original_call(backend, module, inputs, **kwargs)

    return compile_graph


def WHOLE_STORAGE(builder: Any, guard: Guard) -> None:
    summary = f"{guard.name}, which CUDA graphs copy for a Triton launch, fills its storage"
    builder.get_guard_manager(guard).add_lambda_guard(_fills_its_storage, [summary], None)


def _fills_its_storage(value: Any) -> bool:
    """It runs on each call, and `owns_storage`, which also takes symbolic sizes, is four times as slow."""
    if not isinstance(value, torch.Tensor):
        return True
    return owns_storage(value) if 0 in value.stride() else value.untyped_storage().nbytes() <= value.nbytes
