"""An autotuned persistent TMA matmul. One graph serves every size, and your own autotuner chooses at run time."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth


def set_block_shapes(args):
    """A descriptor's block shape is part of the binary, so it has to follow the config."""
    args["a"].block_shape = [args["BLOCK_M"], args["BLOCK_K"]]
    args["b"].block_shape = [args["BLOCK_K"], args["BLOCK_N"]]
    args["c"].block_shape = [args["BLOCK_M"], args["BLOCK_N"]]


CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64}, num_warps=warps, num_stages=3, pre_hook=set_block_shapes)
    for m, n, warps in [(64, 64, 4), (128, 128, 4), (128, 256, 8)]
]


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul_kernel(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Each program stays on its SM and takes every `num_programs`-th tile. TMA pads and clips at the edges."""
    tiles_across = tl.cdiv(N, BLOCK_N)
    for tile in range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tiles_across, tl.num_programs(0)):
        row, column = tile // tiles_across * BLOCK_M, tile % tiles_across * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for depth in range(0, K, BLOCK_K):
            total = tl.dot(a.load([row, depth]), b.load([depth, column]), total)
        c.store([row, column], total.to(c.dtype))


def matmul(a, b):
    """For float16. TMA needs each row to start at a multiple of 16 bytes, so K and N must be multiples of 8."""
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 2

    def grid(meta):
        return (min(sms, triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"])),)

    descriptors = [TensorDescriptor.from_tensor(each, [64, 64]) for each in (a, b, c)]  # the hook replaces the shape
    matmul_kernel[grid](*descriptors, M, N, K)
    return c


if __name__ == "__main__":
    tth.install()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compiled = torch.compile(matmul, fullgraph=True, dynamic=True)
    for M, N, K in [(2000, 4096, 1024), (520, 768, 512)] if device == "cuda" else [(150, 136, 96), (100, 72, 80)]:
        a, b = torch.randn(M, K, device=device).half(), (torch.randn(K, N, device=device) / K**0.5).half()
        torch.testing.assert_close(compiled(a, b).float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
        print(f"{M}x{K} @ {K}x{N} matches torch.matmul on {device}, with {matmul_kernel.best_config.kwargs}")
