"""`saved_program.py save|load FOLDER` prints, as JSON, how each way of precompiling serves each function.

With EDITED=1, each function depends on one thing that differs.
"""

import functools
import json
import os
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor import CompiledArtifact, standalone_compile
from torch.library import triton_op, wrap_triton
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EDITED = int(os.environ.get("EDITED", "0"))
GAIN = tl.constexpr(2 + EDITED)


@triton.jit
def gained(value):
    return value * GAIN


@triton.jit
def apply(x, out, F: tl.constexpr):
    tl.store(out + tl.arange(0, 64), F(tl.load(x + tl.arange(0, 64))))


@triton.jit
def times(x, out, K: tl.constexpr):
    tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * K)


@triton.jit
def copy_tile(source, target, UNUSED: tl.constexpr):
    target.store([0], source.load([0]))


@triton.jit
def copy_to_address(x, address):
    tl.store(address.to(tl.pointer_type(tl.float32)) + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)))


def make_kernel(factor):
    FACTOR = tl.constexpr(factor)

    @triton.jit
    def scale(x, out):
        tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * FACTOR)

    return scale


def guess(extra=EDITED):
    return triton.cdiv(4, 2) + extra


def set_tiles(arguments):
    arguments["source"].block_shape = arguments["target"].block_shape = [64 >> EDITED]


tuned = triton.autotune([triton.Config({"K": 2 + EDITED}, num_warps=each) for each in (1, 2)], [])(times)
only = tth.fast_launch(triton.autotune([triton.Config({"K": 2 + EDITED})], [])(times))
tiled = triton.autotune([triton.Config({"UNUSED": each}, pre_hook=set_tiles) for each in (1, 2)], [])(copy_tile)
guessed = triton.heuristics({"K": lambda arguments: guess()})(times)
KERNELS = [make_kernel(2), make_kernel(3)]
picked = KERNELS[EDITED]


def launch(kernel, x, **constants):
    out = torch.empty_like(x)
    kernel[(1,)](x, out, **constants)
    return out


@triton_op("saved::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return launch(wrap_triton(times), x, K=2)


scaled.register_autograd(lambda ctx, gradient: launch(wrap_triton(tuned), gradient))


@functools.cache
def looked_up():
    return int(os.environ.get("EDITED", "0"))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(times, x, K=2)

    @staticmethod
    def backward(ctx, gradient):
        return launch(apply, gradient, F=gained)


def allocate(size, alignment, stream):
    return torch.empty(size, dtype=torch.int8, device=DEVICE)


def helper(x):
    return launch(apply, x, F=gained)


def configs(x):
    return launch(tuned, x)


def one_config(x):
    return launch(only, x)


def heuristic(x):
    return launch(guessed, x)


def closure(x):
    return launch(picked, x)


def hook(x):
    out = launch(times, x, K=0)
    tiled[(1,)](TensorDescriptor.from_tensor(x, [8]), TensorDescriptor.from_tensor(out, [8]))
    return out


def lookup(x):
    triton.set_allocator(allocate)
    return launch(times, x, K=looked_up() + 2 + 0 * torch.cuda.device_count())


def graph_break(x):
    out, kernel = launch(times, x, K=0), picked
    address = out.data_ptr()
    torch._dynamo.graph_break()
    copy_to_address[(1,)](launch(kernel, x), address)
    return out


def function_backward(x):
    return Twice.apply(x)


def op_backward(x):
    return scaled(x)


AHEAD_OF_TIME = [helper, configs, closure, hook, op_backward]
FUNCTIONS = [*AHEAD_OF_TIME, one_config, heuristic, lookup, graph_break, function_backward]


def example(function):
    return torch.arange(64.0, device=DEVICE).requires_grad_("backward" in function.__name__)


def results(function, called):
    y = called(x := example(function))
    return [y, torch.autograd.grad(y, x, x.detach())[0]] if x.requires_grad else [y]


def check(function, compiled):
    torch.testing.assert_close(results(function, compiled), results(function, function))


def through_cache(function):
    before = counters["stats"]["unique_graphs"]
    check(function, torch.compile(function))
    return "compiled" if counters["stats"]["unique_graphs"] > before else "loaded"


def ahead_of_time(function):
    path = FOLDER / function.__name__
    if MODE == "save":
        torch.compile(function, fullgraph=True).aot_compile(((example(function),), {})).save_compiled_function(path)
    with path.open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    if not loaded.guard_check(example(function)):
        return "refused"
    check(function, loaded)
    return "loaded"


def standalone():
    """As vLLM does: the artifact of a graph is loaded without tracing it."""

    def backend(graph, inputs):
        standalone_compile(graph, inputs, dynamic_shapes="from_graph").save(path=str(FOLDER / "standalone"))
        return graph

    def function(x):
        return launch(tuned, scaled(x))

    if MODE == "save":
        torch.compile(function, backend=backend, fullgraph=True)(example(function))
    try:
        loaded = CompiledArtifact.load(path=str(FOLDER / "standalone"))
        check(function, lambda x: loaded(x)[0])
    except tth.TritonHopError as error:
        return type(error).__name__
    return "loaded"


if __name__ == "__main__":
    MODE, FOLDER = sys.argv[1], Path(sys.argv[2])
    tth.install(trace_through=["__main__"])
    torch._dynamo.config.enable_aot_compile = torch._dynamo.config.strict_precompile = True
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    report = {}
    with torch._dynamo.config.patch(caching_precompile=True):
        if MODE == "load":
            torch.compiler.load_cache_artifacts((FOLDER / "cache").read_bytes())
        report["cache"] = {each.__name__: through_cache(each) for each in FUNCTIONS}
        if MODE == "save":
            (FOLDER / "cache").write_bytes(torch.compiler.save_cache_artifacts()[0])
        elif not EDITED:
            GAIN = tl.constexpr(5)
            report["assigned"] = through_cache(helper)
            GAIN = tl.constexpr(2)
    torch._dynamo.reset()
    report["ahead"] = {each.__name__: ahead_of_time(each) for each in AHEAD_OF_TIME}
    report["standalone"] = standalone()
    print(json.dumps(report))
