"""The public `launch_info`, with which a graph pass asks about a node."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ..analysis.accesses import target_for
from ..analysis.op_effects import Access
from ..analysis.symbolic import Varying, covering_accesses
from ..description.configs import must_call_hook, tuner_of, under_each_config
from ..description.launch import Launch
from ..runtime.triton_launch import choose_device
from .hop import LaunchOperator, functional, read_launch, written_bases
from .in_place.effects import example_of


@dataclasses.dataclass(frozen=True, eq=False)
class LaunchInfo:
    """A launch in an FX graph. An item of a tuple argument is named like `strides.1`."""

    kernel: Any  # the jitted function, below any autotuner and heuristics
    arguments: Mapping[str, Any]  # a node or a constant for each argument that was passed
    offsets: Mapping[str, Any]  # for a tensor whose start is not where the kernel's pointer is: the bytes between
    writes: frozenset[str]
    results: Mapping[str, Node]  # in a functional graph: for a written argument, its new value, if that is used
    has_other_effects: bool  # it prints, asserts, waits, signals, or uses memory that is not among its arguments
    _launch: Launch = dataclasses.field(repr=False)

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """A graph does not hold them, so this asks the analysis again."""
        return _find_reads(self._launch)


def launch_info(node: Node) -> LaunchInfo | None:
    """What the node launches, or None if it is no launch. It works on the graphs of Dynamo, export and Inductor."""
    if not isinstance(node.target, LaunchOperator):
        return None
    launch = read_launch(node.args[0], node.kwargs)
    description = launch.description
    kernel = description.kernel.resolve()
    passed = description.call_arguments(lambda name, _: launch.operands[name]).by_operand(kernel)
    return LaunchInfo(
        kernel,
        arguments={name: value for name, value in passed.items() if name not in description.options},
        offsets={name: offset for name, offset in launch.offsets.items() if offset != 0},
        writes=frozenset(description.writes),
        results=_results(node, description.writes) if node.target is functional else {},
        has_other_effects=description.has_other_effects,
        _launch=launch,
    )


def _results(node: Node, writes: tuple[str, ...]) -> dict[str, Node]:
    bases = written_bases(node.args[0], node.kwargs)
    users = (each for each in node.users if each.target is operator.getitem)
    return {name: user for user in users for name in bases[user.args[1]].operands if name in writes}


def _find_reads(launch: Launch) -> frozenset[str]:
    description = launch.description
    if (tuning := description.tuning) is not None:
        tuner = tuner_of(launch)
        if any(must_call_hook(tuning, tuner, config) for config in tuner.configs):
            return frozenset(description.tensors)  # a hook may read any of them
    examples = (example_of(launch.operands[name]) for name in description.tensors)
    target = target_for(choose_device(each.device for each in examples if each is not None))
    return covering_accesses((each.map(_any_value) for each in under_each_config(launch)), target).operands(Access.READ)


def _any_value(value: Any) -> Any:
    """What the analysis takes for a node. It is given no symbol, since it would guard on that."""
    if not isinstance(value, Node):
        return value
    example = example_of(value)
    if isinstance(example, float | torch.SymFloat):
        return 1.0
    return Varying(True if isinstance(example, bool | torch.SymBool) else 2)
