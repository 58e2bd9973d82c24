"""What a graph checks of its inputs once it is functional, and its strides and memory are no longer eager's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ...utils.user_code import line_of_node
from ..checks.assert_layout import assert_layout, layout_of
from ..checks.assertions import assert_apart
from ..graph_utils import all_nodes
from .effects import MemoryUsage, example_of
from .graph_edits import Edits

aten = torch.ops.aten

_MAY_COPY = (aten.contiguous, aten.flatten, aten.ravel, aten.reshape, aten.reshape_as)


def drop_layout_checks(usage: MemoryUsage, edits: Edits) -> list[tuple[Any, ...]]:
    """Returns the arguments of each."""
    checks = [node for node in all_nodes(usage.module) if node.target is assert_layout]
    arguments = [node.args for node in checks]
    for node in checks:
        edits.replace_call(node, tuple, ())
    edits.apply()
    return arguments


def check_inputs_instead(usage: MemoryUsage, edits: Edits) -> None:
    """For a graph without guards. The layouts of its inputs decide all others."""
    placeholders = usage.module.graph.find_nodes(op="placeholder")
    inputs, dropped = list(filter(usage.memory.__contains__, placeholders)), drop_layout_checks(usage, edits)
    checks = [each for each in dropped if each[0] in inputs]
    if lines := [*(each[-1] for each in dropped if each[0] not in inputs), *map(line_of_node, _settled_copies(usage))]:
        checks += [(node, *layout_of(example_of(node)), lines[0]) for node in inputs]
    for arguments in checks:
        edits.before(max(placeholders).next, assert_layout, *arguments)
    edits.apply()


def check_inputs_are_apart(usage: MemoryUsage, edits: Edits) -> None:
    """For a graph without guards. Only inputs that share a storage in the example are kept in place."""
    numbers = {memory: number for number, memory in enumerate(usage.inputs_by_memory)}
    groups = [numbers[usage.memory[node]] for node in usage.inputs]
    written = [number for memory, number in numbers.items() if usage.total.changes(memory)]
    if written and len(numbers) > 1 and not usage.module.graph.find_nodes(op="call_function", target=assert_apart):
        edits.at_start(usage.inputs, assert_apart, groups=groups, written=written)
        edits.apply()


def _settled_copies(usage: MemoryUsage) -> Iterator[Node]:
    """Decomposing `contiguous` or `reshape` settles whether it copies, and so whether a launch writes its argument."""
    for node, memory in usage.memory.items():
        if getattr(node.target, "overloadpacket", None) in _MAY_COPY and memory in usage.total.written:
            source = node.args[0]
            if memory in usage.inputs_by_memory or len(source.users) > 1 or usage.memory[source] is not source:
                yield node  # others may see the write
