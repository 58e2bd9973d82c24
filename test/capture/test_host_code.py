"""What launchers work out on the host: tilings, seeds, configs from tables, options, and kernels made on first use."""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import random
import types

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, double_kernel, numbers

from torch_triton_hop import launch_info
from torch_triton_hop.errors import UnexpectedWriteError

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def add_kernel(src, dst, n, amount, BLOCK: tl.constexpr, MORE: tl.constexpr = 0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, i < n) + amount % 1000 + BLOCK + MORE, i < n)


def add(x, amount=0, block=64, more=0):
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), amount, block, more)
    return out


def count_graphs(fn, device, sizes, backend="aot_eager", dynamic=True):
    """Compares with eager at each size."""
    recorder = Recorder(backend)
    compiled = torch.compile(fn, backend=recorder, fullgraph=True, dynamic=dynamic)
    for seed, n in enumerate(sizes):
        x = numbers(device, n)
        random.seed(seed)
        found = compiled(x)
        random.seed(seed)
        assert torch.equal(found, fn(x))
    return recorder.graphs


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def smeared_32_bits(n):
    n -= 1
    for shift in (1, 2, 4, 8, 16):
        n = (n >> shift) | n
    return n + 1


def tiled(x, block):
    tiles = triton.cdiv(x.numel(), block)
    return add(x, max(1, min(132 // (tiles * 4), 8)), block, min(max(block * 48 // 4096, 1), 4) + block % 7)


@pytest.mark.parametrize(
    ("block_for", "graphs"),
    [
        (lambda n: max(16, min(triton.next_power_of_2(n), 128)), 3),
        (lambda n: min(max(triton.next_power_of_2(n), 16), 128), 3),
        (lambda n: max(16, min(2 * smeared_32_bits(n), 256)), 4),
        (lambda n: 128 if triton.next_power_of_2(n) > 64 else 16, 2),
        (lambda n: triton.next_power_of_2(triton.next_power_of_2(n) + 1), 6),
        (lambda n: 1 << (n - 1).bit_length(), 6),
    ],
)
def test_a_power_of_two_from_a_size_compiles_once_for_each_block(device, block_for, graphs):
    sizes = 300, 512, 513, 100, 64, 33, 16, 9, 7
    assert count_graphs(lambda x: tiled(x, block_for(x.numel())), device, sizes) == graphs


def test_a_power_of_two_that_is_only_passed_stays_symbolic(device):
    assert count_graphs(lambda x: add(x, min(triton.next_power_of_2(x.numel()), 256)), device, (5, 40, 300)) == 1


def test_a_power_of_two_in_a_triton_op(device):
    @torch.library.triton_op("host_code::tiled", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return tiled(x, min(triton.next_power_of_2(x.numel()), 128))

    assert count_graphs(lambda x: op(x), device, (600, 1100, 40)) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_export_folds_a_power_of_two_that_its_range_decides(device, strict):
    model = Calling(lambda x: tiled(x, min(triton.next_power_of_2(x.numel()), 128)))
    shapes = (({0: torch.export.Dim("n", min=100, max=9000)},),)
    program = torch.export.export(model, (numbers(device, 300),), dynamic_shapes=shapes, strict=strict)
    x = numbers(device, 1100)
    assert torch.equal(program.module()(x), model(x))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.randint(2, 2**30),
        lambda: random.randrange(2**40) * 6364136223846793005 % 2**31,
        lambda: random.getrandbits(32),
        lambda: random.choice([3, 50, 700]) + random.choice(range(10**12)),
        lambda: random.getrandbits(64),
        lambda: 5 + (random.randint(2**63, 2**64 - 1) > 7),
        lambda: functools.reduce(lambda seed, step: seed + step, range(250), random.getrandbits(8)),
        lambda: random.randint(2**63, 2**64 - 1),
        lambda: -(1 << random.randint(0, 40)) % 997,
        lambda: round(random.randint(2**30, 2**31) ** 3 / 7) % 997,
        lambda: int(random.random() * 2**31),
        lambda: isinstance(seed := random.randint(0, 99), int) and seed + 1,
    ],
)
def test_a_seed_from_random_compiles_once(device, functional_backend, draw):
    assert count_graphs(lambda x: add(x, draw()), device, [8] * 3, functional_backend) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x[(start := random.randint(0, 3)) + 1 : start + 4],
        lambda x, n: x * [1, 2, 3][int(random.random() * 3)],
        lambda x, n: x.roll(random.randrange(9) * x.numel() % 5),
        lambda x, n: add(x, random.getrandbits(62) * n % 1009),
        lambda x, n: x + int((random.random() * 3, torch._dynamo.graph_break())[0] * 2**50) % 1000,
    ],
)
def test_arithmetic_on_a_random_number_is_that_of_eager(device, use):
    def fn(x, n):
        return use(add(x), n)

    compiled, x = torch.compile(fn, backend="aot_eager", dynamic=True), numbers(device, 8)
    for n in range(20, 23):
        random.seed(n)
        found, state = compiled(x, n), random.getstate()
        random.seed(n)
        assert torch.equal(found, fn(x, n))
        assert state == random.getstate()


