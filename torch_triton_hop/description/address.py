"""The least that Triton accepts in place of a tensor."""

from typing import Any


class Address:
    def __init__(self, address: int, dtype: Any, extent: int = 2**31) -> None:
        self.address = address
        self.dtype = dtype
        self.extent = extent

    def data_ptr(self) -> int:
        return self.address

    def element_size(self) -> int:
        return self.dtype.itemsize

    def ptr_range(self) -> int:
        """Bytes in the allocation. AMD's backend uses 32-bit offsets below 2 GiB."""
        return self.extent

    def __repr__(self) -> str:
        return f"Address({self.address:#x}, {self.dtype})"
