"""AOTInductor packages: on the GPU if there is one, and otherwise their real C++ and cubins against the mock driver.

A build takes a while, so each test puts several cases in one package.
"""

import collections
import concurrent.futures
import ctypes
import io
import shutil
import subprocess
import sys

import deployed
import pytest
import torch
import triton
import triton.language as tl
from deployed import Function, export
from mock_gpu import contexts, fail_call
from support import ROOT, double, double_kernel, numbers, run_python, tile_kernel
from torch.export import Dim
from torch.library import triton_op, wrap_triton
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.compat.triton_compiler import HOPPER, specialize
from torch_triton_hop.demo.mlp import matmul
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import UnsupportedModeError
from torch_triton_hop.export.tuning import Choices

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="looks at the mock driver")


WITHOUT_PLUGIN = """
import sys, torch
sys.modules.update(triton=None, torch_triton_hop=None, deployed=None)
model = torch._C._aoti.AOTIModelPackageLoader("model.pt2", "model", False, 1, -1)
torch.save([model.run(list(inputs)) for inputs in torch.load("inputs.pt")], "outputs.pt")
"""


def matmul_inputs(device, m, n, k):
    return [numbers(device, *shape, dtype=torch.float16) % 3 for shape in ((m, k), (k, n))]


CASES = {
    "matmul": (
        lambda a, b: matmul(a, b, workers=4),
        lambda a, b: (a.float() @ b.float()).half(),
        matmul_inputs,
        [(256, 128, 64), (8, 8, 8), (130, 264, 72), (1, 16, 200)],
    ),
    "legacy_1d": (
        deployed.legacy_double_1d,
        lambda x: x * 2,
        lambda device, n: [numbers(device, n)],
        [(256,), (1,), (77,), (1000,)],
    ),
    "legacy_2d": (
        deployed.legacy_double_2d,
        lambda x: x * 2,
        lambda device, *shape: [numbers(device, *shape)],
        [(32, 64), (1, 4), (45, 36), (16, 200)],
    ),
    "autotuned": (
        deployed.add_transposed,
        lambda x, y: x + y.T,
        lambda device, m, n: [numbers(device, m, n), numbers(device, n, m)],
        [(64, 32), (1, 1), (33, 70), (100, 16)],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.long
def test_package_is_right_at_other_sizes_without_the_plugin(device, gpu, package, legacy_tma, tmp_path, case):
    function, reference, make_inputs, sizes = CASES[case]
    calls = [make_inputs(device, *each) for each in sizes]
    model = package(export(function, *calls[0]))
    expected = [[reference(*inputs)] for inputs in calls]
    torch.testing.assert_close([[model(*inputs)] for inputs in calls], expected, rtol=0, atol=0)
    torch.save(calls, tmp_path / "inputs.pt")
    run_python("-c", WITHOUT_PLUGIN, cwd=tmp_path)
    if gpu is None:  # in that process the mock has no interpreter behind it
        torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected, rtol=0, atol=0)
    else:
        assert case != "matmul" or gpu.launched[0].metadata.shared > 48 * 1024


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_is_clean(package, legacy_tma, tmp_path):
    function, _, make_inputs, sizes = CASES["legacy_1d"]
    torch.save(calls := [make_inputs("cuda", *each) for each in sizes], tmp_path / "inputs.pt")
    package(export(function, *calls[0]))
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", sys.executable, "-c", WITHOUT_PLUGIN]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    if "Device not supported" in printed:
        pytest.skip("compute-sanitizer cannot run on this machine")
    assert "ERROR SUMMARY: 0 errors" in printed
    assert torch.equal(torch.load(tmp_path / "outputs.pt")[2][0], calls[2][0] * 2)


@triton.jit
def scalars_kernel(
    out,
    plain,
    a: tl.int8,
    b: tl.int16,
    c: tl.int32,
    d: tl.int64,
    e: tl.uint8,
    f: tl.uint16,
    g: tl.uint32,
    h: tl.uint64,
    i: tl.float16,
    j: tl.bfloat16,
    k: tl.float32,
    m: tl.float64,
    n: tl.int1,
):
    annotated = a, b, c, d, e, f, g, h, i, j, k, m, n
    for index in tl.static_range(len(annotated)):
        tl.store(out + index, tl.full((), 0, tl.float64) + annotated[index])
    for index in tl.static_range(len(plain)):
        tl.store(out + 13 + index, tl.full((), 0, tl.float64) + plain[index])


@pytest.mark.slow
def test_every_scalar_type(device, package):
    def fn(x, seed, real):
        out, n, r = x.new_zeros(2, 24, dtype=torch.float64), x.shape[0], real.item()
        plain = 1, -7, 2**40, 2**63 + 2**20, -(2**63), True, 0.5, -float("inf")
        scalars_kernel[(1,)](
            out[0], plain, 100, -300, -(2**31), 5, 200, 60000, 2**32 - 1, 2**63, 0.1, 3, 0.1, 0.1, True
        )
        plain = n, n * 16, seed.item(), r, n % 2 == 0, n * 0.5
        scalars_kernel[(1,)](out[1], plain, n, -n, n, n, n, n, n, n, r, r, r, n, n > 4)
        return out

    def inputs(n, seed, real):
        return torch.zeros(n, device=device), torch.tensor(seed), torch.tensor(real, dtype=torch.float64)

    def rounded(number, dtype):
        return torch.tensor(number, dtype=torch.float64).to(dtype).item()

    model = package(export(fn, *inputs(6, 3, 0.5)))
    for n, seed, real in (6, 3, 0.5), (3, 2**45, -(2.0**-20)), (1, 1, 1.5):
        first, second = model(*inputs(n, seed, real)).tolist()
        assert first[:8] == [100, -300, -(2**31), 5, 200, 60000, 2**32 - 1, 2**63]
        assert first[8:13] == [rounded(0.1, torch.float16), 3, rounded(0.1, torch.float32), 0.1, 1]
        assert first[13:21] == [1, -7, 2**40, 2**63 + 2**20, -(2**63), 1, 0.5, -float("inf")]
        assert second[:13] == [n, -n, *[n] * 6, *[real] * 3, n, n > 4]
        assert second[13:19] == [n, n * 16, seed, real, n % 2 == 0, n / 2]


Pair = collections.namedtuple("Pair", "tensor scale")


@triton.jit
def tuples_kernel(out, pairs, missing, TEXT: tl.constexpr):
    total = tl.load(pairs[0].tensor) * pairs[0].scale + tl.load(pairs[1][0]) * pairs[1][1]
    tl.store(out, total + (missing is None) + (100 if TEXT == "plain" else 200))


@triton.jit
def on_device_kernel(src, dst, rows):
    source = tl.make_tensor_descriptor(src, [rows, 32], [32, 1], [8, 32])
    target = tl.make_tensor_descriptor(dst, [rows, 32], [32, 1], [8, 32])
    target.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]) * 2)


