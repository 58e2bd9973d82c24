"""Operands that share memory, and addresses that the graph cannot follow. The conformance cases hold more."""

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, double, numbers, observe, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses, op_effects
from torch_triton_hop.errors import UnexpectedWriteError

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]


@triton.jit
def bump_kernel(a, b):
    i = tl.arange(0, 16)
    tl.store(a + i, tl.load(a + i) + 100)
    tl.debug_barrier()
    tl.store(b + i, tl.load(b + i) * 2)


def bump(a, b):
    bump_kernel[(1,)](a, b)
    return a + b.flatten()[:1]


INPUTS = {
    "overlapping": lambda x, y: (x[:16], x[8:24]),
    "a tensor and its view": lambda x, y: (x[8:24], x),
    "a matrix and its corner": lambda x, y: ((matrix := x.view(8, 8).clone())[2:, 1:], matrix),
    "disjoint": lambda x, y: (x[:16], x[32:48]),
    "one tensor twice": lambda x, y: (x, x),
    "dtype view": lambda x, y: (x[:16], x.view(torch.int32)[8:24]),
    "expanded": lambda x, y: (x[:16].expand(4, 16), y[:16]),
    "shorter than the kernel reaches": lambda x, y: (x[:8], y[8:16]),
    "with gaps that the kernel writes": lambda x, y: (x[:16:2], y.view(32, 2)[:8, 0]),
    "parameters": lambda x, y: (torch.nn.Parameter(x), torch.nn.Parameter(y)),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", INPUTS)
def test_written_inputs(device, functional_backend, kind, dynamic):
    def fn(a, b):
        return bump(a, b) + bump(a, b)

    def make_inputs():
        return INPUTS[kind](numbers(device, 64), numbers(device, 64))

    assert_matches_eager(fn, make_inputs, functional_backend, dynamic=dynamic)


def test_write_beyond_an_input_whose_old_value_is_kept(device, functional_backend):
    def fn(x, y):
        old = folded_copy(x)
        bump_kernel[(1,)](x, y)
        return old + x

    assert_matches_eager(fn, lambda: [numbers(device, 64)[8:16], numbers(device, 16)], functional_backend)


def test_inputs_that_alias_only_in_a_later_call(device, functional_backend):
    compiled = torch.compile(bump, backend=(recorder := Recorder(functional_backend)), fullgraph=True)
    compiled(numbers(device, 16), numbers(device, 16))

    def make_inputs():
        return INPUTS["overlapping"](numbers(device, 64), None)

    torch.testing.assert_close(observe(compiled, make_inputs), observe(bump, make_inputs), rtol=0, atol=0)
    assert recorder.graphs == len(recorder.launches) == 2


def test_view_of_an_input_that_moves_between_calls(device, functional_backend):
    def inputs_at(start):
        return lambda: (whole := numbers(device, 64), whole[start : start + 16])[::-1]

    def fn(a, b):
        return bump(a, b[:16])

    recorder = Recorder(functional_backend)
    compiled = torch.compile(fn, backend=recorder, fullgraph=True)
    torch.testing.assert_close(observe(compiled, inputs_at(8)), observe(fn, inputs_at(8)), rtol=0, atol=0)
    torch.testing.assert_close(observe(compiled, inputs_at(4)), observe(fn, inputs_at(4)), rtol=0, atol=0)
    assert recorder.graphs == len(recorder.launches) == 1


def test_views_of_a_changed_input(device, functional_backend):
    def fn(x, y):
        x.add_(1)
        alias = x.detach()
        bump_kernel[(1,)](alias.view(torch.int32), alias.expand(2, 16))
        return y + 1

    assert_matches_eager(fn, lambda: [numbers(device, 64)[16:32], numbers(device, 4)], functional_backend, dynamic=True)


def test_input_that_is_a_view_only_in_a_later_call(device, functional_backend):
    @triton.jit
    def kernel(src, dst, count):
        i = tl.arange(0, 8)
        tl.store(dst + i, tl.load(src + i, i < tl.load(count)))

    def fn(x, count):
        x.add_(1)
        out = x.new_empty(8)
        kernel[(1,)](x, out, count)
        return out

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    compiled(numbers(device, 4), torch.tensor([4], device=device))
    out = compiled(torch.arange(8.0, device=device)[:4], torch.tensor([8], device=device))
    assert out.tolist() == [1, 2, 3, 4, 4, 5, 6, 7]


def gaps_survive_an_in_place_op(x, y):
    z = torch.empty_strided((8,), (2,), device=x.device)
    double(x, z, 15)
    z.add_(1)
    return double(z, torch.zeros_like(y), 15)


def views_that_autograd_forgets(x, y):
    z = x + 1
    bump_kernel[(1,)](z.view(torch.int16)[4:], z.data[20:])
    bump_kernel[(1,)](z.detach()[8:], z[16:])
    return z.view(torch.int32) + 1


def inference_mode(x, y):
    with torch.inference_mode():
        z = x + 1
        bump_kernel[(1,)](z[16:], z[8:])
        return z * 2


def strides_after_an_in_place_op(x, y):
    z = torch.empty_strided((4, 8), (16, 1), device=x.device).fill_(2)
    z.add_(x[:8])
    double(z[1], y, 8)
    double(x, z[2], 8)
    return z + 1


def parts_of_a_concatenation(x, y):
    first, second = x + 1, y + 1
    whole = torch.cat([first, second])
    double(x, first)
    double(y, whole[32:])
    return whole * 2, first * 2, second * 2


def two_fresh_outputs(x, y):
    first, second = torch.empty_like(x), torch.empty_like(x)
    double(x, first)
    double(y, second)
    return first, second


def equal_launches_in_a_training_graph(x, y):
    return double(x), double(x), torch.nn.functional.silu(WEIGHT)


def folded_copy(x):
    """Inductor replaces this with `x` itself."""
    return torch.empty_like(x).copy_(x)


def folded_copy_of_an_operand(x, y):
    bump_kernel[(1,)](x, folded_copy(x))
    return x + 1


def folded_copy_outlives_its_input(x, y):
    kept = folded_copy(x)
    double(y, kept)
    x.zero_()
    return kept


def folded_copy_of_a_written_input(x, y):
    double(y, x)
    return folded_copy(x), x


def clones_of_a_written_input(x, y):
    double(y, x)
    return x.clone(), x[3:].clone()


def reversed_after_a_launch(x, y):
    double(y, x)
    x.copy_(x.flip(0))
    z = double(y)
    z[:32].copy_(z[:32].flip(0))
    return z


def shifted_between_launches(x, y):
    y[1:] = y[:-1].clone()
    z = double(x).view(8, 8)
    z[1:] = folded_copy(z[:-1])
    z[:, 1:] = z[:, :-1].clone()
    return double(z)


def clone_that_aligns_a_descriptor(x, y):
    out = torch.zeros(1, 32, device=x.device)
    aligned = x[1:33].view(1, 32).clone()
    tile_kernel[(1, 1)](TensorDescriptor.from_tensor(aligned, [1, 32]), TensorDescriptor.from_tensor(out, [1, 32]))
    return out


WEIGHT = torch.ones(2, requires_grad=True)


@triton.jit
def sum_rows_kernel(tile, flat):
    tl.store(flat + tl.arange(0, 16), tl.sum(tile.load([0, 0]), 0))


def descriptor_and_pointer_to_one_base(x, y):
    z = x + 1
    sum_rows_kernel[(1,)](TensorDescriptor.from_tensor(z[16:48].view(2, 16), [2, 16]), z[40:])
    return z * 2


@pytest.mark.parametrize(
    "fn",
    [
        views_that_autograd_forgets,
        inference_mode,
        gaps_survive_an_in_place_op,
        strides_after_an_in_place_op,
        parts_of_a_concatenation,
        two_fresh_outputs,
        equal_launches_in_a_training_graph,
        descriptor_and_pointer_to_one_base,
        folded_copy_of_an_operand,
        folded_copy_outlives_its_input,
        folded_copy_of_a_written_input,
        clones_of_a_written_input,
        reversed_after_a_launch,
        shifted_between_launches,
        clone_that_aligns_a_descriptor,
    ],
)
def test_program(device, functional_backend, fn):
    assert_matches_eager(fn, lambda: [numbers(device, 64), numbers(device, 64)], functional_backend)


def test_parameters_and_buffers(device, functional_backend):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(16, device=device))
            self.register_buffer("state", torch.ones(16, device=device))

        def forward(self, x):
            bump_kernel[(1,)](self.weight, self.state)
            return (x * self.weight).sum() + self.state.sum()

    layer, x = Layer(), torch.ones(16, device=device, requires_grad=True)
    compiled = torch.compile(layer, backend=functional_backend, fullgraph=True)
    for _ in range(2):
        compiled(x).backward()
    assert [each[0].item() for each in (layer.weight, layer.state, layer.weight.grad, x.grad)] == [201, 4, 2, 302]


