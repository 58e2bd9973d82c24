"""Device microseconds of two large TMA kernels, eager and compiled. Needs a Hopper GPU. targets.py includes it."""

import json
import statistics

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.demo.mlp import matmul, persistent_matmul

ROUNDS, CALLS = 31, 20


@triton.jit
def attention_kernel(q, k, v, out, length, scale):
    ROWS: tl.constexpr = q.block_shape[0]
    COLUMNS: tl.constexpr = k.block_shape[0]
    head = tl.program_id(1) * length
    queries = q.load([head + tl.program_id(0) * ROWS, 0])
    highest, weight = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    for start in range(head, head + length, COLUMNS):
        scores = tl.dot(queries, k.load([start, 0]).T) * scale
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        odds, shrink = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        total = tl.dot(odds.to(v.dtype), v.load([start, 0]), total * shrink[:, None])
        highest, weight = new_highest, weight * shrink + tl.sum(odds, 1)
    out.store([head + tl.program_id(0) * ROWS, 0], (total / weight[:, None]).to(out.dtype))


def attention(q, k, v):
    (heads, length, width), out = q.shape, torch.empty_like(q)
    tiles = zip((q, k, v, out), (128, 64, 64, 128), strict=True)
    described = [TensorDescriptor.from_tensor(each.view(-1, width), [rows, width]) for each, rows in tiles]
    attention_kernel[length // 128, heads](*described, length, width**-0.5, num_warps=8)
    return out


def device_microseconds(fn, inputs):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    fn(*inputs)  # so that the GPU is busy, and the host ahead of it
    start.record()
    for _ in range(CALLS):
        fn(*inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS * 1e3


def compare(fn, kernel, reference, *shapes):
    inputs = [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]
    ways = {"eager": fn, "plugin": torch.compile(fn, fullgraph=True)}
    torch.testing.assert_close(fn(*inputs), reference(*inputs), atol=0.1, rtol=0.01)
    assert torch.equal(ways["plugin"](*inputs), fn(*inputs))
    assert len(kernel.device_caches[torch.cuda.current_device()][0]) == 1, "they ran different binaries"
    samples = {name: [] for name in ways}
    for turn in range(ROUNDS):
        for name in sorted(ways, reverse=turn % 2):
            samples[name].append(device_microseconds(ways[name], inputs))
    return {name: statistics.median(times) for name, times in samples.items()}


def measure():
    workers = torch.cuda.get_device_properties().multi_processor_count
    reference = torch.nn.functional.scaled_dot_product_attention
    with tth.install():
        return {
            "matmul": compare(lambda a, b: matmul(a, b, workers), persistent_matmul, torch.mm, *[(4096, 4096)] * 2),
            "attention": compare(attention, attention_kernel, reference, *[(32, 4096, 128)] * 3),
        }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
