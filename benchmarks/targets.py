"""Measures the plugin against its performance targets, prints the tables, and draws a chart. Needs a Hopper GPU.

    python benchmarks/targets.py [--out FOLDER] [--repeats N] [--from RESULTS.json]

It takes about five minutes on 16 cores, and needs matplotlib: `pip install ".[benchmarks]"`.
"""

import argparse
import functools
import json
import os
from pathlib import Path

import compile_time
import device_time
import launch_overhead
import torch
import triton
from matplotlib.figure import Figure


def measure(repeats, path):
    """Each part is saved as soon as it is there."""
    machine = f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores"
    results = {"machine": f"{machine}, torch {torch.__version__}, Triton {triton.__version__}"}
    compiles = functools.partial(compile_time.measure, repeats)
    for name, part in ("launch", launch_overhead.measure), ("device", device_time.measure), ("compile", compiles):
        results[name] = part()
        path.write_text(json.dumps(results, indent=1))
    return results


def targets(results):
    """What is compared, the figure, and the least and the most that it should be."""
    launch, times, bare = results["launch"], results["compile"], results["launch"]["bare C loop"]

    def over_bare(mode, workload="pointers"):
        return launch[mode][workload]["over_bare"]

    def further_launch(mode, workload="pointers"):
        return launch_overhead.without_the_call(launch[mode], workload) / launch_overhead.without_the_call(bare)

    for workload, faster, slower in ("pointers", 2, 1.2), ("descriptors", 3, 1.25):
        own = over_bare("plugin", workload)
        yield f"Compiled launch, {workload}: stock / plugin", over_bare("stock", workload) / own, faster, None
        yield f"Compiled launch, {workload}: plugin / bare loop", own, None, slower
        yield "The same, without the cost of the call", further_launch("plugin", workload), None, slower
    yield "AOTInductor launch / bare loop", over_bare("plugin, AOTInductor"), None, 1.15
    yield "The same, without the cost of the call", further_launch("plugin, AOTInductor"), None, 1.15
    yield "Eager Triton / `fast_launch`", over_bare("eager Triton") / over_bare("fast_launch"), 2, None
    yield "`fast_launch` / `torch.add(out=)`", over_bare("fast_launch") / over_bare("torch.add(out=)"), None, 1
    for name, found in results["device"].items():
        yield f"Device time of the {name}: plugin / eager", found["plugin"] / found["eager"], None, 1.02
    for cache, faster in ("cold", 1.5), ("warm", 1):
        ratio = times[f"{cache} stock"]["seconds"] / times[f"{cache} plugin"]["seconds"]
        yield f"{cache.title()} compile of 20 kernels: stock / plugin", ratio, faster, None
    yield (
        "Warm compile: TTIR generations and timings",
        times["warm plugin"]["ttir"] + times["warm plugin"]["timings"],
        None,
        0,
    )
    yield "Compile time, 1,000 launches / 100", times["chains"]["1000"] / times["chains"]["100"], None, 12


def target_table(results):
    yield "| Measure | Figure | Target | |\n|---|---|---|---|"
    for name, figure, least, most in targets(results):
        target, is_met = (f"≤ {most}", figure <= most) if least is None else (f"≥ {least}", figure >= least)
        yield f"| {name} | {figure:.3g} | {target} | {'met' if is_met else 'MISSED'} |"


def time_table(results):
    times = results["compile"]
    yield "| Seconds to the first result | stock | plugin |\n|---|---|---|"
    for cache in ("cold", "warm"):
        stock, plugin = (times[f"{cache} {mode}"]["seconds"] for mode in ("stock", "plugin"))
        yield f"| 20 kernels, {cache} | {stock:.1f} | {plugin:.1f} |"
    stock, plugin = (times[f"cold {mode}"]["imports"] for mode in ("stock", "plugin"))
    yield f"| The imports before that | {stock:.1f} | {plugin:.1f} |"
    for launches in ("100", "1000"):
        yield f"| {launches} launches | | {times['chains'][launches]:.1f} |"
    yield "\n| Device µs | eager | plugin |\n|---|---|---|"
    for name, found in results["device"].items():
        yield f"| {name} | {found['eager']:.1f} | {found['plugin']:.1f} |"


def draw(results, path):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    modes = list(results["launch"])[::-1]
    colors = ["tab:blue" if mode.startswith(("plugin", "fast")) else "silver" for mode in modes]
    for axes, workload in zip(figure.subplots(1, 3, sharey=True), launch_overhead.WORKLOADS, strict=False):
        times = [results["launch"][mode].get(workload, {}).get("us", 0) for mode in modes]
        labels = [f"{time:.1f}" if time else "" for time in times]
        axes.bar_label(axes.barh(modes, times, color=colors), labels, padding=2)
        axes.set(title=workload, xlabel="host µs per launch", xlim=(0, 1.15 * max(times)))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(results["machine"])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for results.json and the chart")
    parser.add_argument("--repeats", type=int, default=3, help="of each compile")
    parser.add_argument("--from", dest="earlier", type=Path, help="report these results; needs no GPU")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.earlier.read_text()) if args.earlier else measure(args.repeats, args.out / "results.json")
    for table in (
        [results["machine"]],
        target_table(results),
        launch_overhead.table(results["launch"]),
        time_table(results),
    ):
        print(*table, "", sep="\n")
    draw(results, args.out / "launch_overhead.png")
    print("The chart is", args.out / "launch_overhead.png")


if __name__ == "__main__":
    main()
