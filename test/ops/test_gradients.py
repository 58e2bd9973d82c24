"""What a backward pass saves, recomputes and sees, when launches write."""

import contextlib
import functools

import pytest
import torch
import triton
import triton.language as tl
from support import double, numbers
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torch_triton_hop as tth
from torch_triton_hop.runtime import entry

pytestmark = pytest.mark.usefixtures("plugin")


N = 64


@triton.jit
def accumulate_kernel(total, x):
    i = tl.arange(0, 64)
    tl.atomic_add(total + i, tl.load(x + i))


@triton.jit
def bump_kernel(x):
    i = tl.arange(0, 64)
    tl.store(x + i, tl.load(x + i) + 100)


def bump(x):
    bump_kernel[(1,)](x)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: double(x))
    backward = staticmethod(lambda ctx, grad: double(grad.contiguous()))


class SavesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(out := double(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def four_layers(x):
    for _ in range(4):
        x = Double.apply(x).sin()
    return x


def recomputed(fn, *args, saves=None):
    if saves is None:
        return checkpoint(fn, *args, use_reentrant=False)
    return checkpoint(fn, *args, use_reentrant=False, context_fn=saves)


def saving(wanted):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if wanted(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, policy)


@pytest.fixture
def costs(device, monkeypatch):
    """Of a function under `aot_eager`: the bytes that it saves beside its inputs, and its backward's launches."""
    launches, original = [], entry.run_directly
    monkeypatch.setattr(entry, "run_directly", lambda launch: launches.append(launch) or original(launch))

    def measure(fn, *others):
        x, saved = numbers(device, N).requires_grad_(), {}

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = torch.compile(fn, backend="aot_eager_decomp_partition", fullgraph=True)(x, *others)
        launches.clear()
        out.sum().backward()
        inputs = {each.untyped_storage().data_ptr() for each in (x, *others)}
        return sum(size for address, size in saved.items() if address not in inputs), len(launches)

    return measure


def test_a_launch_is_saved_and_not_recomputed_by_default(costs):
    assert costs(four_layers) == (4 * N * 4, 4)


def test_checkpoint_saves_nothing(costs):
    assert costs(lambda x: recomputed(four_layers, x)) == (0, 8)


def test_policy_decides_of_a_launch(costs):
    nothing, launches = saving(lambda op: False), saving(lambda op: "triton_hop" in str(op))
    assert costs(lambda x: recomputed(four_layers, x, saves=nothing)) == (0, 8)
    assert costs(lambda x: recomputed(four_layers, x, saves=launches)) == (4 * N * 4, 4)


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_memory_budget_is_met(costs, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        saved, launches = costs(four_layers)
    assert saved <= budget * 4 * N * 4 and 4 < launches <= 8


@pytest.mark.parametrize("way", ["checkpoint", 0.0, 0.3])
def test_launch_that_changes_state_runs_once(device, costs, way):
    def fn(x, state):
        before = state + 1
        bump(state)
        return four_layers(x * before)

    state = torch.zeros(N, device=device)
    with (
        contextlib.nullcontext() if way == "checkpoint" else torch._functorch.config.patch(activation_memory_budget=way)
    ):
        _, launches = costs(functools.partial(recomputed, fn) if way == "checkpoint" else fn, state)
    assert state.eq(100).all() and 4 < launches <= 8


@torch._functorch.config.patch(activation_memory_budget=0.0)
def test_input_that_an_op_changes_is_not_recomputed_from(device):
    def gradient(run):
        x, state = torch.ones(N, device=device, requires_grad=True), torch.ones(N, device=device)
        return torch.autograd.grad(run(x, state).sum(), x)

    def fn(x, state):
        return SavesOutput.apply(x + state.mul_(3))

    torch.testing.assert_close(gradient(torch.compile(fn, backend="aot_eager")), gradient(fn))


def test_zeros_for_a_backward_launch_are_not_saved(costs):
    def summed(x):
        accumulate_kernel[(1,)](out := torch.zeros_like(x), x)
        return out

    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: summed(x))
        backward = staticmethod(lambda ctx, grad: summed(grad.contiguous()))

    assert costs(lambda x: Summed.apply(Summed.apply(x))) == (0, 2)


def buffer_is_updated_later(x, state):
    loss = (x - state) ** 2
    bump(state)
    return loss


def buffer_is_updated_after_a_break(x, state):
    loss = (x - state) ** 2
    torch._dynamo.graph_break()
    bump(state)
    return loss


def distance(x, state):
    print(end="")  # breaks the graph inside the callee, which then ends as a graph of its own
    return (x - state) ** 2


def buffer_is_updated_by_the_caller(x, state):
    loss = distance(x, state)
    bump(state)
    return loss


def saved_output_is_updated_after_a_break(x, state):
    y = x + state
    loss = y * y
    torch._dynamo.graph_break()
    bump(y)
    return loss


def saved_buffer_is_updated_after_a_break(x, state):
    loss = x * state
    torch._dynamo.graph_break()
    bump(state)
    return loss


class SavesShifted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.save_for_backward(state + 1)
        return x * 2

    backward = staticmethod(lambda ctx, grad: (grad * ctx.saved_tensors[0], None))


def value_that_only_the_backward_uses(x, state):
    out = SavesShifted.apply(x, state)
    bump(state)
    return out


def slice_gets_a_gradient(x, state):
    state.add_(x)
    bump(state)
    return state * x


def checkpoint_output_is_overwritten(x, state):
    bump(out := recomputed(SavesOutput.apply, x))
    return out * 2


def checkpoint_output_is_changed_by_an_op(x, state):
    out = recomputed(SavesOutput.apply, x)
    out[:8] += state[:8]
    return out * 2


def checkpoint_input_is_overwritten(x, state):
    out = recomputed(lambda a, b: Double.apply(a) * (b + 1), x, own := state * 2)
    bump(own)
    return out


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        bump(x)
        ctx.mark_dirty(x)
        return x

    backward = staticmethod(lambda ctx, grad: grad * 3)


def input_is_marked_dirty(x, state):
    y = torch.stack([x, state])
    torch._dynamo.graph_break()
    Dirty.apply(y[0])
    return y


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tally):
        ctx.save_for_backward(tally)
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        accumulate_kernel[(1,)](ctx.saved_tensors[0], grad.contiguous())
        return ctx.saved_tensors[0] + 1, None


def backward_writes_an_input(x, state):
    return Counted.apply(x, state)


def backward_writes_a_result(x, state):
    return Counted.apply(x, tally := state + 1), tally


def backward_writes_a_copy(x, state):
    return Counted.apply(x, state.clone()) + Counted.apply(x, state.clone())


@pytest.mark.parametrize(
    "fn",
    [
        buffer_is_updated_later,
        buffer_is_updated_after_a_break,
        buffer_is_updated_by_the_caller,
        saved_output_is_updated_after_a_break,
        saved_buffer_is_updated_after_a_break,
        value_that_only_the_backward_uses,
        slice_gets_a_gradient,
        checkpoint_output_is_overwritten,
        checkpoint_output_is_changed_by_an_op,
        checkpoint_input_is_overwritten,
        input_is_marked_dirty,
        backward_writes_an_input,
        backward_writes_a_result,
        backward_writes_a_copy,
    ],
    ids=lambda each: each.__name__,
)
def test_two_backward_passes_match_eager(device, functional_backend, fn):
    def train(run):
        torch.manual_seed(0)
        x, memory = numbers(device, N).requires_grad_(), numbers(device, 3, N)
        results = torch.utils._pytree.tree_leaves(run(x, memory[1]))
        gradients = [torch.autograd.grad(results[0].sum(), x, retain_graph=True) for _ in range(2)]
        return results, gradients, memory

    torch.testing.assert_close(train(torch.compile(fn, backend=functional_backend)), train(fn))


def test_backward_sees_a_saved_input_that_is_written_after_the_graph(device, functional_backend):
    def fn(x, state):
        bump(state)
        return x * state

    x, state = numbers(device, N).requires_grad_(), torch.zeros(N, device=device)
    out = torch.compile(fn, backend=functional_backend, fullgraph=True)(x, state)
    bump(state)
    out.sum().backward()
    assert x.grad.eq(200).all()


def test_two_forward_passes_before_the_backward(device, functional_backend):
    def fn(x, state):
        bump(state)
        return (x - state) ** 2

    def gradient(run):
        x, state = torch.ones(N, device=device, requires_grad=True), torch.zeros(N, device=device)
        return torch.autograd.grad((run(x, state) + run(x, state)).sum(), x)

    torch.testing.assert_close(gradient(torch.compile(fn, backend=functional_backend, fullgraph=True)), gradient(fn))


@pytest.mark.parametrize("compiles_forward", [False, True])
def test_compiled_autograd_sees_what_a_backward_writes(device, functional_backend, compiles_forward):
    class Bumps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, first, second):
            ctx.save_for_backward(first, second)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            first, second = ctx.saved_tensors
            before = grad * second
            bump(first)
            bump(total := before + grad * second)
            return total, None, None

    def gradient(run, context, is_pooled):
        x, pool = torch.ones(N, device=device, requires_grad=True), torch.arange(2.0 * N, device=device)
        loss = run(x, pool[:N], pool[8 : N + 8] if is_pooled else pool[:N].clone()).sum()
        with context():
            loss.backward()
        return x.grad, pool

    run = torch.compile(lambda *args: Bumps.apply(*args), backend="aot_eager") if compiles_forward else Bumps.apply
    context = functools.partial(torch._dynamo.compiled_autograd._enable, torch.compile(backend=functional_backend))
    for is_pooled in (False, True):  # so the guard must see into its list of inputs
        expected = gradient(Bumps.apply, contextlib.nullcontext, is_pooled)
        torch.testing.assert_close(gradient(run, context, is_pooled), expected)


class ReturnsViewOfSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(out := double(x))
        return out.view(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.view(2, N) * ctx.saved_tensors[0]


CHECKPOINT_RESULTS = {
    "view": lambda hidden: [hidden[0]],
    "two_views": lambda hidden: [hidden[0], hidden[1]],
    "whole_and_view": lambda hidden: [hidden, hidden[0]],
    "detached": lambda hidden: [hidden.detach(), hidden],
    "retyped": lambda hidden: [hidden.view(torch.int32)[1]],
    "from_a_function": lambda hidden: [ReturnsViewOfSaved.apply(hidden)],
}


@pytest.mark.parametrize("results", CHECKPOINT_RESULTS)
def test_checkpoint_does_not_recompute_from_a_result_that_a_launch_writes(device, functional_backend, results):
    def region(x):
        hidden = x * 2
        return *CHECKPOINT_RESULTS[results](hidden), hidden * hidden

    def fn(x):
        values = recomputed(region, x)
        bump(values[0])
        if results == "whole_and_view":
            values[1].add_(x[1])
        return sum((each * 3).sum() for each in values if each.is_floating_point()), values

    def observed(run):
        loss, values = run(x := torch.arange(2.0 * N, device=device).view(2, N).requires_grad_())
        return values, torch.autograd.grad(loss, x)

    torch.testing.assert_close(observed(torch.compile(fn, backend=functional_backend, fullgraph=True)), observed(fn))


def test_a_break_without_kernels_saves_what_pytorch_saves(device):
    def fn(x, centre):
        loss = (x - centre) ** 2
        torch._dynamo.graph_break()
        return loss + 1

    def saved():
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: tensors.append(each) or each, lambda each: each):
            torch.compile(fn, backend="aot_eager_decomp_partition")(x, centre)
        return sorted(each.data_ptr() in (x.data_ptr(), centre.data_ptr()) for each in tensors)

    x, centre = numbers(device, N).requires_grad_(), numbers(device, N)
    with_plugin = saved()
    tth.uninstall()
    assert with_plugin == saved()


