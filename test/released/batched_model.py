"""The code behind batched.pt2, which has a description of version 2 and a check on data. It must not change."""

import torch
import triton
import triton.language as tl


@triton.jit
def shift_kernel(src, dst):
    i = tl.arange(0, 8)
    tl.store(dst + i, tl.load(src + i) + i)


def shifted(row):
    out = torch.empty_like(row)
    shift_kernel[(1,)](row, out)
    return out


class Model(torch.nn.Module):
    def forward(self, x):
        if (x < 0).any():
            raise ValueError("a negative input")
        return torch.vmap(shifted)(x)
