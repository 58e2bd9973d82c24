"""`torch.export` and `make_fx`: capture, saving and loading, and calls unlike the example."""

import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from deployed import add_transposed, export, increment, legacy_double_1d, legacy_double_2d, row_sum, tiled_double
from support import double, numbers, run_python, tile_kernel
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.errors import (
    DescriptionFormatError,
    InputMismatchError,
    InvalidDescriptorError,
    UnsupportedLaunchError,
)

pytestmark = pytest.mark.usefixtures("plugin")


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def forms(program):
    """As exported, decomposed, and each of those after saving and loading."""
    programs = program, program.run_decompositions()
    return [each.module() for each in (*programs, *map(reloaded, programs))]


@pytest.fixture(params=[False, True], ids=["non-strict", "strict"])
def strict(request):
    return request.param


@pytest.fixture(params=["non-strict", "strict", "real", "fake", "symbolic", "pre-dispatch"])
def trace(request):
    """Gives every form of the traced function."""
    if request.param.endswith("strict"):
        return lambda function, *args: forms(export(function, *args, strict=request.param == "strict"))
    options = {"pre_dispatch": True} if request.param == "pre-dispatch" else {"tracing_mode": request.param}
    return lambda function, *args: [make_fx(function, **options)(*args)]


DOUBLES = {
    double: [(100,), (7,), (256,)],
    tiled_double: [(40, 64), (3, 36), (16, 128)],
    legacy_double_1d: [(100,), (7,), (256,)],
    legacy_double_2d: [(40, 64), (3, 36), (16, 128)],
}


@pytest.mark.parametrize("function", DOUBLES)
def test_export_with_dynamic_shapes(device, legacy_tma, strict, function):
    first, *_ = shapes = DOUBLES[function]
    for module in forms(export(lambda x: function(x + 1) + 1, numbers(device, *first), strict=strict)):
        for x in (numbers(device, *shape) for shape in shapes):
            assert torch.equal(module(x), x * 2 + 3)


@pytest.mark.parametrize("pre_dispatch", [False, True], ids=["", "pre-dispatch"])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("function", DOUBLES)
def test_make_fx(device, legacy_tma, mode, pre_dispatch, function):
    shapes = DOUBLES[function] if mode == "symbolic" else DOUBLES[function][:1]
    example = numbers(device, *shapes[0])
    traced = make_fx(lambda x: function(x), tracing_mode=mode, pre_dispatch=pre_dispatch)(example)
    for x in (numbers(device, *shape) for shape in shapes):
        assert x.data_ptr() != example.data_ptr()
        assert torch.equal(traced(x), x * 2)


def test_make_fx_before_dispatch_leaves_the_launches_of_other_threads_alone(device):
    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(double, other, out).result()
        return double(x)

    other, out = numbers(device, 8), torch.zeros(8, device=device)
    assert make_fx(fn, pre_dispatch=True)(other + 1).code.count("higher_order.triton_hop_mutation") == 1
    assert torch.equal(out, other * 2)


def test_a_block_shape_from_a_size_and_a_shape_from_data(device, strict):
    def fn(x, rows):
        out, n = torch.zeros_like(x), rows.item()
        descriptors = [TensorDescriptor(each, [n, x.shape[1]], each.stride(), [4, x.shape[1]]) for each in (x, out)]
        tile_kernel[(triton.cdiv(n, 4), 1)](*descriptors)
        return out

    x = numbers(device, 9, 32)
    for module in forms(export(fn, numbers(device, 8, 32), torch.tensor(3), strict=strict)):
        assert torch.equal(module(x, torch.tensor(6)), torch.cat([x[:6] * 2, x[6:] * 0]))


def test_an_invalid_descriptor_is_named(device, trace):
    with pytest.raises(InvalidDescriptorError, match=r"(?s)strides must be 16-byte aligned.*deployed.py"):
        trace(lambda x: tiled_double(x), numbers(device, 8, 33))


def test_autotuned_launch(device, strict):
    for module in forms(export(add_transposed, numbers(device, 20, 40), numbers(device, 40, 20), strict=strict)):
        x, y = numbers(device, 33, 5), numbers(device, 5, 33)
        assert torch.equal(module(x, y), x + y.T)


def test_a_bool_from_a_heuristic_does_not_narrow_the_declared_range(device, strict):
    for module in forms(export(increment, numbers(device, 64), dynamic=[{0: Dim("n")}], strict=strict)):
        memory = torch.zeros(64, device=device)
        module(memory[:40])
        assert memory.tolist() == [1] * 40 + [0] * 24


