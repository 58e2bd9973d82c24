"""`fast_launch`, on the GPU or its mock. `launches` lists those that went through Triton instead."""

import collections
import contextvars
import copy
import ctypes
import enum
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_gpu import fail_call
from support import Recorder, double_kernel, legacy_kernel, load_source, numbers, run_python, tile_kernel
from torch.fx.experimental.proxy_tensor import make_fx
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import NotAKernelError
from torch_triton_hop.ops.hop import mutation
from torch_triton_hop.runtime.launcher import dispatch_cache, extension

pytestmark = pytest.mark.usefixtures("plugin")


Pair = collections.namedtuple("Pair", "first second")
Level = enum.IntEnum("Level", "LOW HIGH")


def fast(kernel, **options):
    return tth.fast_launch(triton.jit(kernel.fn, **options))


@triton.jit
def store_kernel(out, number):
    tl.store(out, number)


@triton.jit
def add_block_kernel(out, n, BLOCK: tl.constexpr):
    tl.store(out, tl.load(out) + BLOCK + n * 0)


@triton.jit
def negate(x):
    return -x


def tuned(*blocks, below=lambda kernel: kernel, hook=None, **options):
    """The last block wins."""
    timings = iter(range(10**6, 0, -1))
    configs = [triton.Config({"BLOCK": block}, pre_hook=hook) for block in blocks]
    options = {"key": ["n"], "do_bench": lambda launch, quantiles: [next(timings)], **options}
    return triton.autotune(configs, **options)(below(triton.jit(add_block_kernel.fn)))


def test_every_kind_of_argument(device, launches):
    @tth.fast_launch
    @triton.jit
    def kernel(out, x, ints, pair, flag, real, wide: tl.float64, nothing, F, N: tl.constexpr, T: tl.constexpr, last=7):
        total = tl.load(x).to(T) + ints[0] + ints[1][0] + tl.load(pair.first) + pair.second + flag + real + wide
        tl.store(out, F(total + last + (100 if N == "abc" else 0) + (1000 if nothing is None else 0)))

    for step in (2, 3, 5):
        out, x = torch.zeros(1, dtype=torch.float64, device=device), torch.nn.Parameter(numbers(device, 4))
        args = x, (step, (2**40 + step,)), Pair(x[2:], Level.HIGH), True, np.float64(step / 2), 0.25, None, negate
        kernel[(1,)](out, *args, T=tl.dtype("fp64"), N="".join("abc"), num_warps=2)
        assert -out.item() == x[0].item() + x[2].item() + 2**40 + 2.5 * step + 1110.25
    assert len(launches) == 1


def test_reinterpreted_tensors_and_subclasses(device, launches):
    class Shifted(torch.Tensor):
        def data_ptr(self):
            return super().data_ptr() + 16

    kernel = fast(store_kernel)
    for number in (2, 3):
        x, y = torch.zeros(8, dtype=torch.int32, device=device), torch.zeros(8, device=device)
        kernel[(1,)](triton.reinterpret(x, tl.float32), number)
        kernel[(1,)](y.as_subclass(Shifted), number)
        assert (x.view(torch.float32)[0].item(), y[4].item(), y[0].item()) == (number, number, 0)
    assert len(launches) == 2


def test_descriptors_follow_addresses_shapes_and_block_shapes(device, launches):
    kernel = fast(tile_kernel)
    for block in ([16, 32], [8, 64]) * 2:
        for shape in (20, 36), (33, 128):
            x, grid = numbers(device, *shape), (triton.cdiv(shape[0], block[0]), triton.cdiv(shape[1], block[1]))
            out = torch.empty_like(x)
            kernel[grid](TensorDescriptor.from_tensor(x, block), TensorDescriptor.from_tensor(out, block))
            assert torch.equal(out, x * 2)
    assert len(launches) == 2


