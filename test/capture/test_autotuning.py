"""triton.autotune in a graph. No result depends on a real timing."""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, double_kernel, numbers, run_python
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.analysis import accesses
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import UnforeseenConfigError, UnsupportedLaunchError
from torch_triton_hop.runtime import tuning
from torch_triton_hop.runtime.bytecode import is_self_contained, keys_read
from torch_triton_hop.runtime.tuning import call_site

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture
def timed(monkeypatch):
    """Benchmark on the CPU too, as on a GPU. The last config wins."""
    ticks = itertools.count(1)

    def bench(launch, quantiles):
        launch()
        launch()
        return [1 / next(ticks)] * len(quantiles)

    monkeypatch.setattr(tuning, "can_time", lambda device: True)
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "CPU", raising=False)
    monkeypatch.setattr("torch_triton_hop.runtime.no_gpu.has_driver", lambda: True)
    monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", staticmethod(bench))


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks or (32, 64)]


@triton.jit
def add_block_kernel(src, dst, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(dst + i, i < n) + tl.load(src + i, i < n) + BLOCK, i < n)


def launcher(kernel):
    def fn(x, out):
        n = x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        return out

    return fn


def added(compiled, device, n=100):
    """What the launch has added beside `src`."""
    x, out = numbers(device, n), numbers(device, n)
    before = x + out
    (amount,) = (compiled(x, out) - before).unique().tolist()
    return amount


def by_size(candidates, args, **kwargs):
    return candidates[1:] if args["n"] > 150 else candidates[:1]


def writes(fn, *inputs):
    recorder = Recorder()
    torch.compile(fn, backend=recorder, fullgraph=True)(*inputs)
    return Description.from_text(recorder.launches[0].args[0]).writes


def test_each_key_has_its_choice_within_one_graph(device, backend):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(add_block_kernel)
    recorder = Recorder(backend) if backend != "inductor" else Recorder(torch._inductor.compile)
    compiled = torch.compile(launcher(kernel), backend=recorder, dynamic=True, fullgraph=True)
    for n, block in [(100, 32), (200, 64), (120, 32), (200, 64), (100, 32)]:
        assert added(compiled, device, n) == block
        assert kernel.best_config.kwargs == {"BLOCK": block}
    assert (recorder.graphs, len(kernel.cache)) == (1, 3)


def test_a_known_key_skips_the_autotuner_until_its_cache_changes(device, monkeypatch):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(add_block_kernel)
    compiled = torch.compile(launcher(kernel), fullgraph=True)
    assert added(compiled, device) == 32
    with monkeypatch.context() as patch:
        patch.setattr(call_site, "run_tuned", lambda launch: pytest.fail("it went through the autotuner"))
        assert added(compiled, device) == 32
    kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[1]))
    assert added(compiled, device) == 64


def test_eager_and_compiled_share_their_choices(device):
    kernel = triton.autotune(configs(), ["n"], restore_value=["dst"], cache_results=True)(add_block_kernel)

    def fn(x, out):
        kernel[(4,)](x, n=100, dst=out.double())

    fn(numbers(device, 100), numbers(device, 100))
    chosen = dict(kernel.cache)
    torch.compile(fn, fullgraph=True)(numbers(device, 100), numbers(device, 100))
    assert kernel.cache == chosen


def test_equal_autotuners_keep_their_own_hooks_and_state(device):
    for winner in (0, 1):
        pruning = {"early_config_prune": lambda candidates, args, winner=winner, **_: [candidates[winner]]}
        kernel = triton.autotune(configs(), [], pruning)(add_block_kernel)
        assert added(torch.compile(launcher(kernel), fullgraph=True), device) == (32, 64)[winner]


def test_changed_configs_are_traced_again(device):
    kernel = triton.autotune(configs(), [], {"early_config_prune": by_size})(add_block_kernel)
    compiled = torch.compile(launcher(kernel), backend="aot_eager", fullgraph=True)
    assert added(compiled, device) == 32
    kernel.configs[0] = triton.Config({"BLOCK": 16})
    kernel.cache.clear()
    assert added(compiled, device) == 16


def test_a_choice_stays_when_its_launch_raises(device):
    failures = itertools.count()
    kernel = triton.autotune(configs(pre_hook=lambda args: 1 / next(failures)), ["n"], {"early_config_prune": by_size})
    kernel = kernel(add_block_kernel)
    kernel._do_bench = lambda launch, quantiles: [0.0]
    with pytest.raises(ZeroDivisionError):
        added(torch.compile(launcher(kernel), backend="eager", fullgraph=True), device)
    assert list(kernel.cache.values()) == kernel.configs[:1]


