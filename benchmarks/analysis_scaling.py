"""Time of the analysis on an unrolled binary search, at one size and at ten times that. Needs no GPU.

Each address depends on the last by several routes, which defeats an analysis that walks every path.
"""

import statistics
import time

import torch
import triton
import triton.language as tl
from triton.runtime.jit import MockTensor

from torch_triton_hop.analysis.points_to import find_effects
from torch_triton_hop.analysis.ttir import read_module
from torch_triton_hop.compat.triton_compiler import HOPPER, specialize


@triton.jit
def search_kernel(keys, table, dst, STEPS: tl.constexpr):
    i = tl.arange(0, 128)
    key, low = tl.load(keys + i), tl.zeros([128], tl.int32)
    for step in tl.static_range(STEPS):
        probe = low + (STEPS - step)
        low = tl.where(tl.load(table + probe) <= key, probe, low)
    tl.store(dst + i, low)


def milliseconds(work):
    times = []
    for _ in range(9):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure(steps):
    specialization = specialize(search_kernel, [MockTensor(torch.float32)] * 3, {"STEPS": steps}, HOPPER)
    ttir = specialization.generate_ttir()
    size = sum(1 for function in read_module(ttir).functions.values() for _ in function.walk())
    generation = milliseconds(specialization.generate_ttir)
    analysis = milliseconds(lambda: find_effects(read_module(ttir), range(3)))
    print(f"{steps:6}{size:12}{generation:14.1f}{analysis:14.1f}")


if __name__ == "__main__":
    print(f"Triton {triton.__version__}\n steps  operations   TTIR in ms   analysis ms")
    for steps in (14, 140, 1400):
        measure(steps)
