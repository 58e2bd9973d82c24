"""The Triton 3.2 descriptor API."""

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, legacy_kernel, numbers

import torch_triton_hop as tth
from torch_triton_hop.description.launch import Description

pytestmark = [pytest.mark.usefixtures("legacy_tma"), pytest.mark.usefixtures("plugin")]

TYPES = {
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int32: tl.int32,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def describe(tensor, block=32):
    return tth.create_1d_tma_descriptor(tensor.data_ptr(), tensor.numel(), block, tensor.element_size())


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_each_element_type_eager_and_compiled(device, dtype):
    def fn(x):
        out = torch.empty_like(x)
        legacy_kernel[(4,)](describe(x), describe(out), 32, TYPES[dtype])
        return out

    x = numbers(device, 112, dtype=dtype)
    assert torch.equal(fn(x), x + x)
    assert torch.equal(torch.compile(fn, fullgraph=True)(x), x + x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16], ids=str)
def test_descriptor_describes_bytes_whatever_the_tensor_holds(device, functional_backend, dtype):
    def fn(x):
        out = torch.zeros_like(x)
        descriptors = [tth.create_1d_tma_descriptor(each[16:].data_ptr(), 32, 32, 4) for each in (x, out)]
        legacy_kernel[(1,)](*descriptors, 32, tl.float32)
        return out

    assert_matches_eager(fn, lambda: [numbers(device, 64).view(dtype).clone()], functional_backend)


@triton.jit
def new_api_kernel(src, dst, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    dst.store([0], src.load([0]) + 1)


@pytest.mark.parametrize(("kernel", "dtype"), [(legacy_kernel, "float32"), (new_api_kernel, "int32")])
def test_bitcasts_go_only_where_the_kernel_cannot_tell(device, kernel, dtype):
    def fn(x):
        out = torch.empty_like(x)
        kernel[(1,)](describe(x), describe(out), 32, tl.float32)
        return out

    recorder = Recorder()
    assert_matches_eager(fn, lambda: [numbers(device, 32)], recorder)
    assert Description.from_text(recorder.launches[0].args[0]).parameters["src"].dtype == dtype


def test_matmul(device, functional_backend):
    @triton.jit
    def kernel(a, b, c, k):
        row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
        total = tl.zeros((64, 64), tl.float32)
        for start in range(0, k, 32):
            left = tl._experimental_descriptor_load(a, [row, start], [64, 32], tl.bfloat16)
            right = tl._experimental_descriptor_load(b, [start, column], [32, 64], tl.bfloat16)
            total = tl.dot(left, right, total)
        tl._experimental_descriptor_store(c, total, [row, column])

    def fn(a, b):
        c = a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)
        create = triton.tools.experimental_descriptor.create_2d_tma_descriptor
        blocks = (a, 64, 32), (b, 32, 64), (c, 64, 64)
        descriptors = [create(t.data_ptr(), *t.shape, rows, columns, t.element_size()) for t, rows, columns in blocks]
        kernel[(triton.cdiv(c.shape[0], 64), triton.cdiv(c.shape[1], 64))](*descriptors, a.shape[1])
        return c

    recorder = Recorder(functional_backend)
    compiled = torch.compile(fn, backend=recorder, fullgraph=True, dynamic=True)
    for m, k, n in (100, 72, 88), (70, 40, 136):
        a, b = numbers(device, m, k, dtype=torch.bfloat16), numbers(device, k, n, dtype=torch.bfloat16)
        expected = (a.double() @ b.double()).float()
        assert torch.equal(fn(a, b), expected)
        assert torch.equal(compiled(a, b), expected)
    assert recorder.graphs == 1


def test_mistakes_are_reported(device):
    x = numbers(device, 64)
    with pytest.raises(ValueError, match="element_size"):
        tth.create_1d_tma_descriptor(x.data_ptr(), 64, 32, 3)
    with pytest.raises(triton.CompilationError) as caught:
        tth.analyze(legacy_kernel, describe(x), describe(x), 16, tl.float32)
    assert "created for [32]" in str(caught.value) + str(caught.value.__cause__)
