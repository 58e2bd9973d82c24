"""A backward that depends on data, which runs in eager inside the compiled backward."""

import collections
import dataclasses
import gc
import random
import types
import weakref

import pytest
import torch
import triton
from support import Recorder, double, double_kernel, numbers
from torch.utils.checkpoint import checkpoint

from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")

Pair = collections.namedtuple("Pair", "first second")
SETTINGS = types.SimpleNamespace(scale=3, calls=[])


@dataclasses.dataclass(frozen=True)
class Options:
    weight: torch.Tensor
    power: int


class Extra:
    def __init__(self, bias):
        self.bias = bias


def function_of(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def is_one(grad):
    return torch.equal(grad, torch.ones_like(grad))


def saving_gradient(ctx, x):
    ctx.save_for_backward(gradient := double(x))
    return gradient.sum()


def saving_argument(ctx, x):
    ctx.save_for_backward(x.detach())
    return double(x).sum()


def scaling_in_place(ctx, grad):
    (saved,) = ctx.saved_tensors
    return saved if is_one(grad) else double(saved, saved)


def scaling_once(ctx, grad):
    if getattr(ctx, "is_spent", False):
        raise RuntimeError("The gradient is spent")
    ctx.is_spent = not is_one(grad)
    return scaling_in_place(ctx, grad)


def with_context(ctx, x, y, settings):
    ctx.count, ctx.total, ctx.any = (x > 4).sum().item(), y.sum().item(), (x > 99).any().item()
    ctx.rows, ctx.shape, ctx.settings = x.shape[0], x.shape, settings
    ctx.nested = {"pair": Pair(x.dtype, [y, None]), "options": Options(double(y), 2)}
    ctx.extra = Extra(1)
    ctx.save_for_backward(x, None)
    return double(x) + y, None


def using_context(ctx, grad, _):
    (x, nothing), options, (dtype, (y, _)) = ctx.saved_tensors, ctx.nested["options"], ctx.nested["pair"]
    if grad.any() and x.requires_grad and nothing is None and ctx.any is False and ctx.needs_input_grad[1]:
        grad = (
            grad * (ctx.count + ctx.extra.bias + ctx.total + ctx.rows + ctx.settings.scale)
            + options.weight**options.power
            + y
        )
    return grad.to(dtype).view(ctx.shape), grad.double(), None


def recomputing(ctx, grad):
    if grad < 0:
        return None
    with torch.enable_grad():
        x = ctx.saved_tensors[0].detach().requires_grad_()
        return torch.autograd.grad((x * x).sum(), x, grad)[0]


def only_first(ctx, grad):
    if grad.any():
        return grad * 2, None
    return grad, None


def doubling_gradient(ctx, grad):
    return double(grad := grad.contiguous(), grad)


LOSS, ON_ARGUMENT = function_of(saving_gradient, scaling_in_place), function_of(saving_argument, scaling_in_place)
CONTEXT, RECOMPUTING = function_of(with_context, using_context), function_of(saving_argument, recomputing)
PASSING = function_of(lambda ctx, x, y: double(x + y), lambda ctx, grad: (grad, grad) if grad.any() else (None, None))
FROZEN = function_of(lambda ctx, x, y: double(x + y), only_first)
TRANSPOSING = function_of(lambda ctx, x: double(x), lambda ctx, grad: grad.t().contiguous().t() if grad.any() else grad)
MASKING = function_of(lambda ctx, x: double(x), lambda ctx, grad: grad * len(grad[grad > 2].tolist()))
WRITING = function_of(lambda ctx, x: double(x), doubling_gradient)


class SetUp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return double(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = 3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale if is_one(grad) else grad


def counting(ctx, x):
    ctx.count = (x > 4).sum().item()
    return double(x)


def with_warps_by_count(ctx, grad):
    warps = min(triton.next_power_of_2(ctx.count + 1), 4)
    double_kernel[(1,)](grad.contiguous(), out := grad.new_empty(grad.shape), grad.numel(), 64, num_warps=warps)
    return out


WARPS = function_of(counting, with_warps_by_count)
NEAREST = function_of(counting, lambda ctx, grad: grad * min([1, 8, 16], key=lambda each: abs(each - ctx.count)))


def overwritten_row(x):
    x = x.clone()
    x[torch.tensor([0], device=x.device)] = 1.0
    return x


def with_argument(x):
    return ON_ARGUMENT.apply(x), x.detach()


PROGRAMS = {
    "loss": lambda x, y: LOSS.apply(x * y),
    "two losses": lambda x, y: LOSS.apply(x) * 2 + LOSS.apply(y),
    "argument": lambda x, y: ON_ARGUMENT.apply(x),
    "argument before a pointwise op": lambda x, y: with_argument(x * y),
    "argument before a scatter": lambda x, y: with_argument(overwritten_row(x * y)),
    "before a launch": lambda x, y: LOSS.apply(WRITING.apply(x @ y)),
    "context": lambda x, y: CONTEXT.apply(x, y[0], SETTINGS)[0].sum(),
    "autograd inside": lambda x, y: RECOMPUTING.apply(x + y),
    "one gradient twice": lambda x, y: PASSING.apply(x, y),
    "residual": lambda x, y: PASSING.apply(x * 3, y) + x,
    "literal None": lambda x, y: FROZEN.apply(x, y).sum(),
    "other strides": lambda x, y: TRANSPOSING.apply(x @ y),
    "size from data": lambda x, y: MASKING.apply(x) * y,
    "setup_context": lambda x, y: SetUp.apply(x * y),
    "option from data": lambda x, y: WARPS.apply(x * y),
    "config from data": lambda x, y: NEAREST.apply(x * y),
    "checkpoint": lambda x, y: checkpoint(lambda x: LOSS.apply(x * y), x, use_reentrant=False),
}


def observe(fn, device, scales, size=4):
    """The outputs, inputs and gradients after one backward for each scale."""
    torch.manual_seed(0)
    inputs = [numbers(device, size, size).requires_grad_() for _ in range(2)]
    first, *others = result if isinstance(result := fn(*inputs), tuple) else (result,)
    given = [torch.full_like(first, scale) for scale in scales]
    for each in given:
        first.backward(each, retain_graph=each is not given[-1])
    gradients = [each.grad for each in inputs]
    addresses = [each.data_ptr() for each in (*gradients, *given) if each is not None]
    return first, others, inputs, given, gradients, len(set(addresses)) == len(addresses)


def assert_same_gradients(fn, device, backend, runs=((1,), (2,)), sizes=(4,)):
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for size in sizes:
        for scales in runs:
            actual, expected = (observe(each, device, scales, size) for each in (compiled, fn))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_those_of_eager(name, device):
    assert_same_gradients(PROGRAMS[name], device, recorder := Recorder())
    assert recorder.graphs == 1


@pytest.mark.once
@pytest.mark.parametrize("name", ["argument before a scatter", "argument before a pointwise op"])
def test_inductor_leaves_a_saved_tensor_that_is_returned_as_it_is(name, device):
    assert_same_gradients(PROGRAMS[name], device, "inductor")


def test_sizes_may_be_dynamic(device):
    assert_same_gradients(PROGRAMS["context"], device, recorder := Recorder(), sizes=(4, 5, 6))
    assert recorder.graphs == 2


def test_a_later_backward_finds_what_the_first_has_left(device):
    assert_same_gradients(lambda x, y: LOSS.apply(x), device, "aot_eager", runs=[(1, 1, 1), (2, 1, 2)])
    once = function_of(saving_gradient, scaling_once)
    compiled = torch.compile(lambda x, y: once.apply(x), backend="aot_eager", fullgraph=True)
    observe(compiled, device, (1, 1, 2))
    with pytest.raises(RuntimeError, match="is spent"):
        observe(compiled, device, (2, 1))


def test_a_saved_gradient_is_not_copied(device, functional_backend):
    addresses = []

    def noting(ctx, grad):
        addresses.append(ctx.saved_tensors[0].data_ptr() if grad else None)
        return scaling_in_place(ctx, grad)

    function, x = function_of(saving_gradient, noting), numbers(device, 64).requires_grad_()
    torch.compile(lambda x: function.apply(x) * 2, backend=functional_backend, fullgraph=True)(x).backward()
    assert addresses == [x.grad.data_ptr()]


def keeping(pick):
    def forward(ctx, x, y, settings):
        ctx.settings, out = settings, double(x)
        ctx.save_for_backward(y, out)
        return out

    return function_of(forward, lambda ctx, grad: (pick(ctx) if is_one(grad) else grad, None, None))


HELD = {
    "argument": keeping(lambda ctx: ctx.saved_tensors[0]),
    "output": keeping(lambda ctx: ctx.saved_tensors[1]),
    "attribute": keeping(lambda ctx: ctx.settings.bias),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", HELD)
def test_a_tensor_that_others_hold_does_not_become_a_grad(name, backend, device):
    x, y, settings, function = (
        numbers(device, 4).requires_grad_(),
        numbers(device, 4),
        Extra(numbers(device, 4)),
        HELD[name],
    )
    out = torch.compile(lambda x, y: function.apply(x, y, settings), backend=backend, fullgraph=True)(x, y)
    out.sum().backward()
    assert x.grad.data_ptr() not in {each.data_ptr() for each in (y, out, settings.bias)}


def test_another_backward_compiles_another_graph(device):
    def scaling(scale):
        return lambda ctx, grad: grad * scale if grad.any() else grad

    def gradient(function):
        return torch.autograd.grad(compiled(function.apply, x), x)[0].item()

    compiled = torch.compile(lambda apply, x: apply(x), backend="aot_eager", fullgraph=True)
    x = numbers(device, 1).requires_grad_()
    first, second = (function_of(lambda ctx, x: double(x), scaling(scale)) for scale in (2, 3))
    assert [gradient(first), gradient(second)] == [2, 3]
    second.backward = staticmethod(scaling(4))
    assert gradient(second) == 4


def test_a_none_that_depends_on_data_is_refused(device):
    compiled = torch.compile(PROGRAMS["one gradient twice"], backend="aot_eager", fullgraph=True)
    with pytest.raises(UnsafeGradientError, match="returns None"):
        observe(compiled, device, (0,))


def test_an_object_from_outside_is_the_same_object(device):
    def forward(ctx, x, calls):
        ctx.calls = calls
        return double(x)

    function = function_of(forward, lambda ctx, grad: (ctx.calls.append(bool(grad.any()) or None) or grad, None))
    compiled = torch.compile(lambda x, calls: function.apply(x, calls), backend="aot_eager", fullgraph=True)
    for calls in ([], []):
        compiled(numbers(device, 4).requires_grad_(), calls).sum().backward()
        assert calls == [True]


def test_a_module_lives_until_its_backward_and_no_longer(device):
    def forward(ctx, x, module):
        ctx.module, ctx.method = module, module.forward
        return double(x)

    function = function_of(forward, lambda ctx, grad: (ctx.module(ctx.method(grad)) if grad.any() else grad, None))
    compiled = torch.compile(lambda x, module: function.apply(x, module), backend="aot_eager", fullgraph=True)
    x, module = numbers(device, 1).requires_grad_(), torch.nn.Identity()
    loss, alive = compiled(x, module), weakref.ref(module)
    del module
    gc.collect()
    assert torch.autograd.grad(loss, x)[0] == 1
    del loss
    gc.collect()
    assert alive() is None


def accumulating(ctx, grad):
    if grad.any():
        ctx.weight.grad = grad * getattr(ctx.weight, "scale", 1)
    return grad, None


def accumulated(device, backend, requires_grad=True, prepare=lambda weight: weight):
    function = function_of(lambda ctx, x, weight: setattr(ctx, "weight", weight) or double(x), accumulating)
    x, weight = numbers(device, 1).requires_grad_(), torch.nn.Parameter(numbers(device, 1), requires_grad)
    weight.scale = 3
    torch.compile(lambda x: function.apply(x, prepare(weight)), backend=backend, fullgraph=True)(x).backward()
    return weight.grad


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_backward_gets_a_parameter_itself(backend, requires_grad, device):
    assert accumulated(device, backend, requires_grad) == 3


def test_a_gradient_that_would_be_lost_is_refused(device):
    with pytest.raises(UnsafeGradientError, match="of which it has an alias"):
        accumulated(device, "aot_eager", prepare=lambda weight: weight * 2)


def test_what_is_saved_twice_is_one_object(device):
    def forward(ctx, x):
        ctx.save_for_backward(x, x.contiguous())
        return double(x)

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (2 if grad.any() and x is y else 3)

    function = function_of(forward, backward)
    assert_same_gradients(lambda x, y: function.apply(x * y), device, "aot_eager")


def keeping_output(ctx, x):
    ctx.save_for_backward(out := double(x))
    ctx.outputs = [out]
    return out, out + 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
def test_a_saved_output_is_not_taken_for_its_gradient(backend, device):
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second - ctx.outputs[0] if first.any() else second

    function = function_of(keeping_output, backward)
    assert_same_gradients(lambda x, y: torch.mul(*function.apply(x)) + y, device, backend)


def test_what_a_graph_cannot_hand_over_is_refused(device):
    def forward(ctx, x):
        ctx.scale = lambda grad: grad * x
        return double(x)

    function = function_of(forward, lambda ctx, grad: ctx.scale(grad) if grad.any() else grad)
    with pytest.raises(UnsafeGradientError, match="cannot pass it a function"):
        torch.compile(lambda x: function.apply(x), fullgraph=True)(numbers(device, 4).requires_grad_())


def test_a_copied_object_must_not_change_before_the_backward(device):
    def forward(ctx, x, scales):
        ctx.scales = scales
        return double(x)

    def fn(x):
        out = function.apply(x, scales := [1])
        scales[0] = 2
        return out

    function = function_of(forward, lambda ctx, grad: (grad * ctx.scales[0] if grad.any() else grad, None))
    with pytest.raises(UnsafeGradientError, match="set after its forward"):
        torch.compile(fn, fullgraph=True)(numbers(device, 4).requires_grad_())


def test_a_backward_must_not_change_a_copied_object(device):
    def forward(ctx, x, log):
        ctx.log = log
        return double(x)

    function = function_of(forward, lambda ctx, grad: (grad if grad.any() and ctx.log.append(1) else grad * 2, None))
    compiled = torch.compile(lambda x: (function.apply(x, log := []), log), backend="aot_eager", fullgraph=True)
    with pytest.raises(UnsafeGradientError, match="of which it has a copy"):
        compiled(numbers(device, 4).requires_grad_())[0].sum().backward()


def saving_output(ctx, x):
    ctx.save_for_backward(out := double(x))
    return out


BY_OUTPUT = {
    "traced": function_of(saving_output, lambda ctx, grad: grad * ctx.saved_tensors[0]),
    "in eager": function_of(saving_output, lambda ctx, grad: grad * ctx.saved_tensors[0] if grad.any() else grad),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
@pytest.mark.parametrize("name", BY_OUTPUT)
def test_a_double_backward_is_refused(name, backend, device):
    function, x = BY_OUTPUT[name], numbers(device, 4).requires_grad_()
    loss = torch.compile(lambda x: function.apply(x).sum(), backend=backend, fullgraph=True)(x * 3)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(gradient, x * 18)
    with pytest.raises(UnsafeGradientError, match="double backward"):
        torch.autograd.grad((gradient * x).sum(), x)


CHANGES = {
    "argument": lambda x: (ON_ARGUMENT.apply(x), x.mul_(2)),
    "view of an argument": lambda x: (ON_ARGUMENT.apply(x), x[1:].zero_()),
    "base of an argument": lambda x: (ON_ARGUMENT.apply(x[1:]), x.detach().add_(1)),
    "output": lambda x: (BY_OUTPUT["in eager"].apply(x).relu_().sum(),),
    "item of an output": lambda x: ((out := BY_OUTPUT["in eager"].apply(x)).sum(), out.__setitem__(0, 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_saved_tensor_must_not_change_in_place(name, device):
    change, x = CHANGES[name], numbers(device, 4).requires_grad_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        change(x * 3)[0].backward()
    with pytest.raises(UnsafeGradientError, match="modified by an inplace operation"):
        torch.compile(lambda x: change(x * 3), backend="aot_eager", fullgraph=True)(x)


def test_a_tensor_may_change_before_it_is_saved_or_through_its_data(device):
    def fn(x, y):
        loss = ON_ARGUMENT.apply(product := (x * y).mul_(2))
        double(y.detach(), product.data)
        return loss

    assert_same_gradients(fn, device, "aot_eager")


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.randint(0, 2**31),
        lambda: random.getrandbits(64),
        lambda: -random.getrandbits(40) * 3,
        lambda: random.random(),
        lambda: random.random() < 0.5,
    ],
)
def test_a_backward_gets_a_random_number_as_it_was_drawn(device, functional_backend, draw):
    def forward(ctx, x):
        ctx.seed = draw()
        return double(x)

    def backward(ctx, grad):
        SETTINGS.calls.append(repr(ctx.seed))
        return grad

    def seeds_of(function):
        SETTINGS.calls.clear()
        random.seed(0)
        for _ in range(3):
            function(numbers(device, 4).requires_grad_()).sum().backward()
        return list(SETTINGS.calls)

    def fn(x):
        return noisy.apply(x)

    noisy = function_of(forward, lambda ctx, grad: backward(ctx, grad) if grad.any() else grad)
    assert seeds_of(torch.compile(fn, backend=functional_backend, fullgraph=True)) == seeds_of(fn)


@pytest.mark.parametrize("backward", [SetUp.backward, lambda ctx, grad: grad * ctx.scale])
def test_a_new_backward_of_a_function_with_a_setup_context_is_noticed(device, monkeypatch, backward):
    x, compiled = (
        numbers(device, 8).requires_grad_(),
        torch.compile(lambda x: SetUp.apply(x), backend="aot_eager", fullgraph=True),
    )
    for each, factor in ((backward, 3), (lambda ctx, grad: grad * 5, 5)):
        monkeypatch.setattr(SetUp, "backward", staticmethod(each))
        assert torch.autograd.grad(compiled(x).sum(), x)[0].tolist() == [factor] * 8
