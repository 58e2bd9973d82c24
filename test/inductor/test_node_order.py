"""A program that works chunk by chunk to save memory does so when it is compiled."""

import re

import pytest
import torch
import triton
import triton.language as tl
from generated_code import steps
from support import numbers

pytestmark = pytest.mark.usefixtures("plugin")

CHUNK, CHUNKS, WIDE = 8, 16, 128


@triton.jit
def loss_kernel(logits, losses, WIDE: tl.constexpr):
    row = logits + tl.program_id(0) * WIDE + tl.arange(0, WIDE)
    tl.store(losses + tl.program_id(0), tl.sum(tl.load(row)))
    tl.store(row, tl.load(row) * 2)


def chunked_loss(x, weight):
    grad_x, grad_weight, losses = torch.zeros_like(x), torch.zeros_like(weight), x.new_zeros(len(x))
    for start in range(0, len(x), CHUNK):
        rows = x[start : start + CHUNK]
        logits = rows @ weight.t()
        loss_kernel[(CHUNK,)](logits, losses[start:], WIDE)
        torch.mm(logits, weight, out=grad_x[start : start + CHUNK])
        torch.addmm(grad_weight, logits.t(), rows, out=grad_weight)
    return losses.sum(), grad_x, grad_weight


def test_one_chunk_of_logits_is_alive_at_a_time(device):
    _, body = steps(chunked_loss, lambda: [numbers(device, CHUNK * CHUNKS, 16) % 3, numbers(device, WIDE, 16) % 3])
    assert len(re.findall(rf"empty_strided_\w+\(\({CHUNK}, {WIDE}\)", body)) == 1
