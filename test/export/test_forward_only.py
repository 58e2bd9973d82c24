"""An exported program has no backward of an `autograd.Function`, and must not give a gradient without it."""

import io

import pytest
import torch
from deployed import export
from support import double, numbers

from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: double(x))
    backward = staticmethod(lambda ctx, grad: grad * 2)


class DoublingAndRounding(torch.autograd.Function):
    forward = staticmethod(lambda x: (double(x), x.int()))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad, _: grad * 2)


class WithStatistic(torch.autograd.Function):
    forward = staticmethod(lambda x: (double(x), double(x).sum()))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_non_differentiable(output[1]))
    backward = staticmethod(lambda ctx, grad, _: grad * 2)


class DoublingInPlace(torch.autograd.Function):
    backward = staticmethod(lambda ctx, grad: grad * 2)

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return double(x, x)


class Squaring(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)


doubling = Doubling.apply  # made before the plugin is installed


def with_residual(x, head):
    y = doubling(x)
    y += x
    return y * head


def with_two_results(x, head):
    return (sum(DoublingAndRounding.apply(x)) + x) * head


def loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("fn", [with_residual, with_two_results])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("example_requires_grad", [False, True])
@pytest.mark.parametrize("run", [loaded, lambda program: torch.compile(program.module(), backend="aot_eager")])
def test_only_a_gradient_through_the_function_raises(device, fn, strict, example_requires_grad, run):
    x, head = numbers(device, 8), numbers(device, 8).requires_grad_()
    module = run(export(fn, x.clone().requires_grad_(example_requires_grad), head, strict=strict))
    torch.testing.assert_close(*(torch.autograd.grad(each(x, head).sum(), head) for each in (module, fn)))
    result = module(x.requires_grad_(), head)
    assert torch.equal(result, fn(x, head))
    with pytest.raises(UnsafeGradientError, match="launches `double_kernel`"):
        result.sum().backward()


def test_a_function_without_a_launch_is_left_to_pytorch(device):
    x = numbers(device, 8).requires_grad_()
    program = export(lambda x: Squaring.apply(x) + double(x), x)
    assert torch.equal(torch.autograd.grad(program.module()(x).sum(), x)[0], 2 * x)
    assert vars(Squaring)["forward"].__func__.__name__ == "<lambda>"


@pytest.mark.parametrize("strict", [False, True])
def test_a_result_that_is_not_differentiable_stays_a_constant(device, strict):
    def fn(x):
        return x * WithStatistic.apply(x)[1]

    x = numbers(device, 8).requires_grad_()
    module = export(fn, x, strict=strict).module()
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (module, fn)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_gradient_through_the_base_of_a_written_view_raises(device, strict):
    def fn(x):
        DoublingInPlace.apply((y := x * 3)[:4])
        return y

    if strict and torch.__version__ < "2.14":
        pytest.skip("Dynamo cannot trace `mark_dirty`")
    x = numbers(device, 8).requires_grad_()
    result = export(fn, x, dynamic=None, strict=strict).module()(x)
    assert torch.equal(result, fn(x))
    with pytest.raises(UnsafeGradientError):
        result.sum().backward()


def test_a_program_with_a_function_in_a_branch_compiles(device):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: Doubling.apply(x) + 1, lambda x: x * 3, [x])

    x = numbers(device, 8).requires_grad_()
    assert torch.equal(torch.compile(export(fn, x, dynamic=None).module(), backend="aot_eager")(x), fn(x))
