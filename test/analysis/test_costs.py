"""`launch_costs` is exact, or says that it does not know."""

import textwrap

import pytest
import torch
import triton
import triton.language as tl
from conformance.mutation import HAS_BLOCK_POINTERS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import double_kernel, load_source, tile_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.analysis import costs, executions
from torch_triton_hop.analysis.costs import Costs
from torch_triton_hop.capture.nonstrict.tracer import _describe
from torch_triton_hop.compat.triton_compiler import HOPPER, Specialization
from torch_triton_hop.description.launch import Call
from torch_triton_hop.runtime.interpreter.execute import interpret

pytestmark = [pytest.mark.usefixtures("plugin"), pytest.mark.once]


def costs_of(kernel, grid, *args, **kwargs):
    return costs.launch_costs(_describe(kernel, Call(args, {**kwargs, "grid": grid, "warmup": False})), HOPPER)


def halves(count):
    return [torch.zeros(64, 64, dtype=torch.float16) for _ in range(count)]


@triton.jit
def one_tile(a, b, c, row, column, M, N, K, BLOCK: tl.constexpr):
    i, j, k = row * BLOCK + tl.arange(0, BLOCK), column * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)
    a, b = a + i[:, None] * K + k[None, :], b + k[:, None] * N + j[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for step in range(tl.cdiv(K, 32)):
        left = K - step * 32
        total = tl.dot(tl.load(a, k[None, :] < left), tl.load(b, k[:, None] < left), total)
        a, b = a + 32, b + 32 * N
    tl.store(c + i[:, None] * N + j[None, :], total, (i[:, None] < M) & (j[None, :] < N))


@triton.jit
def matmul(a, b, c, M, N, K, BLOCK: tl.constexpr = 64):
    one_tile(a, b, c, tl.program_id(0), tl.program_id(1), M, N, K, BLOCK)


@triton.jit
def persistent_matmul(a, b, c, M, N, K, BLOCK: tl.constexpr = 64):
    columns = tl.cdiv(N, BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK) * columns, tl.num_programs(0), flatten=True):
        one_tile(a, b, c, tile // columns, tile % columns, M, N, K, BLOCK)


@pytest.mark.parametrize(("kernel", "grid"), [(matmul, (64, 16)), (persistent_matmul, (132,))])
def test_a_matmul(kernel, grid):
    m, n, k = 4096, 1024, 512
    loaded, stored = {"a": m * k * n // 64, "b": k * n * m // 64, "c": 0}, {"a": 0, "b": 0, "c": m * n}
    assert costs_of(kernel, grid, *halves(3), m, n, k) == Costs(2 * m * n * k, loaded, stored)


def test_padding_counts():
    assert costs_of(matmul, (16, 16), *halves(3), 1000, 1000, 1000).flops == 2 * 1024**3
    assert costs_of(double_kernel, (2,), *halves(2), 100, 64) == Costs(
        0, {"src": 128, "dst": 0}, {"src": 0, "dst": 128}
    )


def test_a_huge_grid_is_no_work_if_its_programs_are_alike():
    assert costs_of(matmul, (2**24, 2**15), *halves(3), 2**30, 2**21, 2**10).flops == 2**62


def test_descriptors_count_by_their_blocks():
    descriptors = [TensorDescriptor.from_tensor(each, [8, 16]) for each in halves(2)]
    assert costs_of(tile_kernel, (3, 2), *descriptors) == Costs(0, {"src": 768, "dst": 0}, {"src": 0, "dst": 768})


def test_a_descriptors_shape_and_the_items_of_a_tuple_are_known():
    @triton.jit
    def kernel(source, rest, extra=5):
        for _ in range(source.shape[0] + source.strides[0] + rest[1] + rest[2] + extra):
            tl.store(rest[0], tl.sum(source.load([0, 0])))

    source = TensorDescriptor.from_tensor(torch.zeros(24, 16), [1, 16])
    found = costs_of(kernel, (1,), source, (torch.zeros(1), 1, 100))
    assert (found.loaded, found.stored) == ({"source": 146 * 16, "rest.0": 0}, {"source": 0, "rest.0": 146})


def test_an_address_counts_in_bytes():
    @triton.jit
    def kernel(address):
        tl.store(address.to(tl.pointer_type(tl.float32)) + tl.arange(0, 8), 0)

    class Model(torch.nn.Module):
        def forward(self, x):
            found.append(costs_of(kernel, (1,), x.data_ptr()))
            return x + 1

    found = []
    torch.export.export(Model(), (torch.zeros(8),), strict=False)
    assert found[0].stored == {"address": 32}


def test_gluon():
    @gluon.jit
    def kernel(out, n):
        shared: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=32, element_bitwidth=16, rank=2)
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16])
        a, b = (
            gl.allocate_shared_memory(gl.float16, [64, 16], shared),
            gl.allocate_shared_memory(gl.float16, [16, 32], shared),
        )
        total = gl.zeros([64, 32], gl.float32, layout)
        for _ in range(n):
            total = hopper.warpgroup_mma(a, b, total)

    assert costs_of(kernel, (2,), torch.zeros(1), 3).flops == 6 * 2 * 64 * 32 * 16


