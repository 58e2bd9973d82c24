"""A check on data that fails leaves what eager leaves: every change before it, and none after it."""

import collections
import contextlib
import dataclasses
import random

import pytest
import torch
import torch.utils._pytree as pytree
from support import Recorder, double
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from torch_triton_hop.capture.guards import data
from torch_triton_hop.errors import UnsafeGradientError, UnsupportedModeError

pytestmark = pytest.mark.usefixtures("plugin")

CALLS = 0


class State(torch.nn.Module):
    def __init__(self, device, needs_grad=False):
        super().__init__()
        self.weight, self.scale = (torch.nn.Parameter(torch.ones(4, device=device), needs_grad) for _ in range(2))
        for name in ("total", "cache", "later"):
            self.register_buffer(name, torch.ones(4, device=device))
        self.calls, self.depth, self.mean, self.old = 0, 0, 0.5, None
        self.log, self.table, self.seen, self.queue = [], {"old": 1}, set(), collections.deque()

    def snapshot(self):
        own = {name: value for name, value in sorted(vars(self).items()) if not name.startswith("_")}
        values = CALLS, own, self.state_dict()
        return repr(pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, values))


@dataclasses.dataclass
class Record:
    size: int
    status: str = "started"

    def fail(self):
        self.status = "failed"


class Nested:
    def __init__(self, state, swallows=False):
        self.state, self.swallows = state, swallows

    def __enter__(self):
        self.state.depth += 1

    def __exit__(self, kind, error, traceback):
        self.state.depth -= 1
        self.state.log.append((self.state.depth, kind))
        return self.swallows


def check(bad):
    if bad.any():
        raise ValueError("bad input")


def tensors(state, x, bad):
    x.add_(1)
    state.total[1:] += x[1:]
    double(x, state.cache)
    state.scale.data.mul_(3)
    y = (x + 1) * state.weight
    check(bad)
    state.later.add_(1)
    state.total.mul_(2)
    double(state.total, state.cache)
    return y


def objects(state, x, bad):
    global CALLS
    CALLS += 1
    state.calls += 1
    state.log.append(double(x))
    state.table["new"] = state.table.pop("old", 0) + x.sum()
    state.seen.add(len(x))
    state.queue.append(x)
    state.total = state.total + 1
    check(bad)
    CALLS += 10
    state.calls += 10
    state.log.append("later")
    state.table.clear()
    return x + 1


def between_checks(state, x, bad):
    for index in range(3):
        state.log.append(index)
        state.total.add_(double(x))
        check(bad[index])
    return x + 1


def numbers(state, x, bad):
    state.mean = state.mean * 0.5 + x.mean().item()
    state.log += [x.sum().int().item(), x.max().item() > 0, random.randint(0, 99), random.random() * 2]
    state.log += [x, x.sum().item(), x]
    check(bad)
    return double(x)


def new_objects(state, x, bad):
    record, shared = Record(len(x)), [1]
    state.log += [record, shared, shared]
    state.table["same"] = state.log[-1] is state.log[-2]
    state.total.add_(1)
    if bad.any():
        record.fail()
        state.log[-1].append(2)
        raise ValueError(f"{len(state.log)} {state.total.tolist()}")
    record.status = "done"
    return double(x)


class Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cache, total, bad):
        double(x, cache)
        total.add_(1)
        check(bad)
        total.add_(1)
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None, None, None


def in_function(state, x, bad):
    state.later.add_(1)
    state.log.append(x + 1)
    state.mean = x.mean().item() / 2
    y = Checked.apply(x * state.weight, state.cache, state.total, bad)
    state.later.add_(1)
    return y


def doubled_if_good(x, bad):
    check(bad)
    return double(x.detach()) * x


def in_checkpoint(state, x, bad):
    state.total.add_(1)
    state.log.append(x[:2] + 1)
    return checkpoint(doubled_if_good, x * state.weight, bad, use_reentrant=False)


region = torch.compiler.nested_compile_region(doubled_if_good)


def in_regions(state, x, bad):
    y = region(x + 1, bad[0])
    state.total.add_(1)
    state.log.append(1)
    y = region(y, bad[1])
    state.log.append(2)
    return region(y, bad[2])


def in_branch(state, x, bad):
    state.log.append(x)
    return torch.cond(x.sum() > 0, doubled_if_good, lambda x, bad: x + 1, (x, bad))


@contextlib.contextmanager
def noting(state):
    state.log.append("entered")
    with torch.no_grad(), Nested(state):
        yield
    state.log.append("left")


def in_contexts(state, x, bad):
    with Nested(state), noting(state), torch.autocast(x.device.type), contextlib.nullcontext():
        check(bad)
        return double(x)


def outcomes(fn, device, needs_grad=False):
    """Of calls that pass and calls that fail, on one state."""
    global CALLS
    CALLS, state, x = 0, State(device, needs_grad), torch.ones(4, device=device)
    for bad in [0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]:
        try:
            random.seed(0)
            result = fn(state, x, torch.tensor(bad, device=device)).tolist()
        except ValueError as error:
            result = str(error)
        yield result, x.tolist(), state.snapshot(), torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)
        state.log.clear()
        state.queue.clear()


