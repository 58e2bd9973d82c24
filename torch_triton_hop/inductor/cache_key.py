"""Adds to the keys of PyTorch's two graph caches what they leave out: our own code, and aliasing among inputs."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.codecache import BypassFxGraphCache

from ..caches.store import versions
from ..compat.compile_notes import compile_notes
from ..compat.private import FakeTensor, has_storage, storage_address
from ..ops.graph_utils import hides_launches
from ..ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW


def patch_cache_key(original_init: Callable[..., None]) -> Callable[..., None]:
    def init(details: Any, gm: Any, example_inputs: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        if gm is not None and hides_launches(gm):
            # Neither the kernels nor the op's backward show in such a graph. Inductor's cache sees them.
            raise BypassFxGraphCache("the graph holds a torch.library.triton_op")
        original_init(details, gm, example_inputs, *args, **kwargs)
        notes = compile_notes()
        details.triton_hop = (
            versions(),
            _shared_storages(example_inputs),
            COMPILING_LAUNCHES.get(),
            LAUNCH_MAY_FOLLOW.get(),
            # AOTAutograd's key has no offsets, so it would answer a recompilation with the graph for aligned inputs.
            (notes.has_launches, notes.misaligned, notes.seems_aligned_to_inductor),
        )

    return init


def _shared_storages(inputs: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """The positions and storage offsets of each group of inputs that share a storage.

    AOTAutograd merges such inputs, and builds their offsets into the graph.
    """
    groups = collections.defaultdict(list)
    for index, each in enumerate(inputs):
        if type(each) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and has_storage(each):
            groups[storage_address(each)].append((index, str(each.storage_offset())))
    return [group for group in groups.values() if len(group) > 1]
