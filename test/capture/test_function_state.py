"""What the backward of a Function with a launch is given, and the state that it reads."""

import collections
import contextlib
import functools
import gc
import types
import weakref

import pytest
import torch
from support import Recorder, double, numbers
from torch._higher_order_ops.map import map as map_rows

from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")


SCALE = 1.0


class Settings:
    pass


def function_of(forward=lambda ctx, x, *_: double(x), backward=lambda ctx, grad: grad * 2):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def leaf(device):
    return numbers(device, 4).requires_grad_()


def gradients(fn, device, count=1):
    inputs = [leaf(device) for _ in range(count)]
    fn(*inputs).sum().backward()
    return [None if each.grad is None else each.grad.unique().item() for each in inputs]


def compiled(fn, **options):
    return torch.compile(fn, **{"backend": "aot_eager", **options})


def test_an_unused_output_gets_none(device):
    def forward(ctx, x, y):
        ctx.set_materialize_grads(False)
        return double(x), double(y)

    pair = function_of(forward, lambda ctx, *grads: tuple(None if each is None else each * 2 for each in grads))
    assert gradients(compiled(lambda x, y: pair.apply(x, y)[0]), device, 2) == [2, None]


def test_an_output_without_a_gradient_gets_none_in_one_graph(device):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        y, largest = double(x), x.max()
        ctx.mark_non_differentiable(largest)
        return y, largest, x.argmax()

    counting = function_of(forward, lambda ctx, grad, *others: grad * sum(each is None for each in others))
    assert gradients(compiled(lambda x: counting.apply(x)[0], fullgraph=True), device) == [2]


def set_global(value):
    global SCALE
    SCALE = value


def in_closure():
    scale = 1.0

    def assign(value):
        nonlocal scale
        scale = value

    return lambda ctx: scale, assign


def held_by(owner, read, assign):
    return lambda ctx: read(owner), lambda value: assign(owner, value)


def set_attribute(owner, value):
    owner.scale = value


def set_item(owner, value):
    owner["scale" if isinstance(owner, dict) else 0] = value


def replace_key(owner, value):
    owner.clear()
    owner[value] = None


def replace_member(owner, value):
    owner.clear()
    owner.add(int(value))


def helper():
    return 1.0


def replace_helper(value):
    global helper
    helper = lambda: value  # noqa: E731


STATES = {
    "function": lambda: (lambda ctx: helper(), replace_helper),
    "global": lambda: (lambda ctx: SCALE, set_global),
    "closure": in_closure,
    "attribute": lambda: held_by(Settings(), lambda owner: owner.scale, set_attribute),
    "getattr": lambda: held_by(torch.nn.Module(), lambda owner: getattr(owner, "scale", 0), set_attribute),
    "item": lambda: held_by({}, lambda owner: owner["scale"], set_item),
    "get": lambda: held_by({}, lambda owner: owner.get("scale"), set_item),
    "get by a variable": lambda: held_by(
        collections.OrderedDict(), lambda owner, key="scale": owner.get(key), set_item
    ),
    "get with a default": lambda: held_by({}, lambda owner: [get := owner.get, get("scale", "none")][1], set_item),
    "get with spread keys": lambda: held_by({}, lambda owner: owner.get(*["scale"]), set_item),
    "get as an argument": lambda: held_by({}, lambda owner: sum(map(owner.get, ["scale"])), set_item),
    "whole list": lambda: held_by([0], lambda owner: sum(owner), set_item),
    "values": lambda: held_by({}, lambda owner: sum(owner.values()), set_item),
    "loop over keys": lambda: held_by({}, lambda owner: max(key for key in owner), replace_key),
    "member of a set": lambda: held_by(set(), lambda owner: sum(n for n in range(9) if n in owner), replace_member),
    "dtype as a key": lambda: held_by({}, lambda owner: owner[torch.half], lambda to, n: to.update({torch.half: n})),
    "slice": lambda: held_by([0], lambda owner: owner[:1][0], set_item),
    "spread": lambda: held_by({}, lambda owner: (lambda scale: scale)(**owner), set_item),
    "argument of an op": lambda: held_by([0], lambda owner: torch.tensor(owner).sum(), set_item),
    "by torch's own code": lambda: held_by(
        torch.nn.Hardtanh(), lambda owner: owner(torch.tensor(9.0)), lambda owner, n: setattr(owner, "max_val", n)
    ),
    "mapping": lambda: held_by(collections.UserDict(), lambda owner: owner["scale"], lambda to, n: to.update(scale=n)),
    "nested list": lambda: held_by([[0]], lambda owner: sum(sum(owner, [])), lambda to, n: set_item(to[0], n)),  # noqa: RUF017
    "of a tensor": lambda: held_by(torch.ones(1), lambda owner: owner.scale, set_attribute),
    "list": lambda: held_by([0], lambda owner: owner[0], set_item),
}


