"""Collects what each stage tells of a launch, and joins it into the report.

A launch is followed from capture to run time by a label in the name of its kernel's module. Nothing else about it
survives Inductor's generated code, and two launches may be equal in all else.
"""

import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch._guards import detect_fake_mode

from ...description.kernel_id import KernelId
from ...description.launch import Description, Launch
from . import report
from .entries import Capture, captured_entry

_LABEL = "@explained_"


class Journal:
    def __init__(self) -> None:
        self.launches: list[report.Launch] = []
        self.graph_breaks: dict[report.GraphBreak, None] = {}  # each frame around a break reports it again
        self.in_graphs: dict[KernelId, bool] = {}  # for Dynamo's final graphs: whether it is hidden in a triton_op
        self._captures: dict[KernelId, Capture] = {}
        self._have_run: set[KernelId] = set()
        self._thread, self._is_muted = threading.get_ident(), False

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def is_listening(self) -> bool:
        """Whether a launch counts now. It does not while it is traced, or tried by the compiler or an autotuner."""
        return self.is_own_thread() and not self._is_muted and detect_fake_mode() is None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def labelled(self, description: Description, capture: Capture) -> Description:
        """The description with a label that leads to `capture`. Each label is new, so no cache has code for it."""
        kernel = unlabelled(description.kernel)
        kernel = dataclasses.replace(kernel, module=f"{kernel.module}{_LABEL}{uuid.uuid4().hex}")
        self._captures[kernel] = capture
        return dataclasses.replace(description, kernel=kernel)

    def capture_of(self, description: Description) -> Capture | None:
        return self._captures.get(description.kernel)

    def add_run(self, launch: Launch, config: Mapping[str, Any] | None, path: str, reason: str | None) -> None:
        """Adds a launch that has run. It holds real values, and has its config."""
        self._have_run.add(launch.description.kernel)
        self.launches.append(captured_entry(launch, self.capture_of(launch.description), config, path, reason))

    def has_run_backward(self) -> bool:
        return any(each.backward for each in self.launches)

    def finish(self, notes: Sequence[str]) -> report.Report:
        return report.Report((*self.launches, *self._not_run()), tuple(self.graph_breaks), tuple(notes))

    def _not_run(self) -> Iterator[report.Launch]:
        """The entries for launches that were captured but have not run.

        The body of a triton_op is traced again for each stage, so there only the line tells what has run.
        """
        lines = {(each.source, each.kernel) for each in self.launches}
        for kernel, is_hidden in self.in_graphs.items():
            capture = self._captures[kernel]
            if not (kernel in self._have_run or (is_hidden and (capture.source, kernel.short_name) in lines)):
                yield captured_entry(capture.example, capture, None, report.NOT_RUN, _why_not_run(capture))


def unlabelled(kernel: KernelId) -> KernelId:
    return dataclasses.replace(kernel, module=kernel.module.partition(_LABEL)[0])


def _why_not_run(capture: Capture) -> str:
    if capture.copies:
        return "it is compiled, but its branch, its loop or its backward pass was not reached"
    if not capture.example.description.writes:
        return "it was removed, because it writes nothing"
    return "it was removed because nothing uses what it writes, or it belongs to a backward pass that was not reached"