def test_a_seed_from_random_serves_forward_and_backward(device):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.seed = random.randint(0, 2**31 - 1)
            return add(x, ctx.seed)

        @staticmethod
        def backward(ctx, gradient):
            return add(gradient.contiguous(), ctx.seed)

    compiled = torch.compile(lambda x: Shift.apply(x), backend="aot_eager", fullgraph=True)
    for seed in range(2):
        x = torch.ones(8, device=device, requires_grad=True)
        random.seed(seed)
        (out := compiled(x)).sum().backward()
        random.seed(seed)
        assert torch.equal(out, x.grad)
        assert torch.equal(out, Shift.apply(x))


def test_a_random_float_scales_a_tensor(device):
    assert count_graphs(lambda x: add(x) * (int(random.random() * 8) + 0.5), device, [8] * 2, "inductor") == 1


def test_a_generator_from_outside_advances(device):
    def fn(x, generator):
        return add(x, generator.randint(0, 999))

    compiled, x = torch.compile(fn, backend="eager"), numbers(device, 8)
    ours, eagers = random.Random(1), random.Random(1)
    for _ in range(3):
        assert torch.equal(compiled(x, ours), fn(x, eagers))


def test_a_random_bool_stays_a_bool(device):
    assert count_graphs(lambda x: add(x, more=random.random() < 0.5), device, [8] * 3) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_backward_draws_in_the_order_of_eager(device, fullgraph):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seed):
            return add(x, seed)

        @staticmethod
        def backward(ctx, gradient):
            return add(gradient.contiguous(), random.randint(0, 999)), None

    def fn(x):
        return Noisy.apply(Noisy.apply(x, random.randint(2**63, 2**64 - 1)) * x, random.getrandbits(64))

    def results(function):
        random.seed(0)
        out = function(x := torch.ones(8, device=device, requires_grad=True))
        between = out + random.random()
        return torch.cat([between, *(torch.autograd.grad(out.sum(), x, retain_graph=True)[0] for _ in range(2))])

    assert torch.equal(results(torch.compile(fn, backend="aot_eager", fullgraph=fullgraph)), results(fn))


def test_an_address_with_a_random_offset(device):
    def fn(x):
        double_kernel[(1,)](Window(x + 1, random.randint(0, 4)), out := torch.zeros_like(x), 4, BLOCK=4)
        return out

    assert count_graphs(fn, device, [8] * 3) == 1


