"""An operand as the rule sees it: the tensor that holds all its examples, and which dimensions count those."""

import dataclasses
import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ...compat.private import batch_dim, get_unwrapped, storage_address
from ...runtime.batched import is_example
from ..hints import hint_of
from ..strides import same_view

hint = functools.partial(hint_of, each_symbol=2)  # strides keep their order if a size comes from a tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    tensor: torch.Tensor
    dims: tuple[int | None, ...]  # for each level of vmap, outermost first; None where that does not batch it
    allocated: tuple[int, ...] = ()  # those of the dimensions whose vmap the storage was allocated under

    @classmethod
    def of(cls, example: torch.Tensor) -> "Batch":
        dims: list[int | None] = []
        while is_example(example):
            dims, example = [batch_dim(example), *dims], get_unwrapped(example)
        return cls.by_level(example, dims)

    @classmethod
    def by_level(cls, tensor: torch.Tensor, dims: list[int | None]) -> "Batch":
        """Each level counts its dimension without those of the levels around it."""
        left = list(range(tensor.dim()))
        return cls(tensor, tuple(None if dim is None else left.pop(dim) for dim in dims))

    @property
    def is_batched(self) -> bool:
        return any(dim is not None for dim in self.dims)

    @property
    def example_dims(self) -> list[int]:
        return [dim for dim in range(self.tensor.dim()) if dim not in self.dims]

    @property
    def spread_dims(self) -> list[int]:
        """The batch's dimensions whose examples are several, and in different places."""
        dims = (dim for dim in self.dims if dim is not None)
        return [dim for dim in dims if hint(self.tensor.shape[dim]) > 1 and hint(self.tensor.stride(dim)) > 0]

    @property
    def stretched_dims(self) -> list[int]:
        """The example's dimensions whose strides step over other examples."""
        return self._dims_that_step_over(self.spread_dims)

    @property
    def is_allocated_interleaved(self) -> bool:
        """Whether it has other strides than in a loop, which slices an input but allocates any other example apart."""
        return bool(self._dims_that_step_over([dim for dim in self.spread_dims if dim in self.allocated]))

    def _dims_that_step_over(self, dims: list[int]) -> list[int]:
        shape, strides = ([*map(hint, each)] for each in (self.tensor.shape, self.tensor.stride()))
        spans = [strides[dim] * shape[dim] for dim in dims if all(shape)]
        return [dim for dim in self.example_dims if shape[dim] > 1 and any(strides[dim] >= span for span in spans)]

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
