"""What could change a result is not fused, and the user can find out why."""

import pytest
import torch
import triton
import triton.language as tl
from fusing import fuse, norm, random, refusal, verdicts
from support import double, numbers
from torch._inductor.exc import InductorError
from triton.tools.ragged_tma import create_ragged_descriptor

import torch_triton_hop as tth
from torch_triton_hop.inductor.fusion import rules, search

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def accumulates(x, out):
    i = tl.arange(0, 32)
    tl.store(out + i, tl.load(out + i) + tl.load(x + i))


@triton.jit
def adds_atomically(x, out):
    i = tl.arange(0, 32)
    tl.atomic_add(out + i, tl.load(x + i))


@triton.jit
def casts_the_pointer(x, out):
    i = tl.arange(0, 32)
    tl.store(out.to(tl.pointer_type(tl.int32)) + i, tl.load(x + i).to(tl.int32))


@triton.jit
def compares_types(x, out):
    i = tl.arange(0, 32)
    if out.type == x.type:
        tl.store(out + i, tl.load(x + i))


@triton.jit
def chooses_a_pointer(x, out):
    i = tl.arange(0, 32)
    tl.store(tl.where(i % 2 == 0, out + i, out + 32 - i), tl.load(x + i))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (accumulates, "also reads `out`"),
        (adds_atomically, "more than loads and stores"),
        (casts_the_pointer, "more than loads and stores"),
        (compares_types, "can tell"),
        (chooses_a_pointer, "more than loads and stores"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_kernels_that_do_more_than_store(device, kernel, reason):
    def f(x):
        out = torch.zeros_like(x)
        kernel[(1,)](x, out)
        return out + 1

    assert reason in refusal(f, (numbers(device, 32),))


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y: (y * 2).sum(1), "reduction"),
        (lambda y: y.flip(1) + y, "combines several"),
        (lambda y: y[:, :4] + y[:, :4].T, "each element of the kernel's tensor once"),
        (lambda y: y.view(2, 2, 40) + y.view(2, 2, 40).transpose(0, 1), "combines several"),
        (lambda y: y[:, :20] + 1, "each element of the kernel's tensor once"),
        (lambda y: torch.lgamma(y), "not among the ops"),
    ],
    ids=["reduction", "flip", "corner", "transpose", "slice", "lgamma"],
)
def test_ops_that_do_not_keep_each_element_in_its_place(device, after, reason):
    assert reason in refusal(lambda x: after(norm(x)), (random(device, 4, 40),))


def test_a_kernel_that_updates_other_values(device):
    assert "has other values" in refusal(lambda x, y: double(x, y.cumsum(0), n=50) + 1, [numbers(device, 100)] * 2)


def test_a_fill_that_costs_what_it_saves(device):
    inputs = numbers(device, 100, dtype=torch.float16), numbers(device, 100)
    assert "must be filled" in refusal(lambda x, y: double(x, torch.zeros_like(x), n=50) + y, inputs)


@triton.jit
def depends_on_a_size(x, out, n):
    i = tl.arange(0, 32)
    if isinstance(n, tl.tensor) or out.type == x.type:  # Triton makes a constant of a 1
        tl.store(out + i, tl.load(x + i) * n)


@pytest.mark.parametrize("start", [torch.empty_like, torch.zeros_like])
def test_a_later_specialization_falls_back(device, start):
    def f(x, sized, row):
        out = start(x)
        depends_on_a_size[(1,)](x + 1, out, sized.shape[0] - 2)
        return out * 3 + row[0]

    x = random(device, 32, dtype=torch.float32)
    calls = [(x, torch.empty(size), x) for size in (9, 3, 5)]
    found = fuse(f, *calls, dynamic=True)
    assert [each.partition(" ")[0] for each in found] == ["Fused", "Fused", "Not", "Not"], found


def test_tensors_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(search, "has_gpu", lambda: True)
    assert "pinned" in refusal(lambda x: norm(x) + 1, (random("cpu", 4, 40),))


def test_an_error_does_not_fail_the_compilation(device, monkeypatch):
    monkeypatch.setattr(rules.RuleMaker, "epilogue", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in refusal(lambda x: norm(x) + 1, (random(device, 4, 40),))


@pytest.mark.parametrize(("option", "left"), [("epilogue_fusion", "before"), ("prologue_fusion", "after")])
def test_inductors_options_turn_it_off(device, option, left):
    with verdicts() as found:
        torch.compile(lambda x: norm(x * 2) + 1, options={option: False})(random(device, 4, 40))
    assert len(found) == 1 and left in found[0]


def test_explain_says_what_was_fused_and_what_was_not(device):
    report = tth.explain(lambda x: norm(x * 2).sum(1), random(device, 4, 40))
    fused, refused = report.launches[0].fusions
    assert fused == "Fused mul before `x`" and refused.startswith("Not fused: sum after `out`: Inductor computes it")
    assert fused in repr(report) and refused in report.details()


@triton.jit
def rows_and_sums(x, sums, out):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at) * 2)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at)))


def test_an_epilogue_that_reads_the_result_of_another(device):
    def f(x):
        sums, out = x.new_empty(4), torch.empty_like(x)
        rows_and_sums[(4,)](x, sums, out)
        scales = torch.ops.prims.inductor_force_stride_order(sums * 3, [1])  # so that it is stored, and then loaded
        return sums, scales, out * scales[:, None]

    found = fuse(f, (numbers(device, 4, 16),), options={"max_fusion_size": 1})
    assert sum("another tensor that the kernel writes" in each for each in found) == 1, found


def test_a_start_that_triton_cannot_write(device):
    def start():
        return torch.full((100,), 1.5, dtype=torch.float8_e4m3fn, device=device)

    try:
        torch.compile(start)()
    except InductorError:
        pytest.skip("this Inductor cannot fill an fp8 tensor on a GPU, with or without a launch")
    fuse(lambda x: double(x, start(), n=50).half() + 1, (numbers(device, 100),))


def test_a_ragged_descriptor(device):
    @triton.jit
    def kernel(out):
        out.store([2**30, 7, 2**30 - 5, 0], tl.full([1, 1, 8, 16], 3, tl.float32))

    def f(x):
        out = torch.zeros_like(x)
        kernel[(1,)](create_ragged_descriptor(out, [8, 16]))
        return out + 1

    assert "wrap around" in refusal(f, (numbers(device, 10, 12),))


def test_a_descriptor_is_not_made_on_a_misaligned_stand_in(device):
    @triton.jit
    def kernel(x, out):
        tl.store(out + tl.arange(0, 16), tl.make_tensor_descriptor(x, [16], [1], [16]).load([0]))

    def f(x, out):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        kernel[(1,)](x + 1, out)
        return out

    assert "has descriptors" in refusal(f, (numbers(device, 16), numbers(device, 17)[1:]))
