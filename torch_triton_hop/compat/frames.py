"""Keeps Dynamo out of a function, without importing Dynamo."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from ..utils.patching import Undo

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compile(code: types.CodeType) -> Undo:
    """Keeps Dynamo from starting a graph in this code, or in anything that it calls. It may still inline it."""
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return Undo(lambda: set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT)))


def never_compiled(function: Function) -> Function:
    """Decorates a function of ours that can run after a graph break, where Dynamo would start a graph in it."""
    never_compile(function.__code__)
    return function
