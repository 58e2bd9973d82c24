"""Carries the tensor behind a `data_ptr()` across a graph break."""

from typing import Any

import torch

from ..runtime.subclasses import NullAddress


def plain_address(tensor: torch.Tensor, offset: int) -> int:
    return tensor.data_ptr() + offset


class TensorAddress(int):
    """The value of `tensor.data_ptr() + offset`, which remembers the tensor and keeps it alive."""

    _tensor: torch.Tensor
    offset: int
    is_snapshot = False  # in guards that were saved, where the tensor is fake

    def __new__(cls, tensor: torch.Tensor, offset: int) -> Any:
        if isinstance(value := plain_address(tensor, offset), NullAddress):
            return value
        address = super().__new__(cls, value)
        address._tensor, address.offset = tensor, offset
        return address

    @property
    def tensor(self) -> torch.Tensor | None:
        """The tensor, or None once it has been given other memory."""
        return self._tensor if self.is_snapshot or plain_address(self._tensor, self.offset) == self else None

    def __reduce__(self) -> Any:
        return int, (int(self),)
