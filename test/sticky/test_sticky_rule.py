"""What a sticky cache follows beyond plain data, and what it refuses by name."""

import array
import contextlib
import ctypes
import datetime
import functools
import itertools
import json
import logging
import os
import pathlib
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.attention
import triton
import triton.language as tl
from support import double, numbers

from torch_triton_hop.errors import UncacheableError

pytestmark = pytest.mark.usefixtures("plugin")


HERE, LOG = pathlib.Path(__file__), logging.getLogger("sticky_rule")
GAIN = tl.constexpr(2.0)
BIAS = torch.ones(1)


@functools.cache
def from_a_file():
    with open(__file__) as file:
        return len(file.read())


def swallowing():
    try:
        return len(HERE.read_text())
    except Exception:
        return 0


def holding(held, read):
    return lambda: read(held)


def count(state):
    state.calls += 1


HIDDEN = {
    "`open`": lambda: json.load(open(__file__)),  # noqa: SIM115
    "`read_text` of `pathlib": swallowing,
    "`exists` of": lambda: os.path.exists("flag"),
    "`open` below": from_a_file,
    "`load` of `numpy": lambda: np.load("table.npy"),
    "`load` of `torch": lambda: torch.load("table.pt"),
    "`getpid`": lambda: os.getpid(),
    "`now` of `datetime`": lambda: datetime.datetime.now().year,
    "`urandom` of `os`": lambda: random.Random().random() < 2,
    "urandom` of `os": lambda: np.random.default_rng().random() < 2,
    "`urandom`": lambda: random.SystemRandom().randint(1, 1),
    "`print`": lambda: print("step"),
    "a logger": lambda: LOG.warning("step"),
    "`manual_seed`": lambda: torch.manual_seed(0),
    "`initial_seed`": lambda: torch.initial_seed(),
    "`set_num_threads`": lambda: torch.set_num_threads(1),
    "`benchmark`": lambda: setattr_benchmark(),
    "`enabled`": lambda: torch.backends.mkldnn.enabled,
    "`default_fp_fusion`": lambda: triton.knobs.language.default_fp_fusion,
    "`expandvars`": lambda: os.path.expandvars("$HOME"),
    "`torch.set_grad_enabled`": lambda: torch.set_grad_enabled(True),
    "a poly1d": holding(np.poly1d([1, 2]), lambda held: held(1)),
    "a cycle": functools.partial(next, itertools.cycle([1])),
    "a builtin_function": functools.partial(os.getcwd),
    "`is_set`": holding(threading.Event(), lambda held: held.is_set()),
    "`qsize`": holding(queue.Queue(), lambda held: held.qsize()),
    "a c_int": holding(ctypes.c_int(1), lambda held: held.value),
    "a array": holding([array.array("i", [1])], lambda held: held[0][0]),
    "a count": holding(itertools.count(), lambda held: next(held) * 0),
    "a ReferenceType": holding(weakref.ref(LOG), lambda held: held().level),
    "calls` on each call": holding(types.SimpleNamespace(calls=0), count),
}


def setattr_benchmark():
    torch.backends.cudnn.benchmark = True


@pytest.mark.parametrize("named", HIDDEN)
def test_hidden_state_and_effects_are_refused(sticky, named, capsys):
    from_a_file()
    use = HIDDEN[named]
    with pytest.raises(UncacheableError, match=named):
        sticky.wrap(lambda x: (use(), x + 1)[1], "auto")(torch.ones(2))
    assert not (sticky.folder.exists() or capsys.readouterr().out or torch.backends.cudnn.benchmark)


def test_an_object_that_is_not_named_a_lock_and_a_quiet_logger_do_no_harm(sticky):
    state = types.SimpleNamespace(lock=threading.Lock(), event=threading.Event(), gain=3)

    def fn(x):
        LOG.debug("step")
        with state.lock:
            return x * state.gain * torch.is_floating_point(x) * (not torch.is_autocast_enabled())

    assert sticky.wrap(fn, "auto")(torch.ones(1)).item() == 3


