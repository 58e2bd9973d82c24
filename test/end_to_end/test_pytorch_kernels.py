"""Every kernel that PyTorch tests its own capture with, unmodified."""

import importlib.util
import sys
import warnings
from unittest import mock

import pytest
import torch
import triton
from support import assert_matches_eager, numbers
from triton.runtime.jit import KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("legacy_tma"), pytest.mark.usefixtures("plugin")]

N = 256


def load_kernels():
    """The module defines its kernels only if it thinks that there is a GPU."""
    name, probes = "torch.testing._internal.triton_utils", "torch.testing._internal.inductor_utils"
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        patch.setitem(sys.modules, probes, mock.Mock())  # it would spend a minute on probing the C++ compiler
        patch.setattr("torch.utils._triton.has_triton", lambda **_: True)
        spec.loader.exec_module(module)
    return {name: value for name, value in vars(module).items() if isinstance(value, KernelInterface)}


KERNELS = load_kernels()

NOT_LAUNCHED = {
    "zero_negs": "a helper",
    "add_kernel_on_device_tma_old_api": "no supported Triton has its builtins",
    "kernel_inline_asm_rocm_double_quotes": "AMD assembly",
    "kernel_inline_asm_rocm_single_quotes": "AMD assembly",
}


def vector_grid(meta):
    return (triton.cdiv(N, meta["BLOCK_SIZE"]),)


def tile_grid(meta):
    return triton.cdiv(16, meta["BLOCK_SIZE_X"]), triton.cdiv(16, meta["BLOCK_SIZE_Y"])


def matmul(kernel, x, y, out):
    def grid(meta):
        return (triton.cdiv(32, meta["BLOCK_SIZE_M"]) * triton.cdiv(32, meta["BLOCK_SIZE_N"]),)

    product = out.new_zeros(N, dtype=torch.float16)
    # It uses no strides, so its programs write the same elements. Equal inputs make them agree.
    kernel[grid](torch.ones_like(x).half(), torch.ones_like(y).half(), product, x.new_full([1], 32).int(), 32, 32)
    out.copy_(product)


def shift(kernel, x, y, out):
    kernel[(1,)](x.int(), y.int(), out.view(torch.int32), 2, N)


def on_device(kernel, x, y, out):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=x.device))
    kernel[(1, 1)](x, y, out, 16, 16, x.new_empty(384), 16)


# Where the parameters' names do not say enough.
LAUNCHES = {
    "add_kernel_2d_autotuned": lambda kernel, x, y, out: kernel[tile_grid](x, x, out, 16, 16),
    "add_kernel_on_device_tma_new_api": on_device,
    "double_strided_kernel": lambda kernel, x, y, out: kernel[(2, 2)](x, out, 16, 16, 8, 4),
    "inline_asm_kernel_is_pure_false": shift,
    "inline_asm_kernel_is_pure_true": shift,
    "strange_config_matmul_kernel": matmul,
}


def launch_by_names(kernel, x, y, out):
    known = {"in_ptr": x, "in_ptr0": x, "x_ptr": x, "in_ptr1": y, "y_ptr": y, "mask_ptr": x > 7}
    known |= {"ptr": out, "out_ptr": out, "output_ptr": out, "n_elements": N, "numel": N, "stride": 1}
    known |= {"scaling_factor": 2, "add_xy": True, "ARGS_PASSED": "two", "ACTIVATION": "mul2_inplace_kernel"}
    known |= {} if isinstance(kernel, triton.runtime.Autotuner) else {"BLOCK_SIZE": 32}
    kernel[vector_grid](**{name: known[name] for name in kernel.arg_names if name in known})


def is_host_tma(name):
    return "with_tma" in name


@pytest.mark.parametrize("name", [name for name in KERNELS if name not in NOT_LAUNCHED and not is_host_tma(name)])
def test_kernel(device, functional_backend, name):
    if "inline_asm" in name and device == "cpu":
        pytest.skip("the interpreter cannot run assembly")
    if "block_ptr" in name and triton.__version__ >= "3.9":
        pytest.skip("this Triton has no block pointers")
    kernel, launch = KERNELS[name], LAUNCHES.get(name, launch_by_names)

    def fn(x, y, out):
        launch(kernel, x, y, out)
        return out + x

    def make_inputs():
        return [numbers(device, N) for _ in range(3)]

    before = make_inputs()
    fn(*(after := [each.clone() for each in before]))
    assert not torch.equal(after[2], before[2])
    assert_matches_eager(fn, make_inputs, functional_backend)


def test_other_branch_of_the_indirection_kernel(device, backend):
    def fn(x, out):
        KERNELS["indirection_kernel"][vector_grid](x, out, N, 32, "add_kernel")
        return out + x

    assert_matches_eager(fn, lambda: [numbers(device, N), numbers(device, N)], backend)


@pytest.mark.parametrize("api", ["old", "new"])
@pytest.mark.parametrize("blocks", [[32], [16, 32]], ids=["1d", "2d"])
def test_kernel_with_host_descriptors(device, backend, api, blocks):
    kernel = KERNELS[f"add_kernel_with_tma_{len(blocks)}d_{api}_api"]
    legacy = tth.create_1d_tma_descriptor if len(blocks) == 1 else tth.create_2d_tma_descriptor

    def create(t):
        return TensorDescriptor.from_tensor(t, blocks) if api == "new" else legacy(t.data_ptr(), *t.shape, *blocks, 4)

    def fn(x, y):
        out = torch.zeros_like(x)
        grid = tuple(triton.cdiv(size, block) for size, block in zip(x.shape, blocks, strict=True))
        kernel[grid](create(x), create(y), create(out), *blocks)
        return out

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for shape in (25, 40), (37, 72):
        x, y = (numbers(device, *shape[-len(blocks) :]) for _ in range(2))
        assert torch.equal(fn(x, y), x + y)
        assert torch.equal(compiled(x, y), x + y)
