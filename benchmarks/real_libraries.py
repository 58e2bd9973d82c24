"""Do real Triton libraries compile whole, correctly and fast? Forward and backward, against eager.

Needs a CUDA GPU and: liger-kernel==0.8.7 fla-core==0.6.2 cut-cross-entropy==25.1.1 transformers
The openai_* workloads need a Hopper and Triton's own `triton_kernels`, as in vllm/third_party/ of vLLM 0.21.0.

Each workload and capture gets a process. It compiles with fullgraph=True, and if that fails, with graph breaks. A whole
graph is tried at a second length too. Step times and memory peaks are taken last, and the processes take turns.
With --fusion, the device time of each workload in which something is fused is compared with that without fusion.
"""

import argparse
import fnmatch
import importlib.util
import json
import logging
import logging.handlers
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import library_workloads as workloads
import torch
from library_workloads import WORKLOADS, Call
from torch._dynamo.utils import counters
from triton.runtime.autotuner import Autotuner

import torch_triton_hop as tth

TOLERANCE = 3e-2  # the relative L2 error of any one output or gradient, in bfloat16
ROUNDS = 7
HELD_CYCLES = 4 * 10**7  # about 20 ms
CAPTURES = {
    "stock": lambda: None,
    "plugin": lambda: tth.install(),
    "trace_through": lambda: tth.install(trace_through=["fla", "liger_kernel"]),
}


def keep_two_configs():
    """Or tuning would take most of the time."""
    initialize = Autotuner.__init__

    def capped(tuner, *args, **kwargs):
        initialize(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:2]

    capped.__wrapped__ = initialize  # PyTorch's own capture reads this signature
    Autotuner.__init__ = capped


def tensors(value):
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, torch.Tensor)]


def between_other_ops(op, *inputs):
    return [out * 2 for out in tensors(op(*[each.clone() for each in inputs]))]


class Trial:
    def __init__(self, work):
        torch.manual_seed(0)
        self.work, self.model = work, work.build() if work.bare else Call(work.build(), between_other_ops)
        self.model.to(workloads.DEVICE, workloads.DTYPE)

    def _leaves(self, length):
        return [each.requires_grad_(self.work.grad and each.is_floating_point()) for each in self.work.inputs(length)]

    def step(self, fn, length):
        """The outputs, and the gradients of inputs and parameters."""
        torch.manual_seed(length)
        self.model.zero_grad()
        leaves = self._leaves(length)
        outs = tensors(fn(*[each.clone() for each in leaves]))
        kept = [out.detach().clone() for out in outs]  # some backward kernels overwrite them
        if outs := [out for out in outs if out.requires_grad]:
            torch.autograd.backward(outs, [torch.rand_like(out.contiguous()) + 0.5 for out in outs])
        return [*kept, *(each.grad for each in (*leaves, *self.model.parameters()))]

    def check(self, fn, length):
        """The first step tunes and later ones take another path, so two are compared."""
        try:
            first, wanted = self.step(fn, length), self.step(self.model, length)
            errors = [*map(distance, first, wanted), *map(distance, self.step(fn, length), wanted)]
        except Exception as error:
            return {"status": "fail", "error": repr(error)[:200], "trace": traceback.format_exc()[-9000:]}
        return {"status": "ok" if max(errors) < TOLERANCE else "WRONG", "errors": errors}

    def one_round(self, fn):
        """The milliseconds of a step, over ten that follow three, and the most MiB in use meanwhile."""
        leaves = self._leaves(workloads.SEQ)
        self.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        for count in (3, 10):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                self.model.zero_grad()
                out = fn(*[each.clone() for each in leaves])
                out.backward(torch.ones_like(out))
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / count, torch.cuda.max_memory_allocated() / 2**20

    def device_times(self, functions):
        """The best microseconds of a step with each. The GPU is held up first, so that it never waits for the host."""
        leaves, best = self._leaves(workloads.SEQ), [float("inf")] * len(functions)
        for _ in range(5):
            for index, fn in enumerate(functions):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                self.model.zero_grad()
                inputs = [each.clone() for each in leaves]
                torch.cuda._sleep(HELD_CYCLES)
                start.record()
                if outs := [out for out in tensors(fn(*inputs)) if out.requires_grad]:
                    torch.autograd.backward(outs, [torch.ones_like(out) for out in outs])
                end.record()
                end.synchronize()
                best[index] = min(best[index], start.elapsed_time(end) * 1e3)
        return best


def distance(got, wanted):
    got, wanted = (torch.zeros(()) if each is None else each.float() for each in (got, wanted))
    return ((got - wanted).norm() / wanted.norm().clamp_min(1e-20)).nan_to_num(1e9).item()


def fusion_results(trial, compiled, fullgraph, records):
    """Like `results_of`, for a function that has run while the plugin's log went to `records`."""
    verdicts = [each.getMessage() for each in records if each.getMessage().startswith(("Fused", "Not fused"))]
    yield {"verdicts": verdicts}
    if count := sum(each.startswith("Fused") for each in verdicts):
        options = {"epilogue_fusion": False, "prologue_fusion": False}
        unfused = torch.compile(trial.model, fullgraph=fullgraph, options=options)
        yield {"unfused": trial.check(unfused, workloads.SEQ)}
        yield None
        fused_us, unfused_us = trial.device_times([compiled, unfused])
        yield {"fusion": {"status": f"{count},{fused_us:.0f}us,{unfused_us / fused_us:.2f}x"}}


