"""An MLP whose matmuls, forward and backward, are one persistent TMA kernel. Ordinary Triton user code."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TILE, DEPTH = 128, 64


@triton.jit
def persistent_matmul(
    a: "tl.tensor_descriptor",
    b: "tl.tensor_descriptor",
    c: "tl.tensor_descriptor",
    k: tl.int32,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program stays resident and works through every `num_programs`-th tile of `c`."""
    TILE: tl.constexpr = c.block_shape[0]
    across = tl.cdiv(c.shape[1], TILE)
    for tile in tl.range(tl.program_id(0), tl.cdiv(c.shape[0], TILE) * across, tl.num_programs(0), flatten=True):
        row, column = tile // across * TILE, tile % across * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            left = a.load([step * DEPTH, row]).T if TRANSPOSE_A else a.load([row, step * DEPTH])
            right = b.load([column, step * DEPTH]).T if TRANSPOSE_B else b.load([step * DEPTH, column])
            total = tl.dot(left, right, total)
        c.store([row, column], total.to(c.dtype))


def matmul(
    a: torch.Tensor, b: torch.Tensor, workers: int, transpose_a: bool = False, transpose_b: bool = False
) -> torch.Tensor:
    m, k = (a.shape[1], a.shape[0]) if transpose_a else a.shape
    c = a.new_empty(m, b.shape[0] if transpose_b else b.shape[1])
    tiles = triton.cdiv(m, TILE) * triton.cdiv(c.shape[1], TILE)
    persistent_matmul[(min(workers, tiles),)](
        TensorDescriptor.from_tensor(a, [DEPTH, TILE] if transpose_a else [TILE, DEPTH]),
        TensorDescriptor.from_tensor(b, [TILE, DEPTH] if transpose_b else [DEPTH, TILE]),
        TensorDescriptor.from_tensor(c, [TILE, TILE]),
        k,
        TRANSPOSE_A=transpose_a,
        TRANSPOSE_B=transpose_b,
        DEPTH=DEPTH,
    )
    return c


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, workers: int) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.workers = workers
        return matmul(x, weight, workers, transpose_b=True)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return matmul(grad, weight, ctx.workers), matmul(grad, x, ctx.workers, transpose_a=True), None


class MLP(torch.nn.Module):
    def __init__(self, width: int, hidden: int, workers: int) -> None:
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(hidden, width) / width**0.5)
        self.down = torch.nn.Parameter(torch.randn(width, hidden) / hidden**0.5)
        self.workers = workers

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = torch.nn.functional.gelu(Linear.apply(x, self.up, self.workers))
        return Linear.apply(hidden, self.down, self.workers)


def plain_mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(x @ up.T) @ down.T