def test_triton_3_2_descriptors(device, launches, legacy_tma):
    kernel = fast(legacy_kernel)
    for size in (64, 96):
        x, out = numbers(device, size), torch.zeros(size, device=device)
        kernel[(size // 32,)](
            *(tth.create_1d_tma_descriptor(t.data_ptr(), size, 32, 4) for t in (x, out)), 32, tl.float32
        )
        assert torch.equal(out, x * 2)
    assert len(launches) == 1


def test_scratch_memory_comes_from_the_allocator(device, launches):
    @tth.fast_launch
    @triton.jit
    def kernel(x, n):
        described = tl.make_tensor_descriptor(x, [n], [1], [32])
        described.store([tl.program_id(0) * 32], described.load([tl.program_id(0) * 32]) + 1)

    def run():
        triton.set_allocator(lambda *asked: requests.append(asked[:2]) or torch.empty(asked[0], device=device))
        for blocks in (2, 3):
            kernel[(blocks,)](x, 96)

    requests, x = [], torch.zeros(96, device=device)
    contextvars.copy_context().run(run)
    assert (x[::32].tolist(), requests[-1], len(launches)) == ([2, 2, 1], (3 * 128, 128), 1)


@pytest.mark.parametrize("options", [{}, {"do_not_specialize": [1], "do_not_specialize_on_alignment": [0]}], ids=str)
def test_the_binary_is_tritons(device, launches, options):
    plain = triton.jit(store_kernel.fn, **options)
    kernel, memory = tth.fast_launch(plain), torch.zeros(16, dtype=torch.float64, device=device)
    edges = st.sampled_from([0, 16, 2**31, -(2**31), 2**63])
    integers = st.builds(lambda edge, step: edge + step, edges, st.sampled_from([-1, 0, 1]))

    @settings(max_examples=150)
    @given(st.integers(0, 2), st.one_of(integers, st.booleans(), st.sampled_from([0.0, 1.0])), st.booleans())
    def check(start, number, by_keyword):
        args, kwargs = ((), {"number": number}) if by_keyword else ((number,), {})
        expected = plain[(1,)](memory[start:], *args, **kwargs), memory[start].item()
        for _ in range(2):
            memory.fill_(-5)
            count = len(launches)
            assert (kernel[(1,)](memory[start:], *args, **kwargs), memory[start].item()) == expected
        assert len(launches) == count

    check()


def test_dtypes_constants_and_options_pick_the_binary(device, launches):
    @triton.jit
    def plain(out, VALUE: tl.constexpr = 4):
        tl.store(out, VALUE)

    kernel, out = tth.fast_launch(plain), torch.zeros(1, device=device)
    calls = [((out, value), {}) for value in (2, 3, 0.0, -0.0, 2.5, tl.constexpr(6))]
    calls += [((out,), options) for options in ({}, {"num_warps": 2}, {"num_stages": 2}, {"VALUE": 2})]
    calls += [((out.int(),), {}), ((), {"VALUE": 3, "out": out})]
    for args, kwargs in calls * 3:
        assert kernel[(1,)](*args, **kwargs) is plain.run(*args, **kwargs, grid=None, warmup=True)
    assert len(launches) == len(calls)


def test_a_constant_that_changes_in_place(device, launches):
    kernel, out, block = fast(add_block_kernel), torch.zeros(1, device=device), tl.constexpr(1)
    for value in (1, 1, 1, 10):
        block.value = value
        kernel[(1,)](out, 2, block)
    assert out.item() == 13


def test_grids(device, launches):
    @tth.fast_launch
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr = 2):
        tl.store(out, tl.num_programs(0) * 100 + tl.num_programs(1) * 10 + tl.num_programs(2))

    def from_arguments(arguments):
        assert list(arguments) == ["out", "n", "BLOCK"]
        return arguments["n"], arguments["BLOCK"]

    grids = [(1,), [2, 3], (2, 1, 2), (np.int64(3),), (0,), (2, 0), torch.Size([4]), from_arguments]
    results = []
    for grid in grids:
        kernel[grid](n=3, out=(out := torch.zeros(1, device=device)), num_warps=1)
        results.append(out.item())
    assert (results, len(launches)) == ([111, 231, 212, 311, 0, 0, 411, 321], 1)
    for grid, error in ((), IndexError), (3, TypeError), ((1.5,), TypeError), ((2**31,), OverflowError):
        with pytest.raises(error):
            kernel[grid](n=3, out=out, num_warps=1)


def test_a_grid_function_that_changes_the_arguments(device, launches):
    kernel, out, other = fast(store_kernel), torch.zeros(1, device=device), torch.zeros(1, device=device)
    for _ in range(2):
        kernel[lambda arguments: arguments.update(number=7) or (1,)](out.zero_(), 5)
        assert out.item() == 7
    kernel[lambda arguments: [out.set_(other), (1,)][1]](out, 9)
    assert other.item() == 9


