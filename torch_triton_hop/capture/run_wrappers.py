"""Finds Triton's own `run` below what has been wrapped around it, by us and by libraries, in whichever order."""

import dis
import types
from typing import Any

from triton.runtime.autotuner import Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ..description.kernel_id import layers
from ..description.source_hash import visible_names
from ..errors import UnsupportedLaunchError, explained
from ..runtime.bytecode import LOCKS
from .values import RUN_IT_EAGERLY

_RUNS = {
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.interpreter", "InterpretedFunction.run"),
    ("triton.runtime.autotuner", "Autotuner.run"),
}
_OURS = {
    f"torch_triton_hop.{module}"
    for module in ("capture.nonstrict.tracer", "diagnostics.explain.listeners", "runtime.subclasses")
}


def is_tritons_run(function: Any) -> bool:
    return (_defining_module(function), function.__qualname__) in _RUNS


def passes_on_to_run(function: Any) -> bool:
    """Whether it is a wrapper that leaves the launch as it is. Any other must be traced."""
    if _defining_module(function) in _OURS:
        return function.__code__.co_name == "run"
    return (function.__module__, function.__qualname__) in _RUNS and _only_takes_lock(function)


def check_kernel_is_unwrapped(kernel: Any) -> None:
    """An autotuner would launch past a wrapper of a `run` below it, and a graph would run it once more."""
    *above, jitted = layers(kernel)
    owner = InterpretedFunction if isinstance(jitted, InterpretedFunction) else JITFunction
    _check_unwrapped(owner.run, RUN_IT_EAGERLY)
    if (
        any(isinstance(each, Heuristics) for each in above)
        and _defining_module(Heuristics.run) != Heuristics.__module__
    ):
        _check_unwrapped(Heuristics.run, RUN_IT_EAGERLY)


def check_nothing_is_skipped(run_below: Any) -> None:
    """For our wrapper, when it records a launch and does not pass it on."""
    _check_unwrapped(run_below, "Call torch_triton_hop.install() before that module is imported.")


def _check_unwrapped(run: Any, remedy: str) -> None:
    while isinstance(run, types.FunctionType):
        if is_tritons_run(run):
            return
        if not passes_on_to_run(run):
            break
        run = run.__wrapped__  # type: ignore[attr-defined]
    cause = (
        f"`{_defining_module(run)}` has wrapped Triton's `run`, and a graph cannot hold what that may do to the launch."
    )
    raise UnsupportedLaunchError(explained(cause, remedy))


def _defining_module(function: Any) -> str | None:
    """`functools.wraps` copies `__module__`."""
    is_function = isinstance(function, types.FunctionType)
    return function.__globals__.get("__name__") if is_function else type(function).__module__


def _only_takes_lock(wrapper: types.FunctionType) -> bool:
    """As flash-linear-attention's does, to keep two threads from tuning at once. A graph tunes on a copy."""
    code, visible = wrapper.__code__, visible_names(wrapper)
    named = [visible.get(name) for name in (*code.co_names, *code.co_freevars)]
    computes = (each.opname.startswith(("STORE_", "DELETE_", "BINARY_")) for each in dis.get_instructions(code))
    return (
        [each for each in named if not isinstance(each, LOCKS)] == [getattr(wrapper, "__wrapped__", None)]
        and all(each is None or each == wrapper.__doc__ for each in code.co_consts)
        and not any(computes)
    )
