"""A kernel without a formula counts by its TTIR, wherever PyTorch counts."""

import uuid

import pytest
import torch
import triton
import triton.language as tl
from support import double, numbers
from torch._inductor import config as inductor_config
from torch._inductor import scheduler
from torch._inductor.fx_utils import count_flops_fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import triton_op, wrap_triton
from torch.utils.flop_counter import FlopCounterMode
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.ops import costs

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def power_kernel(x, out, rows, times, BLOCK: tl.constexpr = 16):
    """Multiplies rows of 16 by a matrix of ones, `times` times."""
    tl.static_assert(BLOCK <= 64)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    at = row * 16 + tl.arange(0, 16)[None, :]
    block = tl.load(x + at, row < rows)
    for _ in range(tl.load(times) if times.dtype.is_ptr() else times):
        block = tl.dot(block, tl.full([16, 16], 1, tl.float32), input_precision="ieee")
    tl.store(out + at, block, row < rows)


ROW = 2 * 2 * 16 * 16  # the FLOPs for each row


def power(x, kernel=power_kernel, times=2):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.shape[0], meta["BLOCK"]),)](x, out, x.shape[0], times)
    return out


def counted(fn, *args, **options):
    with FlopCounterMode(display=False, **options) as counter:
        fn(*args)
    return counter.get_total_flops()


def tuned(*sizes, **options):
    return triton.autotune([triton.Config({"BLOCK": size}) for size in sizes], key=["rows"], **options)(power_kernel)


# The kernel, and what it pads 40 rows to.
KERNELS = {
    "bare": (lambda: power_kernel, 48),
    "wrapped": (lambda: wrap_triton(power_kernel), 48),
    "fast": (lambda: tth.fast_launch(power_kernel), 48),
    "heuristics": (lambda: triton.heuristics({"BLOCK": lambda _: 32})(power_kernel), 64),
    "tuned": (lambda: tuned(128, 32, 64), 64),  # the first does not compile
    "tuned and wrapped": (lambda: wrap_triton(tuned(128, 32, 64)), 64),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_an_eager_launch_counts_once_and_runs(device, kind):
    x, (make, padded) = numbers(device, 40, 16), KERNELS[kind]
    kernel = make()
    for _ in range(2):
        with FlopCounterMode(display=False) as outer, FlopCounterMode(display=False) as inner:
            result = power(x, kernel)
        assert inner.get_total_flops() == outer.get_total_flops() == padded * ROW
        assert torch.equal(result, (16 * x.sum(1, keepdim=True)).expand_as(x))


@pytest.mark.parametrize("kind", KERNELS)
def test_a_launch_without_data_counts(device, kind):
    make, padded = KERNELS[kind]
    assert counted(lambda x: power(x, make()), torch.empty(40, 16, device="meta")) == padded * ROW
    with FakeTensorMode():
        assert counted(lambda x: power(x, make()), torch.empty(40, 16, device=device)) == padded * ROW


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, wrap_triton], ids=["bare", "wrapped"])
def test_the_chosen_config_counts(device, wrap):
    kernel = tuned(64, 16, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]})
    assert counted(lambda x: power(x, wrap(kernel)), numbers(device, 40, 16)) == 48 * ROW


def test_counting_calls_no_hook_of_a_real_launch_again(device):
    @triton.jit
    def kernel(x, BLOCK: tl.constexpr):
        x.store([0, 0], tl.dot(x.load([0, 0]), x.load([0, 0])))

    def hook(arguments):
        calls.append(None)
        arguments["x"].block_shape = [arguments["BLOCK"]] * 2

    kernel = triton.autotune([triton.Config({"BLOCK": size}, pre_hook=hook) for size in (16, 32)], key=[])(kernel)
    calls, x = [], TensorDescriptor.from_tensor(numbers(device, 32, 32), [1, 4])
    kernel[(1,)](x)
    calls.clear()
    assert counted(kernel[(1,)], x) == 2 * kernel.best_config.kwargs["BLOCK"] ** 3
    assert len(calls) == 1


def test_it_is_listed_under_its_module_and_kernel(device):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return double(power(x))

    with FlopCounterMode(display=False) as counter:
        Layer()(numbers(device, 16, 16))
    assert counter.get_flop_counts() == {name: {power_kernel: 16 * ROW} for name in ("Global", "Layer")}


def test_a_formula_wins(device):
    mapping = {power_kernel: lambda **_: 7}
    with FlopCounterMode(display=False) as outer:
        assert counted(power, numbers(device, 16, 16), custom_mapping=mapping) == 7
    assert outer.get_total_flops() == 16 * ROW


@pytest.mark.parametrize("kind", ["bare", "wrapped"])
def test_an_unknown_count_is_0_and_listed_as_unsupported(device, kind):
    arguments = numbers(device, 16, 16), KERNELS[kind][0](), torch.tensor([2], device=device)
    assert counted(power, *arguments) == 0
    if hasattr(FlopCounterMode, "get_unsupported_ops"):
        with pytest.warns(match="no FLOP formula"), FlopCounterMode(display=False, skip_unsupported=True) as counter:
            double(power(*arguments))
        assert counter.get_unsupported_ops() == {"power_kernel": 1}


