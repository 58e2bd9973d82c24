"""Device microseconds of a kernel and the ops around it: unfused, fused by the plugin, fused by hand, and with stock.

    python benchmarks/fusion.py [--rows NAME ...] [--only compile|time] [--device cpu]

It needs a Hopper GPU. One process for each row first fills the caches on disk. This process then times the rows under
CUDA graphs, alone on the GPU. `--device cpu` only shows that the rows run: it interprets them at tiny sizes.
Exits with 1 if a row fails, or if fusing changes a bit.
"""

import argparse
import contextlib
import functools
import importlib
import logging
import logging.handlers
import statistics
import subprocess
import sys
import time
import traceback

import torch
import torch._inductor.config
import triton
from fusion_workloads import ROWS

from torch_triton_hop.backend import triton_hop

PLUGIN_AND_HAND = ("unfused", "fused", "by hand")
COLUMNS = (*PLUGIN_AND_HAND, "stock")
ROUNDS = 21
FUSION_OFF = {"epilogue_fusion": False, "prologue_fusion": False}
STOCK_OPTION = "epilogue_fusion_user_defined_triton_kernel"
STOCK_FUSES = hasattr(torch._inductor.config, STOCK_OPTION)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--only", choices=["compile", "time"], help="run one of the two phases")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def configure():
    torch._dynamo.config.recompile_limit = len(ROWS) * len(COLUMNS)  # rows share their code
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.autotune_local_cache = False  # or what was timed on a shared GPU would be kept


def variants_of(name, device):
    """With the backend, and not `install()`, all can be alive at once: a CUDA graph does not own its binaries."""
    make, sizes, tiny_sizes = ROWS[name]
    torch.manual_seed(0)
    workload = make(device, *(sizes if device == "cuda" else tiny_sizes))
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    functions = {
        "stock": compiled(workload.program, options={STOCK_OPTION: True} if STOCK_FUSES else None),
        "unfused": compiled(workload.program, backend=triton_hop, options=FUSION_OFF),
        "fused": compiled(workload.program, backend=triton_hop),
        "by hand": workload.by_hand if device == "cuda" else compiled(workload.by_hand, backend=triton_hop),
    }
    return {column: functools.partial(function, *workload.inputs) for column, function in functions.items()}


def fill_caches(options):
    command = [sys.executable, __file__, "--child", "--device", options.device, "--rows"]
    children = {name: subprocess.Popen([*command, name], stderr=subprocess.DEVNULL) for name in options.rows}
    importlib.import_module("torch._inductor.compile_fx")  # seconds that would otherwise come after the wait
    for name, child in children.items():
        if child.wait():
            print(f"{name}: the process that compiles it exited with {child.returncode}")


def run_once(name, device):
    for variant in variants_of(name, device).values():
        with contextlib.suppress(Exception):  # the process that times it meets the same error, and reports it
            variant()


@contextlib.contextmanager
def plugin_log():
    logger, handler = logging.getLogger("torch_triton_hop"), logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Graph:
    """Calls of one variant in a CUDA graph. `result` is that of the last call, so what is checked is what is timed."""

    def __init__(self, variant):
        variant()  # tuning must be over before the recording
        self.calls = 100 if variant().numel() < 2**20 else 10  # enough to hide the graph's own launch
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for _ in range(self.calls - 1):
                variant()
            self.result = variant()

    def microseconds(self):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.graph.replay()  # so that the GPU is busy, and the host ahead of it
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.calls


class Interpreted:
    """Stands in for a graph on the CPU."""

    def __init__(self, variant):
        self.variant, self.result = variant, variant()

    def microseconds(self):
        start = time.perf_counter()
        self.variant()
        return (time.perf_counter() - start) * 1e6


class Row:
    """`runs` has the variants that work, and `notes` the errors of the others and the plugin's verdicts."""

    def __init__(self, name, device):
        self.name, self.device, self.runs, self.notes = name, device, {}, []
        self.variants = variants_of(name, device)

    def prepare(self, column):
        try:
            with plugin_log() as records:
                self.runs[column] = (Graph if self.device == "cuda" else Interpreted)(self.variants[column])
        except Exception as error:
            brief = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            self.notes.append(f"{column} failed: {brief if column == 'stock' else traceback.format_exc()}")
        if column == "fused":
            messages = dict.fromkeys(record.getMessage() for record in records)
            self.notes += [each for each in messages if each.startswith(("Fused", "Not fused"))]


def median_times(runs, rounds):
    """The variants take turns, each time from another one, so that all see the same clocks and heat."""
    columns, samples = list(runs), {column: [] for column in runs}
    for turn in range(rounds):
        first = turn % len(columns)
        for column in columns[first:] + columns[:first]:
            samples[column].append(runs[column].microseconds())
    return {column: statistics.median(times) for column, times in samples.items()}


def differences(runs):
    """For each variant whose bits are not the unfused ones: how they differ."""
    expected, found = runs["unfused"].result, {}
    bits = {1: torch.int8, 2: torch.int16}[expected.element_size()]
    for column, run in runs.items():
        if count := int((run.result.view(bits) != expected.view(bits)).sum()):
            most = (run.result.float() - expected.float()).abs().max()
            found[column] = (
                f"{column} differs from unfused in {count} of {expected.numel()} elements, by up to {most:g}"
            )
    return found


def print_line(name, sizes, cells, fused, bits):
    print(f"{name:22}{sizes:>16}", *(f"{cell:>16}" for cell in cells), f"{fused:>7}{bits:>8}", flush=True)


def time_row(row):
    """Prints the row's line, and returns whether all is right."""
    for column in PLUGIN_AND_HAND:
        row.prepare(column)
    if not row.runs.keys() >= set(PLUGIN_AND_HAND):
        print(f"{row.name} failed", flush=True)
        return False
    times = median_times(row.runs, ROUNDS if row.device == "cuda" else 1)
    differing = differences(row.runs)
    cells = {column: f"{each:.2f} {times['unfused'] / each:5.2f}x" for column, each in times.items()}
    print_line(
        row.name,
        "x".join(map(str, ROWS[row.name][1 if row.device == "cuda" else 2])),
        [cells.get(column, "failed") for column in COLUMNS],
        "yes" if any(note.startswith("Fused") for note in row.notes) else "no",
        "DIFFER" if "fused" in differing else "equal",
    )
    row.notes += differing.values()
    return "fused" not in differing


def time_rows(options):
    where = torch.cuda.get_device_name() if options.device == "cuda" else "The interpreter"
    stock = "has its own fusion on" if STOCK_FUSES else "has no fusion"
    print(f"{where}, torch {torch.__version__}, Triton {triton.__version__}. Stock {stock}. In µs, with the gain.")
    rows = [Row(name, options.device) for name in options.rows]
    for row in rows:
        row.prepare("stock")  # before the backend is first used, since some of its patches stay
    print_line("row", "sizes", COLUMNS, "fused?", "bits")
    verdicts = [time_row(row) for row in rows]
    print(*(f"{row.name}: {note}" for row in rows for note in row.notes), sep="\n")
    return all(verdicts)


def main():
    options, start = parse_arguments(), time.monotonic()
    configure()
    if options.child:
        return run_once(options.rows[0], options.device)
    if options.only != "time":
        fill_caches(options)
        print(f"Compiled in {time.monotonic() - start:.0f} s.", flush=True)
    if options.only != "compile" and not time_rows(options):
        sys.exit(1)


if __name__ == "__main__":
    main()
