"""Whether the function that Dynamo is compiling has to do with Triton. If not, the plugin leaves it to PyTorch.

Code after a graph break has not been traced yet, so this goes by the names that the function and its callers use.
"""

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import orig_code_map

from ...runtime.kernel_search import Frame, frames_reach_kernel
from .restart import restart


def current_translator() -> Any:
    """None unless Dynamo is tracing in this thread."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:  # it has never run here
        return None


def is_in_scope() -> bool:
    if (tx := current_translator()) is None:
        return False
    log = vars(tx.speculation_log)  # it outlives a restart
    if "triton_hop_in_scope" not in log:
        log["triton_hop_in_scope"] = frames_reach_kernel([_frame_of(tx), *_callers()])
    return bool(log["triton_hop_in_scope"])


def enter_scope(tx: Any) -> None:
    """For a kernel that the names did not lead to. If something was left to PyTorch by then, tracing starts again."""
    was_in_scope, tx.speculation_log.triton_hop_in_scope = vars(tx.speculation_log).get("triton_hop_in_scope"), True
    if was_in_scope is False:
        restart(tx, "the function turns out to launch a Triton kernel")


def only_in_scope(wrapper: Callable[[Any], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Applies the wrapper of a patch, for functions that are in scope."""
    ours = wrapper(original)
    return lambda *args, **kwargs: (ours if is_in_scope() else original)(*args, **kwargs)


def runs_once(tx: Any, *also_inlined: Any) -> bool:
    """Whether the code that is being traced runs once in each call: it is in no loop, branch or shared region."""
    inlined = (
        "autograd.Function",
        "torch.utils.checkpoint.checkpoint",
        torch.ops.higher_order.tag_activation_checkpoint,
        *also_inlined,
    )
    return all(each.parent is None or each.source_target in inlined for each in tx.output.tracers)


def launch_may_follow(output: Any) -> bool:
    """Whether one may run before a backward of this graph: after a graph break, or in an earlier part's backward."""
    frames = list(_callers())
    if output.compile_subgraph_reason.graph_break:
        frames.append(_frame_of(output.root_tx))
    return frames_reach_kernel(frames)


def _frame_of(tx: Any) -> Frame:
    return tx.f_code, tx.f_globals, tx.f_locals


def _callers() -> Iterator[Frame]:
    """After a graph break, a function calls the rest of itself."""
    return ((orig_code_map[each.f_code], each.f_globals, each.f_locals) for each in compiled_frames())


def compiled_frames() -> Iterator[types.FrameType]:
    """Those on the stack that run Dynamo's bytecode, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code in orig_code_map:
            yield frame
        frame = frame.f_back
