"""Where Triton's interpreter is wrong or stuck. On a GPU, the same tests confirm the expected values."""

import mmap
import platform

import pytest
import torch
import triton
import triton.language as tl
from support import numbers, run_python
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import InterpreterLimitError

pytestmark = pytest.mark.usefixtures("plugin")


NAN = float("nan")


def launch(kernel, *args, grid=(1,)):
    torch.compile(lambda: kernel[grid](*args), backend="aot_eager", fullgraph=True)()


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def elementwise(a, b, out, OP: tl.constexpr):
    i = tl.arange(0, 64)
    x, y = tl.load(a + i), tl.load(b + i)
    if OP == "add":
        result = x + y
    elif OP == "multiply":
        result = x * y
    elif OP == "constant":
        result = x * 1.5
    elif OP == "negate":
        result = -x
    elif OP == "compare":
        result = tl.where(x < y, x, y)
    elif OP == "maximum":
        result = tl.maximum(x, y)
    elif OP == "clamp":
        result = tl.clamp(x, -0.5, 0.5)
    elif OP == "fma":
        result = tl.fma(x, y, y)
    elif OP == "through integers":
        result = (x * 8).to(tl.int32).to(x.dtype)
    elif OP == "high product":
        result = tl.umulhi(x, y)
    elif OP == "and":
        result = x > 0 and y > 0
    elif OP == "or not":
        result = x > 0 or not y > 0
    elif OP == "int1 sum":
        result = (x > 0) + (y > 0)
    else:
        result = x
    tl.store(out + i, result)


BFLOAT16 = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "constant": lambda x, y: x * 1.5,
    "negate": lambda x, y: -x,
    "compare": torch.minimum,
    "maximum": torch.maximum,
    "clamp": lambda x, y: x.clamp(-0.5, 0.5),
    "fma": lambda x, y: (x.double() * y.double() + y.double()).bfloat16(),
    "through integers": lambda x, y: (x * 8).trunc(),
}


@pytest.mark.parametrize("op", BFLOAT16)
def test_bfloat16_arithmetic(device, op):
    x, y, out = torch.randn(3, 64, device=device).bfloat16().unbind()
    launch(elementwise, x, y, out, op)
    assert_same(out, BFLOAT16[op](x, y))


FLOAT32 = {
    "maximum": torch.fmax,
    "and": lambda x, y: (x > 0) & (y > 0),
    "or not": lambda x, y: (x > 0) | ~(y > 0),
    "int1 sum": lambda x, y: (x > 0) ^ (y > 0),
}


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.parametrize("op", FLOAT32)
def test_logic_and_nan(device, op):
    x, y, out = torch.randn(3, 64, device=device).unbind()
    x[::7] = NAN
    launch(elementwise, x, y, out, op)
    assert_same(out, FLOAT32[op](x, y))


