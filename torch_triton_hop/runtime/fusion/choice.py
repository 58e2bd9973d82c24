"""Decides for a launch on real tensors whether it runs fused: by the checks, and then by the clock."""

import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...analysis.accesses import Accesses, target_for
from ...analysis.op_effects import Access
from ...analysis.symbolic import launch_accesses, specialization_of
from ...caches.binaries import Entry
from ...caches.settings import keeps_timings
from ...caches.store import Store
from ...compat import private
from ...description.fusion import Fusion
from ...description.launch import Launch
from ..launch_hooks import has_hooks
from ..launcher.dispatch_cache import remember
from ..triton_launch import device_of
from .kernels import plain, wrapped
from .verdict import Binaries, PassingReason, check_source, never_raising

# While no tensor is this large, a launch less saves more than a worse kernel can cost, unless that loops.
_LARGE_BYTES = 2**20
_ROUNDS, _CALLS = 7, 3
_HEAD_START = 400_000  # cycles of the GPU, in which the host queues the calls
_TOLERANCE = 1.005  # a tie goes to the fused form, which needs less memory
_STEADY = 1.1  # the most that the median round may take, against the best

_store = Store("fusions")
_known: dict[str, str | None] = {}

# Makes the functions that run a launch fused and unfused.
Contest = Callable[[], Sequence[Callable[[], None]]]


class NeedsTiming(BaseException):
    """It is no Exception, because that would be taken for a reason not to fuse."""


class _Verdict(NamedTuple):
    refusal: str | None
    lasts: bool = True  # else it serves this process, and the next one decides again


@never_raising
def why_not_fused(launch: Launch, fusion: Fusion, contest: Contest | None) -> str | None:
    """Raises NeedsTiming if it cannot tell without a contest. That overwrites what the launch writes."""
    device = device_of(launch)
    numbers = _as_numbers(launch, fusion)
    if device.type != "cuda":
        return check_source(numbers, fusion, target_for(device))
    with torch.cuda.device(device):
        target, gpu = target_for(device), torch.cuda.get_device_properties(device)
        size = max(each.nbytes for each in launch.operands.values() if isinstance(each, torch.Tensor))
        binary = Entry.of(specialization_of(wrapped(numbers, fusion), target))
        key = repr((binary.hash, gpu.name, max(size, _LARGE_BYTES // 2).bit_length(), _sharing(launch)))
        if key not in _known:
            if (stored := _store.get(key) if keeps_timings() else None) is None:
                refusal = check_source(numbers, fusion, target)
                verdict = _Verdict(refusal) if refusal else _judge(launch, fusion, gpu, size, contest)
                stored = [verdict.refusal]
                if keeps_timings() and verdict.lasts and not isinstance(refusal, PassingReason):
                    _store.put(key, stored)
            remember(_known, key, stored[0])
        return _known[key]


def _sharing(launch: Launch) -> list[int]:
    """Which tensors share a storage. That decides whether the launch can be timed."""
    storages = [each.untyped_storage().data_ptr() for each in launch.operands.values() if torch.is_tensor(each)]
    return [storages.index(each) for each in storages]


def _as_numbers(launch: Launch, fusion: Fusion) -> Launch:
    numbers = launch.map(lambda value: value.data_ptr() % 16 if isinstance(value, torch.Tensor) else value)
    missing = (operand for rule in fusion.rules if not rule.keeps_raw for operand in rule.starts)
    return numbers.with_operands(dict.fromkeys(missing, 0))


def _judge(launch: Launch, fusion: Fusion, gpu: Any, size: int, contest: Contest | None) -> _Verdict:
    if not fusion.rules:  # a dependent launch adds two instructions, and changes no layout
        return _Verdict(None)
    target, numbers = target_for(device_of(launch)), _as_numbers(launch, fusion)
    binaries = Binaries.of(numbers, fusion, target)
    if reason := binaries.why_unfit(gpu.shared_memory_per_block_optin):
        return _Verdict(reason)
    if size < _LARGE_BYTES and not binaries.has_loop:
        return _Verdict(None)
    if not _can_repeat(launch, fusion, launch_accesses(plain(numbers), target)):
        return _Verdict(binaries.why_doubtful(numbers, fusion, gpu.shared_memory_per_block_optin))
    if contest is None:
        raise NeedsTiming
    return _by_the_clock(contest)


def _by_the_clock(contest: Contest) -> _Verdict:
    try:
        rounds = _microseconds(contest())
    except torch.OutOfMemoryError:  # for the raw tensors, which only the unfused form needs
        return _Verdict(None, lasts=False)
    fused, unfused = map(min, rounds)
    refusal = f"it is slower: {fused:.1f} us against {unfused:.1f}" if fused > unfused * _TOLERANCE else None
    is_steady = all(statistics.median(each) <= min(each) * _STEADY for each in rounds)  # else others use the GPU
    return _Verdict(refusal, lasts=is_steady and not _are_launches_slowed())


def _are_launches_slowed() -> bool:
    """By a profiler or a debugging aid, which would favor the form with fewer launches."""
    return has_hooks() or private.is_profiler_enabled() or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def _can_repeat(launch: Launch, fusion: Fusion, accesses: Accesses) -> bool:
    """Whether it reads nothing that it writes."""
    fused = {operand for rule in fusion.rules for operand in rule.starts}
    read, written = (
        {launch.operands[name].untyped_storage().data_ptr() for name in accesses.operands(access) - fused}
        for access in (Access.READ, Access.WRITE)
    )
    return read.isdisjoint(written)


def _microseconds(functions: Sequence[Callable[[], None]]) -> list[list[float]]:
    """The times of each, by rounds. They take turns, so that all see the same clocks."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(_ROUNDS):
        for index, function in enumerate(functions):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            private.keep_gpu_busy(_HEAD_START)
            function()
            start.record()
            for _ in range(_CALLS):
                function()
            end.record()
            end.synchronize()
            times[index].append(start.elapsed_time(end) * 1000 / _CALLS)
    return times
