"""An ordinary eager launch skips the plugin's wrapper, and any other still reaches it."""

import functools
import gc
import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from support import double_kernel, numbers, tile_kernel
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.errors import UnsupportedModeError
from torch_triton_hop.runtime import eager_launch

pytestmark = pytest.mark.usefixtures("plugin")


def pair_kernel(pair, unused, KIND: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(pair[1][0] + i, (tl.load(pair[0] + i) * 2).to(KIND))


def address_kernel(src, dst):
    i = tl.arange(0, 64)
    tl.store(dst.to(tl.pointer_type(tl.float32)) + i, tl.load(src + i) * 2)


def tuned(function):
    return triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["n"])(triton.jit(function))


def described(x):
    return TensorDescriptor.from_tensor(x.view(4, 16), [4, 16])


# How to make the kernel, and how to launch it so that `out` is twice `x`.
WAYS = {
    "positional": (double_kernel.fn, triton.jit, lambda run, x, out: run(x, out, 64, 64)),
    "keywords": (double_kernel.fn, triton.jit, lambda run, x, out: run(n=64, dst=out, src=x, BLOCK=64, num_warps=2)),
    "parameter": (double_kernel.fn, triton.jit, lambda run, x, out: run(x, torch.nn.Parameter(out), 64, 64)),
    "tuned": (double_kernel.fn, tuned, lambda run, x, out: run(x, out, 64)),
    "tuples": (pair_kernel, triton.jit, lambda run, x, out: run((x, (out,)), None, tl.float32)),
    "descriptors": (tile_kernel.fn, triton.jit, lambda run, x, out: run(described(x), described(out))),
    "address": (address_kernel, triton.jit, lambda run, x, out: run(x, out.data_ptr())),
}


def doubling(way, device):
    """The first launch of a process goes through the wrapper, so this makes one."""
    function, make, launch = WAYS[way]
    kernel = make(function)

    def double(x, out=None):
        out = torch.empty_like(x) if out is None else out
        launch(kernel[[1]], x, out)
        return out

    double(numbers(device, 64))
    return double


def wrapped_calls(fn, *args):
    """The result, and how often the plugin's wrapper has made a launch for it."""
    codes = []
    sys.setprofile(lambda frame, event, _: codes.append(frame.f_code) if event == "call" else None)
    try:
        result = fn(*args)
    finally:
        sys.setprofile(None)
    return result, codes.count(eager_launch.launch_eagerly.__code__)


@pytest.mark.parametrize("way", WAYS)
def test_an_ordinary_launch_skips_the_wrapper(device, launches, way):
    double, x = doubling(way, device), numbers(device, 64)
    launches.clear()
    result, count = wrapped_calls(double, x)
    assert torch.equal(result, x * 2) and (count, len(launches)) == (0, 1)
    assert type(JITFunction.run) is types.FunctionType


@pytest.mark.parametrize("way", WAYS)
def test_meta_tensors_are_still_skipped(device, launches, way):
    double = doubling(way, device)
    launches.clear()
    assert double(torch.empty(64, device="meta")).is_meta and not launches


@pytest.mark.parametrize("way", WAYS)
def test_only_a_launch_on_a_watched_tensor_reaches_the_wrapper(device, launches, way):
    double, x = doubling(way, device), numbers(device, 64).requires_grad_()
    expected = torch.autograd.grad((x + 1).sin().sin().sum(), x)
    out = torch.compile(lambda x: (x + 1).sin().sin(), backend="aot_eager_decomp_partition")(x)
    assert wrapped_calls(double, numbers(device, 64))[1] == (way == "address")  # which could be that of `x`
    double(numbers(device, 64), x.detach())
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


def test_modes_and_transforms_still_see_a_launch(device, launches):
    double, x = doubling("positional", device), numbers(device, 64)
    with FlopCounterMode(display=False):
        assert wrapped_calls(double, x)[1] == 1
    batch = numbers(device, 128).view(2, 64)
    assert torch.equal(torch.vmap(double)(batch), batch * 2)
    assert torch.equal(make_fx(lambda x: double(x), pre_dispatch=True)(x + 1)(x), x * 2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_is_still_refused(device, launches):
    with pytest.raises(UnsupportedModeError, match="cannot record"):
        torch.jit.trace(doubling("positional", device), numbers(device, 64))


def test_a_librarys_wrapper_is_called_and_errors_pass(device, launches, monkeypatch):
    double, calls, below = doubling("positional", device), [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", functools.wraps(below)(lambda *a, **k: calls.append(1) or below(*a, **k)))
    x = numbers(device, 64)
    assert wrapped_calls(double, x)[1] == 0 and calls == [1]
    monkeypatch.setattr(JITFunction, "run", below)
    with pytest.raises(TypeError, match="missing"):
        triton.jit(double_kernel.fn)[(1,)](x)


def test_launches_keep_no_reference(device, launches):
    double, x = doubling("descriptors", device), numbers(device, 64)
    held = x, JITFunction.run.__wrapped__, JITFunction.run
    gc.collect()  # the wrappers of earlier tests
    before = list(map(sys.getrefcount, held))
    for _ in range(5):
        double(x)
    assert list(map(sys.getrefcount, held)) == before


def test_without_a_c_compiler_the_wrapper_serves(device, launches, monkeypatch):
    def fail(name):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(eager_launch, "build_module", fail)
    monkeypatch.setattr(eager_launch, "_shortcut", functools.cache(eager_launch._shortcut.__wrapped__))
    result, count = wrapped_calls(doubling("positional", device), x := numbers(device, 64))
    assert torch.equal(result, x * 2) and count == 1
