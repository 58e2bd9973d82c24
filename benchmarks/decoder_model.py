"""For decoder.py: a Llama-like server with a paged cache, whose four layers make 41 Triton launches a step.

Dense and mixture-of-experts layers alternate. The prompts are prefilled in eager, and decoding is checked against plain
PyTorch in float32.
"""

import dataclasses

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

EPSILON = 1e-5
TOLERANCE = 0.05  # of a row's error, relative to its length; bfloat16 alone gives about 0.01


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int = 4
    heads: int = 32
    kv_heads: int = 8
    head_width: int = 128
    dense_width: int = 14336
    experts: int = 8
    expert_width: int = 2048
    vocabulary: int = 32000
    top_k: int = 32
    page: int = 16
    prompt: int = 126  # so that the checked steps cross into a new page
    checked_steps: int = 4
    pooled: bool = False

    @property
    def width(self):
        return self.heads * self.head_width

    @property
    def length(self):
        return self.prompt + self.checked_steps


TINY = Sizes(2, 2, 1, 32, 64, 4, 64, 128, top_k=4, page=4, prompt=2, checked_steps=3)


@triton.jit
def add_norm_kernel(x, residual, weight, EPSILON: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    total = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(residual + at, total)
    tl.store(x + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON) * tl.load(weight + columns))


def add_norm_(x, residual, weight):
    """In place: `residual` becomes the sum of both, and `x` its RMS norm."""
    add_norm_kernel[(x.shape[0],)](x, residual, weight, EPSILON, x.shape[1], num_warps=8)


@triton.jit
def rotate(row, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr):
    first = row + tl.arange(0, HEADS)[:, None] * 2 * HALF + tl.arange(0, HALF)[None, :]
    a, b = tl.load(first).to(tl.float32), tl.load(first + HALF).to(tl.float32)
    tl.store(first, a * cos - b * sin)
    tl.store(first + HALF, b * cos + a * sin)


@triton.jit
def rope_kernel(q, k, angles, positions, q_stride, k_stride, HEADS: tl.constexpr, KV: tl.constexpr, HALF: tl.constexpr):
    token = tl.program_id(0)
    at = angles + tl.load(positions + token) * 2 * HALF + tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(at), tl.load(at + HALF)
    rotate(q + token * q_stride, cos, sin, HEADS, HALF)
    rotate(k + token * k_stride, cos, sin, KV, HALF)


