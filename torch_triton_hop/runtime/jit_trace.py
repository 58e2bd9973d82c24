"""Refuses a launch under `torch.jit.trace`, which records only PyTorch's ops and would leave it out."""

from ..compat.private import get_jit_tracing_state
from ..errors import UnsupportedModeError, explained
from ..utils.user_code import users_line


def check_trace_keeps_launch(name: str) -> None:
    """For a launch while the tracer is on. It is off inside a custom op, which the trace keeps whole.

    The trace also keeps the call of an `autograd.Function`, whose node gets its outputs when the forward returns.
    """
    nodes = get_jit_tracing_state().graph().nodes()
    if not any(node.kind() == "prim::PythonOp" and not node.outputsSize() for node in nodes):
        cause = f"`torch.jit.trace` cannot record the launch of `{name}`, so the traced function would not make it."
        remedy = "Use torch.export, or launch inside a `torch.library.triton_op` or an `autograd.Function`."
        raise UnsupportedModeError(explained(cause, remedy, users_line()))
