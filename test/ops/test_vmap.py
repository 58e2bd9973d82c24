"""`torch.vmap` of a bare launch, against a Python loop over the batch."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import pickle
import re
import types
import typing

import numpy
import pytest
import torch
import torch.utils._pytree as pytree
import triton
import triton.language as tl
from support import Recorder, double, double_kernel, numbers, observe, run_python, tile_kernel
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.func import grad, vmap
from torch.utils.flop_counter import FlopCounterMode
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis.accesses import target_for
from torch_triton_hop.analysis.symbolic import specialization_of
from torch_triton_hop.capture import vmap as capture
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import (
    BatchLayoutError,
    DescriptionFormatError,
    InputMismatchError,
    UnbatchedWriteError,
    UnsupportedLaunchError,
    WrapperTensorError,
)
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
    "a stride that equals a size": (lambda over: over(stepping, 1), [(4, 4)], 1),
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


def in_each_way(fn):
    """The function in eager, compiled, and compiled with graph breaks allowed."""
    yield fn
    for whole in (True, False):
        torch.compiler.reset()
        yield torch.compile(fn, backend="aot_eager", fullgraph=whole)


def assert_raises_in_each_way(fn, inputs, kind, pattern):
    for each in in_each_way(fn):
        with pytest.raises(kind, match=pattern) as caught:
            each(*inputs)
        assert re.search(r'(At: \S*|File "\S*)(support|test_vmap).py', str(caught.value))


def test_an_empty_batch(device, made):
    for each in in_each_way(vmap(double)):
        assert each(numbers(device, 0, 5)).shape == (0, 5)
    assert not made


@pytest.mark.parametrize(
    "name", ["plain", "last dimension", "interleaved result", "nested outer product", "strides of one operand"]
)
def test_one_graph_serves_all_sizes(device, name):
    (build, shapes, _), recorder = CASES[name], Recorder()
    compiled = torch.compile(build(vmap), backend=recorder, fullgraph=True, dynamic=True)
    for added in (0, 2, 5):
        inputs = [numbers(device, *(size + added for size in each)) for each in shapes]
        assert_same(compiled(*inputs), build(loop)(*inputs))
    assert recorder.graphs == 1


def test_a_loop_and_an_alignment_are_guarded(device, made, functional_backend):
    compiled = torch.compile(vmap(cumsum), backend=functional_backend, fullgraph=True, dynamic=True)
    for shape, is_new in (((3, 12), True), ((5, 16), False), ((3, 13), True), ((3, 14), False), ((2, 14), True)):
        with torch.compiler.set_stance("default" if is_new else "fail_on_recompile"):
            assert_same(compiled(x := numbers(device, *shape)), x.cumsum(1))


def test_an_exported_program_takes_any_batch(device):
    model = Model(lambda x: vmap(lambda each: double(each) + total(each))(x))
    shapes = (({0: torch.export.Dim("batch")},),)
    exported = torch.export.export(model, (numbers(device, 3, 5),), dynamic_shapes=shapes).module()
    for x in (numbers(device, 4, 5), numbers(device, 5, 2).T):
        assert_same(exported(x), x * 2 + x.sum(1, keepdim=True))


@pytest.mark.long
def test_another_process_makes_the_wrapper_again(device, tmp_path):
    shapes = (({0: torch.export.Dim("batch", max=100)},),)
    program = torch.export.export(Model(vmap(double)), (numbers(device, 3, 5),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), path := tmp_path / "program.pt2")
    script = (
        "import sys, torch, torch_triton_hop; torch_triton_hop.install();"
        "print(torch.export.load(sys.argv[1]).module()(torch.ones(7, 5, device=sys.argv[2])).sum().item())"
    )
    assert run_python("-c", script, str(path), device).strip() == "70.0"


@pytest.mark.long
def test_a_package(device, package):
    shapes = (({0: torch.export.Dim("batch", max=100)},),)
    built = package(torch.export.export(Model(vmap(double)), (numbers(device, 3, 5),), dynamic_shapes=shapes))
    assert_same(built(x := numbers(device, 7, 5)), x * 2)


def test_only_a_batched_launch_has_the_new_format(device, made):
    vmap(double)(numbers(device, 3, 5)), vmap(double)(numbers(device, 1, 5))
    batched, plain = (each.description.to_text() for each in made)
    assert [json.loads(each)["version"] for each in (batched, plain)] == [2, 1]
    assert json.loads(batched)["batching"] == {"axes": [1], "pointers": ["src", "dst"], "addresses": []}
    assert Description.from_text(batched) == made[0].description
    with pytest.raises(DescriptionFormatError, match="axes"):
        Description.from_text(batched.replace('"axes": [1]', '"axes": ["print()"]'))


def test_a_batch_that_is_too_long_for_a_grid(device, made, monkeypatch):
    monkeypatch.setattr(rule, "_MOST_PROGRAMS", 3)
    assert_same(vmap(double)(x := numbers(device, 8, 5)), x * 2)
    assert [each.grid for each in made] == [[1, 3, 1], [1, 3, 1], [1, 2, 1]]


def test_the_wrapper_keeps_the_layouts_of_the_kernel(device, made):
    """They decide the order of its sums. A step of 4 floats is aligned, though 16 does not divide it."""
    for batch in (1, 3):
        vmap(cumsum)(numbers(device, batch, 1028)[:, :1024])

    def layouts(launch):
        found = specialization_of(launch.map(lambda each: 0 if torch.is_tensor(each) else each), target_for(None))
        binary = triton.compile(found.source, target=found.target, options=vars(found.options))
        return re.findall(r"#ttg\.blocked<.*>", binary.asm["ttgir"]), re.findall(
            r"(?:ld|st)\.global\S*", binary.asm["ptx"]
        )

    plain, wrapped = map(layouts, made)
    assert wrapped == plain and "v4" in plain[1][0]


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [1000, 1001, 1024])
def test_sums_have_the_bits_of_the_loop(columns):
    x = torch.randn(7, columns, device="cuda")

    def fn(row, out):
        cumsum_kernel[(1,)](row, out, columns)
        return out

    def allocating(row, _):
        return cumsum(row * 2)

    for body in (fn, allocating):
        for each in (vmap(body), torch.compile(vmap(body), fullgraph=True)):
            assert_same(each(x, torch.empty_like(x)), loop(body)(x, torch.empty_like(x)))


@pytest.mark.gpu
def test_a_batch_of_more_than_65535():
    assert_same(vmap(double)(x := torch.randn(70_000, 4, device="cuda")), x * 2)


@triton.jit
def assembly_kernel(out, TEXT: tl.constexpr):
    tl.store(out, tl.inline_asm_elementwise(TEXT, "=r", [], tl.int32, True, 1))


@pytest.mark.parametrize(("register", "count"), [("%ctaid.y", 3), ("%laneid", 1)])
def test_assembly_may_read_the_grid(made, register, count):
    vmap(lambda out: assembly_kernel[(1,)](out, f"mov.u32 $0, {register};") or out)(torch.empty(3, 1, device="meta"))
    assert len(made) == count


settings = types.ModuleType("settings")  # on a GPU, Triton raises if a plain global changes
settings.SCALE = tl.constexpr(2)


@triton.jit
def scale_kernel(x):
    tl.store(x, tl.load(x) * settings.SCALE)


def test_an_edit_of_the_kernel_reaches_the_wrapper(device, monkeypatch):
    def scale(x):
        scale_kernel[(1,)](x)
        return x

    for each in in_each_way(vmap(scale)):
        for factor in (2, 3):
            monkeypatch.setattr(settings, "SCALE", tl.constexpr(factor))
            assert each(torch.ones(3, device=device)).tolist() == [factor] * 3


def test_a_flop_formula_counts_each_example(device):
    with FlopCounterMode(display=False, custom_mapping={double_kernel: lambda **call: call["kwargs"]["n"]}) as counter:
        vmap(double)(numbers(device, 3, 5))
    assert counter.get_total_flops() == 15


@pytest.mark.long
def test_the_c_launcher_takes_the_wrapper(device, launches):
    kernel = triton.jit(double_kernel.fn)

    def fn(x):
        kernel[(1,)](x, out := torch.empty_like(x), 5, BLOCK=8)
        return out

    compiled = torch.compile(vmap(fn), fullgraph=True, dynamic=True)
    for batch in (3, 4):
        assert_same(compiled(x := numbers(device, batch, 5)), x * 2)
    assert not launches


def test_fast_launch(device, launches, made):
    kernel = tth.fast_launch(triton.jit(double_kernel.fn))

    def fn(x):
        kernel[(1,)](x, out := torch.empty_like(x), 5, BLOCK=8)
        return out

    fn((x := numbers(device, 3, 5))[0])
    assert_same((vmap(fn)(x), len(made)), (x * 2, 1))


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return by_address(torch.cat([x[:2], x]))

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return Doubled.apply(gradient)


@pytest.mark.parametrize(
    "transform",
    [
        vmap,
        lambda f: vmap(f, 1),
        lambda f: vmap(grad(lambda x: (f(x) * x).sum())),
        lambda f: grad(lambda x: (vmap(f)(x) * x).sum()),
    ],
)
def test_a_generated_rule(device, transform):
    x = numbers(device, 4, 4)
    for each in in_each_way(lambda x: transform(Doubled.apply)(x)):
        assert_same(each(x), transform(lambda x: x * 2)(x))


def test_gradients_flow_around_a_launch(device, functional_backend):
    fn, x = vmap(lambda x: double(x) * x), numbers(device, 3, 5).requires_grad_()
    for each in (fn, torch.compile(fn, backend=functional_backend, fullgraph=True)):
        assert_same(torch.autograd.grad(each(x).sum(), x)[0], x.detach() * 2)


def test_inputs_that_share_memory_are_launched_in_turn(device, functional_backend):
    fn = vmap(lambda a, b: double(a, b) + 0)
    compiled, expected = torch.compile(fn, backend=functional_backend, fullgraph=True), [[1], [2], [4], [8]]
    compiled(torch.ones(3, 1, device=device), torch.ones(3, 1, device=device))
    x = torch.ones(4, 1, device=device)
    compiled(x[:-1], x[1:])
    assert x.tolist() == expected


def test_inputs_that_share_memory_get_no_wrapper(device):
    x = torch.ones(4, 1, device=device)
    assert count_launches(vmap(lambda a, b: double(a, b) + 0), x[:-1], x[1:]) == 3


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_body_that_is_compiled(device, backend):
    compiled = torch.compile(lambda x: by_address(x) + 1, backend=backend)
    assert_same(vmap(compiled)(x := numbers(device, 3, 6)), x[:, 2:] * 2 + 1)


def test_a_batch_whose_size_comes_from_a_tensor(device):
    x, mask = numbers(device, 4, 5), torch.tensor([True, False, True, True], device=device)
    compiled = torch.compile(lambda fn: vmap(fn)(x[mask]), backend="aot_eager", fullgraph=True)
    assert_same(compiled(double), x[mask] * 2)
    with pytest.raises(UnsupportedLaunchError, match="once for each example"):
        compiled(total)


def test_a_graph_break_in_the_body(device):
    def fn(x):
        doubled = by_address(x)
        torch._dynamo.graph_break()
        return double(doubled)

    assert_same(torch.compile(vmap(fn), backend="aot_eager")(x := numbers(device, 3, 6)), x[:, 2:] * 4)


def test_only_a_body_with_a_kernel_runs_under_a_mode(device):
    def has_mode(x):
        return x * torch.overrides.has_torch_function((x,))

    def fails(x):
        return double(x)[0][0]

    x = torch.ones(2, 1, device=device)
    assert not vmap(has_mode)(x).any() and vmap(lambda x: has_mode(double(x)))(x).all()
    with pytest.raises(IndexError):
        vmap(fails)(x)
    assert not has_mode(x).any()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: vmap(lambda row: double(row, torch.empty(5, device=x.device)))(x),
        lambda x: vmap(lambda a: vmap(lambda b: add(a, b, torch.empty_like(b)))(x))(x),
    ],
)
def test_a_written_operand_must_be_batched(device, fn):
    pattern = r"(?s)writes `(dst|out)`, which is not batched.*new_empty"
    assert_raises_in_each_way(fn, [numbers(device, 3, 5)], UnbatchedWriteError, pattern)


def by_rows(x):
    """Counts on a contiguous matrix, and passes numbers that look like strides."""
    strided_kernel[(x.shape[0],)](x, out := x.new_empty(x.shape), x.shape[1], 1, x.shape[1])
    return out


@pytest.mark.parametrize("fn", [strided, by_rows])
def test_sizes_that_equal_strides_never_give_a_wrong_result(device, fn):
    for shape, dim in itertools.product(itertools.product((1, 2, 4), repeat=3), range(3)):
        x = torch.randn(shape, device=device)
        with contextlib.suppress(*([BatchLayoutError] if fn is by_rows and dim else [])):
            assert_same(vmap(lambda each: fn(each + 1), dim)(x), (x.movedim(dim, 0) + 1) * 2)


@triton.jit
def fixed_step_kernel(x, out, STRIDE: tl.constexpr):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i * STRIDE))


def launching(kernel, arguments):
    def fn(x):
        kernel[(1,)](x, out := x.new_empty(x.shape), *arguments(x))
        return out

    return fn


UNCLEAR = {
    "a number that equals the stride": (launching(step_kernel, lambda x: (3, 2)), (8, 3)),
    "a size that equals the stride": (launching(step_kernel, lambda x: (x.numel(), 1)), (4, 4)),
    "a constexpr": (launching(fixed_step_kernel, lambda x: (3,)), (4, 3)),
    "only some strides": (launching(step_kernel, lambda x: (x.stride(0), 2)), (2, 5, 3)),
    "an equal number after a read": (launching(step_kernel, lambda x: (x.stride(0) and 3, 2)), (8, 3)),
    "an equal size after a read": (launching(step_kernel, lambda x: (x.stride()[0] and x.numel(), 1)), (4, 4)),
    "a view": (lambda x: double((x + 1)[1:]), (5, 3)),
    "shared memory": (lambda x: double((y := x + 1).view(2, 4), y), (8, 3)),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_layout_is_never_guessed(device, name):
    fn, shape = UNCLEAR[name]
    pattern = r"(?s)has interleaved the examples of `(x|src)`.*contiguous"
    assert_raises_in_each_way(vmap(fn, -1), [x := numbers(device, *shape)], BatchLayoutError, pattern)
    vmap(lambda each: fn(each.contiguous()), -1)(x)


def stepping_by(compute, kernel=step_kernel, prepare=lambda x: x):
    """Its number comes from the stride of a tensor that is not passed: 2 under `vmap`, and 1 in a loop."""

    def fn(x):
        number = compute(x + 2)
        kernel[(1,)](
            prepare(x + 1), out := x.new_zeros(x.shape), *((number, 1) if kernel is step_kernel else (number,))
        )
        return out

    return fn


def first_stride(x):
    return x.stride()[0]


def write_at_stride(x):
    x[x.stride(0)] = 0
    return 1


def at_offset(x):
    address_kernel[(1,)](x.contiguous().data_ptr() + (x + 1).stride(0) * 4, out := x.new_empty(4))
    return out


COMPUTED = {
    "a product that equals a size": stepping_by(lambda z: z.stride(0) * 4),
    "a product with a size": stepping_by(lambda z: z.shape[0] * z.stride(0) // 2),
    "for a contiguous tensor": stepping_by(lambda z: 2 * z.stride(0), prepare=lambda x: x.contiguous()),
    "a difference": stepping_by(lambda z: first_stride(z) - 1),
    "in a builtin": stepping_by(lambda z: sum(z.stride()) + 6),
    "in the math module": stepping_by(lambda z: math.prod([*z.stride(), 4])),
    "in Triton": stepping_by(lambda z: triton.cdiv(16, z.stride(0))),
    "from another view": stepping_by(lambda z: z[None].stride(1) * 4),
    "a constexpr": stepping_by(lambda z: z.stride(0), fixed_step_kernel, lambda x: x.contiguous()),
    "an offset": at_offset,
    "a mask": stepping_by(lambda z: z.stride(0) & 7),
    "a remainder": stepping_by(lambda z: z.stride(0) % 16),
    "a remainder of a constant": stepping_by(lambda z: 3 % z.stride(0)),
    "divmod": stepping_by(lambda z: divmod(z.stride(0), 4)[1]),
    "bit_length": stepping_by(lambda z: z.stride(0).bit_length()),
    "a float on the left": stepping_by(lambda z: int(4.0 * z.stride(0))),
    "a logarithm": stepping_by(lambda z: int(math.log2(z.stride(0))) + 1),
    "a common divisor": stepping_by(lambda z: math.gcd(z.stride(0), 4)),
    "a power of two": stepping_by(lambda z: triton.next_power_of_2(z.stride(0))),
    "a range": stepping_by(lambda z: len(range(z.stride(0)))),
    "a count of items": stepping_by(lambda z: len([0] * z.stride(0))),
    "a length of text": stepping_by(lambda z: len("a" * z.stride(0))),
    "a part of a tuple": stepping_by(lambda z: len((1, 2, 3)[: z.stride(0)])),
    "mapped": stepping_by(lambda z: (*map(int, z.stride()), 1)[0]),
    "an index of a tensor": stepping_by(lambda z: z.view(4, 2)[z.stride(0), :].numel()),
    "an index that is written": stepping_by(write_at_stride),
    "an index": stepping_by(lambda z: (0, 1, 8)[z.stride(0)]),
    "a Size": stepping_by(lambda z: torch.Size([*z.stride(), 4]).numel()),
    "a generator": stepping_by(lambda z: sum(each for each in z.stride()) + 6),
    "the size of a tensor": stepping_by(lambda z: z.new_empty(z.stride(0)).numel()),
    "the size of a view": stepping_by(lambda z: z.view(-1, z.stride(0)).shape[0]),
    "the size of a slice": stepping_by(lambda z: z[: z.stride(0)].shape[0]),
    "a stride of a new tensor": stepping_by(lambda z: torch.empty_strided(z.shape, z.stride()).stride(0)),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_number_from_a_stride_does_not_pass_for_a_size(device, name):
    fn, x, step = vmap(COMPUTED[name], 1), numbers(device, 8, 2), InstructionTranslatorBase.step
    assert_raises_in_each_way(fn, [x], BatchLayoutError, "(?s)computed with its strides.*contiguous")
    assert_same(vmap(stepping, 1)(x), x.T * 2)  # the next vmap starts afresh
    assert InstructionTranslatorBase.step is step


@pytest.mark.parametrize(
    "name", ["a product with a size", "a constexpr", "a remainder", "a range", "the size of a slice"]
)
def test_a_number_from_a_dynamic_stride(device, name):
    fn, x, shapes = vmap(COMPUTED[name], 1), numbers(device, 8, 2), (((torch.export.Dim.AUTO,) * 2,),)
    with pytest.raises(BatchLayoutError, match="computed with its strides"):
        torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    with pytest.raises(BatchLayoutError, match="computed with its strides"):
        torch.export.export(Model(fn), (x,), dynamic_shapes=shapes)


def test_the_offset_of_an_interleaved_view(device):
    fn, x = vmap(stepping_by(lambda z: z[4:].storage_offset()), 1), numbers(device, 8, 2)
    for each in (fn, torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)):
        with pytest.raises(BatchLayoutError, match="computed with its strides"):
            each(x)
    fn = stepping_by(lambda z: z.storage_offset() + 1)
    assert_same(vmap(fn, 1)(x), loop(fn, 1)(x))


def test_a_stride_is_an_integer_for_other_code(device):
    def fn(x):
        out = stepping(x)
        stride = x.stride(0)
        assert isinstance(stride, int) and (pow(stride, 2, 3), type(pickle.loads(pickle.dumps(stride)))) == (1, int)
        assert (f"{stride} {stride:02d} {x.stride()}", {2: "found"}[stride], 1.5 * stride) == ("2 02 (2,)", "found", 3)
        assert_same([torch.tensor(x.stride()), torch.full((1,), stride)], [torch.tensor([2])] * 2)
        assert numpy.array(x.stride()).dtype == numpy.int64
        assert_same(x.as_strided(x.shape, x.stride()).sum().new_zeros(stride).shape, (2,))
        return out

    assert_same(vmap(fn, 1)(x := numbers(device, 8, 2)), x.T * 2)


class ReadsStridesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return double(x)

    @staticmethod
    def backward(ctx, gradient):
        gradient.stride()  # Dynamo starts the backward anew at the first stride, which fails inside a vmap
        return gradient * vmap(stepping, 1, 1)(ctx.saved_tensors[0].detach())


def test_arithmetic_after_a_backward_has_read_strides(device):
    def fn(x):
        return ReadsStridesInBackward.apply(x), vmap(COMPUTED["a product that equals a size"], 1)(x.detach())

    step = InstructionTranslatorBase.step
    with pytest.raises(BatchLayoutError, match="computed with its strides"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(numbers(device, 8, 2).requires_grad_())
    assert InstructionTranslatorBase.step is step


def test_an_interleaved_tensor_that_an_op_changes(device):
    x = numbers(device, 3, 4, 5)
    for each in in_each_way(vmap(lambda x: strided((x + 1).mul_(2)), 1)):
        assert_same(each(x), (x.transpose(0, 1) + 1) * 4)


def test_strides_may_be_tested_and_sizes_computed_with(device):
    def fn(x):
        y = x + 1
        if len(y.stride()) == 1 and y.stride(-1) != 1 and y.stride(0) % 16 and y.stride() != (1,):
            y = y.contiguous()
        step_kernel[(1,)](y, out := torch.empty_like(y), y.stride(0) * 1, y.numel() * 1)
        return out

    for each in in_each_way(vmap(fn, 1)):
        assert_same(each(x := numbers(device, 8, 2)), (x.T + 1) * 2)


def size_of(x, stride):
    return x.shape[0] * 1


def eight(stride):
    return 8


class Arguments(typing.NamedTuple):
    stride: int
    n: int = 8


@dataclasses.dataclass
class Layout:
    stride: int
    n: int = 8


HARMLESS = {
    "a test for overflow": lambda x: {"stride": x.stride(0), "n": 8 if x.stride(0) * x.numel() < 2**31 else 0},
    "a test of alignment": lambda x: {"stride": x.stride(0), "n": 8 if x.stride(0) * x.element_size() & 15 else 0},
    "an argument of a helper": lambda x: {"stride": x.stride(0), "n": size_of(x, x.stride(0))},
    "a helper that returns a constant": lambda x: {"stride": x.stride(0), "n": eight(x.stride(0))},
    "beside a default": lambda x: {"stride": (each := Arguments(x.stride(0))).stride, "n": each.n},
    "in a dataclass": lambda x: {"stride": (each := Layout(x.stride(0))).stride, "n": each.n},
    "in containers": lambda x: dict(zip(("n", "stride"), reversed([*list(x.stride()), 8]), strict=True)),
    "counted": lambda x: {"stride": x.stride()[::-1][0], "n": 8 * len(x.stride())},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_use_of_a_stride_that_reaches_no_launch(device, name):
    def fn(x):
        step_kernel[(1,)](x := x + 1, out := x.new_empty(x.shape), **HARMLESS[name](x))
        return out

    for each in in_each_way(vmap(fn, 1)):
        assert_same(each(x := numbers(device, 8, 2)), (x.T + 1) * 2)


def test_a_dynamic_size_is_compared_with_a_stride(device):
    def fn(x):
        assert x.shape[0] * x.stride(0) < 2**62 or x.shape[0] != x.stride(0)
        return stepping(x)

    x, shapes = numbers(device, 8, 2), (((torch.export.Dim.AUTO,) * 2,),)
    assert_same(torch.export.export(Model(vmap(fn, 1)), (x,), dynamic_shapes=shapes).module()(x), x.T * 2)


class TakesStride(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, stride):
        step_kernel[(1,)](x, out := x.new_empty(x.shape), stride, x.numel())
        return out

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def test_a_stride_is_an_argument_of_a_function(device):
    assert_same(vmap(lambda x: TakesStride.apply(x, x.stride(0)), 1)(x := numbers(device, 8, 2)), x.T * 2)


def test_a_cached_number_serves_a_launch_after_the_vmap(device):
    size_for = functools.cache(lambda stride, factor: stride * factor)
    vmap(lambda x: stepping(x) if size_for(x.stride(0), 4) else x, 1)(numbers(device, 8, 2))
    double_kernel[(1,)](x := numbers(device, 8), out := torch.zeros_like(x), size_for(2, 4), BLOCK=size_for(2, 4))
    assert_same(out, x * 2)


def test_a_lost_mark_does_not_count_in_the_next_vmap(device):
    for each in in_each_way(lambda x: vmap(double)(vmap(lambda row: row * row.stride(0), 1)(x).contiguous())):
        assert_same(each(x := numbers(device, 8, 2)), x.T * 4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_checks_the_layout_of_an_example_that_decides_a_branch(device, strict):
    fn, x = vmap(lambda x: double(x) if x.stride(0) == 1 else x * 3), numbers(device, 3, 8)
    program = torch.export.export(Model(fn), (x,), strict=strict).run_decompositions().module()
    assert_same(program(x), x * 2)
    with pytest.raises(InputMismatchError, match="another layout"):
        program(x.T.contiguous().T)


def test_a_stride_for_tensors_that_are_not_batched(device):
    def fn(x):
        double_kernel[(1,)](torch.ones(8, device=device), out := torch.zeros(8, device=device), x.stride(0), BLOCK=8)
        return x + out

    x = numbers(device, 8, 2)
    for each in in_each_way(vmap(fn, 1)):
        assert_same(each(x), loop(fn, 1)(x))


def test_the_stride_of_another_tensor_is_no_size(device):
    def fn(x):
        double_kernel[(1,)](x.contiguous(), out := x.new_zeros(8), (x + 1).stride(0), BLOCK=8)
        return out

    assert_raises_in_each_way(vmap(fn, 1), [numbers(device, 8, 2)], BatchLayoutError, "`n` .* stride of another")


@pytest.mark.parametrize("out_dim", [0, 1])
def test_an_exported_result_with_its_batch_in_another_dimension(device, out_dim):
    fn, x = vmap(double, 1, out_dim), numbers(device, 8, 2)
    program = torch.export.export(Model(fn), (x,))
    for each in (program, program.run_decompositions()):
        assert_same(each.module()(x), x.movedim(1, out_dim) * 2)


def test_a_refusal_in_export_leaves_no_vmap_open(device):
    fn, shape = UNCLEAR["a view"]
    with pytest.raises(BatchLayoutError, match="it is a view"):
        torch.export.export(Model(vmap(fn, 1)), (numbers(device, *shape),))
    assert not torch._C._are_functorch_transforms_active()


def test_strides_that_may_have_been_read_unseen(device):
    """No name in the body leads to the kernel."""
    fn = vmap(lambda x, name: globals()[name](x), (1, None))
    with pytest.raises(BatchLayoutError, match="do not show"):
        fn(numbers(device, 5, 3), "double")
    aligned = vmap(lambda x, name: globals()[name](x) + globals()[name](x + 1), (0, None))
    assert_same(
        aligned(x := numbers(device, 3, 5), "misalignment"), loop(lambda x: misalignment(x) + misalignment(x + 1))(x)
    )


@triton.jit
def layout_kernel(x, out, row_stride, column_stride, out_stride):
    """Stores what Triton specializes on, beside the sum of each row."""
    row = tl.program_id(0)
    total = tl.sum(tl.load(x + row * row_stride + tl.arange(0, 4) * column_stride))
    tl.store(out + row * out_stride, total)
    tl.store(out + (row + 2) * out_stride, row_stride * 100 + column_stride * 10 + out_stride)
    i = tl.arange(0, 16)
    tl.store(out + (row + 4) * out_stride, tl.sum((x.to(tl.int64) % 16 > i) * 100 + (out.to(tl.int64) % 16 > i)))


def layout(x):
    out = torch.empty_like(x[0, :6])
    layout_kernel[(2,)](x, out, *x.stride(), out.stride(0))
    return out


AS_IN_A_LOOP = {
    "a result": (lambda over: over(lambda x: layout(x + 1), 2), (2, 7, 3)),
    "between the rows": (lambda over: over(lambda x: layout(x + 1), 1), (2, 3, 7)),
    "transposed": (lambda over: over(lambda x: layout((x + 1).T), 2), (7, 2, 3)),
    "an input": (lambda over: over(layout, 2), (2, 7, 3)),
    "nested": (lambda over: over(over(lambda x: layout(x + 1), 2), 3), (2, 7, 3, 2)),
    "between two levels": (lambda over: over(lambda x: over(layout, 2)(x + 1), 3), (2, 7, 3, 2)),
}


@pytest.mark.parametrize("name", AS_IN_A_LOOP)
def test_a_kernel_is_specialized_as_in_a_loop(device, name):
    build, shape = AS_IN_A_LOOP[name]
    expected = build(loop)(x := numbers(device, *shape))
    assert_same(build(vmap)(x), expected)
    assert_same(
        torch.compile(build(vmap), backend="aot_eager", fullgraph=True, dynamic=name == "a result")(x), expected
    )


def test_a_view_whose_sums_could_differ(device):
    fn = vmap(lambda x: layout((x + 1)[1:]), 2)
    assert_raises_in_each_way(fn, [numbers(device, 3, 7, 5)], BatchLayoutError, "it is a view")
    assert_same(
        vmap(lambda x: strided((x + 1)[1:]), 2)(x := numbers(device, 3, 7, 5)), (x[1:].permute(2, 0, 1) + 1) * 2
    )


@triton.jit
def same_step_kernel(x, out, stride):
    i = tl.arange(0, 4) * stride
    tl.store(out + i, tl.cumsum(tl.load(x + i)))


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x + 0])
def test_one_stride_for_two_tensors(device, prepare):
    def fn(x):
        same_step_kernel[(1,)](x := prepare(x), out := torch.empty_like(x), x.stride(0))
        return out

    for each in in_each_way(vmap(fn, 1)):
        assert_same(each(x := numbers(device, 4, 3)), x.T.cumsum(1))


def test_a_body_without_a_kernel_is_searched_once(device, monkeypatch):
    searches, search = [], capture.reaches_kernel
    monkeypatch.setattr(capture, "reaches_kernel", lambda values: searches.append(1) or search(values))
    x = numbers(device, 3, 6)

    def run(fn):
        return vmap(lambda each: fn(each))(x)

    assert_same([run(torch.neg), run(torch.neg), len(searches)], [-x, -x, 1])
    assert_same(run(by_address), x[:, 2:] * 2)


def test_a_body_that_gets_a_kernel_later_is_searched_again(device):
    def body(x):
        return steps[0](x)

    steps, x = [torch.neg], numbers(device, 8, 2)
    for step in (torch.neg, double):
        steps[0] = step
        vmap(body)(x.T.contiguous())
    steps[0] = COMPUTED["for a contiguous tensor"]
    with pytest.raises(BatchLayoutError, match="computed with its strides"):
        vmap(body, 1)(x)


def test_a_stride_is_not_used_for_a_tensor_with_another_layout(device):
    def fn(x):
        step_kernel[(1,)](y := x.contiguous(), out := torch.empty_like(y), (x + 1).stride(0), 2)
        return out

    assert_raises_in_each_way(vmap(fn, 1), [numbers(device, 5, 3)], BatchLayoutError, "stride of another tensor")


def test_a_descriptor_with_numbers_that_equal_the_strides(device):
    def fn(x):
        out = TensorDescriptor.from_tensor(x.new_empty(x.shape), [2, 8])
        tile_kernel[(2, 1)](TensorDescriptor(x + 1, [4, 8], [24, 1], [2, 8]), out)
        return out.base

    assert_raises_in_each_way(vmap(fn, 1), [numbers(device, 4, 3, 8)], BatchLayoutError, "interleaved")


def test_what_an_earlier_vmap_has_read_does_not_count(device):
    x = numbers(device, 5, 3)
    for each in in_each_way(lambda x: vmap(stepping, 1)(x) + vmap(double, 1)(x)):
        assert_same(each(x), x.T * 4)


def test_a_stride_may_go_to_a_compiled_function(device):
    scale = torch.compile(lambda x, stride: x * stride, backend="eager")
    assert_same(vmap(lambda x: scale(stepping(x), x.stride(0)), 1)(x := numbers(device, 5, 3)), x.T * 6)
    twice = torch.compile(lambda x, stride: (x + 1, stride * 2), backend="eager", fullgraph=True)
    for _ in range(2):  # the second call only checks guards
        with pytest.raises(BatchLayoutError, match="computed with its strides"):
            vmap(stepping_by(lambda z: twice(z, z.stride(0))[1], prepare=lambda x: x.contiguous()), 1)(x)


@triton.jit
def misalignment_kernel(x, out):
    """Adds the low bits of its two addresses to a sum."""
    i = tl.arange(0, 16)
    low_bits = tl.sum((x.to(tl.int64) % 16 > i) * 1_000 + (out.to(tl.int64) % 16 > i) * 100_000)
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, 2))).to(out.dtype.element_ty) + low_bits)


def misalignment(x, out=None):
    misalignment_kernel[(1,)](x, out := x.new_empty(1, dtype=torch.float32) if out is None else out)
    return out


class Misalignment(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: misalignment(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)


ALIGNED = {
    "an input": (lambda over: over(misalignment), (3, 5)),
    "a view of an input": (lambda over: over(lambda x: misalignment(x[1:])), (3, 5)),
    "a result": (lambda over: over(lambda x: misalignment(x + 1)), (3, 5)),
    "a result from before": (lambda over: lambda x: over(misalignment)(x + 1), (3, 5)),
    "views of a result": (lambda over: over(lambda x: misalignment((y := x + 1)[1:], y[-1:]) + y), (3, 5)),
    "another dtype": (lambda over: over(lambda x: misalignment((x + 1).view(torch.uint8)[2:])), (3, 5)),
    "an interleaved result": (lambda over: over(lambda x: misalignment(x + 1), 1), (5, 3)),
    "nested": (lambda over: over(over(lambda x: misalignment(x + 1))), (2, 3, 5)),
    "between two levels": (lambda over: over(lambda x: over(misalignment)(x + 1)), (2, 3, 5)),
    "a generated rule": (lambda over: over(lambda x: Misalignment.apply(x + 1) + Misalignment.apply(x)), (3, 5)),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_each_example_is_aligned_as_in_a_loop(device, name):
    build, shape = ALIGNED[name]
    if "dtype" in name and not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched"):
        pytest.skip("this torch cannot batch a view with another dtype")
    expected = build(loop)(x := numbers(device, *shape))
    assert_same(build(vmap)(x), expected)
    assert_same(torch.compile(build(vmap), backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", ["a result", "an interleaved result"])
def test_examples_are_aligned_at_any_size(device, name):
    build, _ = ALIGNED[name]
    compiled, dynamic = torch.compile(build(vmap), fullgraph=True, dynamic=True), torch.export.Dim.AUTO
    program = torch.export.export(Model(build(vmap)), (numbers(device, 7, 9),), dynamic_shapes=(((dynamic,) * 2,),))
    for x in (numbers(device, 7, 9), numbers(device, 6, 7), numbers(device, 8, 8)):
        for each in (compiled, program.run_decompositions().module()):
            assert_same(each(x), build(loop)(x))


def test_a_padded_copy_in_a_graph_that_is_compiled_later(device):
    build, shape = ALIGNED["views of a result"]
    traced = torch.fx.experimental.proxy_tensor.make_fx(build(vmap))(x := numbers(device, *shape))
    assert_same(torch.compile(traced, backend="aot_eager", fullgraph=True)(x), build(loop)(x))


def test_a_kernel_that_stores_an_address_gets_no_padded_copy(device):
    @triton.jit
    def kernel(x, out):
        tl.store(out, x.to(tl.int64) + tl.sum(tl.load(x + tl.arange(0, 2))).to(tl.int64))

    def fn(x):
        kernel[(1,)](x + 1, out := x.new_empty(2, dtype=torch.int64))
        return out

    assert_raises_in_each_way(vmap(fn), [numbers(device, 3, 5)], BatchLayoutError, "are not aligned")


def test_a_descriptor_takes_examples_of_any_size(device):
    fn = lambda x: by_descriptor((x + 1)[:32].view(4, 8))  # noqa: E731
    for each in in_each_way(vmap(fn)):
        assert_same(each(x := numbers(device, 3, 33)), loop(fn)(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: double(x) if x.data_ptr() % 16 else x,
        lambda x: double(x) if x.data_ptr() == x[1:].data_ptr() else x,
        lambda x: double(x) + torch.tensor([x.data_ptr()], device=x.device),
    ],
)
def test_the_address_of_an_example_has_no_value(device, fn):
    assert_raises_in_each_way(vmap(fn), [numbers(device, 3, 5)], WrapperTensorError, "another number for each example")
