"""Adds to the keys of PyTorch's two graph caches what they leave out: our code, `triton_op`s, and aliased inputs."""

import collections
import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codecache import BypassFxGraphCache

from ..caches.store import versions
from ..compat.compile_notes import compile_notes
from ..compat.private import FakeTensor, has_storage, storage_address
from ..ops.graph_utils import hides_launches, triton_ops_in
from ..ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW
from ..ops.prologue import checked_digests
from .fusion import overlap


def patch_cache_key(original_init: Callable[..., None]) -> Callable[..., None]:
    def init(details: Any, gm: Any, example_inputs: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        original_init(details, gm, example_inputs, *args, **kwargs)
        notes = compile_notes()
        details.triton_hop = (
            versions(),
            _key_for_triton_ops(gm),
            checked_digests(),
            _shared_storages(example_inputs),
            COMPILING_LAUNCHES.get(),
            LAUNCH_MAY_FOLLOW.get(),
            os.environ.get(overlap.VARIABLE),
            # AOTAutograd's key has no offsets, so it would answer a recompilation with the graph for aligned inputs.
            (notes.has_launches, notes.misaligned, notes.seems_aligned_to_inductor),
        )

    return init


def _key_for_triton_ops(module: Any) -> str | None:
    """Dynamo's graph shows neither the body of a `triton_op` nor its backward, and no hash covers all that they read.

    Inductor's cache still serves the graph. The tools that save AOTAutograd's entry get a key that never hits.
    """
    if module is None or not (hides_launches(module) or triton_ops_in(module)):
        return None
    is_precompiled = torch._dynamo.config.caching_precompile or torch._functorch.config.bundled_autograd_cache
    if is_precompiled or config.triton.autotune_at_compile_time:  # `standalone_compile` shows only in the latter
        return uuid.uuid4().hex
    raise BypassFxGraphCache("the graph holds a torch.library.triton_op")


def _shared_storages(inputs: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """The positions and storage offsets of each group of inputs that share a storage.

    AOTAutograd merges such inputs, and builds their offsets into the graph.
    """
    groups = collections.defaultdict(list)
    for index, each in enumerate(inputs):
        if type(each) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and has_storage(each):
            groups[storage_address(each)].append((index, str(each.storage_offset())))
    return [group for group in groups.values() if len(group) > 1]
