"""The first and the later calls of a one-kernel function: eager Triton with a warm cache, and a sticky cache.

Each first call has a new process. Needs a Hopper GPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

CALLS, ROUNDS = 300, 41
MODES = {"fallback": "eager", "runtime": "sticky"}


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def add_tiles_kernel(x, y, out):
    at = [tl.program_id(0) * 16, 0]
    out.store(at, x.load(at) + y.load(at))


def pointers(x, y):
    out, n = torch.empty_like(x), x.numel()
    add_kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out


def descriptors(x, y):
    out = torch.empty_like(x)
    add_tiles_kernel[(triton.cdiv(x.shape[0], 16),)](*[TensorDescriptor.from_tensor(t, [16, 64]) for t in (x, y, out)])
    return out


class Module(torch.nn.Module):
    def __init__(self, y):
        super().__init__()
        self.register_buffer("y", y)

    def forward(self, x):
        return pointers(x, self.y)


def functions(workload):
    """The function or module, its arguments, its result, and what makes a decorated twin of it."""
    x, y = (torch.randn(64, 64, device="cuda") for _ in range(2))
    if workload != "module":
        return globals()[workload], (x, y), x + y, lambda decorator: decorator(globals()[workload])
    cached = type("Module", (Module,), {})

    def decorate(decorator):
        cached.forward = decorator(Module.forward)
        return cached(y)

    return Module(y), (x,), x + y, decorate


def measure(workload, directory):
    """The first call's time includes the decorator's imports. For later calls, the two take turns in one process."""
    eager, args, expected, decorate = functions(workload)
    is_eager = os.environ["TORCH_COMPILE_STICKY_CACHE"] == "fallback"
    torch.cuda.synchronize()
    start = time.perf_counter()
    function = eager if is_eager else decorate(tth.sticky_cache(workload, directory))
    result = function(*args)
    torch.cuda.synchronize()
    report = {"first": time.perf_counter() - start}
    report["compilers"] = [name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules]
    assert torch.equal(result, expected)
    if not is_eager:
        rounds = [[time_calls(each, args) for each in (eager, function)] for _ in range(ROUNDS)]
        report["later"] = dict(zip(MODES, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(json.dumps(report))


def time_calls(function, args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*args)
    return (time.perf_counter() - start) / CALLS


def start(workload, mode, directory):
    command = [sys.executable, __file__, "--measure", workload, "--directory", directory]
    return subprocess.Popen(command, env={**os.environ, "TORCH_COMPILE_STICKY_CACHE": mode}, stdout=subprocess.PIPE)


def finish(process):
    printed, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(printed)


def compare(directory, processes):
    workloads = "pointers", "descriptors", "module"
    for process in [start(each, mode, directory) for each in workloads for mode in ("auto", "fallback")]:
        finish(process)  # fills both caches
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians of {processes} processes")
    print(f"{'':24}{'first call, ms':>16}{'later calls, us':>18}  compilers imported")
    for workload in workloads:
        runs = [{mode: finish(start(workload, mode, directory)) for mode in MODES} for _ in range(processes)]
        for mode, label in MODES.items():
            first = statistics.median(run[mode]["first"] for run in runs)
            later = statistics.median(run["runtime"]["later"][mode] for run in runs)
            compilers = sorted({name for run in runs for name in run[mode]["compilers"]})
            print(f"{workload:14}{label:10}{first * 1e3:16.0f}{later * 1e6:18.1f}  {', '.join(compilers) or 'none'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--directory", help="keep the artifacts here")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.directory)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options.directory or scratch, options.processes)
