"""Assertions and branches on the values in tensors, under `fullgraph=True`."""

import contextlib

import pytest
import torch
from deployed import export
from support import Recorder, double, load_source, numbers
from torch._dynamo.exc import Unsupported

from torch_triton_hop.errors import UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")

# Not in this file, whose assertions pytest rewrites.
CHECKS = """
import torch
from support import double

class RangeError(ValueError):
    def __init__(self, text, value):
        self.text = text

    def __str__(self):
        return self.text

def formatted(x, index):
    assert index.max() < len(x), f"Index {index.max()} is out of range"
    return double(x)[index]

def of_number(x, index):
    top = index.max().item()
    assert top >= 0 and top < len(x), f"Index {top} is out of range"
    return double(x)[index]

def raising(x, index):
    if (index < 0).any() or (index >= len(x)).any():
        raise RangeError("An index is out of range", index)
    return double(x)[index]

def unequal(x, index):
    if not torch.equal(index, index.clamp(0, len(x) - 1)):
        raise IndexError("out of range")
    return double(x)[index]

class Checked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        formatted(x, index)
        return double(x, n=(index >= 0).sum().item() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None

def in_forward(x, index):
    return Checked.apply(x, index) * x[index].sum()

@torch.compiler.nested_compile_region
def region(x, index):
    assert index.max() < len(x), f"Index {index.max()} is out of range"
    return x + 1

def in_unused_region(x, index):
    region(x.detach(), index * 0)
    region(x.detach(), index)
    return double(x)[index]

def in_region(x, index):
    return double(region(x, index))[index]

def in_unused_branch(x, index):
    def check(index):
        assert index.max() < 4, f"Index {index.max()} is out of range"
        return index + 1

    torch.cond(index.sum() > 0, check, torch.clone, (index,))
    return double(x)

def plain_equal(x, index):
    assert torch.equal(index, index.clamp(max=3))
    return double(x)

def plain_item(x, index):
    assert (index < 4).all().int().item(), "out of range"
    return double(x)

def before_branch(x, index):
    if index.max() >= len(x):
        raise ValueError("An index is out of range")
    return double(x) if x[index].sum() > 0 else x

def before_count(x, index):
    room = 10**9 - index.max().item()
    assert room != 0, f"Index {index.max()} is out of range"
    return double(x) * len([x for _ in range(10**9 // room)])

def caught(x, index):
    try:
        return unequal(x, index)
    except IndexError:
        return x
"""


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return load_source(CHECKS, tmp_path_factory.mktemp("checks"))


def indices(device, *values):
    return torch.tensor(values, device=device)


def assert_checks(fn, device, backend):
    compiled, x = torch.compile(fn, backend=backend, fullgraph=True), numbers(device, 4).requires_grad_()
    good, bad = indices(device, 0, 3), indices(device, 0, 10**9)
    torch.testing.assert_close(compiled(x, good), fn(x, good))
    with pytest.raises(Exception, match="out of range") as expected:
        fn(x, bad)
    with pytest.raises(expected.type) as found:
        compiled(x, bad)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    "name", ["formatted", "of_number", "raising", "unequal", "in_forward", "before_branch", "before_count"]
)
def test_a_check_raises_what_eager_does(name, checks, device):
    assert_checks(getattr(checks, name), device, recorder := Recorder())
    assert recorder.graphs == 1


def test_a_check_before_a_branch_may_fail_in_the_first_call(checks, device):
    compiled, x = torch.compile(checks.before_branch, backend="aot_eager", fullgraph=True), numbers(device, 4)
    with pytest.raises(ValueError, match="out of range"):
        compiled(x, indices(device, 0, 9))
    for each in (-x, x):
        assert torch.equal(compiled(each, indices(device, 0, 3)), checks.before_branch(each, indices(device, 0, 3)))


@pytest.mark.once
def test_inductor_checks_before_it_indexes(checks, device):
    assert_checks(checks.in_forward, device, "inductor")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.once)])
@pytest.mark.parametrize("name", ["in_unused_region", "in_region"])
def test_a_check_in_a_subgraph_is_kept(name, backend, checks, device):
    assert_checks(getattr(checks, name), device, backend)


