"""The C launcher on a real GPU."""

import contextlib
import contextvars
import ctypes
import os
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import assert_matches_eager, double, numbers, run_python, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import DriverError
from torch_triton_hop.runtime import saved_tensors
from torch_triton_hop.runtime.launcher import call_site

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("plugin")]


def double_tiles(x):
    out = torch.empty_like(x)
    grid = triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 32)
    tile_kernel[grid](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32]))
    return out


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.setattr(call_site, "run_directly", lambda launch: pytest.fail("the launch went through Triton"))
    monkeypatch.setattr(call_site, "make_replay", lambda *args: pytest.fail("the launch went through Triton"))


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
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(lambda x: double_tiles(double_tiles(x + 1)), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = numbers("cuda", 32, 64)
        assert torch.equal(compiled(x), (x + 1) * 4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def fast_tiles(x, out, kernel):
    grid = triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 32)
    kernel[grid](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32]))
    return out


def test_fast_launch_on_side_streams_of_new_threads(launches):
    kernel, results = tth.fast_launch(tile_kernel), []

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(32, 64, device="cuda")
            torch.cuda._sleep(100_000_000)  # on another stream, the launches would overtake the fill
            x.fill_(value)
            results.append(torch.stack([fast_tiles(x, torch.empty_like(x), kernel) for _ in range(200)]).eq(2 * value))
            torch.cuda.current_stream().synchronize()

    threads = [threading.Thread(target=work, args=(value,)) for value in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [each.all().item() for each in results] == [True] * 4
    assert len(launches) <= 8


@pytest.mark.parametrize("way", ["fast_launch", "compiled"])
def test_capture_in_a_cuda_graph(way):
    kernel = tth.fast_launch(tile_kernel)
    fn = torch.compile(fast_tiles, fullgraph=True) if way == "compiled" else fast_tiles
    x, y, z = (torch.zeros(32, 64, device="cuda") for _ in range(3))
    for _ in range(2):
        fn(x, y, kernel)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fn(fn(x, y, kernel), z, kernel)
    fn(z, x, kernel)  # the graph has its own copy of each tensor map
    x.fill_(3)
    graph.replay()
    assert z.eq(12).all()


@pytest.mark.skipif(not hasattr(torch.cuda.CUDAGraph, "capture_end_pre"), reason="needs torch 2.14")
def test_a_capture_that_ends_in_steps_keeps_its_writes():
    x, graph = numbers("cuda", 100), torch.cuda.CUDAGraph()
    double(x, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        double(x, x)
        graph.capture_end_pre()
        graph.instantiate()
        graph.capture_end_post()
    assert "replay" in vars(graph) and not saved_tensors.CAPTURES


def test_clusters_dependent_launches_and_scratch_memory(fast_path_only):
    @triton.jit
    def kernel(x, n):
        described = tl.make_tensor_descriptor(x, [n], [1], [1024])
        described.store([tl.program_id(0) * 1024], described.load([tl.program_id(0) * 1024]) + 1)

    def fn(x):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        for options in {}, {"num_ctas": 2}, {"launch_pdl": True}, {"launch_cooperative_grid": True}:
            kernel[(3,)](x, x.numel(), **options)

    contextvars.copy_context().run(assert_matches_eager, fn, lambda: [numbers("cuda", 3000)], "inductor")


def growth_over_a_million_launches(way):
    kernel, memory = tth.fast_launch(tile_kernel), torch.zeros(2**20, device="cuda")

    def fifty(x):
        described = TensorDescriptor.from_tensor(x, [16, 32])
        for _ in range(50):
            kernel[(1, 1)](described, described)

    def resident_bytes_after(calls):
        for step in calls:
            fn(memory[4 * step :][: 64 * (2 + step % 4001)].view(-1, 64).detach())
            torch.cuda.synchronize()  # or the driver's queue could grow
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    fn = torch.compile(fifty, dynamic=True, fullgraph=True) if way == "compiled" else fifty
    before = resident_bytes_after(range(2000))
    return resident_bytes_after(range(2000, 22000)) - before


@pytest.mark.parametrize("way", ["fast_launch", "compiled"])
def test_memory_stays_flat_over_a_million_launches(way):
    """In a new process. After the profiler and then a CUDA graph, PyTorch alone leaks 32 bytes at each launch."""
    code = f"from test_gpu import *; tth.install(); print(growth_over_a_million_launches({way!r}))"
    assert int(run_python("-c", code, cwd=Path(__file__).parent)) < 2**21  # two bytes a launch


def test_driver_error_is_raised():
    def fn(x):
        tile_kernel[(1, 70000)](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(x, [16, 32]))

    with pytest.raises(DriverError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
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


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("way", [None, "fast_launch", "eager", "aot_eager", "inductor"])
def test_a_launch_on_pinned_tensors_runs_on_the_current_stream(way, tuned):
    @triton.jit
    def add_to(src, dst, BLOCK: tl.constexpr = 64):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(dst + i, tl.load(dst + i) + tl.load(src + i))

    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    kernel = triton.autotune(configs, [])(add_to) if tuned else add_to
    kernel = tth.fast_launch(kernel) if way == "fast_launch" else kernel

    def fn(src, dst):
        kernel[lambda meta: (128 // meta["BLOCK"],)](src, dst)

    is_compiled = way not in (None, "fast_launch")
    call = torch.compile(fn, backend=way, fullgraph=True) if is_compiled else fn
    src, dst, threes = torch.ones(128).pin_memory(), torch.zeros(128).pin_memory(), torch.full((128,), 3.0).cuda()
    call(src, dst)
    torch.cuda.synchronize()
    assert dst.eq(1).all() or not is_compiled  # Triton's own tuning restores nothing
    assert not tuned or len(kernel.cache) == 1
    dst.zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on the host or on another stream, the launch would overtake the copy
        src.copy_(threes, non_blocking=True)
        call(src, dst)
    torch.cuda.synchronize()
    assert dst.eq(3).all()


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


@triton.jit
def note_sm_kernel(out):
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.store(out + tl.program_id(0), sm)


def note_sms(out):
    note_sm_kernel[(out.numel(),)](out)
    return out


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@contextlib.contextmanager
def made_current(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


@pytest.fixture
def green():
    from torch.cuda.green_contexts import GreenContext

    torch.zeros(1, device="cuda")
    try:
        return GreenContext.create(num_sms=16, device_id=0)
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs green contexts: {error}")


@pytest.mark.parametrize("entered_by", ["stream", "context"])
@pytest.mark.parametrize("way", ["fast_launch", "aot_eager", "inductor", "package"])
def test_a_launch_keeps_to_the_sms_of_a_green_context(green, way, entered_by, tmp_path):
    if (way, entered_by) == ("inductor", "context"):
        pytest.skip("Inductor's own wrapper calls set_device, which leaves the context, with or without a launch")
    out, fast = torch.zeros(2**16, dtype=torch.int32, device="cuda"), tth.fast_launch(note_sm_kernel)
    if way == "package":
        program, path = export(note_sms, out, dynamic=None), str(tmp_path / "model.pt2")
        call = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program, package_path=path))
    elif way == "fast_launch":
        call = lambda out: fast[(out.numel(),)](out)  # noqa: E731
    else:
        call = torch.compile(note_sms, backend=way, fullgraph=True)

    def sms_of(function, place):
        with place:
            before = current_context()
            function(out)
            assert current_context() == before
            torch.cuda.current_stream().synchronize()
        return set(out.tolist())

    stream = green.Stream()
    enter = (lambda: torch.cuda.stream(stream)) if entered_by == "stream" else (lambda: made_current(green))
    eagers = sms_of(note_sms, enter())
    for _ in range(2):  # the binary is first loaded in the green context
        assert sms_of(call, enter()) == eagers
        assert sms_of(call, contextlib.nullcontext()) > eagers