SETTINGS = {
    "attribute": (lambda: torch.backends.cuda.matmul.allow_tf32, torch._C._set_cublas_allow_tf32),
    "property": (lambda: torch.backends.cudnn.deterministic, torch._C._set_cudnn_deterministic),
    "function": (lambda: torch.are_deterministic_algorithms_enabled(), torch._C._set_deterministic_algorithms),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_of_torch_is_compared_on_each_call(sticky, kind):
    read, assign = SETTINGS[kind]
    for mode in "auto", "runtime":
        cached = sticky.wrap(lambda x: x * 2 + read(), mode)
        for value in False, True, False:
            assign(value)
            assert cached(torch.ones(1)).item() == 2 + value
    assert sticky.builds == 2


@triton.jit
def gain_kernel(x, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x) * GAIN + BLOCK)


def test_a_kernels_globals_and_configs_are_compared_on_each_call(sticky, device, monkeypatch):
    kernel = triton.autotune([triton.Config({"BLOCK": 1})], [])(gain_kernel)

    def fn(x):
        kernel[(1,)](y := x * 1)
        return y

    cached, x = sticky.wrap(fn, "auto"), torch.ones(1, device=device)
    assert [cached(x).item(), cached(x).item()] == [3, 3]
    monkeypatch.setitem(globals(), "GAIN", tl.constexpr(5.0))
    assert cached(x).item() == 6
    kernel.configs[0].kwargs["BLOCK"] = 2
    assert cached(x).item() == 7


def in_a_message(n):
    LOG.debug(f"{n} rows")
    return 1


def by_case(n):
    match n:
        case int():
            return 1
    return 0


@pytest.mark.parametrize(
    ("ask", "builds"),
    [
        (lambda n: isinstance(n, int) + isinstance(n / 2, float | str) + isinstance(n, list), 1),
        (lambda n: type(n) is int, 1),
        (lambda n: n.__class__ is int, 2),
        (lambda n: np.isscalar(n) + (n in {4, 8}), 2),
        (by_case, 2),
        (lambda n: len(f"{n}") + len(f"{n:03}") + len(str(n)), 2),
        (in_a_message, 1),
    ],
)
def test_a_size_is_an_integer(sticky, ask, builds):
    cached = sticky.wrap(lambda x: x * ask(x.shape[0]), "auto")
    assert [cached(torch.ones(n))[0].item() for n in (4, 12)] == [ask(4), ask(12)]
    assert sticky.builds == builds and "isinstance" not in globals()


def test_a_returned_view_is_one_of_the_argument(sticky, device):
    def fn(x):
        double(x, x)
        return x[1:-1], x.view(torch.int32)[-1:]

    cached = sticky.wrap(fn, "auto")
    for n in 6, 9:
        pool = torch.ones(n + 4, device=device)
        middle, last = cached(pool[4:])
        middle.fill_(7), last.zero_()
        assert pool.tolist() == [1] * 4 + [2] + [7] * (n - 2) + [0]
    assert sticky.builds == 1


def test_the_stride_of_a_single_row_counts_if_the_code_reads_strides(sticky):
    rows = [torch.ones(2, width)[:1, :4] for width in (4, 8)]
    cached = sticky.wrap(lambda x: x * x.stride(0), "auto")
    assert [cached(each)[0, 0].item() for each in rows] == [4, 8]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x, x)