def test_a_constexpr_from_a_size_is_checked(device, strict):
    for module in forms(export(row_sum, numbers(device, 3, 100), strict=strict)):
        x = numbers(device, 5, 70)
        assert torch.equal(module(x), x.sum(1))
        with pytest.raises((AssertionError, RuntimeError), match="Guard failed"):
            module(numbers(device, 5, 200))


@triton.jit
def peek_kernel(address, out):
    tl.store(out, tl.load(address.to(tl.pointer_type(tl.float32))))


def test_address_with_an_offset_as_an_argument(device, trace):
    def fn(x):
        out = x.new_empty(())
        peek_kernel[(1,)](8 + (x + 1).data_ptr() + x.shape[0] * 4 - 12, out)
        return out

    for traced in trace(fn, numbers(device, 9)):
        x = numbers(device, 9)
        assert traced(x) == x[-1] + 1


def test_the_address_of_a_tensor_from_outside_is_a_number_that_launches_follow(device):
    outside = numbers(device, 8)

    def fn(x):
        assert {outside.data_ptr(): 1}[torch.Tensor.data_ptr(outside)] and f"{x.data_ptr():#x}"
        peek_kernel[(1,)](outside.data_ptr() + 8, out := x.new_empty(()))
        return out

    for traced in make_fx(fn)(outside + 1), reloaded(export(fn, outside + 1)).module():
        assert traced(outside + 1) == outside[2]
        assert "data_ptr" in str(traced.graph)


def test_a_launch_under_autocast(device, strict):
    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return double(x @ x.T)

    program = export(fn, x := numbers(device, 4, 4) % 4, strict=strict)
    for each in program, program.run_decompositions():
        assert torch.equal(each.module()(x), fn(x))


def test_an_alignment_test_is_answered_and_checked(device, trace):
    def fn(x):
        out = torch.empty_like(x)
        is_aligned = (x.data_ptr() | out.data_ptr()) % 16 == 0 and x[1:].data_ptr() & 7 == 4 and x.data_ptr() != 0
        is_aligned = is_aligned and int(out.data_ptr()) % 16 == 0 and int(x[1:].data_ptr()) & 7 == 4
        return double(x, out) + is_aligned

    for traced in trace(fn, numbers(device, 8)):
        x = numbers(device, 8)
        assert torch.equal(traced(x), x * 2 + 1)
        with pytest.raises(InputMismatchError, match="address"):
            traced(numbers(device, 9)[1:])


def test_a_comparison_of_addresses_is_answered_and_checked(device, trace):
    def fn(x, y):
        return double(x) + (x.data_ptr() == y.data_ptr()) + (x[2:].data_ptr() - x.data_ptr())

    for traced in trace(fn, numbers(device, 8), numbers(device, 8)):
        x = numbers(device, 8)
        assert torch.equal(traced(x, numbers(device, 8)), x * 2 + 8)
        with pytest.raises(InputMismatchError, match="address"):
            traced(x, x)


@torch.library.custom_op("test_export::add", mutates_args=())
def named_like_pytorchs(x: torch.Tensor, number: int) -> torch.Tensor:
    return x + number