PROGRAM = """
import triton
import triton.language as tl

@triton.jit
def dot():
    block = tl.zeros([16, 16], tl.float16)
    return tl.dot(block, block)

@triton.jit
def touch(pointer):
    tl.store(pointer, 1)

@triton.jit(noinline=True)
def clipped(x, limit):
    if x > limit:
        return limit
    return x

@triton.jit
def kernel(a, b, n):
    p, q = tl.program_id(0), tl.program_id(1)
"""
DOT = 2 * 16**3
PACKED = "tl.zeros([16, 32], tl.uint8)"  # 16 x 64 values


@pytest.fixture(scope="module")
def kernel_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    return lambda body: load_source(PROGRAM + textwrap.indent(body, "    ") + "\n", folder).kernel


def integers(count):
    return [torch.zeros(1, dtype=torch.int32) for _ in range(count)]


# body: the dots that a grid of 4 x 3 runs with n = 10
DOTS = {
    "for _ in range(0, (p + 1) * 64, 32): dot()": 3 * (2 + 4 + 6 + 8),  # causal
    "for i in range(n):\n    for _ in range(i + q): dot()": 4 * (45 + 55 + 65),
    "for i in range(n, 0, -3):\n    if i > 4: dot()": 12 * 2,
    "for _ in range(n, p): dot()": 0,
    "if p >= 3: return\nif q == 0:\n    if p == 0: return\n    n = 1\nfor _ in range(n): dot()": 2 + 60,
    "for _ in range(clipped(p * 5, n)): dot()": 3 * (0 + 5 + 10 + 10),
    "while p < n:\n    dot()\n    p += tl.num_programs(0)": 3 * 10,
    "while p < n: p += 4\nfor _ in range(p): dot()": 3 * (12 + 13 + 10 + 11),
    "k = 0\nfor _ in range(n):\n    k = tl.where(k == 2, 0, k + 1)\n    if k == 0: dot()": 12 * 3,
    "k = 0\nfor i in range(p): k += i\nfor _ in range(k): dot()": 3 * (0 + 0 + 1 + 3),
    "if p > 0:\n    for _ in range(n // p): dot()": 3 * (10 + 5 + 3),
    "if n * 2**28 < 0: dot()": 12,
    "if (-n).to(tl.uint32) > 5: dot()": 12,
    "if n < 0:\n    for _ in range(tl.load(a)): dot()": 0,
    "if tl.load(a) > 0: touch(b)\ndot()": 12,
    "tl.dot(tl.zeros([2, 16, 32], tl.float16), tl.zeros([2, 32, 64], tl.float16))": 12 * 16,
    f"tl.dot_scaled({PACKED}, None, 'e2m1', tl.zeros([64, 16], tl.bfloat16), None, 'bf16')": 12 * 4,
    "for _ in range(tl.load(a)): dot()": None,
    "if tl.load(a) > 0: dot()": None,
    "if tl.load(a) > 0: return\ndot()": None,
    "while tl.atomic_add(a, 1) < n: dot()": None,
    "if tl.load(a) > 0: n = 3\nfor _ in range(n): dot()": None,
    "for _ in range(n):\n    if p > 0: dot()\n    p = tl.load(a)": None,
    "if a.to(tl.int64) % 256 == 0: dot()": None,
    "for _ in range(n // p): dot()": None,
    "for _ in range(0, n, p): dot()": None,
    "tl.inline_asm_elementwise('mma.sync', '=r,r', [n], tl.int32, is_pure=True, pack=1)": None,
}


@pytest.mark.parametrize("body", DOTS)
def test_control_flow(kernel_with, body):
    assert costs_of(kernel_with(body), (4, 3), *integers(2), 10).flops == (DOTS[body] and DOTS[body] * DOT)


# body: what one program loads from a and b, and stores to a and b
TRAFFIC = {
    "touch(a); touch(b); touch(b)": (0, 0, 1, 2),
    "tl.atomic_add(a + tl.arange(0, 4), 1)": (4, 0, 4, 0),
    "tl.load(a.to(tl.pointer_type(tl.int8)) + tl.arange(0, 16))": (4, 0, 0, 0),
    "tl.load(tl.make_block_ptr(a, [n, n], [n, 1], [0, 0], [4, 8], [1, 0]))": (32, 0, 0, 0),
    "tl.make_tensor_descriptor(a, [n, 8], [8, 1], [2, 8]).load([0, 0])": (16, 0, 0, 0),
    "tl.make_tensor_descriptor(a, [n, 8], [8, 1], [1, 8]).gather(tl.arange(0, 16), 0)": (128, 0, 0, 0),
    "n = tl.load(a)\nfor _ in range(n): touch(b)": (1, 0, 0, None),
    "touch(tl.where(tl.load(a) > 0, a, b))": (1, 0, None, None),
    "touch(tl.load(a).to(tl.int64).to(tl.pointer_type(tl.int32)))": (1, 0, None, None),
    "tl.inline_asm_elementwise('', '=r,l', [b], tl.int32, is_pure=False, pack=1); touch(a)": (0, None, 1, None),
}


