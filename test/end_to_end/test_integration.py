"""Launches with the rest of PyTorch, and questions about the device."""

import itertools
import types

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, double, double_kernel, load_source, numbers, tile_kernel
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import triton_op, wrap_triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

pytestmark = pytest.mark.usefixtures("plugin")


TUNED = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], ["n"])(double_kernel)
_op_numbers = itertools.count()


def new_op(function, mutates_args=()):
    return triton_op(f"test_integration::op{next(_op_numbers)}", function, mutates_args=mutates_args)


def tuned_double(x: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    wrap_triton(TUNED)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    return out


def tiled_double(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    grid = triton.cdiv(x.shape[0], 16), 1
    wrap_triton(tile_kernel)[grid](*(TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, out)))
    return out


@pytest.mark.parametrize("function", [tuned_double, tiled_double])
def test_triton_op_with_its_backward(device, backend, function):
    op = new_op(function)
    op.register_autograd(lambda ctx, grad: op(grad.contiguous()))
    compiled = torch.compile(lambda x: op(x + 1) * 3, backend=backend, fullgraph=True, dynamic=True)
    kernel_side_table.reset_table()
    torch._dynamo.utils.counters.clear()
    for rows in (5, 20, 40):
        x = numbers(device, rows, 32).requires_grad_()
        (out := compiled(x)).sum().backward()
        assert torch.equal(out, (x + 1) * 6)
        assert x.grad.unique().item() == 6
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not kernel_side_table.id_to_kernel


def test_triton_op_that_writes_overlapping_inputs(device, functional_backend):
    def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
        wrap_triton(double_kernel)[(1,)](x, out, 16, BLOCK=16)

    op = new_op(double_into, ["out"])

    def fn(x, out):
        op(x + 0, out)
        return x + 1

    def make_inputs():
        memory = numbers(device, 24)
        return memory[:16], memory[8:]

    assert_matches_eager(fn, make_inputs, functional_backend)


def test_triton_op_that_follows_a_table(device, functional_backend):
    @triton.jit
    def kernel(table, dst):
        tl.store(dst, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))

    def fetch(table: torch.Tensor) -> torch.Tensor:
        out = table.new_empty(1, dtype=torch.float32)
        wrap_triton(kernel)[(1,)](table, out)
        return out

    op = new_op(fetch)

    def fn(x):
        y = x + 1
        return op(torch.tensor([y.data_ptr()], device=device)) * 2

    assert_matches_eager(fn, lambda: [numbers(device, 1)], functional_backend)


EDITED = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(dst):
    tl.store(dst, {value})

KERNELS = [kernel]  # hidden from PyTorch's search of the op's source

