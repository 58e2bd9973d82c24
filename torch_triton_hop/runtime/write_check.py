"""TRITON_HOP_CHECK=1: verify at each launch that the kernel changed nothing but what the analysis predicted."""

import contextlib
import os
from collections.abc import Iterator

import torch

from ..description.launch import Launch
from ..errors import UnexpectedWriteError, explained
from .storages import as_bytes, wait_for_pinned

CHECK_VARIABLE = "TRITON_HOP_CHECK"
ON = ("1", "true", "yes", "on")


def is_checking() -> bool:
    return os.environ.get(CHECK_VARIABLE, "").strip().lower() in ON


@contextlib.contextmanager
def check_writes(launch: Launch) -> Iterator[None]:
    """Raises UnexpectedWriteError if the block changes a storage that the launch is not known to write."""
    description = launch.description
    storages = {name: launch.operands[name].untyped_storage() for name in description.tensors}
    written = {storages[name].data_ptr() for name in description.writes}
    read_only = {name: as_bytes(each) for name, each in storages.items() if each.data_ptr() not in written}
    if description.untracked or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        read_only = {}  # nothing was predicted, or a comparison cannot wait for the GPU
    wait_for_pinned(read_only.values())
    before = {name: memory.clone() for name, memory in read_only.items()}
    yield
    wait_for_pinned(read_only.values())
    if changed := [f"`{name}`" for name, memory in read_only.items() if not torch.equal(memory, before[name])]:
        cause = (
            f"`{description.kernel.short_name}` changed the memory of {', '.join(changed)}, "
            f"but the analysis found writes only through {list(description.writes)}."
        )
        remedy = (
            "Look for a store that leaves its own tensor. If there is none, the analysis is wrong: please report it."
        )
        raise UnexpectedWriteError(explained(cause, remedy, description.kernel.location()))
