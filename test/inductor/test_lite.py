"""`mode="lite"`, and its options one at a time."""

import re

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from fuzz import running
from generated_code import steps
from support import assert_matches_eager, double, numbers
from torch._inductor import lite_mode_options
from torch.fx import traceback

pytestmark = pytest.mark.usefixtures("plugin")

LITE = {"options": dict(lite_mode_options)}
OPTIONS = {
    "lite": lite_mode_options,
    "fallback_by_default": {"fallback_by_default": True},
    "use_post_grad_passes": {"use_post_grad_passes": False},
    "selective_decompose": {"selective_decompose": True},
}


@triton.jit
def scale_through(table, factor):
    x = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 8)
    tl.store(x, tl.load(x) * factor)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_written_input_is_not_copied(device, options):
    def fn(row, cache):
        double(row, cache[row.shape[0] :])
        double(cache.t(), cache.t())

    make_inputs = lambda: [numbers(device, 2, 8), numbers(device, 5, 8)]  # noqa: E731
    assert steps(fn, make_inputs, dynamic=True, options=dict(OPTIONS[options]))[0] == ["launch"] * 2


def test_inputs_that_overlap_are_not_copied(device):
    def make_inputs():
        pool = numbers(device, 32)
        return pool[:16], pool[8:24]

    assert steps(lambda a, b: [double(b, b), double(a, a)][:0], make_inputs, **LITE)[0] == ["launch"] * 2


@pytest.mark.parametrize("by_tensor", [False, True])
def test_an_assignment_next_to_a_launch_does_not_copy_the_input(device, by_tensor):
    def fn(row, cache, index):
        cache[index if by_tensor else 1] = row
        double(cache, cache)

    _, code = steps(fn, lambda: [numbers(device, 8), numbers(device, 5, 8), torch.tensor([1], device=device)], **LITE)
    assert re.findall(r"= .*(scatter|clone|index_put\.|empty_strided)", re.sub("#.*", "", code)) == []


def test_other_ops_stay_calls_of_aten_and_see_the_old_value(device):
    def fn(x):
        old = x.clone()
        return double(x, x).sin() + old

    assert "fused" not in steps(fn, lambda: [numbers(device, 8)], **LITE)[1]


def test_a_table_of_addresses_and_a_float_that_changes(device):
    def fn(x, factor):
        y = x + 1
        scale_through[(1,)](torch.tensor([y.data_ptr()], device=device), factor)
        return y

    for factor in (0.5, 1.5, 2.5):
        assert_matches_eager(fn, lambda factor=factor: [numbers(device, 8), factor], "inductor", **LITE)


@pytest.mark.slow
def test_the_checks_of_an_exported_program_stay(device, package, refused):
    def fn(x):
        return double(x) if x.shape[0] != 1 and x.data_ptr() % 16 == 0 else x + 1

    x = numbers(device, 9)
    run = package(export(fn, x), **lite_mode_options)
    assert torch.equal(run(x), x * 2)
    refused("looked at a tensor's address", run, x[1:])


WRITES_AFTER_SAVING = """
def program(self, x, a, b, bits, pool, turns):
    values, weight = self.values[:5], self.weight[:5]
    v0 = LaunchProduct.apply(weight, values)
    v1 = LaunchSpendingResult.apply(x)
    launch('update', x, v1)
    v0[0] = 5
    launch('update', values[::2], weight[::2])
    with torch.fx.traceback.annotate(NOTE):
        return torch.cat([v0, v0])[1:6], v1 * 2

CALL = Call(rows=5, layout='overlapping', gradient_layout='whole', skew=1, turns=1)
SETTINGS = Settings(way='compile', calls=(CALL, CALL), backwards=1, buffers='pooled', dynamic=None, memory_budget=0.0)
"""


@pytest.mark.parametrize("note", [{}, pytest.param({"compile_with_inductor": 0}, marks=pytest.mark.once)], ids=str)
def test_the_backward_recomputes_nothing_from_what_a_launch_has_overwritten(device, note):
    with torch._inductor.config.patch(lite_mode_options), traceback.preserve_node_meta():
        outcome = running.judge(WRITES_AFTER_SAVING.replace("NOTE", repr(note)), "inductor", device)
    assert outcome.kind == "ok", outcome.detail
