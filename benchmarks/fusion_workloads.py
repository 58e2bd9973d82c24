"""The programs that fusion.py times: kernels with ops around them, and the same with those ops written in by hand."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class Workload:
    program: Callable
    by_hand: Callable
    inputs: tuple


@triton.jit
def normalized_row(x, weight, column, N):
    row = tl.load(x + tl.program_id(0) * N + column, column < N, 0.0).to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row) / N + 1e-6) * tl.load(weight + column, column < N)


@triton.jit
def rms_norm(x, weight, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = normalized_row(x, weight, column, N)
    tl.store(out + tl.program_id(0) * N + column, row.to(out.dtype.element_ty), column < N)


@triton.jit
def rms_norm_to_fp8(x, weight, scale, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = normalized_row(x, weight, column, N).to(tl.bfloat16) * tl.load(scale)
    tl.store(out + tl.program_id(0) * N + column, tl.clamp(row, -448.0, 448.0).to(tl.float8e4nv), column < N)


def norm_then_fp8(device, M, N):
    block = triton.next_power_of_2(N)

    def program(x, weight, scale):
        out = torch.empty_like(x)
        rms_norm[(M,)](x, weight, out, N, block, num_warps=8)
        return (out.float() * scale).clamp(-448, 448).to(FP8)

    def by_hand(x, weight, scale):
        out = torch.empty_like(x, dtype=FP8)
        rms_norm_to_fp8[(M,)](x, weight, scale, out, N, block, num_warps=8)
        return out

    scale = torch.full((1,), 20.0, device=device)
    return Workload(program, by_hand, (_random(device, M, N), _random(device, N), scale))


@triton.jit
def swiglu(gate, up, out, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + i, i < count).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * tl.load(up + i, i < count), i < count)


@triton.jit
def swiglu_from_fp32(gate, up, out, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + i, i < count).to(tl.bfloat16).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * tl.load(up + i, i < count).to(tl.bfloat16), i < count)


def casts_then_swiglu(device, M, N):
    def launch(kernel, gate, up):
        out = torch.empty_like(gate, dtype=BF16)
        kernel[(triton.cdiv(M * N, 1024),)](gate, up, out, M * N, 1024)
        return out

    def program(gate, up):
        return launch(swiglu, gate.to(BF16), up.to(BF16))

    def by_hand(gate, up):
        return launch(swiglu_from_fp32, gate, up)

    return Workload(program, by_hand, (torch.randn(M, N, device=device), torch.randn(M, N, device=device)))


@triton.jit
def corner_of(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Tiles go in bands of eight rows, which share their operands in the L2 cache."""
    band = 8 * tl.cdiv(N, BN)
    top = tile // band * 8
    height = min(tl.cdiv(M, BM) - top, 8)
    return (top + tile % height) * BM, tile % band // height * BN


@triton.jit
def halves_of(total):
    return tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SMS: tl.constexpr):
    """c = a @ b.T, persistent. If the blocks of `c` are narrower than a tile, it stores each tile in halves."""
    stored = tl.program_id(0) - SMS  # a counter of its own lets a store overlap the next tile's loads
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), SMS, flatten=True):
        row, column = corner_of(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            total = tl.dot(a.load([row, step * BK]), b.load([column, step * BK]).T, total)
        stored += SMS
        row, column = corner_of(stored, M, N, BM, BN)
        if c.block_shape[1] < BN:
            left, right = halves_of(total)
            c.store([row, column], left.to(c.dtype))
            c.store([row, column + BN // 2], right.to(c.dtype))
        else:
            c.store([row, column], total.to(c.dtype))


@triton.jit
def store_with_op(c, other, row, column, total, N, OP: tl.constexpr):
    value = total.to(c.dtype).to(tl.float32)
    if OP == "residual":
        value += other.load([row, column])
    elif OP != "scale":
        columns = column + tl.arange(0, total.shape[1])
        value += tl.load(other + columns, columns < N)[None, :]
        value = tl.maximum(value, 0.0) if OP == "relu" else 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    c.store([row, column], value.to(c.dtype))


@triton.jit
def matmul_with_op(
    a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SMS: tl.constexpr, other, OP: tl.constexpr
):
    scale = tl.load(other) if OP == "scale" else 1.0
    stored = tl.program_id(0) - SMS
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), SMS, flatten=True):
        row, column = corner_of(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            block = a.load([row, step * BK])
            if OP == "scale":
                block = (block * scale).to(a.dtype)
            total = tl.dot(block, b.load([column, step * BK]).T, total)
        stored += SMS
        row, column = corner_of(stored, M, N, BM, BN)
        if c.block_shape[1] < BN:
            left, right = halves_of(total)
            store_with_op(c, other, row, column, left, N, OP)
            store_with_op(c, other, row, column + BN // 2, right, N, OP)
        else:
            store_with_op(c, other, row, column, total, N, OP)


def matmul_and(op, device, M, N, K):
    is_gpu = device == "cuda"
    BM, BN, BK = (128, 256, 64) if is_gpu else (16, 32, 16)
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 2
    grid = (min(sms, triton.cdiv(M, BM) * triton.cdiv(N, BN)),)
    stored = [BM, BN // 2 if op == "residual" else BN]  # a whole tile of the residual would exceed shared memory

    def launch(kernel, a, b, *more):
        c = a.new_empty(M, N)
        described = [TensorDescriptor.from_tensor(*each) for each in ((a, [BM, BK]), (b, [BN, BK]), (c, stored))]
        kernel[grid](*described, M, N, K, BM, BN, BK, sms, *more, num_warps=8, num_stages=3)
        return c

    def program(a, b, other):
        if op == "scale":
            return launch(matmul, (a * other).to(BF16), b)
        total = launch(matmul, a, b) + other
        return F.relu(total) if op == "relu" else F.gelu(total) if op == "gelu" else total

    def by_hand(a, b, other):
        given = TensorDescriptor.from_tensor(other, stored) if op == "residual" else other
        return launch(matmul_with_op, a, b, given, op)

    shape = (M, N) if op == "residual" else (N,)
    other = torch.full((1,), 0.3, device=device) if op == "scale" else _random(device, *shape)
    return Workload(program, by_hand, (_random(device, M, K), _random(device, N, K) * K**-0.5, other))


def _random(device, *shape):
    return torch.randn(shape, device=device, dtype=BF16)


# For each row: what makes it, its sizes on a GPU, and its sizes in the interpreter.
ROWS = {
    "norm_fp8": (norm_then_fp8, (16384, 4096), (4, 64)),
    "casts_swiglu": (casts_then_swiglu, (8192, 4096), (32, 64)),
    "small_norm_fp8": (norm_then_fp8, (8, 4096), (2, 64)),
    "matmul_bias_relu": (functools.partial(matmul_and, "relu"), (8192, 8192, 1024), (32, 64, 16)),
    "matmul_residual": (functools.partial(matmul_and, "residual"), (8192, 8192, 1024), (32, 64, 16)),
    "matmul_bias_gelu": (functools.partial(matmul_and, "gelu"), (8192, 8192, 1024), (32, 64, 16)),
    "deep_matmul_bias_gelu": (functools.partial(matmul_and, "gelu"), (4096, 4096, 4096), (32, 32, 32)),
    "scale_matmul": (functools.partial(matmul_and, "scale"), (4096, 4096, 4096), (32, 32, 32)),
}
