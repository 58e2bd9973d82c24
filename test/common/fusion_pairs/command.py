"""Hunts for pairs whose bits change when they are fused. Run it as `PYTHONPATH=.:test/common python -m fusion_pairs`.

Pair i has the seed `--seed + i`. Each failure is printed as a program; save its text and pass it as `--file` to run it
again. Exits with 1 if bits differ, or if a program raises only with fusion on.
"""

import argparse
import atexit
import collections
import faulthandler
import gc
import logging
import multiprocessing
import random
import re
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

import torch_triton_hop as tth

from . import programs, running
from .pool import KERNELS

_PAIRS_PER_PROCESS = 1000  # the compiler's caches only grow
_SECONDS_UNTIL_HUNG = 900
_KINDS = ("fused", "unfused", "invalid", *running.FAILURES)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="fusion_pairs", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--batch", type=int, help="pairs in a program; by default 32 on a CPU, and 4 on a GPU")
    parser.add_argument("--show", nargs="+", default=[], choices=["fused", "unfused"], help="print these too")
    parser.add_argument("--file", type=Path, help="run this one program, and print the plugin's verdicts")
    options = parser.parse_args()
    options.batch = options.batch or (32 if options.device == "cpu" else 4)  # on a GPU, pairs share no build
    return options


def start_worker():
    warnings.simplefilter("ignore")
    logging.getLogger("torch_triton_hop").propagate = False
    torch.set_num_threads(1)
    tth.install()
    gc.freeze()  # or collections of what the imports made take a tenth of the time
    atexit.register(gc.unfreeze)


def work(seeds, device):
    faulthandler.dump_traceback_later(_SECONDS_UNTIL_HUNG, exit=True)
    return running.judge_pairs([programs.generate(seed, device) for seed in seeds], device)


def outcomes(next_batch, options):
    """Runs the batches in a process of their own, since a stray address may end it or spoil its GPU context."""
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker) as worker:
            for _ in range(_PAIRS_PER_PROCESS // options.batch):
                if (seeds := next_batch()) is None:
                    return
                try:
                    found = worker.submit(work, seeds, options.device).result()
                except BrokenProcessPool:
                    source = programs.source_of([programs.generate(seed, options.device) for seed in seeds])
                    found = [running.Outcome(seeds[0], "crash", "the process died or hung", source)]
                yield from found
                if any(each.kind == "crash" or "CUDA error" in each.detail for each in found):
                    break


def report(outcome):
    comments = f"seed {outcome.seed}: {outcome.kind}\n{outcome.detail}".strip().splitlines()
    print(*(f"# {line}" for line in comments), outcome.source, sep="\n", flush=True)


def hunt(options):
    start, lock, found = time.monotonic(), threading.Lock(), []
    waiting = programs.batches(range(options.seed, options.seed + options.count), options.batch)

    def next_batch():
        with lock:
            return next(waiting, None) if time.monotonic() - start < options.seconds else None

    def job(_):
        for outcome in outcomes(next_batch, options):
            with lock:
                found.append(outcome)
                if outcome.kind in (*running.FAILURES, "invalid", *options.show):
                    report(outcome)

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(job, range(options.jobs)))
    print_reasons(found)
    print_totals(found, options.seed, time.monotonic() - start)
    return any(each.kind in running.FAILURES for each in found)


def print_reasons(found):
    reasons = collections.defaultdict(list)
    for outcome in found:
        if outcome.kind == "unfused":
            reasons[re.sub(r"\d+", "#", re.sub(r"`[^`]*`", "_", outcome.detail))].append(outcome.seed)
    for reason, seeds in sorted(reasons.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds):6} {reason} (seeds {', '.join(map(str, seeds[:3]))})")


def print_totals(found, seed, seconds):
    kinds = collections.Counter(each.kind for each in found)
    tried = collections.Counter(programs.kernel_of(each.seed).name for each in found)
    fused = collections.Counter(programs.kernel_of(each.seed).name for each in found if each.kind == "fused")
    shares = (f"{each.name} {fused[each.name]}/{tried[each.name]}" for each in KERNELS if tried[each.name])
    print("Fused, by kernel:", ", ".join(shares))
    print(f"{len(found)} pairs from seed {seed} in {seconds:.0f} s, {len(found) / seconds:.1f} a second:", end=" ")
    print(", ".join(f"{kinds[kind]} {kind}" for kind in _KINDS), end=". ")
    print(f"{kinds['fused'] / max(len(found), 1):.0%} fused with equal bits.")


def run_file(options):
    with tth.install():
        differences, messages = running.compare(options.file.read_text(), options.device)
    print(*messages, *(f"seed {seed}: {text}" for seed, text in differences.items()), sep="\n")
    print("wrong" if differences else "equal bits")
    return bool(differences)


def main():
    options = parse_arguments()
    sys.exit(run_file(options) if options.file else hunt(options))
