"""Microseconds for one decoding step of the server in decoder_model.py. Needs a Hopper GPU, or `--device cpu`.

    python decoder.py [--dynamic] [--pooled] [--batch N] [MODE ...]

Each mode has several processes, since equal ones can differ by half in host time. Each starts with empty caches, and
checks its results before it is timed. They take turns, so that drift hits all alike.
"""

import argparse
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time

import decoder_model as server
import torch

import torch_triton_hop as tth

GRAPHS = {"triton.cudagraphs": True}
MODES = {  # the options of torch.compile
    "eager": None,
    "stock": {},
    "stock, cpp_wrapper": {"cpp_wrapper": True},
    "plugin": {},
    "plugin, cpp_wrapper": {"cpp_wrapper": True},
    "stock, CUDA graphs": GRAPHS,
    "plugin, CUDA graphs": GRAPHS,
    "plugin, CUDA graphs, dependent launches": GRAPHS,
}
ROUNDS, CALLS, SETTLING = 15, 24, 4
HELD_CYCLES = 10**7  # about 5 ms, in which the host queues a whole step


def checked(mode, args):
    """A function that makes one step."""
    on_gpu = args.device == "cuda"
    if mode.startswith("plugin") or not on_gpu:  # on the CPU the plugin also interprets eager launches
        tth.install()
    torch.backends.cuda.matmul.allow_tf32 = True  # for the reference
    sizes = dataclasses.replace(server.Sizes() if on_gpu else server.TINY, pooled=args.pooled)
    batches = [args.batch + 1, args.batch] if args.dynamic else [args.batch]
    model, requests, expected = server.build(sizes, args.device, max(batches))
    step = model if MODES[mode] is None else torch.compile(model, fullgraph=True, options=MODES[mode])
    for batch in batches:
        assert server.check(step, model, sizes, requests, expected, batch) < server.TOLERANCE, "wrong result"
    arguments = requests.arguments(args.batch, sizes.length - 1, sizes.length)
    return lambda: step(*arguments)[0]


def host_times(step):
    """Until the call returns, and until its tokens are on the host."""
    start = time.perf_counter()
    tokens = step()
    returned = time.perf_counter()
    tokens.tolist()
    return (returned - start) * 1e6, (time.perf_counter() - start) * 1e6


def device_time(step):
    """The GPU is held up first, so that it never waits for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HELD_CYCLES)
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def one_round(step, device):
    if device == "cpu":
        return *host_times(step), 0
    host, whole = zip(*[host_times(step) for _ in range(CALLS)][SETTLING:], strict=True)
    return statistics.median(host), statistics.median(whole), statistics.median(device_time(step) for _ in range(3))


@torch.no_grad()
def worker(mode, args, parent):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        if "dependent" in mode:
            os.environ["TRITON_HOP_DEPENDENT_LAUNCH"] = "1"
        try:
            step = checked(mode, args)
        except Exception as error:  # stock cannot do everything
            parent.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
            return
        parent.send(None)
        while parent.recv():
            parent.send(one_round(step, args.device))


def measure(args):
    """By mode: the medians of the host's time, the step's and the device's, or else an error."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for mode in [*(args.modes or MODES)] * args.processes:
        pipe, child = context.Pipe()
        context.Process(target=worker, args=(mode, args, child)).start()
        child.close()
        pipes.append((mode, pipe))
    errors = [pipe.recv() for _, pipe in pipes]
    ready, samples = [each for each, error in zip(pipes, errors, strict=True) if error is None], {}
    for mode, pipe in ready * args.rounds:
        pipe.send(True)
        samples.setdefault(mode, []).append(pipe.recv())
    for _, pipe in ready:
        pipe.send(False)
    medians = {mode: [*map(statistics.median, zip(*found, strict=True))] for mode, found in samples.items()}
    return medians | {mode: error for (mode, _), error in zip(pipes, errors, strict=True) if error is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modes", nargs="*", metavar="MODE", help="; ".join(MODES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--processes", type=int, default=3, help="for each mode")
    parser.add_argument("--dynamic", action="store_true", help="one graph for all batch sizes above 1")
    parser.add_argument("--pooled", action="store_true", help="a layer's keys and values are halves of one tensor")
    print("| Microseconds | Host | Step | Device |\n|---|---|---|---|")
    for mode, found in measure(parser.parse_args()).items():
        print(f"| {mode} | {found if isinstance(found, str) else ' | '.join(f'{each:.0f}' for each in found)} |")


if __name__ == "__main__":
    main()
