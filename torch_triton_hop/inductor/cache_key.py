"""Adds to the keys of PyTorch's two graph caches what they leave out: our code, `triton_op`s, and aliased inputs."""

import collections
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..caches.code_hash import CodeHash
from ..caches.store import versions
from ..compat.compile_notes import compile_notes
from ..compat.custom_ops import OP_TYPES, op_name
from ..compat.private import FakeTensor, has_storage, storage_address
from ..ops.graph_utils import hiding_launches, launches_of
from ..ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW


def patch_cache_key(original_init: Callable[..., None]) -> Callable[..., None]:
    def init(details: Any, gm: Any, example_inputs: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        original_init(details, gm, example_inputs, *args, **kwargs)
        notes = compile_notes()
        details.triton_hop = (
            versions(),
            [] if gm is None else _hidden_code(gm),
            _shared_storages(example_inputs),
            COMPILING_LAUNCHES.get(),
            LAUNCH_MAY_FOLLOW.get(),
            # AOTAutograd's key has no offsets, so it would answer a recompilation with the graph for aligned inputs.
            (notes.has_launches, notes.misaligned, notes.seems_aligned_to_inductor),
        )

    return init


def _hidden_code(module: Any) -> list[str]:
    """For Dynamo's graph, in which a `triton_op` shows neither its body nor its backward.

    If a hash cannot cover them, the key is one that never hits. A bypass would leave nothing for the tools that save
    this cache's entry, such as `standalone_compile`.
    """
    nodes = hiding_launches(module)
    targets = dict.fromkeys(node.target for node in nodes)
    hashes = [CodeHash.of_op(op_name(each)) for each in targets if isinstance(each, OP_TYPES)]
    if len(hashes) < len(targets) or not all(each.is_complete and each.functions for each in hashes):
        return [uuid.uuid4().hex]
    launches = [launch.description.to_text() for node in nodes for launch in launches_of(node)]
    return [*launches, *(each.identity for each in hashes)]


def _shared_storages(inputs: Sequence[Any]) -> list[list[tuple[int, str]]]:
    """The positions and storage offsets of each group of inputs that share a storage.

    AOTAutograd merges such inputs, and builds their offsets into the graph.
    """
    groups = collections.defaultdict(list)
    for index, each in enumerate(inputs):
        if type(each) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and has_storage(each):
            groups[storage_address(each)].append((index, str(each.storage_offset())))
    return [group for group in groups.values() if len(group) > 1]
