"""The models of test_ranks.py. Each computes with kernels, or with plain PyTorch as the reference."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

WIDTH = 16


@triton.jit
def scale_kernel(x, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    tl.store(out + at, tl.load(x + at) * tl.load(weight + columns))


@triton.jit
def column_dot_kernel(x, y, out, rows, WIDTH: tl.constexpr):
    columns, total = tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    for row in range(rows):
        total += tl.load(x + row * WIDTH + columns) * tl.load(y + row * WIDTH + columns)
    tl.store(out + columns, total)


@triton.jit
def matmul_kernel(a, b, c, TRANSPOSE_A: tl.constexpr, TRANSPOSE_B: tl.constexpr):
    left, right = a.load([0, 0]), b.load([0, 0])
    c.store([0, 0], tl.dot(left.T if TRANSPOSE_A else left, right.T if TRANSPOSE_B else right))


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=["n"])
@triton.jit
def leak_kernel(x, signs, n, BLOCK: tl.constexpr):
    """In place: halves `x` where `signs` is negative."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) * tl.where(tl.load(signs + i, i < n) < 0, 0.5, 1.0), i < n)


@triton.jit
def add_kernel(src, dst_address):
    tile = src.load([0, 0])
    rows, columns = tl.arange(0, src.block_shape[0])[:, None], tl.arange(0, src.block_shape[1])[None, :]
    dst = dst_address.to(tl.pointer_type(tl.float32)) + rows * src.shape[1] + columns
    inside = (rows < src.shape[0]) & (columns < src.shape[1])
    tl.store(dst, tl.load(dst, inside) + tile, inside)


@triton.jit
def add_through_table_kernel(table, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    src, dst = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    tl.store(dst + at, tl.load(dst + at) + tl.load(src + at))


def tile(matrix):
    return TensorDescriptor.from_tensor(matrix, [WIDTH, WIDTH])


def scale(x, weight):
    out = torch.empty_like(x)
    scale_kernel[(x.shape[0],)](x, weight, out, WIDTH)
    return out


def matmul(a, b, transpose_a=False, transpose_b=False):
    c = a.new_empty(a.shape[1 if transpose_a else 0], b.shape[0 if transpose_b else 1])
    matmul_kernel[(1,)](tile(a), tile(b), tile(c), transpose_a, transpose_b)
    return c


def leak_(x, signs):
    leak_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, signs, x.numel())
    return x


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return scale(x, weight)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        grad_weight = torch.empty_like(weight)
        column_dot_kernel[(1,)](x, grad, grad_weight, x.shape[0], WIDTH)
        return scale(grad, weight), grad_weight


class LeakyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        out = matmul(x, weight, transpose_b=True)
        ctx.save_for_backward(x, weight, leak_(out, out))
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, out = ctx.saved_tensors
        grad = leak_(grad.clone(memory_format=torch.contiguous_format), out)
        return matmul(grad, weight), matmul(grad, x, transpose_a=True)


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return leak_(x.clone(), x)

    @staticmethod
    def backward(ctx, grad):
        return leak_(grad.clone(memory_format=torch.contiguous_format), *ctx.saved_tensors)


def plain_leaky_linear(x, weight):
    return torch.nn.functional.leaky_relu(x @ weight.T, 0.5)


class Projection(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        torch.manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(features, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return plain_leaky_linear(x, self.weight)


class Layer(torch.nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.plain = plain
        self.gain = torch.nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        if self.plain:
            return plain_leaky_linear(x * self.gain, self.weight)
        return LeakyLinear.apply(Scale.apply(x, self.gain), self.weight)


class Stack(torch.nn.Module):
    def __init__(self, plain=False):
        super().__init__()
        torch.manual_seed(0)
        self.plain, self.first, self.second = plain, Layer(plain), Layer(plain)

    def forward(self, x):
        return self.second(self.first(x))


class Straddling(Stack):
    """A descriptor and an address are made before the layers, and used before, between and after them."""

    def forward(self, x):
        if self.plain:
            return super().forward(x) + 3 * x
        total = torch.zeros_like(x)
        source, address = tile(x), total.data_ptr()
        for layer in (self.first, self.second):
            add_kernel[(1,)](source, address)
            x = layer(x)
        add_kernel[(1,)](source, address)
        return x + total


class Viewing(Stack):
    """Views of one buffer are made before the layers. Launches write through some, and the end reads another."""

    def forward(self, x):
        if self.plain:
            return super().forward(x) + x * self.first.gain.detach() + x * self.second.gain.detach()
        buffer = x.new_zeros(2, *x.shape)
        halves, pairs, hidden = (buffer[0], buffer[1]), buffer.permute(1, 2, 0), x
        for layer, half in zip((self.first, self.second), halves, strict=True):
            hidden = layer(hidden)
            scale_kernel[(x.shape[0],)](x, layer.gain, half, WIDTH)
        return hidden + pairs.sum(2)


class Tabled(Stack):
    """A table of addresses is made before the layers, and followed after them."""

    def forward(self, x):
        if self.plain:
            return super().forward(x) + 2 * x
        doubled, total = x * 2, torch.zeros_like(x)
        table = torch.tensor([doubled.data_ptr(), total.data_ptr()])
        hidden = super().forward(x)
        add_through_table_kernel[(x.shape[0],)](table, WIDTH)
        return hidden + total


def batches(rows=8, steps=3):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(rows, WIDTH, generator=generator) for _ in range(steps)]


def train(model, inputs, whole=lambda tensor: tensor):
    """Each step's output and gradients, and the last parameters. `whole` gathers a sharded tensor."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), {"outputs": [], "gradients": []}
    for x in inputs:
        optimizer.zero_grad()
        out = whole(model(x))
        out.square().mean().backward()
        seen["outputs"].append(out.detach())
        seen["gradients"].append([whole(each.grad).clone() for each in model.parameters()])
        optimizer.step()
    return {**seen, "parameters": [whole(each.detach()).clone() for each in model.parameters()]}