def test_on_the_cpu_nothing_is_timed():
    @triton.autotune(configs(16, 32, 64), [], do_bench=lambda *args, **kwargs: pytest.fail("timed"))
    @triton.jit
    def kernel(src, dst, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 16)
        add_block_kernel(src, dst, n, BLOCK)

    assert added(torch.compile(launcher(kernel), fullgraph=True), "cpu") == 32


def test_benchmarks_leave_no_trace_in_an_in_place_operand(device, backend, timed):
    kernel = triton.autotune(configs(), ["n"])(add_block_kernel)
    assert added(torch.compile(launcher(kernel), backend=backend, fullgraph=True), device) == 64
    assert len(kernel.configs_timings) == 2


def test_reset_to_zero_clears_the_users_view_and_only_after_tuning(device, backend, timed):
    kernel = triton.autotune(configs(), ["n"], reset_to_zero=["dst"])(add_block_kernel)
    compiled = torch.compile(lambda x, out: launcher(kernel)(x, out[1]), backend=backend, fullgraph=True)
    x, out = torch.ones(100, device=device), torch.ones(3, 100, device=device)
    compiled(x, out)
    assert out[:, 0].tolist() == [1, 65, 1]
    compiled(x, out)
    assert out[:, 0].tolist() == [1, 130, 1]


def test_tuning_keeps_no_tensor_alive(device, timed):
    compiled = torch.compile(launcher(triton.autotune(configs(), ["n"])(add_block_kernel)), dynamic=True)
    added(compiled, device)
    gc.disable()
    try:
        x = numbers(device, 200)
        storage = weakref.ref(x.untyped_storage())
        compiled(x, torch.zeros_like(x))
        del x
        assert storage() is None
    finally:
        gc.enable()


def test_pruning_and_hooks_see_the_users_views(device, functional_backend, timed):
    seen = set()

    def note(args):
        seen.add((args["src"].dtype, args["src"].shape, args["src"].stride()))

    def prune(candidates, args, **kwargs):
        note(args)
        return candidates

    kernel = triton.autotune(configs(), [], {"early_config_prune": prune}, pre_hook=lambda args, **_: note(args))
    kernel = kernel(double_kernel)
    fn = torch.compile(
        lambda x: kernel[(1,)]((x + 1).view(torch.int32)[1:, ::2], x, 4), backend=functional_backend, fullgraph=True
    )
    fn(numbers(device, 4, 8))
    assert seen == {(torch.int32, (3, 4), (8, 2))}


def test_a_configs_hook_runs_before_every_launch(device, backend):
    calls = []

    def hook(args):
        calls.append(args["BLOCK"])
        args["src"].zero_()  # which the kernel only reads

    kernel = triton.autotune([*configs(32), *configs(64, pre_hook=hook)], ["n"], {"early_config_prune": by_size})
    fn = launcher(kernel(add_block_kernel))
    compiled = torch.compile(lambda x, out: (fn(x, out), x + 1), backend=backend, fullgraph=True, dynamic=True)
    for n in (200, 100, 200, 100):
        calls.clear()
        out, after = compiled(torch.ones(n, device=device), torch.zeros(n, device=device))
        assert (out.unique().item(), after.unique().item()) == ((64, 1) if n > 150 else (33, 2))
    assert not calls
    compiled(torch.ones(200, device=device), torch.zeros(200, device=device))
    assert calls == [64]


def test_a_hook_may_write_memory_that_the_launch_is_not_given(device, functional_backend):
    workspace = torch.ones(4, device=device)
    fn = launcher(triton.autotune(configs(pre_hook=lambda args: workspace.zero_()), [])(double_kernel))

    def program(x):
        before = workspace + 1
        fn(x, x)
        return before, workspace + 1

    compiled = torch.compile(program, backend=functional_backend, fullgraph=True)
    assert [each[0].item() for each in compiled(numbers(device, 64))] == [2, 1]


def test_only_what_is_written_counts_as_written(device):
    inputs = numbers(device, 64), numbers(device, 64)
    clearing = configs(pre_hook=lambda args: args["dst"].zero_())
    assert writes(launcher(triton.autotune(clearing, [])(double_kernel)), *inputs) == ("dst",)
    resetting = triton.autotune(configs(), [], reset_to_zero=["src"])
    assert writes(launcher(resetting(double_kernel)), *inputs) == ("src", "dst")


