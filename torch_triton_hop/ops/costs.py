"""The costs of a launch op, whose sizes may be symbolic and whose config may not be chosen yet."""

import dataclasses
import logging
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner, Config

from ..analysis.accesses import target_for
from ..analysis.costs import Costs, launch_costs
from ..compat.triton_compiler import UNFIT_CONFIG_ERRORS
from ..description.configs import key_in_graph, key_of, traced_call, tuner_of, under_each_config
from ..description.launch import Launch
from ..description.parameters import Pointer
from ..errors import KernelCompilationError
from ..runtime.triton_launch import device_of, element_type
from ..runtime.tuning import caches_of
from .hints import SYMBOLIC, hint_of
from .hop import LaunchOperator, read_launch

_log = logging.getLogger(__name__)


def node_costs(node: Node) -> Costs | None:
    """None if it is no launch, or if nothing is known."""
    if not isinstance(node.target, LaunchOperator):
        return None
    return op_costs(node.args[0], map_arg(node.kwargs, lambda each: each.meta.get("val")))


def op_costs(description: str, values: Mapping[str, Any]) -> Costs | None:
    """The costs at the sizes that the symbols have now. Adds no guard."""
    return first_costs(_candidates(description, values), lambda launch: launch)


def first_costs(candidates: Iterable[Any], to_launch: Callable[[Any], Launch]) -> Costs | None:
    """The costs of the first candidate that compiles. Never raises, since nothing must fail for an estimate."""
    try:
        for candidate in candidates:
            try:
                launch = to_launch(candidate)
                if any(isinstance(each, SYMBOLIC) and hint_of(each) is None for each in tree_leaves(launch.values())):
                    return None
                return launch_costs(launch.map(hint_of), target_for(device_of(launch)))
            except (*UNFIT_CONFIG_ERRORS, KernelCompilationError):
                continue
    except Exception as error:  # Triton's front end raises many types, and so may a grid function
        _log.debug("The costs of a launch are unknown: %r", error)
    return None


def _candidates(description: str, values: Mapping[str, Any]) -> Iterator[Launch]:
    launch = read_launch(description, values)
    chosen = _chosen(tuner_of(launch), launch.map(hint_of)) if launch.description.tuning else None
    yield from under_each_config(launch, chosen)


def _chosen(tuner: Autotuner, launch: Launch) -> list[Config]:
    """The config for the launch's key, if there is one. The key goes by the user's views, and not by their bases."""
    operands = dict(launch.operands)
    for name, operand in launch.description.operands.items():
        if isinstance(operand, Pointer):
            shape = launch.layouts[name]["shape"] if name in launch.layouts else map(hint_of, operands[name].shape)
            operands[name] = types.SimpleNamespace(dtype=element_type(operand.dtype), shape=[*shape], data_ptr=None)
    key = key_in_graph(key_of(tuner, traced_call(dataclasses.replace(launch, operands=operands), lambda _: None)))
    return [cache[key] for cache in caches_of(tuner, device_of(launch)) if key in cache]
