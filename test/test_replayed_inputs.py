"""Under CUDA graphs, a launch on a view finds the memory around it."""

import pytest
import torch
from support import numbers
from test_traced_assumptions import stencil_kernel
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

from torch_triton_hop.inductor.node import TritonLaunch

pytestmark = pytest.mark.once


def smooth(x):
    stencil_kernel[(1,)](x, out := torch.empty_like(x))
    return out


def inner_part(x):
    """Stays within the first eight elements."""
    stencil_kernel[(1,)](x[1:], out := x.new_empty(8))
    return out * 2


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.save_for_backward(x)
        return smooth(x) if in_forward else x * 2

    @staticmethod
    def backward(ctx, gradient):
        return smooth(*ctx.saved_tensors) * gradient, None


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_launch_on_a_view_that_moves_is_left_out(device, monkeypatch, dynamic):
    left_out, codegen = [], TritonLaunch.codegen

    def noting(launch, wrapper):
        left_out.append(launch.why_not_replayed() is not None)
        codegen(launch, wrapper)

    monkeypatch.setattr(TritonLaunch, "codegen", noting)
    pool, static = numbers(device, 64), numbers(device, 64)[4:20]
    torch._dynamo.mark_static_address(static)
    fn = lambda x, static: inner_part(x) + inner_part(static)  # noqa: E731
    compiled = torch.compile(fn, mode="reduce-overhead", dynamic=dynamic, fullgraph=True)
    with fresh_cache():
        for x in (pool[:16].clone(), pool[4:20].clone(), pool[:16], pool[8:24], pool[:16].clone()):
            torch.testing.assert_close(compiled(x, static), fn(x, static))
    assert left_out == [False, False, True, False]


def test_a_view_costs_no_graph_without_cuda_graphs(device):
    counters.clear()
    compiled = torch.compile(inner_part, backend="aot_eager")
    for x in (numbers(device, 16), numbers(device, 32)[:16]):
        compiled(x)
    assert counters["stats"]["unique_graphs"] == 1


WAYS = {
    "partitions": {"mode": "reduce-overhead"},
    "no partitions": {"options": {"triton.cudagraphs": True, "graph_partition": False}},
    "backend": {"backend": "cudagraphs"},
}


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("region", [False, True])
def test_halo(way, region):
    launch = torch.compiler.nested_compile_region(smooth) if region else smooth
    compiled, pool = torch.compile(lambda x: launch(x).sin() + x, fullgraph=True, **WAYS[way]), numbers("cuda", 64)
    for x in (pool[start : start + 8] for start in (4, 8, 12, 16, 4)):
        torch.testing.assert_close(compiled(x), smooth(x).sin() + x)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("in_forward", [False, True])
def test_halo_of_a_saved_input(way, in_forward):
    fn = lambda x: Smooth.apply(x, in_forward).sin().sum()  # noqa: E731
    compiled, pool = torch.compile(fn, fullgraph=True, **WAYS[way]), numbers("cuda", 64)
    for x in (pool[start : start + 8].detach().requires_grad_() for start in (4, 8, 12, 16, 4)):
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled, fn)))


@pytest.mark.gpu
def test_the_rest_of_the_graph_is_replayed():
    counters.clear()
    compiled = torch.compile(lambda x: smooth(x).sin(), mode="reduce-overhead")
    _, (code,) = run_and_get_code(compiled, numbers("cuda", 64)[4:12])
    assert "def partition_0" in code and not counters["inductor"]["cudagraph_skips"]