def test_tuples_scratch_memory_clusters_and_empty_grids(device, package):
    def fn(x):
        n, total, doubled = x.numel(), x.new_empty(1), x.new_zeros(5, *x.shape)
        tuples_kernel[(1,)](total, (Pair(x, 2), (x[1], x.shape[0])), None, '"\\\n*/ ??/ é{}%s')
        on_device_kernel[(triton.cdiv(x.shape[0], 8),)](x, doubled[0], x.shape[0])
        for index, options in enumerate([{"num_ctas": 2}, {"launch_cooperative_grid": True}, {"launch_pdl": True}]):
            double_kernel[(triton.cdiv(n, 512),)](x, doubled[index + 1], n, 512, **options)
        double_kernel[(0,)](x, doubled[4], n, 512)
        double_kernel[(1, x.shape[0] // 16)](x, doubled[4], 32, 32)
        return total, doubled

    model = package(export(fn, numbers(device, 32, 32), dynamic=[{0: Dim.AUTO}]))
    for x in numbers(device, 3, 32), numbers(device, 45, 32):
        total, doubled = model(x)
        assert total == x[0, 0] * 2 + x[1, 0] * len(x) + 201
        assert torch.equal(doubled[:4], (x * 2).expand(4, -1, -1))
        assert torch.equal(doubled[4, 0], x[0] * 2 * (len(x) >= 16))


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.slow
def test_mutated_inputs_and_buffers_at_any_alignment(device, package, decomposed):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(3, device=device))

        def forward(self, only_launched, also_read):
            deployed.increment(self.count[1:])
            deployed.increment(only_launched)
            return deployed.increment(also_read) * self.count.sum()

    examples = torch.zeros(64, device=device), torch.zeros(64, device=device)
    program = torch.export.export(Model(), examples, dynamic_shapes=[{0: Dim("m")}, {0: Dim("n")}])
    model = package(program.run_decompositions() if decomposed else program)
    for calls, (start, length) in enumerate([(0, 64), (1, 37), (4, 32), (3, 1)], 1):
        memory = torch.zeros(2, 80, device=device)
        assert model(*memory[:, start : start + length]).tolist() == [2 * calls] * length
        assert memory.tolist() == [[0] * start + [1] * length + [0] * (80 - start - length)] * 2
    assert not any(each.any() for each in examples)


@without_gpu
@pytest.mark.slow
def test_eagers_binary_runs_at_likely_sizes(gpu, package):
    model = package(export(double, numbers("cpu", 100)))
    for x in (inputs := [numbers("cpu", 100), numbers("cpu", 64), numbers("cpu", 65)[1:]]):
        assert torch.equal(model(x), x * 2)
    eagers = (specialize(double_kernel, (x, x.clone(), len(x), 64), {}, HOPPER) for x in inputs[:2])
    expected = [triton.compile(each.source, target=HOPPER, options=vars(each.options)).kernel for each in eagers]
    assert [binary.kernel for binary in gpu.launched[:2]] == expected
    assert [binary.src.signature["n"] for binary in gpu.compiled] == ["i32", "i32", "i32", "i64"]


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.long
def test_what_tracing_assumed_is_checked(device, package, refused, loaded):
    def fn(x, y):
        total = deployed.row_sum(x) + y
        return total + 1 if x.shape[0] % 3 == 0 and y.data_ptr() % 8 == 0 else total

    program = export(fn, numbers(device, 6, 100), numbers(device, 6), dynamic=[[Dim.AUTO] * 2, [Dim.AUTO(max=30)]])
    if loaded:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    model, x, y = package(program), numbers(device, 9, 70), numbers(device, 9)
    assert torch.equal(model(x, y), x.sum(1) + y + 1)
    refused(r"holds only if .* are \[200\]", model, numbers(device, 9, 200), y)
    refused(r"holds only if Eq\(Mod", model, x[:8], y[:8])
    refused(r"holds only if \w+ <= 30", model, numbers(device, 33, 70), numbers(device, 33))
    refused(r"Input \d .* has the shape", model, x, y[:6])
    refused(r"Input 0 .* has the strides \[1, 9\], but must have \[70, 1\]", model, x.T.contiguous().T, y)
    refused("Input 0 .* is not a float32 tensor of rank 2", model, x.half(), y)
    if device == "cpu":  # on a GPU, AOTInductor aligns it
        refused("looked at a tensor's address", model, x, numbers(device, 10)[1:])


def zero_total(args):
    args["total"].zero_()


def set_blocks(args):
    args["src"].block_shape = args["dst"].block_shape = [args["ROWS"], 32]


def whole_rows(configs, args, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] >= args["n"]]


