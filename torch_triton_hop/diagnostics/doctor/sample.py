"""A kernel to try. Its loop has a run-time bound, on which Triton's interpreter and NumPy have disagreed."""

import torch
import triton
import triton.language as tl

from ...description.launch import Call
from ...runtime.interpreter.execute import interpret


@triton.jit
def _count_kernel(out, n):  # type: ignore[no-untyped-def]  # Triton reads annotations
    for index in range(n):
        tl.store(out + index, index)


def interpreter_is_right() -> bool:
    out = torch.zeros(4, dtype=torch.int32, device="cpu")
    interpret(_count_kernel, (1,), Call((out, 4), {}))
    return out.tolist() == [0, 1, 2, 3]
