"""`torch.func` over an autograd.Function that launches kernels and has its own rules."""

import contextlib
import functools
import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, double, numbers
from torch.func import grad, jacrev, jvp, vjp, vmap
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.capture.nonstrict import tracer
from torch_triton_hop.errors import UnsafeGradientError, UnsupportedLaunchError, WrapperTensorError

pytestmark = pytest.mark.usefixtures("plugin")


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.jit
def product_kernel(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, i < n) * tl.load(b.to(a.dtype) + i, i < n), i < n)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(a, b):
        a, b, n = a.contiguous(), b.contiguous(), a.numel()
        product_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](a, b.data_ptr(), out := torch.empty_like(a), n)
        return out

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return Product.apply(gradient, b), Product.apply(gradient, a)

    @staticmethod
    def jvp(ctx, da, db):
        a, b = ctx.saved_tensors
        return Product.apply(da, b) + Product.apply(db, a)

    @staticmethod
    def vmap(info, dims, *inputs):
        pairs = zip(inputs, dims, strict=True)
        batched = [x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        return Product.apply(*batched), 0


def cube(product, x):
    return product(product(x, x), x)


# Each takes a function of two tensors, and two matrices.
TRANSFORMED = {
    "vmap of grad": lambda f, x, y: vmap(grad(lambda a, b: (f(a, b) * a).sum(), (0, 1)), (0, None))(x, y[0]),
    "grad": lambda f, x, y: grad(lambda a: (cube(f, a) * y).sum())(x),
    "vjp": lambda f, x, y: vjp(f, x, y)[1](x + y),
    "vmap": lambda f, x, y: vmap(f, (1, None), 1)(x, y[:, 0]),
    "vmap of vmap": lambda f, x, y: vmap(vmap(f, (None, 0)), (0, None))(x, y),
    "grad of vmap": lambda f, x, y: grad(lambda a: vmap(f)(a, a * y).sum())(x),
    "grad of grad": lambda f, x, y: grad(lambda a: (grad(lambda b: cube(f, b).sum())(a) * y).sum())(x),
    "jacrev": lambda f, x, y: jacrev(lambda a: f(a, a.flip(0)))(x[0]),
    "jvp": lambda f, x, y: jvp(lambda a: cube(f, a), (x,), (y,)),
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_matches_pytorchs_own_op(device, name):
    fn, x, y = TRANSFORMED[name], numbers(device, 3, 4), numbers(device, 3, 4)
    compiled = torch.compile(lambda x, y: fn(Product.apply, x, y), backend="aot_eager", fullgraph=True)
    assert_same(fn(Product.apply, x, y), fn(torch.mul, x, y))
    assert_same(compiled(x, y), fn(torch.mul, x, y))


@pytest.mark.long
def test_dynamic_sizes_and_a_backward_afterwards(device, backend):
    fn, recorder = TRANSFORMED["vmap of grad"], Recorder(backend)
    compiled = torch.compile(lambda x, y: fn(Product.apply, x, y)[0], backend=recorder, fullgraph=True, dynamic=True)
    for columns in (4, 7):
        inputs = [numbers(device, 3, columns).requires_grad_() for _ in range(2)]
        results = compiled(*inputs), fn(torch.mul, *inputs)[0]
        assert_same(*((each, *torch.autograd.grad(each.sum(), inputs)) for each in results))
    assert recorder.graphs == 1


def function_of(forward, backward=lambda gradient: gradient):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

        @staticmethod
        def vmap(info, dims, x):
            return Function.apply(x), dims[0]

    return Function


@triton.jit
def add_one_kernel(block):
    block.store([0, 0], block.load([0, 0]) + 1)


def test_a_launch_that_writes_an_input_through_a_descriptor(device):
    def forward(x):
        add_one_kernel[(1,)](TensorDescriptor.from_tensor(x, [4, 16]))
        return x * 2

    function, x = function_of(forward), numbers(device, 4, 16)
    before, compiled = (
        x.clone(),
        torch.compile(lambda x: vmap(function.apply)(x) + x, backend="aot_eager", fullgraph=True),
    )
    assert_same((compiled(x), x), ((before + 1) * 3, before + 1))


SCALE = 2
THIS_MODULE = sys.modules[__name__]  # to which Dynamo adds globals


def scaled(x):
    return double(x.contiguous()) * SCALE


def test_what_the_rules_read_is_guarded(device, monkeypatch):
    settings, x = types.SimpleNamespace(shift=0, other=0), numbers(device, 8)
    inner = function_of(lambda x: THIS_MODULE.scaled(x) + settings.shift)
    outer, recorder = function_of(torch.clone, lambda gradient: inner.apply(gradient)), Recorder()
    fn = grad(lambda x: outer.apply(x).sum())
    compiled = torch.compile(lambda x: fn(x), backend=recorder, fullgraph=True)
    for change, expected, graphs in (
        (lambda: None, 4, 1),
        (lambda: setattr(settings, "other", 1), 4, 1),
        (lambda: setattr(settings, "shift", 1), 5, 2),
        (lambda: monkeypatch.setitem(globals(), "SCALE", 3), 7, 3),
    ):
        change()
        assert (compiled(x).tolist(), recorder.graphs) == ([expected] * 8, graphs)


def reading(settings, how):
    """A Function whose backward scales by `settings[0]`, which it gets at in one of several ways."""

    class Function(function_of(double)):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.settings = settings if how == "through ctx" else [settings[0]]

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.settings[0]

        @staticmethod
        def vmap(info, dims, x):
            return Function.apply(x), dims[0]

    if how == "in another Function":
        inner = function_of(lambda x: x * settings[0])
        return function_of(double, lambda gradient: inner.apply(gradient))
    return function_of(double, lambda gradient: gradient * settings[0]) if how == "directly" else Function


@pytest.mark.parametrize("how", ["directly", "through ctx", "in another Function", "a copy in ctx"])
@pytest.mark.parametrize("is_returned", [True, False])
def test_a_later_backward_checks_what_it_reads(device, how, is_returned):
    function, x = reading(settings := [2], how), numbers(device, 2, 4).requires_grad_()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def fn(x, total):
        result = vmap(function.apply)(x)
        return result if is_returned else total.add_(result).shape

    def loss():
        result = fn(x, total := torch.zeros_like(x))
        return (result if is_returned else total).sum()

    assert torch.autograd.grad(loss(), x)[0].unique() == 2
    pending, settings[0] = loss(), 3
    if how == "a copy in ctx":
        assert torch.autograd.grad(pending, x)[0].unique() == 2
    else:
        with pytest.raises(UnsafeGradientError, match=r"(?s)changed since the forward.*test_transforms.py:\d+"):
            pending.backward()
    assert torch.autograd.grad(loss(), x)[0].unique() == 3


def untraceable(why, device):
    """A function of a tensor, and what its calls leave behind."""
    seen, weight, settings = [], torch.full((8,), 3.0, device=device), type("Settings", (), {"scale": 1})()
    ones = functools.cache(lambda: torch.ones(8, device=device))
    function = {
        "forward": function_of(lambda x: seen.append(1) or double(x)),
        "backward": function_of(double, lambda gradient: seen.append(1) or gradient),
        "print": function_of(lambda x: print(end="") or double(x)),
        "tensor": function_of(lambda x: double(x) * weight),
        "cached tensor": function_of(lambda x: double(x) * ones()),
        "data": function_of(lambda x: double(x) if x.sum() > 0 else x * 3),
        "pending": function_of(lambda x: double(x) * settings.scale),
    }[why]

    def fn(x):
        settings.scale += 1
        return grad(lambda x: (function.apply(x) * x).sum())(x)

    return fn, seen


@pytest.mark.parametrize("why", ["forward", "backward", "print", "tensor", "cached tensor", "data", "pending"])
def test_rules_that_cannot_be_traced_once_run_in_eager(device, why):
    (fn, seen), (reference, expected), x = untraceable(why, device), untraceable(why, device), numbers(device, 8)
    with pytest.raises(UnsupportedLaunchError, match="`Function` launches a kernel under"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="aot_eager")
    for _ in range(2):
        assert_same(compiled(x), reference(x))
    assert seen == expected


@pytest.mark.parametrize("fails", [False, True])
def test_the_traced_backward_stays_on_dynamos_thread(device, monkeypatch, fails):
    """Only a GPU's backward would leave it, so this looks at the setting."""
    settings, describe = [], tracer._describe
    is_enabled = torch.autograd.is_multithreading_enabled
    monkeypatch.setattr(tracer, "_describe", lambda *args: settings.append(is_enabled()) or describe(*args))

    def fn(x):
        result = grad(lambda x: Product.apply(x, x).sum())(x)
        return result.tolist() if fails and result.sum() > 0 else result

    with pytest.raises(torch._dynamo.exc.TorchDynamoException) if fails else contextlib.nullcontext():
        torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 8))
    assert settings[:3] == [False] * 3 and is_enabled()