@triton.jit
def accumulate_kernel(x, total, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + tl.program_id(0) * n + i, i < n, 0)))
    tl.store(x + tl.program_id(0) * n, 0)


@triton.jit
def tuned_tile_kernel(src, dst, ROWS: tl.constexpr):
    tile_kernel(src, dst)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.slow
def test_tuning_applies_hooks_checks_pruning_and_spares_the_examples(device, package, refused, decomposed):
    configs = [triton.Config({"BLOCK": block}, pre_hook=zero_total) for block in (16, 64)]
    accumulate = triton.autotune(configs, ["n"], {"early_config_prune": whole_rows})(accumulate_kernel)
    tiles = triton.autotune([triton.Config({"ROWS": n}, pre_hook=set_blocks) for n in (4, 16)], [])(tuned_tile_kernel)

    def fn(x, totals):
        out = torch.empty_like(x)
        descriptors = [TensorDescriptor.from_tensor(each, [1, 32]) for each in (x, out)]
        tiles[lambda meta: (triton.cdiv(x.shape[0], meta["ROWS"]), triton.cdiv(x.shape[1], 32))](*descriptors)
        accumulate[(x.shape[0],)](x, totals[1:2], x.shape[1])
        return out

    examples = numbers(device, 20, 32), numbers(device, 3)
    before, program = [each.clone() for each in examples], export(fn, *examples)
    model = package(program.run_decompositions() if decomposed else program)
    torch.testing.assert_close(examples, before, rtol=0, atol=0)
    assert len(accumulate.cache) == len(tiles.cache) == 1
    x, totals = numbers(device, 37, 12), torch.full((3,), 7.0, device=device)
    original = x.clone()
    assert torch.equal(model(x, totals), original * 2)
    assert totals.tolist() == [7, original.sum(), 7]
    assert not x[:, 0].any()
    refused("holds only if .* <= 64", model, numbers(device, 4, 68), totals)


