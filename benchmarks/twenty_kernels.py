"""A model with 20 distinct kernels: five kinds, each with four activations. Two of them are autotuned.

They are written out as modules, because stock cannot compile a kernel that takes its activation from a closure.
"""

import importlib
import sys
from pathlib import Path

import torch
from five_kernels import ROWS, WIDTH

ACTIVATIONS = {
    "relu": "tl.maximum(x, 0)",
    "silu": "x * tl.sigmoid(x)",
    "gelu": "0.5 * x * (1 + tl.erf(x * 0.70710678))",
    "softsign": "x / (1 + tl.abs(x))",
}


def load_model(folder):
    template = Path(__file__).with_name("five_kernels.py").read_text()
    for index, (name, formula) in enumerate(ACTIVATIONS.items()):
        source = template.replace(ACTIVATIONS["relu"], formula).replace("IS_TUNED = False", f"IS_TUNED = {index < 2}")
        Path(folder, f"block_{name}.py").write_text(source)
    sys.path.insert(0, folder)
    blocks = [importlib.import_module(f"block_{name}").forward for name in ACTIVATIONS]

    def model(x, w):
        for forward in blocks:
            x = forward(x, w)
        return x

    return model


def inputs():
    torch.manual_seed(0)
    return torch.randn(ROWS, WIDTH).half().cuda(), (torch.randn(WIDTH, WIDTH) / WIDTH**0.5).half().cuda()
