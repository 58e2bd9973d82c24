"""Has the workers compile a launch's binary while the rest of the graph is traced and compiled."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from triton.runtime.cache import triton_key
from triton.runtime.driver import driver

from ..analysis.accesses import target_for
from ..analysis.symbolic import specialization_of
from ..caches.timings import was_ever_timed
from ..compat.private import torch_key
from ..description.configs import tuner_of, under_each_config
from ..description.launch import Launch
from ..ops.distances import start_in_bytes
from ..ops.hints import hint_of
from ..parallel.compiler import compile_ahead, has_workers
from ..runtime.batched import is_example
from ..runtime.launcher import extension
from ..runtime.triton_launch import device_of
from .values import example_in_graph


class _DataDependent(Exception):
    """A number comes from a tensor, so which binary will run is not known yet."""


def prepare_for(device: torch.device) -> None:
    """Gets the slow steps of a first launch on this device under way."""
    if device.type == "cuda" and not torch.version.hip and not torch.compiler.is_exporting():
        _start_up()


@functools.cache
def _start_up() -> None:
    """Runs the steps side by side: each takes about half a second in a new process, and none holds the GIL."""
    extension.start_building()
    with ThreadPoolExecutor() as threads:
        for hash_of_library in triton_key, torch_key:
            threads.submit(hash_of_library)
        driver.active  # noqa: B018  # the first use may run the C compiler


def start_compiling(launch: Launch) -> None:
    """Hands the workers the binaries for the sizes and offsets that the graph is about to be called with.

    `launch` holds proxies or fake tensors.
    """
    launch = launch.map(example_in_graph)
    if not _runs_on_gpu(launch) or torch.compiler.is_exporting() or not has_workers():
        return
    if any(map(is_example, launch.operands.values())):  # the rule of vmap may launch another kernel
        return
    try:
        target, launch = target_for(device_of(launch)), launch.map(_specializing_value)
        launches = [launch] if launch.description.tuning is None else _launches_to_time(launch)
        compile_ahead(specialization_of(each, target) for each in launches)
    except (_DataDependent, AssertionError, KeyError, TypeError, ValueError):
        return  # the others are for a config's unknown or wrong option, which its launch will report


def _runs_on_gpu(launch: Launch) -> bool:
    """Only an NVIDIA GPU counts, because AMD's binaries also depend on the size of each allocation."""
    return device_of(launch).type == "cuda" and not torch.version.hip


def _specializing_value(value: Any) -> Any:
    """The value as `specialization_of` takes it: a plain number, and for a tensor the low bits of its address."""
    if isinstance(value, torch.Tensor):
        return _specializing_value(start_in_bytes(value)) % 16
    if isinstance(value, torch.SymFloat):
        return 0.5  # every float gets the same binary
    if isinstance(value, torch.SymInt | torch.SymBool) and value.node.hint is None:
        raise _DataDependent
    return hint_of(value)


def _launches_to_time(launch: Launch) -> Iterator[Launch]:
    """The launch under each config, or nothing if most configs may never be needed.

    Those that turn out to be needed are compiled together when they are timed.
    """
    tuner = tuner_of(launch)
    may_skip = tuner.early_config_prune or tuner.perf_model or tuner.cache or tuner.cache_results
    if may_skip or was_ever_timed(launch.description):
        return
    yield from under_each_config(launch)