def test_what_only_triton_can_launch(device, launches):
    @tth.fast_launch
    @triton.jit
    def kernel(out, number: tl.float16):
        tl.store(out, number)

    out = torch.zeros(1, device=device)
    for number in (0.5, 1.5, 2.5):
        kernel[(1,)](out, number)
        assert out.item() == number
    assert len(launches) == 3


def test_mistakes_raise_tritons_own_errors(device, launches):
    plain, out = triton.jit(store_kernel.fn), torch.zeros(1, device=device)
    kernel = tth.fast_launch(plain)
    kernel[(1,)](out, 2)
    calls = [((out,), {}), ((out, 2, 2), {}), ((out, 2), {"number": 2}), ((out, 2), {"nonsense": 2})]
    for args, kwargs in [*calls, ((out, [2]), {}), ((out, 2**64), {}), ((out, np.int32(2)), {})] * 2:
        with pytest.raises(Exception) as expected:
            plain[(1,)](*args, **kwargs)
        with pytest.raises(expected.type):
            kernel[(1,)](*args, **kwargs)


def test_memory_that_the_gpu_cannot_reach_is_left_to_triton(device, launches, mock_library):
    kernel = fast(store_kernel)
    kernel[(1,)](torch.zeros(1, device=device), 2)
    if device == "cpu":
        fail_call(ctypes.CDLL(str(mock_library)), "cuPointerGetAttribute")
        kernel[(1,)](torch.zeros(1), 2)
    else:
        kernel[(1,)](pinned := torch.zeros(1).pin_memory(), 3)
        torch.cuda.synchronize()
        assert pinned.item() == 3
        with pytest.raises(ValueError, match="cpu tensor"):
            kernel[(1,)](torch.zeros(1), 2)
    assert len(launches) == 2


