"""Notes each launch that no graph holds."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from triton import knobs
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ...compat.frames import never_compiled
from ...compat.triton_compiler import has_driver
from ...description.launch import Call
from ...fast.kernel import KernelLearner
from ...runtime.launcher.dispatch_cache import Route
from ...utils.patching import replace
from .collector import Journal
from .entries import eager_entry
from .report import C_LAUNCHER, INTERPRETER, TRITON
from .stack import CallSite

Function = Callable[..., Any]


@contextlib.contextmanager
def watching_eager(journal: Journal) -> Iterator[None]:
    with (
        replace(JITFunction, "run", _noting_launches(journal, JITFunction.run)),
        replace(InterpretedFunction, "run", _noting_launches(journal, InterpretedFunction.run)),
        replace(Autotuner, "_bench", _unheard(journal, Autotuner._bench)),
        _watching_fast_launches(journal),
    ):
        yield


def _noting_launches(journal: Journal, original_run: Function) -> Function:
    @never_compiled
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or kwargs.get("warmup") or not journal.is_listening():
            return original_run(kernel, *args, **kwargs)
        return _launch_and_note(journal, original_run, kernel, args, kwargs)

    return run


def _launch_and_note(journal: Journal, run: Function, kernel: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    site, grid = CallSite(), kwargs.pop("grid")
    grids = [grid]  # and then what it returns, if it is a function
    call = Call(args, {name: value for name, value in kwargs.items() if name != "warmup"})

    def noting_grid(arguments: Any) -> Any:
        grids.append(grid(arguments))
        return grids[-1]

    with journal.muted():
        result = run(kernel, *args, grid=noting_grid if callable(grid) else grid, **kwargs)
        path = TRITON if isinstance(kernel, JITFunction) and has_driver() else INTERPRETER
        if not callable(grids[-1]):  # or a hook has vetoed the launch
            config = site.config(kernel, call.kwargs)
            journal.launches.append(eager_entry(kernel, call, grids[-1], site.source(), config, path))
    return result


def _unheard(journal: Journal, original_bench: Function) -> Function:
    @functools.wraps(original_bench)
    def bench(*args: Any, **kwargs: Any) -> Any:
        with journal.muted() if journal.is_listening() else contextlib.nullcontext():
            return original_bench(*args, **kwargs)

    return bench


@contextlib.contextmanager
def _watching_fast_launches(journal: Journal) -> Iterator[None]:
    """A launch that `fast_launch` has learned calls no Python. So have it learn each one again, and keep none."""

    def amend(**fields: Any) -> None:
        if journal.is_listening() and journal.launches:
            journal.launches[-1] = dataclasses.replace(journal.launches[-1], **fields)

    def keep(learner: KernelLearner, key: Any, route: Route) -> None:
        if route.target is not None:
            amend(path=C_LAUNCHER, path_reason="no graph holds it, but the kernel has `fast_launch`")

    def fall_back(learner: KernelLearner, reason: str) -> None:
        amend(path_reason=f"no graph holds it, and `fast_launch` cannot take it: {reason}")

    # Each route holds only while the hooks are the same object.
    hooks = knobs.runtime.launch_enter_hook
    with (
        replace(knobs.runtime, "launch_enter_hook", knobs.HookChain() if hooks is None else copy.copy(hooks)),
        replace(KernelLearner, "keep", keep),
        replace(KernelLearner, "fall_back", fall_back),
    ):
        yield
