"""A local whose address a kernel has stored outlives a graph break, as it outlives that line in eager."""

import functools
import gc

import pytest
import torch
import triton
import triton.language as tl
from support import double, numbers
from torch._dynamo import graph_break
from torch.multiprocessing.reductions import StorageWeakRef

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def note_kernel(table, x):
    tl.store(table, x.to(tl.int64))


@triton.jit
def follow_kernel(table, out):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(tl.load(table).to(out.dtype) + i))


WATCHED = []


@torch.compiler.allow_in_graph
def watch(tensor):
    """Freed memory often still holds its numbers, so the tests look at the storage. This must not break the graph."""
    if type(tensor) is torch.Tensor:
        WATCHED[:] = [StorageWeakRef(tensor.untyped_storage())]


@torch.compiler.disable
def is_alive():
    return not WATCHED[0].expired()


def note(table, x):
    note_kernel[(1,)](table, x)


def note_a_view(table, x):
    note_kernel[(1,)](table, x[:8])


def note_after_a_break(table, x):
    graph_break()
    note(table, x)


def note_before_a_break(table, x):
    note(table, x)
    graph_break()


def note_at_a_break(table, x):
    note_kernel[lambda meta: graph_break() or (1,)](table, x)


class Notes(torch.nn.Module):
    def forward(self, table, x):
        graph_break()
        self.take(table, x)

    def take(self, table, x):
        note(table, x)


WAYS = {
    "inlined": note,
    "on a view": note_a_view,
    "after a break": note_after_a_break,
    "before a break": note_before_a_break,
    "at a break": note_at_a_break,
    "disabled": torch.compiler.disable(note),
    "partial": functools.partial(note_after_a_break),
    "module": Notes(),
}


@pytest.fixture(params=[False, True], ids=["", "nested"])
def nested_breaks(request):
    with torch._dynamo.config.patch(nested_graph_breaks=request.param):
        yield


def follow(table, like):
    follow_kernel[(1,)](table, out := torch.empty_like(like))
    return out


def check(fn, device, backend="eager"):
    compiled = torch.compile(fn, backend=backend)
    for is_first in (True, False):
        x, table = numbers(device, 16), torch.zeros(1, dtype=torch.int64, device=device)
        assert torch.equal(compiled(x, table), x * 3)
        if is_first and is_alive():
            gc.collect()  # compiling can leave an attribute's old value in a cycle, with no plugin too
        assert not is_alive()


def test_a_local_that_is_only_named_by_its_launch(device, backend):
    def fn(x, table):
        hidden = x * 3
        note_kernel[(1,)](table, hidden)
        graph_break()
        others = [torch.full_like(x, -k) for k in range(8)]
        return follow(table, x), others

    x, table = numbers(device, 16), torch.zeros(1, dtype=torch.int64, device=device)
    assert torch.equal(torch.compile(fn, backend=backend)(x, table)[0], x * 3)


@pytest.mark.usefixtures("nested_breaks")
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_local_outlives_every_later_break(device, way):
    def fn(x, table):
        hidden = x * 3
        watch(hidden)
        way(table, hidden[:])
        graph_break()
        x = x + 1
        graph_break()
        assert is_alive()
        return follow(table, x)

    check(fn, device)


@pytest.mark.usefixtures("nested_breaks")
def test_a_local_of_a_callee(device):
    def callee(x, table):
        note(table, hidden := x * 3)
        watch(hidden)
        graph_break()
        assert is_alive()
        return follow(table, x)

    check(lambda x, table: callee(x + 0, table) + 0, device)


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compiler.disable], ids=["compiled", "disabled"])
def test_a_result_of_the_function_that_stored_its_address(device, wrap):
    @wrap
    def make(x, table):
        note(table, hidden := x * 3)
        watch(hidden)
        return hidden

    def fn(x, table):
        held = [make(x, table)[4:]]  # noqa: F841
        graph_break()
        assert is_alive()
        return follow(table, x)

    check(fn, device)


