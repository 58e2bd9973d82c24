"""What Dynamo gets wrong or cannot trace in libraries of kernels. No launch is needed to show it."""

import collections
import dataclasses
import os

import pytest
import torch
from support import Recorder, double, numbers

from torch_triton_hop.capture.dynamo import scope
from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture(autouse=True)
def as_if_beside_a_launch(monkeypatch):
    monkeypatch.setattr(scope, "is_in_scope", lambda: True)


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
    "only a marked tensor": marked,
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


@pytest.mark.parametrize("returned", [lambda y: y.float(), lambda y: y.view(4, 4)], ids=["itself", "a view"])
def test_a_value_that_the_forward_keeps_is_as_in_eager(returned):
    kept = []
    inner = function_returning(lambda ctx, y: kept.append(y) or returned(y))

    def loss(x):
        kept.clear()
        return inner(x) + (kept[0] * x).sum()

    assert torch.equal(gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)), gradient(loss))


def function(forward, **more):
    def backward(ctx, *gradients):
        return sum(7 * index * each for index, each in enumerate(gradients, 1) if each is not None)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Function", (torch.autograd.Function,), {**methods, **more})


def dirtied(ctx, tensor):
    ctx.mark_dirty(tensor)
    return double(tensor, tensor)


def sliced_after_a_break(x):
    z = IN_PLACE.apply(y := x * 1)
    torch._dynamo.graph_break()
    return z[1:], y * y


def applied_after_a_break(x):
    y = x * 1
    torch._dynamo.graph_break()
    return [IN_PLACE.apply(y).t()]


Pair = collections.namedtuple("Pair", "first second")
IN_PLACE = function(lambda ctx, x: double(x, x))
WITH_VIEW = function(lambda ctx, x: (y := x * 2, y.t()))
WITH_MARKED_VIEW = function(lambda ctx, x: (y := x * 2, marked(ctx, y.t())))
DIRTY = function(dirtied)
DIRTY_AFTER_NONE = function(lambda ctx, x: (None, dirtied(ctx, x), x * 3))
MARKS_INPUT = function(lambda ctx, x: (x * 2, marked(ctx, x)))
USES_A_LIST = function(lambda ctx, x, more: x * more[0])
OWN_APPLY = function(lambda ctx, x: x * 2, apply=classmethod(lambda cls, x: x * 5))
IN_A_LIST = function(lambda ctx, x: [x * 2, x * 3])
NESTED = function(lambda ctx, x: (x * 2, (x * 3,)))
IN_A_DICT = function(lambda ctx, x: (x * 2, {"more": x * 3}))
IN_AN_ORDERED_DICT = function(lambda ctx, x: (x * 2, collections.OrderedDict(more=x * 3), x.shape))
WITH_SIZES = function(lambda ctx, x: (x * 2, x.shape, (1, 2), [None]))
NAMED = function(lambda ctx, x: Pair(x * 2, x * 3))
PROGRAMS = {
    "results in a list": lambda x: [x, *IN_A_LIST.apply(x)],
    "a result in an inner tuple": lambda x: [(results := NESTED.apply(x))[0], results[1][0]],
    "a result in a dict": lambda x: [(results := IN_A_DICT.apply(x))[0], results[1]["more"]],
    "a result in an OrderedDict": lambda x: [(results := IN_AN_ORDERED_DICT.apply(x))[0], results[1]["more"]],
    "containers of no tensor": lambda x: WITH_SIZES.apply(x)[:1],
    "results in a named tuple": lambda x: list(NAMED.apply(x)),
    "two halves of one tensor, in place": lambda x: [IN_PLACE.apply((y := x * 1)[:2]), IN_PLACE.apply(y[2:])],
    "a view of a graph's input": applied_after_a_break,
    "input and result reach the next graph": sliced_after_a_break,
    "a result and its view": lambda x: WITH_VIEW.apply(x),
    "a result and its marked view": lambda x: WITH_MARKED_VIEW.apply(x),
    "a dirty input is used again": lambda x: [DIRTY.apply(y := x * 1) * 1, y * y],
    "a dirty input after None": lambda x: [DIRTY_AFTER_NONE.apply(y := x * 1)[2], y * y],
    "a marked input": lambda x: MARKS_INPUT.apply(x * 1),
    "no argument requires grad": lambda x: [USES_A_LIST.apply(x.detach(), [x]) + x],
    "an apply of its own": lambda x: [OWN_APPLY.apply(x)],
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_gradient_goes_past_a_function(program, device):
    def weighted(fn):
        return lambda x: sum(weight * each.sum() for weight, each in enumerate(fn(x.to(device) * 1), 1))

    compiled = torch.compile(PROGRAMS[program], backend="aot_eager")
    assert torch.equal(gradient(weighted(compiled)), gradient(weighted(PROGRAMS[program])))


def test_an_input_that_turns_into_a_functions_view(device):
    def sliced(x):
        return x[1:]

    def loss(slicer, before):
        return lambda x: slicer(before(x.to(device) * 1)).sum()

    compiled = torch.compile(sliced, backend="aot_eager")
    for before in (lambda x: x.view_as(x), IN_PLACE.apply):
        assert torch.equal(gradient(loss(compiled, before)), gradient(loss(sliced, before)))


class Row(tuple):
    pass


class Stack(list):
    def __init__(self, item):
        self.append(item)


class Table(dict):
    pass


@dataclasses.dataclass
class Box:
    item: object


def first(holder):
    return holder[0]


HOLDERS = {
    "tuple": (lambda item: (item,), first),
    "list": (lambda item: [item], first),
    "dict": (lambda item: {0: item}, first),
    "named tuple": (lambda item: Pair(item, None), first),
    "tuple subclass": (lambda item: Row((item,)), first),
    "list subclass": (Stack, first),
    "dict subclass": (lambda item: Table({0: item}), first),
    "OrderedDict": (lambda item: collections.OrderedDict({0: item}), first),
    "deque": (lambda item: collections.deque([item]), first),
    "dataclass": (Box, lambda box: box.item),
    "closure": (lambda item: lambda: item, lambda get: get()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_held_result_has_the_gradient_that_autograd_gives_it(holder):
    hold, take = HOLDERS[holder]
    alone = function(lambda ctx, x: hold(x * 3))
    beside_itself = function(lambda ctx, x: (y := x * 2, hold(y.float())))
    for loss in (lambda x: (take(alone.apply(x)) * x).sum(), lambda x: beside_itself.apply(x)[0].sum()):
        assert torch.equal(gradient(torch.compile(loss, backend="aot_eager")), gradient(loss))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_holds_no_tensor_is_traced(holder):
    hold, take = HOLDERS[holder]
    with_number = function(lambda ctx, x: (x * 2, hold(3), x.shape))

    def loss(x):
        y, held, _ = with_number.apply(x)
        return y.sum() * take(held)

    assert gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)).unique().tolist() == [21]


@pytest.mark.parametrize("holder", ["named tuple", "tuple subclass"])
def test_any_tuple_of_results_is_traced(holder):
    hold, take = HOLDERS[holder]
    triple = function(lambda ctx, x: hold(x * 3))
    compiled = torch.compile(lambda x: take(triple.apply(x)).sum(), backend="aot_eager", fullgraph=True)
    assert gradient(compiled).unique().tolist() == [7]
    assert compiled(torch.ones(2)).item() == 6


def test_an_input_that_the_forward_keeps_is_still_the_input():
    kept = []
    keeping = function(lambda ctx, x: kept.append(x.contiguous()) or x * 2)

    def loss(x):
        return (keeping.apply(x) + kept.pop() * 5).sum()

    assert gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)).unique().tolist() == [12]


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
            return x * x.view(2, -1).stride(0)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * len(range(gradient.shape[0]))

    compiled = torch.compile(lambda x: Scale.apply(x).sum(), backend="aot_eager", fullgraph=True, dynamic=True)
    assert gradient(compiled).unique().tolist() == [8]


