"""What a graph that is not yet functional does to memory: one of Dynamo's, or that of an exported program."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import GraphModule, Node

from ...compat.private import GmWrapper, has_storage, storage_address
from ...description.launch import Description
from ...runtime.batched import whole_batch
from ...runtime.subclasses import is_wrapper
from ..address_table import address_table
from ..checks.assert_layout import assert_layout
from ..checks.assertions import raise_if
from ..eager_backward import eager_backward
from ..graph_utils import all_nodes, launches_of, subgraphs_of
from ..hop import LAUNCH_MAY_FOLLOW, mutation
from .operators import finish
from .schemas import name_of, viewed_argument, was_mutated, written_arguments

Memory = Hashable  # the identity of a storage

CHANGED_BEFORE_CHECK = "triton_hop_changed_before_check"  # in the meta of an input of Dynamo's graph


@dataclasses.dataclass
class Effects:
    """Of a node, or of all nodes of a graph and its subgraphs."""

    given: set[Memory] = dataclasses.field(default_factory=set)  # to a launch
    written: set[Memory] = dataclasses.field(default_factory=set)  # by a launch
    flags: set[Memory] = dataclasses.field(default_factory=set)  # a launch waits on it or signals through it
    indexed: set[Memory] = dataclasses.field(default_factory=set)  # a launch adds a loaded or large offset to it
    mutated: set[Memory] = dataclasses.field(default_factory=set)  # by an ordinary op
    uses_addresses: bool = False  # it builds a table of them, or a launch is untracked
    reports: bool = False
    checks: bool = False  # it may raise the user's error
    overwrites_saved: bool = False  # the backward of an autograd.Function writes what it is given

    @classmethod
    def of_launch(cls, description: Description, memory: dict[str, Memory]) -> "Effects":
        return cls(
            given=set(memory.values()),
            written={memory[name] for name in description.writes},
            flags={memory[name] for name in (*description.waits, *description.signals)},
            indexed={memory[name] for name in description.indexed},
            uses_addresses=description.untracked,
            reports=description.reports,
        )

    def changes(self, memory: Memory) -> bool:
        return memory in self.written or memory in self.mutated

    def add(self, other: "Effects") -> None:
        for name, value in vars(other).items():
            setattr(self, name, operator.ior(getattr(self, name), value))

    def renamed(self, names: dict[Memory, Memory]) -> "Effects":
        """The same, and also under the names that the calling graph has for the memory."""
        sets = {name: value for name, value in vars(self).items() if isinstance(value, set)}
        added: dict[str, Any] = {
            name: value | {names[each] for each in value & names.keys()} for name, value in sets.items()
        }
        return dataclasses.replace(self, **added)


class MemoryUsage:
    def __init__(self, module: GraphModule) -> None:
        self.module, self.total = module, Effects()
        self.memory: dict[Node, Memory] = {}
        self.effects: dict[Node, Effects] = {}
        self.subgraphs: dict[Node, list[MemoryUsage]] = {}
        self.writable_later: set[Memory] = set()  # by launches that follow the graph
        analysed: dict[GraphModule, MemoryUsage] = {}
        for node in module.graph.nodes:
            if (memory := self._memory_of(node)) is not None:
                self.memory[node] = memory
            for each in subgraphs_of(module, node):
                analysed[each] = analysed.get(each) or MemoryUsage(each)
                self.subgraphs.setdefault(node, []).append(analysed[each])
            self.effects[node] = self._effects_of(node)
            self.total.add(self.effects[node])
        self.inputs = list(filter(_is_input, self.memory))
        self.inputs_by_memory: dict[Memory, list[Node]] = {}
        for node in self.inputs:
            self.inputs_by_memory.setdefault(self.memory[node], []).append(node)

    @classmethod
    def of(cls, module: Any) -> "MemoryUsage | None":
        """None unless it is a graph with a launch or a table of addresses, or a part of a function that has one."""
        module = module.gm if isinstance(module, GmWrapper) else module  # as compiled autograd gives it
        if not isinstance(module, GraphModule):
            return None
        ours = (mutation, finish, address_table, assert_layout, eager_backward, raise_if)
        has_any = (node.target in ours or launches_of(node) for node in all_nodes(module))
        return cls(module) if LAUNCH_MAY_FOLLOW.get() or any(has_any) else None

    def operands(self, call: Node, subgraph: "MemoryUsage") -> Iterator[tuple[Node, Node]]:
        """Each tensor input of a subgraph, with its operand. A higher-order op takes those last, in that order."""
        if self._is_backward(call, subgraph):
            return iter(())
        given = [each for each in pytree.tree_leaves(call.args) if not isinstance(each, str)]
        pairs = zip(reversed(subgraph.module.graph.find_nodes(op="placeholder")), reversed(given), strict=False)
        return ((inner, outer) for inner, outer in pairs if inner in subgraph.memory and outer in self.memory)

    def _is_backward(self, call: Node, subgraph: "MemoryUsage") -> bool:
        """Such a subgraph takes gradients and saved tensors, whose fakes are those of the forward."""
        return name_of(call) == "autograd_function_apply" and subgraph is self.subgraphs[call][1]

    def written_after(self, call: Node, tensors: Iterable[Node]) -> list[Node]:
        """Those of the tensors that a launch may write before the call's backward runs."""
        return [each for each in tensors if self._last_writers.get(self.memory.get(each), call) > call]

    def may_be_written_after(self, call: Node, tensors: Iterable[Node]) -> list[Node]:
        """As `written_after`, with those that a launch after a graph break can get at."""
        return [
            each for each in tensors if self.memory.get(each) in self.writable_later or self.written_after(call, [each])
        ]

    def mark_writable_later(self) -> None:
        self.writable_later |= self._memories([*self.inputs, *self.module.graph.output_node().all_input_nodes])

    def note_written_by_caller(self, tensor: Node) -> None:
        self._last_writers[self.memory[tensor]] = self.module.graph.output_node()

    @functools.cached_property
    def _last_writers(self) -> dict[Memory, Node]:
        last, inputs = self.module.graph.output_node(), {self.memory[node] for node in self.inputs}
        writers = {memory: node for node, effects in self.effects.items() for memory in effects.written}
        for node, effects in self.effects.items():
            if effects.uses_addresses:  # at any time, through its address
                writers.update(dict.fromkeys(effects.given, last))
            if effects.overwrites_saved:  # in an earlier backward pass. A result's fake is not the one that was saved.
                writers.update(dict.fromkeys(effects.written | self._memories(node.users), last))
        return writers | dict.fromkeys(inputs & writers.keys(), last)  # in the next call

    @functools.cached_property
    def shared_flags(self) -> set[Memory]:
        """The flags through which a launch can meet other work. One that only it has is a lock among its programs."""
        users = collections.Counter(memory for effects in self.effects.values() for memory in effects.given)
        inputs = {self.memory[node] for node in self.inputs}
        return {memory for memory in self.total.flags if memory in inputs or users[memory] > 1}

    @functools.cached_property
    def changed_before_checks(self) -> set[Memory]:
        """The inputs that a failed check leaves changed. Dynamo's graph does not show when an op changes one."""
        if not self.total.checks:
            return set()
        if any("example_value" in node.meta for node in self.inputs):
            return self._memories(node for node in self.inputs if node.meta.get(CHANGED_BEFORE_CHECK))
        last = max(node for node, effects in self.effects.items() if effects.checks)
        earlier = (effects.written | effects.mutated for node, effects in self.effects.items() if node <= last)
        return set().union(*earlier) & self.inputs_by_memory.keys()

    @property
    def sees_all_inputs(self) -> bool:
        return self.total.uses_addresses or bool(self.shared_flags)

    @property
    def is_ordered(self) -> bool:
        return self.sees_all_inputs or self.total.reports

    def _memory_of(self, node: Node) -> Memory | None:
        if not is_plain(value := whole_batch(example_of(node))):
            return self.memory.get(viewed_argument(node)) if "example_value" not in node.meta else None
        if "example_value" in node.meta or node.op == "placeholder":
            return storage_address(value)
        if node.op == "get_attr":
            return storage_address(operator.attrgetter(node.target)(self.module))
        return self.memory.get(viewed_argument(node), node)  # the fake tensors of a loaded program share no memory

    def _effects_of(self, node: Node) -> Effects:
        if node.target is eager_backward:  # as a launch that writes all its operands
            return Effects(given=self._memories(node.all_input_nodes), written=self._memories(node.all_input_nodes))
        effects = Effects(mutated=set(self._mutated_by(node)), checks=node.target is raise_if)
        if node.target is address_table:
            effects.add(Effects(given=self._memories(node.all_input_nodes), uses_addresses=True))
        for description, memory in self._launches(node):
            effects.add(Effects.of_launch(description, memory))
        for subgraph in self.subgraphs.get(node, ()):
            names = {subgraph.memory[inner]: self.memory[outer] for inner, outer in self.operands(node, subgraph)}
            effects.add(subgraph.total.renamed(names))
            if self._is_backward(node, subgraph):
                effects.overwrites_saved |= any(
                    subgraph.memory[each] in subgraph.total.written for each in subgraph.inputs
                )
        return effects

    def _launches(self, node: Node) -> Iterator[tuple[Description, dict[str, Memory]]]:
        if node.target is mutation:
            description, operands = Description.from_text(node.args[0]), node.kwargs["arguments"]
            yield description, {name: self.memory.get(operands[name], operands[name]) for name in description.tensors}
            return
        for launch in launches_of(node):
            yield launch.description, {name: storage_address(fake) for name, fake in launch.fakes.items()}

    def _mutated_by(self, node: Node) -> Iterable[Memory]:
        """A version does not tell which node has changed it, so that counts for each view."""
        written = self._memories(written_arguments(node))
        if "example_value" in node.meta and node in self.memory and was_mutated(whole_batch(example_of(node))):
            written.add(self.memory[node])
        return written

    def _memories(self, nodes: Iterable[Any]) -> set[Memory]:
        return {self.memory[node] for node in nodes if isinstance(node, Node) and node in self.memory}


def example_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _is_input(node: Node) -> bool:
    """Compiled autograd passes its tensors in one list."""
    source = node.args[0] if node.target is operator.getitem else node
    is_item = source is not node and isinstance(source, Node) and isinstance(example_of(source), list)
    return (source.op == "placeholder" and (source is node or is_item)) or (node.op == "get_attr" and bool(node.users))


def is_plain(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    return is_dense and not is_wrapper(value) and has_storage(value)


def storage_of(node: Any) -> int | None:
    """Names the storage of a node's fake tensor. None for any other value."""
    return storage_address(example_of(node)) if isinstance(node, Node) and is_plain(example_of(node)) else None
