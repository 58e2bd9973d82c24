"""Dynamo guards on what a graph's launches were described from: its kernels' globals and its autotuners' configs."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch.fx import GraphModule

from ...description.kernel_id import KernelId, TunerId, same_configs
from ...ops.graph_utils import launches_in

# In a description: the kernel, and each function that is passed as a constexpr.
_NAMED = re.compile(r'"(?:kernel|function)": ("(?:[^"\\]|\\.)*#\w+")')


def guard_kernels(module: GraphModule) -> None:
    descriptions = [launch.description for launch in launches_in(module)]
    if tuners := {(each.tuning.tuner, each.kernel) for each in descriptions if each.tuning is not None}:
        install_guard(Guard(GlobalStateSource(), functools.partial(AUTOTUNER_CONFIGS, tuners=sorted(tuners, key=str))))
    texts = {each.to_text() for each in descriptions}
    names = sorted({json.loads(name) for text in texts for name in _NAMED.findall(text)})
    if names := [name for name in names if KernelId.parse(name).guard()]:
        install_guard(Guard(GlobalStateSource(), functools.partial(KERNEL_GLOBALS, names=names)))


def KERNEL_GLOBALS(builder: Any, guard: Guard, names: Sequence[str]) -> None:
    """Adds the check to a tree of guards. Dynamo's logs and guard filters show this name as the guard's type."""
    for kernel in map(KernelId.parse, names):
        if is_unchanged := kernel.guard():
            summary = f"what the Triton function `{kernel.name}` reads is unchanged"
            builder.guard_manager.root.add_epilogue_lambda_guard(lambda _, test=is_unchanged: test(), [summary], None)


def AUTOTUNER_CONFIGS(builder: Any, guard: Guard, tuners: Sequence[tuple[TunerId, KernelId]]) -> None:
    for tuner, kernel in tuners:
        summary = f"the configs of the autotuner of `{kernel.name}` are unchanged"
        builder.guard_manager.root.add_epilogue_lambda_guard(same_configs(tuner.resolve(kernel)), [summary], None)