@pytest.mark.parametrize("mix", [lambda at: at % 1000003, lambda at: (at >> 4) & 0xFFFFFF, lambda at: at // 16 ^ 77])
def test_a_seed_from_an_address_is_that_of_the_real_tensor(device, functional_backend, mix):
    def fn(x):
        hidden = x + 1
        return hidden, add(hidden, mix(hidden.data_ptr()))

    recorder = Recorder(functional_backend)
    compiled = torch.compile(fn, backend=recorder, fullgraph=True)
    for hidden, out in [compiled(numbers(device, 8)) for _ in range(3)]:
        assert torch.equal(out, add(hidden, mix(hidden.data_ptr())))
    assert recorder.graphs == 1


def test_a_seed_from_an_address_is_exported(device):
    model, x = Calling(lambda x: add(x, x.data_ptr() % 1000003)), numbers(device, 8)
    program = torch.export.export(model, (numbers(device, 8),), strict=False)
    assert torch.equal(program.module()(x), model(x))


TABLE = {64: 32, 1024: 128}


def nearest_by_sort(n):
    sizes = list(TABLE)
    sizes.sort(key=lambda size: abs(size - n), reverse=True)
    return sizes[-1]


@pytest.mark.parametrize(
    "nearest",
    [
        lambda n: min(TABLE, key=lambda size: abs(size - n)),
        lambda n: max(64, 1024, key=lambda size: -abs(size - n)),
        lambda n: min(TABLE.items(), key=lambda item: (abs(item[0] - n), item[1]))[0],
        lambda n: min((abs(size - n), size) for size in TABLE)[1],
        lambda n: min(TABLE, key=lambda size: abs(math.log2(size) - math.log2(n))),
        lambda n: min((size for size in TABLE if size >= 4 * n), default=1024),
        lambda n: sorted(TABLE, key=lambda size: abs(size - n))[0],
        lambda n: list(TABLE)[bisect.bisect_left([200], n)],
        lambda n: sorted(TABLE, reverse=n > 200)[0],
        lambda n: list(TABLE)[bisect.bisect_left([0, 200, 300], n, 1, hi=2) - 1],
        lambda n: min(TABLE, key=lambda size: (size < n, size)),
        nearest_by_sort,
    ],
)
def test_a_config_of_the_nearest_size_compiles_once_for_each_config(device, nearest):
    assert count_graphs(lambda x: add(x, block=TABLE[nearest(x.numel())]), device, (50, 60, 900, 1000)) == 2


@dataclasses.dataclass(frozen=True)
class Tiling:
    block: int = 32

    def __iter__(self):
        yield self.block


class Tally:
    amount = 1


@dataclasses.dataclass
class Options:
    tiling: Tiling = Tiling()
    others: tuple = (Tiling(16),)
    made: Tiling = dataclasses.field(default_factory=lambda: Tiling(8))
    tally: Tally = dataclasses.field(default=Tally(), kw_only=True)
    spare: Tiling = dataclasses.field(default_factory=Tiling)


def test_objects_as_defaults_of_options(device, monkeypatch):
    def fn(x):
        options = dataclasses.replace(Options(), made=Tiling(Options().made.block * 2))
        return add(
            x, options.tally.amount, *options.tiling, options.others[0].block + options.made.block + options.spare.block
        )

    compiled, x = torch.compile(fn, backend="eager", fullgraph=True), numbers(device, 8)
    assert torch.equal(compiled(x), fn(x))
    monkeypatch.setattr(Options().tally, "amount", 5)
    assert torch.equal(compiled(x), fn(x))


class Window:
    """To Triton it is a tensor, since it has `data_ptr()` and `dtype`."""

    def __init__(self, values, start=0, dtype=None):
        self.values, self.start, self.dtype = values, start, dtype or values.dtype

    def data_ptr(self):
        return self.values.data_ptr() + 4 * self.start


@dataclasses.dataclass(frozen=True)
class Forwarding:
    inner: torch.Tensor

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("how", ["aot_eager", "strict", "non-strict"])
@pytest.mark.parametrize(
    "wrap",
    [Window, lambda x: Window(Window(x, 1), 3), lambda x: Window(x.view(torch.int32), 0, tl.float32), Forwarding],
)
def test_an_object_that_stands_for_a_tensor(device, how, wrap):
    def fn(x):
        out = torch.zeros_like(x)
        double_kernel[(1,)](wrap(x + 1), wrap(out), 4, BLOCK=4)
        return out + 1

    x = numbers(device, 8)
    start = (wrap(x).data_ptr() - x.data_ptr()) // 4
    expected = torch.ones_like(x)
    expected[start : start + 4] += (x[start : start + 4] + 1) * 2
    if how == "aot_eager":
        compiled = torch.compile(fn, backend=how, fullgraph=True)
    else:
        compiled = torch.export.export(Calling(fn), (x,), strict=how == "strict").module()
    assert torch.equal(compiled(x), expected)


def test_an_object_from_outside_follows_its_tensor(device, functional_backend):
    compiled = torch.compile(
        lambda x, out: double_kernel[(1,)](x, out, 4, 4), backend=functional_backend, fullgraph=True
    )
    for start in (0, 4, 2):
        x, out = numbers(device, 4), torch.zeros(8, device=device)
        compiled(x, Window(out, start))
        assert torch.equal(out, torch.cat([x * 2, x * 0]).roll(start))


def test_an_autotuner_that_would_see_the_object_breaks_the_graph(device):
    configs = [triton.Config({"BLOCK": n}, pre_hook=lambda args: args["dst"].values.fill_(7)) for n in (4, 8)]
    tuned, recorder = triton.autotune(configs, [])(double_kernel), Recorder()
    x, out = numbers(device, 4), torch.zeros(8, device=device)
    torch.compile(lambda: tuned[(1,)](x + 0, Window(out, 4), 4), backend=recorder)()
    assert torch.equal(out, torch.cat([x * 0 + 7, x * 2]))
    assert not recorder.launches


def test_a_function_may_return_integers_inside_an_object(device):
    class Routing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return add(x), Window(add(x.int()))

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient * 3

    def fn(x):
        values, counts = Routing.apply(x)
        return values * add(counts.values)

    x = numbers(device, 8).requires_grad_()
    found, expected = torch.compile(fn, backend="aot_eager", fullgraph=True)(x), fn(x)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)))


