"""`@sticky_cache`. Most tests use CPU tensors, and so exported programs; test_sticky_packages.py has the packages."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import json
import operator
import os
import random
import re
import sys
import time
import types
import weakref

import deployed
import expecttest
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import double, double_kernel, load_source, numbers, stencil_kernel, tile_kernel
from torch.compiler import is_exporting
from torch.fx.experimental.proxy_tensor import make_fx
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop import errors
from torch_triton_hop.sticky import manifest as store

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

SCALE = 2
OPTIONS = {"shift": 1, "calls": 0}
WORKERS = None
STEP = 0
MODEL = torch.nn.Linear(4, 4).requires_grad_(False)
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def interpreted_in_eager(monkeypatch):
    """The undecorated function gives the expected results. Beside a GPU, Triton would refuse its CPU tensors."""
    monkeypatch.setattr("torch_triton_hop.runtime.eager_launch.has_driver", lambda: False)


def x_of(*shape, dtype=torch.float32):
    return numbers("cpu", *shape, dtype=dtype)


def test_fallback_is_the_default_and_runs_the_original(sticky, monkeypatch):
    monkeypatch.delenv("TORCH_COMPILE_STICKY_CACHE", raising=False)
    cached = sticky.wrap(sorted)
    assert (cached([2, 1], reverse=True), cached.__name__) == ([2, 1], "sorted")
    assert not list(sticky.directory.iterdir())


def test_modes(sticky):
    x = x_of(100)
    with pytest.raises(errors.MissingArtifactError, match=r"(?s)`test` in .* has no artifact.*`compile` or `auto`"):
        sticky.wrap(double, "runtime")(x)
    builds = []
    for mode in "auto", " AUTO\n", "Runtime", "compile", "runtime", "fallback", "":
        cached = sticky.wrap(double, mode)
        assert torch.equal(cached(x), x * 2)
        assert torch.equal(cached(x[:33]), x[:33] * 2)
        builds.append(sticky.builds)
    assert builds == [1, 1, 1, 2, 2, 2, 2]
    assert len(sticky.variants()) == len(list(sticky.folder.glob("*.pt2"))) == 1


def test_an_unknown_mode_lists_the_modes(sticky):
    with pytest.raises(errors.StickyModeError, match=r"(?s)'build'.*fallback, compile, runtime, auto"):
        sticky.wrap(double, "build")(x_of(4))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (deployed.tiled_double, [[(40, 64)], [(3, 36)]]),
        (deployed.legacy_double_2d, [[(40, 64)], [(3, 36)]]),
        (deployed.add_transposed, [[(20, 20), (20, 20)], [(3, 50), (50, 3)]]),
        (lambda x: deployed.increment(x + 0), [[(64,)], [(37,)]]),
    ],
)
def test_every_dimension_is_dynamic_without_install(sticky, legacy_tma, function, shapes):
    first, second = ([x_of(*shape) for shape in each] for each in shapes)
    expected = torch.compile(function, backend="eager")(*second)
    tth.uninstall()
    sticky.wrap(function, "compile")(*first)
    assert torch.equal(sticky.wrap(function, "runtime")(*second), expected)


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    weights: dict


def test_keyword_nested_and_plain_arguments_and_results(sticky):
    def fn(batch, pair, *rest, scale=2.0, name="a", dtype=torch.float32, act=torch.relu, **more):
        out = act(double(batch.values) * batch.weights["w"][0] * scale + pair.first + pair.second + sum(rest)).to(dtype)
        extras = {"name": name, "none": None, "rows": len(out.shape) * out.shape[0], "shape": out.shape, **more}
        return [Batch(out, {}), Pair(out, batch.values), extras, out.max(0)]

    def arguments(n):
        return Batch(x_of(n), {"w": [x_of(n)]}), Pair(3, x_of(n)), 1, x_of(n)

    sticky.wrap(fn, "compile")(*arguments(5), scale=2.0, flag=True)
    args = arguments(9)
    (batch, pair, extras, largest), expected = sticky.wrap(fn, "runtime")(*args, flag=True), fn(*args, flag=True)
    assert (type(batch), type(pair), extras, largest.indices) == (Batch, Pair, expected[2], expected[3].indices)
    assert torch.equal(batch.values, expected[0].values)
    assert pair.first is batch.values
    assert pair.second is args[0].values


def test_the_order_of_keywords_does_not_matter(sticky):
    def fn(a, b):
        return a - double(b)

    a, b = x_of(4), x_of(4)
    sticky.wrap(fn, "compile")(a, b)
    cached = sticky.wrap(fn, "runtime")
    for _ in range(2):
        assert all(torch.equal(each, a - 2 * b) for each in (cached(b=b, a=a), cached(a=a, b=b), cached(a, b=b)))


def scaled_sums(x, y, factor=1):
    sums = deployed.row_sum(x.contiguous().view(-1, x.shape[-1])) * factor
    return sums + y.sum() + (100 if x.shape[0] > 50 else 0)


MISMATCHES = {
    "dtype": (lambda x, y: (x.half(), y), "`x` is a float16 tensor .* takes a float32"),
    "rank": (lambda x, y: (x[None], y), "`x` is .* rank 3"),
    "strides": (lambda x, y: (x.T.contiguous().T, y), r"`x` has the strides \[1, 6\]"),
    "constant": (lambda x, y: (x, y, 2), "`factor` is 2, and it takes 1"),
    "type of a constant": (lambda x, y: (x, y, True), "`factor` is True"),
    "block size": (lambda x, y: (x_of(6, 40), y), r"takes sizes with .*x.size\(1\)"),
    "branch": (lambda x, y: (x_of(60, 20), y), r"takes sizes with \(x.size\(0\) <= 50\)"),
    "size one": (lambda x, y: (x[:1], y), r"x.size\(0\) >= 2"),
    "empty": (lambda x, y: (x, y[:0]), r"y.size\(0\) >= 2"),
    "one tensor twice": (lambda x, y: (x, x), "`y` is the same as `x`"),
}


@pytest.mark.parametrize("case", MISMATCHES)
@pytest.mark.slow
def test_a_mismatch_is_an_error_in_runtime_and_else_a_further_variant(sticky, case):
    change, message = MISMATCHES[case]
    fitting = x_of(6, 20), x_of(6, 20)
    other = change(*fitting)
    sticky.wrap(scaled_sums, "compile")(*fitting)
    cached = sticky.wrap(scaled_sums, "runtime")
    cached(*fitting)
    with pytest.raises(errors.ArtifactMismatchError, match=message):
        cached(*other)
    assert torch.equal(sticky.wrap(scaled_sums, "auto")(*other), scaled_sums(*other))
    sticky.set_mode("runtime")
    for args in other, fitting, other:
        assert torch.equal(cached(*args), scaled_sums(*args))
    assert sticky.builds == len(sticky.variants()) == 2


def test_an_alignment_that_the_function_tests_gets_its_own_variant(sticky):
    def fn(x):
        return double(x) + (x.data_ptr() % 16 == 0)

    cached, memory = sticky.wrap(fn, "auto"), x_of(40)
    for start in 1, 0, 5, 4, 1, 0:
        assert torch.equal(cached(memory[start:][:8]), fn(memory[start:][:8]))
    assert sticky.builds == 2


def test_sizes_that_must_be_equal(sticky):
    cached = sticky.wrap(lambda x, y: double(x) + y, "auto")
    for y in x_of(6), x_of(1):
        assert torch.equal(cached(torch.ones(6), y), y.expand(6) + 2)
    sticky.set_mode("runtime")
    with pytest.raises(errors.ArtifactMismatchError, match="`y` has the shape"):
        cached(x_of(6), x_of(7))


def test_zeros_and_nans_are_told_apart_and_found_again(sticky):
    cached = sticky.wrap(lambda x, value: torch.full_like(x, value), "auto")
    for value in (0.0, -0.0, float("nan"), 0.0, float("nan")):
        assert repr(cached(x_of(2), value)[0].item()) == repr(value)
    assert sticky.builds == 3


def test_autocast_gets_its_own_variant(sticky):
    cached, x = sticky.wrap(lambda x: x @ x, "auto"), x_of(4, 4)
    assert cached(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert cached(x).dtype == torch.bfloat16


class Layer(torch.nn.Module):
    bonus = 0

    def __init__(self, shift=1):
        super().__init__()
        self.inner, self.shift = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(1.0)), shift
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        deployed.increment(self.count)
        return double(self.inner(x)) + self.shift + self.bonus


@pytest.mark.long
def test_a_modules_weights_are_inputs_and_its_attributes_are_constants(sticky, monkeypatch):
    original, x = Layer.forward, x_of(3, 4)
    monkeypatch.setattr(Layer, "forward", sticky.wrap(original, "auto"))
    first, second = Layer().eval(), Layer().eval()
    changes = [
        lambda: None,
        lambda: first.load_state_dict(second.state_dict()),
        lambda: setattr(first.inner[0], "bias", torch.nn.Parameter(x_of(4))),
        lambda: setattr(first, "shift", 5),
        lambda: first.inner.train(),
        lambda: monkeypatch.setattr(Layer, "bonus", 7),
        lambda: first.inner.register_forward_hook(lambda module, args, out: out + 1),
    ]
    builds = []
    with torch.no_grad():
        for change in changes:
            change()
            for layer in first, second:
                count = layer.count.item()
                assert torch.equal(layer(x), original(layer, x))
                assert layer.count == count + 2
            builds.append(sticky.builds)
    assert builds == [1, 1, 1, 2, 3, 5, 6]


@pytest.mark.slow
def test_every_assignment_inside_a_module_is_noticed(sticky):
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: int = 1

    def make_shift():
        amount = 0

        def change():
            nonlocal amount
            amount += 1

        return (lambda x: x + amount), change

    class Nested(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lists, self.table, self.settings = [[1], [2]], {"a": 1}, Settings()
            self.many = [[0] * 40 for _ in range(20)]
            self.weight, self.inner = torch.nn.Parameter(x_of(3)), torch.nn.Sequential(torch.nn.ReLU())

        def forward(self, x):
            total = sum(self.lists[0]) + self.table.get("a", 9) + getattr(self.weight, "extra", 0)
            total += sum(self.many[-1])
            return self.shift(self.inner(x) * self.weight * self.settings.gain + total)

    module, x = Nested().requires_grad_(False), x_of(3)
    module.shift, change_shift = make_shift()
    cached = sticky.wrap(module, "auto")
    changes = [
        lambda: None,
        lambda: module.lists[0].append(module.lists[1].pop()),
        lambda: module.table.update(b=module.table.pop("a")),
        lambda: setattr(module.settings, "gain", 2),
        lambda: setattr(module.weight, "extra", 2),
        lambda: setattr(module.weight, "data", x_of(3, dtype=torch.float64)),
        lambda: setattr(module.inner[0], "__class__", torch.nn.Tanh),
        change_shift,
        lambda: module.many[-1].__setitem__(39, 3),
        lambda: module.many[-1].append(1),
    ]
    for change in changes:
        change()
        for _ in range(3):
            torch.testing.assert_close(cached(x), module(x), rtol=0, atol=0)


def test_a_module_and_its_weights_are_not_kept_alive(sticky):
    cached = sticky.wrap(lambda module, x: module(x), "compile")
    cached(torch.nn.Linear(4, 4), x_of(3, 4))
    cached(module := torch.nn.Linear(4, 4), x_of(3, 4))
    weight = weakref.ref(module.weight)
    del module
    assert weight() is None


def test_gradients_are_refused(sticky):
    layer = Layer().eval()
    layer.forward = sticky.wrap(layer.forward, "auto")
    with pytest.raises(errors.UncacheableError, match="`x` requires grad"):
        layer(x_of(3, 4).requires_grad_())
    out = layer(x_of(3, 4))
    with pytest.raises(errors.UncacheableError, match=r"inner\.0\.weight` requires grad"):
        out.sum().backward()
    with pytest.raises(errors.UncacheableError, match=r"inner\.0\.weight` requires grad"):
        tth.sticky_cache("writes", sticky.directory)(lambda x: x.copy_(layer.inner(x)))(x_of(3, 4))
    with torch.no_grad():
        assert not layer(x_of(3, 4).requires_grad_()).requires_grad
    with torch.inference_mode():
        assert not layer(x_of(3, 4)).requires_grad
    assert sticky.builds == 2


def test_tensors_in_globals_and_closures_are_inputs(sticky, monkeypatch):
    bias = x_of(4)
    bias.gain = 3

    def fn(x):
        return double(MODEL(x)) + bias * bias.gain

    cached, x = sticky.wrap(fn, "auto"), x_of(3, 4)
    assert torch.equal(cached(x), fn(x))
    bias.add_(1)
    monkeypatch.setattr(sys.modules[__name__], "MODEL", torch.nn.Linear(4, 4).requires_grad_(False))
    assert torch.equal(cached(x), fn(x))
    assert sticky.builds == 1
    bias.gain = 4
    assert torch.equal(cached(x), fn(x))


@pytest.mark.slow
def test_globals_closures_and_the_environment_are_looked_at_on_each_call(sticky, monkeypatch):
    extra, table, settings = 0, np.zeros(2), types.SimpleNamespace(sign=1)

    def fn(x):
        y = x * SCALE + OPTIONS["shift"] + extra + float(table[0]) + int(os.getenv("TEST_SHIFT", "0"))
        return torch.cond(x[0] > 0, by_step, by_step, (y * settings.sign,))

    cached, x = sticky.wrap(fn, "auto"), x_of(3)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setitem(globals(), "STEP", 3),
        lambda: monkeypatch.setitem(OPTIONS, "shift", 9),
        lambda: monkeypatch.setenv("TEST_SHIFT", "4"),
        lambda: table.fill(5),
        lambda: setattr(settings, "sign", -1),
    ]
    for change in changes:
        change()
        assert torch.equal(cached(x), fn(x))
    extra = 1
    assert torch.equal(cached(x), fn(x))
    monkeypatch.setitem(globals(), "SCALE", 4)
    with pytest.raises(errors.StaleArtifactError, match=r"stale: `global.SCALE` is 4, but was 3"):
        sticky.wrap(fn, "runtime")(x)


def by_step(x):
    return x + STEP


def test_a_value_that_the_function_fills_in_is_filled_in_and_still_checked(sticky):
    class Lazy(torch.nn.Module):
        def __init__(self, scale=None):
            super().__init__()
            self.scale, self.options = scale, {"shift": 0}

        def forward(self, x):
            self.scale = self.scale or 2
            return double(x) * self.scale + self.options.setdefault("eps", 0) + self.options["shift"] + is_exporting()

    x = x_of(3)
    for mode in "auto", "runtime":
        cached, module = sticky.wrap(Lazy.forward, mode), Lazy()
        assert [(cached(module, x) - x * 4).unique().item() for _ in range(3)] == [0, 1, 1]  # the first one is eager
        assert (module.scale, module.options, sticky.builds) == (2, {"shift": 0, "eps": 0}, 1)
    cached, module.options["shift"] = sticky.wrap(Lazy.forward, "auto"), 5
    assert torch.equal(cached(module, x), x * 4 + 6)


def normalizing(function):
    @functools.wraps(function)
    def wrapper(*args, extra=0, **kwargs):
        return function(*args, **kwargs) * (3 if kwargs.get("flag") else 1) + extra

    return wrapper


def test_a_decorator_sees_keywords_as_keywords(sticky):
    fn, x = normalizing(lambda x, flag=False: x + flag), x_of(3)
    assert torch.equal(sticky.wrap(fn, "auto")(x, flag=True, extra=2), (x + 1) * 3 + 2)


@functools.cache
def cached_scale():
    return SCALE


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: np.bool_(n), bool),
        (lambda n: collections.UserDict(a=n), lambda held: held["a"]),
        (lambda n: collections.ChainMap({"a": n}), lambda held: held["a"]),
        (lambda n: types.MappingProxyType({"a": n}), lambda held: held["a"]),
        (lambda n: set_variable(n), lambda held: held.get()),
        (lambda n: torch.distributions.AffineTransform(n, 1), lambda held: held(torch.ones(1))),
        (lambda n: enum_with(lambda self: n), lambda held: held.method()),
        (operator.itemgetter, lambda held: held([3, 4])),
        (lambda n: {"a": n}.get, lambda held: held("a")),
        (lambda n: with_attribute(lambda: 0, n), lambda held: held.gain),
        (lambda n: with_attribute(torch.ones(1), n), lambda held: held._gain),
        (lambda n: torch.distributions.Normal(float(n), 1.0, validate_args=False), lambda held: held.mean),
        (lambda n: torch.nn.Parameter(torch.ones(1), bool(n)), lambda held: held.requires_grad),
        (
            lambda n: torch.nn.Parameter(torch.ones(1)) if n else torch.ones(1),
            lambda held: isinstance(held, torch.nn.Parameter),
        ),
        (
            lambda n: torch.autocast("cpu", enabled=bool(n))(lambda: torch.ones(1, 1) @ torch.full((1, 1), 1.001)),
            lambda held: held()[0],
        ),
    ],
)
@pytest.mark.slow
def test_objects_of_libraries_are_looked_into(sticky, make, read):
    def fn(x, module):
        return x + read(module.held)

    cached, module, x = sticky.wrap(fn, "auto"), torch.nn.Module(), x_of(3)
    with torch.no_grad():
        for number in 0, 1:
            module.held = make(number)
            assert torch.equal(cached(x, module), fn(x, module))


def enum_with(function):
    class Kind(enum.Enum):
        ONLY = 1
        method = function

    return Kind.ONLY


def set_variable(value):
    variable = contextvars.ContextVar("variable")
    variable.set(value)
    return variable


def with_attribute(owner, value):
    owner.gain = owner._gain = value
    return owner


def test_grad_mode_counts_only_if_the_function_asks(sticky):
    cached, x = sticky.wrap(lambda x: x + torch.is_grad_enabled(), "auto"), x_of(3)
    assert torch.equal(cached(x), x + 1)
    with torch.no_grad():
        assert torch.equal(cached(x), x)


def test_a_warm_lru_cache_hides_no_global(sticky, monkeypatch):
    cached_scale()
    sticky.wrap(fn := lambda x: x * cached_scale(), "compile")(x_of(3))
    monkeypatch.setitem(globals(), "SCALE", 3)
    with pytest.raises(errors.StaleArtifactError, match="SCALE"):
        sticky.wrap(fn, "runtime")(x_of(3))


def set_block_shapes(args):
    args["src"].block_shape = args["dst"].block_shape = [args["ROWS"], TILE_COLUMNS]


TILE_COLUMNS = 32


@triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_block_shapes) for rows in (4, 16)], [])
@triton.jit
def hooked_kernel(src, dst, ROWS: tl.constexpr):
    tile_kernel(src, dst)


def test_an_autotuner_with_a_hook_a_recurrent_module_data_and_a_late_import(sticky, tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nSHIFT = torch.ones(32)")
    monkeypatch.syspath_prepend(tmp_path)
    recurrent = torch.nn.GRU(32, 32).requires_grad_(False)

    def fn(x):
        import imported_late

        out = torch.empty_like(x)
        descriptors = [TensorDescriptor.from_tensor(each, [1, 32]) for each in (x.data, out)]
        hooked_kernel[lambda meta: (triton.cdiv(x.shape[0], meta["ROWS"]), 1)](*descriptors)
        return collections.OrderedDict(out=recurrent(out + imported_late.SHIFT)[0], mode=Mode.FAST)

    result = sticky.wrap(fn, "compile")(x := x_of(5, 32))
    assert result.pop("mode") is Mode.FAST
    torch.testing.assert_close(result["out"], fn(x)["out"])


def test_a_heuristic_may_name_a_variable_that_was_never_assigned(sticky):
    def kernel_for(setting):
        if setting is not None:
            block = 2 * setting
        return triton.heuristics({"BLOCK": lambda args: 32 if setting is None else block})(double_kernel)

    kernel = kernel_for(None)

    def fn(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, x.numel())
        return out

    assert torch.equal(sticky.wrap(fn, "compile")(x := x_of(32)), x * 2)


class Mode(enum.Enum):
    FAST = 1


class Base(torch.nn.Module):
    def forward(self, x):
        return self.act(self.step(x))


class Plus(Base):
    def step(self, x):
        return x + 1


class Minus(Base):
    def step(self, x):
        return x - 1


def test_subclasses_and_instances_do_not_evict_each_other(sticky):
    modules, x = [Plus(), Minus(), Minus()], x_of(3)
    for module, act in zip(modules, (torch.relu, lambda x: x * 2, lambda x: x * 3), strict=True):
        module.act = act
    for mode in "compile", "runtime":
        cached = sticky.wrap(Base.forward, mode)
        assert all(torch.equal(cached(module, x), module(x)) for module in modules)


def test_a_directory_that_is_a_file_is_refused_before_the_build(sticky):
    (sticky.directory / "file").touch()
    sticky.set_mode("auto")
    with pytest.raises(errors.UncacheableError, match="no folder"):
        tth.sticky_cache("test", sticky.directory / "file")(double)(x_of(3))
    assert sticky.builds == 0


def test_the_garbage_collectors_callbacks_are_not_the_functions_code(sticky, monkeypatch):
    monkeypatch.setitem(globals(), "STEP", 0)
    gc.callbacks.append(callback := lambda *_: warms_up(1))
    try:
        sticky.wrap(lambda x: x + len([[] for _ in range(5000)]) + gc.collect(0) * 0, "compile")(x_of(3))
    finally:
        gc.callbacks.remove(callback)
    assert STEP > 0
    assert sticky.variants()[0]["places"] == [["", "gc"]]


def warms_up(x):
    global STEP
    STEP += 1
    return x * (STEP > 100)


def counts_steps(x):
    global STEP
    STEP += 1
    return x * STEP


def keeps_a_tensor(x):
    OPTIONS["last"] = x + 1
    return x


@functools.cache
def cold():
    return torch.ones(3)


@functools.cache
def hidden():
    return torch.ones(3)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x, _: counts_steps(x), None, "changes `global.STEP` on each call"),
        (lambda x, _: warms_up(x), None, "changes `global.STEP` on each call"),
        (lambda x, _: setattr(x, "data", x + 1), None, "assigns to a tensor's `.data`"),
        (lambda x, _: x + time.time(), None, "`time` of `time`"),
        (lambda x, _: x + (random.random() < 0.01), None, "draws from `random`"),
        (lambda x, _: x + (np.random.rand() < 0.01), None, "draws from `random`"),
        (lambda x, _: x + cold(), None, "`cold` keeps a tensor"),
        (lambda x, y: x + y.storage_offset(), torch.ones(3)[1:], "`y` has a `storage_offset`"),
        (lambda x, _: keeps_a_tensor(x), None, r"changes `global.OPTIONS\['last'\]`"),
        (lambda x, found: found.append(1), [], "changes `found`"),
        (lambda x, state: setattr(state, "h", state.h + x), types.SimpleNamespace(h=torch.ones(3)), "`state.h`"),
        (lambda x, _: x + hidden(), None, "lru_cache"),
        (lambda x, _: object(), None, "returns a object"),
        (lambda x, generator: x, torch.Generator(), "`generator` is a Generator"),
        (lambda x, y: x + y, torch.ones(3).to_sparse(), "`y` is .* sparse"),
        (lambda x, y: x + y, torch.ones(3, dtype=torch.cfloat).conj(), "`y` is .* conjugate"),
    ],
)
def test_what_no_artifact_can_stand_for_is_refused_and_leaves_no_trace(sticky, function, argument, message):
    hidden()
    before = STEP, dict(OPTIONS), repr(argument)
    with pytest.raises(errors.UncacheableError, match=message):
        sticky.wrap(function, "compile")(x_of(3), argument)
    assert before == (STEP, OPTIONS, repr(argument))
    assert not (sticky.folder.exists() or cold.cache_info().currsize)


def test_inside_another_cache_or_a_compiled_function(sticky):
    inner = tth.sticky_cache("inner", sticky.directory)(double)
    outer, x = sticky.wrap(lambda x: inner(x) + 1, "compile"), x_of(8)
    assert torch.equal(outer(x), x * 2 + 1)
    assert torch.equal(torch.compile(outer, backend="aot_eager", fullgraph=True)(x), x * 2 + 1)
    assert (sticky.builds, [each.name for each in sticky.directory.iterdir()]) == (1, ["test"])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_traces_the_function_itself(sticky, pre_dispatch):
    cached, x = sticky.wrap(double, "runtime"), x_of(8)
    assert torch.equal(make_fx(lambda x: cached(x), pre_dispatch=pre_dispatch)(x + 1)(x), x * 2)


def test_a_kernel_that_cannot_be_imported(sticky):
    def make(value):
        constant = tl.constexpr(value)

        @triton.autotune([triton.Config({"UNUSED": n}) for n in (1, 2)], [])
        @triton.jit
        def kernel(dst, UNUSED: tl.constexpr):
            tl.store(dst, constant)

        return lambda x: (kernel[(1,)](x), x)[1]

    sticky.wrap(make(3), "compile")(x_of(1))
    assert sticky.wrap(make(3), "runtime")(x_of(1)) == 3
    with pytest.raises(errors.StaleArtifactError, match="a Triton kernel, has changed"):
        sticky.wrap(make(4), "runtime")(x_of(1))


HELPERS = """
import triton, triton.language as tl
LIMIT = {limit}

