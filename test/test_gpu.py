"""The C launcher on a real GPU."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from support import assert_matches_eager, double, numbers, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.errors import DriverError
from torch_triton_hop.runtime import site

pytestmark = pytest.mark.gpu


def double_tiles(x):
    out = torch.empty_like(x)
    grid = triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 32)
    tile_kernel[grid](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32]))
    return out


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.setattr(site, "run_directly", lambda launch: pytest.fail("the launch went through Triton"))


def test_compiled_launch_uses_eagers_binary(fast_path_only):
    @triton.jit
    def kernel(dst, n):
        tl.store(dst + tl.arange(0, 128), n)

    def fn(x):
        kernel[(1,)](x, x.numel())

    sizes = 128, 144, 131
    for size in sizes:
        fn(torch.zeros(size, device="cuda"))
    binaries = dict(kernel.device_caches[0][0])
    compiled = torch.compile(fn, dynamic=True, fullgraph=True)
    for size in sizes:
        compiled(x := torch.zeros(size, device="cuda"))
        assert x[0].item() == size
    assert kernel.device_caches[0][0] == binaries


def test_tensor_maps_follow_changing_addresses_and_shapes(fast_path_only):
    compiled = torch.compile(double_tiles, dynamic=True, fullgraph=True)
    inputs = [numbers("cuda", rows, columns) for rows in (20, 300, 1000) for columns in (36, 512)]
    outputs = [compiled(x) for x in inputs * 2]
    assert all(torch.equal(out, x * 2) for out, x in zip(outputs, inputs * 2, strict=True))


def test_launch_uses_the_current_stream(fast_path_only):
    compiled, x = torch.compile(double_tiles, fullgraph=True), torch.zeros(32, 64, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on another stream, the launch would overtake the fill
        x.fill_(3)
        assert compiled(x).eq(6).all()


def test_launches_from_new_threads(fast_path_only):
    compiled, results = torch.compile(double_tiles, fullgraph=True), {}
    inputs = [numbers("cuda", 32, 64) for _ in range(4)]
    compiled(inputs[0])

    def work(index):
        results[index] = [compiled(inputs[index]) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.stack(results[index]).eq(x * 2).all() for index, x in enumerate(inputs))


def test_cuda_graphs_replay_descriptors(fast_path_only):
    compiled = torch.compile(lambda x: double_tiles(double_tiles(x + 1)), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = numbers("cuda", 32, 64)
        assert torch.equal(compiled(x), (x + 1) * 4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_driver_error_is_raised():
    def fn(x):
        tile_kernel[(1, 70000)](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(x, [16, 32]))

    with pytest.raises(DriverError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        torch.compile(fn, fullgraph=True)(numbers("cuda", 16, 32))


def test_too_much_shared_memory_raises_tritons_error():
    def fn(x):
        tile_kernel[(1, 1)](TensorDescriptor.from_tensor(x, [256, 256]), TensorDescriptor.from_tensor(x, [256, 256]))

    compiled = torch.compile(fn, fullgraph=True)
    for _ in range(2):
        with pytest.raises(triton.OutOfResources):
            compiled(numbers("cuda", 256, 256))


def test_host_tensor_among_gpu_tensors():
    def fn(x, out):
        return double(x, out) + 1

    assert_matches_eager(fn, lambda: [numbers("cpu", 64).pin_memory(), numbers("cuda", 64)], "inductor")
    with pytest.raises(ValueError, match="cpu tensor"):
        torch.compile(fn)(numbers("cpu", 64), numbers("cuda", 64))


def test_cpu_tensors_are_interpreted_beside_a_gpu():
    compiled = torch.compile(double, fullgraph=True)
    for device in ("cuda", "cpu", "cuda"):
        x = numbers(device, 100)
        assert torch.equal(compiled(x), x * 2)


def test_tensors_on_another_device(fast_path_only):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = numbers("cuda:1", 32, 64)
    assert torch.equal(torch.compile(double_tiles, fullgraph=True)(x), x * 2)
    assert torch.cuda.current_device() == 0
