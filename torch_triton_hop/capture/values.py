"""The arguments of a launch as a tracer hands them over. Constants and tuples are plain Python values."""

import dataclasses
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import UnsupportedLaunchError, explained


@dataclasses.dataclass(frozen=True)
class TracedNumber:
    proxy: Any
    example: torch.SymInt | torch.SymFloat | torch.SymBool


@dataclasses.dataclass(frozen=True)
class TracedTensor:
    proxy: Any
    example: torch.Tensor
    dtype: Any  # as the kernel sees it
    untyped: bool = False  # the base of a Triton 3.2 descriptor, whose `dtype` only gives the element size


@dataclasses.dataclass(frozen=True)
class TracedDescriptor:
    base: TracedTensor
    fields: dict[str, Any]


def specialized(value: Any) -> Any:
    """The value with each symbolic number fixed to what it is now, under a guard."""
    if isinstance(value, TracedNumber):
        try:
            return value.example.node.pytype(value.example)
        except GuardOnDataDependentSymNode:
            cause = "A constexpr, a block shape or a bool depends on the contents of a tensor."
            raise UnsupportedLaunchError(explained(cause, "Pass it as a run-time integer.")) from None
    if isinstance(value, tuple | list):
        items = [specialized(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
