"""The analysis of Gluon kernels: warp specialization, barriers, and addresses in shared memory."""

import pytest
import torch
from support import assert_matches_eager, load_source, numbers
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from torch_triton_hop.analysis import op_effects
from torch_triton_hop.analysis.accesses import find_accesses
from torch_triton_hop.analysis.op_effects import Access
from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.description.address import Address
from torch_triton_hop.description.launch import Call

pytestmark = pytest.mark.usefixtures("plugin")


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

SHARED = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)


@gluon.jit
def producer(a, b, tiles, full, empty, steps):
    for step in range(steps):
        mbarrier.wait(empty, (step & 1) ^ 1)
        mbarrier.expect(full, a.block_type.nbytes + b.block_type.nbytes)
        tma_load(a, [0, step * 64], full, tiles.index(0))
        tma_load(b, [step * 64, 0], full, tiles.index(1))


@gluon.jit
def consumer(c, tiles, full, empty, steps):
    total = gl.zeros([64, 64], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    for step in range(steps):
        mbarrier.wait(full, step & 1)
        total = hopper.warpgroup_mma(tiles.index(0), tiles.index(1), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(empty)
    tiles.index(2).store(total.to(gl.float16))
    hopper.fence_async_shared()
    tma_store(c, [0, 0], tiles.index(2))
    tma.store_wait(0)


@gluon.jit
def scribe(settings, log, steps):
    gl.store(log, gl.load(settings) + steps)


@gluon.jit
def matmul_kernel(a, b, c, settings, log, steps):
    tiles = gl.allocate_shared_memory(gl.float16, [3, 64, 64], a.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    full, empty = barriers.index(0), barriers.index(1)
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=1)
    gl.warp_specialize(
        [
            (consumer, (c, tiles, full, empty, steps)),
            (producer, (a, b, tiles, full, empty, steps)),
            (scribe, (settings, log, steps)),
        ],
        [1, 1],
        [24, 24],
    )


def matmul_arguments(a, b, c, settings, log):
    return *(TensorDescriptor.from_tensor(each, [64, 64], SHARED) for each in (a, b, c)), settings, log, 2


def matmul_inputs(device):
    matrices = (numbers(device, *shape, dtype=torch.float16) for shape in ((64, 128), (128, 64), (64, 64)))
    return *matrices, numbers(device, 1), numbers(device, 1)


def test_warp_specialized_matmul_has_exact_accesses():
    accesses = find_accesses(matmul_kernel, Call(matmul_arguments(*matmul_inputs("cpu")), {}), HOPPER)
    assert {(each.access, each.operand) for each in accesses.reasons} == {
        *((Access.READ, name) for name in ("a", "b", "settings")),
        *((Access.WRITE, name) for name in ("c", "log")),
    }


@pytest.mark.gpu
def test_warp_specialized_matmul_matches_eager(functional_backend):
    def fn(a, b, c, settings, log):
        before = c.clone()
        matmul_kernel[(1,)](*matmul_arguments(a, b, c, settings, log))
        return before - c, log + 1

    assert_matches_eager(fn, lambda: matmul_inputs("cuda"), functional_backend)


PRELUDE = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
ROW = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

@gluon.jit
def idle():
    pass

@gluon.jit
def move(src, dst):
    gl.store(dst, gl.load(src))

@gluon.jit
def crossed(x, y):
    return y, x

@gluon.jit
def follow(mailbox, barrier):
    mbarrier.wait(barrier, 0)
    gl.store(mailbox.load(ROW).to(gl.pointer_type(gl.int64)), 1)

@gluon.jit
def kernel(a, b, c, wide):
    i = gl.arange(0, 128, ROW)
    mailbox = gl.allocate_shared_memory(gl.int64, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
"""
FOLLOW = "gl.warp_specialize([(idle, ()), (follow, (mailbox, barrier))], [4], [24])"

# body: (reads, writes, untracked)
BODIES = {
    "gl.warp_specialize([(idle, ()), (move, (a + wide, b)), (crossed, (c, wide))], [1, 1], [24, 24])": (
        "a",
        "b",
        False,
    ),
    "x, y = gl.warp_specialize([(crossed, (a, b)), (idle, ())], [1], [24]); gl.store(x, 1)": ("", "b", False),
    "async_load(mailbox, a + i); async_copy.mbarrier_arrive(barrier)": ("a", "", False),
    "mailbox.store(gl.load(a + i)); gl.store(b + mailbox.load(ROW), 1)": ("a", "b", False),
    "gl.store(gl.set_auto_layout(b + gl.arange(0, 128), ROW), gl.load(a))": ("a", "b", False),
    f"mailbox.store((b + i).to(gl.int64)); {FOLLOW}": ("", "b", True),
    f"async_load(mailbox, a + i); {FOLLOW}": ("a", "", True),
}
if hasattr(gl, "inline_asm"):
    BODIES |= {
        "gl.inline_asm('mbarrier.inval.shared.b64 [$0];', 'r', [barrier])": ("", "", False),
        "gl.inline_asm('ld.global.b64 $0, [$1];', '=l,l', [a], gl.int64, is_pure=True)": ("a", "", False),
    }


def analyzed(body, folder):
    kernel = load_source(f"{PRELUDE}    {body}\n", folder).kernel
    return find_accesses(kernel, Call((*[Address(0, "int64")] * 3, 2**40), {}), HOPPER)


def names(accesses, access):
    return "".join(sorted(accesses.operands(access)))


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body[:60])
def test_reads_and_writes(body, tmp_path):
    accesses = analyzed(body, tmp_path)
    assert (names(accesses, Access.READ), names(accesses, Access.WRITE), accesses.untracked) == BODIES[body]
    assert not names(accesses, Access.WAIT) + names(accesses, Access.SIGNAL)


def test_a_barrier_is_no_address_to_an_unknown_operation(monkeypatch, tmp_path):
    monkeypatch.setattr(op_effects, "_ON_CHIP", ())
    assert analyzed("mbarrier.init(barrier, count=1)", tmp_path).reasons == ()


WAITS = ["while gl.atomic_add(a, 0, sem='relaxed') == 0: pass"]
WAITS += ["gl.inline_asm('ld.acquire.gpu.b64 $0, [$1];', '=l,l', [a], gl.int64)"] * hasattr(gl, "inline_asm")


@pytest.mark.parametrize("wait", WAITS)
def test_a_partition_waits_and_signals(wait, tmp_path):
    launch = "gl.warp_specialize([(idle, ()), (relay, (a, b))], [1], [24])"
    accesses = analyzed(f"{launch}\n\n@gluon.jit\ndef relay(a, b):\n    {wait}\n    gl.atomic_xchg(b, 1)", tmp_path)
    assert (names(accesses, Access.WAIT), names(accesses, Access.SIGNAL)) == ("a", "b")