@pytest.mark.parametrize(
    "use",
    [
        *(int, hash, lambda at: at // 16, lambda at: at % 3, lambda at: at > 5, lambda at: at == 5),
        *(lambda at: torch.arange(at, at + 8), lambda at: torch.ones(1).fill_(at | at)),
        *(lambda at: torch.full((1,), at, dtype=torch.int32), lambda at: at + torch.ones((), dtype=torch.int32)),
        lambda at: torch.where(torch.tensor([True]), at, torch.ones(1, dtype=torch.int32)),
        lambda at: torch.ones(1, dtype=torch.float16).fill_(at),
        lambda at: torch.ones(1).add(torch.ones(1), alpha=at),
        lambda at: torch.full((1,), at, dtype=torch.float64, requires_grad=True),
        lambda at: torch.ops.test_export.add(torch.ones(1), at),
        *(lambda at: int(at) % 3, lambda at: abs(int(at) - 5) % 16, lambda at: max(map(int, [at, at + 20])) % 16),
    ],
)
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_the_value_of_an_address_is_refused_with_its_line(device, mode, use):
    with pytest.raises(UnsupportedLaunchError, match=r"(?s)not known while tracing.*test_export.py:\d+.*Remedy"):
        make_fx(lambda x: double(x) + use(x.data_ptr()), tracing_mode=mode)(numbers(device, 8))


@triton.jit
def gather_kernel(table, out):
    i = tl.program_id(0)
    tl.store(out + i, tl.load(tl.load(table + i).to(tl.pointer_type(tl.float32))))


def test_table_of_addresses(device, strict):
    def fn(x, y):
        out = x.new_empty(2)
        gather_kernel[(2,)](torch.tensor([x.data_ptr(), y.data_ptr() + 4], device=device), out)
        return out

    module = reloaded(export(fn, numbers(device, 4), numbers(device, 4), strict=strict)).module()
    x, y = numbers(device, 4), numbers(device, 4)
    assert module(x, y).tolist() == [x[0], y[1]]


@pytest.mark.parametrize(
    "fill",
    [
        lambda table, at: table.fill_(at),
        lambda table, at: table.add_(at),
        lambda table, at: table.__setitem__(table.int(), at) or table,
        lambda table, at: torch.full((1,), at, device=table.device),
        lambda table, at: table.new_full(size=(1,), fill_value=at),
        lambda table, at: torch.where(table + at == at, at, 0),
    ],
)
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_an_op_takes_an_address_as_a_number(device, mode, fill):
    def fn(x):
        first, out = x + 1, x.new_empty(1)
        gather_kernel[(1,)](fill(x.new_zeros(1, dtype=torch.int64), first.data_ptr() + 4), out)
        return out

    x = numbers(device, 4)
    assert make_fx(fn, tracing_mode=mode)(x + 5)(x).tolist() == [x[1] + 1]


@torch.library.triton_op("test_export::gather", mutates_args=())
def gather_op(x: torch.Tensor, from_list: bool) -> torch.Tensor:
    first, out, table = x + 1, x.new_empty(1), x.new_empty(1, dtype=torch.int64)
    table[0] = first.data_ptr() + 4
    table = torch.tensor([first.data_ptr()], device=x.device) if from_list else table
    torch.library.wrap_triton(gather_kernel)[(1,)](table, out)
    return out


def test_a_triton_op_fills_a_table_by_assignment_and_refuses_a_list(device):
    x = numbers(device, 4)
    assert torch.compile(lambda x: gather_op(x, False), fullgraph=True)(x).tolist() == [x[1] + 1]
    with pytest.raises(UnsupportedLaunchError, match=r"(?s)list of addresses.*test_export.py:\d+.*assign each"):
        export(lambda x: gather_op(x, True), x, strict=False)


@pytest.mark.parametrize("cut", [lambda x: x.split(2), lambda x: x.chunk(2), lambda x: x.view(2, 2).unbind()])
def test_table_of_the_parts_of_a_tensor(device, strict, cut):
    def fn(x):
        parts, out = cut(x + 1), x.new_empty(2)
        gather_kernel[(2,)](torch.tensor([each.data_ptr() for each in parts], device=device), out)
        return out

    x = numbers(device, 4)
    assert torch.equal(export(fn, x, strict=strict).run_decompositions().module()(x), x[::2] + 1)


def test_tensors_behind_a_table_outlive_its_launch(device, strict):
    def fn(x):
        first, second, out = x + 1, x + 2, x.new_empty(2)
        table = torch.tensor([first.data_ptr(), second.data_ptr()], device=device)
        junk = [x * 0 for _ in range(4)]  # would take their memory, if the graph had freed it
        gather_kernel[(2,)](table, out)
        return out, junk

    x = numbers(device, 64)
    for traced in make_fx(fn)(x + 1), reloaded(export(fn, x + 1, strict=strict)).module():
        assert traced(x)[0].tolist() == [x[0] + 1, x[0] + 2]


@pytest.mark.parametrize("trace", ["non-strict", "strict", "real", "fake"], indirect=True)
def test_input_with_other_strides(device, trace):
    def fn(x, y):
        increment(y)
        return row_sum(x.contiguous())

    for traced in trace(fn, numbers(device, 6, 8), numbers(device, 6, 8)):
        x, y = numbers(device, 8, 6).T, torch.zeros(6, 16, device=device)
        assert torch.equal(traced(x, y[:, ::2]), x.sum(1))
        assert y.tolist() == [[1, 0] * 8] * 6


def test_a_stride_that_the_graph_reads_at_run_time_is_not_mixed_with_traced_ones(device):
    traced = make_fx(lambda x: row_sum(x.contiguous()), tracing_mode="symbolic")(numbers(device, 6, 8))
    with pytest.raises(InputMismatchError, match="strides"):
        traced(numbers(device, 8, 6).T)


def test_a_view_with_other_strides_is_right_or_refused(device):
    exported, decomposed, *_ = forms(export(lambda x: row_sum(x[1:]), numbers(device, 6, 8)))
    x = numbers(device, 8, 6).T
    assert torch.equal(decomposed(x), x[1:].sum(1))
    with pytest.raises(InputMismatchError, match=r"`x` of `row_sum_kernel` has the strides \(1, 6\)"):
        exported(x)


def test_input_with_another_dtype_is_refused(device, trace):
    for traced in trace(lambda x: double(x), numbers(device, 8)):
        with pytest.raises(InputMismatchError, match=r"`src` of `double_kernel` has the dtype float16, .* float32"):
            traced(numbers(device, 8, dtype=torch.float16))


@pytest.mark.parametrize("trace", ["non-strict", "strict", "symbolic"], indirect=True)
def test_a_value_read_before_a_launch_is_read_again_after_it(device, trace):
    def fn(x):
        first, count = x[0].clone(), torch.tensor(5, device=device)
        before = first.item()
        increment(first.view(1))
        increment(count)
        return x * 0 + (first.item() - before) + count.item()

    for traced in trace(fn, numbers(device, 4, dtype=torch.int64)):
        assert [traced(numbers(device, 4, dtype=torch.int64)).tolist() for _ in range(2)] == [[7] * 4] * 2


def test_a_program_whose_example_was_a_view_loads(device):
    x = numbers(device, 5, 20)[:, :7]
    assert torch.equal(reloaded(export(row_sum, x)).module()(x), x.sum(1))


def test_buffers_are_mutated(device, strict):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4, device=device))

        def forward(self, x):
            increment(self.count[1:])
            return x + self.count

    x = torch.zeros(4, device=device)
    for module in forms(torch.export.export(Counter(), (x,), strict=strict))[2:]:
        assert [module(x).tolist() for _ in range(2)] == [[0, 1, 1, 1], [0, 2, 2, 2]]


