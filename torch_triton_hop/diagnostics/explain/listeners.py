"""Patches that report graph breaks and eager launches. Dynamo and Triton have no events for those."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.jit import JITFunction

from ...compat.frames import never_compiled
from ...compat.private import TracingContext
from ...compat.recompile import BREAK_REPORT
from ...compat.triton_compiler import has_driver
from ...description.launch import Call
from ...utils import events
from ...utils.patching import wrap
from ...utils.user_code import innermost_users_line
from .collector import Collector, counts_launches
from .entries import make_eager_entry
from .report import INTERPRETER, TRITON, GraphBreak
from .stack import LaunchStack

Function = Callable[..., Any]


@contextlib.contextmanager
def listen_to_all(collector: Collector) -> Iterator[None]:
    patch_run = functools.partial(_patch_run, collector)
    with (
        events.listen(collector.handle),
        wrap(BREAK_REPORT, functools.partial(_patch_log_graph_break, collector)),
        wrap("triton.runtime.jit:JITFunction.run", patch_run),
        wrap("triton.runtime.interpreter:InterpretedFunction.run", patch_run),
        wrap("triton.runtime.autotuner:Autotuner._bench", _patch_bench),
    ):
        yield


def _patch_log_graph_break(collector: Collector, original_log: Function) -> Function:
    def log_graph_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
        if events.is_listening() and not exc.logged:
            stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
            source = innermost_users_line((frame.filename, frame.lineno) for frame in stack)
            collector.graph_breaks[GraphBreak(source, _extract_cause(str(exc)))] = None
        original_log(tracer, code_options, reason, exc)

    return log_graph_break


def _extract_cause(message: str) -> str:
    """The message of a graph break without Dynamo's hints, links and stack."""
    cause = re.split(r"\n\s*(?:Hint:|Developer debug context:|For more details|from user code:)", message)[0]
    return "\n".join(line.strip().removeprefix("Explanation: ") for line in cause.splitlines() if line.strip())


def _patch_run(collector: Collector, original_run: Function) -> Function:
    @functools.wraps(original_run)
    @never_compiled
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or not counts_launches():
            return original_run(kernel, *args, **kwargs)
        return _launch_and_record(collector, original_run, kernel, args, kwargs)

    return run


def _launch_and_record(collector: Collector, run: Function, kernel: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    stack, grid = LaunchStack(), kwargs.pop("grid")
    grids = [grid]  # and then what it returns, if it is a function
    call = Call(args, {name: value for name, value in kwargs.items() if name != "warmup"})

    def record_grid(arguments: Any) -> Any:
        grids.append(grid(arguments))
        return grids[-1]

    with events.mute():
        result = run(kernel, *args, grid=record_grid if callable(grid) else grid, **kwargs)
        path = TRITON if isinstance(kernel, JITFunction) and has_driver() else INTERPRETER
        if not callable(grids[-1]):  # or a hook has vetoed the launch
            config = stack.config(kernel, call.kwargs)
            collector.launches.append(make_eager_entry(kernel, call, grids[-1], stack.source(), config, path))
    return result


def _patch_bench(original_bench: Function) -> Function:
    @functools.wraps(original_bench)
    def bench(*args: Any, **kwargs: Any) -> Any:
        with events.mute():
            return original_bench(*args, **kwargs)

    return bench
