"""`caching_precompile`, `aot_compile` and `standalone_compile` in a new process, and the cache key of a `triton_op`."""

import functools
import json
import os
import uuid

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, double, run_python
from torch._dynamo.utils import counters
from torch.library import triton_op, wrap_triton
from triton.runtime import driver

from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.mark.long
def test_a_new_process_loads_what_is_unchanged_and_nothing_else(tmp_path):
    def run(mode, edited):
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / f"{mode}{edited}"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        output = run_python(ROOT / "test/common/saved_program.py", mode, tmp_path, EDITED=edited, **variables)
        return json.loads(output.splitlines()[-1])

    saved = run("save", "0")
    cache, ahead = (functools.partial(dict.fromkeys, saved[each]) for each in ("cache", "ahead"))
    assert saved == {"cache": cache("compiled"), "ahead": ahead("loaded"), "standalone": "loaded"}
    assert run("load", "0") == {**saved, "cache": cache("loaded"), "assigned": "compiled"}
    assert run("load", "1") == {
        "cache": cache("compiled"),
        "ahead": ahead("refused"),
        "standalone": "KernelNotFoundError",
    }


def test_guards_on_the_driver_can_be_saved(launches, device, tmp_path):
    def function(x):
        return x[: driver.active.get_current_target().warp_size + driver.active.get_current_device()]

    def keep(guards):
        return [each.guard_type not in ("ID_MATCH", "CLOSURE_MATCH", "CLASS_MATCH", "MODULE_MATCH") for each in guards]

    x = torch.zeros(99, device=device)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, fullgraph=True, options={"guard_filter_fn": keep})
        compiled.aot_compile(((x,), {})).save_compiled_function(tmp_path / "saved")
        with (tmp_path / "saved").open("rb") as file:
            assert torch.compiler.load_compiled_function(file, f_globals=globals())(x).shape == function(x).shape


SETTINGS = {"scale": 2}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return double(grad.contiguous()) * SETTINGS["scale"] / triton.cdiv(4, 2)


def scale(x):
    return Scale.apply(x)


@pytest.mark.once
def test_a_backward_that_reads_globals_loads_without_them_and_is_checked(device, tmp_path, monkeypatch):
    x = torch.ones(8, device=device, requires_grad=True)
    with (
        torch._dynamo.config.patch(enable_aot_compile=True),
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
    ):
        torch.compile(scale, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(tmp_path / "saved")
        with (tmp_path / "saved").open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    assert torch.autograd.grad(loaded(x).sum(), x)[0].tolist() == [2] * 8
    loss = loaded(x).sum()
    monkeypatch.setitem(SETTINGS, "scale", 3)
    with pytest.raises(UnsafeGradientError):
        loss.backward()


@triton.jit
def times(x, out, K: tl.constexpr):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * K)


def launch(x, factor):
    out = torch.empty_like(x)
    wrap_triton(times)[(1,)](x, out, K=factor)
    return out


def repeated(count):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(ctx, gradient):
            for _ in range(count):
                gradient = function(ctx, gradient)
            return gradient

        return wrapper

    return decorate


@pytest.fixture
def train(device, tmp_path, monkeypatch):
    """Defines two ops anew. Returns a value, its gradient, and whether AOTAutograd's cache has hit."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    library = f"cached_{uuid.uuid4().hex}"

    def run(forward=2, backward=3, repeats=1, formula=None):
        @triton_op(f"{library}::inner", mutates_args=())
        def inner(x: torch.Tensor) -> torch.Tensor:
            return launch(x, backward)

        @triton_op(f"{library}::outer", mutates_args=())
        def outer(x: torch.Tensor) -> torch.Tensor:
            return launch(x, forward)

        outer.register_autograd(formula or repeated(repeats)(lambda ctx, gradient: inner(gradient)))
        torch._dynamo.reset()
        x, before = torch.ones(8, device=device, requires_grad=True), counters["aot_autograd"]["autograd_cache_hit"]
        (y := torch.compile(lambda x: outer(x), fullgraph=True)(x)).backward(torch.ones_like(x))
        return y[0].item(), x.grad[0].item(), counters["aot_autograd"]["autograd_cache_hit"] > before

    return run


def test_a_triton_op_hits_the_cache_until_its_forward_or_backward_changes(train):
    assert train() == (2, 3, False)
    assert train() == (2, 3, True)
    assert train(forward=4) == (4, 3, False)
    assert train(backward=5) == (2, 5, False)
    assert train(repeats=2) == (2, 9, False)


def test_a_triton_op_misses_the_cache_if_no_hash_covers_what_its_backward_reads(train, monkeypatch):
    for factor in (3, 4):
        monkeypatch.setenv("FACTOR", str(factor))
        assert train(formula=lambda ctx, gradient: launch(gradient, int(os.getenv("FACTOR")))) == (2, factor, False)