@pytest.mark.long
def test_kernel_sees_eagers_strides(device):
    @triton.jit
    def copy_kernel(src, dst, N: tl.constexpr):
        tl.store(dst + tl.arange(0, N), tl.load(src + tl.arange(0, N)))

    def fn(image, weight):
        features = torch.nn.functional.conv2d(image, weight).relu()  # Inductor prefers channels last here
        flat = image.new_empty(2048)
        copy_kernel[(1,)](features, flat, 2048)
        return flat, torch.nn.functional.conv2d(features, weight)

    def make_inputs():
        return [numbers(device, 2, 16, 8, 8) % 2, numbers(device, 16, 16, 1, 1) % 2]

    with torch._inductor.config.patch(force_layout_optimization=True):
        assert_matches_eager(fn, make_inputs, "inductor")


@triton.jit
def through_table_kernel(table):
    i = tl.arange(0, 16)
    src, dst = (tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32)))
    tl.store(dst + i, tl.load(src + i) * 2)


@triton.jit
def fill_table_kernel(table, src, dst):
    tl.store(table, src.to(tl.int64))
    tl.store(table + 1, dst.to(tl.int64))


def table_of(*tensors):
    return torch.tensor([each.data_ptr() for each in tensors], device=tensors[0].device)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_unknown_accesses_keep_their_place_among_uses_of_inputs(device, backend, dynamic):
    def fn(src, dst, table, weight):
        before = dst.clone()
        src.add_(1)
        through_table_kernel[(1,)](table)
        between = dst * weight
        src.mul_(3)
        with torch.no_grad():
            through_table_kernel[(1,)](table)
        return before, between.sum() + dst.sum()

    src, dst, weight = torch.ones(3, 16, device=device).unbind()
    weight = weight.clone().requires_grad_()
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    before, total = compiled(src.clone(), dst.clone(), table_of(src, dst), weight)  # the table points elsewhere
    assert (before[0].item(), total.item(), dst[0].item()) == (1, 32, 2)
    src, dst = torch.ones(16, device=device), torch.ones(16, device=device)
    before, total = compiled(src, dst, table_of(src, dst), weight)
    assert (before[0].item(), total.item(), dst[0].item()) == (1, 16 * 4 + 16 * 12, 12)


