"""Gives a function a code object that Dynamo has never seen."""

import itertools
import types
from collections.abc import Callable
from typing import Any

_frames = itertools.count()


def own_frame(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that does what `fn` does, and that Dynamo compiles from scratch.

    Dynamo remembers each code object's earlier shapes, which would make the new graph depend on those calls.
    """
    if not isinstance(fn, types.FunctionType):
        return own_frame(lambda *args, **kwargs: fn(*args, **kwargs))
    code = fn.__code__.replace(co_name=f"{fn.__code__.co_name}_{next(_frames)}")
    copy = types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
