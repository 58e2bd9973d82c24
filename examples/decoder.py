"""A server's step: kernels that work in place, a paged cache in one pool, and one graph for every batch size.

benchmarks/decoder.py times a larger one.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

PAGE = 4  # tokens


@triton.jit
def add_norm_kernel(x, residual, WIDTH: tl.constexpr):
    """In place: `residual` becomes the sum of both, and `x` its RMS norm."""
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.load(x + at) + tl.load(residual + at)
    tl.store(residual + at, total)
    tl.store(x + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + 1e-5))


@triton.jit
def linear_kernel(x, weight, out, depth):
    row, column, total = tl.program_id(0) * 16, tl.program_id(1) * 32, tl.zeros([16, 32], tl.float32)
    for k in range(0, depth, 32):
        total = tl.dot(x.load([row, k]), weight.load([column, k]).T, total, input_precision="ieee")
    out.store([row, column], total)


def linear(x, weight):
    out = x.new_empty(x.shape[0], weight.shape[0])
    blocks = (x, [16, 32]), (weight, [32, 32]), (out, [16, 32])
    grid = triton.cdiv(out.shape[0], 16), out.shape[1] // 32
    linear_kernel[grid](*(TensorDescriptor.from_tensor(*each) for each in blocks), x.shape[1])
    return out


@triton.jit
def attention_kernel(
    qkv, keys, values, out, tables, positions, pages, PAGE: tl.constexpr, WIDTH: tl.constexpr, LONGEST: tl.constexpr
):
    """One request: stores its new key and value in its pages, and attends to them and to all before."""
    request, columns, past = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, LONGEST)
    new, table, position = qkv + request * 3 * WIDTH + columns, tables + request * pages, tl.load(positions + request)
    q, key, value = tl.load(new) * WIDTH**-0.5, tl.load(new + WIDTH), tl.load(new + 2 * WIDTH)
    slot = tl.load(table + position // PAGE) * PAGE + position % PAGE
    tl.store(keys + slot * WIDTH + columns, key)
    tl.store(values + slot * WIDTH + columns, value)

    is_past, is_new = (past < position)[:, None], (past == position)[:, None]
    slots = tl.load(table + past // PAGE, past < position, other=0) * PAGE + past % PAGE
    at = slots[:, None] * WIDTH + columns[None, :]
    scores = tl.sum(tl.where(is_new, key[None, :], tl.load(keys + at, is_past, other=0.0)) * q[None, :], 1)
    weights = tl.softmax(tl.where(past <= position, scores, float("-inf")))
    seen = tl.where(is_new, value[None, :], tl.load(values + at, is_past, other=0.0))
    tl.store(out + request * WIDTH + columns, tl.sum(seen * weights[:, None], 0))


class Decoder(torch.nn.Module):
    def __init__(self, layers, width, pages, longest):
        super().__init__()
        self.longest = longest
        self.register_buffer("qkv", torch.randn(layers, 3 * width, width) * width**-0.5)
        self.register_buffer("project", torch.randn(layers, width, width) * width**-0.5)
        self.register_buffer("pool", torch.zeros(layers, 2, pages * PAGE, width))

    def forward(self, tokens, positions, tables):
        (batch, width), x, residual = tokens.shape, tokens.clone(), torch.zeros_like(tokens)
        for qkv, project, (keys, values) in zip(self.qkv, self.project, self.pool, strict=True):
            add_norm_kernel[(batch,)](x, residual, width)
            attended = torch.empty_like(x)
            attention_kernel[(batch,)](
                linear(x, qkv), keys, values, attended, tables, positions, tables.stride(0), PAGE, width, self.longest
            )
            x = linear(attended, project)
        return x + residual

    def reference(self, x):
        """For whole sequences, with no cache and no kernel."""
        for qkv, project in zip(self.qkv, self.project, strict=True):
            q, k, v = F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-5), qkv).chunk(3, -1)
            x = x + F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True), project)
        return x


@torch.no_grad()
def main(device, layers, width, lengths):
    longest = triton.next_power_of_2(max(lengths))
    with torch.device(device):
        tables = torch.randperm(len(lengths) * longest // PAGE).view(len(lengths), -1)
        decoder, texts = Decoder(layers, width, tables.numel(), longest), torch.randn(len(lengths), longest, width)
    step, expected = torch.compile(decoder, fullgraph=True), decoder.reference(texts)
    for position in range(max(lengths)):
        batch = sum(length > position for length in lengths)  # the requests that have not ended
        inputs = texts[:batch, position].clone(), torch.full((batch,), position, device=device), tables[:batch].clone()
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance("fail_on_recompile" if position else "default"):
            torch.testing.assert_close(step(*inputs), expected[:batch, position], rtol=1e-3, atol=1e-3)
    print(f"decoding up to {len(lengths)} requests matches plain PyTorch on {device}, in one graph")


if __name__ == "__main__":
    tth.install()
    if torch.cuda.is_available():
        main("cuda", layers=4, width=128, lengths=[64, 64, 50, 33, 20, 7])
    else:
        main("cpu", layers=2, width=32, lengths=[7, 7, 5, 2])
