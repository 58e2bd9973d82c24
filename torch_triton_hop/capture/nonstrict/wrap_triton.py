"""Has `torch.library.wrap_triton` hand kernels to the plugin, and not to PyTorch's own capture.

PyTorch's also refuses heuristics on top, and before torch 2.16 a kernel under TRITON_INTERPRET=1. Programs import it by
name, often before `install()`, so it is the function's code that is replaced.
"""

import contextlib
import types
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ...compat import private
from ...utils.patching import Undo, replace
from . import tracer


def take_over_wrap_triton() -> Undo:
    function = torch.library.wrap_triton
    original = types.FunctionType(function.__code__, function.__globals__)

    def wrap(kernel: Any) -> Any:
        if not isinstance(kernel, JITFunction | InterpretedFunction | Autotuner | Heuristics):
            return original(kernel)
        if not private.is_wrap_triton_enabled():  # the op runs on real tensors
            return kernel
        return tracer.wrapped(kernel) if tracer.is_on else original(kernel)

    stack = contextlib.ExitStack()
    stack.enter_context(replace(function, "triton_hop_wrap", wrap))
    stack.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = wrap_triton.__code__
    return Undo(stack.close)


def wrap_triton(triton_kernel: Any, /) -> Any:
    """This code runs with PyTorch's globals, where its name is that of PyTorch's function."""
    return vars(wrap_triton)["triton_hop_wrap"](triton_kernel)
