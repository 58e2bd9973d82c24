"""Carries the tensor behind a `data_ptr()` across a graph break."""

from typing import Any

import torch


class TensorAddress(int):
    """The value of `tensor.data_ptr()`, which remembers the tensor and keeps it alive."""

    _tensor: torch.Tensor

    def __new__(cls, tensor: torch.Tensor) -> "TensorAddress":
        address = super().__new__(cls, tensor.data_ptr())
        address._tensor = tensor
        return address

    @property
    def tensor(self) -> torch.Tensor | None:
        """None once the tensor has been given other memory."""
        return self._tensor if self._tensor.data_ptr() == self else None

    def __reduce__(self) -> Any:
        return int, (int(self),)
