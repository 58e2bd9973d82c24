"""How a finished Dynamo graph's launches relate to the memory of its inputs.

AOTAutograd gives each input a value of its own and copies the new values back at the end. That is eager's
meaning only while a written input is plain memory that no other input can see.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from ..description.launch import Description
from ..ops.definitions import mutation
from ..ops.layouts import owns_storage

# For each pair of inputs in one storage: their positions, and the distance between their addresses.
Aliasing = list[tuple[int, int, int]]


def launches_in(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.find_nodes(op="call_function", target=mutation)


@dataclasses.dataclass(frozen=True)
class GraphInputs:
    """Positions among a graph's inputs."""

    tensors: list[int]
    launched_on: set[int]  # some launch has them, or a view of them
    written: set[int]  # by a launch
    mutated: set[int]  # by an ordinary op

    @classmethod
    def of(cls, module: GraphModule, inputs: Sequence[Any]) -> "GraphInputs":
        placeholders = module.graph.find_nodes(op="placeholder")
        fakes = {i: node.meta["example_value"] for i, node in enumerate(placeholders) if _is_plain(inputs[i])}
        launched_on, written = set(), set()
        for launch in launches_in(module):
            description = Description.from_text(launch.args[0])
            for name in description.tensors:
                storage = _storage_address(launch.kwargs["arguments"][name].meta["example_value"])
                launched_on.add(storage)
                written |= {storage} if name in description.writes else set()

        def within(storages: set[int]) -> set[int]:
            return {index for index, fake in fakes.items() if _storage_address(fake) in storages}

        mutated = {index for index, fake in fakes.items() if _was_mutated(fake)}
        return cls(list(fakes), within(launched_on), within(written), mutated)

    def defeat_functionalization(self, inputs: Sequence[Any]) -> bool:
        changed = self.written | (self.mutated & self.launched_on)
        return (
            any(changed.intersection(pair[:2]) for pair in self.aliasing(inputs))
            or any(torch._debug_has_internal_overlap(inputs[index]) == 1 for index in self.written)
            # An ordinary op moves the value to new memory, where a kernel would not find what lay around it.
            or not all(owns_storage(inputs[index]) for index in self.mutated & self.launched_on)
        )

    def aliasing(self, inputs: Sequence[Any]) -> Aliasing:
        """Among the pairs of which the graph changes at least one. Runs on every call, so the usual case is quick."""
        storages = [_storage_address(inputs[index]) for index in self.tensors]
        if len(set(storages)) == len(storages):
            return []
        storage_of = dict(zip(self.tensors, storages, strict=True))
        return [
            (changed, other, inputs[other].data_ptr() - inputs[changed].data_ptr())
            for changed in sorted(self.written | self.mutated)
            for other in self.tensors
            if other != changed and storage_of[other] == storage_of[changed]
        ]


def may_change_shared_input(piece: GraphModule) -> bool:
    """Whether two inputs share a storage that an ordinary op writes, in this piece of the graph or another."""
    values = (node.meta.get("example_value") for node in piece.graph.find_nodes(op="placeholder"))
    fakes = [value for value in values if isinstance(value, FakeTensor) and value.layout is torch.strided]
    sharers = collections.Counter(map(_storage_address, fakes))
    return any(_was_mutated(fake) and (sharers[_storage_address(fake)] > 1) for fake in fakes)


def _was_mutated(fake: torch.Tensor) -> bool:
    return not fake.is_inference() and fake._version > 0


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
