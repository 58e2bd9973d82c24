"""The ops after a launch run inside its kernel, with the bits that they have in Inductor's own."""

import fusing
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from fusing import fuse, fused, norm, random, refusal, tiles
from generated_code import steps
from support import double, numbers

pytestmark = pytest.mark.usefixtures("plugin")

SECOND_OPERANDS = {
    "row": lambda d: random(d, 40),
    "column": lambda d: random(d, 24, 1),
    "scalar": lambda d: random(d),
    "whole": lambda d: random(d, 24, 40),
    "transposed": lambda d: random(d, 40, 24).T,
    "every other": lambda d: random(d, 24, 80)[:, 1::2],
}


def test_the_launch_is_all_that_is_left(device):
    def f(x, bias):
        return torch.relu(double(x) + bias).half()

    found, _ = steps(f, lambda: (numbers(device, 4, 40), numbers(device, 40)))
    assert found == ["allocate", "launch"]


@pytest.mark.parametrize("launch", [norm, tiles])
@pytest.mark.parametrize("kind", SECOND_OPERANDS)
def test_second_operands(device, launch, kind):
    inputs = random(device, 24, 40), SECOND_OPERANDS[kind](device)
    assert len(fused(lambda x, other: torch.relu(launch(x) + other), inputs, may_reorder=launch is tiles)) == 1


@pytest.mark.parametrize("launch", [norm, tiles])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.float32, torch.float64])
def test_a_result_of_another_dtype(device, launch, dtype):
    def f(x, scale):
        return (launch(x).float() * scale).clamp(-448, 448).to(dtype)

    assert fused(f, (random(device, 24, 40), torch.tensor([300.0], device=device)))


def test_a_scalar_bound_and_a_nan_that_becomes_an_integer(device):
    x, bound = random(device, 100, dtype=torch.float32).sqrt(), torch.tensor(0.5, device=device)
    assert fused(lambda x, bound: torch.minimum(bound, double(x)), (x, bound))
    fuse(lambda x: double(x).clamp(-128, 127).to(torch.int8), (x,))


def test_the_kernel_rounds_before_the_rule_sees_its_value(device):
    x = random(device, 8, 100)
    actual = torch.compile(lambda x: norm(x).float() * 3, fullgraph=True)(x)
    assert torch.equal(actual, norm(x).float() * 3)


@triton.jit
def product_kernel(x, y, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i) * tl.load(y + i))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_product_and_the_rules_sum_make_no_fma(device, dtype):
    def f(x, y, z):
        out = torch.empty_like(x)
        product_kernel[(1,)](x, y, out)
        return out + z

    assert fused(f, [random(device, 1024, dtype=dtype) for _ in range(3)]) == ["add after `out`"]


@pytest.mark.parametrize("launch", [norm, tiles])
def test_the_raw_value_has_other_users(device, launch):
    def f(x):
        raw = launch(x)
        return raw, raw * 3, raw.float() - 1

    assert fused(f, (random(device, 24, 40),))


@triton.jit
def store_row(row, values, MASK: tl.constexpr):
    row[None, :].store(values[None, :], (tl.arange(0, 16) < MASK)[None, :])


@triton.jit
def two_outputs_kernel(x, first, second, rows):
    at = tl.arange(0, 16)
    pointers = first + at
    for row in range(rows):
        values = tl.load(x + row * 12 + at, at < 12)
        if row % 2 == 0:
            store_row(pointers, values, 12)
        else:
            store_row(pointers, values, 12)
            tl.debug_barrier()
            store_row(pointers, -values, 6)
        store_row(12 + at + second + row * 12 - 12, values * 2, 12)
        pointers += 12


def test_helpers_loops_branches_and_several_outputs(device):
    def f(x, row):
        first, second = torch.empty_like(x), torch.empty_like(x)
        two_outputs_kernel[(1,)](x, first, second, x.shape[0])
        return first + row, second * 0.1

    found = fused(f, (random(device, 5, 12), random(device, 12)))
    assert sorted(found) == ["add after `first`", "mul after `second`"]


def test_two_operands_on_one_tensor(device):
    def f(x, row):
        out = x.new_empty(2, *x.shape)
        two_outputs_kernel[(1,)](x, out[0], out[1], x.shape[0])
        return out - row

    assert fused(f, (random(device, 5, 12), random(device, 12)), (random(device, 7, 12), random(device, 12)))


@triton.jit
def device_descriptor_kernel(x, out, M, N):
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    block = tl.make_tensor_descriptor(x, [M, N], [N, 1], [16, 16]).load(corner)
    tl.make_tensor_descriptor(out, [M, N], [N, 1], [16, 16]).store(corner, block + tl.max(block, 1)[:, None])