@pytest.mark.parametrize("state", STATES)
def test_state_that_is_set_after_the_forward(device, state):
    read, assign = STATES[state]()
    scaling = function_of(backward=lambda ctx, grad: grad * read(ctx))
    whole = compiled(lambda x: scaling.apply(x), fullgraph=True)
    for value in (2.0, 3.0, 4.0):
        assign(value)
        assert gradients(whole, device) == [value]
    result = whole(leaf(device))
    assign(8.0)
    with pytest.raises(UnsafeGradientError, match=r"(?s)changed since the forward.*test_function_state\.py"):
        result.sum().backward()
    assert gradients(compiled(lambda x: (scaling.apply(x), assign(5.0))[0]), device) == [5]
    assert gradients(compiled(lambda x: (assign(6.0), scaling.apply(x))[1], fullgraph=True), device) == [6]


@pytest.mark.parametrize("name", ["get", "__getitem__"])
def test_state_behind_a_method_that_was_bound_before(device, name):
    """Where Dynamo cannot trace such a method, the Function runs in eager."""
    look_up = getattr(options := {"scale": 2.0}, name)
    scaling, x = function_of(backward=lambda ctx, grad: grad * look_up("scale")), leaf(device)
    result = compiled(lambda x: scaling.apply(x))(x)
    options["scale"] = 8.0
    with contextlib.suppress(UnsafeGradientError):
        result.sum().backward()
        assert x.grad.unique().tolist() == [8]


def test_a_method_that_is_replaced_after_the_forward(device):
    owner = type("Scale", (), {"value": lambda self: 2})()
    scaling = function_of(backward=lambda ctx, grad: grad * owner.value())
    whole = compiled(lambda x: scaling.apply(x), fullgraph=True)
    assert gradients(whole, device) == [2]
    result, type(owner).value = whole(leaf(device)), lambda self: 3
    with pytest.raises(UnsafeGradientError, match="`value`"):
        result.sum().backward()


ACTIVATION = torch.relu


def test_a_library_function_in_a_global_is_state_too(device, monkeypatch):
    activating = function_of(backward=lambda ctx, grad: ACTIVATION(grad))
    result = compiled(lambda x: activating.apply(x), fullgraph=True)(leaf(device))
    monkeypatch.setitem(globals(), "ACTIVATION", torch.sigmoid)
    with pytest.raises(UnsafeGradientError, match="`ACTIVATION`"):
        result.sum().backward()


def test_an_object_whose_method_is_called_may_be_replaced_by_an_equal_one(device):
    kind = type("Scale", (), {"factor": 2, "apply": lambda self, grad: grad * self.factor})
    holder = types.SimpleNamespace(scale=kind())
    scaling = function_of(backward=lambda ctx, grad: holder.scale.apply(grad))
    result, holder.scale = compiled(lambda x: scaling.apply(x), fullgraph=True)(x := leaf(device)), kind()
    assert torch.autograd.grad(result.sum(), x)[0].unique().item() == 2


def test_a_method_that_is_bound_to_another_object_after_the_forward(device):
    kind = type("Scale", (), {"factor": 2, "apply": lambda self, grad: grad * self.factor})
    first, holder = kind(), kind()
    holder.callback, holder.factor = first.apply, 3
    scaling = function_of(backward=lambda ctx, grad: holder.callback(grad))
    result, holder.callback = compiled(lambda x: scaling.apply(x), fullgraph=True)(leaf(device)), holder.apply
    with pytest.raises(UnsafeGradientError, match="`callback`"):
        result.sum().backward()


def test_each_call_watches_its_own_objects_and_not_what_the_forward_saved(device):
    def forward(ctx, x, settings):
        ctx.settings, ctx.early = settings, settings.early
        return double(x)

    scaling = function_of(forward, lambda ctx, grad: (grad * float(ctx.early) * ctx.settings.late, None))
    whole = compiled(lambda x, settings: scaling.apply(x, settings), fullgraph=True)
    first, second = (types.SimpleNamespace(early=2, late=3) for _ in range(2))
    results = [whole(x := leaf(device), first), whole(x, second)]
    first.early = second.late = 5
    assert torch.autograd.grad(results[0].sum(), x)[0].unique().item() == 6
    with pytest.raises(UnsafeGradientError, match="`late`"):
        results[1].sum().backward()


