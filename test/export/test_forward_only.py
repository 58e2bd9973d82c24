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
