"""Saves the memory that benchmarking a config will overwrite. Only the launch after the benchmarks may show."""

import torch

from ...description.launch import Launch
from ..storages import IN_ADDRESS_TABLES, as_bytes
from ..triton_launch import device_of


def save_written_memory(launch: Launch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each storage that the launch may write, as bytes, with a copy of it."""
    torch.get_device_module(device_of(launch)).synchronize()  # another stream may be writing another part of a storage
    storages = [launch.operands[name].untyped_storage() for name in launch.description.writes]
    if launch.description.untracked:
        storages += IN_ADDRESS_TABLES
    distinct = {each._cdata: each for each in storages}
    return [(memory, _copy_of(memory)) for memory in map(as_bytes, distinct.values())]


def _copy_of(memory: torch.Tensor) -> torch.Tensor:
    try:
        return memory.clone()
    except torch.OutOfMemoryError:
        return memory.cpu()
