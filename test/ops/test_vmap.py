"""`torch.vmap` of a bare launch, against a Python loop over the batch."""

import json
import re

import pytest
import torch
import torch.utils._pytree as pytree
import triton
import triton.language as tl
from support import Recorder, double, double_kernel, numbers, observe, run_python, tile_kernel
from torch.func import grad, vmap
from torch.utils.flop_counter import FlopCounterMode
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis.accesses import target_for
from torch_triton_hop.analysis.symbolic import specialization_of
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import BatchLayoutError, DescriptionFormatError, UnbatchedWriteError, WrapperTensorError
from torch_triton_hop.ops import hop
from torch_triton_hop.ops.vmap import rule

pytestmark = pytest.mark.usefixtures("plugin")


def loop(fn, in_dims=0):
    """What `vmap` must match."""

    def looped(*inputs):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(inputs)
        pairs = list(zip(inputs, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        results = [fn(*(x if dim is None else x.select(dim, i) for x, dim in pairs)) for i in range(size)]
        return pytree.tree_map(lambda *each: torch.stack(each), *results)

    return looped


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def made(monkeypatch):
    """The launches that the rule has made of batched ones, in eager or while a graph is traced."""
    launches, emit = [], rule._emit
    monkeypatch.setattr(rule, "_emit", lambda launch: launches.append(launch) or emit(launch))
    return launches


def count_launches(fn, *inputs):
    """How many launches its functional graph has."""
    count = []

    def compiler(module, _):
        count.append(sum(isinstance(node.target, hop.LaunchOperator) for node in module.graph.nodes))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    torch.compile(fn, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler), fullgraph=True)(*inputs)
    return sum(count)


@triton.jit
def strided_kernel(x, out, row_stride, column_stride, columns, BLOCK: tl.constexpr = 16):
    """Doubles a matrix with any strides, into a contiguous one."""
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row * columns + i, tl.load(x + row * row_stride + i * column_stride, i < columns) * 2, i < columns)


def strided(x):
    strided_kernel[(x.shape[0],)](x, out := x.new_empty(x.shape), x.stride(0), x.stride(1), x.shape[1])
    return out


@triton.jit
def step_kernel(x, out, stride, n):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i * stride, i < n) * 2, i < n)


def stepping(x):
    step_kernel[(1,)](x, out := torch.empty_like(x), x.stride(0), x.numel())
    return out


@triton.jit
def add_kernel(a, b, out, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


def add(a, b, out=None):
    out = torch.empty_like(a + b) if out is None else out
    add_kernel[(triton.cdiv(a.numel(), 8),)](a, b, out, a.numel())
    return out


@triton.jit
def cumsum_kernel(x, out, n):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.cumsum(tl.load(x + i, i < n, 0)), i < n)


def cumsum(x):
    cumsum_kernel[(1,)](x, out := torch.empty_like(x), x.numel())
    return out


@triton.jit
def axes_kernel(x, out, AXES: tl.constexpr):
    """On a grid of one program, each id is 0 and each size 1."""
    i, seen = tl.arange(0, 8), tl.program_id(0)
    if AXES > 1:
        seen += tl.num_programs(1)
    if AXES > 2:
        seen += tl.program_id(2)
    tl.store(out + i, tl.load(x + i) + seen)


def seeing(axes, grid=(1,)):
    def fn(x):
        axes_kernel[grid](x, out := torch.empty_like(x), axes)
        return out

    return fn


@triton.jit
def address_kernel(address, out):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(address.to(out.dtype) + i) * 2)


def by_address(x):
    address_kernel[(1,)](x.data_ptr() + 8, out := x.new_empty(4))
    return out


@triton.jit
def pair_kernel(pair):
    i = tl.arange(0, 8)
    tl.store(pair[1] + i, tl.load(pair[0] + i) * 2)


def by_tuple(x):
    pair_kernel[(1,)]((x, out := torch.empty_like(x)))
    return out


def by_descriptor(x):
    out = torch.empty_like(x)
    tile_kernel[(2, 1)](TensorDescriptor.from_tensor(x, [2, 8]), TensorDescriptor.from_tensor(out, [2, 8]))
    return out


def clear(arguments):
    arguments["out"].zero_()


@triton.autotune([triton.Config({"BLOCK": each}, pre_hook=clear) for each in (8, 16)], key=["n"])
@triton.jit
def total_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + i, i < n, 0)))


def total(x):
    total_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out := x.new_ones(1), x.numel())
    return out


@triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["n"])})
@triton.jit
def negate_kernel(flags, n: tl.int64, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    if tl.program_id(0) > 0:
        return
    tl.store(flags + i, tl.load(flags + i, i < n) == 0, i < n)


def negated(x):
    negate_kernel[(2,)](flags := x > 7, n=x.numel())
    return flags


def into_view(x):
    out = torch.zeros_like(x)
    double(x[1:4], out[3:6])
    return out


def shifted(x):
    double(x[:4], x[4:])
    return x + 1


# Each has a function of the transform, the shapes of its inputs, and the number of launches that `vmap` makes.
CASES = {
    "plain": (lambda over: over(double), [(3, 70)], 1),
    "one example": (lambda over: over(double), [(1, 5)], 1),
    "in place": (lambda over: over(lambda x: double(x, x) + 1), [(3, 5)], 1),
    "unbatched operand": (lambda over: over(add, (None, 0)), [(9,), (3, 9)], 1),
    "chain": (lambda over: over(lambda x: add(double(x + 1), x)), [(3, 5)], 2),
    "into a view": (lambda over: over(into_view), [(3, 7)], 1),
    "views of a written tensor": (lambda over: over(shifted), [(3, 8)], 3),
    "a part of the input": (lambda over: lambda x: over(double)(x[1::2, 2:]), [(6, 7)], 1),
    "examples that overlap": (lambda over: lambda x: over(lambda w: double(w, w)[:0])(x.unfold(0, 4, 2)), [(8,)], 3),
    "one example for all": (lambda over: lambda x: over(double)(x.expand(3, 5)), [(5,)], 1),
    "each feeds the next": (lambda over: lambda x: over(lambda a, b: double(a, b)[:0])(x[:-1], x[1:]), [(4, 5)], 3),
    "middle dimension": (lambda over: over(strided, 1), [(2, 3, 5)], 1),
    "last dimension": (lambda over: over(strided, 2), [(2, 5, 3)], 1),
    "strides of one operand": (lambda over: over(stepping, 1), [(5, 3)], 1),
    "interleaved result": (lambda over: over(lambda w, x: double(w @ x), (None, 0)), [(5, 4), (3, 4)], 1),
    "interleaved and written": (lambda over: over(lambda x: double(y := x + 1, y), 1), [(5, 3)], 1),
    "contiguous": (lambda over: over(lambda x: double(x.contiguous()), 1), [(4, 4)], 1),
    "nested": (lambda over: over(over(double)), [(2, 3, 5)], 1),
    "nested outer product": (lambda over: over(over(add, (None, 0)), (0, None)), [(2, 9), (3, 9)], 1),
    "nested and interleaved": (lambda over: over(over(lambda x: double(x + 1), 1), 2), [(5, 3, 2)], 1),
    "nested with one example": (lambda over: over(over(over(double))), [(2, 1, 3, 5)], 1),
    "more levels than axes": (lambda over: over(over(over(double))), [(2, 3, 4, 5)], 2),
    "second axis is read": (lambda over: over(seeing(2)), [(3, 8)], 1),
    "each axis is read": (lambda over: over(seeing(3)), [(3, 8)], 3),
    "each axis has programs": (lambda over: over(seeing(1, (1, 2, 2))), [(3, 8)], 3),
    "sums of aligned examples": (lambda over: over(cumsum), [(3, 12)], 1),
    "sums of misaligned examples": (lambda over: over(cumsum), [(3, 13)], 3),
    "heuristics and bools": (lambda over: over(negated), [(3, 5)], 1),
    "address": (lambda over: over(by_address), [(3, 7)], 1),
    "tuple": (lambda over: over(by_tuple), [(3, 8)], 3),
    "descriptor": (lambda over: over(by_descriptor), [(3, 4, 8)], 3),
    "interleaved descriptor": (lambda over: over(by_descriptor, 1), [(4, 3, 8)], 3),
    "autotuned": (lambda over: over(total), [(3, 20)], 3),
}
WITH_INDUCTOR = ("chain", "in place", "interleaved and written", "nested outer product", "address", "autotuned")


def assert_matches_loop(name, device, prepare):
    """Compares the results, and the whole storages of the inputs."""
    build, shapes, _ = CASES[name]
    runs = (
        observe(fn, lambda: [numbers(device, *each) for each in shapes]) for fn in (prepare(build(vmap)), build(loop))
    )
    assert_same(*(each[:2] for each in runs))


@pytest.mark.parametrize("name", CASES)
def test_eager(device, made, name):
    assert_matches_loop(name, device, lambda fn: fn)
    assert len(made) == CASES[name][2]


@pytest.mark.parametrize("name", CASES)
def test_compiled(device, name):
    build, shapes, launches = CASES[name]
    assert_matches_loop(name, device, lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True))
    assert count_launches(build(vmap), *(numbers(device, *each) for each in shapes)) == launches


@pytest.mark.long
@pytest.mark.parametrize("name", WITH_INDUCTOR)
def test_inductor(device, name):
    assert_matches_loop(name, device, lambda fn: torch.compile(fn, fullgraph=True))


class Model(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *inputs):
        return self.fn(*inputs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", [*WITH_INDUCTOR, "last dimension", "descriptor", "contiguous"])
def test_exported(device, name, strict):
    build, shapes, launches = CASES[name]
    program = torch.export.export(Model(build(vmap)), tuple(numbers(device, *each) for each in shapes), strict=strict)
    decomposed = program.run_decompositions()
    for each in (program, decomposed):
        assert_matches_loop(name, device, lambda _, each=each: each.module())
    assert sum(tth.launch_info(node) is not None for node in decomposed.graph.nodes) == launches