def assert_leaves_as_eager(fn, device, backend, needs_grad=False):
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    assert [*outcomes(compiled, device, needs_grad)] == [*outcomes(fn, device, needs_grad)]


@pytest.mark.parametrize(
    "fn", [tensors, objects, between_checks, numbers, new_objects, in_regions, in_branch, in_contexts]
)
def test_earlier_changes_stay_and_later_ones_are_not_made(fn, device):
    assert_leaves_as_eager(fn, device, "aot_eager")


@pytest.mark.parametrize("fn", [tensors, in_function, in_checkpoint])
def test_in_training(fn, device):
    assert_leaves_as_eager(fn, device, "aot_eager", needs_grad=True)


@pytest.mark.once
@pytest.mark.parametrize(("fn", "needs_grad"), [(between_checks, False), (in_function, True)])
def test_under_inductor(fn, needs_grad, device):
    assert_leaves_as_eager(fn, device, "inductor", needs_grad)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
def test_a_checkpoint_saves_nothing_for_a_check(backend, device):
    state, x = State(device, needs_grad=True), torch.ones(4, device=device)
    y = torch.compile(in_checkpoint, backend=backend, fullgraph=True)(state, x, x[:3] * 0)
    assert {each.shape for each in y.grad_fn.saved_tensors} == {(4,)}


def test_a_check_in_a_backward_leaves_its_changes(device):
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, grad):
            total.add_(1)
            check(grad)
            total.add_(1)
            return grad * 2

    x, total = torch.ones(4, device=device, requires_grad=True), torch.zeros(1, device=device)

    def fn(state, x):
        with Nested(state):
            return Counting.apply(x)

    y = torch.compile(fn, backend="aot_eager", fullgraph=True)(State(device), x)
    with pytest.raises(ValueError, match="bad input"):
        y.sum().backward()
    assert total.item() == 1


def test_each_closure_gets_its_own_nonlocal(device):
    def counter():
        count = 0

        def fn(x, bad):
            nonlocal count
            count += 1
            check(bad)
            count += 10
            return double(x)

        return torch.compile(fn, backend=recorder, fullgraph=True), lambda: count

    recorder, x = Recorder(), torch.ones(4, device=device)
    for fn, read in counter(), counter():
        with pytest.raises(ValueError, match="bad input"):
            fn(x, x + 1)
        assert read() == 1
    assert recorder.graphs == 1


def test_what_is_stored_only_during_a_check_is_not_specialized(device):
    def fn(record, x, name):
        record.status = [f"{len(x)}", slice(len(x)), {"name": (name, 1)}]
        check(x)
        record.status = None
        return double(x)

    record, compiled = Record(0), torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True, dynamic=True)
    compiled(record, torch.zeros(3, device=device), "first")
    with pytest.raises(ValueError, match="bad input"):
        compiled(record, torch.ones(5, device=device), "second")
    assert (record.status, recorder.graphs) == (["5", slice(5), {"name": ("second", 1)}], 1)


def test_many_checks_analyse_each_node_once_and_add_no_locals(device, monkeypatch):
    def fn(records, x, checked):
        for record in records:
            record.size = record.status = [x := x + 1]
            if checked:
                check(x < 0)
        check(x < 0)
        return double(x)

    analysed, written_arguments = [], data.written_arguments
    monkeypatch.setattr(data, "written_arguments", lambda node: analysed.append(node) or written_arguments(node))
    compiled = torch.compile(fn, backend="eager", fullgraph=True)
    for checked in False, True:
        compiled([Record(0) for _ in range(6)], torch.ones(4, device=device), checked)
    assert len(analysed) == len(set(analysed)) > 6
    many, few = (each.code.co_nlocals for each in torch._dynamo.eval_frame._debug_get_cache_entry_list(fn))
    assert many == few


