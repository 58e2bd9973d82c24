"""What programs and stored artifacts rely on. Add to these expectations, and never accept a change to them.

A kernel's hash and a function's digest are part of the stored formats: with another, all that is stored would be stale.
"""

import inspect
import json
import sys

import pytest
import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.ops.hop import LaunchOperator

pytestmark = pytest.mark.usefixtures("plugin")


GAIN = tl.constexpr(3)


@triton.jit
def amplified(x, shift=1):
    return x * GAIN + shift


@triton.jit(do_not_specialize=["n"])
def copy_kernel(src, dst, n, FINISH: tl.constexpr, DTYPE: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(dst + i, FINISH(src.load([0])).to(DTYPE), i < n)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32}, num_warps=2)], key=["n"])
@triton.jit
def tuned_kernel(x, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(x + i, amplified(tl.load(x + i, i < n)), i < n)


class Model(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        copy_kernel[(1,)](TensorDescriptor.from_tensor(x, [16]), out, 16, amplified, tl.float32)
        tuned_kernel[(1,)](out, 16)
        return out


def test_public_signatures():
    def parameters(function):
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        return signature.replace(parameters=bare, return_annotation=signature.empty)

    public = {name: getattr(tth, name) for name in tth.__all__} | {"captured_graphs": tth.testing.captured_graphs}
    lines = [f"{name}{parameters(each)}" for name, each in public.items() if inspect.isfunction(each)]
    assert_expected_inline(
        "\n".join(lines),
        """\
analyze(kernel, /, *args, **kwargs)
create_1d_tma_descriptor(ptr, dim, block_dim, element_size)
create_2d_tma_descriptor(ptr, dim1, dim0, block_dim1, block_dim0, element_size)
enable_legacy_tma()
explain(fn, /, *args, **kwargs)
fast_launch(kernel)
install(*, trace_through=())
launch_info(node)
precompile(launches, workers=None, *, target=None)
sticky_cache(name, directory=None)
uninstall()
warmup(kernel, /, *args, **kwargs)
captured_graphs(fn, /, *args, **kwargs)""",
    )


def test_ops_that_exported_programs_name():
    names = "address_table assert_address assert_apart assert_comparison assert_layout byte_distance"
    names += " compute float_in forward_only int_in raise_if"
    assert_expected_inline(
        "\n".join(str(getattr(torch.ops.triton_hop, name).default._schema) for name in names.split()),
        """\
triton_hop::address_table(Tensor?[] tensors, SymInt[] offsets, SymInt[] shape, ScalarType dtype, Device place, bool pin_memory) -> Tensor
triton_hop::assert_address(Tensor tensor, Tensor? other, SymInt offset, SymInt modulus) -> ()
triton_hop::assert_apart(Tensor[] tensors, SymInt[] groups, SymInt[] written) -> ()
triton_hop::assert_comparison(SymInt left, str name, SymInt right, bool answer, str line) -> ()
triton_hop::assert_layout(Tensor tensor, SymInt[] dims, SymInt[] strides, str line) -> ()
triton_hop::byte_distance(Tensor view, Tensor base) -> SymInt
triton_hop::compute(str function, Scalar first, Scalar? second=None) -> Scalar
triton_hop::float_in(Tensor holder) -> Scalar
triton_hop::forward_only(Tensor(a) result, Tensor[] arguments, str name) -> Tensor(a)
triton_hop::int_in(Tensor holder) -> SymInt
triton_hop::raise_if(SymInt fails, str error, str message, str block, Tensor[] tensors, Scalar[]? numbers) -> ()""",
    )


def test_launch_descriptions(device):
    graph = torch.export.export(Model(), (torch.ones(16, device=device),)).graph
    texts = [node.args[0] for node in graph.nodes if isinstance(node.target, LaunchOperator)]
    assert_expected_inline(
        "\n".join(texts),
        """\
{"kernel": "test_released:copy_kernel#721d45e8eba39494d259", "parameters": {"src": "descriptor float32", "dst": "pointer float32", "n": "scalar", "FINISH": {"constant": {"function": "test_released:amplified#dac354e475affd8cde81"}}, "DTYPE": {"constant": {"dtype": "fp32"}}}, "positional": 5, "writes": ["dst"], "own_scratch": true, "version": 1}
{"kernel": "test_released:tuned_kernel#48555bf1259576d0e063", "parameters": {"x": "pointer float32", "n": "scalar"}, "positional": 2, "writes": ["x"], "own_scratch": true, "tuning": {"tuner": "9b2e888adb8b81555f0e.0", "variants": [[{}, {}, {}]], "calls_hooks": false, "number": 0}, "version": 1}""",
    )


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a digest of bytecode holds for one version of Python")
def test_digests_of_a_sticky_cache(sticky):
    sticky.wrap(Model.forward, "compile")(Model(), torch.ones(16))
    assert_expected_inline(
        json.dumps(sticky.variants()[0]["sources"], indent=1),
        """\
{
 "self.__class__.forward": "8f8ae1ff117fbcdb5c1a",
 "global.copy_kernel": "9467f2599746b945d964",
 "global.amplified": "6e80a02aab8b906c2c72",
 "global.tuned_kernel": "3246a3088de1e0bad0db"
}""",
    )
