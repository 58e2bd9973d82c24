"""Kernels and their wrappers, importable by the processes that the export, package and sticky-cache tests start."""

import torch
import triton
import triton.language as tl
from support import legacy_kernel, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(function, *args, dynamic=True, strict=False):
    """`dynamic` is what `dynamic_shapes` has for each argument, or True for every dimension that can be."""
    if dynamic is True:
        dynamic = [[torch.export.Dim.AUTO] * each.dim() for each in args]
    return torch.export.export(Function(function), args, dynamic_shapes=dynamic and (tuple(dynamic),), strict=strict)


def tiled_double(x):
    out = torch.empty_like(x)
    grid = triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 32)
    tile_kernel[grid](*[TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, out)])
    return out


def legacy_double_1d(x):
    out, n = torch.empty_like(x), x.numel()
    src, dst = [tth.create_1d_tma_descriptor(each.data_ptr(), n, 64, each.element_size()) for each in (x, out)]
    legacy_kernel[(triton.cdiv(n, 64),)](src, dst, 64, tl.float32)
    return out


@triton.jit
def legacy_tile_kernel(src, dst):
    at = [tl.program_id(0) * 16, tl.program_id(1) * 32]
    tl._experimental_descriptor_store(dst, tl._experimental_descriptor_load(src, at, [16, 32], tl.float32) * 2, at)


def legacy_double_2d(x):
    out, (rows, columns) = torch.empty_like(x), x.shape
    src, dst = [tth.create_2d_tma_descriptor(each.data_ptr(), rows, columns, 16, 32, 4) for each in (x, out)]
    legacy_tile_kernel[triton.cdiv(rows, 16), triton.cdiv(columns, 32)](src, dst)
    return out


@triton.autotune([triton.Config({"ROWS": rows, "COLUMNS": 32}) for rows in (16, 8, 64)], ["m", "n"])
@triton.jit
def add_transposed_kernel(x, y, out, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (i < m) & (j < n)
    tl.store(out + i * n + j, tl.load(x + i * n + j, inside) + tl.load(y + j * m + i, inside), inside)


def add_transposed(x, y):
    out, (m, n) = torch.empty_like(x), x.shape
    add_transposed_kernel[lambda meta: (triton.cdiv(m, meta["ROWS"]), triton.cdiv(n, meta["COLUMNS"]))](x, y, out, m, n)
    return out


@triton.heuristics({"EVEN": lambda args: args["n"] % 32 == 0})
@triton.jit
def increment_kernel(x, n, EVEN: tl.constexpr):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    if EVEN:
        tl.store(x + i, tl.load(x + i) + 1)
    else:
        tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


def increment(x):
    increment_kernel[(triton.cdiv(x.numel(), 32),)](x, x.numel())
    return x


@triton.jit
def row_sum_kernel(x, out, n, row_stride, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * row_stride + i, i < n, 0)))


def row_sum(x):
    out = x.new_empty(x.shape[0])
    row_sum_kernel[(x.shape[0],)](x, out, x.shape[1], x.stride(0), triton.next_power_of_2(x.shape[1]))
    return out