@triton.jit
def branching_kernel(low, high, LONGEST: tl.constexpr, LIMIT: tl.constexpr):
    if LONGEST > 100:
        tl.store(high, LONGEST)
    if LONGEST == LIMIT:
        tl.store(low, LONGEST)


@pytest.mark.parametrize(
    "launch",
    [
        lambda x, n: add(x, more=n),
        lambda x, n: add(x, block=triton.next_power_of_2(n)),
        lambda x, n: tiled(x, max(16, min(triton.next_power_of_2(n), 64))),
        lambda x, n: (branching_kernel[(1,)](x, out := x * 0, n * 3, -1), out)[1],
    ],
)
def test_a_constexpr_from_item(device, launches, functional_backend, launch, monkeypatch):
    for kernel in (add_kernel, branching_kernel):  # they would remember the mock of another test
        monkeypatch.setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder))

    def fn(x, lengths):
        return launch(x, lengths.max().item())

    recorder = Recorder(functional_backend)
    compiled, x = torch.compile(fn, backend=recorder, fullgraph=True), numbers(device, 40)
    for longest in (3, 5, 35, 3):  # to Triton they are alike as ordinary arguments
        lengths = torch.tensor([1, longest], device=device)
        assert torch.equal(compiled(x, lengths), fn(x, lengths))
    assert recorder.graphs == 1