def test_a_launch_that_no_graph_could_hold_still_runs(device, monkeypatch):
    monkeypatch.setattr(power_kernel, "pre_run_hooks", [lambda *_, **__: None])
    with FlopCounterMode(display=False):
        assert power(torch.ones(16, 16, device=device)).eq(256).all()


def test_a_triton_op_a_compiled_function_and_an_exported_program_count(device):
    @triton_op(f"flops::op_{uuid.uuid4().hex}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return power(x, wrap_triton(power_kernel))

    class Model(torch.nn.Module):
        def forward(self, x):
            return power(x)

    x = numbers(device, 32, 16)
    program = torch.export.export(Model(), (x,))
    for fn in (op, torch.compile(power), program.module(), program.run_decompositions().module()):
        assert counted(fn, x) == 32 * ROW


def launches_in(graph):
    return [node for node in graph.nodes if tth.launch_info(node)]


def test_symbolic_sizes_count_by_their_hints_and_get_no_guard(device):
    def fn(x):
        out = torch.empty_like(x)
        for each in (2, x.nonzero().shape[0]):
            kernel[lambda meta: (triton.cdiv(x.shape[0], meta["BLOCK"]),)](x, out, x.shape[0], each)
        return out

    kernel = tuned(32, 16)
    graph = make_fx(fn, tracing_mode="symbolic")(numbers(device, 40, 16)).graph
    shape_env = next(iter(graph.nodes)).meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    assert [count_flops_fx(node) for node in launches_in(graph)] == [64 * ROW, None]
    assert shape_env.guards == guards


@pytest.mark.once
@pytest.mark.long
@pytest.mark.parametrize("dynamic", [True, False])
def test_inductor_estimates_flops_and_bytes(device, dynamic, monkeypatch):
    found = []

    def estimate(nodes):
        shape_env = torch._inductor.virtualized.V.graph.sizevars.shape_env
        guards = list(shape_env.guards)
        with monkeypatch.context() as as_on_a_slow_gpu:
            as_on_a_slow_gpu.setattr(scheduler, "is_gpu", bool)
            as_on_a_slow_gpu.setattr(scheduler, "get_device_tflops", lambda dtype, **_: dtype.itemsize / 4e6)
            as_on_a_slow_gpu.setattr(scheduler, "get_gpu_dram_gbps", lambda *_, **__: 1)
            for each in (each for each in nodes if each.is_extern()):
                found.append((each.estimate_flops(), each.get_read_write_buffers_sizes(), each.get_estimated_runtime()))
        assert shape_env.guards == guards
        return nodes

    def fn(x, times):
        return power(double(power(x), n=128), times=times)

    with inductor_config.patch(force_disable_caches=True, _pre_fusion_custom_pass=estimate):
        torch.compile(fn, fullgraph=True, dynamic=dynamic)(numbers(device, 40, 16), torch.tensor([2], device=device))
    whole = 40 * 16 * 4
    assert found == [
        (48 * ROW, 2 * whole, pytest.approx(48 * ROW / 1e3)),  # milliseconds
        (None, 2 * 128 * 4, pytest.approx(2 * 128 * 4 / 1e6)),
        (None, 2 * whole + 8, 0),
    ]


class Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, times):
        return power(x, times=times)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def loss(a, b, first, second):
    return Power.apply(a, first).sin().sum() + Power.apply(b, second).sin().sum() + a.sin().sum() + b.sin().sum()


@pytest.mark.parametrize("times", [(2, 5), (5, 2)])
def test_a_memory_budget_recomputes_the_cheaper_launch(device, times):
    recomputed = []

    def compile_backward(module, inputs):
        recomputed.extend(tth.launch_info(node).arguments["times"] for node in launches_in(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda module, _: torch._functorch.aot_autograd.make_boxed_func(module),
        bw_compiler=compile_backward,
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )
    inputs = [numbers(device, 16, 16).requires_grad_() for _ in times]
    with torch._functorch.config.patch(activation_memory_budget=0.6):
        torch.compile(loss, backend=backend, fullgraph=True)(*inputs, *times).backward()
    assert recomputed == [2]


@pytest.mark.parametrize(("estimator", "expected"), [("flops", [True, False]), ("profile", [False, False])])
def test_a_budget_weighs_only_dots_and_never_profiles_them(device, estimator, expected):
    traced = make_fx(lambda x: double(power(x)), tracing_mode="fake")(x := numbers(device, 16, 16))
    graph = torch.export.export(traced, (x,)).run_decompositions().graph
    with torch._functorch.config.patch(activation_memory_budget_runtime_estimator=estimator):
        weighed = map(torch._functorch.partitioners.is_non_builtin_to_include, launches_in(graph))
        assert list(weighed) == expected


@pytest.mark.once
@pytest.mark.long
def test_nothing_is_derived_unless_somebody_asks(device, monkeypatch):
    asked = []
    monkeypatch.setattr(costs, "launch_costs", lambda *args: asked.append(args))
    inputs = [numbers(device, 16, 16).requires_grad_() for _ in range(2)]
    with inductor_config.patch(force_disable_caches=True):
        for fn in (loss, torch.compile(loss, fullgraph=True)):
            fn(*inputs, 2, 3).backward()
    assert not asked
    counted(loss, *inputs, 2, 3)
    assert len(asked) == 2