def test_a_second_backward_finds_what_the_first_left_in_the_context(device):
    def backward(ctx, grad):
        ctx.passes = getattr(ctx, "passes", 0) + 1
        return grad * ctx.passes

    counting = function_of(backward=backward)
    result = compiled(lambda x: counting.apply(x))(x := leaf(device)).sum()
    assert [torch.autograd.grad(result, x, retain_graph=True)[0][0].item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("asks", [lambda ctx: ctx.extra is None, lambda ctx: not ctx.extra])
def test_a_second_backward_finds_what_the_first_freed(device, asks):
    def forward(ctx, x):
        ctx.extra = [x + 1]
        return double(x)

    def backward(ctx, grad):
        is_second, ctx.extra = asks(ctx), None
        return grad * (1 + is_second)

    freeing = function_of(forward, backward)
    result = compiled(lambda x: freeing.apply(x))(x := leaf(device)).sum()
    assert [torch.autograd.grad(result, x, retain_graph=True)[0][0].item() for _ in range(2)] == [1, 2]


PARTIAL_READS = {
    "helper": lambda options: (lambda given: given["scale"])(options),
    "partial": lambda options: functools.partial(lambda given: given["scale"])(options),
    "member": lambda options: options["scale"] if "scale" in options and "absent" not in options else 0,
    "type and truth": lambda options: 3 if isinstance(options, dict) and options else 0,
    "tuple as a key": lambda options: options[4, torch.half] + options.get(torch.half, 0),
}


@pytest.mark.parametrize("read", PARTIAL_READS.values(), ids=PARTIAL_READS)
def test_the_other_items_of_a_dict_may_change(device, read):
    options = {"scale": 3, "step": 0, (4, torch.half): 3}
    scaling = function_of(backward=lambda ctx, grad: grad * read(options))
    result = compiled(lambda x: scaling.apply(x), fullgraph=True)(x := leaf(device))
    options["step"] = 1
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [3] * 4


def test_a_backward_that_frees_or_overwrites_what_was_saved_stays_whole(device):
    def forward(ctx, x):
        ctx.buffer = x * 0 + 3
        ctx.save_for_backward(y := double(x))
        return y

    def backward(ctx, grad):
        buffer, ctx.buffer = ctx.buffer * getattr(ctx, "scale", 1), None
        return buffer.mul_(grad) + ctx.saved_tensors[0].requires_grad

    freeing = function_of(forward, backward)
    assert gradients(compiled(lambda x: freeing.apply(x), fullgraph=True), device) == [4]


@pytest.mark.parametrize("by_launch", [False, True])
def test_the_caller_sees_a_write_to_its_gradient(device, backend, by_launch):
    in_place = function_of(backward=lambda ctx, grad: double(grad, grad) if by_launch else grad.mul_(2))
    fn = compiled(lambda x: in_place.apply(x), backend=backend, fullgraph=by_launch)
    fn(x := leaf(device)).backward(grad := torch.ones_like(x))
    assert grad.tolist() == x.grad.tolist() == [2] * 4


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("given", ["base", "sibling view"])
def test_an_argument_that_got_its_gradient_by_a_write_through_a_view(device, given, is_asked):
    tripling = function_of(backward=lambda ctx, grad: grad * 3 * ctx.needs_input_grad[0])

    def fn(x):
        base = x.new_zeros(8)
        argument = base if given == "base" else base[:6]
        base[:4].copy_(x)
        return double(argument) if is_asked and not argument.requires_grad else tripling.apply(argument)

    assert gradients(compiled(fn, fullgraph=True), device) == gradients(fn, device) == [3]


def test_a_forward_runs_without_gradients(device):
    weight, recorder = leaf(device), Recorder()
    asking = function_of(lambda ctx, x, others: double(x) * others[0] * weight + torch.is_grad_enabled())
    fn = compiled(lambda x: (asking.apply(x, [weight]), weight * 1), backend=recorder, fullgraph=True)
    result, after = fn(x := numbers(device, 4))
    assert torch.equal(result, x * 2 * weight * weight) and not result.requires_grad and after.requires_grad


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_returned_tensor_from_a_list(device, is_recorded):
    passing = function_of(lambda ctx, x, others: (double(x), others[0]), lambda ctx, a, b: (a + b, None))

    def fn(x, y):
        return sum(passing.apply(x if is_recorded else x.detach(), [y * 3])) + x

    assert gradients(compiled(fn), device, 2) == gradients(fn, device, 2)


def test_compiled_autograd_takes_a_watched_backward(device):
    set_global(2.0)
    scaling = function_of(backward=lambda ctx, grad: grad * SCALE)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        fn = compiled(lambda x: scaling.apply(x))
        assert gradients(fn, device) == [2]
        result = fn(leaf(device))
        set_global(3.0)
        with pytest.raises(UnsafeGradientError, match="`SCALE`"):
            result.sum().backward()


def reading(owner_of):
    def forward(ctx, x, owner):
        ctx.owner = owner
        return double(x)

    return function_of(forward, lambda ctx, grad: (grad * owner_of(ctx.owner), None))


def test_a_buffer_that_is_replaced(device, monkeypatch):
    monkeypatch.setattr(torch.nn.modules.module, "_global_buffer_registration_hooks", {})  # a failed export leaves one
    scaling, module = reading(lambda module: module.scale), torch.nn.Module()
    module.register_buffer("scale", torch.tensor(2.0, device=device))

    def fn(x):
        result = scaling.apply(x, module)
        module.scale = module.scale + 3
        return result

    assert gradients(compiled(fn), device) == [5]


def test_an_owner_that_is_popped_replaced_or_holds_the_result(device):
    scaling, owner = reading(lambda owner: owner.options["scale"]), Settings()
    owner.options, alive = {"scale": 3}, weakref.ref(owner)
    fn = compiled(lambda x, given: scaling.apply(x, given.pop("owner")), fullgraph=True)
    owner.result = fn(x := leaf(device), {"owner": owner})
    owner.options = {**owner.options, "step": 1}
    owner.result.sum().backward()
    del owner
    gc.collect()
    assert x.grad.tolist() == [3] * 4 and alive() is None


@pytest.mark.parametrize("make", [lambda: {"scale": 2.0}, lambda: [2.0]], ids=["dict", "list"])
def test_an_owner_that_the_traced_code_makes_and_hands_out(device, make):
    scaling = reading(lambda owner: owner["scale" if isinstance(owner, dict) else 0])
    fn = compiled(lambda x: (scaling.apply(x, owner := make()), owner), fullgraph=True)
    assert gradients(lambda x: fn(x)[0], device) == [2]
    result, owner = fn(leaf(device))
    set_item(owner, 5.0)
    with pytest.raises(UnsafeGradientError, match="changed since the forward"):
        result.sum().backward()


def test_a_result_that_leaves_through_an_input(device):
    scaling, total = function_of(backward=lambda ctx, grad: grad * SCALE), torch.zeros(4, device=device)
    set_global(2.0)
    compiled(lambda x, total: total.add_(scaling.apply(x)) is None)(leaf(device), total)
    set_global(5.0)
    with pytest.raises(UnsafeGradientError, match="`SCALE`"):
        total.sum().backward()


def test_a_backwards_own_variables_are_no_state(device):
    def backward(ctx, grad):
        parts, n = [grad], 1
        parts[0] = parts[0] * (lambda: n)()
        n = 3
        return parts[0] * n

    own = function_of(backward=backward)
    assert gradients(compiled(lambda x: own.apply(x), fullgraph=True), device) == [3]


def test_a_residual_keeps_a_gradient_that_eager_copies(device, functional_backend):
    in_place = function_of(backward=lambda ctx, grad: double(grad := grad.contiguous(), grad))
    assert gradients(compiled(lambda x: x + in_place.apply(x), backend=functional_backend), device) == [3]


@pytest.mark.parametrize("flow", ["cond", "map"])
def test_a_break_inside_control_flow_does_not_lose_a_captured_gradient(device, flow):
    breaking = function_of(backward=lambda ctx, grad: grad.mul_(2))

    def fn(x):
        def body(y):
            return y + breaking.apply(x)

        rows = x.detach().expand(2, 4) * 1
        return torch.cond(x.sum() > 0, body, torch.sin, (rows,)) if flow == "cond" else map_rows(body, rows)

    with pytest.raises(UnsafeGradientError, match=f"breaks inside `{flow}`.*changes its incoming gradient"):
        compiled(fn)(leaf(device))


def test_a_backward_may_set_an_attribute_to_the_constant_that_it_has(device):
    def forward(ctx, x):
        ctx.is_spent = False
        return double(x)

    def backward(ctx, grad):
        scale, ctx.is_spent = 0 if ctx.is_spent else 2, grad.ndim > 1
        return grad * scale

    function = function_of(forward, backward)
    assert gradients(compiled(lambda x: function.apply(x), fullgraph=True), device) == [2]
