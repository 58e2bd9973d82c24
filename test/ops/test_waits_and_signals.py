"""Which operands a kernel waits on or signals through, and whether it only reads through unknown addresses."""

import pytest
import torch
import triton
import triton.language as tl
from support import load_source

from torch_triton_hop.analysis.accesses import Accesses, find_accesses
from torch_triton_hop.analysis.op_effects import Access
from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.description.address import Address
from torch_triton_hop.description.launch import Call, Description
from torch_triton_hop.ops.hop import mutation

pytestmark = pytest.mark.usefixtures("plugin")


PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def peek(flag):
    return tl.atomic_add(flag, 0, sem="relaxed")

@triton.jit
def is_set(flag):
    if peek(flag) > 0:
        return True
    return False

@triton.jit
def spin(flag):
    while peek(flag) == 0:
        pass

@triton.jit
def run(code: tl.constexpr, pointer):
    return tl.inline_asm_elementwise(code, "=r,l", [pointer], tl.int32, is_pure=False, pack=1)

@triton.jit
def run_alone(code: tl.constexpr):
    return tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)

@triton.jit
def kernel(a, b, x, n):
    i = tl.arange(0, 8)
"""
DTYPES = {"a": "int32", "b": "int32", "x": "float32"}

# body: (waits, signals)
BODIES = {
    "tl.store(b, tl.load(a))": ("", ""),
    "while tl.load(a + n) > 0:\n        n += 1": ("", ""),
    "tl.store(b, tl.load(a, volatile=True))": ("a", ""),
    "tl.store(b, tl.load(a, cache_modifier='.cg'))": ("", ""),
    "tl.atomic_add(x + i, 1.0); tl.atomic_max(a + i, i); tl.atomic_min(x + i, 1.0)": ("", ""),
    "tl.atomic_add(a + tl.load(b + i), 1)": ("", ""),
    "tl.store(b + tl.atomic_add(a + i, 1), i)": ("", ""),
    "tl.atomic_add(x, 1.0); tl.atomic_max(x, tl.load(x + 1))": ("", ""),
    "tl.make_tensor_descriptor(a, [8], [1], [8]).atomic_add([0], i)": ("", ""),
    "tl.store(b, tl.atomic_xchg(a, 1, sem='relaxed', scope='sys'))": ("", ""),
    "while n > 0:\n        n -= 1; i += tl.atomic_add(a + i, 1)\n    tl.store(b + i, i)": ("", ""),
    "n = peek(a)\n    while n > 0:\n        n -= 1": ("", ""),
    "tl.atomic_add(a, 1)": ("", "a"),
    "tl.atomic_add(a + tl.arange(0, 1), 1)": ("", "a"),
    "tl.atomic_max(a, n)": ("", "a"),
    "tl.atomic_xchg(a + i, 1)": ("", "a"),
    "tl.atomic_xchg(x, 1.0)": ("", "x"),
    "tl.atomic_add(x + i, 1.0, sem='release')": ("", "x"),
    "tl.atomic_add(x + i, 1.0, None, 'acquire')": ("x", ""),
    "tl.atomic_add(x + i, 1.0, scope='sys')": ("", "x"),
    "if tl.atomic_add(a, 1) == n:\n        tl.store(b, 1)": ("a", "a"),
    "while tl.atomic_add(a, 0) == 0:\n        pass": ("a", ""),
    "while tl.atomic_cas(a, 1, 1) != 1:\n        pass": ("a", ""),
    "while tl.atomic_cas(a, 1, 2, sem='acquire') != 1:\n        pass": ("a", ""),
    "while tl.atomic_cas(a, 0, 1) == 1:\n        pass\n    tl.store(b, 1); tl.atomic_xchg(a, 0)": ("a", "a"),
    "seen = tl.atomic_add(a, 1)\n    while seen < n:\n        seen = tl.atomic_add(a, 0)": ("a", "a"),
    "while tl.min(tl.atomic_add(x + i, 0.0)) == 0:\n        pass": ("x", ""),
    "while n > 0:\n        if peek(a) > 0:\n            n = 0": ("a", ""),
    "while not is_set(a):\n        pass": ("a", ""),
    "spin(b); tl.atomic_xchg(a, 1, sem='release')": ("b", "a"),
    "run('ld.acquire.sys.global.b32 $0, [$1];', a)": ("a", ""),
    "run('{ .reg .pred p; again:ld.volatile.global.b32 $0, [$1]; @p bra again; }', a.to(tl.int64))": ("a", ""),
    "run('@!%p1 st.release.gpu.global.b32 [$1], 1;', a)": ("", "a"),
    "run('red.global.add.u32 [$1], 1;', a)": ("", "a"),
    "run('atom.global.cas.b32 $0, [$1], 0, 1;', a)": ("a", "a"),
    "run('membar.sys; st.global.b32 [$1], 1;', a)": ("a", "a"),
    "run('red.global.add.f32 [$1], 1.0;', x); run('ld.global.nc.b32 $0, [$1]; // no fence', a)": ("", ""),
    "run_alone('griddepcontrol.wait;'); tl.store(a, tl.extra.cuda.globaltimer())": ("", ""),
    "run_alone('fence.sc.sys;'); tl.atomic_xchg(a, 1, sem='relaxed'); tl.store(b, 1); tl.store(x, 1)": ("", "ab"),
}
if hasattr(tl, "atomic_poll"):
    BODIES |= {
        "tl.atomic_poll(a, 1, sem='relaxed'); tl.atomic_store(b, 1)": ("a", "b"),
        "tl.atomic_store(b, tl.atomic_load(a), sem='relaxed')": ("a", ""),
        "while tl.atomic_load(a, sem='relaxed') == 0:\n        tl.atomic_load(b, sem='relaxed')": ("a", ""),
    }


def accesses_of(kernel):
    return find_accesses(kernel, Call((*(Address(0, dtype) for dtype in DTYPES.values()), 5), {}), HOPPER)


def ordering(accesses):
    return tuple("".join(sorted(accesses.operands(access))) for access in (Access.WAIT, Access.SIGNAL))


@pytest.mark.parametrize("body", BODIES, ids=lambda body: " ".join(body.split())[:60])
def test_waits_and_signals(body, tmp_path):
    kernel = load_source(f"{PRELUDE}    {body}\n", tmp_path).kernel
    accesses = accesses_of(kernel)
    assert ordering(accesses) == ordering(Accesses.decode(accesses.encode())) == BODIES[body]


def described(fn, *inputs):
    graph = torch._dynamo.export(fn)(*inputs).graph_module.graph
    (launch,) = graph.find_nodes(op="call_function", target=mutation)
    return Description.from_text(launch.args[0])


def test_every_config_counts(device):
    @triton.autotune([triton.Config({"SYNC": sync}) for sync in (False, True)], key=[])
    @triton.jit
    def kernel(ready, done, SYNC: tl.constexpr):
        tl.atomic_add(done, tl.load(ready, volatile=SYNC), sem="release" if SYNC else "relaxed")

    def fn(ready, done):
        kernel[(1,)](ready, done)

    description = described(fn, *(torch.ones(1, dtype=torch.int32, device=device) for _ in range(2)))
    assert (description.writes, description.waits, description.signals) == (("done",), ("ready",), ("done",))


@pytest.mark.parametrize("later", ["read", "write", "wait", "escape"])
def test_untracked_reads_only_holds_for_every_config(later, device):
    @triton.autotune([triton.Config({"USE": use, "num": number}) for number, use in enumerate(("read", later))], key=[])
    @triton.jit
    def kernel(table, out, USE: tl.constexpr, num: tl.constexpr):
        target = tl.load(table).to(out.dtype)
        tl.store(out, tl.load(target, volatile=USE == "wait"))
        if USE == "write":
            tl.store(target, 1)
        if USE == "escape":
            tl.store(out, table.to(tl.int64))

    def fn(table, out):
        kernel[(1,)](table, out)

    out = torch.zeros(1, dtype=torch.int64, device=device)
    description = described(fn, torch.tensor([out.data_ptr()], device=device), out)
    assert (description.untracked, description.untracked_reads_only) == (True, later == "read")
