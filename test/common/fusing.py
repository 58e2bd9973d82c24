"""Kernels for the tests of fusion, and the check that fusing changes no bit."""

import contextlib
import logging
import logging.handlers
import math
import sys
from unittest import mock

import torch
import torch.utils._pytree as pytree
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.runtime.fusion import choice

OFF = {"epilogue_fusion": False, "prologue_fusion": False}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def norm_kernel(x, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    x += tl.program_id(0) * N
    out += tl.program_id(0) * N
    value = tl.load(x + column, column < N, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / N + 1e-6)
    tl.store(out + column, value.to(out.dtype.element_ty), column < N)


def norm(x, out=None):
    out = torch.empty_like(x) if out is None else out
    norm_kernel[(x.shape[0],)](x, out, x.shape[1], 128)
    return out


@triton.jit
def tiles_kernel(source, target):
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    block = source.load(corner).to(tl.float32)
    target.store(corner, (block + tl.sum(block, 1)[:, None]).to(target.dtype))  # the sum sees the padding


def tiles(x, padding="zero"):
    out = torch.empty_like(x)
    source, target = TensorDescriptor.from_tensor(x, [16, 16], padding), TensorDescriptor.from_tensor(out, [16, 16])
    tiles_kernel[(triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 16))](source, target)
    return out


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to(device)


@contextlib.contextmanager
def plugin_log():
    """The records of the plugin's log, at the level INFO."""
    logger, handler = logging.getLogger("torch_triton_hop"), logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def verdicts():
    """The plugin's messages about fusion, once the block has ended. No cache may spare the compiler its decisions."""
    found = []
    with plugin_log() as records, torch._inductor.config.patch(fx_graph_cache=False):
        yield found
    messages = (record.getMessage().rpartition(" (in `")[0] for record in records)
    found += dict.fromkeys(filter(None, messages))


def assert_same_bits(actual, expected):
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
        differs = got.view(_BITS[got.element_size()]) != wanted.view(_BITS[got.element_size()])
        differs &= ~(got.float().isnan() & wanted.float().isnan())
        assert not (got_there := got.float()[differs].tolist()[:4]), (got_there, wanted.float()[differs].tolist()[:4])


def fuse(function, *calls, options=None, repeats=2, **settings):
    """Compiles the function with and without fusion, and compares their bits for each call. Returns the verdicts."""

    def results(more):
        torch._dynamo.reset()
        compiled = torch.compile(function, fullgraph=True, options={**(options or {}), **more}, **settings)
        outputs = (compiled(*inputs) for inputs in calls for _ in range(repeats))
        return [pytree.tree_map(torch.Tensor.clone, each) for each in outputs]

    with verdicts() as found:
        actual = results({})
    assert_same_bits(actual, results(OFF))
    return found


def fused(function, *calls, may_reorder=False, **settings):
    """The ops that were fused. Nothing may be refused, but with `may_reorder` for what only a GPU's binary shows."""
    with mock.patch.object(choice, "_TOLERANCE", math.inf):  # tests share the GPU, so its clock must not decide
        found = [each for each in fuse(function, *calls, **settings) if "dependent launch" not in each]
    assert all(each.startswith("Fused ") or (may_reorder and "own sums" in each) for each in found), found
    return [each.removeprefix("Fused ") for each in found]


def refusal(function, *calls, **settings):
    """Why the one kernel beside the launch was not fused."""
    (found,) = fuse(function, *calls, **settings)
    assert found.startswith("Not fused: "), found
    return found