@pytest.mark.parametrize("body", TRAFFIC)
def test_traffic(kernel_with, body):
    if "make_block_ptr" in body and not HAS_BLOCK_POINTERS:
        pytest.skip("this Triton has no block pointers")
    found = costs_of(kernel_with(body), (1,), *integers(2), 10)
    assert (*found.loaded.values(), *found.stored.values()) == TRAFFIC[body]


def test_an_empty_grid_costs_nothing(kernel_with):
    assert costs_of(kernel_with("for _ in range(tl.load(a) + p): dot()"), (0, 2), *integers(2), 10).flops == 0


def test_an_unknown_operation_may_be_a_dot(kernel_with, monkeypatch):
    monkeypatch.setattr(costs, "_WITHOUT_DOTS", costs._WITHOUT_DOTS - {"tt.reduce"})
    assert costs_of(kernel_with("tl.sum(tl.arange(0, 4))"), (1,), *integers(2), 10).flops is None


@pytest.mark.parametrize(
    ("body", "grid", "stored"),
    [
        ("touch(a)\nif p > 0: touch(b)", (executions.MAX_POINTS + 1,), executions.MAX_POINTS + 1),
        ("touch(a)\nif p > q: touch(b)", (2**11, 2**11), 2**22),
        ("for i in range(n):\n    touch(a)\n    if i > 0: touch(b)", (1,), 2**30),
        ("for _ in range(n):\n    touch(a)\n    p += 1\n    if p > 5: touch(b)", (1,), 2**30),
        ("touch(a)\nwhile n > 0: touch(b)", (1,), 1),
    ],
)
def test_past_the_limits_only_what_needs_more_work_is_unknown(kernel_with, body, grid, stored):
    assert costs_of(kernel_with(body), grid, *integers(2), 2**30).stored == {"a": stored, "b": None}


def test_other_sizes_need_no_new_ttir(monkeypatch):
    arguments = halves(3)
    launch = _describe(matmul, Call((*arguments, 128, 128, 96), {"grid": (2, 2), "warmup": False}))
    costs_of(matmul, (1, 1), *arguments, 64, 64, 64)
    monkeypatch.delattr(Specialization, "generate_ttir")
    assert costs.launch_costs(launch, HOPPER).flops == 2 * 128 * 128 * 96


def operations(inner):
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // ({} | 1))", "({} % ({} | 1))", "({} ^ {})"]
    forms += ["({} >> ({} & 3))", "({} << ({} & 31))", "tl.minimum({}, {})", "tl.maximum({}, {})", "clipped({}, {})"]
    forms += ["({} < {}).to(tl.int32)", "({}.to(tl.uint8) // ({} | 1).to(tl.uint8)).to(tl.int32)"]
    forms += ["({}.to(tl.uint32) >= {}.to(tl.uint32)).to(tl.int32)", "({} * 50).to(tl.int8).to(tl.int32) + tl.abs({})"]
    return st.builds(lambda form, *operands: f"({form.format(*operands)})", st.sampled_from(forms), inner, inner)


NUMBERS = st.recursive(st.sampled_from(["p", "q", "n", "k", "(p - 2)", "tl.num_programs(1)"]), operations, max_leaves=3)


def compound(inner):
    forms = [
        "if {x} > {y}:\n{0}",
        "if {x} != {y}:\n{0}\nelse:\n{1}",
        "for i{id} in range({x} % 3, {y} % 7, 2):\n    k += i{id}\n{0}",
        "for i{id} in range({x} % 5, -1, -1):\n    if i{id} > {y}:\n        tl.atomic_add(b, 1)\n{0}",
        "w{id} = {x} % 4\nwhile w{id} > 0:\n    w{id} -= 1\n{0}",
    ]

    def write(form, x, y, *bodies):
        return form.format(*(textwrap.indent(each, "    ") for each in bodies), x=x, y=y, id=len(bodies[0]))

    statement = st.builds(write, st.sampled_from(forms), NUMBERS, NUMBERS, inner, inner)
    return st.lists(statement | inner, min_size=1, max_size=2).map("\n".join)


SIMPLE = st.sampled_from(["tl.atomic_add(a, 1)", "tl.atomic_add(b, 1)"]) | NUMBERS.map("k = {}".format)
BLOCKS = compound(st.recursive(SIMPLE, compound, max_leaves=4))


@settings(max_examples=60)
@given(BLOCKS, NUMBERS, BLOCKS, st.tuples(st.integers(1, 4), st.integers(1, 3)), st.integers(2, 9))
def test_the_counts_are_those_of_a_run(kernel_with, first, condition, second, grid, n):
    last = "for _ in range(k & 7): tl.atomic_add(a, 1)"
    kernel, (a, b) = kernel_with(f"k = p\n{first}\nif {condition} == 2: return\n{second}\n{last}"), integers(2)
    interpret(kernel, grid, Call((a, b, n), {}))  # also beside a GPU, where each example would take a compilation
    assert costs_of(kernel, grid, a, b, n).stored == {"a": a.item(), "b": b.item()}
