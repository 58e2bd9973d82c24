"""Finds Triton's own `run` below what has been wrapped around it, by us and by libraries, in whichever order."""

import dis
import types
from typing import Any

from ..description.fingerprint import visible_names
from .host_code import LOCKS

_RUNS = {
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.interpreter", "InterpretedFunction.run"),
    ("triton.runtime.autotuner", "Autotuner.run"),
}
_OURS = {f"torch_triton_hop.{module}" for module in ("capture.native", "runtime.eager", "runtime.wrappers")}


def is_tritons_run(function: Any) -> bool:
    return (_home(function), function.__qualname__) in _RUNS


def passes_on_to_run(function: Any) -> bool:
    """Whether it is a wrapper that leaves the launch as it is. Any other must be traced."""
    if _home(function) in _OURS:
        return function.__code__.co_name == "run"
    return (function.__module__, function.__qualname__) in _RUNS and _only_takes_lock(function)


def _home(function: Any) -> str | None:
    """`functools.wraps` copies `__module__`."""
    return function.__globals__.get("__name__")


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
