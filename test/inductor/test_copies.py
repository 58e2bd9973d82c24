"""No allocation or copy that eager does not make, judged on Inductor's generated code."""

import re

import pytest
import torch
from generated_code import STEPS, steps
from support import assert_matches_eager, double, numbers
from torch._inductor.utils import run_and_get_code

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_fresh_output(device, dynamic):
    assert steps(double, lambda: [numbers(device, 8, 24)], dynamic=dynamic)[0] == ["allocate", "launch"]


def test_fresh_transposed_output(device):
    assert steps(double, lambda: [numbers(device, 8, 24).t()])[0] == ["allocate", "launch"]


@pytest.mark.parametrize("returns_input", [False, True])
def test_chain_of_in_place_launches(device, returns_input):
    def fn(x):
        for _ in range(3):
            double(x, x)
        return x if returns_input else None

    assert steps(fn, lambda: [numbers(device, 100)])[0] == ["launch"] * 3


BEFORE_A_LAUNCH = {
    "add_": lambda x, y: x.add_(y),
    "zero_": lambda x, y: x.zero_(),
    "copy_": lambda x, y: x.copy_(y),
}


@pytest.mark.parametrize(("change", "dynamic"), [("add_", False), ("add_", True), ("zero_", False), ("copy_", False)])
def test_input_that_an_op_changes_before_a_launch(device, change, dynamic):
    def fn(x, y):
        BEFORE_A_LAUNCH[change](x, y)
        return double(double(x, x), x)

    done, _ = steps(fn, lambda: [numbers(device, 100), numbers(device, 100)], dynamic=dynamic)
    assert done == ["compute", "launch", "launch"]


def test_ops_and_launches_take_turns_on_an_input(device):
    def fn(x):
        double(double(x, x).add_(1), x)

    assert steps(fn, lambda: [numbers(device, 100)])[0] == ["launch", "compute", "launch"]


@pytest.mark.long
def test_what_reads_an_inputs_old_value_is_done_before_it_changes(device):
    def fn(x):
        wide, plain = x.view(torch.int64) + 1, x + 2  # Inductor would compute these where they are used
        double(x.zero_().add_(3), x)
        return wide + x[:50].long(), plain * x

    assert_matches_eager(fn, lambda: [numbers(device, 100)], "inductor")


def test_result_that_is_assigned_to_an_input_has_memory_of_its_own(device):
    def fn(x):
        y = x + 1
        x.copy_(double(y, y))

    assert steps(fn, lambda: [numbers(device, 100)])[0] == ["allocate", "compute", "launch", "compute"]


def test_chain_on_an_intermediate(device):
    def fn(x):
        y = x + 1
        return double(double(y, y), y)

    assert steps(fn, lambda: [numbers(device, 100)])[0] == ["allocate", "compute", "launch", "launch"]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_row_of_a_cache(device, dynamic):
    def fn(cache, row):
        double(row, cache[3, 5])
        double(row, cache[4][5:])

    assert steps(fn, lambda: [numbers(device, 8, 9, 64), numbers(device, 64)], dynamic=dynamic)[0] == ["launch"] * 2


@pytest.mark.long
def test_rows_of_a_cache_written_by_launches_and_by_torch(device):
    def fn(cache, row):
        cache[0, 0] = row
        double(row, cache[3, 5])
        cache[2, 1] = row
        double(row, cache[4, 5])
        cache[1, 1] += row
        return cache[3, 5].clone(), cache[4, 5].clone()

    _, code = steps(fn, lambda: [numbers(device, 8, 9, 64), numbers(device, 64)])
    assert set(re.findall(r"empty_strided_\w+\((\(.*?\))", code)) == {"(64, )"}


def test_users_clone_is_the_only_copy(device):
    def fn(x):
        old = x.clone()
        double(x, x)
        return old

    assert steps(fn, lambda: [numbers(device, 100)])[0] == ["allocate", "compute", "launch"]


def chunked_loss(values):
    losses = torch.zeros_like(values)
    for start in range(0, 128, 32):
        part = losses[start : start + 32]
        double(values[start : start + 32], part)
        losses[start : start + 32] = part
    return losses


def test_loss_in_chunks(device):
    assert steps(chunked_loss, lambda: [numbers(device, 128)])[0] == ["allocate", "compute", *["launch"] * 4]


def test_backward_overwrites_what_only_it_holds(device):
    class Overwrite(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(double(x))
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (saved,) = ctx.saved_tensors
            return double(grad.contiguous(), saved, 32)

    x = numbers(device, 64).requires_grad_()
    _, (_, backward) = run_and_get_code(
        lambda: torch.compile(lambda x: Overwrite.apply(x), fullgraph=True)(x).sum().backward()
    )
    assert x.grad.tolist() == [2] * 32 + (x[32:] * 2).tolist()
    assert not re.search(STEPS["allocate"], backward)


@pytest.mark.parametrize("from_item", [False, True])
def test_row_at_a_symbolic_position(device, from_item):
    def fn(cache, row, position):
        index = position.sum().item() if from_item else position
        double(row, cache[index])

    def make_inputs():
        return [numbers(device, 8, 24), numbers(device, 24), torch.tensor([3]) if from_item else 3]

    assert steps(fn, make_inputs, dynamic=True)[0][2 * from_item :] == ["launch"]
    assert_matches_eager(fn, make_inputs, "aot_eager", dynamic=True)


def peak_allocation(fn, *args):
    fn(*args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_update_of_a_1_gib_cache_allocates_under_1_mib():
    def fn(cache, row):
        double(row, cache[3, 5])
        double(row, cache[-1, -1])
        return cache[3, 5] + cache[-1, -1]

    cache, row = torch.zeros(32, 8192, 1024, device="cuda"), numbers("cuda", 1024)
    compiled = torch.compile(fn, fullgraph=True)
    torch.cuda.reset_peak_memory_stats()
    assert torch.equal(compiled(cache, row), row * 4)
    assert peak_allocation(compiled, cache, row) < 2**20
    assert cache.sum() == row.sum() * 4


@pytest.mark.gpu
def test_chunks_are_freed_as_in_eager():
    def fn(hidden, weight):
        losses = hidden.new_zeros(hidden.shape[0])
        for start in range(0, hidden.shape[0], 256):
            logits = hidden[start : start + 256] @ weight
            double(logits, logits)
            double(logits, losses[start : start + 256], 256)
            del logits
        return losses

    hidden, weight = numbers("cuda", 2048, 64), numbers("cuda", 64, 32768)
    compiled = torch.compile(fn, fullgraph=True)
    assert torch.equal(compiled(hidden, weight), fn(hidden, weight))
    assert peak_allocation(compiled, hidden, weight) <= peak_allocation(fn, hidden, weight)
