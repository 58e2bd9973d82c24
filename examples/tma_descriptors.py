"""One addition through each kind of TMA descriptor, compiled whole. Runs on a GPU or on the CPU."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

BLOCK = 128


@triton.jit
def add_kernel(x, y, out, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    out.store([start], x.load([start]) + y.load([start]))


@triton.jit
def legacy_add_kernel(x, y, out, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    left = tl._experimental_descriptor_load(x, [start], [BLOCK], tl.float32)
    right = tl._experimental_descriptor_load(y, [start], [BLOCK], tl.float32)
    tl._experimental_descriptor_store(out, left + right, [start])


def add(x, y):
    out = torch.empty_like(x)
    descriptors = [TensorDescriptor.from_tensor(t, [BLOCK]) for t in (x, y, out)]
    add_kernel[(triton.cdiv(x.numel(), BLOCK),)](*descriptors, BLOCK=BLOCK)
    return out


def legacy_add(x, y):
    out = torch.empty_like(x)
    descriptors = [tth.create_1d_tma_descriptor(t.data_ptr(), t.numel(), BLOCK, t.element_size()) for t in (x, y, out)]
    legacy_add_kernel[(triton.cdiv(x.numel(), BLOCK),)](*descriptors, BLOCK=BLOCK)
    return out


if __name__ == "__main__":
    tth.install()
    tth.enable_legacy_tma()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.randn(1000, device=device), torch.randn(1000, device=device)
    for function in (add, legacy_add):
        torch.testing.assert_close(torch.compile(function, fullgraph=True)(x, y), x + y)
        print(f"{function.__name__} matches x + y on {device}")
    print(tth.testing.captured_graphs(add, x, y).dynamo)