@triton.jit
def wide_fill_kernel(out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 1.0, i < n)


def test_an_untuned_launch_with_dynamic_sizes_gets_the_first_config_that_compiles(device):
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64)], [])(wide_fill_kernel)

    def fn(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.shape[0], meta["BLOCK"]),)](out, x.shape[0])
        return out

    graph = export(fn, numbers(device, 40)).graph
    (launch,) = (node for node in graph.nodes if "arguments" in node.kwargs)
    values = torch.fx.map_arg(launch.kwargs, lambda node: node.meta["val"])
    assert isinstance(values["arguments"]["n"], torch.SymInt)
    with pytest.warns(UserWarning, match="not tuned"):
        description, _ = Choices().configure(launch.args[0], values)
    assert Description.from_text(description).parameters["BLOCK"].value == 32


@triton_op("test_packages::add_transposed", mutates_args=())
def add_transposed_op(x: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.shape[0]
    grid = lambda meta: (triton.cdiv(n, meta["ROWS"]), triton.cdiv(n, meta["COLUMNS"]))  # noqa: E731
    wrap_triton(deployed.add_transposed_kernel)[grid](x, x, out, n, n)
    return out


@pytest.mark.slow
def test_launches_in_a_triton_op_in_branches_and_on_constants(device, package):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(numbers(device, 20, 20))

        def forward(self, x, flag):
            y = add_transposed_op(x) + double(self.weight)
            return torch.cond(flag, lambda z: double(z), lambda z: deployed.add_transposed(z, z + 1), (y,))

    module, x = Model(), numbers(device, 20, 20)
    with torch.no_grad():
        program = torch.export.export(module, (x, torch.tensor(True)))
        with pytest.warns(UserWarning, match="`add_transposed_kernel` .* not tuned"):
            model = package(program, **{"aot_inductor.use_runtime_constant_folding": True})
    y = x + x.T + module.weight * 2
    assert torch.equal(model(x, torch.tensor(True)), y * 2)
    assert torch.equal(model(x, torch.tensor(False)), y + y.T + 1)


@pytest.mark.slow
def test_the_older_interface_on_other_threads_and_streams(device, gpu):
    x = numbers(device, 40, 64)
    path = torch._export.aot_compile(Function(deployed.tiled_double), (x,), dynamic_shapes=(({0: Dim("n")},),))
    model = torch._export.aot_load(path, device)

    def run(rows):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            x = numbers(device, rows, 64)
            return torch.equal(model(x), x * 2)

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        assert all(threads.map(run, (3, 40, 70)))


@without_gpu
@pytest.mark.long
def test_a_launch_runs_in_a_context_of_its_device(gpu, package):
    model = package(export(double, x := numbers("cpu", 100)))
    current, of_launch = (ctypes.c_ssize_t.in_dll(gpu.library, name) for name in ("context", "context_of_launch"))
    for before, *expected in contexts(0).values():
        current.value = before
        assert torch.equal(model(x), x * 2)
        assert [of_launch.value, current.value] == expected


@without_gpu
@pytest.mark.slow
def test_every_driver_error_is_reported(gpu, package, refused):
    inputs = matmul_inputs("cpu", 8, 8, 8)
    model = package(export(lambda a, b: matmul(a, b, workers=1), *inputs, dynamic=None))
    # In the order of a first launch. What has succeeded is not repeated.
    calls = "cuDriverGetVersion cuDeviceGet cuDevicePrimaryCtxRetain cuCtxGetCurrent cuTensorMapEncodeTiled"
    calls += " cuModuleLoadData cuModuleGetFunction cuFuncSetCacheConfig cuFuncSetAttribute cuLaunchKernelEx"
    for call in calls.split():
        fail_call(gpu.library, call)
        refused(rf"`persistent_matmul`: {call}.* failed with CUDA_ERROR_OF_THE_MOCK \(999\)", model, *inputs)
    fail_call(gpu.library, "")
    assert torch.equal(model(*inputs), inputs[0] @ inputs[1])
    misaligned = torch.zeros(65, dtype=torch.float16)[1:].view(8, 8)
    refused("base must be 16-byte aligned", model, misaligned, inputs[1])


@pytest.mark.gpu
def test_a_launch_on_pinned_tensors_is_refused(package):
    with pytest.raises(UnsupportedModeError, match="its tensors are on cpu"):
        package(export(double, *(numbers("cpu", 100).pin_memory() for _ in range(2))))


@pytest.mark.gpu
def test_the_profiler_sees_a_packages_launches(package):
    model = package(export(double, x := numbers("cuda", 100)))
    with torch.profiler.profile() as profiler:
        model(x).sum().item()
    assert [event.name for event in profiler.events()].count("double_kernel") == 1


@pytest.mark.gpu
def test_a_real_driver_error_is_reported(package, refused):
    def fn(x):
        double_kernel[1, x.shape[0]](x, out := torch.empty_like(x), 4, 4)
        return out

    model = package(export(fn, numbers("cuda", 8)))
    refused("`double_kernel`: cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE", model, numbers("cuda", 70000))


@triton.jit
def following_kernel(x):
    tl.store(tl.load(x).to(tl.int64).to(tl.pointer_type(tl.float32)), 1)


def follows_address(x):
    following_kernel[(1,)](x)
    return x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (follows_address, "`following_kernel` uses addresses of unknown origin"),
        (lambda x: torch.tensor([x.data_ptr()]), "table of `data_ptr"),
        (double, "`double_kernel` cannot be part of a package: its tensors are on cpu"),
    ],
)
def test_refused_by_name_when_built(tmp_path, function, reason):
    with pytest.raises(UnsupportedModeError, match=reason):
        torch._inductor.aoti_compile_and_package(export(function, torch.ones(8)), package_path=tmp_path / "model.pt2")


