"""Hunts for programs that come out differently compiled. Run it as `PYTHONPATH=.:test/common python -m fuzz`.

Program i has the seed `--seed + i`. Each failure is shrunk and printed; save its text and pass it as `--file` to run it
again. Exits with 1 if a result is wrong, or if anything but a named error of the plugin is raised.
"""

import argparse
import atexit
import collections
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
import torch._inductor.config

import torch_triton_hop as tth

from . import programs, running

_PROGRAMS_PER_PROCESS = 250  # the compiler's caches only grow
_SECONDS_UNTIL_HUNG = 900


def parse_arguments():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=40, help="the most compilations to spend on a failure")
    parser.add_argument("--without", nargs="+", default=[], choices=programs.FEATURES)
    parser.add_argument("--show", nargs="+", default=[], choices=["ok", "refused", "upstream"], help="print these too")
    parser.add_argument("--file", type=Path, help="run this one program, with PyTorch's own messages")
    return parser.parse_args()


def start_worker():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    tth.install()
    gc.freeze()  # or collections of what the imports made take a tenth of the time
    atexit.register(gc.unfreeze)


def work(seed, options):
    faulthandler.dump_traceback_later(_SECONDS_UNTIL_HUNG, exit=True)
    features = [each for each in programs.FEATURES if each not in options.without]
    return running.hunt_one(seed, options.backend, options.device, features, options.shrink)


def outcomes(seeds, options):
    """Runs the seeds in a process of their own, since a stray address may end it or spoil its GPU context."""
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker) as worker:
            for _ in range(_PROGRAMS_PER_PROCESS):
                if (seed := next(seeds, None)) is None:
                    return
                try:
                    outcome = worker.submit(work, seed, options).result()
                except BrokenProcessPool:
                    outcome = running.Outcome("crash", "the process died or hung")
                yield seed, outcome
                if outcome.kind == "crash" or "CUDA" in outcome.detail:
                    break


def report(seed, outcome):
    comments = f"seed {seed}: {outcome.kind}: {outcome.cause}\n{outcome.detail}".strip().splitlines()
    print(*(f"# {line}" for line in comments), outcome.source, sep="\n", flush=True)


def hunt(options):
    start, lock, found = time.monotonic(), threading.Lock(), collections.defaultdict(list)
    waiting = iter(range(options.seed, options.seed + options.count))

    def job(_):
        for seed, outcome in outcomes(
            itertools.takewhile(lambda _: time.monotonic() - start < options.seconds, waiting), options
        ):
            with lock:
                found[outcome.kind, "" if outcome.kind == "wrong" else outcome.cause].append(seed)
                if outcome.kind in (*running.FAILURES, *options.show):
                    report(seed, outcome)

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(job, range(options.jobs)))
    totals = collections.Counter(kind for (kind, _), seeds in found.items() for _ in seeds)
    for (kind, cause), seeds in sorted(found.items()):
        print(f"{len(seeds):6} {kind:8} {cause} (seeds {', '.join(map(str, seeds[:5]))})")
    counts = ", ".join(f"{totals[kind]} {kind}" for kind in ("ok", "refused", "upstream", *running.FAILURES))
    print(f"{totals.total()} programs from seed {options.seed} in {time.monotonic() - start:.0f} s: {counts}")
    return any(totals[kind] for kind in running.FAILURES)


def run_file(options):
    with tth.install():
        outcome = running.judge(options.file.read_text(), options.backend, options.device)
    print(outcome.kind, outcome.cause, outcome.detail, sep="\n")
    return outcome.kind in running.FAILURES


def main():
    options = parse_arguments()
    sys.exit(run_file(options) if options.file else hunt(options))
