"""Dynamo guards on what a graph's launches were described from: its kernels' globals and its autotuners' configs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch.fx import GraphModule

from ...caches.code_hash import Expected, hash_of_op, hash_of_tuner
from ...caches.store import versions
from ...description.kernel_id import KernelId, TunerId, same_configs
from ...description.launch import kernels_named_in
from ...errors import KernelChangedError, KernelNotFoundError
from ...ops.graph_utils import launches_in, triton_ops_in
from .saved import allow_recompilation, will_be_saved

_Tuners = Sequence[tuple[TunerId, KernelId]]


def guard_kernels(output: Any, module: GraphModule) -> None:
    descriptions = [launch.description for launch in launches_in(module)]
    tuners = sorted({(each.tuning.tuner, each.kernel) for each in descriptions if each.tuning is not None}, key=str)
    kernels = kernels_named_in({each.to_text() for each in descriptions})
    if will_be_saved(output) and ((ops := triton_ops_in(module)) or kernels):
        hashes = [Expected.now(versions), *(Expected.now(hash_of_op, each) for each in sorted(ops))]
        hashes += [Expected.now(hash_of_tuner, *each) for each in tuners]
        return _install(SAVED_LAUNCHES, hashes=hashes, kernels=kernels, tuners=tuners)
    if tuners:
        _install(AUTOTUNER_CONFIGS, tuners=tuners)
    if kernels := [each for each in kernels if each.guard()]:
        _install(KERNEL_GLOBALS, kernels=kernels)


def _install(create: Callable[..., None], **data: Any) -> None:
    install_guard(Guard(GlobalStateSource(), functools.partial(create, **data)))


def SAVED_LAUNCHES(
    builder: Any, guard: Guard, hashes: Sequence[Expected], kernels: Sequence[KernelId], tuners: _Tuners
) -> None:
    """The two guards below, for a process that may have other kernels than the one that traced the graph."""

    @functools.cache  # at the first call, since the guards before it register the kernels that cannot be imported
    def tests() -> list[Callable[[], bool]] | None:
        with contextlib.suppress(KernelChangedError, KernelNotFoundError):
            if all(each.holds() for each in hashes) and all(each.resolve() is not None for each in kernels):
                configs = [same_configs(tuner.resolve(kernel)) for tuner, kernel in tuners]
                return [*configs, *filter(None, (each.guard() for each in kernels))]
        return None

    def check(_: Any) -> bool:
        return (found := tests()) is not None and all(test() for test in found)

    names = ", ".join(f"`{each.module}:{each.name}`" for each in kernels)
    summary = f"{names} can be found, and they, their autotuners, their ops and torch_triton_hop are unchanged"
    summary += ", and no hook or op reads a file"
    builder.guard_manager.root.add_epilogue_lambda_guard(check, [summary], None)
    allow_recompilation(builder)


def KERNEL_GLOBALS(builder: Any, guard: Guard, kernels: Sequence[KernelId]) -> None:
    """Adds the check to a tree of guards. Dynamo's logs and guard filters show this name as the guard's type."""
    for kernel in kernels:
        if is_unchanged := kernel.guard():
            summary = f"what the Triton function `{kernel.name}` reads is unchanged"
            builder.guard_manager.root.add_epilogue_lambda_guard(is_unchanged, [summary], None)


def AUTOTUNER_CONFIGS(builder: Any, guard: Guard, tuners: _Tuners) -> None:
    for tuner, kernel in tuners:
        summary = f"the configs of the autotuner of `{kernel.name}` are unchanged"
        builder.guard_manager.root.add_epilogue_lambda_guard(same_configs(tuner.resolve(kernel)), [summary], None)
