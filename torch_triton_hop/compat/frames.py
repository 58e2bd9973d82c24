"""Keeps Dynamo out of a function, without importing Dynamo."""

import types

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from ..patching import Undo


def never_compile(code: types.CodeType) -> Undo:
    """Dynamo may still inline this code, but never starts a graph in it or in anything that it calls."""
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return Undo(lambda: set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT)))