def test_address_stored_by_one_launch_is_valid_in_the_next(device, backend):
    def fn(x):
        src, dst, table = x + 1, torch.zeros_like(x), x.new_zeros(2, dtype=torch.int64)
        fill_table_kernel[(1,)](table, src, dst)
        src.mul_(5)
        noise = (x * 100).sin()  # would take over the memory of `src`, which is not named again
        through_table_kernel[(1,)](table)
        return dst + noise.gt(2)

    assert_matches_eager(fn, lambda: [numbers(device, 16)], backend)


def test_tensors_behind_a_table_outlive_the_graph_break_that_builds_it(device, backend):
    def fn(x):
        sources, out = [x + 1], torch.zeros_like(x)
        table = table_of(sources[0], out)
        noise = [x * 100 for _ in range(4)]  # would take over the memory of `sources`
        through_table_kernel[(1,)](table)
        return out, noise

    assert_matches_eager(fn, lambda: [numbers(device, 16)], backend, fullgraph=False)


@pytest.mark.slow
def test_launch_in_place_takes_changing_floats_and_retains_its_backward(device, functional_backend):
    def fn(x, table, rate):
        y = (x * rate).sin().sin()
        through_table_kernel[(1,)](table)
        return (y * (rate + 1)).sum()

    compiled, other = torch.compile(fn, backend=functional_backend, fullgraph=True), torch.zeros(16, device=device)
    x, table = numbers(device, 16).requires_grad_(), table_of(other, other)
    for rate in 0.5, 0.25, 2.0:
        loss = compiled(x, table, rate)
        gradients = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
        torch.testing.assert_close(gradients, [torch.autograd.grad(fn(x, table, rate), x)] * 2)


