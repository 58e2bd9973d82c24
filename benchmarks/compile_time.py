"""Seconds from calling torch.compile to the first result. Needs a GPU. targets.py includes it.

Each figure has a new process. The imports of Dynamo, Inductor and the plugin are timed apart.
A cold process has empty cache folders for Triton and Inductor; the warm one after it gets those.
"""

import collections
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import chains
import torch
import twenty_kernels
from triton.compiler import ASTSource

import torch_triton_hop as tth


def seconds_to_first_result(fn, *inputs):
    start = time.perf_counter()
    result = torch.compile(fn, fullgraph=True)(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def time_model(mode, folder):
    model, inputs, work = twenty_kernels.load_model(folder), twenty_kernels.inputs(), collections.Counter()
    for owner, name in (ASTSource, "make_ir"), (torch.cuda.Event, "elapsed_time"):  # all tuning takes the second
        _count_calls(owner, name, work)
    torch.cuda.synchronize()
    start = time.perf_counter()
    importlib.import_module("torch._inductor.compile_fx")
    if mode == "plugin":
        tth.install()
    imports = time.perf_counter() - start
    seconds, result = seconds_to_first_result(model, *inputs)
    report = {"seconds": seconds, "imports": imports, "ttir": work["make_ir"], "timings": work["elapsed_time"]}
    return {**report, "result": result[::64].tolist()}


def time_chains():
    """After a first graph has paid for the imports, which would flatter the ratio."""
    tth.install()
    found = {}
    for launches in (2, 100, 1000):
        total, step = torch.zeros(chains.TILE, device="cuda"), torch.ones(chains.TILE, device="cuda")
        torch._dynamo.reset()
        found[launches], _ = seconds_to_first_result(chains.chain("pointers", launches=launches), total, step)
        assert (total == launches).all(), "wrong result"
    return found


def _count_calls(owner, name, counts):
    original = getattr(owner, name)

    @functools.wraps(original)  # stock looks at its signature
    def counted(*args, **kwargs):
        counts[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def _in_new_process(folder, what):
    folders = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    printed = subprocess.check_output([sys.executable, __file__, what, folder], env={**os.environ, **folders})
    return json.loads(printed.splitlines()[-1])


def measure(repeats=3):
    with tempfile.TemporaryDirectory() as folder:
        expected = twenty_kernels.load_model(folder)(*twenty_kernels.inputs())[::64].float().cpu()
    samples = collections.defaultdict(list)
    for mode in ["stock", "plugin"] * repeats:
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                report = _in_new_process(folder, mode)
                torch.testing.assert_close(torch.tensor(report.pop("result")), expected, atol=0.05, rtol=0.02)
                samples[f"{cache} {mode}"].append(report)
    with tempfile.TemporaryDirectory() as folder:
        samples["chains"].append(_in_new_process(folder, "chains"))
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in samples.items()
    }


if __name__ == "__main__":
    what = sys.argv[1] if sys.argv[1:] else None
    print(json.dumps(measure() if what is None else time_chains() if what == "chains" else time_model(*sys.argv[1:])))
