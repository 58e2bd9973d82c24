"""Lets Triton's launch hooks and PyTorch's profiler see each launch."""

import contextlib
from collections.abc import Iterator

from triton import knobs
from triton.compiler import LazyDict

from ..compat.private import RecordFunctionFast
from ..compat.profiler import is_profiling
from .launcher.dispatch_cache import Guard, same_attributes, same_size

_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def active_hooks() -> list[object]:
    """The hooks for before and after a launch. None stands for one that would do nothing."""
    hooks = (getattr(knobs.runtime, name) for name in _HOOKS)
    return [None if type(each) is knobs.HookChain and not each.calls else each for each in hooks]


def has_hooks() -> bool:
    return any(each is not None for each in active_hooks())


def guard_hooks() -> list[Guard]:
    """Guards that fail once a launch hook is added or removed."""
    guards = same_attributes(knobs.runtime, *_HOOKS)
    for hook in (getattr(knobs.runtime, name) for name in _HOOKS):
        if type(hook) is knobs.HookChain:
            guards += [same_size(hook.calls), *same_attributes(hook, "calls")]
    return guards


def guard_no_hooks() -> list[Guard] | None:
    """Guards that fail once there is a launch hook, or None if there is one now.

    A hook may ask for the launch's arguments, so Triton makes the launches that it sees.
    """
    guards = guard_hooks()
    return None if has_hooks() else guards


def profile_range(name: str) -> contextlib.AbstractContextManager[object]:
    """A range of this name in PyTorch's profiler, if that is on."""
    return RecordFunctionFast(name) if is_profiling() else contextlib.nullcontext()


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
