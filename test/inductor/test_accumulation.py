"""Between launches, `addmm` adds into its first operand, unless something still needs that."""

import re

import pytest
import torch
from support import assert_matches_eager, double, numbers
from torch._inductor.utils import run_and_get_code

pytestmark = pytest.mark.usefixtures("plugin")


def in_place_products(fn, make_inputs, **options):
    """For each product, whether it writes its first operand."""
    _, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True, **options), *make_inputs())
    assert_matches_eager(fn, make_inputs, "inductor", **options)
    return [first == out for first, out in re.findall(r"extern_kernels\.b?addb?mm\((.*?), .*out=(\w+)", code)]


def matrices(device, count):
    return lambda: [numbers(device, 8, 8) % 5 + index for index in range(count)]


def chunked(x, y):
    total = torch.zeros_like(y)
    for chunk in x.unbind():
        torch.addmm(total, double(chunk).t(), chunk, out=total)
    return total


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_total_of_chunks_is_one_tensor(device, dynamic):
    def inputs():
        return [numbers(device, 3, 32, 24) % 3, numbers(device, 24, 24)]

    assert in_place_products(chunked, inputs, dynamic=dynamic)[-2:] == [True, True]


def test_a_batched_total(device):
    def fn(x):
        return double(x).baddbmm_(x, x)

    assert in_place_products(fn, lambda: [numbers(device, 2, 24, 24) % 3]) == [True]


def test_an_input_that_the_program_adds_into(device):
    def fn(total, x):
        total.addmm_(double(x), x).addmm_(x, x)

    found = in_place_products(fn, matrices(device, 2))
    assert all(found) and (device != "cpu" or len(found) == 2)  # on a GPU, Inductor may add in the write-back instead


def old_value_is_read_lazily(x, y):
    total = double(x)
    old = total + 1
    return torch.addmm(total, x, y), old


def test_what_reads_the_old_total_runs_first(device):
    assert in_place_products(old_value_is_read_lazily, matrices(device, 2)) == [True]


STILL_NEEDED = {
    "returned": lambda x, y: (torch.addmm(total := double(x), x, y), total),
    "a view is returned": lambda x, y: (torch.addmm(total := double(x), x, y), total.t()),
    "read later": lambda x, y: torch.addmm(total := double(x), x, y) @ total,
    "a factor": lambda x, y: torch.addmm(total := double(x), y, total.t()),
    "an input": lambda x, y: torch.addmm(y, double(x), x),
    "an input that is reset": lambda x, y: (torch.addmm(y, double(x), x), y.zero_())[0],
    "an input that gets a copy": lambda x, y: (total := torch.addmm(y, double(x), x), y.copy_(total))[0],
    "an input that goes to another": lambda x, y: (x.copy_(torch.addmm(y, double(x), x)), y.zero_())[0],
    "broadcast": lambda x, y: torch.addmm(double(x[:1]), x, y),
    "expanded": lambda x, y: torch.addmm(double(x[:1]).expand(8, 8), x, y),
    "transposed": lambda x, y: torch.addmm(double(x).t(), x, y),
}


@pytest.mark.parametrize("name", STILL_NEEDED)
def test_a_total_that_cannot_be_overwritten(device, name):
    assert in_place_products(STILL_NEEDED[name], matrices(device, 2)) == [False]


def test_code_without_a_launch_is_left_alone(device):
    assert in_place_products(lambda x, y: torch.addmm(x @ x, x, y).t() @ y, matrices(device, 2)).count(True) == 0


@pytest.mark.long
@pytest.mark.parametrize("option", ["cpp_wrapper", "memory_planning"])
def test_other_wrappers(device, option):
    assert_matches_eager(old_value_is_read_lazily, matrices(device, 2), "inductor", options={option: True})
