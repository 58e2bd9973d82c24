"""What Dynamo gets wrong or cannot trace in libraries of kernels, with no Triton involved."""

import pytest
import torch
from support import Recorder, double, numbers

from torch_triton_hop.errors import UnsafeGradientError


def function_returning(outputs):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x * 3)
            return outputs(ctx, y)

        @staticmethod
        def backward(ctx, *gradients):
            present = [(index, each) for index, each in enumerate(gradients, 1) if each is not None]
            return ctx.saved_tensors[0] * 0 + sum(index * (each * each).sum() for index, each in present)

    def loss(x):
        results = Triple.apply(x * 1)
        tensors = [each for each in (results if isinstance(results, tuple) else [results]) if torch.is_tensor(each)]
        return x.sum() + sum((each[1:] * weight).sum() + each.sum() for weight, each in enumerate(tensors, 2))

    return loss


def gradient(fn):
    x = torch.arange(16.0).view(4, 4).requires_grad_()
    fn(x).backward()
    return x.grad


def marked(ctx, tensor):
    ctx.mark_non_differentiable(tensor)
    return tensor


TRACED = {
    "a cast that does nothing": lambda ctx, y: y.to(y.dtype),
    "contiguous already": lambda ctx, y: y.contiguous(),
    "the result of an in-place op": lambda ctx, y: y.mul_(2),
    "a view": lambda ctx, y: y.flatten().view(4, 4),
    "a transpose beside None": lambda ctx, y: (None, y.t()),
    "chunks": lambda ctx, y: y.chunk(2),
    "a marked tensor, cast": lambda ctx, y: (marked(ctx, y + 1).float(), y.float()),
}
MISWIRED = {
    "one tensor twice": lambda ctx, y: (y, y),
    "a marked tensor after None": lambda ctx, y: (None, marked(ctx, y + 1), y),
    "a marked tensor after a number": lambda ctx, y: (y, 3, marked(ctx, y + 1)),
}


@pytest.mark.parametrize("outputs", TRACED)
def test_gradients_reach_the_backward(outputs):
    loss = function_returning(TRACED[outputs])
    assert torch.equal(gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)), gradient(loss))


@pytest.mark.parametrize("outputs", MISWIRED)
def test_what_dynamo_would_miswire_breaks_the_graph(outputs):
    loss = function_returning(MISWIRED[outputs])
    with pytest.raises(UnsafeGradientError, match="Remedy"):
        gradient(torch.compile(loss, backend="eager", fullgraph=True))
    assert torch.equal(gradient(torch.compile(loss, backend="eager")), gradient(loss))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo refuses it")
@pytest.mark.parametrize("returned", [lambda y: y.float(), lambda y: y.view(4, 4)], ids=["itself", "a view"])
def test_a_value_that_the_forward_keeps_is_as_in_eager(returned):
    kept = []
    inner = function_returning(lambda ctx, y: kept.append(y) or returned(y))

    def loss(x):
        kept.clear()
        return inner(x) + (kept[0] * x).sum()

    assert torch.equal(gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)), gradient(loss))


def test_a_tensor_that_is_passed_twice_gets_both_gradients():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + 2 * b

        @staticmethod
        def backward(ctx, gradient):
            return gradient, 2 * gradient

    assert gradient(torch.compile(lambda x: Product.apply(x, x).sum(), backend="eager")).unique().tolist() == [3]


def test_a_backward_that_reads_strides_may_be_given_none(device):
    class WithoutState(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x), None

        @staticmethod
        def backward(ctx, gradient, of_state):
            assert of_state is None
            return double(gradient) * gradient.stride(0)

    x = numbers(device, 8).requires_grad_()
    torch.compile(lambda x: WithoutState.apply(x)[0], backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [2] * 8


def test_a_size_that_is_fixed_after_the_forward_has_read_it():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            size = x.shape[0] * 2
            return x * size if size == 8 else x + 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 8

    compiled = torch.compile(lambda x: Scale.apply(x).sum(), backend="aot_eager", fullgraph=True, dynamic=True)
    assert gradient(compiled).unique().tolist() == [8]


def test_hasattr_of_symbolic_numbers_and_addresses():
    def ask(x):
        numbers = x.shape[0], x.shape[0] > 3, x.shape[0] / 2, x.data_ptr()
        return x + 1, [hasattr(each, name) for each in numbers for name in ("dtype", "bit_length", "node", "hex")]

    x = torch.zeros(5)
    assert torch.compile(ask, backend="eager", fullgraph=True, dynamic=True)(x)[1] == ask(x)[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_is_inference_is_answered_and_guarded(mode):
    with torch.inference_mode():
        made_for_inference = torch.zeros(2)
    recorder = Recorder("eager")
    compiled = torch.compile(lambda x: x + x.is_inference(), backend=recorder, fullgraph=True)
    inputs = [torch.zeros(2), made_for_inference] * 2
    with mode():
        assert [compiled(each)[0].item() for each in inputs] == [0, 1, 0, 1]
    assert recorder.graphs == 2


def test_is_inference_of_a_tensor_that_the_graph_makes_is_left_to_eager():
    with torch.inference_mode():
        assert torch.compile(lambda x: x + (x * 2).is_inference(), backend="eager")(torch.zeros(1)).item() == 1
