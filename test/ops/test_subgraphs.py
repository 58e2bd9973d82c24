"""Launches inside PyTorch's higher-order ops. The reference is the same program in plain Python."""

import re

import pytest
import torch
import triton
import triton.language as tl
from deployed import Function
from support import assert_matches_eager, double, numbers, observe
from torch._dynamo.exc import BackendCompilerFailed
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from torch_triton_hop.compat.higher_order_ops import scan_repeats_first_step
from torch_triton_hop.errors import UnsafeGradientError, UnsupportedModeError
from torch_triton_hop.testing import captured_graphs

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def increment_kernel(x):
    i = tl.arange(0, 16)
    tl.store(x + i, tl.load(x + i) + 1)


def layer(x, cache):
    increment_kernel[(1,)](cache)
    return x * cache


def twice(x, cache):
    return layer(layer(x, cache), cache)


def skip(x, cache):
    return x + 1


def loop(body, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, body(y)), (start, x))[1]


def branch(x, cache):
    return torch.cond(x.sum() > 0, layer, skip, (x, cache))


def unused_branch(x, cache):
    before = cache + 1
    branch(x, cache)
    return before * cache


def unused_layer(x, cache):
    before = cache + 1
    layer(x, cache)
    return before * cache


def changes_by_op(x, cache):
    return double(cache.add_(x))


region, region_with_op = map(torch.compiler.nested_compile_region, (layer, changes_by_op))
outer = torch.compiler.nested_compile_region(lambda x, cache: region(x, cache) + 0)

PROGRAMS = {
    "cond": (branch, layer),
    "cond_captures": (lambda x, c: torch.cond(x.sum() > 0, lambda y: layer(y, c), torch.neg, (x,)), layer),
    "cond_not_taken": (lambda x, c: torch.cond(x.sum() < 0, layer, skip, (x, c)), skip),
    "cond_unused": (unused_branch, unused_layer),
    "unused_in_cond": (lambda x, c: torch.cond(x.sum() > 0, unused_branch, skip, (x, c)), unused_layer),
    "region_chained": (lambda x, c: region(c, region(x, c)), lambda x, c: layer(c, layer(x, c))),
    "region_after_checkpoint": (
        lambda x, c: region(x, own := checkpoint(torch.neg, c, use_reentrant=False)) + own,
        lambda x, c: layer(x, own := -c) + own,
    ),
    "region_in_cond": (lambda x, c: torch.cond(x.sum() > 0, region, skip, (x, c)), layer),
    "region_in_region": (lambda x, c: outer(outer(x, c.add_(1)), c), lambda x, c: twice(x, c.add_(1))),
    "cond_on_own_tensor": (lambda x, c: branch(x, own := c + 1) + own, lambda x, c: layer(x, own := c + 1) + own),
    "cond_in_loop": (lambda x, c: loop(lambda y: branch(y, c), x), twice),
    "while_loop": (lambda x, c: loop(lambda y: layer(y, c), x), twice),
    "region": (lambda x, c: region(region(x, c), c), twice),
    "region_with_op": (
        lambda x, c: region_with_op(region_with_op(x, c), c),
        lambda x, c: changes_by_op(changes_by_op(x, c), c),
    ),
    "map": (
        lambda x, c: map_rows(lambda y: layer(y, c), x.expand(2, 16))[1],
        lambda x, c: (layer(x, c), layer(x, c))[1],
    ),
    "map_rows": (lambda x, c: map_rows(lambda row: layer(x, row), c[None])[0], layer),
    "scan": (lambda x, c: scan(lambda y, step: (layer(y, c), step + 1), x, x[:2])[0], twice),
}


def make_inputs_on(device):
    return lambda: [numbers(device, 16), numbers(device, 48)[16:32]]


