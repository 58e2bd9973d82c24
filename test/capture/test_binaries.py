"""Code that warms a kernel up, reads the binary, and launches that."""

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, numbers

from torch_triton_hop.compat.triton_binary import options_of
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin", "launches")


@pytest.fixture
def kernel():
    @triton.jit
    def kernel(x, out, rows, COLUMNS: tl.constexpr, num_stages: tl.constexpr):
        i = tl.arange(0, COLUMNS)
        for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=num_stages):
            tl.store(out + row * COLUMNS + i, tl.load(x + row * COLUMNS + i) + tl.num_programs(0))

    return kernel


def persistent(kernel, x, by_dtype=False):
    out, (rows, columns) = torch.empty_like(x), x.shape
    pointers = (x.dtype, x.dtype) if by_dtype else (x, out)
    binary = kernel.warmup(*pointers, rows, COLUMNS=columns, num_stages=2, num_warps=8, grid=(1,))
    binary._init_handles()
    programs = 64 // (binary.n_regs + binary.metadata.num_warps) + binary.metadata.shared
    binary[(min(rows, programs), 1, 1)](x, out, rows, columns, 2)
    return out + 1


@pytest.mark.parametrize(("compiler", "by_dtype"), [("inductor", False), ("aot_eager", True)])
def test_a_grid_from_the_registers_of_a_binary(device, kernel, compiler, by_dtype):
    recorder = Recorder(compiler)
    compiled = torch.compile(persistent, backend=recorder, fullgraph=True, dynamic=True)
    for rows in (20, 3, 32):
        x = numbers(device, rows, 8)
        assert torch.equal(compiled(kernel, x, by_dtype), persistent(kernel, x, by_dtype))
    assert recorder.graphs == 2  # a multiple of 16 has another binary
    description = Description.from_text(recorder.launches[0].args[0])
    assert description.options == {"num_warps": 8}
    assert description.call_arguments(lambda *_: None).kwargs["num_stages"] == 2


@pytest.mark.parametrize("strict", [False, True])
def test_a_binary_is_exported(device, kernel, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return persistent(kernel, x)

    x = numbers(device, 20, 8)
    assert torch.equal(torch.export.export(Model(), (x,), strict=strict).module()(x), Model()(x))


def test_a_binary_that_is_kept_runs_with_its_own_constants(device, kernel):
    binaries = {}

    def fn(x):
        if "only" not in binaries:
            binaries["only"] = kernel.warmup(x, x, 1, 8, 1, grid=(1,))
        out = torch.zeros_like(x)
        binaries["only"][(1, 1, 1)](x, out, 1, 4, 1)
        return out

    compiled, x = torch.compile(fn, backend="aot_eager", fullgraph=True), numbers(device, 8)
    for _ in range(2):
        assert torch.equal(compiled(x), x + 1)


@pytest.mark.parametrize(("folder", "options"), [("/other/triton/backends/nvidia/lib", {}), ("/the/users", None)])
def test_a_cached_binary_may_name_the_libdevice_of_another_installation(kernel, folder, options):
    binary = kernel.warmup(torch.int32, torch.int32, 1, 8, 1, grid=(1,))
    binary.metadata = binary.metadata._replace(extern_libs=[["libdevice", f"{folder}/libdevice.10.bc"]])
    assert options_of(binary) == options


def test_a_binary_for_another_dtype_runs_in_eager(device, kernel):
    binary, x = kernel.warmup(torch.int32, torch.int32, 1, 8, 1, grid=(1,)), numbers(device, 8)

    def fn(x):
        binary[(1, 1, 1)](x * 1, x, 1, 8, 1)

    with pytest.raises(UnsupportedLaunchError, match="another type of `x`"):
        torch.compile(fn, backend="eager", fullgraph=True)(x)
    torch._dynamo.reset()
    fn(expected := x.clone())
    torch.compile(fn, backend=(recorder := Recorder()))(x)
    assert torch.equal(x, expected)
    assert not recorder.launches
