"""Python's own arithmetic on numbers that tracing does not know: sizes, draws, and floats that may be NaN."""

import math
import random

import pytest
import torch
import triton
from support import Recorder, double, load_source, numbers

from torch_triton_hop.errors import UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


def assert_same(fn, compiled, make_input):
    for seed in range(3):
        x = make_input(seed)
        random.seed(seed)
        found = compiled(x), random.getstate()
        random.seed(seed)
        assert torch.equal(found[0], fn(x))
        assert found[1] == random.getstate()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: divmod(x.numel(), 7)[0] * 10 + divmod(x.numel(), -7)[1],
        lambda x: math.prod(size + 1 for size in x.shape),
        lambda x: math.floor(random.random() * 100) + math.isqrt(random.getrandbits(16)),
        lambda x: sum(random.randint(0, 99) for _ in range(3)),
        lambda x: divmod(random.getrandbits(64), 1000)[1],
        lambda x: 3 + (not random.randint(0, 1)),
    ],
)
def test_a_function_of_unknown_numbers_compiles_once(device, compute):
    def fn(x):
        return double(x) + compute(x)

    compiled = torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True, dynamic=True)
    assert_same(fn, compiled, lambda seed: numbers(device, 8 + seed * 5))
    assert recorder.graphs == 1


def shuffled(x):
    random.shuffle(order := list(range(8)))
    return double(x)[order]


def reseeded(x):
    random.seed(x.numel())
    return double(x) + random.randint(0, 99)


@pytest.mark.parametrize(
    "fn",
    [
        shuffled,
        reseeded,
        lambda x: double(x)[random.sample(range(8), 3)],
        lambda x: double(x) + random.Random(x.numel()).randint(0, 99),
        lambda x: double(x) + math.modf(random.random() * 99)[1],
    ],
)
def test_what_a_graph_cannot_draw_is_drawn_on_each_call(device, fn):
    assert_same(fn, torch.compile(fn, backend="aot_eager", dynamic=True), lambda seed: numbers(device, 8 + seed))


def test_a_generator_without_a_seed_is_new_on_each_call(device):
    compiled = torch.compile(lambda x: (double(x), random.Random().randrange(2**62)), backend="aot_eager")
    assert len({compiled(numbers(device, 8))[1] for _ in range(3)}) == 3


def test_a_generator_may_leave_the_graph_without_a_seed(device):
    compiled = torch.compile(lambda x: (double(x), random.Random()), backend="aot_eager", fullgraph=True)
    assert len({compiled(numbers(device, 8))[1].randrange(2**62) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "fn", [lambda x: x if random.random() < 0.5 else double(x), lambda x: double(x) + (random.randint(0, 1) or 3)]
)
def test_a_branch_on_a_draw_is_refused_by_name(device, fn):
    with pytest.raises(UnsupportedLaunchError, match="branches on a number from `random`"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(numbers(device, 8))


LOSS_CHECK = """
import math
import torch
from support import double

def fn(x):
    loss = double(x).sum().item()
    torch._check(loss != 7)
    {}
    return x + 1
"""


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("check", ["if not ({}): raise AssertionError('diverged')", "assert {}"])
@pytest.mark.parametrize(
    "condition",
    [
        "loss == loss",
        "loss <= loss",
        "abs(loss) >= 0",
        "loss < 100",
        "loss / 3 < math.inf",
        "not math.isnan(loss)",
        "not math.isinf(loss / 3)",
        "math.isfinite(loss)",
    ],
)
def test_a_check_tells_nan_and_infinity_from_numbers(device, backend, check, condition, tmp_path):
    fn = load_source(LOSS_CHECK.format(check.format(condition)), tmp_path).fn

    def passes(function, value):
        try:
            return function(torch.tensor([1, value], device=device)) is not None
        except (AssertionError, RuntimeError) as error:  # a plain `assert` raises PyTorch's error
            assert type(error) in (AssertionError, RuntimeError)  # and none of the compiler's
            return False

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    values = 2.0, math.nan, math.inf, -math.inf
    expected = [passes(fn, each) for each in values]
    assert set(expected) == {True, False}
    assert [passes(compiled, each) for each in values] == expected


@pytest.mark.parametrize("check", ["torch._check(loss > 0)", "assert loss > 0"])
def test_a_float_that_has_been_checked_needs_no_guard(device, check, tmp_path):
    fn = load_source(LOSS_CHECK.format(f"{check}; x = x * 2 if loss > 0 and not math.isnan(loss) else x"), tmp_path).fn
    x = numbers(device, 8)
    assert torch.equal(torch.compile(fn, backend="aot_eager", fullgraph=True)(x), x * 2 + 1)


def test_a_bool_from_a_tensor_is_negated_without_a_guard(device):
    def fn(x):
        return double(x) + torch.sym_ite(not x[0].int().item() > 1, 3, 5)

    compiled = torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True)
    assert_same(fn, compiled, lambda seed: torch.full([8], float(seed), device=device))
    assert recorder.graphs == 1


def test_divmod_of_floats_is_pythons(device):
    def fn(x):
        return double(x) + divmod(x.numel() * 1.0, 0.1)[0]

    assert_same(fn, torch.compile(fn, backend="aot_eager", dynamic=True), lambda seed: numbers(device, 8 + seed))


def test_a_generator_may_get_its_seed_later(device):
    def fn(x):
        (generator := random.Random()).seed(a=3)
        return double(x) + generator.randint(0, 99)

    assert_same(fn, torch.compile(fn, backend="aot_eager", fullgraph=True), lambda _: numbers(device, 8))


def test_nested_powers_of_two_from_a_tensor_keep_their_expressions_short(device):
    def fn(x, longest):
        block = triton.next_power_of_2(longest.item())
        tiles = triton.next_power_of_2(triton.cdiv(4096, block))
        return double(x) + triton.cdiv(10**5, triton.next_power_of_2(tiles + block))

    def backend(module, _):
        found = (node.meta.get("example_value") for node in module.graph.nodes)
        lengths.extend(len(str(each)) for each in found if isinstance(each, torch.SymInt))
        return module

    lengths, x = [], numbers(device, 8)
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for longest in torch.tensor([3, 70, 900], device=device):
        assert torch.equal(compiled(x, longest), fn(x, longest))
    assert 0 < max(lengths) < 20_000