def test_the_real_tensors_stay_where_they_are_during_a_build(sticky, device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", numbers(device, 4))
            self.steps = [torch.zeros((), device=device)]

        def forward(self, x):
            self.state += 1
            self.steps[0].data += 1
            return torch.cond(x.sum() > 0, lambda y: y * self.state, lambda y: y - self.state, (x,)) + Doubling.apply(
                self.state
            )

    model, twin, seen, done = Model(), Model(), set(), threading.Event()
    twin.load_state_dict(model.state_dict())

    def serve():
        while not done.wait(0.001):
            seen.update(type(each) for each in (model.state, *model.steps))

    (thread := threading.Thread(target=serve)).start()
    try:
        result = sticky.wrap(Model.forward, "auto")(model, x := numbers(device, 4))
    finally:
        done.set(), thread.join()
    assert seen == {torch.Tensor} and torch.equal(result, twin(x))
    assert torch.equal(model.state, twin.state) and model.steps[0].item() == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x, weight: weight.requires_grad_(False), "`requires_grad_`"),
        (lambda x, weight: setattr(weight, "grad", x * 2), "`grad`"),
        (lambda x, weight: x.unsqueeze_(0), "`unsqueeze_`"),
        (lambda x, weight: setattr(x, "scale", 2), "sets `scale`"),
        (lambda x, weight: (y := x + 1, setattr(y, "scale", 2)), "sets `scale`"),
        (lambda x, weight: (x + 1).requires_grad_(), "makes require grad"),
        (lambda x, weight: x.as_strided((2,), (1,), 0), "`storage_offset`"),
    ],
)
def test_a_change_to_a_tensor_object_is_refused(sticky, change, named):
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad(), pytest.raises(UncacheableError, match=named):
        sticky.wrap(lambda x: change(x, weight), "auto")(torch.ones(6)[2:])


def test_a_fake_is_a_plain_tensor(sticky):
    held = torch.ones(1)
    cached = sticky.wrap(lambda x: x * (type(x + 1) is torch.Tensor is type(held)) * isinstance(int, type), "auto")
    assert cached(torch.ones(1)).item() == 1


def test_the_settings_of_a_held_context_count(sticky):
    held = types.SimpleNamespace(backend=torch.nn.attention.SDPBackend.MATH, dtype=np.dtype("f4"))

    def fn(x):
        with held.context, torch.nn.attention.sdpa_kernel(held.backend):
            return x @ x * held.dtype.itemsize * (torch.backends.cudnn.is_available() in (False, True))

    cached = sticky.wrap(fn, "auto")
    for dtype in torch.bfloat16, torch.float16:
        held.context = torch.autocast("cpu", dtype)
        assert cached(torch.ones(2, 2)).dtype == dtype


def test_the_state_of_a_library_object_that_is_filled_in_counts(sticky):
    held = types.SimpleNamespace(dtype=None)

    def fn(x):
        held.dtype = np.dtype("U1") if held.dtype is None else held.dtype
        return x * held.dtype.itemsize

    cached = sticky.wrap(fn, "auto")
    assert ([cached(torch.ones(1)).item() for _ in range(2)], sticky.builds) == ([4, 4], 1)
    held.dtype = np.dtype("U2")
    assert (cached(torch.ones(1)).item(), sticky.builds) == (8, 2)


def test_a_context_manager_in_the_place_of_another_decorator_counts(sticky):
    @contextlib.contextmanager
    def in_bfloat16():
        with torch.autocast("cpu", torch.bfloat16):
            yield

    def square(x):
        return x @ x

    cached = sticky.wrap(lambda x: decorated(x), "auto")
    for decorator in torch.no_grad(), in_bfloat16():
        decorated = decorator(square)
        assert cached(torch.ones(2, 2)).dtype == decorated(torch.ones(2, 2)).dtype


def test_the_attributes_of_a_context_decorator_count(sticky):
    class Cast(contextlib.ContextDecorator):
        def __init__(self, dtype):
            self.dtype = dtype

        def __enter__(self):
            self.autocast = torch.autocast("cpu", self.dtype).__enter__()

        def __exit__(self, *error):
            self.autocast.__exit__(*error)

    cached = sticky.wrap(lambda x: decorated(x), "auto")
    for dtype in torch.bfloat16, torch.float16:
        decorated = Cast(dtype)(lambda x: x @ x)
        assert [cached(torch.ones(2, 2)).dtype for _ in range(2)] == [dtype] * 2
    assert sticky.builds == 2