BareBackward = function_of(double, double)
ON_WRAPPERS = {
    "grad": lambda x: grad(lambda x: double(x).sum())(x),
    "jvp": lambda x: jvp(double, (x,), (x,)),
    "vmap of grad": lambda x: vmap(grad(lambda x: double(x).sum()))(x),
    "grad of vmap": lambda x: grad(lambda x: vmap(double)(x).sum())(x),
    "backward": lambda x: grad(lambda x: (BareBackward.apply(x) * x).sum())(x),
}


@pytest.mark.parametrize("name", ON_WRAPPERS)
def test_a_launch_on_a_wrapped_tensor_is_refused(device, name):
    fn, x = ON_WRAPPERS[name], numbers(device, 4, 8)
    for each in (fn, *(torch.compile(fn, backend="aot_eager", fullgraph=whole) for whole in (True, False))):
        with pytest.raises(WrapperTensorError, match=r"`torch\.func` transform has wrapped"):
            each(x)


def test_on_a_gpu_too(device, launches):
    kernel = tth.fast_launch(triton.jit(product_kernel.fn.fn))
    with pytest.raises(WrapperTensorError, match=r"(?s)has wrapped.*test_transforms.py"):
        grad(lambda x: kernel[(1,)](x, x, x, 8, 16))(numbers(device, 4, 8))


def test_a_launch_on_tensors_that_are_not_wrapped(device):
    def fn(x, weight):
        return vmap(lambda row: row * torch.tensor(1.0) * double(weight))(x), vjp(BareBackward.apply, x)[1](x)[0]

    x, weight = numbers(device, 4, 8), numbers(device, 8)
    for each in (fn, torch.compile(fn, backend="aot_eager", fullgraph=True)):
        assert_same(each(x, weight), (x * weight * 2, x * 2))


def test_a_launch_on_a_captured_tensor_under_grad(device, backend):
    state = torch.ones(4, device=device)
    compiled = torch.compile(torch.func.grad(lambda x: (double(state, state) * x).sum()), backend=backend)
    assert [compiled(torch.ones(4, device=device))[0].item() for _ in range(2)] == [2, 4]
