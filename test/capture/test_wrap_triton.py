"""`triton_op` and `wrap_triton` take every stack of heuristics and autotuners, interpreted or not."""

import types
import uuid

import pytest
import torch
import triton
import triton.language as tl
from support import double_kernel, numbers, run_python
from torch.library import triton_op, wrap_triton
from torch.utils._python_dispatch import TorchDispatchMode

import torch_triton_hop as tth

pytestmark = pytest.mark.usefixtures("plugin")


def scale_kernel(src, dst, n, BLOCK: tl.constexpr = 64, FACTOR: tl.constexpr = 1, SHIFT: tl.constexpr = 0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, i < n) * FACTOR + SHIFT, i < n)


factor = triton.heuristics({"FACTOR": lambda args: 2 if args["n"] > 50 else 3})
shift = triton.heuristics({"SHIFT": lambda args: args["FACTOR"] * 10})
tuned = triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
STACKS = {
    "around an autotuner": lambda kernel: factor(tuned(shift(kernel))),
    "twice": lambda kernel: factor(shift(kernel)),
    "twice above an autotuner": lambda kernel: factor(shift(tuned(kernel))),
    "fast": lambda kernel: tth.fast_launch(factor(shift(kernel))),
}


def op_of(kernel):
    @triton_op(f"test_wrap_triton::op_{uuid.uuid4().hex}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        out, n = torch.empty_like(x), x.numel()
        wrap_triton(kernel)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        return out

    return op


def check(op, device, backend):
    compiled = torch.compile(lambda x: op(x) + 1, backend=backend, fullgraph=True, dynamic=True)
    for n, by in ((100, 2), (40, 3)):
        x = numbers(device, n)
        assert torch.equal(op(x), x * by + by * 10)
        assert torch.equal(compiled(x), x * by + by * 10 + 1)
    assert op(torch.empty(7, device="meta")).shape == (7,)


@pytest.mark.parametrize("stack", STACKS)
def test_heuristics_on_top(device, stack):
    check(op_of(STACKS[stack](triton.jit(scale_kernel))), device, "aot_eager")


def test_export(device):
    op, x = op_of(STACKS["twice"](triton.jit(scale_kernel))), numbers(device, 100)
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: op(x)})()
    assert torch.equal(torch.export.export(module, (x,)).run_decompositions().module()(x), x * 2 + 20)


@pytest.mark.long
@pytest.mark.once
def test_under_triton_interpret(device):
    code = f"""
import sys; sys.path.insert(0, "test/capture")
from test_wrap_triton import *
tth.install()
check(op_of(STACKS["around an autotuner"](triton.jit(scale_kernel))), "{device}", "aot_eager")
op, x = op_of(triton.jit(scale_kernel)), numbers("{device}", 100)
assert torch.equal(op(x), x) and torch.equal(torch.compile(op, backend="aot_eager", fullgraph=True)(x), x)
"""
    run_python("-c", code, TRITON_INTERPRET="1")


def test_the_rest_is_pytorchs():
    with pytest.raises(RuntimeError, match="wrap_triton only works"):
        wrap_triton(scale_kernel)
    tth.uninstall()
    with pytest.raises(RuntimeError, match="wrap_triton only works"):
        wrap_triton(factor(triton.jit(scale_kernel)))


@pytest.mark.parametrize("takes_hops", [True, False])
def test_a_dispatch_mode_sees_a_wrapped_launch_if_it_takes_such_ops(device, takes_hops):
    seen = []

    class Log(TorchDispatchMode):
        supports_higher_order_operators = takes_hops

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.__name__)
            return op(*args, **kwargs or {})

    x = numbers(device, 64)
    expected = 4 * x
    with Log():
        wrap_triton(double_kernel)[(1,)](x, x, 64, BLOCK=64)
        double_kernel[(1,)](x, x, 64, BLOCK=64)
    assert seen.count("triton_hop_mutation") == takes_hops
    assert torch.equal(x, expected)


settings = types.ModuleType("settings")  # on a GPU, Triton raises if a plain global changes
settings.GAIN = tl.constexpr(2)


@triton.jit
def gain_kernel(x):
    tl.store(x + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * settings.GAIN)


def test_an_op_with_its_own_fake_is_planned_and_guarded(device, functional_backend, monkeypatch):
    @triton_op(f"own_{uuid.uuid4().hex}::op", mutates_args=["x"])
    def op(x: torch.Tensor) -> None:
        wrap_triton(gain_kernel)[(1,)](x)

    op.register_fake(lambda x: None)
    compiled = torch.compile(lambda a, b: (op(a), b + 0)[1], backend=functional_backend, fullgraph=True)
    assert compiled(*(torch.ones(8, device=device) for _ in range(2))).tolist() == [1] * 8
    for gain in (2, 3):
        monkeypatch.setattr(settings, "GAIN", tl.constexpr(gain))
        pool = torch.ones(12, device=device)
        assert compiled(pool[:8], pool[4:]).tolist() == [gain] * 4 + [1] * 4