def test_a_constexpr_from_a_tensor_is_refused(device, package):
    def function(x):
        double_kernel[(1,)](x, out := torch.zeros_like(x), 8, BLOCK=x.max().int().item())
        return out

    program = export(function, x := torch.full((8,), 8.0, device=device))
    assert torch.equal(program.module()(x), x * 2)
    with pytest.raises(UnsupportedModeError, match="the constexpr `BLOCK` comes from a tensor"):
        package(program)


@triton_op("test_packages::double_some", mutates_args=())
def double_some_op(x: torch.Tensor, n: int | None) -> torch.Tensor:
    return double(x, n=n)


@pytest.mark.parametrize("function", [lambda x, n: double(x, n=n), lambda x, n: double_some_op(x, n)])
def test_a_dynamic_number_as_an_input_is_refused(tmp_path, function):
    program = export(function, torch.ones(8), 5, dynamic=[None, Dim.DYNAMIC])
    with pytest.raises(UnsupportedModeError, match="is a dynamic number"):
        torch._inductor.aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")


@pytest.mark.slow
def test_dynamic_strides_and_a_slice_with_a_dynamic_start(device, package):
    model = package(export(lambda x: deployed.row_sum(x[x.shape[0] // 2 :]), numbers(device, 9, 20)[:, :7]))
    x = numbers(device, 13, 11)[:, :6]
    assert torch.equal(model(x), x[6:].sum(1))


@pytest.mark.slow
def test_the_cpp_example(device, gpu, legacy_tma, tmp_path):
    sys.path.insert(0, str(ROOT / "examples" / "cpp"))
    try:
        import package_and_run
    finally:
        sys.path.pop(0)
    package_and_run.build_package(tmp_path / "model.pt2", device)
    package_and_run.build_program(tmp_path / "run")
    result = subprocess.run([tmp_path / "run", tmp_path / "model.pt2", device], capture_output=True, text=True)
    assert result.stdout.count("rows:") == 3, result.stderr
    assert gpu is not None or (result.returncode, result.stdout.count("matches")) == (0, 3)  # the mock computes nothing
