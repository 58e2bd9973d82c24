"""Which operands a kernel accesses at an offset that it has loaded or is given."""

import pytest
import torch
import triton
import triton.language as tl
from support import load_source
from torch.fx.experimental.proxy_tensor import make_fx
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.analysis.accesses import Accesses, find_accesses
from torch_triton_hop.analysis.op_effects import Access
from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.description.address import Address
from torch_triton_hop.description.launch import Call, Description
from torch_triton_hop.errors import UnsupportedLaunchError
from torch_triton_hop.ops.hop import mutation

pytestmark = pytest.mark.usefixtures("plugin")

PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def fetch(pointer):
    return tl.load(pointer)

@triton.jit(noinline=True)
def clear(pointer, offset):
    tl.store(pointer + offset, 0)

@triton.jit
def either(n, first, second):
    if n > 0:
        return first
    return second

@triton.jit
def run(value, PURE: tl.constexpr):
    return tl.inline_asm_elementwise("", "=r,l", [value], tl.int32, is_pure=PURE, pack=1)

@triton.jit
def kernel(a, b, table, host, n):
    i = tl.arange(0, 8)
    k = tl.load(table)
"""

# body: the operands that it indexes.
BODIES = {
    "tl.store(a + n + i, k)": "",
    "p = a + k; tl.store(b, 0)": "",
    "tl.store(a + k, tl.load(b))": "a",
    "tl.store(a, tl.load(b + k))": "b",
    "tl.atomic_add(a + tl.atomic_add(b, 1), 1)": "a",
    "tl.store(a + (n - k.to(tl.float32).to(tl.int64) * 2), 0)": "a",
    "tl.store(a + tl.cumsum((k > i).to(tl.int32), 0), 0)": "a",
    "tl.store(a + i, tl.load(b + i, i < k, k), i < k)": "",
    "tl.store(a + tl.where(k > 0, n, 0), 0); tl.store(b + tl.where(n > 0, k, 0), 0)": "b",
    "if k > 0:\n        n += 1\n    tl.store(a + n, 0)": "",
    "if n > 0:\n        n = k\n    tl.store(a + n, 0)": "a",
    "for j in range(k):\n        tl.store(a + j, 0); b += 1\n    tl.store(b, 0)": "",
    "for j in tl.range(n, k, 2):\n        tl.store(a + j, 0)": "",
    "for j in range(k, n):\n        tl.store(a + j, 0)": "a",
    "for j in range(0, n, k):\n        tl.store(a + j, 0)": "a",
    "for j in range(n):\n        tl.store(a, 0); a += k": "a",
    "while n < k:\n        tl.store(a + n, 0); n += 1": "",
    "while n > 0:\n        n = tl.load(a + n)": "a",
    "tl.store(a + fetch(b), 0)": "a",
    "tl.store(a + either(n, n, k), 0); tl.store(b, 0)": "a",
    "tl.load(tl.make_block_ptr(a, [k], [1], [0], [8], [0]), boundary_check=[0])": "",
    "tl.load(tl.make_block_ptr(a, [n], [k], [0], [8], [0]))": "a",
    "tl.load(tl.make_block_ptr(a, [n], [1], [k], [8], [0]))": "a",
    "tl.load(tl.advance(tl.make_block_ptr(a, [n], [1], [0], [8], [0]), [k]))": "a",
    "tl.make_tensor_descriptor(a, [k], [1], [8]).store([0], i + k)": "",
    "tl.make_tensor_descriptor(a + k, [n], [1], [8]).load([0])": "a",
    "tl.make_tensor_descriptor(a, [n], [1], [8]).load([k])": "a",
    "host.store([k], host.load([k]))": "",
    "tl.store(a + host.load([0]), 0)": "a",
    "tl.store(a + tl.extra.cuda.globaltimer(), 0)": "a",
    "clear(a, k); clear(b, n)": "a",
    "fetch(a + k); fetch(b)": "a",
    "tl.store((a.to(tl.int64) + k).to(a.dtype), 0)": "a",
    "tl.store(k.to(tl.int64).to(a.dtype) + k, 0)": "",
    "tl.store(a + run(n, False), 0); tl.store(b + run(n, True), 0)": "a",
    "tl.store(a + run(a, True), 0); tl.store(b + run(k, True), 0)": "ab",
    "run(a + k, False); run(b, False)": "a",
}


@pytest.mark.parametrize("body", BODIES, ids=lambda body: " ".join(body.split())[:60])
def test_indexed(body, tmp_path):
    if "make_block_ptr" in body and not hasattr(tl, "advance"):
        pytest.skip("this Triton has no block pointers")
    kernel = load_source(f"{PRELUDE}    {body}\n", tmp_path).kernel
    host = TensorDescriptor.from_tensor(torch.zeros(8, dtype=torch.int32), [8])
    accesses = find_accesses(kernel, Call((*[Address(0, "int32")] * 3, host, 5), {}), HOPPER)
    expected = set(BODIES[body])
    assert accesses.operands(Access.INDEX) == Accesses.decode(accesses.encode()).operands(Access.INDEX) == expected


@pytest.mark.parametrize("last", [False, True])
def test_every_config_counts(last, device):
    @triton.autotune([triton.Config({"GATHER": gather}) for gather in (False, last)], key=[])
    @triton.jit
    def kernel(table, src, out, GATHER: tl.constexpr):
        if GATHER:
            src += tl.load(table)
        tl.store(out, tl.load(src))

    def fn(table, src, out):
        kernel[(1,)](table, src, out)

    inputs = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(3))
    graph = torch._dynamo.export(fn)(*inputs).graph_module.graph
    (launch,) = graph.find_nodes(op="call_function", target=mutation)
    assert Description.from_text(launch.args[0]).indexed == (("src",) if last else ())
    assert ('"indexed"' in launch.args[0]) == last


# body: the operands to whose address it adds `n`
DISPLACED = {
    "tl.store(a + n + i, tl.load(b + i))": "a",
    "tl.store(a + i, tl.load(b - tl.program_id(0) * n))": "b",
    "tl.store(a + i, tl.load(b + i, i < n, n), i < n)": "",
    "for j in range(n):\n        tl.store(a + j, 0); tl.store(b, 0); b += n": "b",
    "clear(a, 1); clear(b, n)": "b",
    "tl.store(a + either(n, 1, 2), 0); tl.store(b + either(1, n, 2), 0)": "b",
    "tl.make_tensor_descriptor(a, [n], [1], [8]).store([0], host.load([n]))": "",
}


@pytest.mark.parametrize("body", DISPLACED, ids=lambda body: " ".join(body.split())[:60])
def test_numbers_that_go_into_offsets(body, tmp_path):
    kernel = load_source(f"{PRELUDE}    {body}\n", tmp_path).kernel
    host = TensorDescriptor.from_tensor(torch.zeros(8, dtype=torch.int32), [8])
    accesses = find_accesses(kernel, Call((*[Address(0, "int32")] * 3, host, 5), {}), HOPPER)
    assert accesses.offsets == Accesses.decode(accesses.encode()).offsets == {(each, "n") for each in DISPLACED[body]}


@triton.jit
def increment_at_kernel(base, distance, n):
    i = tl.arange(0, 128)
    at = base + distance + i
    tl.store(at, tl.load(at, i < n) + 1, i < n)


@pytest.mark.parametrize("dynamic", [False, True])
def test_distance_that_the_caller_passes(device, functional_backend, dynamic):
    def fn(a, b, distance):
        b.mul_(2)
        increment_at_kernel[(1,)](a, distance, a.numel())
        return a + b

    compiled = torch.compile(fn, backend=functional_backend, dynamic=dynamic, fullgraph=True)
    for order in (1, -1):
        a, b = [torch.ones(128, device=device) for _ in range(2)][::order]
        result = compiled(a, b, (b.data_ptr() - a.data_ptr()) // 4)
        assert [each.unique().tolist() for each in (result, a, b)] == [[4], [1], [3]]


def test_a_small_step_back_may_leave_a_large_tensor(device):
    x = torch.zeros(128, device=device)
    graph = torch._dynamo.export(lambda x: increment_at_kernel[(1,)](x, -16, 0))(x).graph_module.graph
    (launch,) = graph.find_nodes(op="call_function", target=mutation)
    assert Description.from_text(launch.args[0]).indexed == ("base",)


def test_an_offset_within_the_tensor_leads_nowhere(device):
    x = torch.zeros(128, device=device)
    graph = torch._dynamo.export(lambda x: increment_at_kernel[(1,)](x, 64, 64))(x).graph_module.graph
    (launch,) = graph.find_nodes(op="call_function", target=mutation)
    assert Description.from_text(launch.args[0]).indexed == ()


# body: whether it is sure to leave `a`, which has 128 elements, when `n` is 5
LEAVING = {
    "tl.store(a + 128 + i, 0)": True,
    "tl.store(a + 127 + i, 0, i < 1)": False,
    "tl.store(b, tl.load(a + n * 32 + i, i < n, 0).sum())": True,
    "tl.store(a + n * 16 + tl.program_id(0) * 4096, 0)": False,
    "tl.atomic_add(a - (n << 4) + i[:, None], 1)": True,
    "tl.store((a.to(tl.int64) + 512).to(a.dtype), 0)": True,
    "tl.store(a.to(tl.pointer_type(tl.int8)) + 511, 0)": False,
    "tl.store(a + i - 1, 0, i > 0)": False,
    "tl.store(a + i - 1, 0, i > k)": False,
    "tl.store(a + k * 4096 + i, 0); tl.store(a + k - 4096, 0)": False,
    "tl.store(a + (n - 2) * 16, 0)": False,
    "clear(a, tl.cdiv(n, 2) * 43)": True,
    "clear(a, tl.cdiv(n, 2) * 42)": False,
    "for j in range(n):\n        tl.store(a + j - 64, 0)": True,
    "for j in range(5, n):\n        tl.store(a + j - 64, 0)": False,
    "for j in range(n, 0, -1):\n        tl.store(a + j - 1, 0)": False,
    "if n > 5:\n        tl.store(a - 1, 0)": False,
    "if n > 5:\n        tl.store(a, 0)\n    else:\n        tl.store(a - 1, 0)": True,
    "if tl.program_id(0) >= n:\n        return\n    tl.store(a - 1, 0)": True,
    "if tl.program_id(0) == 0:\n        return\n    tl.store(a - 1, 0)": False,
}


@pytest.mark.parametrize("body", LEAVING, ids=lambda body: " ".join(body.split())[:60])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_launch_that_is_sure_to_leave_its_storage_is_untracked(body, tmp_path, dynamic):
    kernel = load_source(f"{PRELUDE}    {body}\n", tmp_path).kernel

    def fn(a, b, c):
        kernel[(1,)](a, b, b, 0, c.numel())

    inputs = (torch.zeros(size, dtype=torch.int32) for size in (128, 8, 5))
    graph = make_fx(fn, tracing_mode="symbolic" if dynamic else "fake")(*inputs).graph
    (launch,) = graph.find_nodes(op="call_function", target=mutation)
    assert Description.from_text(launch.args[0]).may_write_anything == LEAVING[body]


@triton.jit
def increment_far_kernel(base, steps, STEP: tl.constexpr, DISTANCE: tl.constexpr):
    at = base + steps * STEP + DISTANCE + tl.arange(0, 128)
    tl.store(at, tl.load(at) + 1)


@pytest.mark.parametrize("how", ["a constexpr", "a small number"])
def test_a_distance_that_is_known_while_tracing(device, functional_backend, how):
    a, b = (torch.ones(128, device=device) for _ in range(2))
    distance = (b.data_ptr() - a.data_ptr()) // 4
    numbers = (0, 0, distance) if how == "a constexpr" else (2, distance // 2, 0)

    def fn(a, b):
        b.mul_(2)
        increment_far_kernel[(1,)](a, *numbers)
        return a + b

    result = torch.compile(fn, backend=functional_backend, fullgraph=True)(a, b)
    assert [each.unique().tolist() for each in (result, a, b)] == [[4], [1], [3]]


class Apart(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.ones(128, device=device)) for _ in range(2))
        self.distance = (self.b.data_ptr() - self.a.data_ptr()) // 4

    def forward(self, x):
        increment_far_kernel[(1,)](self.a, 0, 0, self.distance)
        return x * 2


@pytest.mark.once
@torch.no_grad()
def test_weights_at_a_distance_are_not_moved_apart(device):
    model, x = Apart(device), torch.ones(128, device=device)
    with pytest.raises(UnsupportedLaunchError, match=r"(?s)steps out of the storage of `base`.*test_indexed.py"):
        torch.export.export(model, (x,))
    with torch._inductor.config.patch(freezing=True):
        torch.compile(model)(x)
    assert model.b.unique().tolist() == [2]
