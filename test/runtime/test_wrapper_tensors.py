"""A tensor that only wraps others is refused by name, however it reaches a kernel. Other subclasses work."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, double, numbers
from torch.distributed._functional_collectives import AsyncCollectiveTensor, wait_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import local_map
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import WrapperTensorError

pytestmark = pytest.mark.usefixtures("plugin")


def copy_first(src, dst, HOW: tl.constexpr):
    if HOW == "descriptor":
        tl.store(dst, tl.max(src.load([0])).to(tl.float32))
    elif HOW == "tuple":
        tl.store(dst, tl.load(src[1][0]))
    elif HOW == "table":
        tl.store(dst, tl.load(tl.load(src).to(tl.pointer_type(tl.float32))))
    else:
        tl.store(dst, tl.load(src.to(tl.pointer_type(tl.float32))))


WAYS = {
    "argument": lambda k, x, out: k[(1,)](x, out, "pointer"),
    "keyword": lambda k, x, out: k[(1,)](dst=out, src=x, HOW="pointer"),
    "tuple": lambda k, x, out: k[(1,)]((out, (x,)), out, "tuple"),
    "reinterpreted": lambda k, x, out: k[(1,)](triton.reinterpret(x, tl.int32), out, "pointer"),
    "address": lambda k, x, out: k[(1,)](x.data_ptr(), out, "pointer"),
    "moved_address": lambda k, x, out: k[(1,)](8 + x.data_ptr() - 4, out, "pointer"),
    "descriptor": lambda k, x, out: k[(1,)](TensorDescriptor.from_tensor(x, [16] * x.ndim), out, "descriptor"),
    "legacy": lambda k, x, out: k[(1,)](tth.create_1d_tma_descriptor(x.data_ptr(), 16, 16, 4), out, "descriptor"),
}


def through_table(k, x, out):
    k[(1,)](torch.tensor([x.data_ptr()], device=out.device), out, "table")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, out):
        self.function(x, out)
        return out


MODES = {
    "eager": lambda fn, *args: fn(*args),
    "breaks": lambda fn, *args: torch.compile(fn, backend="aot_eager")(*args),
    "fullgraph": lambda fn, *args: torch.compile(fn, backend="aot_eager", fullgraph=True)(*args),
    "export": lambda fn, *args: torch.export.export(Calling(fn), args, strict=False),
    "make_fx": lambda fn, *args: make_fx(fn)(*args),
}


class Opaque(torch.Tensor):
    """A wrapper that Dynamo cannot trace."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(args[0].inner, *args[1:], **(kwargs or {})))


@pytest.fixture
def sharded(device):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield DTensor.from_local(numbers(device, 16), init_device_mesh(device, (2,)), [Shard(0)])
    dist.destroy_process_group()


def assert_refused(mode, way, kernel, x, match):
    with pytest.raises(WrapperTensorError, match=match) as caught:
        MODES[mode](lambda x, out: way(kernel, x, out), x, torch.zeros(1, device=x.device))
    line = way.__code__.co_firstlineno + (way.__name__ != "<lambda>")
    assert f"{__file__}:{line}\n" in str(caught.value) or f'{__file__}", line {line},' in str(caught.value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", MODES)
def test_dtensor_is_refused(sharded, mode, way):
    assert_refused(mode, WAYS[way], triton.jit(copy_first), sharded, r"(?s)DTensor.*Remedy: .*local_map.*to_local")


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "eager"])
def test_table_of_a_dtensors_address_is_refused(sharded, mode):
    assert_refused(mode, through_table, triton.jit(copy_first), sharded, "local_map")


def tuned(function):
    return triton.autotune([triton.Config({}, num_warps=each) for each in (1, 2)], key=[])(triton.jit(function))


