"""Time to trace one launch of an autotuned TMA matmul, with 1 config and with 100. Needs no GPU.

Each config has a hook that sets the block shapes, and the grid is a function of the config. Nothing is launched.
"""

import itertools
import statistics
import time

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses


@triton.jit
def matmul(a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, k, K):
        total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
    c.store([row, column], total.to(tl.float16))


def set_blocks(args):
    args["a"].block_shape = [args["M"], args["K"]]
    args["b"].block_shape = [args["N"], args["K"]]
    args["c"].block_shape = [args["M"], args["N"]]


def seconds_to_trace(count, dynamic):
    choices = itertools.product((64, 128), (16, 32, 64, 128, 256), (32, 64), (2, 3, 4, 5, 6))
    configs = [triton.Config({"M": m, "N": n, "K": k}, num_stages=s, pre_hook=set_blocks) for m, n, k, s in choices]
    kernel = triton.autotune(configs[:count], ["k"])(matmul)

    def fn(a, b, c):
        def grid(meta):
            return triton.cdiv(c.shape[0], meta["M"]), triton.cdiv(c.shape[1], meta["N"])

        kernel[grid](*(TensorDescriptor.from_tensor(each, [1, 1]) for each in (a, b, c)), a.shape[1])

    inputs = [torch.empty(shape, dtype=torch.float16) for shape in ((512, 256), (384, 256), (512, 384))]
    torch._dynamo.reset()
    accesses._cache.clear()
    accesses.disk = None
    start = time.perf_counter()
    torch.compile(fn, backend=lambda graph, _: lambda *_: (), fullgraph=True, dynamic=dynamic)(*inputs)
    return time.perf_counter() - start


if __name__ == "__main__":
    tth.install()
    print(f"torch {torch.__version__}\n{'':32}  1 config ms  100 configs ms  ratio")
    for dynamic in (False, True):
        one, many = (statistics.median(seconds_to_trace(n, dynamic) for _ in range(7)) for n in (1, 100))
        print(f"{'dynamic' if dynamic else 'static':32}{one * 1e3:13.0f}{many * 1e3:16.0f}{many / one:7.1f}")
