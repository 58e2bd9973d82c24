"""Decoding with a KV cache that the kernel writes in place. One graph serves every step, and copies no cache."""

import torch
import triton
import triton.language as tl

import torch_triton_hop as tth


# Triton would build other binaries for the position 1 and for multiples of 16, in eager too.
@triton.jit(do_not_specialize=["position"])
def decode_kernel(qkv, keys, values, out, position, capacity, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One head: stores the new key and value at `position`, and attends to them and to all before."""
    head, columns = tl.program_id(0), tl.arange(0, WIDTH)
    new = qkv + head * 3 * WIDTH + columns
    q, key, value = tl.load(new) * WIDTH**-0.5, tl.load(new + WIDTH), tl.load(new + 2 * WIDTH)
    keys, values = keys + head * capacity * WIDTH, values + head * capacity * WIDTH
    tl.store(keys + position * WIDTH + columns, key)
    tl.store(values + position * WIDTH + columns, value)

    peak, total, result = tl.sum(q * key), tl.full([], 1.0, tl.float32), value  # a running softmax, of the new token
    for start in range(0, position, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        at, is_past = rows[:, None] * WIDTH + columns[None, :], rows < position
        scores = tl.sum(tl.load(keys + at, is_past[:, None], other=0.0) * q[None, :], 1)
        scores = tl.where(is_past, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        result = result * decay + tl.sum(tl.load(values + at, is_past[:, None], other=0.0) * weights[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    tl.store(out + head * WIDTH + columns, result / total)


class Decoder(torch.nn.Module):
    def __init__(self, heads, width, capacity):
        super().__init__()
        self.project = torch.nn.Linear(heads * width, heads * 3 * width, bias=False)
        self.register_buffer("keys", torch.zeros(heads, capacity, width))
        self.register_buffer("values", torch.zeros(heads, capacity, width))

    def forward(self, token, position):
        heads, capacity, width = self.keys.shape
        out = token.new_empty(heads, width)
        decode_kernel[(heads,)](self.project(token), self.keys, self.values, out, position, capacity, width, BLOCK=16)
        return out


@torch.no_grad()
def main(device, heads, width, steps):
    decoder = Decoder(heads, width, capacity=steps).to(device)
    compiled, tokens = torch.compile(decoder, fullgraph=True), torch.randn(steps, 1, heads * width, device=device)
    outputs = []
    for position, token in enumerate(tokens):
        # Dynamo compiles an integer in until it has seen it change. From then on, any new graph is an error here.
        with torch.compiler.set_stance("default" if position < 2 else "fail_on_recompile"):
            outputs.append(compiled(token, position))

    q, k, v = decoder.project(tokens).view(steps, heads, 3, width).permute(2, 1, 0, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    actual = torch.stack(outputs, 1), decoder.keys, decoder.values
    torch.testing.assert_close(actual, (expected, k, v), rtol=1e-3, atol=1e-3)
    print(f"decoding {steps} steps matches causal attention on {device}, and the cache holds each key and value")


if __name__ == "__main__":
    tth.install()
    if torch.cuda.is_available():
        main("cuda", heads=8, width=64, steps=200)
    else:
        main("cpu", heads=2, width=16, steps=20)
