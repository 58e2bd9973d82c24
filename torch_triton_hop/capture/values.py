"""The arguments of a launch as a tracer hands them over. Constants and tuples are plain Python values."""

import dataclasses
from typing import Any

import torch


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
        return value.example.node.pytype(value.example)
    if isinstance(value, tuple | list):
        items = [specialized(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
