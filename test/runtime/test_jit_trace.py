"""`torch.jit.trace` keeps a launch, or the launch refuses."""

import pytest
import torch
import triton
from support import double, double_kernel, numbers
from torch.library import triton_op, wrap_triton

import torch_triton_hop as tth
from torch_triton_hop.errors import UnsupportedModeError

pytestmark = [
    pytest.mark.usefixtures("plugin"),
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.trace"),
]

LAYERS = {
    "heuristics": triton.heuristics({"BLOCK": lambda args: 64}),
    "autotune": triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"]),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("wrap", [tth.fast_launch, lambda kernel: kernel], ids=["fast", "plain"])
def test_a_bare_launch_is_refused(device, launches, wrap, layer):
    kernel, x = wrap(LAYERS[layer](triton.jit(double_kernel.fn))), numbers(device, 64)

    def fn(x):
        kernel[(1,)](x, out := torch.zeros_like(x), 64)
        return out

    for _ in range(3):  # before its first launch, and once it is known
        with pytest.raises(UnsupportedModeError, match=r"(?s)jit.trace.*`double_kernel`.*test_jit_trace.py"):
            torch.jit.trace(fn, x)
        assert torch.equal(fn(x), x * 2)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x, n=64)


@triton_op("test_jit_trace::double", mutates_args=())
def double_op(x: torch.Tensor) -> torch.Tensor:
    wrap_triton(double_kernel)[(1,)](x, out := torch.empty_like(x), x.numel(), 64)
    return out


@pytest.mark.parametrize("kept", [Double.apply, double_op], ids=["Function", "triton_op"])
def test_a_call_that_the_trace_keeps_may_launch(device, kept):
    traced = torch.jit.trace(lambda x: kept(kept(x) + 1), numbers(device, 64))
    x = numbers(device, 64)
    assert torch.equal(traced(x), x * 4 + 2)
    with pytest.raises(UnsupportedModeError):
        torch.jit.trace(lambda x: double(kept(x), n=64), x)
