"""A kernel's FLOP formula counts wherever PyTorch counts."""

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
from torch.library import triton_op, wrap_triton
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def square_kernel(x, out, n, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    tl.store(out + i, value * value, i < n)


@triton.jit
def tile_kernel(x, out):
    out.store([0], x.load([0]))


@pytest.fixture(autouse=True)
def formula_calls():
    """The formula counts the rows of `x`, so it tells a view from its base."""
    calls, registry = [], dict(flop_registry)

    @register_flop_formula([square_kernel, tile_kernel])
    def formula(*, kernel_idx, constant_args_idx, grid, tma_descriptor_metadata, kwargs, out_shape):
        calls.append((grid, kwargs))
        return 1000 * kwargs["x"][0]

    yield calls
    flop_registry.clear()
    flop_registry.update(registry)


def square(x, kernel=square_kernel):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


def square_of_a_view(x):
    return square((x + 1).view(2, -1)[1:].view(8, -1))


def counted(fn, *args):
    with FlopCounterMode(display=False) as counter:
        result = fn(*args)
    return counter.get_total_flops(), result


def tuned():
    return triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])(square_kernel)


KERNELS = {
    "bare": lambda: square_kernel,
    "wrapped": lambda: wrap_triton(square_kernel),
    "tuned": tuned,
    "heuristics": lambda: triton.heuristics({"BLOCK": lambda _: 32})(square_kernel),
    "fast": lambda: tth.fast_launch(square_kernel),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_an_eager_launch_counts_once_and_runs(device, kind):
    x, kernel = numbers(device, 4, 32), KERNELS[kind]()
    for _ in range(2):
        flops, result = counted(square, x, kernel)
        assert flops == 4000
        assert torch.equal(result, x * x)


def test_a_formula_gets_the_keywords_of_pytorchs_own_op(device, formula_calls):
    x = numbers(device, 4, 32)
    counted(square, x)
    counted(square, x, tuned())
    assert formula_calls[0] == ([(2, 1, 1)], {"x": (4, 32), "out": (4, 32), "n": 128, "BLOCK": 64})
    assert formula_calls[1][0] == [(4, 1, 1), (2, 1, 1)]


def test_a_descriptor_counts_as_its_tensor(device):
    x, out = numbers(device, 16), torch.zeros(16, device=device)
    flops, _ = counted(tile_kernel[(1,)], *(TensorDescriptor.from_tensor(each, [16]) for each in (x, out)))
    assert flops == 16000
    assert torch.equal(x, out)


def test_other_ops_count_beside_a_launch_and_a_kernel_without_a_formula_does_not(device):
    with FlopCounterMode(display=False) as outer:
        flops, _ = counted(lambda x: double(square(x)) @ x, numbers(device, 8, 8))
    assert flops == outer.get_total_flops() == 8000 + 2 * 8**3
    assert outer.get_flop_counts()["Global"][square_kernel] == 8000


@pytest.mark.parametrize("kind", KERNELS)
def test_a_launch_without_data_counts(device, kind):
    assert counted(square, torch.empty(4, 32, device="meta"), KERNELS[kind]())[0] == 4000
    with FakeTensorMode():
        assert counted(square, torch.empty(4, 32, device=device), KERNELS[kind]())[0] == 4000


def make_op():
    @triton_op(f"flops::op_{uuid.uuid4().hex}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return square(x, wrap_triton(square_kernel))

    return op


def test_a_launch_in_a_triton_op_counts_unless_the_op_has_a_formula(device):
    op, x = make_op(), numbers(device, 4, 32)
    flops, result = counted(op, x)
    assert flops == 4000
    assert torch.equal(result, x * x)
    register_flop_formula(op._opoverload.overloadpacket)(lambda *_, **__: 7)
    assert counted(op, x)[0] == 7


def test_a_triton_op_on_a_wrapper_counts_the_tensors_inside(device):
    x = numbers(device, 4, 32)
    flops, result = counted(make_op(), TwoTensor(x, x + 1))
    assert flops == 2 * 4000
    assert torch.equal(result.a, x * x)


@pytest.mark.parametrize("kind", ["bare", "wrapped"])
def test_beside_a_mode_that_takes_only_ordinary_ops(device, kind):
    class Plain(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    with Plain():
        assert counted(lambda x: square(x, KERNELS[kind]()), numbers(device, 4, 32))[0] == 4000


def test_a_compiled_function_counts(device):
    assert counted(torch.compile(square_of_a_view, backend="aot_eager"), numbers(device, 128))[0] == 8000


@pytest.mark.parametrize("decomposed", [True, False])
def test_an_exported_program_counts_by_a_formula_that_comes_later(device, decomposed):
    class Model(torch.nn.Module):
        def forward(self, x, pool):
            square_kernel[(1,)](pool[:2], pool[2:], 64)
            return square_of_a_view(x)

    formula, inputs = flop_registry.pop(square_kernel), (numbers(device, 128), numbers(device, 4, 32))
    program = torch.export.export(Model(), inputs)
    module = (program.run_decompositions() if decomposed else program).module()
    flop_registry[square_kernel] = formula
    flops, result = counted(module, *inputs)
    assert flops == 2000 + 8000
    assert torch.equal(result, square_of_a_view(inputs[0]))


@pytest.mark.once
@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.long
def test_inductor_estimates_by_the_formula(device, dynamic, monkeypatch):
    on_nodes, in_scheduler = [], []

    def estimate(graph):
        on_nodes.extend(count_flops_fx(node) for node in graph.nodes if tth.launch_info(node))

    def estimate_scheduled(nodes):
        with monkeypatch.context() as as_on_a_slow_gpu:
            as_on_a_slow_gpu.setattr(scheduler, "is_gpu", bool)
            as_on_a_slow_gpu.setattr(scheduler, "get_device_tflops", lambda *_, **__: 1e-6)
            as_on_a_slow_gpu.setattr(scheduler, "get_gpu_dram_gbps", lambda *_, **__: 1000)
            in_scheduler.extend(
                (each.estimate_flops(), each.get_estimated_runtime()) for each in nodes if each.estimate_flops()
            )
        return nodes

    passes = {"post_grad_custom_post_pass": estimate, "_pre_fusion_custom_pass": estimate_scheduled}
    with inductor_config.patch(force_disable_caches=True, **passes):
        torch.compile(lambda x: double(square_of_a_view(x)), fullgraph=True, dynamic=dynamic)(numbers(device, 128))
    assert on_nodes == [8000, None]
    assert in_scheduler == [(8000, pytest.approx(8))]  # milliseconds


@pytest.mark.parametrize("costly_first", [True, False])
def test_a_memory_budget_recomputes_the_cheaper_launch(device, costly_first):
    recomputed = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return square(x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def fn(a, b):
        return Square.apply(a).sin().sum() + Square.apply(b).sin().sum() + a.sin().sum() + b.sin().sum()

    def compile_backward(module, inputs):
        launches = filter(None, map(tth.launch_info, module.graph.nodes))
        recomputed.extend(each.arguments["x"].meta["val"].shape[0] for each in launches)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda module, _: torch._functorch.aot_autograd.make_boxed_func(module),
        bw_compiler=compile_backward,
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )
    inputs = [numbers(device, rows, 128 // rows).requires_grad_() for rows in ((64, 2) if costly_first else (2, 64))]
    with torch._functorch.config.patch(activation_memory_budget=0.6):
        torch.compile(fn, backend=backend, fullgraph=True)(*inputs).backward()
    assert recomputed == [2]
