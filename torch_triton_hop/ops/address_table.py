"""`triton_hop::address_table`: a tensor of addresses. Its tensors are kept in place."""

from collections.abc import Sequence

import torch

from ..runtime.saved_tensors import WATCHED, before_writes
from ..runtime.storages import IN_ADDRESS_TABLES

# The functions with which traced code makes a table of addresses from a list.
TABLE_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


@torch.library.custom_op("triton_hop::address_table", mutates_args=())
def _address_table(
    tensors: Sequence[torch.Tensor | None],
    offsets: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    place: torch.device,
    pin_memory: bool,
) -> torch.Tensor:
    """Each entry is a tensor's address plus an offset, or the offset alone."""
    IN_ADDRESS_TABLES.update(each.untyped_storage() for each in tensors if each is not None)
    if WATCHED:  # a launch may write them through the table
        before_writes(tensors)
    entries = [offset + (0 if each is None else each.data_ptr()) for each, offset in zip(tensors, offsets, strict=True)]
    return torch.tensor(entries, dtype=dtype, device=place, pin_memory=pin_memory).reshape(shape).detach()


@_address_table.register_fake
def _fake_table(
    tensors: object, offsets: object, shape: Sequence[int], dtype: torch.dtype, place: torch.device, pin_memory: bool
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=place)


address_table = torch.ops.triton_hop.address_table.default
