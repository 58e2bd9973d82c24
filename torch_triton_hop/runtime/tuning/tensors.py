"""The real tensors that an autotuner works on: the user's views, and backups of what its benchmarks overwrite."""

import dataclasses

import torch

from ...description.launch import Launch
from ..storages import IN_ADDRESS_TABLES, as_bytes, wait_for_pinned
from ..triton_launch import device_of


def with_views(launch: Launch) -> Launch:
    """The launch with the user's views rebuilt from their bases, which are all that a functional graph has."""
    views = {
        name: _view(launch.operands[name], launch.offsets.get(name, 0), **layout)
        for name, layout in launch.layouts.items()
    }
    offsets = {name: offset for name, offset in launch.offsets.items() if name not in views}
    return dataclasses.replace(launch, operands={**launch.operands, **views}, offsets=offsets, layouts={})


def _view(base: torch.Tensor, offset: int, dtype: str, shape: list[int], strides: list[int]) -> torch.Tensor:
    view = base.new_empty(0, dtype=getattr(torch, dtype))
    start = (base.storage_offset() * base.element_size() + offset) // view.element_size()
    return view.set_(base.untyped_storage(), start, shape, strides)


def save_written_memory(launch: Launch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each storage that the launch may write, as bytes, with a copy of it. The benchmarks must leave no trace."""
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


def restore_memory(saved: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    wait_for_pinned(memory for memory, _ in saved)
    for memory, contents in saved:
        memory.copy_(contents)
