"""A check on data raises what eager raises, whatever code makes the error."""

import dataclasses
import traceback
import types

import pytest
import torch
from support import Recorder, double, numbers
from torch._dynamo.exc import Unsupported

pytestmark = pytest.mark.usefixtures("plugin")

NOTES = []
LENGTH = None


class RangeError(ValueError):
    def __init__(self, text, value=None):
        super().__init__(text)
        self.value = value

    @classmethod
    def of(cls, index):
        return KeyError(index.tolist())


errors = types.SimpleNamespace(Bad=IndexError)


def note(value):
    NOTES.append(value)
    return value


@dataclasses.dataclass
class Limits:
    top: int
    name: str = "made in the call"


@dataclasses.dataclass
class Settings:
    name: str
    error: type
    scale: float
    weight: torch.Tensor
    count: int = 5


def from_classmethod(x, index, given):
    if index.max() > 3:
        raise RangeError.of(index)
    return double(x)


def from_module(x, index, given):
    if index.max() > 3:
        raise errors.Bad(note(given.name))
    return double(x)


def from_argument(x, index, given):
    if index.max() > 3:
        raise given.error(f"{index[index > 3].tolist()}") from KeyError(given.name)
    return double(x)


def fails_on_the_way(x, index, given):
    if index.max() > 3:
        raise ValueError(1 // 0)
    return double(x)


def after_statements(x, index, given):
    if index.max() > 3:
        note(len(x))
        index = index + 1
        message = f"{index} for {x.dtype}"
        raise RangeError(message, value=index.sum().item())
    return double(x)


def of_results(x, index, given):
    y, z = double(x), (x + 1)[1:]
    if y.min() * 0 + index.max() > 3:
        raise ValueError(f"{y.sum():.2f} {z.tolist()}")
    double(z, y[1:])
    return y


def of_numbers(x, index, given):
    top, mean, half, wide = index.max().item(), index.float().mean().item(), given.scale / 2, len(x) > 2
    is_odd = top % 2 == 1
    if top > 3:
        raise ValueError(top, mean, half, wide, is_odd, x.shape)
    return double(x)


def of_objects(x, index, given):
    limits, parts = Limits(len(x)), {"sizes": [len(x), (index.shape, None)]}
    if index.max() > 3:
        raise ValueError(limits.top, limits.name, parts, [each + limits.top for each in range(2)])
    return double(x)


def of_comprehensions(x, index, given):
    each = len(x)
    if index.max() > 3:
        high = [(row, each) for row, each in enumerate(index.tolist()) if each > 3]
        raise ValueError(high, {each: [each + k for k in range(2)] for each in (1, 2)}, each)
    return double(x)


def of_assignments(x, index, given):
    global LENGTH
    LENGTH, given.top = len(x), index.max()
    before, given.count = given.count, given.count + 1
    if given.top > 3:
        raise ValueError(LENGTH, f"{given.top}", before, given.count, given.name)
    return double(x)


def of_closure(x, index, given):
    def check(values):
        if not 0 <= values.max().item() <= 3:
            raise given.error(f"{values.tolist()} in {given.name} of {x.shape}")

    check(index * 1)
    return double(x)


class Checking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index, given):
        ctx.count = len(x)
        if index.max() > 3:
            raise given.error(ctx.count, index.tolist())
        return double(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None, None


def in_function(x, index, given):
    return Checking.apply(x * given.weight, index, given)


def outcome(fn, *args):
    NOTES.clear()
    with pytest.raises(Exception) as found:
        fn(*args)
    error, lines = found.value, [each.line for each in traceback.extract_tb(found.tb)]
    return type(error), error.args, vars(error), repr(error.__cause__), [*NOTES], lines[-1]


def settings(device, name="first", error=IndexError, scale=0.5):
    weight = torch.ones((), device=device, requires_grad=True)
    return Settings(name, error, scale, weight)


def assert_raises_as_eager(fn, device, backend):
    compiled = torch.compile(fn, backend=(recorder := Recorder(backend)), fullgraph=True, dynamic=True)
    x, good = numbers(device, 4), torch.tensor([0, 3], device=device)
    NOTES.clear()
    assert torch.equal(compiled(x, good, settings(device)), fn(x, good, settings(device)))
    assert not NOTES
    for given in (), ("second", OverflowError, 1.5):
        actual, expected = (outcome(each, x, good * 3, settings(device, *given)) for each in (compiled, fn))
        assert actual == expected
    assert recorder.graphs == 1


@pytest.mark.parametrize(
    "fn",
    [
        *(from_classmethod, from_module, from_argument, fails_on_the_way, after_statements),
        *(of_results, of_numbers, of_objects, of_comprehensions, of_assignments, of_closure, in_function),
    ],
)
def test_the_error_is_that_of_eager(fn, device):
    assert_raises_as_eager(fn, device, "aot_eager")


@pytest.mark.once
@pytest.mark.parametrize("fn", [of_results, of_numbers])
def test_inductor_gives_the_block_its_values(fn, device):
    assert_raises_as_eager(fn, device, "inductor")


def test_a_class_that_is_replaced_later(device, monkeypatch):
    compiled, x = torch.compile(from_module, backend="eager", fullgraph=True), numbers(device, 4)
    compiled(x, torch.tensor([0], device=device), settings(device))
    monkeypatch.setattr(errors, "Bad", OverflowError)
    with pytest.raises(OverflowError):
        compiled(x, torch.tensor([9], device=device), settings(device))


def test_a_branch_inside_a_raise_is_no_check(device):
    def fn(x, index):
        try:
            raise ValueError("high" if index.max() > 3 else "low")
        except ValueError as error:
            return double(x) * len(error.args[0])

    compiled, x = torch.compile(fn, backend="eager", fullgraph=True), numbers(device, 4)
    for index in torch.tensor([[0], [9]], device=device):
        assert torch.equal(compiled(x, index), fn(x, index))


def test_a_raise_that_its_own_side_catches_is_no_check(device):
    def fn(x, index):
        if index.max() > 3:
            try:
                raise ValueError("high")
            except ValueError:
                x = x + 1
        return double(x)

    compiled, x = torch.compile(fn, backend="eager", fullgraph=True), numbers(device, 4)
    for index in torch.tensor([[0], [9]], device=device):
        assert torch.equal(compiled(x, index), fn(x, index))


def test_a_message_that_reads_a_new_key_keeps_the_class(device):
    def fn(x, index, found):
        found["top"] = index.max()
        if found["top"] > 3:
            raise (error := ValueError(f"{found['top']} is too high"))  # noqa: F841
        return double(x)

    with pytest.raises(ValueError, match="is too high"):
        torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 4), torch.tensor([9], device=device), {})