def test_high_product_of_negative_numbers(device):
    x, y, out = torch.randint(-(2**31), 2**31, (3, 64), dtype=torch.int32, device=device).unbind()
    launch(elementwise, x, y, out, "high product")
    expected = [(a % 2**32) * (b % 2**32) >> 32 for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    assert [each % 2**32 for each in out.tolist()] == expected


@pytest.mark.parametrize("source", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("target", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_narrowing_rounds_to_nearest_even(device, source, target):
    x = (torch.randn(64, device=device) * torch.logspace(-3, 2, 64, device=device)).to(source)
    x[:6] = torch.tensor([1.0625, 1.1875, 1.125, 1.99999, NAN, 60000])
    out = torch.empty(64, dtype=target, device=device)
    launch(elementwise, x, x, out, "convert")
    assert_same(out, x.float().clamp(max=torch.finfo(target).max).to(target))


def test_narrowing_toward_zero(device):
    @triton.jit
    def kernel(src, dst):
        i = tl.arange(0, 64)
        tl.store(dst + i, tl.load(src + i).to(tl.bfloat16, fp_downcast_rounding="rtz"))

    x, out = torch.randn(64, device=device), torch.empty(64, dtype=torch.bfloat16, device=device)
    launch(kernel, x, out)
    assert_same(out, (x.view(torch.int32) & -65536).view(torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_dot(device, dtype):
    @triton.jit
    def kernel(a, b, out):
        i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i)))

    a, b = ((numbers(device, 32, 32) - 8).to(dtype) for _ in range(2))
    out = torch.empty(32, 32, device=device)
    launch(kernel, a, b, out)
    assert_same(out, a.double() @ b.double())


def test_bfloat16_reductions_scans_and_atomics(device):
    @triton.jit
    def kernel(src, out, totals):
        i = tl.arange(0, 16)
        x = tl.load(src + i)
        tl.store(out + i, tl.cumsum(x))
        tl.store(out + 16, x.sum())
        tl.store(out + 17, tl.min(x))
        tl.store(out + 18, tl.argmax(x, 0))
        tl.atomic_add(totals + i % 2, x)

    x = (torch.randperm(16, device=device) - 6).bfloat16()
    out, totals = torch.empty(19, device=device), torch.ones(2, dtype=torch.bfloat16, device=device)
    launch(kernel, x, out, totals)
    assert out.tolist() == [*x.cumsum(0).tolist(), 24, -6, x.argmax().item()]
    assert_same(totals, x.view(8, 2).sum(0) + 1)


def test_bfloat16_descriptor_padding_and_atomics(device):
    @triton.jit
    def kernel(src, padded, total):
        block = src.load([0])
        padded.store([0], block)
        total.atomic_add([0], block)

    x, padded, total = (torch.ones(size, dtype=torch.bfloat16, device=device) for size in (24, 32, 16))
    describe = TensorDescriptor.from_tensor
    launch(kernel, describe(x, [32], padding="nan"), describe(padded, [32]), describe(total, [32]))
    assert_same(padded, torch.tensor([1] * 24 + [NAN] * 8))
    assert total.tolist() == [2] * 16


def test_histogram_drops_values_out_of_range(device):
    @triton.jit
    def kernel(src, out):
        x = tl.load(src + tl.arange(0, 64))
        tl.store(out + tl.arange(0, 32), tl.histogram(x, 32, mask=x < 32))

    x, out = torch.arange(64, dtype=torch.int32, device=device), torch.empty(32, dtype=torch.int32, device=device)
    launch(kernel, x, out)
    assert out.tolist() == [1] * 32


def test_loop_bounds_and_counters(device):
    @triton.jit
    def kernel(out, start, stop, wide):
        for i in range(start, stop):
            tl.store(out + i - start, i % 3 + 10 * (i // 2))
        for j in tl.range(wide, wide + 1, num_stages=2):
            tl.store(out + 4, j * 4 // wide)

    out = torch.zeros(5, dtype=torch.int64, device=device)
    launch(kernel, out, -3, 0 + 1, 2**40)
    assert out.tolist() == [-10, -12, -1, 0, 4]


def test_scalar_arguments_have_their_gpu_types(device):
    @triton.jit
    def kernel(out, unsigned_looking, annotated: tl.int64, flag, tiny, half):
        tl.store(out, unsigned_looking * 2)
        tl.store(out + 1, annotated * annotated)
        tl.store(out + 2, tl.where(flag, 5, 6))
        tl.store(out + 3, tl.load(half) * tiny.to(tl.float32) * 2.0**40)

    out, half = torch.zeros(4, dtype=torch.int64, device=device), torch.ones(1, dtype=torch.float16, device=device)
    launch(kernel, out, 2**31 + 1, 2**20, True, 2.0**-39, half)
    assert out.tolist() == [2**32 + 2, 2**40, 5, 2]


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Guards may run slower")  # on Python 3.13.0
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("left", [True, False])
def test_a_reduction_over_nothing_but_nan(device, dtype, left):
    @triton.jit
    def kernel(x, values, indices, LEFT: tl.constexpr):
        rows = tl.arange(0, 2)
        block = tl.load(x + rows[:, None] * 4 + tl.arange(0, 4))
        high, at = tl.max(block, 1, return_indices=True, return_indices_tie_break_left=LEFT)
        tl.store(values + rows, high)
        tl.store(values + 2 + rows[:, None], tl.min(block, 1, keep_dims=True))
        tl.store(values + 4 + rows, tl.max(tl.load(x + tl.arange(0, 4))))
        tl.store(indices + rows, at)
        tl.store(indices + 2 + rows, tl.argmin(block, 1, LEFT))
        tl.store(indices + 4 + rows, tl.argmax(tl.load(x + tl.arange(0, 4)), 0, LEFT))

    x = torch.tensor([[NAN] * 4, [2, 5, 1, 3]], dtype=dtype, device=device)
    values, indices = torch.zeros(6, device=device), torch.zeros(6, dtype=torch.int32, device=device)
    launch(kernel, x, values, indices, left)
    assert_same(values, torch.tensor([NAN, 5, NAN, 1, NAN, NAN]))
    assert indices[[1, 3]].tolist() == [1, 2]
    assert set(indices[[0, 2, 4, 5]].tolist()) <= ({3} if device == "cpu" else {0, 1, 2, 3})  # a GPU has its own order


@triton.jit
def assembly_kernel(x):
    tl.store(x, tl.inline_asm_elementwise("neg.f32 $0, $1;", "=f,f", [tl.load(x)], tl.float32, True, 1))


@triton.jit
def libdevice_kernel(x):
    tl.store(x, libdevice.rcp64h(tl.load(x).to(tl.float64)))


@pytest.mark.parametrize("kernel", [assembly_kernel, libdevice_kernel], ids=["assembly", "libdevice"])
def test_what_cannot_run_is_named_and_leaves_triton_usable(kernel):
    def language():
        return [{name: getattr(owner, name) for name in dir(owner)} for owner in (tl, tl.core, tl.tensor)]

    before, our_globals = language(), set(globals())
    with pytest.raises(InterpreterLimitError, match=r"(?s)test_interpreter.py:\d+: tl.store\(x.*Remedy"):
        launch(kernel, torch.ones(1))
    assert language() == before
    assert all(name.startswith("__") for name in globals().keys() - our_globals)  # those are Dynamo's
    assert tth.analyze(kernel, torch.float32).writes == {"x"}


@triton.jit
def store_at_kernel(unused, address):
    tl.store(address.to(tl.pointer_type(tl.float32)) + 1, 7.0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs mmap's MAP_32BIT")
def test_an_address_that_fits_in_32_bits():
    low_memory = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE | 0x40)  # MAP_32BIT
    x = torch.frombuffer(low_memory, dtype=torch.float32)[:2]
    assert x.data_ptr() < 2**31
    torch.compile(lambda x: store_at_kernel[(1,)](x, x.data_ptr()), backend="eager", fullgraph=True)(x)
    assert x.tolist() == [0, 7]


@triton.jit
def add_if(value, bias, USED: tl.constexpr):
    return value + bias if USED else value


@triton.jit
def optional_bias(x, bias, MODE: tl.constexpr):
    i = tl.arange(0, 4)
    loaded = tl.load(bias + i, i < 0, 0) if MODE == "masked" else tl.load(bias + i)
    for _ in range(2):
        tl.store(bias + i if MODE == "stored" else x + i, add_if(tl.load(x + i) * 2, loaded, MODE == "used"))


@pytest.mark.parametrize("mode", ["unused", "masked"])
def test_an_empty_tensor_may_stand_for_a_missing_one(device, mode):
    launch(optional_bias, x := torch.ones(4, device=device), torch.empty(0, device=device), mode)
    assert x.tolist() == [4] * 4


@pytest.mark.parametrize("mode", ["used", "stored"])
def test_an_access_to_an_empty_tensor_raises(mode):
    with pytest.raises(InterpreterLimitError, match="null pointer"):
        launch(optional_bias, torch.ones(4), torch.empty(0), mode)


UNDER_TRITON_INTERPRET = """
import torch, triton, triton.language as tl
import torch_triton_hop as tth
from support import legacy_kernel
from triton.runtime.interpreter import InterpretedFunction

@triton.jit
def helper(x):
    return x.sum() + tl.max(tl.sigmoid(x) * 0) + tl.sum(tl.zeros([2], tl.float32))

@triton.jit
def put(dst, value):
    tl.store(dst, value)

@triton.jit
def kernel(src, dst, FINISH: tl.constexpr):
    put(dst, FINISH(tl.load(src + tl.arange(0, 32))))

def fn(x):
    twice, total = torch.empty_like(x), x.new_empty(1)
    descriptors = [tth.create_1d_tma_descriptor(t.data_ptr(), 32, 32, 4) for t in (x, twice)]
    legacy_kernel[(1,)](*descriptors, 32, tl.float32)
    kernel[(1,)](twice, total, helper)
    return total

assert type(kernel) is InterpretedFunction
tth.enable_legacy_tma()
x = torch.arange(32.0)
results = [fn(x)]  # before install(), this leaves triton.language.core patched
tth.install()
for backend in ("eager", "aot_eager", "inductor"):
    results += [torch.compile(fn, backend=backend, fullgraph=True)(x), fn(x)]
print({each.item() for each in results}, set(tth.analyze(kernel, x, x, helper).writes))
"""


@pytest.mark.once
@pytest.mark.long
def test_eager_and_compiled_take_turns_under_triton_interpret(tmp_path):
    (tmp_path / "program.py").write_text(UNDER_TRITON_INTERPRET)
    assert run_python(tmp_path / "program.py", TRITON_INTERPRET="1").strip() == "{992.0} {'dst'}"


def test_a_comparison_of_scalars_is_an_int1_when_it_is_broadcast(device):
    @triton.jit
    def kernel(out, n):
        i = tl.arange(0, 4)
        tl.store(out + i, (i < 2) + (n > 0))
        tl.store(out + 4 + i, (n * 1.0 > 0) & (i < 2))

    launch(kernel, out := torch.zeros(8, dtype=torch.int32, device=device), 5)
    assert out.tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@triton.jit
def add_if_float(x, amount, dtype):
    if dtype.value == tl.float32:
        x += amount.value
    return x


def test_a_constant_argument_has_a_value(device):
    @triton.jit
    def kernel(out, START: tl.constexpr):
        i = tl.arange(0, 4)
        tl.store(out + i, add_if_float(i + START.value, 3, out.dtype.element_ty))

    launch(kernel, out := torch.zeros(4, device=device), 10)
    assert out.tolist() == [13, 14, 15, 16]