@triton.jit
def addend():
    return {addend}

def helper(x):
    return x + {helper}  # {comment}

def unused():
    return {unused}
"""

PROGRAM = """
import torch, triton, triton.language as tl
from sticky_helpers import addend

@triton.autotune([triton.Config({{"BLOCK": block}}) for block in (4, {block})], [])
@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x) + addend())

@torch.library.triton_op("test_sticky::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x + {op}

def fn(x):
    import sticky_helpers
    y = x + {body}
    kernel[(1,)](y)
    return sticky_helpers.helper(torch.ops.test_sticky.op(y)) + sticky_helpers.LIMIT
"""


@pytest.mark.parametrize("edit", ["addend", "helper", "limit", "block", "op", "body", "comment", "unused"])
@pytest.mark.slow
def test_an_edit_makes_it_stale_unless_the_function_cannot_tell(sticky, tmp_path, monkeypatch, edit):
    values = dict.fromkeys(("addend", "helper", "limit", "op", "body", "comment", "unused"), 1) | {"block": 8}

    def load():
        monkeypatch.setitem(sys.modules, "sticky_helpers", helpers := load_source(HELPERS.format(**values), tmp_path))
        helpers.__name__ = "sticky_helpers"
        return load_source(PROGRAM.format(**values), tmp_path).fn

    assert sticky.wrap(load(), "compile")(torch.zeros(1)) == 5
    values[edit] *= 2
    if edit in ("comment", "unused"):
        assert sticky.wrap(load(), "runtime")(torch.zeros(1)) == 5
        return
    with pytest.raises(errors.StaleArtifactError, match="is stale"):
        sticky.wrap(fn := load(), "runtime")(torch.zeros(1))
    assert sticky.wrap(fn, "auto")(torch.zeros(1)) == 5 + (edit != "block")
    assert len(sticky.variants()) == len(list(sticky.folder.glob("*.pt2"))) == 2
    values[edit] //= 2  # a rollback
    assert sticky.wrap(load(), "runtime")(torch.zeros(1)) == 5


def test_the_stored_format(sticky):
    """What users have stored must still open. A change here needs a new version and a migration."""

    def fn(x, options):
        return {"sums": deployed.increment(x)[: SCALE * options.gain], "rows": x.shape[0]}

    sticky.wrap(fn, "compile")(x_of(8), types.SimpleNamespace(gain=2, names=["a"]))
    manifest = json.loads((sticky.folder / "manifest.json").read_text())
    (variant,) = manifest.pop("variants")
    for field in "environment", "sources", "artifact":
        variant[field] = list(variant[field])
    lines = [json.dumps(manifest), *(f"{name}: {json.dumps(value)}" for name, value in variant.items())]
    expecttest.assert_expected_inline(
        re.sub(r'"s\d+"', '"s"', "\n".join(lines)),
        """\
{"format": "torch_triton_hop.sticky_cache", "version": 1}
function: "test_the_stored_format.<locals>.fn"
device: "cpu"
environment: ["torch", "Triton", "Python"]
places: [["", "deployed"], ["", "SCALE"], ["deployed", "increment"], ["deployed", "increment_kernel"], ["deployed", "triton"]]
sees_autograd: false
sources: ["<function>", "deployed.increment", "deployed.increment_kernel"]
facts: {"<default dtype, device and autocast>": "(torch.float32,)", "x": "a float32 tensor of rank 1 on cpu", "options": "a SimpleNamespace", "options.gain": "2", "options.names": "a list of 1", "options.names[0]": "'a'", "options.__class__": "the class types.SimpleNamespace", "<function>": "the function test_the_stored_format.<locals>.fn", "global.deployed": "the module deployed", "global.SCALE": "2", "deployed.increment": "the function increment", "deployed.increment_kernel": "a Triton kernel", "deployed.triton": "the module triton"}
afterwards: {}
tallies: []
sizes: {"layouts": {"x": [["s"], [1]]}, "conditions": [["GreaterThan", "s", 2], ["GreaterThan", "s", 4]], "residues": {}, "blanks": []}
mutated: [0]
results: {"dict": [{"tuple": [{"constant": "sums"}, {"view": 0, "layout": {"tuple": [{"constant": {"torch_dtype": "float32"}}, {"tuple": [{"constant": 4}]}, {"tuple": [{"constant": 1}]}, {"constant": 0}]}}]}, {"tuple": [{"constant": "rows"}, {"number": 0}]}]}
artifact: ["kind", "size", "sha256"]""",
    )


def edit_manifest(change):
    def edit(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit


def edit_file(pattern, change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.glob(pattern)]


Damaged, Foreign = errors.DamagedArtifactError, errors.ForeignArtifactError
FAULTS = {
    "truncated": (edit_file("*.pt2", lambda data: data[:-9]), Damaged, "is truncated"),
    "altered": (edit_file("*.pt2", lambda data: data[::-1]), Damaged, "is damaged"),
    "missing": (lambda folder: next(folder.glob("*.pt2")).unlink(), Damaged, "is missing"),
    "truncated manifest": (edit_file("*.json", lambda data: data[:99]), Damaged, "truncated or damaged manifest"),
    "path": (edit_manifest(lambda m: m["variants"][0]["artifact"].update(sha256="../x")), Damaged, "damaged manifest"),
    "operator": (
        edit_manifest(lambda m: m["variants"][0]["sizes"].update(conditions=[["eval", 1]])),
        Damaged,
        "damaged",
    ),
    "field": (edit_manifest(lambda m: m["variants"][0].update(facts=None)), Damaged, "damaged manifest"),
    "other manifest": (edit_file("*.json", lambda data: b"[]"), Foreign, "is foreign"),
    "format": (edit_manifest(lambda m: m.update(version=2)), Foreign, "foreign: its format version is 2"),
    "function": (edit_manifest(lambda m: m["variants"][0].update(function="g")), Foreign, "built for `g`"),
    **{
        name: (
            edit_manifest(lambda m, name=name: m["variants"][0]["environment"].update({name: "0.1"})),
            Foreign,
            f"{name} 0.1",
        )
        for name in ("torch", "Triton", "Python", "GPU")
    },
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_is_named_in_runtime_and_fixed_in_auto(sticky, fault):
    spoil, error, message = FAULTS[fault]
    sticky.wrap(double, "compile")(x := x_of(8))
    spoil(sticky.folder)
    with pytest.raises(error, match=message):
        sticky.wrap(double, "runtime")(x)
    for mode in "auto", "runtime":
        assert torch.equal(sticky.wrap(double, mode)(x), x * 2)


@pytest.mark.parametrize("name", ["..", ".", "../out", "/tmp/out", "a/../../b", "~", "a\0b", "é\\\n", "%2E.", "\ud800"])
def test_a_name_is_one_folder_in_the_directory(tmp_path, name):
    folder = store.CacheFolder(tmp_path, name).folder
    folder.mkdir()
    assert folder.resolve().parent == tmp_path.resolve()
    assert folder != store.CacheFolder(tmp_path, "..").folder or name == ".."


@pytest.mark.parametrize("name", ["", None, double, "x" * 256, "é" * 43])
def test_a_name_that_cannot_be_a_folder_is_refused_at_once(name):
    with pytest.raises(errors.UncacheableError, match="name of a sticky cache"):
        tth.sticky_cache(name)


def test_the_default_folder_is_the_users_own(sticky, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sticky.set_mode("compile")
    tth.sticky_cache("mine")(double)(x_of(4))
    home = tmp_path / "cache" / "torch_triton_hop" / "sticky"
    assert (home / "mine" / "manifest.json").exists()
    assert home.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.default_directory() == tmp_path / ".cache" / "torch_triton_hop" / "sticky"


def smooth(x: torch.Tensor) -> torch.Tensor:
    stencil_kernel[(1,)](x, out := torch.empty_like(x))
    return out


torch.library.triton_op("sticky::smooth", smooth, mutates_args=())


@pytest.mark.parametrize("function", [smooth, lambda x: torch.ops.sticky.smooth(x)], ids=["bare", "in an op"])
def test_a_kernel_may_step_back_from_a_view_into_its_storage(sticky, function):
    x = x_of(32)[4:12]
    assert torch.equal(sticky.wrap(function, "compile")(x), smooth(x))


@triton.jit
def next_row_kernel(row, out, stride):
    tl.store(out + tl.arange(0, 8), tl.load(row + stride + tl.arange(0, 8)))


def test_a_kernel_may_step_past_the_end_of_a_view(sticky):
    def row_after(row):
        next_row_kernel[(1,)](row, out := row.new_empty(8), row.stride(0))
        return out

    x = x_of(32).view(4, 8)
    assert torch.equal(sticky.wrap(row_after, "compile")(x[:1]), x[1])