def test_a_check_in_a_backward(device):
    class Finite(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, given):
            ctx.given = given
            return double(x)

        @staticmethod
        def backward(ctx, gradient):
            if gradient.isinf().any():
                raise ctx.given.error(f"{gradient.tolist()} in {ctx.given.name}")
            return gradient * 2, None

    x, given = numbers(device, 2).requires_grad_(), settings(device)
    compiled = torch.compile(lambda x: Finite.apply(x, given), backend="aot_eager", fullgraph=True)
    assert torch.autograd.grad(compiled(x), x, torch.ones_like(x))[0].tolist() == [2, 2]
    with pytest.raises(IndexError, match=r"^\[inf, inf\] in first$"):
        compiled(x).backward(torch.full_like(x, torch.inf))


def test_export_needs_the_class_in_the_source(device, tmp_path):
    def export(fn):
        module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, index: fn(x, index, None)})()
        torch.export.save(torch.export.export(module, (x, index), strict=True), path := tmp_path / "model.pt2")
        return torch.export.load(path).module()

    x, index = numbers(device, 4), torch.tensor([0], device=device)
    with pytest.raises(IndexError):
        export(from_module)(x, index + 9)
    with pytest.raises(Unsupported, match="Data-dependent branching"):
        export(from_classmethod)
