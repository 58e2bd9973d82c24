"""Arithmetic on a float from `.item()` is Python's, also for NaN, infinity and what 32 bits cannot hold."""

import io
import math

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import Recorder, double, numbers

pytestmark = pytest.mark.usefixtures("plugin")

VALUES = 1.0, math.nan, math.inf, -math.inf, -3.0, 0.3, 1e300


@triton.jit
def put_kernel(out, value):
    tl.store(out, value)


def put(out, values):
    for index, value in enumerate(values):
        put_kernel[(1,)](out[index:], value)
    return out


def with_operators(s):
    total = s
    total -= s
    truths = s != s, s <= s, s * s >= 0, (s < 100) | (s >= 100)
    small = s * 1e-290
    return [total, small * 0, s + 1 - s, small // 0.1, 7 // s, s % -0.7, small**2, *truths]


def with_functions(s):
    truths = math.isnan(s), math.isinf(s), math.isfinite(s)
    orders = min(s, 0.5), min(0.5, s), max(s, 0) * 1e-290, max(0.5, -s), min([s, math.inf, 0.5]), min(0.5, s, 2.0)
    return [*orders, *truths]


def launching(compute):
    return lambda holder: put(holder.new_zeros(12, dtype=torch.float32), compute(holder.item()))


def holder_of(value, device):
    return torch.tensor([value], dtype=torch.float64, device=device)


def assert_same_for_all(fn, other, device):
    for value in VALUES:
        holder = holder_of(value, device)
        torch.testing.assert_close(other(holder), fn(holder), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("compute", [with_operators, with_functions])
def test_compiled(device, functional_backend, compute):
    fn = launching(compute)
    assert_same_for_all(fn, torch.compile(fn, backend=functional_backend, fullgraph=True), device)


@pytest.mark.parametrize(
    ("compute", "strict"), [(with_operators, False), (with_operators, True), (with_functions, True)]
)
def test_exported_and_saved(device, compute, strict):
    fn, file = launching(compute), io.BytesIO()
    torch.export.save(export(fn, holder_of(2.0, device), dynamic=None, strict=strict), file)
    assert_same_for_all(fn, torch.export.load(file).module(), device)


@pytest.mark.long
@pytest.mark.gpu
def test_packaged(device, tmp_path):
    fn = lambda holder: torch.cat([launching(each)(holder) for each in (with_operators, with_functions)])  # noqa: E731
    program = export(fn, holder_of(2.0, device), dynamic=None, strict=True)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "floats.pt2"))
    assert_same_for_all(fn, torch._inductor.aoti_load_package(path), device)


def test_a_backward_uses_the_result(device, functional_backend):
    def fn(x, holder):
        return x * double(x.detach()) / max(holder.item(), 0.5)

    x, compiled = numbers(device, 8).requires_grad_(), torch.compile(fn, backend=functional_backend, fullgraph=True)
    for holder in (holder_of(each, device) for each in (4.0, 0.1, math.nan)):
        gradients = [torch.autograd.grad(each(x, holder).sum(), x) for each in (compiled, fn)]
        torch.testing.assert_close(*gradients, equal_nan=True)


def test_a_branch_on_the_result_is_guarded(device):
    def fn(holder):
        return double(holder) if max(holder.item(), 0.5) > 0.7 else holder + 1

    assert_same_for_all(fn, torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True), device)
    assert recorder.graphs == 2


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, limit: x.numel() / 8 // 0.1,
        lambda x, limit: 1 // limit,
        lambda x, limit: min(1.0, limit / (x.sum().item() + 1), 2**64),
    ],
)
def test_sizes_and_float_arguments_stay_dynamic(device, functional_backend, compute):
    def fn(x, limit):
        return double(x) + put(x.new_zeros(1), [compute(x, limit)])

    compiled = torch.compile(fn, backend=(recorder := Recorder(functional_backend)), fullgraph=True, dynamic=True)
    for size, limit in (8, 0.1), (20, 0.2), (24, 0.05), (40, 0.3):
        x = numbers(device, size)
        assert torch.equal(compiled(x, limit), fn(x, limit))
    assert recorder.graphs == 1


def test_the_result_may_be_a_size(device, functional_backend):
    def fn(x):
        return double(x.new_ones(int(x.numel() // 1.6)))

    compiled = torch.compile(fn, backend=functional_backend, dynamic=True)
    assert [len(compiled(numbers(device, size))) for size in (8, 17)] == [4, 10]


def test_arithmetic_on_a_comparison_may_break_the_graph(device):
    def fn(holder):
        return double(holder) + 0.5 * (holder.item() > 0.5)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same_for_all(fn, torch.compile(fn, backend="aot_eager"), device)


def test_a_float_that_has_been_checked_may_still_be_infinite(device):
    def fn(holder):
        torch._check((s := holder.item()) > 0)
        return put(torch.empty_like(holder), [s - s])

    assert torch.compile(fn, backend="aot_eager", fullgraph=True)(holder_of(math.inf, device)).isnan()


@pytest.mark.long
@pytest.mark.once
def test_cpp_raises_where_python_does_and_keeps_the_sign_of_zero():
    def fn(out, holder):
        base, exponent, divisor = holder[0].item(), holder[1].item(), holder[2].item()
        if out is None:  # naming a kernel brings the function into the plugin's scope
            double(out)
        return out + base**exponent, out + base % divisor, out + base // divisor

    compiled, out = torch.compile(fn, fullgraph=True, options={"cpp_wrapper": True}), torch.tensor([-0.0])
    for values in (4.0, 0.5, -2.0), (-4.0, 2.0, 2.0), (-0.0, 1.0, 2.0), (math.inf, 2.0, 3.0), (math.nan, 2.0, 3.0):
        found, expected = (torch.cat(each(out, torch.tensor(values).double())) for each in (compiled, fn))
        assert str(found.tolist()) == str(expected.tolist())
    for values in (-4.0, 0.5, 1.0), (0.0, -1.0, 1.0), (1e30, 20.0, 1.0), (1.0, 1.0, 0.0):
        with pytest.raises(RuntimeError, match=r"no finite real result|division by zero"):
            compiled(out, torch.tensor(values).double())


def test_fx_wrapper(device):
    def fn(holder):
        return put(torch.empty_like(holder), [min(holder.item(), 0.5)])

    assert_same_for_all(fn, torch.compile(fn, fullgraph=True, options={"fx_wrapper": True}), device)


def test_other_code_is_left_to_pytorch(device):
    program = export(lambda holder: holder + holder.item() // 0.1, holder_of(2.0, device), dynamic=None)
    assert "triton_hop" not in str(program.graph)
