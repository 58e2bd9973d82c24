"""An operand as the rule sees it: the tensor that holds all its examples, and which dimensions count those."""

import dataclasses
import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ...compat.private import storage_address
from ..hints import hint_of
from ..strides import same_view

hint = functools.partial(hint_of, each_symbol=2)  # strides keep their order if a size comes from a tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    tensor: torch.Tensor
    dims: tuple[int | None, ...]  # for each level of vmap, outermost first; None where that does not batch it

    @property
    def is_batched(self) -> bool:
        return any(dim is not None for dim in self.dims)

    @property
    def example_dims(self) -> list[int]:
        return [dim for dim in range(self.tensor.dim()) if dim not in self.dims]

    def step(self, level: int) -> Any:
        """The bytes from one example to the next."""
        dim = self.dims[level]
        return 0 if dim is None else self.tensor.stride(dim) * self.tensor.element_size()

    def select(self, level: int, index: int) -> "Batch":
        gone, dims = self.dims[level], (*self.dims[:level], *self.dims[level + 1 :])
        if gone is None:
            return Batch(self.tensor, dims)
        return Batch(self.tensor.select(gone, index), tuple(dim and dim - (dim > gone) for dim in dims))

    def narrow(self, level: int, start: int, length: int) -> "Batch":
        dim = self.dims[level]
        return self if dim is None else Batch(self.tensor.narrow(dim, start, length), self.dims)

    def shares_storage(self, other: "Batch") -> bool:
        """Two inputs of a graph that share a storage show that only in their values."""
        pairs = (self.tensor, other.tensor), map(mb_unwrap_functional_tensor, (self.tensor, other.tensor))
        return any(storage_address(first) == storage_address(second) for first, second in pairs)

    def is_same(self, other: "Batch") -> bool:
        """For two in one storage. Nothing guards where a graph's inputs start, so two of those never are."""
        is_tied = storage_address(self.tensor) == storage_address(other.tensor)
        return is_tied and self.dims == other.dims and same_view(self.tensor, other.tensor)


def holds(condition: Any) -> bool:
    """For a choice between two right answers. It is guarded, but not under export, which would take fewer sizes."""
    return (statically_known_true if torch.compiler.is_exporting() else guard_or_false)(condition)
