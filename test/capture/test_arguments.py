"""Arguments and kernels of every kind are typed and found as in eager."""

import dataclasses
import enum
import linecache
import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import assert_matches_eager, numbers

from torch_triton_hop.errors import UnsupportedModeError

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]


@triton.jit
def scale_kernel(src, dst, scale):
    i = tl.arange(0, 16)
    tl.store(dst + i, tl.load(src + i) * scale)


def scale(x, factor):
    out = torch.empty_like(x)
    scale_kernel[(1,)](x, out, factor)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return scale(x, factor)

    @staticmethod
    def backward(ctx, grad):
        return scale(grad.contiguous(), ctx.factor), None


def graphs_for(fn, backend, calls, **options):
    """How many graphs it takes to give eager's results."""
    compiled = torch.compile(fn, backend=backend, fullgraph=True, **options)
    torch._dynamo.utils.counters.clear()
    for call in calls:
        torch.testing.assert_close(compiled(*call), fn(*call), rtol=0, atol=0)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


FLOAT_USES = {
    "alone": scale,
    "in arithmetic": lambda x, factor: scale(x, 1 - factor * factor / 4),
    "also in an op": lambda x, factor: scale(x * factor, factor),
    "twice": lambda x, factor: scale(scale(x, factor), -factor),
    "in a branch": lambda x, factor: scale(x, factor) if factor > 0 else x,
    "with a size": lambda x, factor: scale(x, factor / x.numel()),
}


@pytest.mark.parametrize("use", FLOAT_USES)
def test_changing_float_needs_no_graph_for_each_value(device, backend, use):
    calls = [(numbers(device, 16, dtype=torch.float64), factor) for factor in (0.1, 0.7, 1.0, 2.3, 1e-9, 5.0)]
    assert graphs_for(FLOAT_USES[use], backend, calls) <= 3  # one is dropped, if AOTAutograd starts over


def test_changing_float_that_another_op_must_fix(device, functional_backend):
    def fn(x, factor):
        return scale(torch.nn.functional.leaky_relu(-x, factor), factor)

    graphs_for(fn, functional_backend, [(numbers(device, 16), factor) for factor in (0.5, 0.25, 2.0, 4.0)])