CHANGES = {
    "debug": lambda kernel, patch: patch.setattr(kernel, "debug", True),
    "the debug knob": lambda kernel, patch: patch.setitem(vars(triton.knobs.runtime), "debug", True),
    "the cache": lambda kernel, patch: kernel.device_caches[0][0].clear(),
    "the caches": lambda kernel, patch: kernel.device_caches.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_beside_the_arguments_is_noticed(device, launches, monkeypatch, change):
    kernel, out = fast(store_kernel), torch.zeros(1, device=device)
    before = [kernel[(1,)](out, 2) for _ in range(2)]
    CHANGES[change](kernel, monkeypatch)
    after = [kernel[(1,)](out, 2) for _ in range(2)]
    assert before[1] is not after[0] is after[1]
    assert len(launches) == 2


def test_pre_run_hooks_run_each_time(device, launches):
    kernel, out, seen = fast(store_kernel), torch.zeros(1, device=device), []
    kernel[(1,)](out, 2)
    kernel.add_pre_run_hook(lambda out, number, **options: seen.append(number))
    for number in (2, 3):
        kernel[(1,)](out, number)
    assert seen == [2, 3]


def test_a_changed_global_raises_as_in_triton(device, launches, tmp_path):
    source = "import triton, triton.language as tl\nK = tl.constexpr(3)\n@triton.jit\ndef kernel(out): tl.store(out, K)"
    module, out = load_source(source, tmp_path), torch.zeros(1, device=device)
    kernel = tth.fast_launch(module.kernel)
    for _ in range(2):
        kernel[(1,)](out)
    module.K = tl.constexpr(4)
    with pytest.raises(RuntimeError, match="Global variable K has changed"):
        kernel[(1,)](out)


def added(kernel, device, n=2, dtype=torch.float32):
    kernel[(1,)](out := torch.zeros(1, dtype=dtype, device=device), n)
    return out.item()


def test_autotuner_is_asked_once_for_each_key(device, launches):
    kernel = tth.fast_launch(tuned(1, 2))
    for n, dtype in [(2, torch.float32), (3, torch.float32), (3, torch.int32)] * 3:
        added(kernel, device, n, dtype)
    assert len(kernel.cache) == 3
    kernel.cache[2, "torch.float32"] = kernel.configs[0]
    assert added(kernel, device) == 1
    launches.clear()
    assert [(added(kernel, device, n), kernel.best_config.kwargs["BLOCK"]) for n in (3, 2)] == [(2, 2), (1, 1)]
    assert launches == []


def replace_run(kernel, **changes):
    run = kernel.run
    kernel.run = lambda *args, **kwargs: run(*args, **{**kwargs, **changes})


TUNER_CHANGES = {
    "a value": lambda kernel: kernel.configs[1].kwargs.update(BLOCK=5),
    "the only config": lambda kernel: kernel.configs.__setitem__(slice(None), [triton.Config({"BLOCK": 5})]),
    "the list": lambda kernel: setattr(kernel, "configs", [triton.Config({"BLOCK": 5})]),
    "the launch below": lambda kernel: replace_run(kernel.fn, BLOCK=5),
    "the cache": lambda kernel: (kernel.configs.append(triton.Config({"BLOCK": 5})), kernel.cache.clear()),
}


@pytest.mark.parametrize("change", TUNER_CHANGES)
def test_a_change_of_the_autotuner_is_noticed(device, launches, change):
    kernel = tth.fast_launch(tuned(1, 2))
    assert [added(kernel, device) for _ in range(3)] == [2] * 3
    TUNER_CHANGES[change](kernel)
    assert [added(kernel, device) for _ in range(3)] == [5] * 3


def test_a_key_that_is_added(device, launches):
    kernel = tth.fast_launch(tuned(1, 2, key=[]))
    for _ in range(3):
        added(kernel, device)
    kernel.keys.append("n")
    assert (added(kernel, device), len(kernel.cache)) == (2, 2)


def test_a_launch_that_the_user_has_wrapped(device, launches):
    kernel = fast(add_block_kernel)
    above = tth.fast_launch(triton.heuristics({"BLOCK": lambda arguments: 2})(kernel))
    assert [added(above, device) for _ in range(2)] == [2, 2]
    replace_run(kernel, BLOCK=9)
    assert [added(each, device) for each in (above, kernel) * 2] == [9] * 4


def test_a_copy_has_its_own_state(device, launches):
    kernel = tth.fast_launch(tuned(2))
    assert [added(kernel, device) for _ in range(3)] == [2] * 3
    other = copy.copy(kernel)
    other.configs = [triton.Config({"BLOCK": 5})]
    assert [added(each, device) for each in (other, kernel) * 2] == [5, 2] * 2


def test_a_hook_that_changes_its_config_and_a_heuristic_for_the_grid(device, launches):
    inner = tuned(1, hook=lambda arguments: inner.configs[0].kwargs.update(BLOCK=10 * arguments["n"]))
    kernel, results = tth.fast_launch(triton.heuristics({"grid": lambda arguments: (1,)})(inner)), []
    for n in (2, 3, 4, 5):
        kernel[None](out := torch.zeros(1, device=device), n)
        results.append(out.item())
    assert results == [20, 30, 40, 50]


def test_a_parameter_that_triton_overwrites(device, launches):
    @triton.jit
    def plain(out, n, debug=True):
        tl.store(out, debug)

    kernel = tth.fast_launch(plain)
    assert [added(kernel, device) for _ in range(3)] == [added(plain, device)] * 3


def test_an_early_tracer_does_not_miss_a_launch(device, launches):
    kernel, x = fast(store_kernel), torch.zeros(1, device=device)
    for _ in range(2):
        kernel[(1,)](x, 2)
    traced = make_fx(lambda x: [kernel[(1,)](x, 2), x + 1][1], pre_dispatch=True)(x)
    assert traced(torch.zeros(1, device=device)).item() == 3


def test_hooks_and_heuristics_run_on_each_launch(device, launches):
    def hook(arguments):
        arguments["out"].fill_(100 * arguments["BLOCK"])

    above = triton.heuristics({"n": lambda arguments: arguments["out"].numel() + 1})
    below = triton.heuristics({"num_warps": lambda arguments: arguments["BLOCK"]})
    kernel = tth.fast_launch(above(tuned(1, 2, below=below, hook=hook)))
    for _ in range(4):
        binary = kernel[(1,)](out := torch.zeros(1, device=device))
        assert (out.item(), binary.metadata.num_warps) == (202, 2)
    assert len(launches) == 2


def test_below_an_autotuner_of_the_users_own(device, launches):
    class Counting(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            runs.append(1)
            return super().run(*args, **kwargs)

    runs, inner = [], fast(add_block_kernel)
    kernel = Counting(inner, inner.arg_names, [triton.Config({"BLOCK": 3})], [], None, None)
    with pytest.warns(UserWarning, match="cannot skip the code of .*Counting"):
        assert tth.fast_launch(kernel) is kernel
    assert ([added(kernel, device) for _ in range(3)], len(runs), len(launches)) == ([3] * 3, 3, 1)


def test_it_is_still_a_jitted_function(device, launches):
    helper = tth.fast_launch(negate)

    @triton.jit
    def kernel(out, n):
        tl.store(out, helper(n))

    assert (added(kernel, device), tth.fast_launch(helper), helper.__name__) == (-2, helper, "negate")
    assert tth.analyze(fast(store_kernel), torch.float32, 2).writes == {"out"}
    with pytest.raises(NotAKernelError, match=r"above @triton\.jit"):
        tth.fast_launch(lambda x: x)


KERNELS = {
    "jit": lambda: triton.heuristics({"BLOCK": lambda arguments: 2})(fast(add_block_kernel)),
    "heuristics": lambda: tth.fast_launch(triton.heuristics({"BLOCK": lambda _: 2})(triton.jit(add_block_kernel.fn))),
    "autotune": lambda: tth.fast_launch(tuned(2, 2)),
    "below autotune": lambda: tuned(2, 2, below=lambda jit: tth.fast_launch(triton.heuristics({})(jit))),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_it_traces(device, launches, kind):
    kernel, x, recorder = KERNELS[kind](), torch.zeros(1, device=device), Recorder()
    bound = kernel[(1,)]

    def fn(x):
        kernel[(1,)](x, 2)
        kernel.run(x, 2, grid=(1,), warmup=False)
        bound(x, 2)

    for each in fn, fn, torch.compile(fn, backend=recorder, fullgraph=True):
        each(x)
    assert (x.item(), len(recorder.launches)) == (18, 3)
    assert len(make_fx(fn)(x).graph.find_nodes(op="call_function", target=mutation)) == 3


def test_after_a_graph_break_nothing_of_it_is_compiled(device, launches):
    kernel, x, recorder = tth.fast_launch(tuned(2, 2)), torch.zeros(1, device=device), Recorder()
    kernel.fn.add_pre_run_hook(lambda *args, **kwargs: None)
    torch.compile(lambda x: kernel[(1,)](x, 2), backend=recorder)(x)
    assert (x.item(), recorder.graphs) == (2, 0)


def test_a_grid_function_is_not_compiled_either(device, launches):
    def fn(x):
        for _ in range(3):
            torch._dynamo.graph_break()
            kernel[lambda arguments: ((arguments["out"] + 1).numel(),)](x, 2)

    kernel, recorder = fast(store_kernel), Recorder()
    torch.compile(fn, backend=recorder)(torch.zeros(1, device=device))
    assert recorder.graphs == 0


def test_without_a_gpu_it_is_interpreted(device):
    assert added(tth.fast_launch(tuned(3, 3)), device) == 3


@pytest.mark.long
def test_it_imports_no_compiler():
    code = "import sys, torch_triton_hop as tth; tth.fast_launch, tth.warmup; "
    code += "print({'torch._dynamo', 'torch._inductor'} & {*sys.modules})"
    assert run_python("-c", code).strip() == "set()"


def test_threads(device, launches):
    def work(index):
        for size in range(60, 70):
            x = numbers(device, size)
            doubling[(2,)](x, out := torch.empty_like(x), size, BLOCK=64)
            results.append(torch.equal(out, x * 2) and added(adding, device, index + size % 2) == 2)

    doubling, adding, results = fast(double_kernel), tth.fast_launch(tuned(1, 2)), []
    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 40


def test_it_keeps_nothing_alive(device, launches, monkeypatch):
    monkeypatch.setattr(dispatch_cache, "MAX_ENTRIES", 4)
    kernel, x = tth.fast_launch(tuned(1, 2)), torch.zeros(1, device=device)
    before = sys.getrefcount(x)
    for n in [*range(2, 12)] * 2:
        kernel[lambda arguments: (1,)](x, n=n)
    tables = [each for each in gc.get_referents(kernel._launcher) if isinstance(each, dict)]
    assert (sys.getrefcount(x), [len(each) for each in tables]) == (before, [4])
    assert isinstance(kernel._launcher, extension.launcher().Dispatcher)
    plain = fast(store_kernel)
    plain[(1,)](x, 2)
    fast(store_kernel)  # Triton 3.9 keeps the latest kernel of each name
    watched = weakref.ref(kernel), weakref.ref(plain)
    del kernel, tables, plain
    gc.collect()
    assert [each() for each in watched] == [None, None]