def test_hasattr_of_symbolic_numbers_and_addresses():
    def ask(x):
        numbers = x.shape[0], x.shape[0] > 3, x.shape[0] / 2, x.data_ptr()
        return x + 1, [hasattr(each, name) for each in numbers for name in ("dtype", "bit_length", "node", "hex")]

    x = torch.zeros(5)
    assert torch.compile(ask, backend="eager", fullgraph=True, dynamic=True)(x)[1] == ask(x)[1]


@dataclasses.dataclass
class Rows:
    tensors: list

    def __len__(self):
        return len(self.tensors)


ASSERTED = {
    "a comparison without its brackets": lambda x: x.shape == (1,) if x.dim() == 1 else (x.shape[0], 2),
    "a shape": lambda x: x.shape,
    "a list": lambda x: [x, x],
    "a dict": lambda x: {"x": x},
    "an object": lambda x: Rows([x]),
    "a comparison": lambda x: x.shape[0] > 2,
    "a tensor": lambda x: (x == 0).all(),
}


def asserting(value_of):
    """Made from text, since pytest rewrites each `assert` in this file."""
    exec("def checked(x):\n    assert value_of(x), 'wrong input'\n    return x + 1", scope := {"value_of": value_of})
    return scope["checked"]


@pytest.mark.parametrize("name", ASSERTED)
def test_an_assert_takes_any_value(name):
    compiled = torch.compile(asserting(ASSERTED[name]), backend="eager", fullgraph=True, dynamic=True)
    assert compiled(torch.zeros(5, 2)).sum() == 10


def test_an_assert_of_an_object_can_fail():
    compiled = torch.compile(asserting(lambda x: Rows([x] * x.dim())), backend="eager")
    assert compiled(torch.zeros(1)) == 1
    with pytest.raises(AssertionError, match="wrong input"):
        compiled(torch.zeros(()))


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


def test_is_inference_of_a_tensor_that_the_graph_makes_follows_the_mode():
    def ask(x):
        return x + 1, (x * 2).is_inference(), x[1:].is_inference(), x.detach().is_inference()

    compiled, x = torch.compile(ask, backend="eager", fullgraph=True), torch.zeros(2)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad) * 2:
        with mode():
            assert [compiled(each)[1:] for each in (x, x + 1)] == [ask(each)[1:] for each in (x, x + 1)]


def test_an_unset_environment_variable_is_guarded(monkeypatch):
    compiled = torch.compile(lambda x: x + int(os.environ.get("TRITON_HOP_STEP", "1")), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1)).item() == 1
    monkeypatch.setenv("TRITON_HOP_STEP", "5")
    assert compiled(torch.zeros(1)).item() == 5