def test_a_change_of_the_default_dtype_is_refused(sticky):
    def fn(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x + torch.ones(1)
        finally:
            torch.set_default_dtype(torch.float32)

    with pytest.raises(UncacheableError, match="set_default_dtype"):
        sticky.wrap(fn, "auto")(torch.ones(1))
    assert torch.get_default_dtype() is torch.float32


def test_a_generator_with_a_seed_only_computes(sticky):
    def fn(x):
        x = x * int(np.random.RandomState(0).randint(2, 9))
        return x * random.Random(0).randint(2, 9) * int(np.random.default_rng(0).integers(2, 9))

    assert torch.equal(sticky.wrap(fn, "auto")(x := torch.ones(2)), fn(x))


def seeded_late(make):
    generator = make()
    generator.seed(0)
    return generator.random()


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState])
def test_a_generator_may_get_its_seed_later(sticky, make):
    assert sticky.wrap(lambda x: x * seeded_late(make), "auto")(x := torch.ones(1)) == x * seeded_late(make)


def drawn_before_its_seed():
    generator = random.Random()
    drawn = generator.random()
    generator.seed(0)
    return drawn


def seed_taken_away():
    generator = np.random.RandomState(0)
    generator.seed()
    return generator.rand()


UNSEEDED = {
    "RandomState": lambda: np.random.RandomState().rand(),
    "a seed of None": lambda seed=None: np.random.RandomState(seed).rand(),
    "beside a seeded one": lambda: np.random.RandomState(0).rand() * np.random.default_rng().random(),
    "beside the name seed": lambda: (random.Random(0).seed(1), random.Random().random())[1],
    "drawn before its seed": drawn_before_its_seed,
    "seed taken away": seed_taken_away,
}


@pytest.mark.parametrize("draw", UNSEEDED.values(), ids=UNSEEDED)
def test_a_generator_without_a_seed_is_refused_though_two_traces_agree(sticky, draw):
    with pytest.raises(UncacheableError, match=r"(?s)`urandom` of `os`.*test_sticky_rule.py"):
        sticky.wrap(lambda x: x + float(draw() < 2), "auto")(torch.ones(2))


def test_a_slot_that_is_assigned_later_is_noticed(sticky):
    class Options:
        __slots__ = ("gain",)

    module, x = torch.nn.Module(), torch.ones(1)
    module.options = Options()
    cached = sticky.wrap(lambda module, x: x * getattr(module.options, "gain", 1), "auto")
    assert [cached(module, x).item(), cached(module, x).item()] == [1, 1]
    module.options.gain = 3
    assert cached(module, x).item() == 3


def test_an_argument_may_also_be_a_global(sticky):
    cached = sticky.wrap(lambda x: x + BIAS + (x is BIAS), "auto")
    assert [cached(BIAS).item(), cached(torch.ones(1)).item()] == [3, 2]


def test_a_refused_build_restores_classes_slots_cells_and_attributes_of_tensors(sticky):
    class Options:
        __slots__ = ("gain", "shift")
        limit = 1

    options, weight, calls = Options(), torch.ones(1), 0
    options.gain = 1

    def fn(x):
        nonlocal calls
        calls += 1
        options.gain = options.shift = Options.limit = Options.extra = weight.note = 2
        return x

    with pytest.raises(UncacheableError, match="calls` on each call"):
        sticky.wrap(fn, "auto")(torch.ones(1))
    assert (calls, options.gain, Options.limit) == (0, 1, 1)
    assert not (hasattr(options, "shift") or hasattr(Options, "extra") or hasattr(weight, "note"))


def test_the_text_of_a_size_counts_unless_it_is_a_message(sticky):
    class Notes:
        def info(self, text):
            self.length = len(text)

    def noting(x):
        notes = Notes()
        notes.info(f"{x.shape[0]}")
        return x * notes.length

    def logging_only(x):
        LOG.debug(f"{x.shape[0]}")
        return x * 2

    for fn, builds in (noting, 2), (logging_only, 3):
        cached = sticky.wrap(fn, "auto")
        for x in torch.ones(5), torch.ones(1000):
            assert torch.equal(cached(x), fn(x))
        assert sticky.builds == builds
