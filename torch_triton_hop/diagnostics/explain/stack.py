"""Finds where a launch stands, on Python's stack or on the one that Dynamo is tracing."""

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from ...compat.private import InstructionTranslatorBase
from ...compat.triton_language import compilable
from ...description.kernel_id import layers
from ...utils.user_code import UNKNOWN_LINE, cite, is_users

_TRACER_FILE = inspect.getfile(InstructionTranslatorBase)
# The code of the lambda that `kernel[grid]` returns.
_INDEXED_CALL = [each for each in KernelInterface.__getitem__.__code__.co_consts if isinstance(each, types.CodeType)]


class _Frame(NamedTuple):
    code: types.CodeType
    line: int
    globals: Mapping[str, Any]
    locals: Mapping[str, Any]


class LaunchStack:
    """The frames between the launch that is in progress and the line that made it."""

    def __init__(self) -> None:
        self._frames = _up_to_the_launch(_frames())

    def source(self) -> str:
        return cite(self._frames[-1].code.co_filename, self._frames[-1].line) if self._frames else UNKNOWN_LINE

    def config(self, kernel: Any, passed: Mapping[str, Any]) -> dict[str, Any] | None:
        """The config of the autotuner that has passed these keywords, if one has.

        Under `fast_launch` an autotuner has no frame, so this looks among the variables in sight.
        """
        scopes = [scope for frame in self._frames for scope in (frame.locals, frame.globals)]
        values = (value for scope in (*scopes, kernel.fn.__globals__) for value in list(scope.values()))
        for tuner in (each for value in values for each in layers(value) if issubclass(type(each), Autotuner)):
            *_, innermost = layers(tuner)
            if hasattr(tuner, "best_config") and compilable(innermost).fn is compilable(kernel).fn:
                chosen = tuner.best_config.all_kwargs()
                if all(name in passed and passed[name] == value for name, value in chosen.items()):
                    return chosen
        return None


def _up_to_the_launch(frames: Iterator[_Frame]) -> list[_Frame]:
    """The frames from the innermost to the one with `kernel[grid](...)`, or none if that is not found.

    A library's subclass of an autotuner is not where the launch stands, and a kernel may be one of torch's.
    """
    seen: list[_Frame] = []
    for frame in frames:
        is_indexed_call = bool(seen) and any(seen[-1].code is each for each in _INDEXED_CALL)
        seen.append(frame)
        is_layer = frame.code.co_name == "run" and issubclass(type(frame.locals.get("self")), KernelInterface)
        if is_indexed_call or (is_users(frame.globals.get("__name__")) and not is_layer):
            return seen
    return []


def _frames() -> Iterator[_Frame]:
    """From the innermost outwards."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        tracer = frame.f_locals.get("self") if frame.f_code.co_filename == _TRACER_FILE else None
        if isinstance(tracer, InstructionTranslatorBase):
            yield from _traced_frames(tracer)
            return
        if frame.f_globals.get("__package__") != __package__:
            yield _Frame(frame.f_code, frame.f_lineno, frame.f_globals, dict(frame.f_locals))
        frame = frame.f_back


def _traced_frames(tracer: Any) -> Iterator[_Frame]:
    while tracer is not None:
        realized = {name: each.unwrap() for name, each in tracer.symbolic_locals.items() if each.is_realized()}
        values = {name: vars(each).get("value") for name, each in realized.items()}
        yield _Frame(tracer.f_code, tracer.lineno, tracer.f_globals, values)
        tracer = getattr(tracer, "parent", None)