def test_a_check_in_an_unused_branch_is_kept(checks, device, functional_backend):
    compiled = torch.compile(checks.in_unused_branch, backend=functional_backend, fullgraph=True)
    compiled(numbers(device, 4), indices(device, 0, 3))
    with pytest.raises(AssertionError, match="out of range"):
        compiled(numbers(device, 4), indices(device, 0, 9))


def test_the_backward_does_not_check_again(checks, device):
    compiled = torch.compile(checks.in_forward, backend="aot_eager_decomp_partition", fullgraph=True)
    loss = compiled(numbers(device, 4).requires_grad_(), indices(device, 0, 3)).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert not {"triton_hop::raise_if", "aten::_local_scalar_dense"} & {each.name for each in profile.events()}


def test_an_error_that_the_code_catches_is_caught(checks, device):
    compiled, x = torch.compile(checks.caught, backend="aot_eager", fullgraph=True), numbers(device, 4)
    torch.testing.assert_close(compiled(x, indices(device, 0, 3)), x[[0, 3]] * 2)
    assert compiled(x, indices(device, 0, 9)) is x


def by_count(x, labels):
    valid = (labels >= 0).nonzero()
    valid = valid.squeeze(1) if valid.numel() != labels.numel() else None
    return double(x) if valid is None else double(x[valid]) * (1 if len(valid) > 2 else 5)


class Branching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, labels):
        ctx.scale = 3 if (labels < 0).any() else 1
        return double(x) * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.scale, None


