"""The base of the plugin's IR nodes, and the chain that keeps some of them in program order."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V


class OrderedKernel(ir.ExternKernel):
    """A node that allocates nothing, and mutates some of its inputs."""

    def register(self, mutated: Iterable[ir.IRNode], is_ordered: bool) -> None:
        """An ordered node is never removed, and follows the ordered node before it."""
        self.is_ordered = is_ordered
        self.mutation_outputs = [ir.MutationOutput(self.layout, tensor, self) for tensor in mutated]
        for output in self.mutation_outputs:  # it has realized them; Inductor would go through them at each launch
            V.graph.name_to_users.pop(output.get_mutation_names()[0], None)
        if is_ordered:
            self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        if is_ordered:
            Chain.of_graph().append(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self.mutation_outputs] if self.is_ordered else list(self.mutation_outputs)

    def get_device(self) -> Any:
        return self.layout.device

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return self.is_ordered


@dataclasses.dataclass
class Chain:
    last: ir.ExternKernel | None = None
    end: int = 0  # how many operations the graph had at the last launch or fence
    loaded: set[str] = dataclasses.field(default_factory=set)  # the refs' buffers that were, since they were written

    @staticmethod
    def of_graph() -> "Chain":
        return vars(V.graph).setdefault("triton_hop_chain", Chain())

    def append(self, operation: ir.ExternKernel) -> None:
        if self.last is not None:
            V.graph.additional_buffer_deps[operation.get_operation_name()].add(self.last.get_name())
        self.last, self.end = operation, len(V.graph.operations)
