"""PyTorch's graph passes beside a launch."""

import copy
import importlib

import pytest
import torch
import triton
import triton.language as tl
from support import assert_matches_eager, double, double_kernel, numbers
from torch._inductor import config
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    PatternMatcherPass,
    fwd_only,
    register_graph_pattern,
    register_replacement,
)
from torch._inductor.utils import run_and_get_code
from torch.library import wrap_triton
from torch.nn.functional import linear

import torch_triton_hop as tth
from torch_triton_hop.errors import UnsupportedModeError

pytestmark = [pytest.mark.usefixtures("plugin"), pytest.mark.once]


@pytest.fixture(autouse=True)
def no_graph_caches():
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def wrapped(x):
    out = torch.empty_like(x)
    wrap_triton(double_kernel)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), BLOCK=64)
    return out


def in_place_on_a_clone(x):
    copied = x.clone()
    return double(copied, copied)


def by_halves(x):
    out, half = torch.zeros_like(x), x.shape[0] // 2
    double(x[:half], out[:half])
    double(x[half:], out[half:])
    return out


TUNED = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])(double_kernel)


def tuned(x):
    out = torch.empty_like(x)
    TUNED[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


def replacing(replacement, device, stage="post_grad_custom_post_pass"):
    """Replaces `x.abs() + x`, which doubles a positive number."""
    patterns = PatternMatcherPass()
    register_replacement(lambda x: x.abs() + x, lambda x: replacement(x), [numbers(device, 8)], fwd_only, patterns)
    return config.patch({stage: patterns.apply})


@pytest.mark.parametrize("replacement", [wrapped, double, in_place_on_a_clone, by_halves, tuned])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_launch_replaces_a_pattern(device, replacement, dynamic):
    def fn(x):
        y = x + 1
        return (y.abs() + y) * 3, y

    with replacing(replacement, device):
        compiled, x = torch.compile(fn, fullgraph=True, dynamic=dynamic), numbers(device, 128)
        result, (code,) = run_and_get_code(compiled, x)
        torch.testing.assert_close(result, fn(x))
        torch.testing.assert_close(compiled(x[:96]), fn(x[:96]))
    assert "launch_double_kernel" in code


@pytest.mark.parametrize("stage", ["joint_custom_pre_pass", "post_grad_custom_pre_pass"])
@pytest.mark.long
def test_a_launch_replaces_a_pattern_in_training(device, stage):
    def fn(x, weight):
        return (x.abs() + x) * weight

    x, weight = numbers(device, 128), numbers(device, 128).requires_grad_()
    with replacing(wrapped, device, stage):
        _, codes = run_and_get_code(lambda: torch.compile(fn, fullgraph=True)(x, weight).sum().backward())
    assert torch.equal(weight.grad, 2 * x)
    assert "launch_double_kernel" in "".join(codes)


@pytest.mark.long
def test_a_replacement_that_writes_its_input_leaves_the_graphs_value_alone(device):
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(torch.ops.aten.mul.Tensor, Arg(), 2), pass_dict=patterns)
    def replace(match, x):
        match.replace_by_example(lambda x: double(x, x), [x])

    with config.patch(post_grad_custom_post_pass=patterns.apply):
        assert_matches_eager(lambda x: x * 2 + x, lambda: (numbers(device, 128),), "inductor")


def test_a_replacement_that_prints_is_refused(device):
    @triton.jit
    def print_kernel(x):
        tl.device_print("x", tl.load(x))

    def replacement(x):
        print_kernel[(1,)](x)
        return x * 2

    with replacing(replacement, device), pytest.raises(Exception, match=UnsupportedModeError.__name__):
        torch.compile(lambda x: x.abs() + x, fullgraph=True)(numbers(device, 8))


@pytest.mark.parametrize("stage", ["pre", "post"])
@pytest.mark.long
def test_batched_matmuls_keep_their_strides(device, stage):
    def fn(x, a, b):
        written = linear(x, b)
        return double(linear(x, a)), double(written, written)

    name = {"pre": "batch_linear_lhs", "post": "batch_linear_post_grad"}[stage]
    with config.patch({f"{stage}_grad_fusion_options": {name: {"min_fuse_set_size": 2}}}):
        assert_matches_eager(fn, lambda: [numbers(device, rows, 8) for rows in (4, 8, 8)], "inductor")


