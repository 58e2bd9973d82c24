"""Consecutive launches in a compiled graph are one call of the C launcher."""

import itertools
import re

import pytest
import torch
import triton
import triton.language as tl
from generated_code import steps
from mock_triton import no_replay
from support import assert_matches_eager, double, double_kernel, numbers, tile_kernel
from torch._inductor.utils import run_and_get_code
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.runtime.launcher import call_site

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture
def direct(launches, monkeypatch):
    """The kernels whose compiled launches do not take the C launcher."""
    names, run = [], call_site.run_directly
    monkeypatch.setattr(
        call_site, "run_directly", lambda each: names.append(each.description.kernel.short_name) or run(each)
    )
    monkeypatch.setattr(call_site, "make_replay", no_replay)
    return names


def calls_in(fn, *inputs):
    return len(re.findall(r"^ +launch_\w+\(", run_and_get_code(torch.compile(fn, fullgraph=True), *inputs)[1][0], re.M))


@pytest.mark.parametrize("options", [{}, pytest.param({"cpp_wrapper": True}, marks=pytest.mark.once)], ids=str)
def test_a_batch_with_every_kind_of_operand(device, direct, options):
    doubling, tiles = triton.jit(double_kernel.fn), triton.jit(tile_kernel.fn)

    @triton.jit
    def with_scratch(x, n):
        described = tl.make_tensor_descriptor(x, [n], [1], [32])
        described.store([0], described.load([0]) + 1)

    def fn(x, y):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        doubling[(1,)](x, y, x.numel(), BLOCK=256)
        tiles[(1, 1)](*(TensorDescriptor.from_tensor(each, [4, 32]) for each in (y, x)))
        doubling[(x.shape[0] // 4,)](y[1:], x, 3, BLOCK=4)
        with_scratch[(1,)](y, y.numel())
        doubling[(1,)](x, y, x.numel(), BLOCK=256)

    for rows in (3, 5):
        make_inputs = lambda rows=rows: [numbers(device, rows, 32) for _ in range(2)]  # noqa: E731
        assert_matches_eager(fn, make_inputs, "inductor", dynamic=True, options=options)
    assert direct == []


def test_what_ends_a_run(device, launches):
    kernel = triton.jit(double_kernel.fn)
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16)], [])(kernel)

    def repeat(x, count=1):
        for _ in range(count):
            kernel[(1,)](x, x, 8, BLOCK=8)

    def interrupted(x, y):
        tuned[(1,)](x, y, 8)
        repeat(x, 2)
        repeat(y, 2)
        repeat(z := (x.view(1, 8) @ y.view(8, 1)).repeat(1, 8), 2)
        return z

    x, y = torch.ones(8, device=device), torch.ones(8, device=device)
    assert (calls_in(interrupted, x, y), x[0].item(), y[0].item()) == (2, 4, 8)
    assert (calls_in(lambda x: repeat(x, 70), x), x[0].item()) == (2, 2.0**72)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_goes_on_past_allocations_and_reuse(device, dynamic):
    def fn(x):
        for _ in range(6):
            x = double(x)
        return x

    done, body = steps(fn, lambda: [numbers(device, 100)], dynamic=dynamic)
    assert done == ["allocate"] * 2 + ["launch"] * 6
    assert len(re.findall(r"^ +launch_\w+\(", body, re.M)) == 1


def test_an_allocation_does_not_pass_a_free(device):
    """Each tensor has another size, so none is reused."""

    def shorter(x):
        out = x.new_empty(x.numel() - 16)
        double_kernel[(1,)](x, out, out.numel(), BLOCK=128)
        return out

    _, body = steps(lambda x: shorter(shorter(shorter(shorter(x)))), lambda: [numbers(device, 128)])
    changes = [1 if found == "=" else -1 for found in re.findall(r"=(?= empty_strided)|del buf", body)]
    assert max(itertools.accumulate(changes)) == 2


def test_autotuned_launches_in_a_run(device, direct, monkeypatch):
    @triton.jit
    def add_block(x, n, BLOCK: tl.constexpr):
        tl.store(x, tl.load(x) * 10 + BLOCK)

    def by_size(configs, arguments, **options):
        seen.append(arguments["x"][0].item())
        return [configs[arguments["n"] % 2]]

    seen, configs = [], [triton.Config({"BLOCK": block}) for block in (1, 2)]
    kernel = triton.autotune(configs, ["n"], prune_configs_by={"early_config_prune": by_size})(add_block)

    @torch.compile(fullgraph=True, dynamic=True)
    def fn(x):
        add_block[(1,)](x, 5, 7)
        kernel[(1,)](x, x.numel())
        kernel[(1,)](x, x.numel() + 101)

    def result(size):
        fn(x := torch.zeros(size, device=device))
        return x[0].item(), kernel.best_config.kwargs["BLOCK"]

    assert [result(size) for size in (2, 3) * 2] == [(712, 2), (721, 1)] * 2
    assert (seen, direct) == ([7, 71, 7, 72], [])
    with monkeypatch.context() as patch:
        patch.setattr(call_site, "with_tensors", lambda *args: pytest.fail("the launches went through Python"))
        assert [result(size) for size in (2, 3)] == [(712, 2), (721, 1)]
    cache = kernel.cache if device == "cuda" else kernel._triton_hop_cpu_cache
    cache.update(dict.fromkeys(cache, configs[1]))
    assert [result(2) for _ in range(3)] == [(722, 2)] * 3


def test_a_launch_that_only_triton_can_make_leaves_the_others_fast(device, direct):
    doubling = triton.jit(double_kernel.fn)

    @triton.jit
    def converting(x, number: tl.float16):
        tl.store(x, tl.load(x) + number)

    def fn(x):
        doubling[(1,)](x, x, 4, BLOCK=4)
        converting[(1,)](x, 0.5)
        doubling[(1,)](x, x, 4, BLOCK=4)

    assert_matches_eager(fn, lambda: [numbers(device, 4)], "inductor")
    assert direct == ["converting"]


def test_an_error_names_its_own_launch_and_ends_the_batch(device, launches):
    doubling = triton.jit(double_kernel.fn)

    @triton.jit
    def oversized(x):
        tl.store(x, 0)

    @torch.compile(fullgraph=True)
    def fn(x):
        doubling[(1,)](x, x, 4, BLOCK=4)
        oversized[(2**31,)](x)
        doubling[(1,)](x, x, 4, BLOCK=4)

    with pytest.raises(OverflowError, match="oversized"):
        fn(x := torch.ones(4, device=device))
    assert x[0].item() == 2