@pytest.mark.parametrize("compiler", ["aot_eager", "aot_eager_default_partitioner", "inductor"])
def test_changing_float_in_forward_and_backward(device, compiler):
    compiled = torch.compile(lambda x, factor: Scale.apply(x + 1, factor), backend=compiler, fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for factor in (0.5, 0.25, 2.0, 4.0, 8.0):
        x = numbers(device, 16).requires_grad_()
        (out := compiled(x, factor)).sum().backward()
        assert torch.equal(out, (x + 1) * factor)
        assert x.grad.unique().item() == factor
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 3


@pytest.mark.parametrize("compiler", ["aot_eager", "aot_eager_default_partitioner"])
def test_changing_float_in_a_backward_of_two_launches(device, compiler):
    def fn(x, factor):
        return torch.utils.checkpoint.checkpoint(
            lambda x: Scale.apply(Scale.apply(x, factor) * x, factor + 1), x, use_reentrant=False
        )

    compiled = torch.compile(fn, backend=compiler, fullgraph=True, dynamic=True)
    for factor in (0.5, 2.0):
        x = numbers(device, 16).requires_grad_()
        assert torch.equal(torch.autograd.grad(compiled(x, factor).sum(), x)[0], 2 * x * factor * (factor + 1))


@pytest.mark.gpu
def test_changing_numbers_under_cuda_graphs():
    def fn(x, factor, holder):
        return scale(scale(x, factor) + 1, holder.item())

    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    for index, factor in enumerate([0.5] * 4 + [0.25] * 4 + [2.0] * 4):
        x = numbers("cuda", 16)
        assert torch.equal(
            compiled(x, factor, torch.tensor(index + 0.5, device="cuda")), (x * factor + 1) * (index + 0.5)
        )


def test_float_from_a_size(device, functional_backend):
    def fn(x):
        return scale(x[:16], 1 / math.sqrt(x.numel()))

    assert graphs_for(fn, functional_backend, [(numbers(device, n),) for n in (20, 25, 64)], dynamic=True) == 1


@triton.jit
def choice_kernel(first, second, flag, FLAG: tl.constexpr):
    if FLAG:
        tl.store(first, flag)
    else:
        tl.store(second, flag)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_number_from_item(device, backend, dtype):
    calls = [(numbers(device, 16), torch.tensor(value, device=device).to(dtype)) for value in (3, 0, 1, 16)]
    assert graphs_for(lambda x, holder: scale(x, holder.item()), backend, calls) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_numpy_float(device, backend, fullgraph):
    def fn(x, factor):
        return scale(scale(x, 1 / np.sqrt(x.numel())), factor)

    compiled = torch.compile(fn, backend=backend, fullgraph=fullgraph)
    for factor in (3, 5):
        inputs = numbers(device, 16), np.float64(factor)
        assert torch.equal(compiled(*inputs), inputs[0] / 4 * factor)


def test_torch_dtype_as_a_constexpr(device, backend):
    @triton.jit
    def kernel(dst, DTYPE: tl.constexpr):
        tl.store(dst, DTYPE.itemsize)

    def fn(x):
        kernel[(1,)](x, x.dtype)
        return x + 1

    assert_matches_eager(fn, lambda: [numbers(device, 2)], backend)


def test_symbolic_bools(device, backend):
    def fn(x, holder):
        first, second = x.new_full([1], 5), x.new_full([1], 5)
        choice_kernel[(1,)](first, second, x.numel() % 2 == 0, (holder + 0).item() > 3)
        return torch.cat([first, second])

    calls = [(numbers(device, n), torch.tensor(value)) for n in (4, 5) for value in (2, 7, 2)]
    assert graphs_for(fn, backend, calls, dynamic=True) == 1


def test_symbolic_bool_from_outside_a_branch(device, functional_backend):
    def fn(x):
        even = x.numel() % 2 == 0
        return torch.cond(x.sum() > 0, lambda y: scale(y, even), lambda y: y + 1, (x[:16].clone(),))

    compiled = torch.compile(fn, backend=functional_backend, dynamic=True, fullgraph=True)
    for n in (20, 21):
        assert torch.equal(compiled(x := numbers(device, n)), x[:16] * (n % 2 == 0))


class Mode(enum.IntEnum):
    ADD = 1
    SCALE = 2


class Kind(enum.Enum):
    PLAIN = "plain"
    NEGATED = "negated"


NEGATED = tl.constexpr(Kind.NEGATED)


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: int
    bias: float


@triton.jit
def settings_kernel(dst, mode, MODE: tl.constexpr, KIND: tl.constexpr, SETTINGS: tl.constexpr):
    value = mode + SETTINGS.gain * MODE + SETTINGS.bias
    tl.store(dst, -value if KIND == NEGATED else value)


def test_enums_and_frozen_dataclasses(device, backend):
    def fn(x, mode, kind, settings):
        first, second = torch.empty_like(x), torch.empty_like(x)
        settings_kernel[(1,)](first, Mode.SCALE, mode, kind, settings)
        settings_kernel[(1,)](second, mode, Mode.ADD, Kind.PLAIN, Settings(7, 0.25))
        return first, second

    x = numbers(device, 1)
    calls = [(x, Mode.ADD, Kind.PLAIN, Settings(3, 0.5)), (x, Mode.SCALE, Kind.NEGATED, Settings(4, 0.5))]
    assert graphs_for(fn, backend, calls) <= 3


@pytest.mark.parametrize("value", [2**31 - 1, 2**31, -(2**31) - 1, 2**63, 2**64 - 1])
def test_integer_has_eagers_type(device, backend, value):
    @triton.jit
    def kernel(dst, number):
        tl.store(dst, number.dtype.primitive_bitwidth * (-1 if number.dtype.is_int_signed() else 1))
        tl.store(dst + 1, number >> 8)

    def fn(x, number):
        kernel[(1,)](x, number)
        return x + 1

    graphs_for(lambda number: fn(torch.zeros(2, dtype=torch.int64, device=device), number), backend, [(5,), (value,)])


def test_nested_tuples_of_tensors_and_symbolic_sizes(device, backend):
    @triton.jit
    def kernel(arguments):
        i = tl.arange(0, 32)
        tl.store(arguments[1][1][0] + i, tl.load(arguments[0] + i, i < arguments[1][0][0]), i < arguments[1][0][0])

    def fn(x):
        out = torch.zeros_like(x)
        kernel[(1,)]((x, (x.shape, (out, None))))
        return out + 1

    assert graphs_for(fn, backend, [(numbers(device, n),) for n in (5, 16, 30)], dynamic=True) == 1


@pytest.mark.skipif(triton.__version__ < "3.8", reason="this Triton's kernels cannot take *args")
@pytest.mark.parametrize("count", [0, 2])
def test_starred_arguments(device, backend, count):
    if count and triton.__version__ < "3.9":
        pytest.skip("this Triton's kernels cannot read a parameter after *args")

    @triton.jit
    def kernel(src, *outs, GAIN: tl.constexpr):
        for index in tl.static_range(len(outs)):
            tl.store(outs[index] + tl.program_id(0), tl.load(src) * GAIN + index)

    def fn(x):
        outs = [torch.zeros_like(x) for _ in range(count)]
        kernel[lambda meta: (meta["GAIN"] - 1,)](x, *outs, GAIN=3)
        return sum(outs, x)

    assert_matches_eager(fn, lambda: [numbers(device, 4)], backend)


CELL = """
import triton
import triton.language as tl

@triton.jit
def kernel(dst):
    tl.store(dst, {value})

def fn(x):
    kernel[(1,)](x)
    return x + 1
"""


def test_kernel_that_a_notebook_defines_again(device, functional_backend, monkeypatch):
    namespace = {"__name__": "__main__"}
    for value in (3, 4):
        name, source = f"<ipython-input-{value}-0123456789ab>", CELL.format(value=value)
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
        exec(compile(source, name, "exec"), namespace)
        compiled = torch.compile(namespace["fn"], backend=functional_backend, fullgraph=True)
        assert compiled(numbers(device, 1)).item() == value + 1


def test_a_float_and_a_launch_in_place(device):
    @triton.jit
    def kernel(table, factor):
        target = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(target, tl.load(target) * factor)

    def fn(x, factor):
        y = x + 1
        kernel[(1,)](torch.tensor([y.data_ptr()], device=device), factor)
        return y + 1

    assert graphs_for(fn, "inductor", [(numbers(device, 1), factor) for factor in (0.5, 0.25, 2.0, 4.0, 8.0)]) <= 3


@pytest.mark.parametrize("lazy", [lambda z: z.conj().imag, lambda z: triton.reinterpret(z.conj(), tl.float32)])
@pytest.mark.parametrize("is_input", [False, True])
def test_a_kernel_gets_the_memory_of_a_conjugate_or_negative_view(device, functional_backend, lazy, is_input):
    def fn(given):
        scale_kernel[(1,)](given if is_input else lazy(given * 1), out := torch.empty(16, device=device), 3)
        return out

    z = torch.view_as_complex(numbers(device, 16, 2))
    given = lazy(z) if is_input else z
    assert torch.equal(torch.compile(fn, backend=functional_backend, fullgraph=True)(given), fn(given))


def test_ops_beside_a_launch_get_the_sign_of_a_negative_input(device, functional_backend):
    def fn(x):
        scale_kernel[(1,)](x, out := torch.empty(16, device=device), 3)
        return out * x * x + x

    z, compiled = torch.view_as_complex(numbers(device, 16, 2)), torch.compile(fn, backend=functional_backend)
    for x in (z.real.requires_grad_(), z.conj().imag.requires_grad_()):
        results = [(y := each(x), torch.autograd.grad(y.sum(), x)) for each in (fn, compiled)]
        torch.testing.assert_close(*results)


def test_a_kernel_sees_what_an_op_has_written_through_a_negative_view(device, functional_backend):
    def fn(z):
        (z := z * 1).conj().imag.add_(1)
        scale_kernel[(1,)](z.real, out := torch.empty(16, device=device), 3)
        return out

    assert_matches_eager(fn, lambda: [torch.view_as_complex(numbers(device, 16, 2))], functional_backend)


def test_a_decomposed_program_refuses_to_write_a_negative_input(device):
    given = torch.view_as_complex(numbers(device, 16, 2)).conj().imag
    program = export(lambda x, out: (scale_kernel[(1,)](x, out, 3), x + 1)[1], numbers(device, 16), given, dynamic=None)
    with pytest.raises(UnsupportedModeError, match="negative view"):
        program.run_decompositions()
