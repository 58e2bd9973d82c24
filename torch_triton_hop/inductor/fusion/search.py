"""Finds the pointwise kernels beside each launch, once Inductor has fused its own, and has the launch take them over.

Inductor rounds only where one of its kernels stores. So a kernel is fused as a whole or not at all.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch._inductor import config, ir
from torch._inductor.scheduler import BaseSchedulerNode, FusedSchedulerNode, NopKernelSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V

from ...compat.triton_compiler import sharing_ttir
from ...compat.workarounds.inductor import has_streams_or_pools
from ...description.fusion import Rule
from ...description.source_hash import SourceHash
from ...runtime.launcher.call_site import has_gpu
from ...utils import events
from ..launch_ir import TritonLaunch
from .arithmetic import Refused
from .loop_bodies import Operands
from .overlap import overlap_launches
from .rules import RuleMaker, constant_in, label_of, operands_on
from .schedule import Schedule
from .trial import Trial

_log = logging.getLogger(__name__)


def patch_merge_loops(original_merge_loops: Callable[[Any], None]) -> Callable[[Any], None]:
    """It is the first step after Inductor's own fusion. The later ones reorder the nodes and plan their memory."""

    def merge_loops(scheduler: Any) -> None:
        original_merge_loops(scheduler)
        launches = [node for node in scheduler.nodes if isinstance(node.node, TritonLaunch)]
        if launches and not V.graph.fx_wrapper and not has_streams_or_pools(scheduler):
            with sharing_ttir():  # between a trial and the worker's job
                _fuse_all(Schedule(scheduler), launches)
                overlap_launches(scheduler.nodes)
                for node in launches:
                    Trial(node.node).compile_ahead()

    return merge_loops


def _fuse_all(schedule: Schedule, launches: Sequence[BaseSchedulerNode]) -> None:
    """Epilogues come first: they never compute an element twice. What reads two launches joins the later one."""
    for node in reversed(launches) if config.epilogue_fusion else ():
        for output in node.node.mutation_outputs:
            _Neighbours(schedule, node).fuse_epilogue(output)
    for node in launches if config.prologue_fusion else ():
        for producer in dict.fromkeys(schedule.producer(each.name) for each in node.unmet_dependencies):
            _Neighbours(schedule, node).fuse_prologue(producer)
    schedule.finish()


