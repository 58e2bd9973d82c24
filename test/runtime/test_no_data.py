"""A launch on meta or fake tensors does nothing, so the code around it gives shapes."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from support import double_kernel, legacy_kernel, numbers, tile_kernel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.library import wrap_triton
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import InterpreterLimitError, UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


def address_kernel(src, dst, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(
        dst.to(tl.pointer_type(tl.float32)) + i, tl.load(src.to(tl.pointer_type(tl.float32)) + i, i < n) * 2, i < n
    )


def pair_kernel(pair, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(pair[1] + i, tl.load(pair[0] + i, i < n) * 2, i < n)


def tuned(kernel):
    return triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])(kernel)


def heuristic(kernel):
    return triton.heuristics({"BLOCK": lambda args: 64})(kernel)


def described(x):
    return TensorDescriptor.from_tensor(x.view(4, 16), [4, 16])


def described_as_in_3_2(x):
    return tth.create_1d_tma_descriptor(x.data_ptr(), 64, 64, 4)


# The kernel, what is put above it, and its arguments.
WAYS = {
    "tensors": (double_kernel.fn, heuristic, lambda x, out: (x, out, 64)),
    "tuned": (double_kernel.fn, tuned, lambda x, out: (x, out, 64)),
    "tuple": (pair_kernel, tuned, lambda x, out: ((x, out), 64)),
    "reinterpreted": (double_kernel.fn, tuned, lambda *both: (*(triton.reinterpret(t, tl.float32) for t in both), 64)),
    "descriptors": (tile_kernel.fn, None, lambda x, out: (described(x), described(out))),
    "old descriptors": (legacy_kernel.fn, None, lambda *both: (*map(described_as_in_3_2, both), 64, tl.float32)),
    "addresses": (address_kernel, tuned, lambda x, out: (x.data_ptr(), out.data_ptr(), 64)),
}


def doubling(way, wrap=lambda kernel: kernel, jit=triton.jit):
    function, above, arguments = WAYS[way]
    kernel = wrap(above(jit(function)) if above else jit(function))

    def double(x):
        out = torch.empty_like(x)
        kernel[(1,)](*arguments(x, out))
        return out

    return double, kernel


def assert_gives_shape(fn, kernel, kind, device):
    mode = FakeTensorMode()
    with mode if kind != "meta" else contextlib.nullcontext():
        x = torch.empty(80, device="meta" if kind == "meta" else device)[16:]
    with mode if kind == "fake" else contextlib.nullcontext():
        out = fn(x)
    assert (type(out), out.device, out.shape) == (type(x), x.device, x.shape)
    assert not getattr(kernel, "cache", None)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("kind", ["meta", "fake", "fake without its mode"])
@pytest.mark.parametrize("way", WAYS)
def test_eager(device, legacy_tma, way, kind):
    double, kernel = doubling(way, wrap_triton)
    assert_gives_shape(double, kernel, kind, device)
    assert torch.equal(double(x := numbers(device, 64)), x * 2)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("way", ["tuned", "tensors", "descriptors", "addresses"])
@pytest.mark.parametrize("wrap", [tth.fast_launch, lambda kernel: kernel], ids=["fast", "plain"])
def test_nothing_reaches_the_gpu(device, launches, way, wrap):
    double, kernel = doubling(way, wrap)
    for kind in ("meta", "fake", "fake without its mode"):
        assert_gives_shape(double, kernel, kind, device)
    assert not launches
    for _ in range(3):  # by now `fast_launch` knows a launch that looks the same
        assert torch.equal(double(x := numbers(device, 64)), x * 2)
    launches.clear()
    assert double(torch.empty(64, device="meta")).is_meta
    assert_gives_shape(double, None, "fake without its mode", device)
    assert not launches


@pytest.mark.parametrize("way", ["tuned", "descriptors", "addresses"])
def test_compiled(device, backend, way):
    double, kernel = doubling(way)
    assert_gives_shape(torch.compile(double, backend=backend, fullgraph=True), kernel, "meta", device)


def test_under_tritons_interpreter(device):
    assert_gives_shape(*doubling("tensors", wrap_triton, InterpretedFunction), "meta", device)


def test_best_config_is_the_known_one_or_the_first(device, launches):
    double, kernel = doubling("tuned")
    double(torch.empty(64, device="meta"))
    assert kernel.best_config is kernel.configs[0]
    double(numbers(device, 64))
    (chosen,), kernel.best_config = kernel.cache.values(), None
    double(torch.empty(64, device="meta"))
    assert kernel.best_config is chosen


def test_with_real_tensors_too(device, launches):
    @triton.jit
    def kernel(src, dst, unused):
        tl.store(dst, tl.load(src) + 1)

    real, meta = torch.zeros(1, device=device), torch.empty(1, device="meta")
    kernel[(1,)](real, meta, real)
    with pytest.raises(UnsupportedLaunchError, match=r"(?s)`src` is a meta.*write `dst`.*test_no_data.py"):
        kernel[(1,)](meta, real, real)
    assert not launches
    kernel[(1,)](real, real, meta)
    assert real.item() == 1
    torch.compile(lambda: kernel[(1,)](real, real, meta), backend="aot_eager")()
    assert real.item() == 2


def test_a_null_address_next_to_a_real_one_is_launched(device):
    @triton.jit
    def kernel(optional: tl.int64, dst):
        tl.store(dst.to(tl.pointer_type(tl.int32)), tl.load(optional.to(tl.pointer_type(tl.int32)), optional != 0, 7))

    out = torch.zeros(1, dtype=torch.int32, device=device)
    kernel[(1,)](0, out.data_ptr())
    assert out.item() == 7


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, eager launches are Triton's alone")
def test_a_freed_tensor_is_refused():
    (x := torch.ones(64)).untyped_storage().resize_(0)
    with pytest.raises(InterpreterLimitError, match="no memory"):
        double_kernel[(1,)](x, x, 64, 64)


def test_a_real_address_beside_an_unused_meta_tensor_is_launched(device):
    @triton.jit
    def fill_kernel(address, unused):
        tl.store(address.to(tl.int64).to(tl.pointer_type(tl.float32)), 1.0)

    x = torch.zeros(1, device=device)
    fill_kernel[(1,)](x.data_ptr(), torch.empty(0, device="meta"))
    assert x.item() == 1