def test_a_store_under_one_of_many_configs_is_found(device):
    @triton.autotune([triton.Config({"A": a, "B": b}) for a in range(4) for b in range(4)], [])
    @triton.jit
    def kernel(first, second, third, A: tl.constexpr, B: tl.constexpr):
        tl.store(second if A == 2 and B == 3 else first, tl.load(third))

    assert writes(lambda *xs: kernel[(1,)](*xs), *(numbers(device, 1) for _ in range(3))) == ("first", "second")


@triton.jit
def even_kernel(src, dst, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, bias):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, i < n) + tl.load(dst + i, i < n) + (1000 if EVEN else 0) + bias, i < n)


def test_heuristics_below_the_autotuner_need_no_graph_for_each_answer(device, backend):
    heuristics = {"EVEN": lambda args: args["n"] % args["BLOCK"] == 0, "bias": lambda args: args["n"] + args["BLOCK"]}
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})
    compiled = torch.compile(
        launcher(kernel(triton.heuristics(heuristics)(even_kernel))), backend=backend, dynamic=True, fullgraph=True
    )
    torch._dynamo.utils.counters.clear()
    for n, expected in [(96, 1128), (100, 132), (160, 224), (192, 1256), (96, 1128), (160, 224)]:
        assert added(compiled, device, n) == expected
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_heuristic_that_forward_and_backward_share(device, functional_backend):
    heuristics = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0, "bias": lambda args: 0})
    run = doubling(triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(heuristics(even_kernel)))

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: run(x))
        backward = staticmethod(lambda ctx, grad: run(grad.contiguous()))

    compiled = torch.compile(lambda x: Function.apply(x + 1), backend=functional_backend, dynamic=True, fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for n, expected in [(96, 1001), (100, 1), (160, 1), (192, 1001)]:
        x = numbers(device, n).requires_grad_()
        compiled(x).sum().backward()
        assert x.grad.unique().item() == expected
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_heuristic_outside_the_key_follows_each_call(device):
    kernel = triton.heuristics({"EVEN": lambda args: args["n"] % 32 == 0})(even_kernel)
    kernel = triton.autotune(
        [triton.Config({"BLOCK": 32, "bias": 5}, num_warps=w) for w in (1, 2)], [], restore_value=["dst"]
    )(kernel)
    compiled = torch.compile(launcher(kernel), dynamic=True, fullgraph=True)
    assert [added(compiled, device, n) for n in (64, 80, 96, 80, 64)] == [1005, 5, 1005, 5, 1005]


def test_pruning_may_make_up_configs(device, functional_backend):
    def fit(candidates, args, **kwargs):
        return [triton.Config({"BLOCK": triton.next_power_of_2(args["n"]) // 2})]

    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": fit})(add_block_kernel)
    compiled = torch.compile(launcher(kernel), backend=functional_backend, dynamic=True, fullgraph=True)
    assert [added(compiled, device, n) for n in (20, 200, 20)] == [16, 128, 16]


def test_a_config_that_was_not_foreseen_is_refused(device):
    later = []
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": lambda listed, args, **_: later or listed[:1]})
    compiled = torch.compile(launcher(kernel(add_block_kernel)), backend="aot_eager", dynamic=True, fullgraph=True)
    assert added(compiled, device) == 32
    later += configs(16)
    with pytest.raises(UnforeseenConfigError, match=r"BLOCK: 16(.|\n)*test_autotuning.py(.|\n)*Remedy"):
        added(compiled, device, 200)


@triton.jit
def many_uses_kernel(table, flag, out, n, USE: tl.constexpr, FOLLOWS: tl.constexpr):
    target = tl.load(table).to(out.dtype)
    if FOLLOWS or USE == "reads":
        tl.store(out, tl.load(target))
    tl.atomic_add(out, tl.load(flag, volatile=USE == "waits"), sem="release" if USE == "signals" else "relaxed")
    if USE == "writes":
        tl.store(flag, 0)
    if USE == "accesses":
        tl.store(out + tl.load(flag), 0)
    if USE == "stores":
        tl.store(target, 0)


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("use", ["reads", "writes", "waits", "signals", "accesses", "stores"])
def test_a_later_config_may_not_use_memory_in_a_new_way(device, use, follows):
    later, listed = [], [triton.Config({"USE": "plain"}, num_warps=warps) for warps in (1, 2)]
    prune = {"early_config_prune": lambda listed, args, **_: later or listed[:1]}
    kernel = triton.autotune(listed, ["n"], prune)(many_uses_kernel)

    @torch.compile(backend="aot_eager", dynamic=True, fullgraph=True)
    def fn(table, flag, out):
        kernel[(1,)](table, flag, out, out.numel(), FOLLOWS=follows)

    flag = torch.zeros(2, dtype=torch.int64, device=device)
    table = torch.tensor([flag.data_ptr()], device=device)
    fn(table, flag, flag.new_zeros(3))
    later.append(triton.Config({"USE": use}))
    is_expected = follows and use == "reads"
    with contextlib.nullcontext() if is_expected else pytest.raises(UnforeseenConfigError, match=rf"\) {use} "):
        fn(table, flag, flag.new_zeros(4))


def test_a_tensor_in_the_key_counts_by_its_shape(device):
    kernel = triton.autotune(configs(), ["src"], {"early_config_prune": by_size})(add_block_kernel)
    compiled = torch.compile(launcher(kernel), dynamic=True, fullgraph=True)
    assert [added(compiled, device, n) for n in (100, 200, 100, 200)] == [32, 64, 32, 64]
    assert len(kernel.cache) == 2


def less_the_block(kernel):
    return lambda x: launcher(kernel)(x, torch.zeros_like(x)) - kernel.best_config.kwargs["BLOCK"]


def test_best_config_is_that_of_the_launch_before(device):
    kernel, recorder = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(add_block_kernel), Recorder()
    compiled = torch.compile(less_the_block(kernel), backend=recorder, fullgraph=True)
    for n in (100, 200, 100, 200):
        assert torch.equal(compiled(x := numbers(device, n)), x)
    kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[0]))
    assert torch.equal(compiled(x), x)
    assert recorder.graphs == 3


def test_a_backward_launches_with_the_best_config_of_the_forward(device, timed):
    kernel = triton.autotune(configs(), ["n"])(add_block_kernel)

    class AddBlock(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = launcher(kernel)(x, torch.zeros_like(x))
            ctx.config = kernel.best_config
            return out

        @staticmethod
        def backward(ctx, gradient):
            out = torch.zeros(100, device=device)
            add_block_kernel[(4,)](gradient.contiguous(), out, 100, **ctx.config.kwargs, num_warps=ctx.config.num_warps)
            return out

    x, state = numbers(device, 100).requires_grad_(), torch.get_rng_state()
    out = torch.compile(lambda x: AddBlock.apply(x), backend="aot_eager", fullgraph=True)(x)
    out.sum().backward()
    assert (out - x).tolist() == [64] * 100 == (x.grad - 1).tolist()
    assert torch.equal(torch.get_rng_state(), state)


def test_best_config_is_not_tuned_ahead_on_made_up_integers(device):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(add_block_kernel)
    program, x = less_the_block(kernel), numbers(device, 200, dtype=torch.int32)
    with pytest.raises(UnsupportedLaunchError, match="cannot stand in for `src`"):
        torch.compile(program, backend="aot_eager", fullgraph=True)(x)
    program(x)
    assert torch.equal(torch.compile(program, backend="aot_eager", fullgraph=True)(x), x)


def test_best_config_is_not_taken_from_a_branch_that_may_not_run(device):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": by_size})(add_block_kernel)

    def program(x):
        out = launcher(kernel)(x, torch.zeros_like(x))
        torch.cond(x.sum() < 0, lambda: launcher(kernel)(x.repeat(2), x.repeat(2)).sum(), lambda: x.sum())
        return out - kernel.best_config.kwargs["BLOCK"]

    with pytest.raises(UnsupportedLaunchError, match="best_config"):
        torch.compile(program, backend="eager", fullgraph=True)(numbers(device, 100))


def set_rows(args):
    for name in ("src", "dst"):
        args[name].block_shape = [args["ROWS"], 32]


def tuned_tiles(hook=set_rows):
    def by_rows(candidates, args, **kwargs):
        return candidates[1:] if args["rows"] > 32 else candidates[:1]

    candidates = [triton.Config({"ROWS": rows}, pre_hook=hook) for rows in (8, 16)]

    @triton.autotune(candidates, ["rows"], {"early_config_prune": by_rows})
    @triton.jit
    def kernel(src, dst, rows, ROWS: tl.constexpr):
        row = tl.program_id(0) * src.block_shape[0]
        dst.store([row, 0], src.load([row, 0]) + src.block_shape[0])

    return kernel


def placeholders(*tensors):
    return [TensorDescriptor.from_tensor(each, [1, 1]) for each in tensors]


@pytest.mark.parametrize("keeps_count", [False, True])
def test_hook_sets_block_shapes_that_the_grid_reads(device, backend, keeps_count):
    calls = []
    kernel = tuned_tiles((lambda args: calls.append(set_rows(args))) if keeps_count else set_rows)

    def fn(x):
        out = torch.zeros_like(x)
        src, dst = placeholders(x, out)
        for _ in range(2):
            kernel[lambda meta: (triton.cdiv(x.shape[0], src.block_shape[0]),)](src, dst, x.shape[0])
        return out, dst

    compiled = torch.compile(fn, backend=backend, dynamic=True, fullgraph=True)
    for rows, block in [(24, 8), (40, 16), (24, 8), (40, 16)]:
        calls.clear()
        out, descriptor = compiled(x := numbers(device, rows, 32))
        assert torch.equal(out, x + block)
        assert descriptor.block_shape == [block, 32]
    assert len(calls) == 2 * keeps_count


def test_block_shape_is_not_read_before_it_is_chosen(device):
    kernel = tuned_tiles()

    def fn(x):
        out = torch.zeros_like(x)
        src, dst = placeholders(x, out)
        kernel[lambda meta: (triton.cdiv(x.shape[0], meta["ROWS"]),)](src, dst, x.shape[0])
        return out - src.block_shape[0]

    compiled = torch.compile(fn, backend="aot_eager")
    for rows in (24, 40):
        assert torch.equal(compiled(x := numbers(device, rows, 32)), x)


def test_each_launch_leaves_its_own_block_shape(device, functional_backend):
    kernel = tuned_tiles()

    def fn(*xs):
        descriptors = [placeholders(x, x) for x in xs]
        for x, pair in zip(xs, descriptors, strict=True):
            kernel[(1,)](*pair, x.shape[0])
        return [pair[0] for pair in descriptors]

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    for _ in range(2):
        left = compiled(numbers(device, 24, 32), numbers(device, 40, 32))
        assert [each.block_shape for each in left] == [[8, 32], [16, 32]]


def assert_same_as_eager(make_program, device, backend="aot_eager", sizes=(100, 200, 100, 20), **options):
    """`make_program` gives each side a kernel and state of its own."""
    eager, compiled = make_program(), torch.compile(make_program(), backend=backend, **options)
    for n in sizes:
        x = numbers(device, n)
        torch.testing.assert_close(compiled(x.clone()), eager(x), rtol=0, atol=0)


def doubling(kernel):
    return lambda x: launcher(kernel)(x, torch.zeros_like(x))


def tuned(prune=by_size, hook=None, kind=triton.runtime.Autotuner, **options):
    """Its result shows the config, and does not depend on benchmarks."""
    pruning = {"early_config_prune": prune}
    arguments = add_block_kernel, add_block_kernel.arg_names, configs(pre_hook=hook), ["n"], None, ["dst"]
    return kind(*arguments, prune_configs_by=pruning, **options)


READS = {
    "before and after": lambda kernel, launch: [
        getattr(kernel, "best_config", 0),
        launch(),
        kernel.best_config.num_warps,
    ],
    "with a default": lambda kernel, launch: [0, launch(), getattr(kernel, "best_config", None) is None],
    "hasattr": lambda kernel, launch: [0, launch(), hasattr(kernel, "best_config")],
    "the cache": lambda kernel, launch: [0, launch(), len(kernel.cache)],
}


@pytest.mark.parametrize("how", READS)
def test_what_tuning_leaves_is_never_stale(device, how):
    def make_program():
        kernel = tuned()
        return lambda x: READS[how](kernel, lambda: doubling(kernel)(x))[1:]

    assert_same_as_eager(make_program, device)


def test_subclass_that_fills_the_cache_itself(device):
    class Preset(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.calls = 1
            self.cache[args[2], "torch.float32", "torch.float32"] = self.configs[1]
            return super().run(*args, **kwargs)

    assert_same_as_eager(lambda: doubling(tuned(kind=Preset)), device)


def test_hook_sees_what_the_traced_code_has_changed(device):
    def make_program():
        state = {"value": 0}
        kernel = tuned(hook=lambda args: args["dst"].fill_(state["value"]))

        def fn(x):
            state["value"] += 1
            return doubling(kernel)(x)

        return fn

    assert_same_as_eager(make_program, device)


def test_hook_that_makes_its_workspace_on_first_use(device):
    def make_program():
        kept = {}
        return doubling(
            tuned(hook=lambda args: args["dst"].copy_(kept.setdefault("one", torch.ones(1, device=device))))
        )

    assert_same_as_eager(make_program, device, fullgraph=True)


def test_hook_that_writes_only_later(device):
    clears = [False]
    kernel = tuned(hook=lambda args: args["src"].zero_() if clears[0] else None)
    compiled = torch.compile(lambda x: (doubling(kernel)(y := x + 1), y * 2)[1], fullgraph=True)
    for clears[0], expected in (False, 4), (True, 0):
        assert compiled(torch.ones(100, device=device)).unique().item() == expected


def test_hook_that_looks_at_more_than_a_layout(device):
    kernel = tuned(hook=lambda args: args["dst"].fill_(5) if args["src"].storage_offset() else None)
    compiled = torch.compile(lambda x: doubling(kernel)((x * 0)[4:]), fullgraph=True)
    assert [compiled(numbers(device, 100)).unique().item() for _ in range(3)] == [37] * 3


def test_autotuners_own_hook_may_write_other_memory(device, functional_backend, timed):
    workspace = torch.ones(4, device=device)
    kernel = tuned(lambda listed, *_, **__: listed, post_hook=lambda args, exception: workspace.zero_())
    compiled = torch.compile(lambda x: (workspace + 1, doubling(kernel)(x), workspace + 1), backend=functional_backend)
    assert [each[0].item() for each in compiled(numbers(device, 64))[::2]] == [2, 1]


def test_pruning_that_clamps_block_sizes(device):
    def clamp(candidates, args, **kwargs):
        return [triton.Config({"BLOCK": min(candidates[1].kwargs["BLOCK"], triton.next_power_of_2(args["n"]))})]

    assert_same_as_eager(lambda: doubling(tuned(clamp)), device, sizes=(100, 200, 10, 12), dynamic=True, fullgraph=True)


def test_pruning_that_returns_configs_from_another_list(device):
    def make_program():
        others = configs(32, pre_hook=lambda args: args["dst"].fill_(5))
        return doubling(tuned(lambda listed, args, **_: others if args["n"] < 150 else listed[:1]))

    assert_same_as_eager(make_program, device, "inductor", sizes=(100, 100, 200, 100), fullgraph=True)


def test_pruning_by_the_grid(device):
    def few_programs(candidates, args, grid, **kwargs):
        return [each for each in candidates if grid(each.kwargs)[0] <= 4][:1]

    assert_same_as_eager(lambda: doubling(tuned(few_programs)), device, fullgraph=True)


def test_benchmarks_leave_no_trace_behind_a_table(device, functional_backend, timed):
    @triton.autotune(configs(), [])
    @triton.jit
    def kernel(table, BLOCK: tl.constexpr):
        tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    def fn(x):
        kernel[(1,)](torch.tensor([x.data_ptr()], device=device))
        return x + 1

    assert torch.compile(fn, backend=functional_backend, fullgraph=True)(torch.zeros(1, device=device)).item() == 2


def test_autotuning_in_forward_and_backward(device, functional_backend):
    kernel = tuned_tiles()

    def add_rows(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.shape[0], meta["ROWS"]),)](*placeholders(x, out), x.shape[0])
        return out

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: add_rows(x))
        backward = staticmethod(lambda ctx, grad: add_rows(grad.contiguous()))

    compiled = torch.compile(lambda x: Function.apply(x * 1).sum(), backend=functional_backend, fullgraph=True)
    for rows, block in [(24, 8), (40, 16), (16, 8)]:
        x = numbers(device, rows, 32).requires_grad_()
        compiled(x).backward()
        assert x.grad.unique().item() == 1 + block


def test_a_hundred_configs_need_few_ttirs_and_few_variants(device, monkeypatch):
    many = [
        triton.Config({"BLOCK": 2**b}, num_warps=2**w, num_stages=s)
        for b in range(5, 10)
        for w in range(4)
        for s in range(5)
    ]
    kernel, analyzed = triton.autotune(many, ["n"])(triton.jit(double_kernel.fn)), []
    monkeypatch.setattr(accesses, "_cache", type(accesses._cache)())
    monkeypatch.setattr(
        accesses, "read_module", lambda ttir, read=accesses.read_module: analyzed.append(1) or read(ttir)
    )
    recorder = Recorder(lambda module, inputs: lambda *inputs: (None,))
    torch.compile(launcher(kernel), backend=recorder, dynamic=True)(numbers(device, 100), numbers(device, 100))
    assert len(Description.from_text(recorder.launches[0].args[0]).tuning.variants) == 5
    assert len(analyzed) == 5 * 3  # for each BLOCK, `n` is an int32, an int64 or 1


SAVED = """
import sys, torch, torch_triton_hop as tth
sys.path.append("test/common/conformance")
from mutation import per_config_kernel
tth.install()
def fn(x):
    a, b = torch.zeros_like(x), torch.zeros_like(x)
    per_config_kernel[lambda meta: (x.numel() // meta["BLOCK"],)](a, b, x)
    return a + b
x = torch.ones(2048)
if sys.argv[1] == "save":
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: fn(x)})()
    torch.export.save(torch.export.export(module, (x,), strict=True).run_decompositions(), sys.argv[2])
else:
    print(torch.export.load(sys.argv[2]).module()(x).sum().item())
"""


@pytest.mark.slow
def test_another_process_finds_the_autotuner(tmp_path):
    run_python("-c", SAVED, "save", tmp_path / "program.pt2")
    assert run_python("-c", SAVED, "load", tmp_path / "program.pt2").strip() == "2048.0"


LIMIT = 4


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        (lambda meta: (meta["A"] + meta["B"], LIMIT), {"A", "B"}),
        (lambda meta: meta.get("A"), None),
        (lambda meta: [meta[name] for name in "AB"], None),
        (lambda meta, name="A": meta[name], None),
        (lambda meta: max(meta), None),
    ],
)
def test_keys_that_a_function_reads(function, keys):
    assert keys_read(function.__code__) == keys


