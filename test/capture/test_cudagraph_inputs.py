"""Under CUDA graphs, a launch on a view finds the memory around it."""

import pytest
import torch
from support import numbers, stencil_kernel
from torch._dynamo.utils import counters
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import fresh_cache, run_and_get_code

from torch_triton_hop.inductor.launch_ir import TritonLaunch

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]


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


@pytest.fixture
def left_out(monkeypatch):
    """For each graph that Inductor compiles, how many of its launches stay out of CUDA graphs because of a view."""
    counts, codegen = [], Scheduler.codegen

    def noting(scheduler):
        launches = (each for each in scheduler.nodes if isinstance(each.node, TritonLaunch))
        counts.append(sum("larger storage" in (scheduler.should_partition(each) or "") for each in launches))
        return codegen(scheduler)

    monkeypatch.setattr(Scheduler, "codegen", noting)
    with fresh_cache():
        yield counts


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_launch_on_a_view_that_moves_is_left_out(device, left_out, dynamic):
    pool, static = numbers(device, 64), numbers(device, 64)[4:20]
    torch._dynamo.mark_static_address(static)
    fn = lambda x, static: inner_part(x) + inner_part(static)  # noqa: E731
    compiled = torch.compile(fn, mode="reduce-overhead", dynamic=dynamic, fullgraph=True)
    for x in (pool[:16].clone(), pool[4:20].clone(), pool[:16], pool[8:24], pool[:16].clone()):
        torch.testing.assert_close(compiled(x, static), fn(x, static))
    assert left_out == [0, 1]


@pytest.mark.parametrize("kind", ["expanded", "unbacked", "unguarded"])
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_other_views_are_left_out(device, left_out, kind):
    x, compiled = numbers(device, 64)[4:20], torch.compile(inner_part, mode="reduce-overhead", fullgraph=True)
    if kind == "unbacked":
        torch._dynamo.decorators.mark_unbacked(x, 0)
    if kind == "unguarded":
        compiled.aot_compile(((x.clone(),), {}))
    else:
        compiled(x.expand(4, 16) if kind == "expanded" else x)
    assert left_out == [1]


def test_a_backward_launch_on_a_saved_view_is_left_out(device, left_out):
    x = numbers(device, 64)[4:12].detach().requires_grad_()
    torch.compile(lambda x: Smooth.apply(x, False), mode="reduce-overhead", fullgraph=True)(x).sum().backward()
    assert left_out == [0, 1]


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
    compiled, pool = (
        torch.compile(lambda x: (x * 3).sum() + launch(x).sin() + x, fullgraph=True, **WAYS[way]),
        numbers("cuda", 64),
    )
    for x in (pool[start : start + 8] for start in (4, 8, 12, 16, 4)):
        torch.testing.assert_close(compiled(x), (x * 3).sum() + smooth(x).sin() + x)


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
    compiled = torch.compile(lambda x: smooth(x).sum(), mode="reduce-overhead")
    _, (code,) = run_and_get_code(compiled, numbers("cuda", 64)[4:12])
    assert "def partition_0" in code and not counters["inductor"]["cudagraph_skips"]
