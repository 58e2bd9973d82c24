"""CUDA graphs replay on a copy of each input that is not static. A kernel that steps out of a view needs the original.

So a launch on an input that is only a part of its storage runs between the replays (see inductor/node.py). This guards
that the other inputs stay whole.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._guards import Guard, Source, TracingContext
from torch._inductor import config as inductor_config
from torch.fx import Node

from ..ops.layouts import owns_storage
from .input_guards import comes_from_frame

_log = logging.getLogger("torch_triton_hop.capture")


def note_launched_on(inputs: Iterable[tuple[Node, Source, torch.Tensor]]) -> None:
    """Only the backend knows whether it uses CUDA graphs, so the guards wait for it."""
    TracingContext.get().triton_hop_copied = [
        (source, not owns_storage(tensor))
        for node, source, tensor in inputs
        if comes_from_frame(source) and not node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]


def guarding_copied_inputs(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        copied = getattr(TracingContext.try_get(), "triton_hop_copied", ())
        replays_whole = getattr(backend.kwargs.get("fw_compiler"), "__module__", "").endswith("backends.cudagraphs")
        if replays_whole and any(is_part for _, is_part in copied):
            _log.info("Running a graph without its backend, which would copy a view that a launch is given")
            return module.forward
        if replays_whole or inductor_config.triton.cudagraphs:
            for source in (source for source, is_part in copied if not is_part):
                install_guard(source.make_guard(WHOLE_STORAGE))
        return original_call(backend, module, inputs, **kwargs)

    return compile_graph


def WHOLE_STORAGE(builder: Any, guard: Guard) -> None:
    summary = f"{guard.name}, which CUDA graphs copy for a Triton launch, fills its storage"
    builder.get_guard_manager(guard).add_lambda_guard(_is_whole, [summary], None)


def _is_whole(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or owns_storage(value)
