"""Kernels and checks that several test files share."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.utils._pytree as pytree
import triton
import triton.language as tl

from torch_triton_hop.ops.hop import mutation

ROOT = Path(__file__).parents[2]


@triton.jit
def double_kernel(src, dst, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, i < n) * 2, i < n)


@triton.jit
def tile_kernel(src, dst):
    row, column = tl.program_id(0) * src.block_shape[0], tl.program_id(1) * src.block_shape[1]
    dst.store([row, column], src.load([row, column]) * 2)


@triton.jit
def legacy_kernel(src, dst, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    block = tl._experimental_descriptor_load(src, [start], [BLOCK], DTYPE)
    tl._experimental_descriptor_store(dst, block + block, [start])


@triton.jit
def stencil_kernel(x, out):
    i = tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i - 1) + tl.load(x + i + 1))


def double(x, out=None, n=None):
    out = torch.empty_like(x) if out is None else out
    n = x.numel() if n is None else n
    double_kernel[(triton.cdiv(n, 64),)](x, out, n, BLOCK=64)
    return out


def numbers(device, *shape, dtype=torch.float32):
    """Small whole numbers, on which arithmetic is exact."""
    return torch.randint(1, 16, shape).to(dtype).to(device)


def observe(fn, make_inputs):
    """What a caller can see of one call: the outputs, which of them share memory, and the inputs' whole storages."""
    torch.manual_seed(0)
    inputs = make_inputs()
    outputs = pytree.tree_leaves(fn(*inputs))
    tensors = [each for each in pytree.tree_leaves(inputs) if torch.is_tensor(each)]
    storages = [each.detach().new_empty(0).set_(each.untyped_storage()).clone() for each in tensors]
    addresses = [each.untyped_storage().data_ptr() for each in (*tensors, *outputs) if torch.is_tensor(each)]
    return outputs, storages, [addresses.index(each) for each in addresses]


def assert_matches_eager(fn, make_inputs, backend, fullgraph=True, **options):
    expected = observe(fn, make_inputs)
    actual = observe(torch.compile(fn, backend=backend, fullgraph=fullgraph, **options), make_inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Recorder:
    """A backend that counts graphs and the launches in them, and hands them on."""

    def __init__(self, backend="aot_eager"):
        self.backend = torch._dynamo.lookup_backend(backend)
        self.graphs = 0
        self.launches = []

    def __call__(self, module, inputs):
        self.graphs += 1
        for each in module.modules():
            self.launches += each.graph.find_nodes(op="call_function", target=mutation)
        return self.backend(module, inputs)


def load_source(source, folder):
    """Import Python source. Triton reads a kernel's source back from its file."""
    path = Path(folder) / f"generated_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(*args, cwd=ROOT, **variables):
    """Returns what a new Python process prints."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "test/common"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    result = subprocess.run([sys.executable, *args], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
