"""Device time of 96 short launches under CUDA graphs, with and without dependent launches. Needs a Hopper GPU."""

import os
import statistics

import torch
import triton
import triton.language as tl
from decoder import device_time

import torch_triton_hop as tth


@triton.jit
def norm_kernel(x, out, WIDTH: tl.constexpr):
    row = tl.load(x + tl.arange(0, WIDTH)).to(tl.float32)
    tl.store(out + tl.arange(0, WIDTH), row * tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6))


@triton.jit
def matvec_kernel(x, weight, out, WIDTH: tl.constexpr):
    rows, columns = tl.program_id(0) * 4 + tl.arange(0, 4), tl.arange(0, WIDTH)
    block = tl.load(weight + rows[:, None] * WIDTH + columns[None, :]).to(tl.float32)
    tl.store(out + rows, tl.sum(block * tl.load(x + columns).to(tl.float32)[None, :], 1))


@triton.jit
def silu_kernel(x, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at).to(tl.float32)
    tl.store(out + at, value * tl.sigmoid(value))


class Layers(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(width, width).bfloat16() * width**-0.5 for _ in range(32))

    def forward(self, x):
        for weight in self.weights:
            width, (normed, product, out) = len(x), (torch.empty_like(x) for _ in range(3))
            norm_kernel[(1,)](x, normed, width)
            matvec_kernel[(width // 4,)](normed, weight, product, width)
            silu_kernel[(width // 256,)](product, out)
            x = out
        return x


def recorded(model, x, setting):
    os.environ["TRITON_HOP_DEPENDENT_LAUNCH"] = setting
    torch.compiler.reset()
    compiled, graph = torch.compile(model, fullgraph=True, dynamic=False), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    graph.replay()
    assert torch.equal(result, model(x)), "wrong result"
    return graph


@torch.no_grad()
def main():
    tth.install()
    print("| Width | Plain | Dependent |\n|---|---|---|")
    for width in (1024, 2048, 4096):
        with torch.device("cuda"):
            model, x = Layers(width), torch.randn(width).bfloat16()
        graphs = [recorded(model, x, setting) for setting in "01"]
        turns = [[device_time(each.replay) for each in graphs] for _ in range(21)]
        plain, dependent = map(statistics.median, zip(*turns, strict=True))
        print(f"| {width} | {plain:.0f} | {dependent:.0f} ({plain / dependent:.2f}x) |", flush=True)


if __name__ == "__main__":
    main()
