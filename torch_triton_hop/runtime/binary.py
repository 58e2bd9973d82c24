"""The one place that gives the binary of a launch, to call sites, autotuners and packages."""

from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ..analysis.symbolic import specialization_of
from ..compat.triton_binary import await_binary
from ..description.launch import Call, Launch
from ..parallel.compiler import compile_here
from .launcher.packing import NotCovered
from .triton_launch import call_arguments


def compiled_binary(launch: Launch, target: GPUTarget | None = None) -> Any:
    """Triton's compiled kernel for a launch that has its config.

    Without a target, the launch holds real tensors, and this is the very binary that an eager launch on the current
    device would use. With one it needs no GPU, and the launch holds the low bits of each tensor's address instead.
    """
    if target is not None:
        return compile_here(specialization_of(launch, target))
    kernel, call = launch.description.kernel.resolve(), call_arguments(launch)
    binary = warm_up(kernel, call) if isinstance(kernel, JITFunction) else None
    if binary is None:
        raise NotCovered("it has no binary: TRITON_INTERPRET is set, or a jit_cache_hook has vetoed it")
    return binary


def warm_up(kernel: Any, call: Call) -> Any:
    """The binary for this call from the kernel's own cache, into which Triton compiles it if it must."""
    return await_binary(kernel.run(*call.args, grid=None, warmup=True, **call.kwargs))