def test_which_hooks_need_not_be_called_again():
    rows, log = 8, []
    assert is_self_contained(set_rows)
    assert is_self_contained(lambda args: set_rows({**args, "ROWS": triton.next_power_of_2(rows)}))
    assert not any(map(is_self_contained, [lambda args: LIMIT, lambda args: log, lambda args: print(args), print]))


@pytest.mark.gpu
def test_no_tuning_during_cuda_graph_capture():
    kernel = triton.autotune(configs(), ["n"], reset_to_zero=["dst"])(add_block_kernel)
    compiled = torch.compile(launcher(kernel), dynamic=True, fullgraph=True)
    compiled(numbers("cuda", 100), numbers("cuda", 100))
    x, out, graph = torch.ones(203, device="cuda"), torch.zeros(203, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(x, out)
    graph.replay()
    graph.replay()
    assert out.unique().item() == 66
    assert len(kernel.cache) == 1


@pytest.mark.gpu
def test_autotuning_with_reduce_overhead():
    kernel = triton.autotune(configs(), ["n"])(add_block_kernel)
    compiled = torch.compile(lambda x: launcher(kernel)(x, x * 2), mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        assert torch.equal(compiled(x := numbers("cuda", 100)), x * 3 + kernel.best_config.kwargs["BLOCK"])
    assert len(kernel.configs_timings) == 2
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_a_config_that_needs_too_much_memory_is_passed_over():
    def set_blocks(args):
        args["src"].block_shape = args["dst"].block_shape = [args["SIZE"]] * 2

    @triton.autotune([triton.Config({"SIZE": size}, pre_hook=set_blocks) for size in (256, 32)], [])
    @triton.jit
    def kernel(src, dst, SIZE: tl.constexpr):
        dst.store([0, 0], src.load([0, 0]) * 2)

    x = numbers("cuda", 32, 32)
    expected = x * 2
    torch.compile(lambda: kernel[(1,)](*placeholders(x, x)), fullgraph=True)()
    assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [tl.int32, torch.int32], ids=["triton", "torch"])
def test_best_config_of_a_launch_on_reinterpreted_tensors(device, dtype):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], ["n"])(triton.jit(double_kernel.fn))

    def fn(x):
        kernel[(1,)](triton.reinterpret(x, dtype), triton.reinterpret(torch.empty_like(x), dtype), 4)
        return x + 1, kernel.best_config

    assert torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 4))[1] is kernel.best_config
