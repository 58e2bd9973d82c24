"""Compiled launches that go through Triton's launcher skip the rest of Triton's launch, and do all that it does."""

import collections
import contextlib
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from support import assert_matches_eager, double_kernel, numbers, tile_kernel
from torch.profiler import profile
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.runtime import scratch
from torch_triton_hop.runtime.launcher import call_site, extension, replay

pytestmark = pytest.mark.usefixtures("plugin", "launches")

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="changes the mock GPU")
Sizes = collections.namedtuple("Sizes", "rows scale")


@pytest.fixture
def seen(launches, monkeypatch):
    """What a launch hook is told."""
    told = []
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda metadata: told.append(metadata.get())])
    return told


@pytest.fixture
def other_vendor(launches, monkeypatch):
    monkeypatch.setattr(call_site.CallSite, "_why_never_packed", lambda site: "the GPU is not NVIDIA's")


@pytest.fixture
def slow(monkeypatch):
    """The kernels whose compiled launches take all of Triton's launch."""
    names, run = [], call_site.run_directly
    monkeypatch.setattr(
        call_site, "run_directly", lambda each: names.append(each.description.kernel.short_name) or run(each)
    )
    return names


def compiled_doubling(**options):
    kernel = triton.jit(double_kernel.fn)
    return kernel, torch.compile(lambda x, n: [kernel[(1,)](x, x, n, BLOCK=64), x][1], fullgraph=True, **options)


@pytest.mark.parametrize(
    ("way", "options"),
    [("seen", {}), ("other_vendor", {}), pytest.param("seen", {"cpp_wrapper": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_every_kind_of_argument(request, device, slow, way, options):
    request.getfixturevalue(way)
    doubling, tiles = triton.jit(double_kernel.fn), triton.jit(tile_kernel.fn)
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16)], [], restore_value=["dst"])(doubling)

    @triton.jit
    def fill(address, sizes, unused, shift=3):
        tl.store(address.to(tl.pointer_type(tl.float32)) + sizes.rows, sizes.scale + shift)

    def fn(x, y):
        doubling[(1,)](x, y, x.numel(), BLOCK=256)
        tiles[(1, 1)](*(TensorDescriptor.from_tensor(each[1:], [4, 32]) for each in (y, x)))
        doubling[(x.shape[0] // 4,)](y.view(torch.int32)[1:], x.view(torch.int32), 3, BLOCK=4)
        fill[(1,)](y.data_ptr() + 4 * x.shape[0], Sizes(x.shape[0], 0.5), None)
        tuned[(1,)](x, y[2:], 5)

    for rows in (3, 5, 5, 16):
        make_inputs = lambda rows=rows: [numbers(device, rows, 32) for _ in range(2)]  # noqa: E731
        assert_matches_eager(fn, make_inputs, "inductor", dynamic=True, options=options)
    assert slow == []


def test_a_hook_is_told_what_eager_tells_it(device, seen, slow):
    @triton.jit(launch_metadata=lambda grid, _, args: {"told": (grid, args["x"].data_ptr(), args["n"], args["STEP"])})
    def kernel(x, n, STEP: tl.constexpr = 2):
        tl.store(x + n, STEP)

    def fn(x):
        kernel[(x.shape[0], 2, 1)](x[3:], x.shape[0] - 4)

    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    for size in (5, 20, 21, 22):  # the number is 1, a multiple of 16, and neither
        seen.clear()
        fn(x := numbers(device, size)), compiled(x)
        assert len(seen) == 2 and seen[0] == seen[1]
    assert slow == []


def test_it_follows_tritons_cache_and_settings(device, seen, monkeypatch):
    (kernel, compiled), x = compiled_doubling(), numbers(device, 8)
    compiled(x, 8)
    for change in kernel.device_caches.clear, lambda: monkeypatch.setattr(triton.knobs.runtime, "debug", True):
        binaries = [*kernel.device_caches[0][0].values()]  # so that no handle is used again
        change(), compiled(x, 8)
        assert seen[-1]["function"] not in [each.function for each in binaries]


def test_the_profiler_sees_it_and_it_keeps_no_tensor(device, other_vendor, slow):
    (_, compiled), x = compiled_doubling(), numbers(device, 8)
    compiled(x, 8)
    with profile() as profiler:
        compiled(x, 8)
    assert [each.device_type.name for each in profiler.events() if each.name == "double_kernel"].count("CPU") == 1
    tensor, x = weakref.ref(x), None
    gc.collect()
    assert (tensor(), slow) == (None, [])


@without_gpu
def test_it_launches_on_its_device_and_the_current_stream(seen, monkeypatch):
    (_, compiled), x, current = compiled_doubling(), numbers("cpu", 8), [0]

    @contextlib.contextmanager
    def on_device(device):
        current.append(device.index)
        yield
        current.pop()

    stream = 5
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(driver.active, "get_current_device", lambda: current[-1])
    monkeypatch.setattr(driver.active, "get_current_stream", lambda device: (device, current[-1], stream))
    compiled(x, 8)
    current[0], stream = 1, 6
    compiled(x, 8)
    assert (seen[-1]["stream"], current) == ((0, 0, 6), [1])


@without_gpu
def test_scratch_memory_comes_from_torch_if_the_graph_sets_an_allocator(other_vendor, monkeypatch):
    @triton.jit
    def kernel(x):
        described = tl.make_tensor_descriptor(x, [32], [1], [32])
        described.store([0], described.load([0]) + 1)

    def fn(x):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
        kernel[(1,)](x)

    allocators = []
    launcher = lambda *args: allocators.append(scratch.triton_allocator.get())  # noqa: E731
    monkeypatch.setattr(driver.active, "launcher_cls", lambda *args: launcher)
    compiled = torch.compile(fn, fullgraph=True)
    for _ in range(2):
        compiled(numbers("cpu", 32))
        triton.set_allocator(print)
    triton.set_allocator(scratch.NullAllocator())
    assert allocators == [scratch.from_torch] * 2


def test_a_storage_beyond_the_limit_of_a_binary_goes_through_triton(device, other_vendor, slow, monkeypatch):
    monkeypatch.setattr(replay, "storage_limit", lambda target: 64)
    _, compiled = compiled_doubling(dynamic=True)
    for size, count in (8, 0), (16, 0), (17, 1), (8, 1):
        old = (x := numbers(device, size)).clone()
        assert torch.equal(compiled(x, 5)[:5], old[:5] * 2) and len(slow) == count


@without_gpu
def test_the_dispatcher_needs_no_cuda_driver(other_vendor, slow, monkeypatch):
    module = extension.load_launcher(None, None)
    monkeypatch.setattr(extension, "launcher", lambda: module)
    assert (compiled_doubling()[1](torch.ones(8), 4).sum(), slow) == (12, [])
