"""Makes programmatic dependent launches, with which a kernel's programs are set up while the kernel before it runs."""

import os
from collections.abc import Sequence

from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V

from ..in_place import Fence
from ..launch_ir import TritonLaunch
from .trial import Trial

VARIABLE = "TRITON_HOP_DEPENDENT_LAUNCH"


def overlap_launches(nodes: Sequence[BaseSchedulerNode]) -> None:
    """Marks each launch that has another beside it, on request: it takes a second binary of each kernel."""
    if os.environ.get(VARIABLE) != "1" or V.graph.aot_mode:
        return
    kernels = [each.node for each in nodes if not isinstance(each, NopKernelSchedulerNode)]
    kernels = [each for each in kernels if not isinstance(each, Fence)]
    launches = [each if isinstance(each, TritonLaunch) else None for each in kernels]
    # The user's own dependent launch may count on the kernel before it not to release it early.
    if any(each and each.launch.description.options.get("launch_pdl") for each in launches):
        return
    for before, launch, after in zip([None, *launches], launches, [*launches[1:], None], strict=False):
        if launch and (before or after) and _may_overlap(launch):
            trial = Trial(launch).with_overlap()
            if trial.refusal() is None:
                launch.fuse(launch.launch, trial.fusion, trial.added, ())


def _may_overlap(launch: TritonLaunch) -> bool:
    """A kernel that waits for another stream or device must not hold multiprocessors before its time."""
    description = launch.launch.description
    is_on_one_gpu = [each.type for each in launch.devices] == ["cuda"]
    calls_hooks = description.tuning is not None and description.tuning.calls_hooks
    return is_on_one_gpu and not (description.waits or description.signals or calls_hooks)
