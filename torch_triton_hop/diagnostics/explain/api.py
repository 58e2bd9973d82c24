"""The public `explain`."""

import threading
from collections.abc import Callable
from typing import Any

from ...compat.hooks import require
from ...compat.recompile import HOOKS
from ...plugin import capturing
from .report import Report

_lock = threading.RLock()  # its patches are process-wide


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn` afresh with Inductor, calls it once on these arguments, and reports on each Triton launch.

    If a result requires gradients, the backward pass runs too, but fills no `.grad`. To choose options such as
    `dynamic`, pass what `torch.compile` has returned.
    """
    if not callable(fn):
        raise TypeError(f"explain() takes a function or a module, and then its arguments, not a {type(fn).__name__}")
    with _lock, capturing():
        require(HOOKS)
        from .run import run_and_report  # it imports what `install()` has to check first

        return run_and_report(fn, args, kwargs)