def test_launch_in_place_leaves_results_separate(device):
    def fn(x, table):
        copies = [x + torch.zeros_like(x), folded_copy(x), (x + 1)[1:].clone(), (x + 1)[1:].clone()]
        through_table_kernel[(1,)](table)
        for each in copies:
            double(each, each)
        return copies

    other = numbers(device, 16)
    table = table_of(other, other)
    assert_matches_eager(fn, lambda: [numbers(device, 16), table], "inductor")


def test_unknown_write_inside_an_autograd_function(device, functional_backend):
    class Touch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, table):
            ctx.save_for_backward(table)
            through_table_kernel[(1,)](table)
            return x * 3

        @staticmethod
        def backward(ctx, grad):
            through_table_kernel[(1,)](*ctx.saved_tensors)
            return grad * 3, None

    def fn(x, state, table):
        return (Touch.apply(x.square(), table) + state).square().sum()

    x, state = torch.ones(16, device=device, requires_grad=True), torch.ones(16, device=device)
    loss = torch.compile(fn, backend=functional_backend, fullgraph=True)(x, state, table_of(state, state))
    loss.backward()
    assert (loss.item(), x.grad[0].item(), state[0].item()) == (16 * 25, 60, 4)


def test_unknown_write_with_no_result_is_not_removed(device, backend):
    outside = torch.ones(16, device=device)
    addresses = [outside.data_ptr()] * 2

    def fn(x):
        with torch.inference_mode():
            through_table_kernel[(1,)](torch.tensor(addresses, device=x.device))
        return x + 1

    torch.compile(fn, backend=backend, fullgraph=True)(numbers(device, 4))
    assert outside.eq(2).all()


def test_unknown_write_is_shown_and_survives_decomposition(device):
    class Model(torch.nn.Module):
        def forward(self, x, table):
            through_table_kernel[(1,)](table)
            return x + 1

    x = numbers(device, 16)
    assert '"untracked": true' in tth.testing.captured_graphs(Model(), x, table_of(x, x)).dynamo
    program = torch.export.export(Model(), (x, table_of(x, x)), strict=True).run_decompositions().module()
    y, z = x.clone(), x.clone()
    torch.testing.assert_close((program(y, table_of(y, y)), y), (Model()(z, table_of(z, z)), z))


@pytest.mark.parametrize("forgets_a_write", [False, True])
def test_check_mode_reports_a_write_that_was_not_predicted(device, backend, monkeypatch, forgets_a_write):
    @triton.jit
    def kernel(dst, counter, src):
        tl.store(dst, tl.load(src))
        tl.atomic_add(counter, 1)

    def fn(src, counter):
        dst = torch.zeros_like(src)
        kernel[(1,)](dst, counter, src)
        return dst

    monkeypatch.setenv("TRITON_HOP_CHECK", "1")
    monkeypatch.setattr(accesses, "_cache", type(accesses._cache)())
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    src, counter = numbers(device, 1), torch.zeros(1, device=device)
    if forgets_a_write:
        monkeypatch.setitem(op_effects.MEMORY, "tt.atomic_rmw", (op_effects.Access.READ,))
        with pytest.raises(UnexpectedWriteError, match="changed the memory of `counter`"):
            compiled(src, counter)
    else:
        assert (compiled(src, counter), counter) == (src, 1)


def test_view_of_an_input_that_moves_in_its_storage(device, functional_backend):
    def fn(x):
        double(x[2], x[x.shape[0] // 2 + 1])
        return double(x[2:]), x[3:].data_ptr() % 64

    compiled = torch.compile(fn, backend=functional_backend, dynamic=True, fullgraph=True)
    for start in (0, 1, 3, 0):
        expected = (memory := numbers(device, 24, 12)).clone()
        torch.testing.assert_close(compiled(memory[start : start + 9]), fn(expected[start : start + 9]))
        assert torch.equal(memory, expected)


def test_view_of_a_gradient_that_starts_inside_its_storage(device, functional_backend):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, grad: torch.cat([grad[:2], double(grad[2:])]))

    compiled = torch.compile(lambda x: Function.apply(x), backend=functional_backend, dynamic=True, fullgraph=True)
    x, grad = numbers(device, 9, 12).requires_grad_(), numbers(device, 24, 12)[3:12]
    compiled(x).backward(grad)
    assert torch.equal(x.grad[2:], grad[2:] * 2)