def test_a_gradient_through_what_a_failed_call_has_left_raises(device):
    def fn(state, x, bad):
        state.loss = (x * state.weight).sum()
        x.mul_(3)
        check(bad)
        return double(bad)

    state = State(device, needs_grad=True)
    state.weight.requires_grad_(False)
    x = state.scale + 1
    with pytest.raises(ValueError, match="bad input"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(state, x, torch.ones(4, device=device))
    assert (state.loss.item(), x.tolist()) == (8, [6] * 4)
    for each in state.loss, x:
        with pytest.raises(UnsafeGradientError, match="check then failed"):
            (each.sum() + state.scale.sum()).backward()


def with_finally(state, x, bad):
    try:
        return doubled_if_good(x, bad)
    finally:
        state.calls += 1


@contextlib.contextmanager
def counting(state):
    try:
        yield
    finally:
        state.calls += 1


def with_generator(state, x, bad):
    with counting(state):
        return doubled_if_good(x, bad)


def swallowed(state, x, bad):
    with Nested(state, swallows=True):
        check(bad)
    return double(x)


def changed_before_branch(state, x, bad):
    state.total.add_(1)
    return in_branch(state, x, bad)


def stored_before_region(state, x, bad):
    state.halves = (y := x * 1).chunk(2)
    return region(y, bad)


def changed_subclass(state, x, bad):
    state.pair.add_(1)
    return doubled_if_good(x, bad)


@pytest.mark.parametrize(
    "fn", [with_finally, with_generator, swallowed, changed_before_branch, stored_before_region, changed_subclass]
)
def test_a_check_that_cannot_leave_what_eager_does_says_so(fn, device):
    compiled, x = torch.compile(fn, backend="aot_eager", fullgraph=True), torch.ones(4, device=device)
    (state := State(device)).pair = TwoTensor(x + 1, x + 1)
    assert compiled(state, x, x * 0).tolist() == [2] * 4
    with pytest.raises(UnsupportedModeError, match=r"(?s)'bad input'.* because .*if bad\.any\(\).*Remedy"):
        compiled(state, x, x + 1)


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_leaves_its_inputs_as_eager(decomposed, device):
    class Model(torch.nn.Module):
        def forward(self, x, y, bad):
            x.add_(1)
            double(x, y)
            check(bad)
            x.add_(1)
            return x + y

    x, y, bad = (torch.ones(4, device=device) for _ in range(3))
    program = torch.export.export(Model(), (x.clone(), y.clone(), bad * 0), strict=True)
    with pytest.raises(ValueError, match="bad input"):
        (program.run_decompositions() if decomposed else program).module()(x, y, bad)
    assert (x.tolist(), y.tolist()) == ([2] * 4, [4] * 4)


def test_a_compiled_program_raises_the_error_of_its_check(device):
    class Model(torch.nn.Module):
        def forward(self, x, bad):
            return doubled_if_good(x, bad)

    x = torch.ones(4, device=device)
    program = torch.export.export(Model(), (x, x * 0), strict=True)
    with pytest.raises(ValueError, match="bad input"):
        torch.compile(program.module(), backend="aot_eager", fullgraph=True)(x, x + 1)


def torchs_draws(x, bad):
    mask, noise = x.new_empty(4000).bernoulli_(0.5), x.new_empty(400).normal_()
    check(bad)
    y = double(x.repeat(2000))  # with these sizes, the first draws would take less memory after it
    return (mask * (y[None] @ y[:, None])).sum() + noise.sum() + torch.rand_like(x)


def earlier_draws(x, bad):
    y, own = x * random.random(), random.Random(0)
    check(bad)
    return double(y) + own.randint(0, 9)


@pytest.mark.parametrize(
    ("fn", "backend"),
    [
        (earlier_draws, "aot_eager"),
        (torchs_draws, "aot_eager"),
        pytest.param(torchs_draws, "inductor", marks=pytest.mark.once),
    ],
)
def test_generators_advance_only_for_earlier_draws(fn, backend, device):
    def next_draws(fn):
        random.seed(0)
        torch.manual_seed(0)
        with pytest.raises(ValueError, match="bad input"):
            fn(x, x + 1)
        return random.random(), torch.rand_like(x).tolist()

    x = torch.ones(4, device=device)
    with torch._inductor.config.patch(fallback_random=True):
        assert next_draws(torch.compile(fn, backend=backend, fullgraph=True)) == next_draws(fn)


@pytest.mark.parametrize("fn", [objects, in_function, in_checkpoint, in_regions, in_branch])
def test_only_a_check_before_a_draw_from_random_is_refused(fn, device):
    def drawing(state, x, bad, late):
        y = fn(state, x, bad) + random.randint(0, 99)
        check(late)
        return y

    state, x = State(device, needs_grad=True), torch.ones(4, device=device)
    compiled = torch.compile(drawing, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="bad input"):
        compiled(state, x, x * 0, x + 1)
    with pytest.raises(UnsupportedModeError, match=r"(?s)'bad input'.*`random`.*if bad\.any\(\).*Draw before"):
        compiled(state, x, x + 1, x * 0)


def selecting(state, x, bad):
    if not torch.equal(bad, bad * 0) and bad[bad > 0].sum().item() > 0:
        raise ValueError("bad input")
    return double(x)


@pytest.mark.parametrize("fn", [tensors, numbers, in_function, selecting])
def test_where_only_a_region_may_not_break(fn, device):
    def with_breaks(state, x, bad):
        state.total.add_(1)
        torch._dynamo.graph_break()
        with torch._dynamo.error_on_graph_break(True):
            y = fn(state, x, bad)
        return y + 1 if y.sum().item() > 0 else y

    compiled = torch.compile(with_breaks, backend="aot_eager")
    assert [*outcomes(compiled, device)] == [*outcomes(with_breaks, device)]


def test_such_a_region_still_reports_a_break(device):
    @torch._dynamo.error_on_graph_break(True)
    def fn(x):
        check(x)
        torch._dynamo.graph_break(msg="mine")
        return double(x)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="mine"):
        torch.compile(fn, backend="eager")(torch.zeros(4, device=device))