class _Neighbours:
    """Tries to fuse one neighbour into a launch."""

    def __init__(self, schedule: Schedule, node: BaseSchedulerNode) -> None:
        self._schedule, self._node, self._ir = schedule, node, node.node
        self._launch, self._operands = self._ir.launch, Operands(self._ir.added)

    def fuse_epilogue(self, output: ir.MutationOutput) -> None:
        raw = V.graph.get_buffer(output.get_mutation_names()[0])
        operands = operands_on(self._launch, raw)
        for user in filter(_is_generated, self._schedule.users(output.get_name()) if operands else ()):
            label = label_of(user.get_nodes(), operands[0], is_epilogue=True)
            if self._attempt(label, functools.partial(self._plan_epilogue, raw, output.get_name(), user)):
                return

    def fuse_prologue(self, producer: Any) -> None:
        buffers = [each.node for each in producer.get_outputs()] if _is_generated(producer) else []
        operands = [name for buffer in buffers for name in operands_on(self._launch, buffer)]
        if operands and set(operands).isdisjoint(self._launch.description.writes):
            label = label_of(producer.get_nodes(), operands[0], is_epilogue=False)
            self._attempt(label, functools.partial(self._plan_prologue, producer))

    def _attempt(self, label: str, plan: Callable[[], Callable[[], None]]) -> bool:
        """`plan` changes nothing, and returns the function that makes the change."""
        try:
            commit = plan()
        except Refused as refusal:
            reason = str(refusal)
        except Exception as error:  # fusion must never fail a compilation
            _log.debug("Error while fusing %s", label, exc_info=True)
            reason = f"its code could not be written ({type(error).__name__})"
        else:
            commit()
            return True
        self._ir.refusals.append(verdict := events.fusion_verdict(label, reason))
        events.log_fusions(_log, self._launch.description, [verdict])
        self._operands = Operands(self._ir.added)
        return False

    def _plan_epilogue(self, raw: ir.Buffer, written: str, user: BaseSchedulerNode) -> Callable[[], None]:
        schedule, nodes = self._schedule, self._pointwise_nodes(user)
        producer = schedule.producer(raw.get_name())
        start = constant_in(producer)
        is_new = start is not None or isinstance(producer, NopKernelSchedulerNode)
        if not is_new or schedule.users(raw.get_name()) != [self._node]:
            raise Refused("the kernel updates a tensor that has other values; let it write a new `torch.empty` one")
        if not (schedule.can_merge(self._node, user) and schedule.can_merge(producer, self._node)):
            raise Refused("it needs something that is computed from the kernel's result")
        if any(each.name != written and each.name in self._node.outputs_by_name for each in user.read_writes.reads):
            raise Refused("it reads another tensor that the kernel writes")  # or that a fused op writes
        results, inner = self._split_outputs(user)
        keeps_raw = schedule.users(written) != [user]
        rule = RuleMaker(self._launch, raw, nodes, self._operands).epilogue(results, keeps_raw, start)
        in_its_place = raw if keeps_raw else self._operands.values[rule.carried] if rule.carried else results[0]
        apply = self._tried([rule], in_its_place, nodes)

        def commit() -> None:
            apply()
            if not keeps_raw:
                schedule.merge(self._node, producer, [raw.get_name()])
            schedule.merge(self._node, user, inner)

        return commit

    def _plan_prologue(self, producer: BaseSchedulerNode) -> Callable[[], None]:
        schedule, nodes = self._schedule, self._pointwise_nodes(producer)
        raws, inner = self._split_outputs(producer)
        if any(set(schedule.users(each.get_name())) - {producer} != {self._node} for each in raws):
            raise Refused("something else needs its result too, or Inductor computes more in the same kernel")
        read = {each.get_name() for each in self._ir.added.values() if isinstance(each, ir.IRNode)}
        if any(each.get_name() in read for each in raws):
            raise Refused("the ops that are fused already need its result too")
        operands = {name for each in raws for name in operands_on(self._launch, each)}
        if not operands.isdisjoint(self._launch.description.writes) or not schedule.can_merge(producer, self._node):
            raise Refused("what it reads or writes is overwritten before the launch ends")
        rules = [RuleMaker(self._launch, each, nodes, self._operands).prologue() for each in raws]
        apply = self._tried(rules, self._stand_in(), nodes)

        def commit() -> None:
            apply()
            schedule.merge(self._node, producer, [*inner, *(each.get_name() for each in raws)])

        return commit

    def _stand_in(self) -> Any:
        """A tensor of the launch with an address that a descriptor accepts, though nothing is loaded through that."""
        written = [self._launch.operands[name] for name in self._launch.description.writes]
        own = [each for each in written if self._schedule.producer(each.get_name()) and each.get_layout().offset == 0]
        source = SourceHash(self._launch.description.kernel.resolve())
        if not own and (self._launch.descriptors or source.mentions("make_tensor_descriptor")):
            raise Refused("the launch has descriptors, and writes only inputs of the graph")
        return (own or written)[0]

    def _pointwise_nodes(self, node: BaseSchedulerNode) -> Sequence[SchedulerNode]:
        description, device = self._launch.description, node.get_device()
        if self._ir.is_ordered or description.has_other_effects:
            raise Refused("the launch works in place on memory that other code can see, or has other effects")
        if description.tuning is not None and description.tuning.calls_hooks:
            raise Refused("a config's pre_hook must be given the real tensors")
        if self._ir.devices != {device} or device.type not in ("cpu", "cuda") or torch.version.hip:
            raise Refused("the tensors are not all on the CPU, or on one NVIDIA GPU")
        if device.type == "cpu" and has_gpu():  # it runs on the GPU just if all that it is given is pinned
            raise Refused("the tensors are on the CPU, where they may be pinned for the GPU")
        if node.is_reduction() or not all(type(each.node.data) is ir.Pointwise for each in node.get_nodes()):
            raise Refused("Inductor computes it in one kernel with a reduction, a scan or a scatter")
        if any(type(each.node.get_layout()) is not ir.FixedLayout for each in node.get_nodes()):
            raise Refused("it writes into a part of another tensor, or into an input of the graph")
        return node.get_nodes()

    def _split_outputs(self, node: BaseSchedulerNode) -> tuple[list[ir.Buffer], list[str]]:
        """The buffers that something else needs, and the names of the others."""
        is_inner = {each: set(self._schedule.users(each.get_name())) <= {node} for each in node.get_outputs()}
        inner = [each.get_name() for each in is_inner if is_inner[each]]
        return [each.node for each in is_inner if not is_inner[each]], inner

    def _tried(self, rules: Sequence[Rule], in_its_place: Any, nodes: Sequence[SchedulerNode]) -> Callable[[], None]:
        """Raises Refused unless the kernel compiles with the rules. Returns what gives them to the launch."""
        moved = {operand: in_its_place for rule in rules for operand in rule.starts}
        launch = self._launch.with_operands(moved)
        trial = Trial(self._ir).with_rules(launch, rules, self._operands.values)
        if reason := trial.refusal():
            raise Refused(reason)
        return functools.partial(self._ir.fuse, launch, trial.fusion, trial.added, [each.node for each in nodes])


def _is_generated(node: Any) -> TypeGuard[BaseSchedulerNode]:
    """Whether Inductor generates a kernel of loops for it."""
    is_plain = type(node) in (SchedulerNode, FusedSchedulerNode)
    return is_plain and all(isinstance(each.node, ir.ComputedBuffer) for each in node.get_nodes())
