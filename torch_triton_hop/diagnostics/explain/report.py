"""What `explain` returns. The fields are public, and hold only plain values."""

import dataclasses
from typing import Any

from . import rendering

C_LAUNCHER, TRITON, INTERPRETER, NOT_RUN = "C launcher", "Triton's own launch", "interpreter", "not run"


@dataclasses.dataclass(frozen=True)
class DescriptorEntry:
    parameter: str
    tensor: str
    shape: tuple[int | str, ...]  # text for a size that depends on data, in a launch that has not run
    strides: tuple[int | str, ...]
    block_shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Copy:
    parameter: str
    reason: str


@dataclasses.dataclass(frozen=True)
class LaunchEntry:
    kernel: str
    source: str
    backward: bool
    captured: bool
    grid: tuple[int | str, ...]
    config: dict[str, Any] | None
    descriptors: tuple[DescriptorEntry, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    reasons: tuple[str, ...]
    copies: tuple[Copy, ...]
    path: str
    path_reason: str | None
    fusions: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    source: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    launches: tuple[LaunchEntry, ...]
    graph_breaks: tuple[GraphBreak, ...]
    notes: tuple[str, ...]

    def details(self) -> str:
        """The full text: each launch with its grid, accesses, copies and path, and each graph break."""
        return rendering.format_details(self)

    def __repr__(self) -> str:
        return rendering.format_summary(self)

    def _repr_html_(self) -> str:
        return rendering.format_html(self)