def rope_(q, k, angles, positions):
    """In place, on two views of one projection."""
    tokens, heads, width = q.shape
    rope_kernel[(tokens,)](q, k, angles, positions, q.stride(0), k.stride(0), heads, k.shape[1], width // 2)


@triton.jit
def cache_kernel(k, v, keys, values, slots, k_stride, v_stride, ROW: tl.constexpr):
    token, columns = tl.program_id(0), tl.arange(0, ROW)
    slot = tl.load(slots + token)
    if slot >= 0:  # padding has none
        tl.store(keys + slot * ROW + columns, tl.load(k + token * k_stride + columns))
        tl.store(values + slot * ROW + columns, tl.load(v + token * v_stride + columns))


def write_cache_(k, v, keys, values, slots):
    cache_kernel[(k.shape[0],)](k, v, keys, values, slots, k.stride(0), v.stride(0), k.shape[1] * k.shape[2])


@triton.jit
def attention_kernel(
    q, keys, values, out, tables, positions, q_stride, table_stride,
    KV: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One token, and the query heads that share one head of the cache."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)[None, :]
    heads = (kv_head * GROUP + rows) * WIDTH + columns
    query = tl.load(q + token * q_stride + heads, rows < GROUP, other=0.0)
    length = tl.load(positions + token) + 1
    peak, total = tl.full([16], float("-inf"), tl.float32), tl.zeros([16], tl.float32)
    result = tl.zeros([16, WIDTH], tl.float32)
    for start in range(0, length, BLOCK):
        past = start + tl.arange(0, BLOCK)
        seen = past < length
        slot = tl.load(tables + token * table_stride + past // PAGE, seen, other=0) * PAGE + past % PAGE
        at = (slot[:, None] * KV + kv_head) * WIDTH + columns
        key, value = tl.load(keys + at, seen[:, None], other=0.0), tl.load(values + at, seen[:, None], other=0.0)
        scores = tl.where(seen[None, :], tl.dot(query, tl.trans(key)) * WIDTH**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        result = result * decay[:, None] + tl.dot(weights.to(value.dtype), value)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(out + token * KV * GROUP * WIDTH + heads, result / total[:, None], rows < GROUP)


def paged_attention(q, keys, values, tables, positions):
    (tokens, heads, width), (_, page, kv_heads, _) = q.shape, keys.shape
    out = q.new_empty(tokens, heads * width)
    attention_kernel[(tokens, kv_heads)](
        q, keys, values, out, tables, positions, q.stride(0), tables.stride(0),
        KV=kv_heads, GROUP=heads // kv_heads, WIDTH=width, PAGE=page, BLOCK=64,
    )  # fmt: skip
    return out


@triton.jit
def linear_kernel(x, weight, out, depth, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    row, column = tl.program_id(1) * BLOCK, tl.program_id(0) * BLOCK
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for k in range(0, depth, BLOCK_K):
        total = tl.dot(x.load([row, k]), tl.trans(weight.load([column, k])), total)
    out.store([row, column], total.to(out.dtype))


def linear(x, weight):
    """`x @ weight.T`, through TMA descriptors."""
    out = x.new_empty(x.shape[0], weight.shape[0])
    linear_kernel[(triton.cdiv(out.shape[1], 64), triton.cdiv(out.shape[0], 64))](
        TensorDescriptor.from_tensor(x, [64, 128]),
        TensorDescriptor.from_tensor(weight, [64, 128]),
        TensorDescriptor.from_tensor(out, [64, 64]),
        x.shape[1], BLOCK=64, BLOCK_K=128, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["pairs"])
def sort_kernel(choices, sorted_ids, owners, pairs, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Lists one expert's (token, choice) pairs after those of the experts before it, in blocks of ROWS."""
    expert, everyone = tl.program_id(0), tl.arange(0, EXPERTS)
    counts = tl.zeros([EXPERTS], tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        chosen = tl.load(choices + pair, pair < pairs, other=-1)
        counts += tl.sum((chosen[None, :] == everyone[:, None]).to(tl.int32), 1)
    cursor = tl.sum(tl.where(everyone < expert, (counts + ROWS - 1) // ROWS * ROWS, 0))
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = tl.load(choices + pair, pair < pairs, other=-1) == expert
        at = cursor + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(sorted_ids + at, pair, mine)
        tl.store(owners + at // ROWS, tl.zeros_like(at) + expert, mine & (at % ROWS == 0))
        cursor += tl.sum(mine.to(tl.int32))


@triton.jit(do_not_specialize=["pairs"])
def expert_kernel(
    x, weights, out, sorted_ids, owners, pairs, width, depth,
    PAIRS_PER_ROW: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert = tl.load(owners + tl.program_id(1)).to(tl.int64)
    if expert < 0:
        return
    pair = tl.load(sorted_ids + tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + tl.arange(0, BLOCK)
        rows = tl.load(x + pair // PAIRS_PER_ROW * depth + k[None, :], pair < pairs, other=0.0)
        total = tl.dot(rows, tl.load(weights + (expert * width + columns) * depth + k[:, None]), total)
    tl.store(out + pair * width + columns, total, pair < pairs)


def expert_linear(x, weights, sorted_ids, owners, pairs, pairs_per_row):
    _, width, depth = weights.shape
    out = x.new_empty(pairs, width)
    expert_kernel[(width // 64, owners.shape[0])](
        x, weights, out, sorted_ids, owners, pairs, width, depth, pairs_per_row, ROWS=16, BLOCK=64
    )
    return out


def mixture(x, up, down, gates, choices):
    pairs, experts = choices.numel(), up.shape[0]
    blocks = pairs // 16 + experts
    sorted_ids = torch.full((blocks * 16,), pairs, dtype=torch.int32, device=x.device)
    owners = torch.full((blocks,), -1, dtype=torch.int32, device=x.device)
    sort_kernel[(experts,)](choices, sorted_ids, owners, pairs, experts, ROWS=16, BLOCK=128)
    hidden = swiglu(expert_linear(x, up, sorted_ids, owners, pairs, 2))
    out = expert_linear(hidden, down, sorted_ids, owners, pairs, 1)
    return (out.view(-1, 2, x.shape[1]) * gates[..., None]).sum(1).to(x.dtype)


@triton.jit
def sample_kernel(scores, ids, out, seeds, positions, K: tl.constexpr):
    """Gumbel's trick, with one Philox stream for each request."""
    token, rank = tl.program_id(0), tl.arange(0, K)
    uniform = tl.rand(tl.load(seeds + token), tl.load(positions + token) * K + rank)
    noisy = tl.load(scores + token * K + rank).to(tl.float32) - tl.log(-tl.log(uniform))
    tl.store(out + token, tl.load(ids + token * K + tl.argmax(noisy, 0)))


def sample(logits, seeds, positions, k):
    scores, ids = logits.topk(k)
    out = ids.new_empty(ids.shape[0])
    sample_kernel[(ids.shape[0],)](scores, ids, out, seeds, positions, k)
    return out


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def matrix(*shape):
    return torch.nn.Parameter((torch.randn(shape) * shape[-1] ** -0.5).bfloat16(), requires_grad=False)


def gain(width):
    return torch.nn.Parameter((0.5 + torch.rand(width)).bfloat16(), requires_grad=False)


class Layer(torch.nn.Module):
    def __init__(self, s, pages, sparse):
        super().__init__()
        self.sparse, self.heads = sparse, [s.heads, s.kv_heads, s.kv_heads]
        self.first_gain, self.second_gain = gain(s.width), gain(s.width)
        self.qkv, self.project = matrix(sum(self.heads) * s.head_width, s.width), matrix(s.width, s.width)
        experts, inner = ((s.experts,), s.expert_width) if sparse else ((), s.dense_width)
        self.up, self.down = matrix(*experts, 2 * inner, s.width), matrix(*experts, s.width, inner)
        pool = torch.zeros(2, pages, s.page, s.kv_heads, s.head_width, dtype=torch.bfloat16)
        for name, half in zip(["keys", "values"], pool, strict=True):
            self.register_buffer(name, half if s.pooled else half.clone())
        if sparse:
            self.router = matrix(s.experts, s.width)
            # A bias for each token decides the choice, so that rounding cannot send the reference to another expert.
            self.register_buffer("bias", 2.0 * torch.rand(s.vocabulary, s.experts).argsort(1))

    def route(self, x, tokens):
        scores = F.linear(x, self.router.to(x.dtype)).float().sigmoid()
        choices = (scores + self.bias[tokens]).topk(2).indices
        return scores.gather(1, choices), choices

    def forward(self, x, residual, tokens, positions, slots, tables, angles):
        add_norm_(x, residual, self.first_gain)
        q, k, v = linear(x, self.qkv).unflatten(1, (sum(self.heads), -1)).split(self.heads, 1)
        rope_(q, k, angles, positions)
        write_cache_(k, v, self.keys, self.values, slots)
        x = linear(paged_attention(q, self.keys, self.values, tables, positions), self.project)
        add_norm_(x, residual, self.second_gain)
        if self.sparse:
            return mixture(x, self.up, self.down, *self.route(x, tokens))
        return linear(swiglu(linear(x, self.up)), self.down)


class Decoder(torch.nn.Module):
    """Takes a flat batch of tokens, each with its position, its slot in the cache, and its request's pages and seed."""

    def __init__(self, s, pages):
        super().__init__()
        self.top_k = s.top_k
        self.embedding, self.head = matrix(s.vocabulary, s.width), matrix(s.vocabulary, s.width)
        self.layers = torch.nn.ModuleList(Layer(s, pages, sparse=i % 2 == 1) for i in range(s.layers))
        self.last_gain = gain(s.width)
        angles = torch.arange(s.length)[:, None] * 1e4 ** -(torch.arange(0, s.head_width, 2) / s.head_width)
        self.register_buffer("angles", torch.cat([angles.cos(), angles.sin()], 1))

    def forward(self, tokens, positions, slots, tables, seeds):
        x = self.embedding[tokens] * self.embedding.shape[1] ** 0.5
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, tokens, positions, slots, tables, self.angles)
        add_norm_(x, residual, self.last_gain)
        logits = linear(x, self.head)
        return sample(logits, seeds, positions, self.top_k), logits


def reference(model, s, text):
    """The logits of the checked steps, from whole sequences, with no cache and no kernel."""

    def norm(x, weight):
        return F.rms_norm(x, (s.width,), weight.float(), EPSILON)

    def rope(x):
        (a, b), (cos, sin) = x.chunk(2, -1), model.angles.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def feed(x, up, down):
        return F.linear(swiglu(F.linear(x, up.float())), down.float())

    tokens = text.flatten()
    x = model.embedding[tokens].float() * s.width**0.5
    for layer in model.layers:
        qkv = F.linear(norm(x, layer.first_gain), layer.qkv.float())
        q, k, v = qkv.view(*text.shape, -1, s.head_width).transpose(1, 2).split(layer.heads, 1)
        attended = F.scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True, enable_gqa=True)
        x = x + F.linear(attended.transpose(1, 2).reshape(x.shape), layer.project.float())
        normed = norm(x, layer.second_gain)
        if layer.sparse:
            gates, choices = layer.route(normed, tokens)
            for expert, (up, down) in enumerate(zip(layer.up, layer.down, strict=True)):
                x = x + (gates * (choices == expert)).sum(1, keepdim=True) * feed(normed, up, down)
        else:
            x = x + feed(normed, layer.up, layer.down)
    return F.linear(norm(x, model.last_gain).view(*text.shape, -1)[:, s.prompt :], model.head.float())


class Requests:
    """Random texts, whose pages are scattered over the cache."""

    def __init__(self, s, count):
        self.page, self.pages = s.page, count * triton.cdiv(s.length, s.page)
        self.text, self.seeds = torch.randint(s.vocabulary, (count, s.length)), torch.randint(2**31, (count,))
        self.tables = torch.randperm(self.pages).view(count, -1).int()

    def arguments(self, count, start, stop):
        """The model's arguments for these positions of the first `count` requests."""
        request = torch.arange(count, device=self.text.device).repeat_interleave(stop - start)
        position = torch.arange(start, stop, device=self.text.device).repeat(count)
        slots = self.tables[request, position // self.page] * self.page + position % self.page
        return self.text[request, position], position.int(), slots, self.tables[request], self.seeds[request]


def build(s, device, count):
    """A model with the prompts of `count` requests in its cache, the requests, and the expected logits."""
    torch.manual_seed(0)
    with torch.device(device):
        requests = Requests(s, count)
        model = Decoder(s, requests.pages)
    model(*requests.arguments(count, 0, s.prompt))
    return model, requests, reference(model, s, requests.text)


def check(step, model, s, requests, expected, batch):
    """The worst relative error of a row of logits, or infinity if a token is not the one that eager draws from them."""
    slots = requests.arguments(batch, s.prompt, s.length)[2]
    for layer in model.layers:  # so that what an earlier run wrote cannot hide a lost write
        layer.keys.flatten(0, 1)[slots] = layer.values.flatten(0, 1)[slots] = float("nan")
    errors = []
    for i in range(s.checked_steps):
        arguments = _, positions, _, _, seeds = requests.arguments(batch, s.prompt + i, s.prompt + i + 1)
        tokens, logits = step(*arguments)
        if not torch.equal(tokens, sample(logits, seeds, positions, s.top_k)):
            return float("inf")
        errors.append((logits - expected[:batch, i]).norm(dim=1) / expected[:batch, i].norm(dim=1))
    return torch.cat(errors).max().item()