def test_an_exported_program_compiles_and_exports_again(device, strict, functional_backend):
    x = numbers(device, 20, 32)
    for module in forms(export(lambda x: increment(tiled_double(x)), x))[:2]:
        assert torch.equal(torch.compile(module, backend=functional_backend, fullgraph=True)(x), x * 2 + 1)
        assert torch.equal(torch.export.export(module, (x,), strict=strict).module()(x), x * 2 + 1)


KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def fill_kernel(dst):
    tl.store(dst, {value})

class Model(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        fill_kernel[(1,)](out)
        return out
"""

SAVE_THEN_LOAD = """
import importlib, pathlib, sys, torch, torch_triton_hop as tth
tth.install()
sys.dont_write_bytecode = True
if sys.argv[1] == "save":
    import kernels
    torch.export.save(torch.export.export(kernels.Model(), (torch.zeros(1),)), "model.pt2")
for source in sys.argv[2:]:
    sys.modules.pop("kernels", None)
    pathlib.Path("kernels.py").write_text(source) if source else pathlib.Path("kernels.py").unlink()
    importlib.invalidate_caches()
    try:
        print(torch.export.load("model.pt2").module()(torch.zeros(1)).item())
    except tth.TritonHopError as error:
        print(type(error).__name__, "kernels:fill_kernel" in str(error))
"""


@pytest.mark.once
def test_another_process_loads_the_program_or_says_what_is_wrong(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS.format(value=3))
    run_python("-c", SAVE_THEN_LOAD, "save", cwd=tmp_path)
    sources = "", KERNELS.format(value=40), "# moved down\n" + KERNELS.format(value=3)
    printed = run_python("-c", SAVE_THEN_LOAD, "load", *sources, cwd=tmp_path)
    assert printed.splitlines() == ["KernelNotFoundError True", "KernelChangedError True", "3.0"]


def test_a_description_of_another_version_is_named(device):
    torch.export.save(export(double, x := numbers(device, 8)), original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as target:
        for name in source.namelist():
            old, new = (json.dumps(f'"version": {number}}}')[1:-1].encode() for number in (1, 3))
            target.writestr(name, source.read(name).replace(old, new))
    edited.seek(0)
    with pytest.raises(DescriptionFormatError, match="format version is 3"):
        torch.export.load(edited).module()(x)
