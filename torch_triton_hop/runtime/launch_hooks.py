"""Lets Triton's launch hooks and PyTorch's profiler see each launch."""

import contextlib
from collections.abc import Iterator

from triton import knobs
from triton.compiler import LazyDict

from ..compat import private
from ..compat.private import RecordFunctionFast
from .launcher.dispatch_cache import Guard, same_attributes, still_empty

_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def guard_no_hooks() -> list[Guard] | None:
    """Guards that fail once there is a launch hook, or None if there is one now.

    A hook may ask for the launch's arguments, so Triton makes the launches that it sees.
    """
    guards = same_attributes(knobs.runtime, *_HOOKS)
    for hook in (getattr(knobs.runtime, name) for name in _HOOKS):
        if type(hook) is knobs.HookChain and not hook.calls:
            guards += [still_empty(hook.calls), *same_attributes(hook, "calls")]
        elif hook is not None:
            return None
    return guards


def profile_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A range of this name in PyTorch's profiler, if that is on."""
    is_on = private.is_profiler_enabled
    return RecordFunctionFast(name) if is_on else contextlib.nullcontext()


@contextlib.contextmanager
def announce_launch(name: str) -> Iterator[None]:
    """Tells the hooks and the profiler of a launch that has no binary and no stream."""
    metadata = LazyDict({"name": name, "function": None, "stream": None})
    if knobs.runtime.launch_enter_hook is not None:
        knobs.runtime.launch_enter_hook(metadata)
    with profile_range(name):
        yield
    if knobs.runtime.launch_exit_hook is not None:
        knobs.runtime.launch_exit_hook(metadata)