def test_function_in_place_on_a_slice_with_dynamic_sizes(device, backend):
    @triton.jit
    def double_columns_kernel(x, rows, columns, stride):
        r, c = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        places, inside = x + r * stride + c, (r < rows) & (c < columns)
        tl.store(places, tl.load(places, inside) * 2, inside)

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            double_columns_kernel[(1,)](x, *x.shape, x.stride(0))
            return x

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone(memory_format=torch.contiguous_format)
            double_columns_kernel[(1,)](grad, *grad.shape, grad.stride(0))
            return grad

    x = numbers(device, 5, 12).requires_grad_()
    torch.compile(lambda x: InPlace.apply((x + 1)[:, 1:]) * 2, backend=backend, dynamic=True)(x).sum().backward()
    assert x.grad[:, 0].eq(0).all() and x.grad[:, 1:].eq(4).all()


def test_a_launchs_result_is_saved_rather_than_what_is_computed_from_it(device):
    saved = []

    def fn(x, weight):
        return (double(x) + 1).sin() * weight

    x, weight = numbers(device, N), numbers(device, N).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.compile(fn, backend="aot_eager_decomp_partition", fullgraph=True)(x, weight)
    torch.testing.assert_close(saved, [2 * x])


def test_an_eager_policy_that_saves_a_launch_does_not_lose_its_writes(device):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return (double(x, torch.zeros_like(x)) * weight).sin()

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "triton" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    x, weight = numbers(device, N), numbers(device, N).requires_grad_()
    module = torch.export.export(Model(), (x, weight.detach())).module()
    result = checkpoint(
        module, x, weight, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
    )
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (result, Model()(x, weight))))
