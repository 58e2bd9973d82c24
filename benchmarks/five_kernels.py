"""One block of the model in twenty_kernels.py, which makes copies of this file with other activations."""

import torch
import triton
import triton.language as tl

ROWS, WIDTH = 256, 512
TILINGS = [{"TILE": 64, "DEPTH": 32}, {"TILE": 64, "DEPTH": 64}, {"TILE": 128, "DEPTH": 32}]
IS_TUNED = False


@triton.jit
def activate(x):
    return tl.maximum(x, 0)


@triton.jit
def linear(x, w, out, rows, width, TILE: tl.constexpr, DEPTH: tl.constexpr):
    m, n = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, width, DEPTH):
        k = start + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(x + m * width + k, m < rows), tl.load(w + k[:, None] * width + n), total)
    tl.store(out + m * width + n, activate(total), m < rows)


@triton.jit
def layer_norm(x, gain, out, epsilon, WIDTH: tl.constexpr):
    i = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + i).to(tl.float32)
    row -= tl.sum(row) / WIDTH
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * tl.load(gain + i)
    tl.store(out + tl.program_id(0) * WIDTH + i, activate(row))


@triton.jit
def softmax(x, out, width, WIDTH: tl.constexpr):
    i = tl.program_id(0) * width + tl.arange(0, WIDTH)
    row = activate(tl.load(x + i).to(tl.float32))
    odds = tl.exp(row - tl.max(row))
    tl.store(out + i, odds * width / tl.sum(odds))


@triton.jit
def running_mean(x, out, WIDTH: tl.constexpr):
    i = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + i, activate(tl.cumsum(tl.load(x + i).to(tl.float32)) / (1 + tl.arange(0, WIDTH))))


@triton.jit
def gate(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, activate(tl.load(x + i, i < n).to(tl.float32)) * tl.load(y + i, i < n), i < n)


if IS_TUNED:
    linear = triton.autotune(list(map(triton.Config, TILINGS)), ["rows"])(linear)


def forward(x, w):
    tiling = {} if IS_TUNED else TILINGS[0]
    a, b, c, d, e = (torch.empty_like(x) for _ in range(5))
    linear[lambda meta: (ROWS // meta["TILE"], WIDTH // meta["TILE"])](x, w, a, ROWS, WIDTH, **tiling)
    layer_norm[(ROWS,)](a, w, b, 1e-5, WIDTH)
    softmax[(ROWS,)](b, c, WIDTH, WIDTH)
    running_mean[(ROWS,)](c, d, WIDTH)
    gate[(x.numel() // 1024,)](d, a, e, x.numel(), 1024)
    return x + e