def with_warps(x, ends):
    block, out = triton.next_power_of_2(ends[-1].item()), torch.empty_like(x)
    add_kernel[(1,)](x, out, x.numel(), 0, block, num_warps=min(max(block // 32, 1), 8))
    return out


def on_grid(x, grid):
    add_kernel[grid](x, out := torch.zeros_like(x), x.numel(), 0, 16)
    return out


FROM_DATA = {
    "option": (with_warps, 2),
    "bit length": (lambda x, ends: add(x, block=1 << (ends[-1].item() - 1).bit_length()), 2),
    "nearest": (lambda x, ends: add(x, block=min((16, 64), key=lambda size: abs(size - ends[-1].item()))), 2),
    "grid": (lambda x, ends: on_grid(x, (triton.cdiv(ends[0], 16),)), 1),
    "grid function": (lambda x, ends: on_grid(x, lambda meta: (ends[:1] // meta["BLOCK"] + 1, 1)), 1),
    "sizes": (
        lambda x, ends: add(torch.full((ends[0], len(x)), 2.0, device=x.device) + x.new_ones(ends[0], len(x))),
        1,
    ),
    "view": (lambda x, ends: add(x.expand(ends[0], len(x)).contiguous()), 1),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_a_launcher_computes_with_the_values_in_a_tensor(device, name):
    fn, graphs = FROM_DATA[name]
    compiled = torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True, dynamic=True)
    for n in (20, 50, 23):
        arguments = numbers(device, n), torch.tensor([n - 10, n], device=device)
        assert torch.equal(compiled(*arguments), fn(*arguments))
    assert recorder.graphs == graphs


def test_the_bit_length_of_a_scalar_on_the_cpu(device):
    def fn(x, longest):
        return add(x, more=longest.item().bit_length())

    compiled, x = torch.compile(fn, backend="aot_eager", fullgraph=True), numbers(device, 4)
    for longest in map(torch.tensor, (3, 100, 0, -9)):
        assert torch.equal(compiled(x, longest), fn(x, longest))


def test_a_choice_sees_its_list_change(device):
    seeds, x = [3], numbers(device, 4)
    compiled = torch.compile(lambda x: add(x, random.choice(seeds)), backend="eager", fullgraph=True)
    for seeds[:] in [3], [4], [5, 5]:
        assert torch.equal(compiled(x), add(x, seeds[0]))


RARE = tl.constexpr(300)


@triton.jit
def limited_kernel(out, LONGEST: tl.constexpr, LIMIT: tl.constexpr, DEFAULT: tl.constexpr = 400):
    if LONGEST == LIMIT:
        tl.store(out[0], LONGEST)
    if LONGEST == RARE:
        tl.store(out[1], LONGEST)
    if LONGEST == DEFAULT:
        tl.store(out[2], LONGEST)


def test_a_constexpr_from_item_is_tried_at_named_limits(device):
    def fn(x, length):
        limited_kernel[(1,)](out := (x + 1, x + 2, x + 3), length.item(), 77)
        return torch.cat(out)

    compiled, x = torch.compile(fn, backend="aot_eager", fullgraph=True), numbers(device, 1)
    for length in torch.tensor([[5], [77], [300], [400]]):
        assert torch.equal(compiled(x, length), fn(x, length))


@triton.jit
def rare_kernel(always, written, read, LONGEST: tl.constexpr):
    if always is not None:
        tl.store(always, 1)
    if LONGEST * 3 == 231:
        tl.store(written, LONGEST)
    if LONGEST * 3 == 261:
        tl.store(always, tl.load(read))


@pytest.mark.parametrize("writes_more", [False, True])
def test_a_constexpr_from_item_that_writes_what_tracing_did_not_see(device, functional_backend, writes_more):
    """To the graph, the launch has no result that is used."""

    def fn(x, length):
        rare_kernel[(1,)](x * 2 if writes_more else None, written := x + 1, x, length.item())
        return written

    arguments = numbers(device, 1), torch.tensor([77])
    with pytest.raises(UnexpectedWriteError, match="writes `written`"):
        torch.compile(fn, backend=functional_backend, fullgraph=True)(*arguments)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.compile(fn, backend="aot_eager")(*arguments).item() == 77


def test_a_constexpr_from_item_that_reads_what_tracing_did_not_see(device, functional_backend):
    def fn(x, length):
        rare_kernel[(1,)](out := x * 2, x * 3, read := x + 1, length.item())
        return out + read.zero_()

    compiled, x = (
        torch.compile(fn, backend=(recorder := Recorder(functional_backend)), fullgraph=True),
        numbers(device, 1),
    )
    assert torch.equal(compiled(x, torch.tensor([87])), x + 1)
    assert "read" in launch_info(recorder.launches[0]).reads


def test_a_constexpr_from_item_where_a_break_is_an_error(device):
    def fn(x, length):
        with torch._dynamo.error_on_graph_break(True):
            return add(x, more=length.item())

    arguments = numbers(device, 4), torch.tensor([7])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.equal(torch.compile(fn, backend="aot_eager")(*arguments), fn(*arguments))


def make_kernel(factor):
    factor = tl.constexpr(factor)

    @triton.jit
    def kernel(x):
        tl.store(x, tl.load(x) * factor)

    return kernel


class Registry:
    def __init__(self):
        self.modules = {}

    def get(self, factor):
        if factor not in self.modules:
            self.modules[factor] = types.SimpleNamespace(kernel=make_kernel(factor))
        return self.modules[factor]


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_kernel_that_is_made_on_first_use(device, is_cached):
    registry, cached = Registry(), functools.cache(make_kernel)

    def fn(x):
        out = x.clone()
        for factor in (3, x.numel()):
            (cached(factor) if is_cached else registry.get(factor).kernel)[(1,)](out)
        return out

    assert count_graphs(fn, device, (4, 4, 5, 4)) == 2
    assert (cached.cache_info().misses if is_cached else len(registry.modules)) == 3


def test_a_cached_factory_is_the_only_way_to_a_kernel(device):
    cached = functools.cache(make_kernel)
    torch.compile(lambda x: cached(2)[(1,)](x), backend="eager", fullgraph=True)(x := torch.ones(1, device=device))
    assert x.item() == 2


def memo(kernels, size=None):
    def get(factor):
        if factor not in kernels:
            if len(kernels) == size:
                kernels.clear()
            kernels[factor] = make_kernel(factor)
        return kernels[factor]

    return get


def asks_for_the_first_call():
    get = memo(kernels := {})
    return lambda x: (x.add_(1 if 2 in kernels else 9), get(2)[(1,)](x))


def reads_what_a_cached_factory_counts():
    counts = {"made": 0}

    @functools.cache
    def get(factor):
        counts["made"] += 1
        return make_kernel(factor)

    return lambda x: (x.add_(counts["made"]), get(2)[(1,)](x))


def evicts(get):
    return lambda x: (get(2)[(1,)](x), get(3)[(1,)](x))


class Offsets:
    """Its method looks like a memo that may make a kernel."""

    def __init__(self):
        self.counter, self.autotune = itertools.count(), False

    def next(self):
        if self.autotune:
            return 0
        self.last = next(self.counter)
        return self.last


def advances_an_iterator():
    offsets = Offsets()
    return lambda x: x.copy_(add(x, offsets.next()))


@pytest.mark.parametrize(
    "make",
    [
        asks_for_the_first_call,
        reads_what_a_cached_factory_counts,
        advances_an_iterator,
        lambda: evicts(memo({}, size=1)),
        lambda: evicts(functools.lru_cache(1)(make_kernel)),
    ],
)
def test_calling_a_factory_early_does_not_show(device, make):
    compiled, fn = torch.compile(make(), backend="eager"), make()
    for _ in range(2):
        compiled(found := torch.ones(1, device=device))
        fn(expected := torch.ones(1, device=device))
        assert torch.equal(found, expected)


def test_a_factory_that_counts_its_calls_runs_as_in_eager(device):
    kernels, calls = {}, [0]

    def get(factor):
        if factor in kernels:
            return kernels[factor]
        calls[0] += 1
        return make_kernel(factor)

    def fn(x):
        get(2)[(1,)](x)

    torch.compile(fn, backend="eager")(x := torch.ones(1, device=device))
    assert (x.item(), calls) == (2, [1])


@pytest.mark.parametrize("compute", [lambda total, n: 1 / total, lambda total, n: int(total * n / 3)])
def test_a_number_that_is_computed_from_a_float_reaches_the_backward(device, functional_backend, compute):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.amount = compute(x.sum().item(), x.numel())
            return add(x, ctx.amount)

        @staticmethod
        def backward(ctx, gradient):
            return add(gradient.contiguous(), ctx.amount)

    compiled = torch.compile(lambda x: Shift.apply(x), backend=functional_backend, fullgraph=True, dynamic=True)
    x = numbers(device, 8).requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, Shift.apply)))


def test_a_backward_may_ask_a_generator_for_layouts(device):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return add(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 if all(each.is_contiguous() for each in [gradient]) else gradient.contiguous() * 2

    x = numbers(device, 8).requires_grad_()
    torch.compile(lambda x: Twice.apply(x), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))
