"""Descriptors: Gluon's, fields set on the host, and ones that become invalid."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, numbers, tile_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.description.launch import Description

pytestmark = pytest.mark.usefixtures("plugin")


def test_fields_set_on_the_host(device, backend):
    def fn(x, other):
        out = torch.zeros_like(x)
        src, dst = TensorDescriptor.from_tensor(other, [1, 4]), TensorDescriptor.from_tensor(out, [16, 32])
        src.base, src.shape, src.padding = x, [x.shape[0] - 3, 24], "nan"
        src.strides = list(x.stride())
        src.block_shape[0], src.block_shape[1] = dst.block_shape
        tile_kernel[(1, 1)](src, dst)
        return out

    assert_matches_eager(fn, lambda: [numbers(device, 16, 32), numbers(device, 4, 4)], backend, dynamic=True)


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="this Triton has no such field")
def test_rounding_flag_travels(device):
    def fn(x):
        tile_kernel[(1, 1)](*(TensorDescriptor.from_tensor(x, [16, 32], round_f32_to_tf32=on) for on in (True, False)))

    recorder = Recorder()
    torch.compile(fn, backend=recorder, fullgraph=True)(numbers(device, 16, 32))
    metadata = recorder.launches[0].kwargs["tma_descriptor_metadata"]
    assert [fields.get("round_f32_to_tf32") for fields in metadata.values()] == [True, None]


def test_a_copy_of_a_descriptor(device):
    def fn(x, out):
        src = TensorDescriptor.from_tensor(x, [16, 32])
        tile_kernel[(1, 1)](src, dataclasses.replace(src, base=out))
        return out + 1

    assert_matches_eager(fn, lambda: [numbers(device, 16, 32) for _ in range(2)], "aot_eager", fullgraph=False)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_input_that_loses_its_alignment_raises(device, functional_backend, fullgraph, dynamic):
    def fn(x):
        out = torch.zeros_like(x)
        tile_kernel[(1, 1)](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32]))
        return out

    compiled = torch.compile(fn, backend=functional_backend, dynamic=dynamic, fullgraph=fullgraph)
    memory = numbers(device, 600)
    for start in (0, 4):
        assert torch.equal(compiled(x := memory[start : start + 512].view(16, 32)), x * 2)
    with pytest.raises(tth.TritonHopError if fullgraph else AssertionError, match="base must be 16-byte aligned"):
        compiled(memory[1:513].view(16, 32))


def test_descriptor_that_data_makes_invalid_raises(device, functional_backend):
    def fn(x, holder):
        out = torch.zeros_like(x)
        src = TensorDescriptor(x, [16, 32], [holder.item(), 1], [16, 32])
        tile_kernel[(1, 1)](src, TensorDescriptor.from_tensor(out, [16, 32]))
        return out

    compiled, x = torch.compile(fn, backend=functional_backend, fullgraph=True), numbers(device, 16, 32)
    assert torch.equal(compiled(x, torch.tensor(32)), x * 2)
    with pytest.raises((AssertionError, tth.TritonHopError), match="strides must be 16-byte aligned"):
        compiled(x, torch.tensor(31))


@triton.jit
def ragged_kernel(src, dst, start, rows):
    store_ragged(dst, start, rows, [0, 0], load_ragged(src, start, rows, [0, 0]) * 2)


def ragged(x, out):
    ragged_kernel[(1,)](
        create_ragged_descriptor(x, [16, 32]), create_ragged_descriptor(out, [16, 32]), 3, x.shape[0] // 4
    )
    return out + 1


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def gluon_kernel(src, dst, plain, LAYOUT: gl.constexpr):
    tile = gl.allocate_shared_memory(src.dtype, src.block_type.shape, src.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, src.block_type.nbytes)
    tma_load(src, [0, 0], arrived, tile)
    mbarrier.wait(arrived, 0)
    mbarrier.invalidate(arrived)
    tma_store(dst, [0, 0], tile)
    tma.store_wait(0)
    gl.store(plain + gl.arange(0, 32, layout=LAYOUT), 7.0)


SHARED = gl.NVMMASharedLayout.get_default_for([16, 32], gl.float32)
BLOCKED = gl.BlockedLayout([1], [32], [4], [0])


def gluon_with_global_layouts(x, out):
    plain = x.new_zeros(32)
    gluon_kernel[(1,)](
        *(hopper.TensorDescriptor.from_tensor(each, [16, 32], SHARED) for each in (x, out)), plain, BLOCKED
    )
    return out + plain


def gluon_with_local_layouts(x, out):
    plain, shared = x.new_zeros(32), gl.NVMMASharedLayout.get_default_for([16, 32], gl.float32)
    src, dst = (hopper.TensorDescriptor(each, list(each.shape), [32, 1], [16, 32], shared) for each in (x, out))
    gluon_kernel[(1,)](src, dst, plain, gl.BlockedLayout([1], [32], [4], [0]))
    return out + plain


GPU_ONLY = pytest.mark.parametrize("fn", [ragged, gluon_with_global_layouts, gluon_with_local_layouts])


@GPU_ONLY
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_captured_with_no_memory(fn, dynamic):
    recorder = Recorder()
    inputs = [torch.empty(32, 32, device="meta") for _ in range(2)]
    torch.compile(fn, backend=recorder, fullgraph=True, dynamic=dynamic)(*inputs)
    assert set(Description.from_text(recorder.launches[0].args[0]).writes) - {"plain"} == {"dst"}


@GPU_ONLY
@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_matches_eager(fn, functional_backend, dynamic):
    assert_matches_eager(fn, lambda: [numbers("cuda", 40, 32) for _ in range(2)], functional_backend, dynamic=dynamic)


@triton.jit
def on_device_kernel(src, dst):
    loader = tl.make_tensor_descriptor(src, [16, 32], [32, 1], [16, 32])
    tl.make_tensor_descriptor(dst, [16, 32], [32, 1], [16, 32]).store([0, 0], loader.load([0, 0]) * 2)


def double_with_allocator(x):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=x.device))
    out = torch.empty_like(x)
    on_device_kernel[(1,)](x, out)
    return out


@pytest.fixture
def no_allocator():
    current = triton.runtime._allocation._allocator
    token = current.set(triton.runtime._allocation.NullAllocator())
    yield current
    current.reset(token)


def test_allocator_that_compiled_code_sets_stays_set(device, backend, no_allocator):
    compiled, x = torch.compile(double_with_allocator, backend=backend, fullgraph=True), numbers(device, 16, 32)
    for _ in range(2):
        triton.set_allocator(lambda *args: pytest.fail("the earlier allocator was used"))
        assert torch.equal(compiled(x), x * 2)
        assert no_allocator.get()(24, 8, None).shape == (24,)


def test_allocator_set_in_forward_and_backward(device, functional_backend, no_allocator):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double_with_allocator(x))
        backward = staticmethod(lambda ctx, grad: double_with_allocator(grad.contiguous()))

    x = numbers(device, 16, 32).requires_grad_()
    torch.compile(lambda x: Double.apply(x).sum(), backend=functional_backend, fullgraph=True)(x).backward()
    assert x.grad.unique().item() == 2 and no_allocator.get()(24, 8, None).shape == (24,)
