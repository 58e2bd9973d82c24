"""What capture, lowering and the runtime's slow path report about launches. The logs and `explain` listen to it.

A launch that the C launcher has in its cache runs no Python, and so emits nothing.
"""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar


class Event:
    level: ClassVar[int] = logging.INFO

    def log_lines(self) -> Iterable[str]:
        return ()


@dataclasses.dataclass
class LaunchTraced(Event):
    """A tracer is about to put a launch in a graph. It may trace the same code several times."""

    launch: Any  # its description has a `call_id`, by which later events can be matched with this one
    accesses: Any


@dataclasses.dataclass
class LaunchLowered(Event):
    """Inductor is writing the code of a launch."""

    description: Any
    copies: Sequence[tuple[str, str]]  # the operand and the reason of each copy that is made for it
    fusions: Sequence[str] = ()  # the verdict on each kernel beside it that it has not taken over

    def log_lines(self) -> Iterable[str]:
        kernel = self.description.kernel.short_name
        return (f"Copy of `{operand}` for `{kernel}`: {reason}" for operand, reason in self.copies)


@dataclasses.dataclass
class LaunchRan(Event):
    """A graph has made a launch."""

    launch: Any  # with real values, and with the autotuner's config applied
    config: Mapping[str, Any] | None
    fallback_reason: str | None  # None if the C launcher takes it
    fusions: Sequence[str] = ()  # the verdict on each kernel that it has taken over


@dataclasses.dataclass
class LaunchPacked(Event):
    """The C launcher can make these launches from now on."""

    level = logging.DEBUG
    kernels: str
    is_eager: bool

    def log_lines(self) -> Iterable[str]:
        return [f"New plan for {self.kernels}"]


@dataclasses.dataclass
class LauncherFellBack(Event):
    kernels: str
    is_eager: bool
    reason: str

    def log_lines(self) -> Iterable[str]:
        return [f"The C launcher does not launch {self.kernels}: {self.reason}"]


def fusion_verdict(ops: str, refusal: str | None) -> str:
    return f"Fused {ops}" if refusal is None else f"Not fused: {ops}: {refusal}"


def log_fusions(log: logging.Logger, description: Any, verdicts: Iterable[str]) -> None:
    for verdict in verdicts:
        log.info("%s (in `%s`)", verdict, description.kernel.short_name)


Listener = Callable[[Event], None]

LISTENERS: dict[int, Listener | None] = {}  # by thread; None while the thread is muted


def emit(event: Event, log: logging.Logger | None = None) -> None:
    """Writes the event to the log, and passes it to this thread's listener."""
    if log is not None and log.isEnabledFor(event.level):
        for line in event.log_lines():
            log.log(event.level, "%s", line, stacklevel=2)
    if (listener := LISTENERS.get(threading.get_ident())) is not None:
        listener(event)


def is_listening() -> bool:
    return LISTENERS.get(threading.get_ident()) is not None


@contextlib.contextmanager
def listen(listener: Listener | None) -> Iterator[None]:
    """Sends this thread's events to `listener`, and not to an earlier one, until the end of the block."""
    thread = threading.get_ident()
    is_nested, earlier = thread in LISTENERS, LISTENERS.get(thread)
    LISTENERS[thread] = listener
    try:
        yield
    finally:
        LISTENERS[thread] = earlier
        if not is_nested:
            del LISTENERS[thread]


def mute() -> contextlib.AbstractContextManager[None]:
    """Keeps the steps of one launch, such as an autotuner's trials, from being reported as launches of their own."""
    return listen(None) if is_listening() else contextlib.nullcontext()
