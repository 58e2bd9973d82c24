"""Makes programmatic dependent launches, with which a kernel's programs are set up while the kernel before it runs."""

import os
from collections.abc import Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V

from ..aoti.binaries import example_value
from ..in_place import Fence
from ..launch_ir import TritonLaunch
from .trial import Trial

VARIABLE = "TRITON_HOP_DEPENDENT_LAUNCH"
_SHORT_BYTES = 16 * 2**20  # a kernel with more takes so long that the gap before it hardly counts
_SHORTEST_RUN = 4


def overlap_launches(nodes: Sequence[BaseSchedulerNode]) -> None:
    """It takes a second binary of each kernel. That pays in a run of short ones, if the host is out of the way."""
    is_forced = (setting := os.environ.get(VARIABLE)) == "1"
    if V.graph.aot_mode or not (is_forced or (config.triton.cudagraphs and setting != "0")):
        return
    kernels = [each.node for each in nodes if not isinstance(each, NopKernelSchedulerNode)]
    # The user's own dependent launch may count on the kernel before it not to release it early.
    if any(isinstance(each, TritonLaunch) and each.launch.description.options.get("launch_pdl") for each in kernels):
        return
    runs: list[list[TritonLaunch]] = [[]]
    for each in kernels:
        if _may_overlap(each) and (is_forced or _is_short(each)):
            runs[-1].append(each)
        elif not isinstance(each, Fence):
            runs.append([])
    for launch in (each for run in runs if len(run) >= (2 if is_forced else _SHORTEST_RUN) for each in run):
        trial = Trial(launch).with_overlap()
        if trial.refusal() is None:
            launch.fuse(launch.launch, trial.fusion, trial.added, ())


def _may_overlap(kernel: Any) -> bool:
    """A kernel that waits for another stream or device must not hold multiprocessors before its time."""
    if not isinstance(kernel, TritonLaunch):
        return False
    description = kernel.launch.description
    is_on_one_gpu = [each.type for each in kernel.devices] == ["cuda"]
    calls_hooks = description.tuning is not None and description.tuning.calls_hooks
    return is_on_one_gpu and not (description.waits or description.signals or calls_hooks)


def _is_short(launch: TritonLaunch) -> bool:
    return sum(example_value(each.get_numel()) * each.get_dtype().itemsize for each in launch.inputs) <= _SHORT_BYTES