def program(name):
    if name == "scan" and scan_repeats_first_step():
        pytest.skip("this version of scan allows no in-place op")
    return PROGRAMS[name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_write_in_a_subgraph(device, functional_backend, name):
    fn, reference = program(name)
    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    with torch.set_grad_enabled(functional_backend == "aot_eager" and name != "region_with_op"):
        actual = observe(compiled, make_inputs_on(device))
    torch.testing.assert_close(actual[:2], observe(reference, make_inputs_on(device))[:2])


@pytest.mark.parametrize("name", ["cond", "cond_in_loop", "unused_in_cond", "region", "region_chained", "map", "scan"])
@pytest.mark.parametrize("strict", [False, True])
def test_write_in_an_exported_subgraph(device, name, strict):
    (fn, reference), make_inputs = program(name), make_inputs_on(device)
    exported = torch.export.export(Function(fn), tuple(make_inputs()), strict=strict)
    for each in (exported, exported.run_decompositions()):
        torch.testing.assert_close(observe(each.module(), make_inputs)[:2], observe(reference, make_inputs)[:2])


@pytest.mark.once
@pytest.mark.long
def test_branch_allocates_nothing_for_the_cache(device):
    def fn(x, cache):
        return torch.cond(x.sum() > 0, lambda y: layer(y, cache[:16]), torch.neg, (x,))

    _, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True), numbers(device, 16), numbers(device, 4096))
    assert "launch_increment_kernel" in code and not re.search(r"empty_strided_\w+\(\(4096", code)


def trained(run, device):
    torch.manual_seed(0)
    x, cache = numbers(device, 16).requires_grad_(), numbers(device, 16)
    out = run(x, cache)
    return out, torch.autograd.grad(out.sum(), x), cache


def test_region_that_writes_trains(device, functional_backend):
    compiled = torch.compile(PROGRAMS["region"][0], backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(trained(compiled, device), trained(twice, device))


def test_backward_of_a_branch_sees_its_operands_as_they_were(device, functional_backend):
    def fn(x, cache):
        product = torch.cond(cache.sum() > 0, lambda a, b: a * (b + 1), skip, (x, cache))
        return layer(product, cache)

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(trained(compiled, device), trained(lambda x, c: layer(x * (c + 1), c), device))


def test_region_saves_no_memory_that_a_table_leads_to(device):
    @triton.jit
    def kernel(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 16), 0.0)

    product = torch.compiler.nested_compile_region(lambda x, cache: x * (cache + 1))

    def fn(x, cache):
        table, result = torch.tensor([cache.data_ptr()], device=device), product(x, cache)
        kernel[(1,)](table)
        return result

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(trained(compiled, device), trained(fn, device))


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: double(x.contiguous()))
    backward = staticmethod(lambda ctx, grad: double(grad.contiguous()))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot compare two regions that hold a Function")
def test_region_of_pure_launches_trains_as_a_region(device):
    def fn(x, weight):
        return scaled(scaled(x, weight), weight)

    scaled = torch.compiler.nested_compile_region(lambda x, weight: Double.apply(x) * weight)
    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(trained(compiled, device), trained(fn, device))
    graph = captured_graphs(fn, numbers(device, 16).requires_grad_(), numbers(device, 16)).functional
    assert "invoke_subgraph" in graph and "triton_hop_in_place" not in graph


@pytest.mark.parametrize("wrap", [lambda fn: fn, torch.compiler.nested_compile_region], ids=["plain", "region"])
def test_scan_trains_through_launches(device, functional_backend, wrap):
    doubled = wrap(lambda y: Double.apply(y) + 0)

    def fn(x, weight):
        return scan(lambda y, row: (doubled(y) * row, y.sum()), x, weight.expand(2, 16))[0]

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(trained(compiled, device), trained(lambda x, weight: x * 4 * weight * weight, device))


@pytest.mark.parametrize("name", ["cond", "while_loop", "map", "scan"])
def test_write_that_the_backward_would_repeat_is_refused(device, name):
    with pytest.raises(UnsupportedModeError, match=r"(?s)would launch it again.*test_subgraphs.py"):
        trained(torch.compile(PROGRAMS[name][0], backend="aot_eager", fullgraph=True), device)


@pytest.mark.once
def test_branch_gets_the_strides_that_it_was_traced_with(device):
    def fn(x):
        operand = x.t().clone(memory_format=torch.contiguous_format)
        return torch.cond(x.sum() > 0, double, torch.neg, (operand,))

    x = numbers(device, 4, 8)
    torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), x.t() * 2)


def test_write_to_a_carried_tensor_is_refused(device):
    with pytest.raises(BackendCompilerFailed, match="which the loop carries"):
        torch.compile(lambda x: loop(lambda y: layer(y, y), x), backend="aot_eager", fullgraph=True)(
            numbers(device, 16)
        )