class OnWeights(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(numbers(device, 128), requires_grad=False)
        self.register_buffer("state", numbers(device, 128))

    def forward(self, x):
        double(self.state[:64], self.state[:64])
        return x + double(self.weight) + self.state


@pytest.mark.long
def test_freezing_keeps_a_launch_on_weights(device, monkeypatch):
    model, x = OnWeights(device), numbers(device, 128)
    reference, launches = copy.deepcopy(model), []
    with config.patch(freezing=True), torch.no_grad():
        compiled = torch.compile(model, fullgraph=True)
        assert torch.equal(compiled(x), reference(x))
        expected = reference(x)
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", launches.append)
        assert torch.equal(compiled(x), expected)
    assert len(launches) == 2


@pytest.mark.parametrize("folder", ["torch._inductor.constant_folding", "torch._export.passes.constant_folding"])
def test_folding_a_program_keeps_a_launch_on_weights(device, folder, monkeypatch):
    class Model(OnWeights):
        def forward(self, x):
            return x + double(self.weight, self.weight * 0)

    model, x = Model(device), numbers(device, 128)
    module = torch.export.export(model, (x,)).run_decompositions().module()
    folder = importlib.import_module(folder)
    monkeypatch.setattr(folder.ConstantFolder, "is_impure", lambda *_: False)  # it names ops of another package
    folder.constant_fold(module)
    assert len(list(filter(tth.launch_info, module.graph.nodes))) == 1
    assert torch.equal(module(x), model(x))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
@pytest.mark.long
def test_a_base_of_a_dtype_that_inductor_cannot_compute_with(device, dtype):
    def fn(x):
        out = torch.empty_like(x)
        double(x.view(torch.uint8), x.view(torch.uint8))
        double(x.view(torch.uint8), out.view(torch.uint8))
        return [each.view(torch.uint8) for each in (out, x)]

    x = numbers(device, 64, dtype=torch.uint8)
    expected = fn(x.clone().view(dtype))
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x.view(dtype)), expected, rtol=0, atol=0)


def writes_a_part_of_a_cat(x):
    parts = x @ x, x.sum(0, keepdim=True) @ x
    joined = torch.cat(parts)
    return joined, double(parts[0], parts[0])


def writes_a_cat(x):
    parts = x @ x, x.sum(0, keepdim=True) @ x
    joined = torch.cat(parts)
    return double(joined, joined), parts[0] + 1


def writes_what_is_split_off_a_cat(x):
    y = x + 1
    first, second = torch.cat([y, y.clone()]).split(8)
    double(second.t(), first)
    return first, second, y


def steps_into_the_next_part_of_a_cat(x):
    first, _ = torch.cat([x + 1, x + 2]).split(8)
    return double(first, x.new_zeros(128), 128)


def writes_one_of_two_equal_fills(x):
    written, other = torch.ones_like(x), torch.ones_like(x)
    return double(written, written) + x, other + x


@pytest.mark.parametrize(
    "fn",
    [
        writes_a_part_of_a_cat,
        writes_a_cat,
        writes_what_is_split_off_a_cat,
        steps_into_the_next_part_of_a_cat,
        writes_one_of_two_equal_fills,
    ],
)
@pytest.mark.long
def test_tensors_that_inductor_would_merge(device, fn):
    assert_matches_eager(fn, lambda: (numbers(device, 8, 8),), "inductor")


def test_a_pass_that_sorts_nodes_keeps_reads_on_their_side_of_a_launch(device):
    canonicalize = pytest.importorskip("torch.fx.passes.canonicalize", reason="it came with torch 2.14")
    graph = torch._dynamo.export(lambda x: double(x, x))(numbers(device, 8)).graph_module.graph
    (launch,) = filter(tth.launch_info, graph.nodes)
    assert not canonicalize._is_safe_to_reorder(launch)