BRANCHES = {
    "size": by_count,
    "tensor": lambda x, labels: double(x) if (labels < 0).any() else x + 1,
    "number": lambda x, labels: double(x) if labels.min().item() else x + 1,
    "equal": lambda x, labels: double(x) if labels.equal(labels.abs()) else x + 1,
    "allclose": lambda x, labels: double(x) if torch.allclose(labels / 2, labels.abs() / 2, atol=0.1) else x + 1,
    "or": lambda x, labels: double(x) * (labels.min().item() or 5),
    "and": lambda x, labels: double(x) * (labels.min().item() and 5),
    "not": lambda x, labels: double(x) * (3 + (not (labels < 0).any())),
    "range": lambda x, labels: double(x) * len([x for _ in range(labels.min().item() + 2)]),
    "key": lambda x, labels: double(x) * {0: 3, -1: 5}[labels.min().item()],
    "forward": lambda x, labels: Branching.apply(x * x, labels[1:]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_inputs_is_guarded(name, device):
    fn, x = BRANCHES[name], numbers(device, 4).requires_grad_()
    compiled = torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True)
    for values in [(0, 1, 2, 3), (0, -1, 2, 3), (0, -1, -1, 3), (3, 2, 1, 0), (0, 1, -1, 3)]:
        results = [each(x, indices(device, *values)).sum() * x for each in (compiled, fn)]
        torch.testing.assert_close(*[(each, torch.autograd.grad(each.sum(), x)) for each in results])
    assert recorder.graphs == (3 if name == "size" else 2)


def test_a_condition_may_have_a_float_that_changes(device):
    def fn(x, limit):
        return double(x) if x.max() > limit else x

    compiled, x = torch.compile(fn, backend=(recorder := Recorder()), fullgraph=True), numbers(device, 4)
    for limit in (0.5, 99.5, 0.25, 98.5, 0.75, 97.5):
        torch.testing.assert_close(compiled(x, limit), fn(x, limit))
    assert recorder.graphs == 3  # the first has the float as a constant


def in_autocast(x, y):
    """The branch is inside the block, where the loss is a float32."""
    x, y = x.bfloat16(), y.bfloat16()
    with torch.autocast(x.device.type):
        return 1 if torch.nn.functional.mse_loss(x, y) > 1 else 0


UNGUARDED = {
    "result of a launch": lambda x, y: double(y).any(),
    "input that a launch writes": lambda x, y: [double(x, y), y.any()][1],
    "input that may overlap one": lambda x, y: [double(x, x), y.any()][1],
    "changed by an op": lambda x, y: [(z := y + 1)[:1].zero_(), z.all()][1],
    "input changed through data": lambda x, y: [y.data.zero_(), y.any()][1],
    "replaced through data": lambda x, y: [setattr(y, "data", -y), y.any()][1],
    "changed through data": lambda x, y: [(z := y + 1).data.zero_(), z.all()][1],
    "under autocast": in_autocast,
    "random": lambda x, y: torch.rand_like(y).sum() > 1,
    "costly": lambda x, y: (x[None] @ y[:, None]).any(),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_a_condition_that_no_guard_can_compute_stays_an_error(name, device):
    condition, x, y = UNGUARDED[name], numbers(device, 4), numbers(device, 4)
    before = y.clone()
    with pytest.raises(Unsupported, match="Data-dependent branching"):
        torch.compile(lambda x, y: double(x) if condition(x, y) else x, fullgraph=True)(x, y)
    assert torch.equal(y, before)


def test_the_precision_of_matmuls_is_guarded(device):
    def fn(x):
        return double(x) + (torch.get_float32_matmul_precision() == "medium")

    compiled, x = torch.compile(fn, backend="eager", fullgraph=True), numbers(device, 4)
    for precision in ("high", "medium", "highest"):
        torch.set_float32_matmul_precision(precision)
        torch.testing.assert_close(compiled(x), fn(x))


def test_attributes_of_a_functions_class_are_guarded(device, monkeypatch):
    def fn(x):
        return double(x) * getattr(Branching, "scale", 1) + (hasattr(Branching, "flag") and bool(Branching.flag))

    compiled, x = torch.compile(fn, backend="eager", fullgraph=True), numbers(device, 4)
    for name, value in [("other", 0), ("scale", 2), ("flag", True), ("flag", False), ("scale", 3)]:
        monkeypatch.setattr(Branching, name, value, raising=False)
        torch.testing.assert_close(compiled(x), fn(x))


class Scaled(torch.autograd.Function):
    scale = 1

    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * Scaled.scale


def test_a_store_into_a_functions_class_is_not_lost(device, monkeypatch):
    def fn(x):
        Scaled.scale += 1
        return double(x)

    monkeypatch.setattr(Scaled, "scale", 1)
    with pytest.raises(Unsupported):
        torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 4))
    torch.compiler.reset()
    torch.compile(fn, backend="eager")(numbers(device, 4))
    assert Scaled.scale == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_backward_does_not_use_an_old_attribute_of_its_class(fullgraph, device, monkeypatch):
    x = numbers(device, 1).requires_grad_()
    loss = torch.compile(lambda x: Scaled.apply(x), backend="aot_eager", fullgraph=fullgraph)(x)
    monkeypatch.setattr(Scaled, "scale", 3)
    with pytest.raises(UnsafeGradientError, match="`scale`") if fullgraph else contextlib.nullcontext():
        assert torch.autograd.grad(loss, x)[0] == 3


def test_an_exported_program_keeps_its_checks(checks, device):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, index: checks.in_forward(x, index)})()
    x, index = numbers(device, 4).requires_grad_(), indices(device, 0, 3)
    exported = torch.export.export(module, (x, index), strict=True).module()
    torch.testing.assert_close(exported(x, index), module(x, index))
    # After an error in a block without gradients, torch 2.11 leaves them off.
    with torch.enable_grad(), pytest.raises(AssertionError, match=r"out of range\n  at .*generated_"):
        exported(x, index + 9)


@pytest.mark.parametrize("way", ["aot_eager", "exported", pytest.param("inductor", marks=pytest.mark.once)])
@pytest.mark.parametrize("name", ["plain_equal", "plain_item"])
def test_a_plain_assertion_on_a_number_is_not_lost(name, way, checks, device):
    fn, x, good = getattr(checks, name), numbers(device, 4), indices(device, 0, 3)
    if way == "exported":
        run = export(fn, x, good, dynamic=None, strict=True).module()
    else:
        run = torch.compile(fn, backend=way, fullgraph=True)
    assert torch.equal(run(x, good), x * 2)
    with pytest.raises((AssertionError, RuntimeError)):
        run(x, indices(device, 0, 9))
