"""On a GPU, PyTorch launches Triton kernels of its own: Inductor's, and some behind ATen ops. They run as before."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from deployed import export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_hop as tth

pytestmark = pytest.mark.gpu

NO_ASSERTS = {"size_asserts": False, "alignment_asserts": False, "scalar_asserts": False}
TEMPLATES = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 1}
OPTIONS = {
    "fx_wrapper": {"fx_wrapper": True, **NO_ASSERTS},
    "cpp_wrapper": {"cpp_wrapper": True},
    "cuda_graphs": {"triton.cudagraphs": True},
    "combo_kernels": {"combo_kernels": True},
    "descriptors": {"triton.use_tensor_descriptor": True, "assume_aligned_inputs": True},
    "tma_templates": {**TEMPLATES, "triton.enable_persistent_tma_matmul": True},
}


def assert_same_with_the_plugin(fn, device, *shapes, dtype=torch.float32):
    def result(context):
        torch._dynamo.reset()
        torch.manual_seed(0)
        inputs = [torch.randint(-2, 3, shape, device=device).to(dtype) for shape in shapes]  # sums stay exact
        with context(), torch.compiler.config.patch(force_disable_caches=True):
            return fn(*inputs)

    torch.testing.assert_close(result(contextlib.nullcontext), result(tth.install))


def layer(x, weight):
    return (x @ weight).relu().sum(1) + 1, x * 2


@pytest.mark.parametrize("options", OPTIONS)
def test_inductors_modes(device, options):
    def thrice(*inputs):
        compiled = torch.compile(layer, fullgraph=True, options=OPTIONS[options])
        return [[each.clone() for each in compiled(*inputs)] for _ in range(3)]

    assert_same_with_the_plugin(thrice, device, (128, 64), (64, 128), dtype=torch.float16)


def test_an_fx_graph_compiled_ahead_of_time(device):
    def fn(*inputs):
        module = export(layer, *inputs).module()
        return torch._inductor.aot_compile(module, inputs, options=OPTIONS["fx_wrapper"])(*inputs)

    assert_same_with_the_plugin(fn, device, (128, 64), (64, 128))


def test_flex_attention(device):
    def fn(*inputs):
        out = torch.compile(flex_attention, fullgraph=True)(*(each.requires_grad_() for each in inputs))
        return out, torch.autograd.grad(out.sum(), inputs)

    assert_same_with_the_plugin(fn, device, *[(1, 2, 128, 16)] * 3, dtype=torch.float16)


def counted(fn, *inputs):
    with FlopCounterMode(display=False) as counter:
        return fn(*inputs), counter.get_total_flops()


def traced(fn, *inputs):
    graph = make_fx(fn)(*inputs)
    return graph(*inputs), len(graph.graph.nodes)


WAYS = {
    "eager": lambda fn, *inputs: fn(*inputs),
    "vmap": lambda fn, *inputs: torch.vmap(fn)(*(torch.stack([each, -each]) for each in inputs)),
    "grad": lambda fn, *inputs: torch.func.grad(lambda *args: fn(*args).sum())(*inputs),
    "flop_counter": counted,
    "make_fx": traced,
    "export": lambda fn, *inputs: export(fn, *inputs).module()(*inputs),
    "compile": lambda fn, *inputs: torch.compile(fn, fullgraph=True)(*inputs),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_outer_product(device, way):
    """In torch 2.16, a Triton kernel computes it."""
    assert_same_with_the_plugin(
        lambda *inputs: WAYS[way](lambda a, b: torch.bmm(a, b) + 1, *inputs), device, (3, 17, 1), (3, 1, 9)
    )


@pytest.mark.parametrize("way", ["eager", "flop_counter", "breaks"])
def test_a_block_sparse_product(device, way):
    def linear(x, weight):
        return F.linear(x, weight.to_sparse_bsr((16, 16))) + 1

    run = WAYS.get(way, lambda fn, *inputs: torch.compile(fn)(*inputs))
    assert_same_with_the_plugin(lambda *inputs: run(linear, *inputs), device, (64, 64), (64, 64), dtype=torch.float16)
