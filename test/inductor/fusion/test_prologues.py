"""The ops before a launch run where its kernel loads their result."""

import pytest
import torch
import triton
import triton.language as tl
from fusing import fused, norm, random, refusal, tiles
from generated_code import steps
from support import double, numbers

pytestmark = pytest.mark.usefixtures("plugin")


def test_the_launch_is_all_that_is_left(device):
    found, _ = steps(lambda x: double(x.float() + 1), lambda: (numbers(device, 100, dtype=torch.float16),))
    assert found == ["allocate", "launch"]


@pytest.mark.parametrize("launch", [norm, tiles, lambda x: tiles(x, "nan")], ids=["masked", "zero", "nan"])
def test_padding_gets_no_prologue(device, launch):
    assert len(fused(lambda x, row: launch(x + row), (random(device, 24, 40), random(device, 40)))) == 1


def test_the_rule_rounds_before_the_kernel_sees_its_value(device):
    x = random(device, 8, 100, dtype=torch.float32)
    assert torch.equal(torch.compile(lambda x: norm(x.bfloat16()), fullgraph=True)(x), norm(x.bfloat16()))


@triton.jit
def gather_kernel(x, y, ids, out):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.load(x + tl.load(ids + i)) + tl.load(y + i, i % 3 == 0, other=5))


def test_several_inputs_and_a_gather(device):
    def f(both, ids, scale):
        x, y = both.chunk(2)
        out = torch.empty_like(x)
        gather_kernel[(1,)](x * scale, y * scale, 63 - ids, out)
        return out

    inputs = random(device, 128, dtype=torch.float32), torch.randperm(64, device=device), random(device)
    assert len(fused(f, inputs)) == 3


def test_a_copy_into_another_layout(device):
    assert fused(lambda x: norm(x.T.contiguous()), (random(device, 40, 24),), dynamic=True)


def test_a_source_that_is_written_afterwards(device):
    def f(x):
        shifted = x + 1
        x.mul_(3)
        return double(shifted), double(x + 2, x)

    steps(f, lambda: (numbers(device, 100),))


def test_a_result_that_has_other_users_stays(device):
    def f(x):
        shifted = x + 1
        return shifted, norm(shifted)

    assert "something else needs its result" in refusal(f, (random(device, 4, 40),))


def test_a_result_that_the_epilogue_reads_stays(device):
    def f(x):
        shifted = x * 2
        return double(shifted) + shifted

    steps(f, lambda: (numbers(device, 100),))


@triton.jit
def dot_kernel(a, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(a + at)))


def test_no_prologue_on_the_way_to_a_dot(device):
    def f(a):
        out = torch.empty_like(a)
        dot_kernel[(1,)](a * 2, out)
        return out

    assert "`tl.dot`" in refusal(f, (random(device, 16, 16, dtype=torch.float16),))
