"""`fx_wrapper`, under which Inductor makes an FX graph. On the CPU it takes no kernel of Inductor's own."""

import pytest
import torch
import triton
import triton.language as tl
from deployed import export, tiled_double
from support import assert_matches_eager, double, double_kernel, numbers
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codegen import wrapper_fxir

from torch_triton_hop.errors import InputMismatchError
from torch_triton_hop.ops.hop import mutation
from torch_triton_hop.runtime.storages import IN_ADDRESS_TABLES

pytestmark = pytest.mark.usefixtures("plugin")

# The FX backend of torch 2.11 cannot hold Inductor's own assertions.
OPTIONS = {"fx_wrapper": True, "size_asserts": False, "alignment_asserts": False, "scalar_asserts": False}


def check(fn, *makers, **settings):
    for make_inputs in makers:
        assert_matches_eager(fn, make_inputs, "inductor", options=OPTIONS, **settings)


def ahead_of_time(fn, *inputs):
    return torch._inductor.aot_compile(export(fn, *inputs).module(), inputs, options=OPTIONS)


@triton.jit
def fill_kernel(address, value, sizes, IS_EVEN: tl.constexpr):
    tl.store(address.to(tl.pointer_type(tl.float32)) + sizes[0], value * sizes[1] + IS_EVEN)


def test_every_kind_of_operand_with_dynamic_shapes(device):
    def fn(x, value):
        out, rows = tiled_double(x), x.shape[0]
        double(x[rows // 2 :].view(torch.int32), out.view(torch.int32)[1:], 7)
        fill_kernel[(1,)](x.data_ptr() + 4 * rows, value, (rows // 3, 2), rows % 2 == 0)
        return out

    cases = [(20, 0.5), (7, 1.5), (33, 2.5)]
    makers = [lambda rows=rows, value=value: [numbers(device, rows + 1, 32)[1:], value] for rows, value in cases]
    check(fn, *makers, dynamic=True)


def test_the_hook_of_an_autotuned_launch_sees_the_view(device):
    seen = []
    configs = [
        triton.Config({"BLOCK": block}, pre_hook=lambda args: seen.append(args["dst"].shape)) for block in (8, 16)
    ]
    tuned = triton.autotune(configs, ["n"])(double_kernel)

    def fn(x, out):
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out[2:], x.numel())

    check(fn, lambda: [numbers(device, 20), numbers(device, 24)])
    seen.clear()
    torch.compile(fn, options=OPTIONS)(numbers(device, 20), numbers(device, 24))
    assert seen == [(22,)]


def test_inputs_that_overlap(device):
    def make_inputs():
        pool = numbers(device, 32)
        return pool[4:20], pool[8:24]

    check(lambda a, b: [double(b, b), double(a, a), double(b)][-1], make_inputs)


def test_a_view_of_an_input_that_starts_within_its_storage(device):
    check(lambda x: double(x, x)[1:] @ x[1:].t(), lambda: [numbers(device, 8, 4)[4:]])


@triton.jit
def load_through(table, out):
    tl.store(out + tl.arange(0, 8), tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 8)))


def test_a_tensor_in_a_table_of_addresses_stays_alive(device, monkeypatch):
    def fn(x):
        doubled = double(x)
        table = torch.tensor([doubled.data_ptr()], device=device)
        load_through[(1,)](table, x)

    alive, x = [], torch.ones(8, device=device)
    IN_ADDRESS_TABLES.clear()  # it holds storages weakly
    monkeypatch.setattr(
        triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: alive.append(len(IN_ADDRESS_TABLES))]
    )
    torch.compile(fn, fullgraph=True, options=OPTIONS)(x)
    assert (alive, x.sum()) == ([0, 1], 16)


def test_inductor_can_register_its_own_kernels():
    """It makes them only for a GPU, where test_neutrality_on_gpu.py runs them."""
    assert kernel_side_table.get_kernel(wrapper_fxir.wrap_triton(double_kernel).kernel_idx) is double_kernel


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_launches_between_inductors_kernels(dynamic):
    def fn(x, cache):
        double(x + 1, cache[2])
        cache[1] = tiled_double(x.relu()) - 1
        return double(cache.amax(0)) + cache[2]

    check(fn, lambda: [numbers("cuda", 16, 32), numbers("cuda", 5, 16, 32)[1:]], dynamic=dynamic)


def test_branches(device):
    def fn(flag, x):
        return torch.cond(flag, double, lambda x: double(double(x)), (x,))

    check(fn, *(lambda flag=flag: [torch.tensor(flag, device=device), numbers(device, 9)] for flag in (True, False)))


def test_a_backward(device):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x))
        backward = staticmethod(lambda ctx, grad: double(double(grad)))

    x, grad = numbers(device, 8).requires_grad_(), numbers(device, 8)
    torch.compile(lambda x: Double.apply(x), fullgraph=True, options=OPTIONS)(x).backward(grad)
    assert torch.equal(x.grad, grad * 4)


def test_ahead_of_time(device):
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16)], ["n"])(double_kernel)

    def fn(x):
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x, x.numel())
        return tiled_double(x)

    module = ahead_of_time(fn, numbers(device, 20, 32))
    assert len(module.graph.find_nodes(op="call_function", target=mutation)) == 2
    old = (x := numbers(device, 5, 64)).clone()
    torch.testing.assert_close((module(x), x), (old * 4, old * 2))


def test_ahead_of_time_it_checks_what_tracing_assumed(device):
    def fn(x, out):
        if x.shape[0] != 1 and x.data_ptr() % 16 == 0:
            double(x, out)
        return double(out)

    module = ahead_of_time(fn, numbers(device, 4, 8), numbers(device, 4, 8))
    x, out = numbers(device, 3, 5), numbers(device, 3, 5)
    assert torch.equal(module(x, out), x * 4)
    broken = {
        "address": (numbers(device, 4, 5)[1:], out),
        "compares sizes": (x[:1], out[:1]),
        "strides": (numbers(device, 5, 3).t(), out),
    }
    for why, inputs in broken.items():
        with pytest.raises(InputMismatchError, match=why):
            module(*inputs)