@torch.library.triton_op("test_integration::edited", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(KERNELS[0])[(1,)](out)
    return out
"""


def test_caches_see_the_kernel_inside_a_triton_op(device, tmp_path):
    for value in (3, 4):
        torch._dynamo.reset()
        op = load_source(EDITED.format(value=value), tmp_path).op
        assert torch.compile(op, fullgraph=True)(numbers(device, 1)).item() == value


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_launches(device, mode):
    x = numbers(device, 100)
    traced = make_fx(lambda x: tuned_double(double(x + 1)), tracing_mode=mode)(x)
    assert torch.equal(traced(x * 2), (x * 2 + 1) * 4)


def test_inference_mode(device, backend):
    def fn(x):
        with torch.inference_mode():
            y = tuned_double(x)
            double(y[:8], y[8:16])
            return y + 1

    assert_matches_eager(fn, lambda: [numbers(device, 64)], backend)
    with torch.inference_mode():
        assert_matches_eager(lambda x: tuned_double(double(x, x)), lambda: [numbers(device, 64)], backend)


def test_autocast(device, functional_backend):
    def fn(a, b):
        with torch.autocast(device, torch.bfloat16):
            return double(a @ b), double(a)

    assert_matches_eager(fn, lambda: [numbers(device, 4, 4) % 4 for _ in range(2)], functional_backend)


def test_autotuned_launch_in_cond_and_checkpoint(device, functional_backend):
    def fn(x, flag):
        y = torch.utils.checkpoint.checkpoint(tuned_double, x + 1, use_reentrant=False)
        return torch.cond(flag, tuned_double, lambda z: z + 1, (y,))

    compiled, x = torch.compile(fn, backend=functional_backend, fullgraph=True), numbers(device, 40)
    assert torch.equal(compiled(x, torch.tensor(True)), (x + 1) * 4)
    assert torch.equal(compiled(x, torch.tensor(False)), (x + 1) * 2 + 1)


def test_inductors_own_code_is_unchanged(device):
    def code():
        _, (source,) = run_and_get_code(
            torch.compile(lambda x: (x.clone() * 1 + 0).sin().sum(0)), numbers(device, 8, 8)
        )
        return [line for line in source.splitlines() if not line.startswith("#")]

    with_plugin = code()
    tth.uninstall()
    assert code() == with_plugin


@triton.jit
def text_kernel(dst, number, flag, TEXT: tl.constexpr):
    tl.store(dst, number + flag + (100 if TEXT == "plain" else 200))


@pytest.mark.long
def test_cpp_wrapper(device):
    def fn(x, factor):
        y = tiled_double(tuned_double(x + 1))
        text_kernel[(1,)](y[1:], factor * 2, x.shape[0] % 2 == 0, "'''\\\"\n%s ??/ é")
        text_kernel[(x.shape[0],)](y[2:], x.shape[0], True, "plain")
        return y + 1

    compiled = torch.compile(fn, options={"cpp_wrapper": True}, fullgraph=True, dynamic=True)
    for rows, factor in (6, 0.5), (21, 0.25):
        x = numbers(device, rows, 32)
        assert torch.equal(compiled(x, factor), fn(x, factor))


def test_cpp_wrapper_raises_a_launchs_error(device):
    def fn(x, holder):
        descriptor = TensorDescriptor(x, [16, 32], [holder.item(), 1], [16, 32])
        tile_kernel[(1, 1)](descriptor, descriptor)

    with pytest.raises((AssertionError, RuntimeError), match="strides must be 16-byte aligned"):
        torch.compile(fn, options={"cpp_wrapper": True}, fullgraph=True)(numbers(device, 16, 32), torch.tensor(31))


class TwoGpus:
    """Stands for Triton's driver."""

    def __init__(self):
        self.device = 0
        self.utils = types.SimpleNamespace(get_device_properties=lambda index: {"multiprocessor_count": 10 + index})

    def get_current_device(self):
        return self.device

    def get_current_target(self):
        return GPUTarget("cuda", 80 + 10 * self.device, 32)


def test_driver_queries_are_constants_guarded_by_the_device(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", driver := TwoGpus())

    def fn(x):
        active = triton.runtime.driver.active
        workers = active.utils.get_device_properties(active.get_current_device())["multiprocessor_count"]
        return x + workers + active.get_current_target().arch + 1000 * tl.target_info.cuda_capability_geq(9)

    recorder = Recorder()
    compiled = torch.compile(fn, backend=recorder, fullgraph=True, dynamic=True)
    for driver.device, expected in (0, 90), (1, 1101), (0, 90):
        assert compiled(torch.zeros(1)).item() == expected
    assert recorder.graphs == 2


def test_queries_go_to_the_driver_that_is_asked(monkeypatch):
    first, second = TwoGpus(), TwoGpus()
    second.device = 1
    monkeypatch.setattr(triton.runtime.driver, "_active", first)
    compiled = torch.compile(lambda x, asked: x + asked.get_current_target().arch, backend="eager", fullgraph=True)
    assert [compiled(torch.zeros(1), each).item() for each in (first, second)] == [80, 90]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_query_that_is_kept_as_a_bound_method(monkeypatch, is_stored):
    driver = object.__new__(CudaDriver)  # Dynamo skips the functions in its file
    vars(driver).update(get_current_device=lambda: 0, get_device_capability=lambda _: (9, 0))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    query = driver.get_current_target
    if is_stored:
        driver.get_current_target = query
    recorder = Recorder("eager")
    compiled = torch.compile(lambda x: x + query().arch + driver.get_current_target().arch, backend=recorder)
    assert [compiled(torch.zeros(1)).item() for _ in range(2)] == [180, 180] and recorder.graphs == 1


def test_queries_that_need_no_gpu():
    def fn(x):
        return x + torch.cuda.device_count() + torch.cuda.is_available() + callable(torch.cuda.device_count)

    assert torch.compile(fn, backend="eager", fullgraph=True)(torch.zeros(1)) == fn(torch.zeros(1))


@pytest.mark.gpu
def test_queries_about_a_real_gpu():
    def fn(x):
        active, properties = triton.runtime.driver.active, torch.cuda.get_device_properties(x.device)
        answers = (
            active.get_current_device(),
            active.get_current_target(),
            active.get_active_torch_device(),
            active.get_device_capability(0),
            active.utils.get_device_properties(0)["max_shared_mem"],
            tl.target_info.is_cuda(),
            properties.multi_processor_count,
            torch.cuda.get_device_properties("cuda").major,
            torch.cuda.get_device_capability() >= (9, 0),
            "H" in torch.cuda.get_device_name(),
            torch.cuda.current_device(),
            torch.cuda.device_count(),
            torch.cuda.is_available(),
            torch.cuda.is_bf16_supported(),
        )
        with torch.cuda.device(x.device):
            return double(x), answers

    x = numbers("cuda", 64)
    assert torch.compile(fn, fullgraph=True)(x)[1] == fn(x)[1]
