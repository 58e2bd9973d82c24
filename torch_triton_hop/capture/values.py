"""The arguments of a launch as a tracer hands them over. Constants and tuples are plain Python values."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from triton.runtime.jit import TensorWrapper

from ..errors import UnsupportedLaunchError, explained
from ..ops.hints import SYMBOLIC
from .marked_numbers import note_lost_mark
from .powers_of_two import without_smears

RUN_IT_EAGERLY = "Allow a graph break here, and the launch runs as it does in eager."


@dataclasses.dataclass(frozen=True)
class TracedNumber:
    proxy: Any
    example: torch.SymInt | torch.SymFloat | torch.SymBool
    is_stride: bool = False  # as a `Stride` is


class Stride(int):
    """What `stride()` has returned for a dimension that steps over the other examples of a `vmap`."""

    is_stride = True

    @property
    def proxy(self) -> int:
        return int(self)


@dataclasses.dataclass(frozen=True)
class TracedTensor:
    proxy: Any
    example: torch.Tensor
    dtype: Any  # as the kernel sees it; None if it is given a data_ptr() as an integer
    offset: TracedNumber | int = 0  # bytes that were added to a data_ptr()
    untyped: bool = False  # the base of a Triton 3.2 descriptor, whose `dtype` only gives the element size
    is_object: bool = False  # the call has some object of the user's in its place, which a graph does not keep


@dataclasses.dataclass(frozen=True)
class TracedDescriptor:
    base: TracedTensor
    fields: dict[str, Any]
    kind: str


@dataclasses.dataclass(frozen=True)
class DeferredField:
    """A descriptor's field after an autotuned launch: what it is depends on the config that will be chosen."""

    example: Any


class Tracer(Protocol):
    """What Dynamo and PyTorch's dispatcher-level tracing each do in their own way, on values of their own kind."""

    own_scratch: bool
    may_break: bool  # whether an UnsupportedLaunchError only breaks the graph

    def read(self, value: Any) -> Any:
        """The value as one of the classes above, or as a constant."""

    def constant(self, value: Any) -> Any: ...

    def attribute(self, owner: Any, name: str) -> Any: ...

    def assign(self, owner: Any, name: str, value: Any) -> None: ...

    def items(self, value: Any) -> list[Any] | None:
        """The items of a tuple or a list, and None for any other value."""

    def entry(self, mapping: Any, key: str) -> Any: ...

    def call(self, function: Any, arguments: Mapping[str, Any]) -> Any:
        """`function(arguments)`."""

    def code(self, function: Any) -> types.CodeType | None:
        """The code of a plain function, and None for any other value."""

    def deferred(self, example: Any, place: tuple[str, str, str]) -> Any:
        """A value that reads as `DeferredField`. `place` is the description's text, the operand and the field."""


def typed_address(address: Any, dtype: Any, kind: type) -> TracedTensor:
    """What an object of this kind stands for, given what its `data_ptr()` and its `dtype` have been read as."""
    if not isinstance(address, TracedTensor) or address.dtype is not None:
        cause = f"The `data_ptr()` of a {kind.__qualname__} gives an address whose tensor is not known."
        raise UnsupportedLaunchError(explained(cause, "Have it call the `data_ptr()` of a tensor that it holds."))
    if not (isinstance(dtype, torch.dtype) or type(dtype) is tl.dtype):
        cause = f"The `dtype` of a {kind.__qualname__} is neither torch's nor Triton's."
        raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))
    return dataclasses.replace(address, dtype=dtype, is_object=kind is not TensorWrapper)


def specialized(value: Any) -> Any:
    """The value with each symbolic number fixed to what it is now, under a guard."""
    if isinstance(value, TracedNumber | Stride) and value.is_stride:
        note_lost_mark()  # a constant has none
    value = value.proxy if isinstance(value, Stride) else value
    value = value.example if isinstance(value, TracedNumber) else value
    if isinstance(value, SYMBOLIC):
        try:
            return value.node.pytype(without_smears(value))
        except GuardOnDataDependentSymNode:
            cause = "A constexpr, a launch option or a block shape depends on the contents of a tensor."
            remedy = "Pass it as a run-time number, or use a fixed upper bound."
            raise UnsupportedLaunchError(explained(cause, remedy)) from None
    if isinstance(value, tuple | list):
        items = [specialized(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def example_in_graph(value: Any) -> Any:
    """The fake tensor or symbolic number that a proxy or a node of Dynamo's graph stands for. Any other value stays."""
    node = value.node if isinstance(value, torch.fx.Proxy) else value
    return node.meta["example_value"] if isinstance(node, torch.fx.Node) else value


def example_of(value: Any) -> Any:
    """The symbolic number behind a TracedNumber, also within a list. Any other value stays."""
    if isinstance(value, list):
        return [example_of(item) for item in value]
    return value.example if isinstance(value, TracedNumber) else value


def is_traced(value: Any, kind: type) -> bool:
    return isinstance(value, TracedNumber) and isinstance(value.example, kind)