@triton.jit
def block_pointer_kernel(x, out, M, N):
    source = tl.make_block_ptr(x, (M, N), (N, 1), (tl.program_id(0) * 16, 0), (16, 16), (1, 0))
    target = tl.make_block_ptr(out, (M, N), (N, 1), (tl.program_id(0) * 16, 0), (16, 16), (1, 0))
    source, target = source.advance((0, tl.program_id(1) * 16)), target.advance((0, tl.program_id(1) * 16))
    block = tl.load(source, boundary_check=(0, 1), padding_option="zero")
    tl.store(target, (block + tl.max(block, 1)[:, None]).to(block.dtype), boundary_check=(0, 1))


@pytest.mark.parametrize("kernel", [device_descriptor_kernel, block_pointer_kernel], ids=lambda each: each.__name__)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_blocks_that_the_kernel_describes(device, kernel, dtype):
    if kernel is block_pointer_kernel and not hasattr(tl.semantic.TritonSemantic, "make_block_ptr"):
        pytest.skip("this Triton has no block pointers of its own")

    def f(x, row):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        out = torch.empty_like(x)
        kernel[(2, 3)](x - 9, out, 24, 40)
        return (out * row).to(dtype)

    assert len(fused(f, (random(device, 24, 40), random(device, 40)), may_reorder=True)) == 2


@pytest.mark.parametrize("start", [0.0, 2.5, float("-inf")])
def test_unwritten_elements_get_the_rule_of_their_start(device, start):
    def f(x, row):
        return double(x, torch.full_like(x, start), n=50) + row

    inputs = numbers(device, 4, 40), numbers(device, 40)
    assert fused(f, inputs)
    assert torch.equal(torch.compile(f)(*inputs), f(*inputs))


def test_a_mask_defines_what_the_kernel_has_skipped(device):
    def f(x):
        return torch.where(torch.arange(100, device=device) < 50, double(x, n=50), 7)

    x = numbers(device, 100)
    assert fused(f, (x,))
    assert torch.equal(torch.compile(f)(x), f(x))


def test_a_bound_is_kept_for_a_later_nan_to_num(device):
    def f(x):
        bounded = double(x, n=50).clamp(-20, 20)
        return bounded, double(bounded).nan_to_num().amax()

    with torch._inductor.config.patch(fx_graph_cache=False):
        compiled = torch.compile(f, fullgraph=True)
        for _ in range(3):
            garbage = [torch.full((100,), 1e30, device=device) for _ in range(4)]  # what `empty` may then return
            del garbage
            assert compiled(numbers(device, 100))[1] <= 40


def test_dynamic_shapes_compile_once(device):
    calls = [(random(device, rows, width), random(device, width)) for rows, width in [(5, 48), (9, 33), (2, 17)]]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert fused(lambda x, row: norm(x) * row, *calls, dynamic=True) == ["mul after `out`"]


def test_views_between_the_launch_and_the_ops(device):
    def f(x, heads):
        return norm(x).view(6, 4, 10).transpose(0, 1) * heads

    assert fused(f, (random(device, 6, 40), random(device, 4, 1, 1)))


@pytest.mark.parametrize("launch", [norm, tiles])
def test_a_result_in_another_layout(device, launch):
    def f(x, heads):
        moved = (launch(x).view(-1, 5, 8) * heads).transpose(0, 1).contiguous()
        return moved, moved.permute(2, 0, 1).float().contiguous()

    heads = random(device, 5, 1)
    assert fused(f, (random(device, 24, 40), heads), (random(device, 7, 40), heads))


def test_ops_that_read_two_launches_join_the_later_one(device):
    found, _ = steps(lambda x, y: double(x) * double(y), lambda: (numbers(device, 100), numbers(device, 100)))
    assert found.count("launch") == 2 and "compute" not in found


def test_a_second_operand_is_not_overwritten_early(device):
    def f(x, y):
        other = y.cumsum(0)
        raw = double(x)
        doubled = double(other, other.clone())
        result = raw + other
        double(result, other)
        return result, other, doubled

    steps(f, lambda: (numbers(device, 100), numbers(device, 100)))


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return norm(x)

    @staticmethod
    def backward(ctx, gradient):
        return norm(gradient.contiguous())


def test_forward_and_backward(device):
    def f(x, row):
        return Norm.apply(x * 0.3) + row

    def gradient(**options):
        torch._dynamo.reset()
        result = torch.compile(f, fullgraph=True, options=options)(x, row)
        return result, torch.autograd.grad(result, x, x.detach())

    x, row = random(device, 6, 40).requires_grad_(), random(device, 40)
    with fusing.verdicts() as found:
        actual = gradient()
    fusing.assert_same_bits(actual, gradient(**fusing.OFF))
    assert found == ["Fused add after `out`", "Fused mul before `x`", "Fused mul after `out`"]


