"""The code behind 0b7b100/decorated, a sticky cache. It must not change."""

import contextlib

import torch
from released_model import gain_kernel

SHIFT = torch.ones(1)


@contextlib.contextmanager
def region(tag):
    yield


@region(SHIFT)
def shifted_gain(x):
    gain_kernel[(1,)](x)
    return x + SHIFT


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return shifted_gain(x)
