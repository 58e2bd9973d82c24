"""Between launches, `addmm` adds into its first operand, unless something still needs that."""

import re

import pytest
import torch
from support import assert_matches_eager, double, numbers
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code

from torch_triton_hop.inductor.reinplace import liveness

pytestmark = pytest.mark.usefixtures("plugin")


def generated_code(fn, make_inputs, **options):
    _, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True, **options), *make_inputs())
    assert_matches_eager(fn, make_inputs, "inductor", **options)
    return code


def writes_first_operand(code):
    """For each `addmm` and `baddbmm`."""
    return [first == out for first, out in re.findall(r"extern_kernels\.b?addb?mm\((.*?), .*out=(\w+)", code)]


def in_place_products(fn, make_inputs, **options):
    return writes_first_operand(generated_code(fn, make_inputs, **options))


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("as_on_gpu", [False, True])
def test_an_input_that_the_program_adds_into(device, monkeypatch, dtype, as_on_gpu):
    """On a GPU, an older Inductor splits each `addmm` of 32 bits whose sum only goes on to pointwise ops."""

    def fn(total, x):
        total.addmm_(double(x), x).addmm_(x, x)

    def inputs():
        return [each.to(dtype) % 2 for each in matrices(device, 2)()]

    if as_on_gpu:
        monkeypatch.setattr(post_grad, "is_gpu", lambda device: True)
    is_split = (
        post_grad.is_gpu(device) and dtype is torch.float32 and not hasattr(post_grad, "_is_bias_like_addmm_input")
    )
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        code = generated_code(fn, inputs)
    assert (writes_first_operand(code), code.count("extern_kernels.mm(")) == (
        ([], 2) if is_split else ([True, True], 0)
    )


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


def test_the_work_grows_no_faster_than_the_graph(device, monkeypatch):
    """All the weights and all the results are live while it is lowered."""

    def fn(x, weights):
        return [x := torch.addmm(double(x), x, weight) for weight in weights]

    def count_lookups(layers):
        lookups, find = [], liveness._underlying
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(liveness, "_underlying", lambda tensor: lookups.append(1) or find(tensor))
            patch.setattr(GraphLowering, "compile_to_module", stop)
            torch.compile(fn, fullgraph=True)(numbers(device, 24, 24), [numbers(device, 24, 24) for _ in range(layers)])
        return len(lookups)

    def stop(graph):
        raise KeyboardInterrupt

    assert 0 < count_lookups(20) < 4.5 * count_lookups(5)


def test_code_without_a_launch_is_left_alone(device):
    assert in_place_products(lambda x, y: torch.addmm(x @ x, x, y).t() @ y, matrices(device, 2)).count(True) == 0


@pytest.mark.long
@pytest.mark.parametrize("option", ["cpp_wrapper", "memory_planning"])
def test_other_wrappers(device, option):
    assert_matches_eager(old_value_is_read_lazily, matrices(device, 2), "inductor", options={option: True})
