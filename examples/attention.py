"""Causal attention with TMA descriptors, forward and backward, in an autograd.Function that is compiled whole."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

BLOCK = tl.constexpr(64)  # positions in a block of queries or keys


@triton.jit
def load_block(descriptor, start):
    """Of this program's head. Positions past the end of the sequence read as zeros."""
    return descriptor.load([tl.program_id(1), start, 0]).reshape(BLOCK, descriptor.block_shape[2])


@triton.jit
def store_block(descriptor, start, block):
    descriptor.store([tl.program_id(1), start, 0], block.to(descriptor.dtype).reshape(1, BLOCK, block.shape[1]))


@triton.jit
def causal_scores(q, k, q_start, k_start, scale):
    is_visible = (q_start + tl.arange(0, BLOCK))[:, None] >= (k_start + tl.arange(0, BLOCK))[None, :]
    return tl.where(is_visible, tl.dot(q, k.T) * scale, float("-inf"))


@triton.jit
def forward_kernel(Q, K, V, Out, log_sums, length, scale):
    """One block of queries, with a running softmax over the blocks of keys."""
    start = tl.program_id(0) * BLOCK
    q = load_block(Q, start)
    peak, total = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for k_start in range(0, start + 1, BLOCK):
        scores = causal_scores(q, load_block(K, k_start), start, k_start, scale)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        out = tl.dot(weights.to(q.dtype), load_block(V, k_start), out * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    store_block(Out, start, out / total[:, None])
    rows = start + tl.arange(0, BLOCK)
    tl.store(log_sums + tl.program_id(1) * length + rows, peak + tl.log(total), rows < length)


@triton.jit
def recompute(q, k, v, grad_out, log_sums, deltas, q_start, k_start, length, scale):
    """The softmax of one block of scores, and the gradient of `q @ k.T`."""
    rows = q_start + tl.arange(0, BLOCK)
    log_sum = tl.load(log_sums + tl.program_id(1) * length + rows, rows < length, other=0.0)
    delta = tl.load(deltas + tl.program_id(1) * length + rows, rows < length, other=0.0)
    weights = tl.exp(causal_scores(q, k, q_start, k_start, scale) - log_sum[:, None])
    grad_scores = weights * (tl.dot(grad_out, v.T) - delta[:, None]) * scale
    return weights.to(q.dtype), grad_scores.to(q.dtype)


@triton.jit
def query_grad_kernel(Q, K, V, GradOut, GradQ, log_sums, deltas, length, scale):
    start = tl.program_id(0) * BLOCK
    q, grad_out = load_block(Q, start), load_block(GradOut, start)
    grad_q = tl.zeros(q.shape, tl.float32)
    for k_start in range(0, start + 1, BLOCK):
        k, v = load_block(K, k_start), load_block(V, k_start)
        _, grad_scores = recompute(q, k, v, grad_out, log_sums, deltas, start, k_start, length, scale)
        grad_q = tl.dot(grad_scores, k, grad_q)
    store_block(GradQ, start, grad_q)


@triton.jit
def key_value_grad_kernel(Q, K, V, GradOut, GradK, GradV, log_sums, deltas, length, scale):
    start = tl.program_id(0) * BLOCK
    k, v = load_block(K, start), load_block(V, start)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for q_start in range(start, length, BLOCK):
        q, grad_out = load_block(Q, q_start), load_block(GradOut, q_start)
        weights, grad_scores = recompute(q, k, v, grad_out, log_sums, deltas, q_start, start, length, scale)
        grad_k, grad_v = tl.dot(grad_scores.T, q, grad_k), tl.dot(weights.T, grad_out, grad_v)
    store_block(GradK, start, grad_k)
    store_block(GradV, start, grad_v)


def launch(kernel, matrices, vectors):
    """`matrices` have the shape (heads, length, width). With three dimensions, no block runs into the next head."""
    heads, length, width = matrices[0].shape
    descriptors = [TensorDescriptor.from_tensor(each, [1, BLOCK.value, width]) for each in matrices]
    kernel[(triton.cdiv(length, BLOCK.value), heads)](*descriptors, *vectors, length, width**-0.5, num_stages=2)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        launch(forward_kernel, [q, k, v, out], [log_sums])
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx, grad_out):
        (q, k, v, out, log_sums), grad_out = ctx.saved_tensors, grad_out.contiguous()
        deltas = (out.float() * grad_out.float()).sum(2)  # Inductor makes a kernel of this
        grad_q, grad_k, grad_v = (torch.empty_like(each) for each in (q, k, v))
        launch(query_grad_kernel, [q, k, v, grad_out, grad_q], [log_sums, deltas])
        launch(key_value_grad_kernel, [q, k, v, grad_out, grad_k, grad_v], [log_sums, deltas])
        return grad_q, grad_k, grad_v


@torch.compile(fullgraph=True)
def attention(q, k, v):
    return Attention.apply(q, k, v)


def plain_attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).half()


if __name__ == "__main__":
    tth.install()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = (8, 1000, 64) if device == "cuda" else (2, 100, 64)
    *inputs, grad = (torch.randn(shape, device=device, dtype=torch.float16, requires_grad=True) for _ in range(4))
    out, expected = attention(*inputs), plain_attention(*inputs)
    torch.testing.assert_close(out, expected, rtol=1e-2, atol=1e-2)
    grads, expected_grads = (torch.autograd.grad(each, inputs, grad) for each in (out, expected))
    torch.testing.assert_close(grads, expected_grads, rtol=1e-2, atol=1e-2)
    print(f"attention, with its gradients, matches scaled_dot_product_attention on {device}")