@pytest.mark.parametrize("at_break", [torch.compiler.disable(torch.neg), torch.compiler.disable(double)])
def test_a_graph_returns_no_more_for_launches_that_store_no_address(device, at_break):
    def fn(x):
        dead = double(x)
        return at_break(dead + 1)

    outputs = []

    def backend(module, inputs):
        outputs.append(len(module.graph.output_node().args[0]))
        return module

    torch.compile(fn, backend=backend)(numbers(device, 16))
    assert outputs[0] == 1


def test_code_without_kernels_frees_its_locals_as_ever(device):
    def fn(x):
        watch(dead := x * 3)  # noqa: F841
        graph_break()
        return is_alive()

    assert not torch.compile(fn, backend="eager")(numbers(device, 16))


@pytest.mark.usefixtures("nested_breaks")
@pytest.mark.parametrize("is_inlined", [False, True])
def test_other_views_of_a_tensor_that_is_handed_on_are_no_outputs(device, is_inlined):
    def callee(x):
        return at_break(x) + 0

    def fn(x):
        whole = x * 3
        _, second = whole.chunk(2)
        return (callee if is_inlined else at_break)(second) + 1

    def backend(module, inputs):
        outputs.append(len(module.graph.output_node().args[0]))
        return module

    at_break, outputs, x = torch.compiler.disable(double), [], numbers(device, 16)
    assert torch.equal(torch.compile(fn, backend=backend)(x), x[8:] * 6 + 1)
    assert outputs[0] == 1


@pytest.mark.usefixtures("nested_breaks")
@pytest.mark.parametrize("is_rebound", [False, True])
def test_a_storage_outlives_the_view_that_was_handed_on(device, is_rebound):
    def keeping(x, table):
        watch(hidden := x * 3)
        part = hidden[:]
        note_after_a_break(table, part)
        graph_break()
        assert is_alive()
        return follow(table, x)

    def rebinding(x, table):
        watch(hidden := x * 3)
        part = hidden[:]
        note_after_a_break(table, part)
        part = None
        for _ in range(2):  # so that the rest runs in eager, where nothing else holds the old `part`
            graph_break()
        assert is_alive()
        return follow(table, x)

    check(rebinding if is_rebound else keeping, device)


class Box:
    pass


def note_from_a_box(table, box):
    graph_break()
    note(table, box.tensor)
    box.tensor = None


def after_a_break(x):
    graph_break()
    return x


def follow_after_breaks(table, x):
    graph_break()
    x = x + 1
    graph_break()
    assert is_alive()
    return follow(table, x)


def in_an_attribute(x, table):
    watch(hidden := x * 3)
    box = Box()
    box.tensor = hidden[:]
    note_from_a_box(table, box)
    return follow_after_breaks(table, x) + 0


def returned_across_a_break(x, table):
    watch(hidden := x * 3)
    note(table, after_a_break(hidden[:]))
    return follow_after_breaks(table, x) + 0


def through_later_breaks(x, table):
    watch(hidden := x * 3)
    note(table, hidden)
    return follow_after_breaks(table, x) + 0


def until_a_last_call_returns(x, table):
    watch(hidden := x * 3)
    note(table, hidden)
    return (lambda x: follow_after_breaks(table, x))(x)


def in_an_outer_call_of_itself(x, table, is_outer=True):
    if not is_outer:
        graph_break()
        return follow_after_breaks(table, x) + 0
    watch(hidden := x * 3)
    note(table, hidden)
    return in_an_outer_call_of_itself(x, table, False) + 0


@pytest.mark.usefixtures("nested_breaks")
@pytest.mark.parametrize(
    "owner",
    [
        in_an_attribute,
        returned_across_a_break,
        through_later_breaks,
        until_a_last_call_returns,
        in_an_outer_call_of_itself,
    ],
)
def test_a_callee_holds_its_storage(device, owner):
    check(lambda x, table: owner(x + 0, table) + 0, device)
