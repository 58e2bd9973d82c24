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


@pytest.mark.parametrize(
    "fn", [lambda x: x if random.random() < 0.5 else double(x), lambda x: double(x) + (random.randint(0, 1) or 3)]
)
def test_a_branch_on_a_draw_is_refused_by_name(device, fn):
    with pytest.raises(UnsupportedLaunchError, match="branches on a number from `random`"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(numbers(device, 8))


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
def test_a_check_tells_nan_and_infinity_from_numbers(device, functional_backend, condition, tmp_path):
    body = f"    loss = double(x).sum().item()\n    assert {condition}, 'diverged'\n    return x + 1"
    fn = load_source(f"import math\nfrom support import double\ndef fn(x):\n{body}\n", tmp_path).fn

    def passes(function, value):
        try:
            return function(torch.tensor([1, value], device=device)) is not None
        except AssertionError as error:
            return str(error)

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    values = 2.0, math.nan, math.inf, -math.inf
    expected = [passes(fn, each) for each in values]
    assert set(expected) == {True, "diverged"}
    assert [passes(compiled, each) for each in values] == expected


def test_a_float_that_has_been_checked_needs_no_guard(device):
    def fn(x):
        total = double(x).sum().item()
        torch._check(total > 0)
        return x + 1 if total > 0 else x

    x = numbers(device, 8)
    assert torch.equal(torch.compile(fn, backend="aot_eager", fullgraph=True)(x), x + 1)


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