def results_of(name, capture, cold, fusion=False, **options):
    """Yields them as they come, so that a crash keeps the earlier ones. Yields None before each round of timings."""
    work = WORKLOADS[name]
    os.environ.update(work.env)
    trial = Trial(work)
    if not cold:
        yield {"eager": (eager := trial.check(trial.model, workloads.SEQ))}
        if eager["status"] != "ok":
            return
    CAPTURES[capture]()
    log = logging.handlers.BufferingHandler(sys.maxsize)
    if fusion:
        logging.getLogger("torch_triton_hop").addHandler(log)
        logging.getLogger("torch_triton_hop").setLevel(logging.INFO)
    compiled = torch.compile(trial.model, fullgraph=True, **options)
    yield {"whole": (result := trial.check(compiled, workloads.SEQ))}
    if not (is_whole := result["status"] != "fail"):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(trial.model, **options)
        result = trial.check(compiled, workloads.SEQ)
        yield {"with_breaks": result | {"breaks": {text[:900]: n for text, n in counters["graph_break"].items()}}}
    if fusion:
        yield from fusion_results(trial, compiled, is_whole, log.buffer)
        return
    if is_whole and not work.timed:  # dynamic shapes would change the step time
        yield {"other_length": trial.check(compiled, workloads.OTHER_SEQ)}
    if work.timed and result["status"] != "fail":
        yield from step_times(trial, {"eager_step": trial.model, "compiled_step": compiled})


def step_times(trial, functions):
    rounds = {name: [] for name in functions}
    for _ in range(ROUNDS):
        yield None
        for name, fn in functions.items():
            rounds[name].append(trial.one_round(fn))
    for name, found in rounds.items():
        times, peaks = zip(*found, strict=True)
        yield {name: {"ms": round(statistics.median(times), 3), "MiB": round(max(peaks))}}


def work_in_process(name, capture, args, root, parent):
    import torch._inductor.config

    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{root}/{name}-{capture}", TRITON_CACHE_DIR=f"{root}/triton")
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)
    with open(f"{root}/{name}-{capture}.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    keep_two_configs()
    for update in results_of(name, capture, args.cold, args.fusion):
        parent.send(update)
        if update is None:
            parent.recv()
    parent.send({"ended": "normally"})


class Job:
    def __init__(self, name, capture, args, root):
        self.name, self.capture, self.timeout, self.result = name, capture, args.timeout, {}
        self._log = Path(root, f"{name}-{capture}.log")
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(target=work_in_process, args=(name, capture, args, root, theirs))
        self._process.start()
        theirs.close()
        self._collect()

    def take_timings(self):
        if "ended" not in self.result:
            self._pipe.send("go")
            self._collect()

    def _collect(self):
        deadline = time.monotonic() + self.timeout
        while "ended" not in self.result:
            try:
                in_time = self._pipe.poll(max(0, deadline - time.monotonic()))
                update = self._pipe.recv() if in_time else {"ended": "by timeout"}
            except EOFError:
                update = {"ended": "by a crash"}
            if update is None:
                return
            self.result |= update
        self._process.kill()
        self.result["log"] = self._log.read_text(errors="replace")[-4000:] if self._log.exists() else ""
        print(f"{self.name:22} {self.capture:14} {summary(self.result)}", flush=True)


def summary(result):
    words = []
    for stage, each in result.items():
        if stage.endswith("_step"):
            words.append(f"{stage}={each['ms']}ms/{each['MiB']}MiB")
        elif isinstance(each, dict):
            breaks = f"({sum(each['breaks'].values())} breaks)" if "breaks" in each else ""
            words.append(f"{stage}={each['status']}{breaks}")
    return " ".join(words + ([] if result["ended"] == "normally" else [f"ended {result['ended']}"]))


def chosen_jobs(args):
    """`trace_through` changes nothing for a workload that reaches no hidden code."""
    for name, work in WORKLOADS.items():
        for capture in ["trace_through" if work.hidden else "plugin"] if args.fusion else CAPTURES:
            is_wanted = any(fnmatch.fnmatch(f"{name}:{capture}", each) for each in args.only.split(","))
            if not is_wanted or (capture == "trace_through" and not work.hidden):
                continue
            if work.needs and importlib.util.find_spec(work.needs) is None:
                print(f"{name:22} {capture:14} skipped: the package {work.needs} is not installed", flush=True)
            else:
                yield name, capture


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="*", help="globs of workload:capture, with commas between")
    parser.add_argument("--cold", action="store_true", help="compile before anything has run in eager")
    parser.add_argument("--fusion", action="store_true", help="time the plugin's best capture with and without fusion")
    parser.add_argument("--json", type=Path, help="for the errors and the reasons of the graph breaks")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each")
    args = parser.parse_args()
    multiprocessing.set_start_method("spawn")
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(args.jobs) as pool:
        jobs = list(pool.map(lambda each: Job(*each, args, root), chosen_jobs(args)))
        for job in jobs * ROUNDS:
            job.take_timings()
    if args.json:
        args.json.write_text(json.dumps({f"{job.name}:{job.capture}": job.result for job in jobs}, indent=1))


if __name__ == "__main__":
    main()
