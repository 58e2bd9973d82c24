"""Checks at run time that a kernel does only what the analysis predicted: always with TRITON_HOP_CHECK=1."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from triton.compiler.errors import CompilationError

from ..analysis.accesses import Accesses, target_for
from ..analysis.op_effects import Access
from ..analysis.symbolic import launch_accesses
from ..description.launch import Description, Launch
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


def check_constexprs(launch: Launch, values: Mapping[str, Any], device: torch.device) -> None:
    """Raises if a constexpr that comes from a tensor has the kernel do what its traced values did not."""
    description = launch.description
    if description.may_write_anything:
        return
    with contextlib.suppress(CompilationError):  # the launch raises that
        found = launch_accesses(launch, target_for(device))
        if (surprise := next(unexpected_accesses(found, description), None)) is not None:
            cause = f"With {values}, `{description.kernel.short_name}` {surprise}, which the graph does not expect."
            remedy = "Pass the number as an ordinary argument, or compile without `fullgraph=True`."
            raise UnexpectedWriteError(explained(cause, remedy, description.kernel.location()))


def unexpected_accesses(found: Accesses, description: Description) -> Iterator[str]:
    """What a kernel does that the description leaves out, in words."""
    for access, expected, words in (
        (Access.WRITE, description.writes, "writes `{}`"),
        (Access.WAIT, description.waits, "waits on `{}`"),
        (Access.SIGNAL, description.signals, "signals through `{}`"),
        (Access.INDEX, description.indexed, "accesses `{}` at a loaded offset"),
    ):
        yield from map(words.format, sorted(found.operands(access).difference(expected)))
    if found.untracked_reads_only and not description.untracked:
        yield "reads through an address of unknown origin"
    elif found.untracked and not found.untracked_reads_only:
        yield "stores an address, or writes or waits through one of unknown origin"
