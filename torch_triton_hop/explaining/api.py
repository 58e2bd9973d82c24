"""The public `explain`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..compat.compilations import HOOKS
from ..compat.hooks import require
from ..patching import wrap
from ..plugin import install
from .report import Report

_lock = threading.RLock()  # its patches are process-wide


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn` afresh with Inductor, calls it once on these arguments, and reports on each Triton launch.

    If a result requires gradients, the backward pass runs too, but fills no `.grad`. To choose options such as
    `dynamic`, pass what `torch.compile` has returned.
    """
    if not callable(fn):
        raise TypeError(f"explain() takes a function or a module, and then its arguments, not a {type(fn).__name__}")
    with _lock, _installed():
        require(HOOKS)
        from .running import run_and_report  # it imports what `install()` has to check first

        return run_and_report(fn, args, kwargs)


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    """`install()` and its undoing discard all compiled code. None of that is used here, so it can stay."""
    with contextlib.ExitStack() as stack:
        with _keeping_compiled_code():
            installation = install()
        stack.callback(_undo, installation)
        yield


def _undo(installation: contextlib.AbstractContextManager[None]) -> None:
    with _keeping_compiled_code(), installation:
        pass


def _keeping_compiled_code() -> contextlib.AbstractContextManager[None]:
    return wrap("torch._dynamo:reset_code_caches", lambda _: lambda: None)
