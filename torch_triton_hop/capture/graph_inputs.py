"""How a finished Dynamo graph's launches relate to the memory of its inputs.

AOTAutograd gives each input a value of its own and copies the new values back at the end. That is eager's
meaning only while a written input is plain memory that no other input can see.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import GraphModule

from ..ops.launch_nodes import TracedLaunch, all_nodes, launches_of, storages_given, storages_written
from ..ops.layouts import is_strided_fake, owns_storage
from ..runtime.wrappers import is_wrapper

_OVERLAPS = 1  # the answer of `torch._debug_has_internal_overlap` for "yes"

# For each group of inputs that share a storage: their positions and storage offsets.
Layout = list[dict[int, int]]


def launches_in(module: GraphModule) -> list[TracedLaunch]:
    return [launch for node in all_nodes(module) for launch in launches_of(node)]


@dataclasses.dataclass(frozen=True)
class GraphInputs:
    """How a graph uses its inputs. Each field holds positions among them."""

    tensors: list[int]
    launched_on: set[int]  # some launch has them, or a view of them
    written: set[int]  # by a launch
    mutated: set[int]  # by an ordinary op

    @classmethod
    def of(cls, module: GraphModule, inputs: Sequence[Any]) -> "GraphInputs":
        placeholders = module.graph.find_nodes(op="placeholder")
        fakes = {i: node.meta["example_value"] for i, node in enumerate(placeholders) if _is_plain(inputs[i])}
        launches = launches_in(module)

        def within(storages: set[int]) -> set[int]:
            return {index for index, fake in fakes.items() if _storage_address(fake) in storages}

        mutated = {index for index, fake in fakes.items() if was_mutated(fake)}
        return cls(list(fakes), within(storages_given(launches)), within(storages_written(launches)), mutated)

    def are_apart(self, inputs: Sequence[Any]) -> bool:
        """Whether no two inputs share a storage, and no written one overlaps itself.

        This runs on every call, so it calls no Python function.
        """
        at = inputs.__getitem__
        overlaps = map(torch._debug_has_internal_overlap, map(at, self.written))
        storages = {*map(_storage_address, map(at, self.tensors))}
        return len(storages) == len(self.tensors) and _OVERLAPS not in overlaps

    def layout(self, inputs: Sequence[Any]) -> Layout | None:
        """What a functional graph assumes of how these inputs share memory. None if no such graph can serve them."""
        shared = self._sharing_changed_memory(inputs)
        if (
            not all(_is_base_and_its_views(inputs, group) for group in shared)
            or any(torch._debug_has_internal_overlap(inputs[index]) == _OVERLAPS for index in self.written)
            # An ordinary op moves the value to new memory, where a kernel would not find what lay around it.
            or not all(owns_storage(inputs[index]) for index in self.mutated & self.launched_on)
        ):
            return None
        return [{index: inputs[index].storage_offset() for index in group} for group in shared]

    def _sharing_changed_memory(self, inputs: Sequence[Any]) -> list[set[int]]:
        storages = [_storage_address(inputs[index]) for index in self.tensors]
        if len(set(storages)) == len(storages):
            return []
        sharers = collections.defaultdict(set)
        for index, storage in zip(self.tensors, storages, strict=True):
            sharers[storage].add(index)
        changed = self.written | self.mutated
        groups = (group for group in sharers.values() if len(group) > 1 and group & changed)
        return [group for group in groups if group & self.launched_on or _overlap_is_missed(inputs, group)]


def _overlap_is_missed(inputs: Sequence[Any], group: set[int]) -> bool:
    """Whether AOTAutograd fails to see that they overlap. It takes some matrices to be apart from their slices."""
    tensors = [inputs[index] for index in group if inputs[index].numel()]
    has_whole = any(map(owns_storage, tensors))
    return has_whole and len(compute_overlapping_tensors(tensors, symbolic=False)) != len(tensors)


def _is_base_and_its_views(inputs: Sequence[Any], group: set[int]) -> bool:
    """Whether the group is one contiguous tensor and plain views of it.

    That is the case that AOTAutograd merges into one input reliably, and that graph breaks leave behind.
    """
    tensors = [inputs[index] for index in group]
    bases = [each for each in tensors if each._base is None]
    if len(bases) != 1:
        return False
    (base,) = bases
    if not (base.is_contiguous() and owns_storage(base)) or _overlap_is_missed(inputs, group):
        return False
    is_static = all(isinstance(each, torch.Tensor) for each in inputs)
    return is_static and all(each.dtype == base.dtype and each.numel() and not each.requires_grad for each in tensors)


def may_lose_gaps(launch: TracedLaunch) -> bool:
    """Whether an ordinary op changes an operand whose base has gaps. Its result has none, and the kernel sees them."""
    bases = (fake if fake._base is None else fake._base for fake in launch.fakes.values() if was_mutated(fake))
    return not all(map(is_non_overlapping_and_dense_or_false, bases))


def passes_on_changed_views(piece: GraphModule) -> bool:
    """Whether a piece takes or returns several views of a storage that an ordinary op writes, here or elsewhere.

    AOTAutograd does not keep all such views tied to each other.
    """
    nodes = (*piece.graph.find_nodes(op="placeholder"), *piece.graph.output_node().all_input_nodes)
    values = (node.meta.get("example_value") for node in nodes)
    fakes = {id(each): each for each in values if is_strided_fake(each)}
    sharers = collections.Counter(map(_storage_address, fakes.values()))
    return any(was_mutated(fake) and sharers[_storage_address(fake)] > 1 for fake in fakes.values())


def was_mutated(fake: torch.Tensor) -> bool:
    return not fake.is_inference() and fake._version > 0


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not is_wrapper(value)
