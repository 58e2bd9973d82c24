"""Tensors that are kept in place: inputs that share a storage, and launches that print, wait or follow addresses."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from deployed import Function, export
from generated_code import steps
from support import Recorder, assert_matches_eager, double, numbers, observe
from torch._inductor.utils import run_and_get_code

import torch_triton_hop as tth
from torch_triton_hop.errors import InputMismatchError

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def bump_kernel(x):
    i = tl.arange(0, 16)
    tl.store(x + i, tl.load(x + i) + 100)


def bump(x):
    bump_kernel[(1,)](x)


POOLS = {
    "disjoint": lambda pool: (pool[:16], pool[16:32]),
    "overlapping": lambda pool: (pool[:16], pool[8:24]),
    "retyped": lambda pool: (pool[:16], pool.view(torch.int32)[8:24]),
    "narrower": lambda pool: (pool[:16], pool.view(torch.int16)[24:40]),
}


def reads_around_writes(keys, values):
    before = values % 7
    bump(keys)
    between = values % 7
    keys[12:].mul_(2)
    return before + between * 8 + values % 7 * 64


@pytest.mark.parametrize("sharing", POOLS)
def test_views_of_a_pool_stay_in_one_graph(device, functional_backend, sharing):
    recorder = Recorder(functional_backend)
    assert_matches_eager(reads_around_writes, lambda: POOLS[sharing](numbers(device, 64)), recorder)
    assert recorder.graphs == len(recorder.launches) == 1


@pytest.mark.parametrize("sharing", POOLS)
@pytest.mark.parametrize("strict", [False, True])
def test_views_of_a_pool_survive_decomposition(device, sharing, strict):
    def make_inputs():
        return POOLS[sharing](numbers(device, 64))

    program = torch.export.export(Function(reads_around_writes), make_inputs(), strict=strict)
    code = program.graph_module.code
    decomposed = program.run_decompositions().run_decompositions().module()
    torch.testing.assert_close(observe(decomposed, make_inputs), observe(reads_around_writes, make_inputs))
    assert program.graph_module.code == code


@pytest.mark.once
def test_decomposed_program_can_be_saved_and_compiled(device, tmp_path):
    def make_inputs():
        return POOLS["overlapping"](numbers(device, 64))

    torch.export.save(export(reads_around_writes, *make_inputs()).run_decompositions(), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    for run in (loaded, torch.compile(loaded, fullgraph=True)):
        torch.testing.assert_close(observe(run, make_inputs), observe(reads_around_writes, make_inputs))


def test_decomposed_program_is_compiled_between_other_launches(device, functional_backend):
    def make_inputs():
        return POOLS["overlapping"](numbers(device, 64))

    def around(inner):
        def fn(keys, values):
            bump(values)
            before = keys + 1
            result = inner(keys, values)
            bump(keys)
            return before + result + values

        return fn

    program = export(reads_around_writes, *make_inputs()).run_decompositions().module()
    compiled = torch.compile(around(program), backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(observe(compiled, make_inputs), observe(around(reads_around_writes), make_inputs))


class Pooled(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        pool = torch.arange(64.0, device=device)
        self.register_buffer("keys", pool[:16])
        self.register_buffer("values", pool[8:24])

    def forward(self, x):
        return reads_around_writes(self.keys, self.values) + x


@pytest.mark.once
@pytest.mark.long
def test_package_keeps_overlapping_buffers_together(device, gpu, tmp_path):
    x, reference = numbers(device, 16), Pooled(device)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Pooled(device), (x,)), package_path=str(tmp_path / "model.pt2")
    )
    package = torch._inductor.aoti_load_package(path)
    for _ in range(2):
        torch.testing.assert_close(package(x), reference(x))


library = torch.library.Library("test_in_place", "DEF")
library.define("triple(Tensor(a!) x) -> ()")
library.impl("triple", lambda x: (x.mul_(3), None)[1], "CompositeExplicitAutograd")


@torch.library.custom_op("test_in_place::change_both", mutates_args=["x", "y"])
def change_both(x: torch.Tensor, y: torch.Tensor) -> None:
    x.mul_(3)
    y.add_(1)


def assign_data(keys, values):
    bump(keys)
    keys.data = values * 2
    bump(keys)


QUIET_WRITES = {
    "foreach": lambda keys, values: torch._foreach_add_([keys], 1),
    "library_op": lambda keys, values: torch.ops.test_in_place.triple(keys),
    "batch_norm": lambda keys, values: F.batch_norm(
        values.new_ones(2, 16), keys, values + 1, training=True, momentum=1
    ),
    "two_views": change_both,
}


@pytest.mark.parametrize("write", QUIET_WRITES)
def test_ordinary_write_that_bumps_no_fake_version(device, write):
    def fn(keys, values):
        QUIET_WRITES[write](keys, values)
        return double(values * 3)

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    compiled(numbers(device, 16), numbers(device, 16))  # so the guard must know of the write too

    def make_inputs():
        return POOLS["overlapping"](numbers(device, 64))

    torch.testing.assert_close(observe(compiled, make_inputs), observe(fn, make_inputs))


@pytest.mark.once
def test_accumulating_into_a_retyped_view_beside_a_launch(device):
    def fn(bits, x):
        floats = (bits ^ 0).view(torch.float32)
        y = double(x - floats.sum())
        floats.index_put_((torch.arange(2, device=device) * 2,), floats[:2] + 1, accumulate=True)
        return y, floats * 2

    assert_matches_eager(fn, lambda: (numbers(device, 16).view(torch.int32), numbers(device, 16)), "inductor")


def test_custom_op_that_writes_a_retyped_part_of_a_launchs_operand(device, functional_backend):
    def fn(bits, other):
        change_both((floats := bits.view(torch.float32))[4:], other)
        return double(floats)

    def make_inputs():
        return numbers(device, 20)[4:].view(torch.int32), numbers(device, 16)

    compiled = torch.compile(fn, backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(observe(compiled, make_inputs), observe(fn, make_inputs))


@torch.library.custom_op("test_in_place::write_then_read", mutates_args=["x", "out"])
def write_then_read(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    x.mul_(3)
    out.add_(y.sum())
    return y * 2


write_then_read.register_fake(lambda x, y, out: torch.empty_like(y))


def through_custom_op(x, y):
    return write_then_read(x, y, out := x.new_ones(4)), out


OPS_ON_TWO_VIEWS = {
    "foreach": lambda keys, values: torch._foreach_add_([keys, values], 1),
    "foreach_reading_the_first": lambda keys, values: torch._foreach_add_(
        [keys[:4], keys[4:8]], [keys[8:12], values[:4]]
    ),
    "writes_both": change_both,
    "reads_what_it_wrote": through_custom_op,
    "retyped": lambda keys, values: through_custom_op(keys, values.view(torch.int32)),
    "reshaped": lambda keys, values: change_both(keys.view(4, 4)[:, 1:3].unsqueeze(0), values.view(2, 8).t()),
}
PLACES = [
    lambda pool: (pool[4:20], pool[32:48]),
    lambda pool: (pool[4:20], pool[8:24]),
    lambda pool: (pool[8:24], pool[4:20]),
]


def around_a_launch(op):
    def fn(keys, values):
        bump(keys)
        before = values + 1
        return before, OPS_ON_TWO_VIEWS[op](keys, values), values + 1

    return fn


def assert_right_wherever_the_views_lie(run, fn, device):
    for place in PLACES:
        actual, expected = (observe(each, lambda p=place: p(numbers(device, 64))) for each in (run, fn))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("op", OPS_ON_TWO_VIEWS)
def test_op_on_two_views_of_a_pool_sees_whether_they_overlap(device, functional_backend, op):
    if op.startswith("foreach") and device == "cuda":
        pytest.skip("on a GPU, a foreach op on overlapping tensors is a race in eager too")
    fn, recorder = around_a_launch(op), Recorder(functional_backend)
    assert_right_wherever_the_views_lie(torch.compile(fn, backend=recorder, fullgraph=True), fn, device)
    assert recorder.graphs == 1


@pytest.mark.once
@pytest.mark.parametrize("op", ["reads_what_it_wrote", "writes_both"])
def test_op_on_two_views_of_a_pool_is_exported(device, tmp_path, op):
    fn = around_a_launch(op)
    torch.export.save(export(fn, *PLACES[0](numbers(device, 64))).run_decompositions(), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2").module()
    for run in (loaded, torch.compile(loaded, fullgraph=True)):
        assert_right_wherever_the_views_lie(run, fn, device)


@pytest.mark.once
def test_op_without_a_result_survives_a_second_trace(device):
    fn = around_a_launch("writes_both")
    program = export(fn, *PLACES[0](numbers(device, 64))).run_decompositions()
    again = torch.export.export(program.module(), PLACES[0](numbers(device, 64))).run_decompositions()
    assert_right_wherever_the_views_lie(again.module(), fn, device)


@pytest.mark.once
def test_op_on_interleaved_views_of_a_pool_is_compiled_and_copies_nothing(device):
    def fn(keys, values):
        change_both(keys.flatten(1), values.flatten(1))
        bump(keys)

    def make_inputs():
        return numbers(device, 4, 2, 4, 4).unbind(1)

    assert steps(fn, make_inputs)[0] == ["launch"]


def test_pooled_input_gets_other_data(device):
    assert_matches_eager(assign_data, lambda: POOLS["overlapping"](numbers(device, 64)), "aot_eager", fullgraph=False)


def test_flat_parameter_changes_while_its_neighbour_is_saved(device):
    def fn(first, second):
        first.data.mul_(2)
        return first * second + double(second)

    def gradients(run):
        parameters = list(map(torch.nn.Parameter, torch.arange(32.0, device=device).chunk(2)))
        return torch.autograd.grad(run(*parameters).sum(), parameters)

    torch.testing.assert_close(gradients(torch.compile(fn, backend="aot_eager")), gradients(fn))


@pytest.mark.once
@torch._inductor.config.patch(freezing=True)
@torch.no_grad()
def test_freezing_folds_no_buffer_that_changes_through_another(device):
    class Scaled(Pooled):
        def forward(self, x):
            self.keys.mul_(2)
            return double(self.values + 1) + x

    x, reference, compiled = numbers(device, 16), Scaled(device), torch.compile(Scaled(device))
    for _ in range(2):
        torch.testing.assert_close(compiled(x), reference(x))


def test_view_of_a_pool_crosses_a_break_to_its_launch(device, functional_backend):
    def fn(keys, values):
        tail = values[:16]
        keys.add_(1)
        torch._dynamo.graph_break()
        bump(tail)

    assert_matches_eager(fn, lambda: [(pool := numbers(device, 64))[:32], pool[8:40]], functional_backend, False)


@pytest.mark.once
def test_launches_on_a_pool_copy_nothing(device):
    def fn(keys, values):
        bump(keys)
        bump(values)
        return double(keys)

    assert steps(fn, lambda: POOLS["overlapping"](numbers(device, 64)))[0] == ["allocate", "launch", "launch", "launch"]


WRITES = {
    "slice": lambda cache, rows, row: cache[1].copy_(row),
    "index_put": lambda cache, rows, row: cache.index_put_((rows,), row),
    "index_copy_in_a_view": lambda cache, rows, row: cache[2:].index_copy_(0, rows, row[None]),
}


@pytest.mark.once
@pytest.mark.parametrize("write", WRITES)
def test_ordinary_write_to_a_pool_copies_nothing(device, write):
    def fn(keys, values, rows, row):
        WRITES[write](keys, rows, row)
        bump(values)

    def make_inputs():
        return *numbers(device, 2, 64, 16), torch.tensor([1], device=device), numbers(device, 16)

    assert steps(fn, make_inputs)[0] == ["compute", "launch"]


def test_graph_grows_with_the_number_of_views(device):
    def fn(views):
        for view in views:
            bump(view)
        return [view + 1 for view in views]

    def size(count):
        return len(tth.testing.captured_graphs(fn, numbers(device, count, 16).unbind()).functional)

    assert size(40) < 11 * size(4)


def test_ordinary_write_still_bumps_the_version_and_a_launch_does_not(device, functional_backend):
    def fn(first, second):
        first.add_(1)
        bump(first)
        bump(second)

    first = numbers(device, 16)
    second = numbers(device, 16).as_strided((4, 16), (0, 1))
    torch.compile(fn, backend=functional_backend, fullgraph=True)(first, second)
    assert first._version > 0 and second._version == 0


def test_gradient_reaches_an_input_that_overlaps_the_changed_one(device):
    def fn(whole, part, weight):
        before = part + 1
        whole.add_(weight)
        bump(whole)
        return part * 2 + before

    def gradient(run):
        whole, weight = torch.ones(16, device=device), torch.ones(16, device=device, requires_grad=True)
        return torch.autograd.grad(run(whole, whole[4:], weight).sum(), weight), whole

    torch.testing.assert_close(gradient(torch.compile(fn, backend="aot_eager", fullgraph=True)), gradient(fn))


@pytest.mark.once
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_ahead_of_time_compilation_keeps_the_launch(device):
    def make_inputs():
        return POOLS["overlapping"](numbers(device, 64))

    compiled = torch.compile(reads_around_writes, fullgraph=True).aot_compile((make_inputs(), {}))
    torch.testing.assert_close(observe(compiled, make_inputs), observe(reads_around_writes, make_inputs))


@triton.jit
def through_table_kernel(table):
    at = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 16)
    tl.store(at, tl.load(at) + 100)


def test_table_of_addresses_stays_in_one_graph(device, functional_backend):
    def fn(x):
        hidden = x * 2
        before = hidden + 1
        through_table_kernel[(1,)](torch.tensor([hidden.data_ptr()], device=device))
        return before, hidden + 1

    assert_matches_eager(fn, lambda: [numbers(device, 16)], recorder := Recorder(functional_backend))
    assert recorder.graphs == len(recorder.launches) == 1


def test_tensor_that_only_a_table_leads_to_gets_no_gradient(device, functional_backend):
    def fn(x, weight):
        through_table_kernel[(1,)](torch.tensor([(weight * 2).data_ptr()], device=device))
        return x * 3

    x, weight = (numbers(device, 16).requires_grad_() for _ in range(2))
    torch.compile(fn, backend=functional_backend, fullgraph=True)(x, weight).sum().backward()
    assert weight.grad is None


def test_distance_between_inputs_leads_from_one_into_the_other(device, functional_backend):
    @triton.jit
    def kernel(base, distance):
        at = base + distance + tl.arange(0, 16)
        tl.store(at, tl.load(at) + 1)

    def fn(a, b):
        before = b.mul_(2) + 1
        kernel[(1,)](a, (b.data_ptr() - a.data_ptr()) // 4)
        return before, b + 1

    assert_matches_eager(fn, lambda: [numbers(device, 16), numbers(device, 16)], functional_backend)


@pytest.mark.parametrize("writes", [False, True])
def test_loaded_distance_leads_from_one_input_into_another(device, functional_backend, writes):
    @triton.jit
    def kernel(base, distance, other, WRITES: tl.constexpr):
        there, here = base + tl.load(distance) + tl.arange(0, 16), other + tl.arange(0, 16)
        if WRITES:
            tl.store(there, tl.load(here))
        else:
            tl.store(here, tl.load(there))

    def fn(a, b, distance):
        before = b + 1
        b.mul_(2)
        kernel[(1,)](a, distance, other := a + 50, writes)
        return before + other, b + 1

    def make_inputs():
        a, b = numbers(device, 16), numbers(device, 16)
        return a, b, torch.tensor([(b.data_ptr() - a.data_ptr()) // 4], device=device)

    actual, expected = (observe(each, make_inputs) for each in (torch.compile(fn, backend=functional_backend), fn))
    torch.testing.assert_close((actual[0], actual[1][:2]), (expected[0], expected[1][:2]))


def test_prints_keep_their_order(device, functional_backend, capfd):
    @triton.jit
    def kernel(x):
        tl.device_print("seen", tl.load(x))

    def fn(x):
        kernel[(1,)](x.sum().int() * 0 + 7001, num_warps=1)
        kernel[(1,)](torch.full((1,), 7002, device=device), num_warps=1)

    torch.compile(fn, backend=(recorder := Recorder(functional_backend)), fullgraph=True)(numbers(device, 16))
    if device == "cuda":
        torch.cuda.synchronize()
    printed = capfd.readouterr().out
    assert recorder.graphs == 1 and printed.index("7001") < printed.index("7002")


@triton.jit
def spin_kernel(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


@triton.jit
def take_kernel(flag):
    while tl.atomic_cas(flag, 1, 2, sem="acquire") != 1:
        pass


@triton.jit
def signal_kernel(flag):
    tl.atomic_xchg(flag, 1, sem="release")


@pytest.mark.once
@pytest.mark.parametrize("kernel", [spin_kernel, take_kernel, signal_kernel], ids=lambda each: each.__name__)
def test_reads_and_writes_stay_on_their_side_of_a_flag(device, kernel):
    def fn(x, buffer, flag):
        buffer.add_(x)
        kernel[(1,)](flag)
        return buffer + x

    def make_inputs():
        return numbers(device, 16), numbers(device, 16), torch.ones(1, dtype=torch.int32, device=device)

    assert [step for step in steps(fn, make_inputs)[0] if step != "allocate"] == ["compute", "launch", "compute"]


def test_atomic_sum_is_removed_if_nothing_uses_it(device):
    @triton.jit
    def kernel(x, total):
        tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, 16))))

    def fn(x):
        kernel[(1,)](x, x.new_zeros(1))
        return x + 1

    assert "triton_hop" not in tth.testing.captured_graphs(fn, numbers(device, 16)).functional


@pytest.mark.parametrize("flatten", [torch.Tensor.contiguous, lambda x: x.reshape(-1)], ids=["contiguous", "reshape"])
@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("example", [0, 1], ids=["contiguous_example", "transposed_example"])
def test_exported_write_through_what_may_be_a_copy_is_right_or_refused(device, flatten, decomposed, example):
    def fn(x):
        bump(flat := flatten(x))
        return flat.sum()

    layouts = [lambda: [numbers(device, 4, 4)], lambda: [numbers(device, 4, 4).t()]]
    program = export(fn, *layouts[example]())
    module = (program.run_decompositions() if decomposed else program).module()
    torch.testing.assert_close(observe(module, layouts[example]), observe(fn, layouts[example]))
    if decomposed or (flatten is torch.Tensor.contiguous and example == 0):
        with pytest.raises(InputMismatchError, match="another layout"):
            module(*layouts[1 - example]())
    else:
        torch.testing.assert_close(observe(module, layouts[1 - example]), observe(fn, layouts[1 - example]))


@pytest.mark.gpu
@pytest.mark.parametrize("sharing", POOLS)
def test_pool_under_cuda_graphs(sharing):
    pools = [torch.arange(64.0, device="cuda") for _ in range(2)]
    views, expected = map(POOLS[sharing], pools)
    for view in views:
        torch._dynamo.mark_static_address(view)
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(reads_around_writes, mode="reduce-overhead", fullgraph=True)
    _, (code,) = run_and_get_code(compiled, *views)
    reads_around_writes(*expected)
    assert "def partition_1" not in code
    for _ in range(3):
        torch.testing.assert_close((compiled(*views), pools[0]), (reads_around_writes(*expected), pools[1]))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_signal_leaves_cuda_graphs_on():
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch._dynamo.mark_static_address(flag)

    def fn(x):
        y = x + 1
        signal_kernel[(1,)](flag)
        return y * x

    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    for x in numbers("cuda", 4, 16):
        torch.testing.assert_close(compiled(x), fn(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_table_of_addresses_under_cuda_graphs():
    def fn(x):
        hidden = x * 2
        through_table_kernel[(1,)](torch.tensor([hidden.data_ptr()], device="cuda"))
        return hidden + 1

    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    for x in numbers("cuda", 4, 16):
        torch.testing.assert_close(compiled(x), fn(x))


@pytest.mark.gpu
@pytest.mark.parametrize("pooled", [False, True])
def test_events_order_launches_on_two_streams(pooled):
    @triton.jit
    def slow_kernel(src, dst):
        start = tl.extra.cuda.globaltimer()
        while tl.extra.cuda.globaltimer() - start < 20_000_000:
            pass
        tl.store(dst + tl.arange(0, 16), tl.load(src + tl.arange(0, 16)) * 2)

    def fn(x, total):
        first, second, y = torch.cuda.Event(), torch.cuda.Event(), torch.zeros_like(x)
        slow_kernel[(1,)](x, y)
        first.record()
        with torch.cuda.stream(side):
            first.wait()
            slow_kernel[(1,)](y, total)
            second.record()
        second.wait()
        return double(total) + y

    def make_inputs():
        return [each if pooled else each.clone() for each in numbers("cuda", 2, 16)]

    side = torch.cuda.Stream()
    assert_matches_eager(fn, make_inputs, "inductor", fullgraph=False)


@triton.jit
def count_kernel(counter):
    tl.atomic_add(counter, 1)


@triton.jit
def count_through_kernel(table):
    tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.int32)), 1)


def count_through_table(counter):
    count_through_kernel[(1,)](torch.tensor([counter.data_ptr()], device=counter.device))


@torch.compiler.nested_compile_region
def count_in_region(counter):
    count_kernel[(1,)](counter)
    return counter + 1


COUNTS = {
    "launch": lambda counter: count_kernel[(1,)](counter),
    "op": lambda counter: counter.add_(1),
    "foreach": lambda counter: torch._foreach_add_([counter], 1),
    "table": count_through_table,
    "region": lambda counter: count_in_region(counter),
}


@pytest.mark.parametrize("read", [lambda each: each[0].item(), lambda each: each.nonzero().shape[0]])
@pytest.mark.parametrize("write", COUNTS)
@pytest.mark.parametrize("way", ["aot_eager", "decomposed", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_value_is_read_again_after_each_write(device, way, write, read):
    def fn(counter, alias):
        count_kernel[(1,)](counter)
        seen = []
        for _ in range(3):
            seen += [alias.item(), read(alias)]
            COUNTS[write](counter)
        return [torch.ones(1, device=device).sum() * each for each in seen]

    def make_inputs():
        pool = torch.full([2], -2, dtype=torch.int32, device=device)
        return pool[:1], pool[:1]

    if way == "decomposed":
        run = export(fn, *make_inputs(), dynamic=None).run_decompositions().module()
    else:
        run = torch.compile(fn, backend=way, fullgraph=True)
    torch.testing.assert_close(observe(run, make_inputs), observe(fn, make_inputs))


def test_a_mask_keeps_its_count_across_a_write_to_another_tensor(device, functional_backend):
    def fn(x, mask, counter):
        first = x[mask]
        count_kernel[(1,)](counter)
        counter.add_(1)
        return first + x[mask]

    def make_inputs():
        return (x := numbers(device, 8)), x > 7, numbers(device, 1, dtype=torch.int32)

    assert_matches_eager(fn, make_inputs, functional_backend)


def test_the_part_that_a_kernel_has_counted_is_returned(device, functional_backend):
    def fn(x):
        counter = torch.zeros(1, dtype=torch.int32, device=device)
        count_kernel[(3,)](counter)
        return double(x)[: counter.item()]

    assert_matches_eager(fn, lambda: [numbers(device, 8)], functional_backend)