LAUNCHERS = {
    "triton": triton.jit,
    "unspecialized": triton.jit(do_not_specialize=["src"]),
    "fast": lambda function: tth.fast_launch(triton.jit(function)),
    "fast_tuned": lambda function: tth.fast_launch(tuned(function)),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.once
def test_no_null_pointer_reaches_the_gpu(sharded, launches, launcher):
    kernel, local = LAUNCHERS[launcher](copy_first), sharded.to_local()
    for way in WAYS.values():
        for _ in range(2):  # so that there is a binary, and a route to it
            way(kernel, local, torch.zeros_like(local))
        for _ in range(2):  # a refused launch must leave no route
            assert_refused("eager", way, kernel, sharded, "local_map")


@pytest.mark.parametrize("way", WAYS)
def test_tritons_interpreter_refuses_too(sharded, way):
    assert_refused("eager", WAYS[way], InterpretedFunction(copy_first), sharded, "local_map")


OTHERS = {
    "TwoTensor.*plain tensor inside": lambda x: TwoTensor(x, x.clone()),
    "AsyncCollectiveTensor.*wait_tensor": AsyncCollectiveTensor,
    "NestedTensor.*values": lambda x: torch.nested.as_nested_tensor([x[:4], x[4:]], layout=torch.jagged),
    "Opaque.*plain tensor inside": Opaque,
}


@pytest.mark.parametrize("message", OTHERS, ids=lambda message: message.partition(".")[0])
@pytest.mark.parametrize("mode", ["eager", "breaks", "fullgraph"])
@pytest.mark.parametrize("way", ["argument", "address", "descriptor"])
def test_other_wrappers_are_refused(device, message, mode, way):
    assert_refused(mode, WAYS[way], triton.jit(copy_first), OTHERS[message](numbers(device, 16)), f"(?s){message}")


@pytest.mark.parametrize("mode", MODES)
def test_address_taken_earlier_is_refused(sharded, mode):
    address = sharded.data_ptr()
    way = lambda k, x, out: k[(1,)](address + 4, out, "pointer")  # noqa: E731
    assert_refused(mode, way, triton.jit(copy_first), sharded.to_local(), "local_map")


def test_the_remedies_work(sharded):
    local = sharded.to_local()
    assert torch.equal(local_map(double, [Shard(0)])(sharded).to_local(), local * 2)
    assert torch.equal(double(wait_tensor(AsyncCollectiveTensor(local))), local * 2)


def test_class_defined_after_install_is_refused_and_restored(device):
    class Late(torch.Tensor):
        __new__, __torch_dispatch__ = Opaque.__new__, Opaque.__torch_dispatch__

    assert_refused("eager", WAYS["address"], triton.jit(copy_first), Late(numbers(device, 16)), "Late")
    tth.uninstall()
    assert Late.data_ptr is DTensor.data_ptr is torch.Tensor.data_ptr
    assert "__init_subclass__" not in vars(torch.Tensor)


def test_address_of_a_wrapper_is_still_a_number_for_other_code(sharded):
    def fn(x):
        return x + (x.data_ptr() == (x + 1).data_ptr())

    address = sharded.data_ptr()
    assert {address: 1}[torch.Tensor.data_ptr(sharded)] == address + 1 == 1 - address
    assert type(pickle.loads(pickle.dumps(address))) is type(copy.deepcopy(address)) is int
    assert torch.equal(torch.compile(fn, backend="aot_eager")(sharded).to_local(), fn(sharded).to_local())


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("subclass", [torch.nn.Parameter, lambda x: x.as_subclass(Tagged)], ids=["Parameter", "Tagged"])
@pytest.mark.parametrize("way", ["argument", "address", "descriptor"])
@pytest.mark.once
def test_subclass_that_owns_its_memory_is_captured(device, subclass, way):
    x, kernel, recorder = torch.full([16], 3.0, device=device), triton.jit(copy_first), Recorder("inductor")
    for launch in (WAYS[way], torch.compile(WAYS[way], backend=recorder, fullgraph=True)):
        out = torch.zeros(1, device=device)
        launch(kernel, subclass(x), out)
        assert out.item() == 3
    assert len(recorder.launches) == 1


class Owning(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs or {})


class Forwarding(Opaque):
    def data_ptr(self):
        return self.inner.data_ptr()


@pytest.mark.parametrize("subclass", [lambda x: torch.Tensor._make_subclass(Owning, x), Forwarding])
@pytest.mark.parametrize("mode", ["eager", "breaks"])
def test_dispatching_subclass_with_an_address_runs_eagerly(device, subclass, mode):
    x, out = numbers(device, 64), torch.zeros(64, device=device)
    MODES[mode](double, subclass(x), out, 64)
    assert torch.equal(out, x * 2)


class Shifted(torch.Tensor):
    def data_ptr(self):
        return super().data_ptr() + 16


@pytest.mark.once
def test_subclass_with_its_own_address_is_followed(device):
    def fn(x, out):
        double(x[4:], out, 32)

    x, out = numbers(device, 64), torch.zeros(32, device=device)
    torch.compile(fn)(x.as_subclass(Shifted), out)
    assert torch.equal(out, x[8:40] * 2)


@pytest.mark.once
def test_subclasses_that_share_memory_see_each_others_writes(device):
    def fn(x, front, back):
        double(x, front, 32)
        return back + 1

    def make_inputs():
        memory = numbers(device, 48)
        return numbers(device, 32), memory[:32].as_subclass(Tagged), memory[16:].as_subclass(Tagged)

    assert_matches_eager(fn, make_inputs, "inductor")


def test_a_wrapper_of_memory_that_a_launch_writes(device, functional_backend):
    def fn(x, pair):
        before = pair * 1
        double(x, x)
        return pair - before

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    for is_shared in False, True:
        x = torch.ones(4, device=device)
        result = compiled(x, TwoTensor(x[:] if is_shared else x.clone(), x.clone()))
        assert (result.a.tolist(), result.b.tolist()) == ([is_shared] * 4, [0] * 4)