@pytest.mark.gpu
@pytest.mark.parametrize("op", [F.gelu, F.silu, torch.tanh, torch.exp, torch.rsqrt, F.softplus, F.leaky_relu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_approximate_functions(device, op, dtype):
    inputs = random(device, 64, 128, dtype=dtype), random(device, 128, dtype=dtype)
    fuse(lambda x, row: op(norm(x) * 3 + row), inputs)
    assert fused(lambda x, row: op(norm(x) + row), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: norm(x) * y + z * x,
        lambda x, y, z: F.silu(norm(x)) + y,
        lambda x, y, z: z - (-(norm(x) / y)).half().float(),
        lambda x, y, z: norm(x / y + z),
        lambda x, y, z: norm(x) + y[0] * 0.7,
        lambda x, y, z: norm(x) + y.view(128, 64).T * 0.7,
    ],
    ids=["two products", "silu", "a negated quotient", "a prologue", "broadcast", "transposed"],
)
def test_a_sum_that_may_or_may_not_be_an_fma_is_left_to_inductor(device, function):
    inputs = [random(device, 64, 128, dtype=torch.float32) for _ in range(3)]
    assert "FMA" in refusal(function, inputs)


@pytest.mark.gpu
def test_the_raw_tensor_takes_no_memory(device):
    compiled = torch.compile(lambda x: double(x).to(torch.bfloat16), fullgraph=True)
    compiled(x := numbers(device, 2**22))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x)
    assert torch.cuda.max_memory_allocated() - before == x.nbytes // 2


@pytest.mark.gpu
@pytest.mark.slow
def test_more_elements_than_32_bits_can_count(device):
    @triton.jit
    def ends_kernel(out, last):
        tl.store(out + tl.program_id(0).to(tl.int64) * last, 5)

    def f(row):
        out = torch.zeros(2**21 + 1, 1024, dtype=torch.int8, device=device)
        ends_kernel[(2,)](out, out.numel() - 1)
        return out + row

    row = torch.arange(1024, device=device).to(torch.int8)
    with fusing.verdicts() as found:
        result = torch.compile(f, fullgraph=True)(row)
    assert (result[0, 0], result[-1, -1], result[-1, -2]) == (5, 4, -2)
    assert found == ["Fused add after `out`"]


INTEGERS = {
    "wide": lambda y, n: y + n,
    "negative": lambda y, n: y + (-n) // 4 + abs(n),
    "index": lambda y, n: y + (torch.arange(100, device=y.device) + n) // 7,
}


@pytest.mark.parametrize("kind", INTEGERS)
def test_an_integer_that_is_no_size(device, kind):
    x = numbers(device, 100, dtype=torch.int64)
    assert fused(lambda x, n: INTEGERS[kind](double(x), n), *((x, n) for n in (5, -71, 2**40 + 3)))


def test_an_index_whose_multiple_needs_64_bits(device):
    def f(x):
        return double(x) + torch.arange(100, device=device) * 10**8

    x = numbers(device, 100, dtype=torch.int64)
    with fusing.verdicts() as found:
        assert torch.equal(torch.compile(f, fullgraph=True)(x), f(x))
    assert found == ["Fused arange, mul, add after `dst`"]


def test_a_negative_zero(device):
    assert fused(lambda x: double(x) * -0.0, (random(device, 100),))


def test_an_inverted_unsigned_integer(device):
    fuse(lambda x: ~double(x), (numbers(device, 100, dtype=torch.uint8),))


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_single_element(device, shape):
    assert len(fused(lambda x, y: double(x + y[3]) * y[2], (random(device, *shape), random(device, 5)))) == 2


def test_a_parameter_that_is_named_after_a_hop(device):
    @triton.jit
    def frames(x, out, hop_length):
        at = tl.arange(0, 16)
        tl.store(out + tl.program_id(0) * 16 + at, tl.load(x + tl.program_id(0) * hop_length + at))

    def f(x, window):
        out = x.new_empty(4, 16)
        frames[(4,)](x, out, 8)
        return out * window

    assert fused(f, (random(device, 40), random(device, 16))) == ["mul after `out`"]


def test_random_ops_keep_their_order(device):
    def f(x):
        raw = double(x)
        first, second = torch.multinomial(raw, 5), torch.randperm(50, device=device)
        return first, second, raw + second[:1]

    def draws(options):
        torch._dynamo.reset()
        compiled = torch.compile(f, fullgraph=True, options=options)
        compiled(x)
        torch.manual_seed(0)
        return compiled(x)

    x = numbers(device, 100)
    fusing.assert_same_bits(draws({}), draws(fusing.OFF))