@pytest.mark.skipif(not scan_repeats_first_step(), reason="this version of scan allows in-place ops")
def test_write_in_an_old_scan_is_refused(device):
    with pytest.raises(UnsupportedModeError, match="repeats its first step"):
        torch.compile(PROGRAMS["scan"][0], backend="aot_eager", fullgraph=True)(*make_inputs_on(device)())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_gradient_goes_through_every_turn_of_a_loop_that_starts_without_one(device, functional_backend, fullgraph):
    def body(turn, total, weight):
        return turn + 1, total * weight + double(total.detach())

    def looped(start, weight):
        state = torch.zeros((), dtype=torch.int64, device=device), start
        return torch.while_loop(lambda turn, _: turn < 3, lambda *state: body(*state, weight), state)[1]

    start, weight = numbers(device, 16), numbers(device, 16).requires_grad_()
    expected = start
    for turn in range(3):
        expected = body(turn, expected, weight)[1]
    actual = torch.compile(looped, backend=functional_backend, fullgraph=fullgraph)(start, weight)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (actual, expected)))


@pytest.mark.parametrize("take", [lambda y: y, lambda y: y[1:]], ids=["whole", "view"])
def test_a_checkpoints_result_is_changed_inside_a_branch(device, functional_backend, take):
    def body(x):
        y = torch.utils.checkpoint.checkpoint(lambda x: take(x * 3), x, use_reentrant=False)
        return x + y.add_(1).sum()

    def fn(x):
        x = double(x.detach()) * x
        return torch.cond(x.sum() > 0, body, torch.clone, (x,)) if torch.compiler.is_compiling() else body(x)

    assert_matches_eager(fn, lambda: [(numbers(device, 4) + 1).requires_grad_()], functional_backend)


def test_scan_trains_with_a_computed_size_beside_a_launch(device):
    def step(carry, row):
        carry = torch.cat([carry, carry])[1 : 1 + len(carry)] + row * 3 + double(row.detach())
        return carry, carry * 2

    def fn(x, rows):
        if torch.compiler.is_compiling():
            return scan(step, x, rows)[0]
        return step(step(x, rows[0])[0], rows[1])[0]

    inputs = numbers(device, 16).requires_grad_(), numbers(device, 2, 16).requires_grad_()
    results = [each(*inputs) for each in (fn, torch.compile(fn, backend="aot_eager", dynamic=True, fullgraph=True))]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), inputs[0])) for each in results))


def test_a_checkpoints_result_is_changed_in_a_scan_with_dynamic_sizes(device):
    def step(carry, row):
        carry = checkpoint(lambda x: x * 3, row + 1, use_reentrant=False).add_(1) + double(carry)
        return carry, carry * 2

    x, rows = numbers(device, 16), numbers(device, 2, 16)
    compiled = torch.compile(lambda x, rows: scan(step, x, rows)[0], backend="aot_eager", dynamic=True, fullgraph=True)
    torch.testing.assert_close(compiled(x, rows), step(step(x, rows[0])[0], rows[1])[0])


def looped_beside_a_launch(start, weight):
    state = torch.zeros((), dtype=torch.int64, device=start.device), start
    return torch.while_loop(lambda turn, _: turn < 3, lambda turn, x: (turn + 1, x * weight), state)[1] + double(start)


def test_a_loop_beside_a_launch_trains_under_default_settings(device, functional_backend):
    weight = torch.full((4,), 2.0, device=device, requires_grad=True)
    result = torch.compile(looped_beside_a_launch, backend=functional_backend)(torch.ones(4, device=device), weight)
    assert torch.autograd.grad(result.sum(), weight)[0].tolist() == [12] * 4


def test_a_backend_that_gives_up_does_not_send_a_loop_to_eager(device):
    def giving_up(module, inputs):
        raise torch._subclasses.fake_tensor.DataDependentOutputException(torch.ops.aten.equal.default)

    with pytest.raises(UnsafeGradientError, match="breaks inside `while_loop`"):
        torch.compile(looped_beside_a_launch, backend=giving_up)(
            numbers(device, 4), numbers(device, 4).requires_grad_()
        )
