"""What is done with a finished graph before its backend sees it."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.source import AttrSource, GetItemSource
from torch.fx import GraphModule, Node

from ...compat.compile_notes import compile_notes
from ...compat.dynamo import end_compilation, in_compiled_autograd, is_exported
from ...compat.features import COMPILED_AUTOGRAD, DDP, PRECOMPILATION, TRAINING
from ...compat.workarounds.autograd_function import read_sizes_from_inputs
from ...errors import MissingHookError, UnsupportedModeError
from ...ops.address_table import address_table
from ...ops.checks.assertions import assert_address, assert_apart
from ...ops.graph_utils import all_nodes, launches_of
from ...ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW, functional, in_place, setting
from ...ops.in_place.effects import MemoryUsage, example_of
from ...ops.in_place.operators import keep
from ...ops.in_place.subgraphs import check_subgraphs
from ...runtime.batched import is_example
from ...runtime.subclasses import inner_tensors
from ...utils.user_code import line_of_node
from ..autograd.shared_gradients import copy_shared_gradients
from ..guards.cudagraph_inputs import note_launched_on
from ..guards.input_memory import guard_memory
from ..guards.kernels import guard_kernels
from ..guards.saved import will_be_saved
from ..tuning.state import check_hooks_change_nothing_traced
from .data_branches import refuse_checks_before_draws
from .scope import enter_scope, launch_may_follow

_log = logging.getLogger(__name__)


def patch_call_user_compiler(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def call_user_compiler(output: Any, module: GraphModule, inputs: Sequence[Any]) -> Any:
        has_guards = not is_exported(output)
        with setting(LAUNCH_MAY_FOLLOW, has_guards and launch_may_follow(output)):
            if (usage := MemoryUsage.of(module)) is None:
                if has_guards and _runs_exported_program(module):
                    _guard_inputs(output, MemoryUsage(module), inputs)
                return original_call(output, module, inputs)
            if usage.total.given:  # as through a triton_op
                enter_scope(output.root_tx)
            check_hooks_change_nothing_traced(output)
            _log_launches(module)
            _check(output, usage)
            if has_guards:
                refuse_checks_before_draws(output, module)
                read_sizes_from_inputs(module)
                copy_shared_gradients(usage)
                _keep_addressed_tensors_alive(usage)
                _guard_inputs(output, usage, inputs)
                guard_kernels(output, module)
            with setting(COMPILING_LAUNCHES, has_guards):
                return original_call(output, module, inputs)

    return call_user_compiler


def _check(output: Any, usage: MemoryUsage) -> None:
    try:
        PRECOMPILATION.require(will_be_saved(output))
        _require_features(usage.module)
        check_subgraphs(usage)
    except (MissingHookError, UnsupportedModeError) as error:
        end_compilation(error)


def _require_features(module: GraphModule) -> None:
    TRAINING.require(any(getattr(example_of(node), "requires_grad", False) for node in module.graph.nodes))
    DDP.require(getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None) is not None)
    COMPILED_AUTOGRAD.require(in_compiled_autograd())


def _log_launches(module: GraphModule) -> None:
    for node in all_nodes(module) if _log.isEnabledFor(logging.INFO) else ():
        for launch in launches_of(node):
            name, writes = launch.description.kernel.short_name, list(launch.description.writes)
            _log.info("Captured `%s`, which writes %s, at %s", name, writes, line_of_node(node))


def _keep_addressed_tensors_alive(usage: MemoryUsage) -> None:
    """A backend that runs the graph as it is frees a tensor after its last use, and an address in memory is none."""
    for subgraph in {each for subgraphs in usage.subgraphs.values() for each in subgraphs}:
        _keep_addressed_tensors_alive(subgraph)
    storers = (node for node in usage.effects if node.target is address_table or _may_store_addresses(node))
    if tensors := list(
        dict.fromkeys(each for node in storers for each in node.all_input_nodes if each in usage.memory)
    ):
        with usage.module.graph.inserting_before(usage.module.graph.output_node()):
            for tensor in tensors:
                usage.module.graph.call_function(keep, ([tensor],))
        usage.module.recompile()


def _may_store_addresses(node: Node) -> bool:
    return any(each.description.may_write_anything for each in launches_of(node))


def _runs_exported_program(module: GraphModule) -> bool:
    """Its checks and its functional launches must see the caller's addresses, and not those of aligned copies."""
    return any(node.target in (assert_address, assert_apart, functional, in_place) for node in all_nodes(module))


def _guard_inputs(output: Any, usage: MemoryUsage, inputs: Sequence[Any]) -> None:
    compile_notes().has_launches = True
    given = dict(zip(usage.module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    # An input is batched if an eager vmap calls this function. Dynamo then takes only its "eager" backend.
    plain = [node for node in usage.inputs if not is_example(example_of(node))]
    origins, total = [_origin(output, node, given) for node in plain], usage.total
    memories = [usage.memory[node] for node in plain]
    changed = {index for index, each in enumerate(memories) if total.changes(each)}
    sees_all = total.uses_addresses or _runs_exported_program(usage.module)
    uncopied = total.given | usage.changed_before_checks  # a copy would be stored back only if no check fails
    launched_on = {index for index, each in enumerate(memories) if each in uncopied or sees_all}
    note_launched_on((plain[index], *origins[index]) for index in sorted(launched_on))
    for node, value in given.items():
        for path, inner in inner_tensors(value):
            source = node.meta["grapharg"].source
            origins.append((source and functools.reduce(AttrSource, path, source), inner))
    guard_memory([source for source, _ in origins], [tensor for _, tensor in origins], changed, launched_on)


def _origin(output: Any, node: Node, given: dict[Node, Any]) -> tuple[Any, Any]:
    """Where the frame has an input, and its value in this call."""
    if node.op == "placeholder":
        return node.meta["grapharg"].source, given[node]
    if node.op == "get_attr":  # a weight that is frozen
        return output.param_name_to_source.get(node.target), operator.attrgetter(node.target)(node.graph.owning_module)
    source, tensors = _origin(output, node.args[0], given)  # compiled autograd's list
    return GetItemSource(source, node.args[1]), tensors[node.args[1]]
