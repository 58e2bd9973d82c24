"""The code behind pooled.pt2, the sticky cache and the repro script in after_0b7b100. It must not change."""

import torch
from batched_model import shift_kernel, shifted


class Model(torch.nn.Module):
    """For a `source` and a `target` that share a storage."""

    def forward(self, source, target, total):
        shift_kernel[(1,)](source, target)
        target.mul_(2)
        total.add_(source.sum())
        if source.is_contiguous() and total.shape[0] != 1:
            return shifted(source + 1)
        return source


def examples():
    pool = torch.arange(32.0)
    return pool[:8], pool[16:24], torch.zeros(4)


def view_and_setting(x):
    return shifted(x) + torch.backends.cudnn.allow_tf32, x[1:]
