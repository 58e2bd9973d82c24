"""Launches on both sides of the cuts that Dynamo makes for DistributedDataParallel. One process shows those."""

import pytest
import torch
import triton
import triton.language as tl
from support import double, numbers
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.utils import counters

pytestmark = pytest.mark.usefixtures("plugin")


def reading_what_an_unrelated_part_writes(x, a, b, c):
    out, start = torch.zeros_like(x), x * c
    early = start * a
    double(x, out)
    late = start * b
    return early, late + out


def writing_through_views(x, a, b, c):
    buffer = x.new_zeros(2, 64)
    first, second, pairs = buffer[0], buffer[1], buffer.T
    hidden = x * a
    double(x, first)
    hidden = hidden * b
    double(x + 1, second)
    return (hidden + pairs.sum(1)) * c


def writing_a_copy(x, a, b, c):
    original = x + 1
    copy, hidden = original.clone(), x * c
    hidden = hidden * a
    double(x, copy)
    return hidden * b + copy + original


def writing_one_of_two_equal_tensors(x, a, b, c):
    first, second, hidden = torch.zeros_like(x), torch.zeros_like(x), x * c
    hidden = hidden * a
    double(x, first)
    return hidden * b + first + second


def reading_beyond_a_view(x, a, b, c):
    front, hidden = (x + 1)[:8], x * c
    hidden = hidden * a
    return (hidden + double(front, torch.empty_like(x), 64)) * b


def writing_an_input_through_a_view(x, a, b, c):
    back, hidden = x[32:], c + 1
    hidden = hidden * a
    double(back, back)
    return hidden * b + x


def following_a_table(x, a, b, c):
    original = x + 1
    copy, hidden = original.clone(), x * c
    hidden = hidden * a * b
    copy_through_table[(1,)](torch.tensor([x.data_ptr(), copy.data_ptr()], device=x.device))
    return hidden + copy + original


@triton.jit
def copy_through_table(table):
    src, dst = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    tl.store(dst + tl.arange(0, 64), tl.load(src + tl.arange(0, 64)))


PROGRAMS = [
    reading_what_an_unrelated_part_writes,
    writing_through_views,
    writing_a_copy,
    writing_one_of_two_equal_tensors,
    reading_beyond_a_view,
    writing_an_input_through_a_view,
    following_a_table,
]


def train_once(fn, device):
    torch.manual_seed(0)
    x, parameters = numbers(device, 64), [torch.nn.Parameter(numbers(device, 64)) for _ in range(3)]
    outputs = fn(x, *parameters)
    loss = sum(each.sum() for each in (outputs if isinstance(outputs, tuple) else [outputs]))
    return outputs, x, torch.autograd.grad(loss, parameters)


@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_split_graph_matches_eager(device, fn, backend):
    optimizer = DDPOptimizer(1, torch._dynamo.lookup_backend(backend), first_bucket_cap=1)
    parts = counters["aot_autograd"]["total"]
    compiled = torch.compile(fn, backend=optimizer.compile_fn, fullgraph=True)
    torch.testing.assert_close(train_once(compiled, device), train_once(fn, device), rtol=0, atol=0)
    assert (counters["aot_autograd"]["total"] - parts > 1) == (fn.__name__ != "following_a_table")
