"""Fusion under autotuning, in each kind of generated code, and from the caches."""

import pytest
import torch
import triton
import triton.language as tl
from fusing import OFF, assert_same_bits, fuse, fused, norm, random, refusal, tiles, verdicts
from support import run_python
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("plugin")


def triple(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 3, i < n)


def tuned_triple(pre_hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in (32, 128)]
    kernel = triton.autotune(configs, key=["n"], **options)(triton.jit(triple))

    def f(x, row):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x - 1, out, x.numel())
        return (out + row).float()

    return kernel, f


@pytest.mark.parametrize("options", [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["x"]}], ids=str)
def test_the_autotuner_chooses_on_the_plain_kernel(device, options):
    kernel, f = tuned_triple(**options)
    calls = [(random(device, rows, 40), random(device, 40)) for rows in (5, 9)]
    assert "Fused add, cast after `out`" in fuse(f, *calls, dynamic=True, repeats=3)
    assert kernel.best_config in kernel.configs


def test_a_hook_that_works_on_the_tensors_gets_the_real_ones(device):
    _, f = tuned_triple(pre_hook=lambda args: args["out"].zero_())
    found = fuse(f, (random(device, 5, 40), random(device, 40)))
    assert found and all("pre_hook" in each for each in found)


def set_blocks(args):
    args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 16]


def test_configs_that_set_block_shapes(device):
    @triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_blocks) for rows in (8, 32)], key=[])
    @triton.jit
    def kernel(source, target, ROWS: tl.constexpr):
        corner = [tl.program_id(0) * ROWS, tl.program_id(1) * 16]
        target.store(corner, source.load(corner) * 3)

    def f(x, row):
        out = torch.empty_like(x)
        descriptors = (TensorDescriptor.from_tensor(each, [1, 16]) for each in (x, out))
        kernel[lambda meta: (triton.cdiv(24, meta["ROWS"]), 3)](*descriptors)
        return out + row

    assert fused(f, (random(device, 24, 40), random(device, 40)), repeats=3) == ["add after `target`"]


def program(x, row):
    return torch.relu(tiles(norm(x * 0.5) * row) + row)


@pytest.mark.long
def test_cpp_wrapper(device):
    calls = [(random(device, rows, 40), random(device, 40)) for rows in (5, 24)]
    assert len(fused(program, *calls, options={"cpp_wrapper": True})) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("partition", [False, True])
def test_cuda_graphs(device, monkeypatch, dynamic, partition):
    monkeypatch.setenv("TRITON_HOP_DEPENDENT_LAUNCH", "1")
    _, tuned = tuned_triple()
    calls = [(random(device, rows, 40), random(device, 40)) for rows in (5, 24)]
    options = {"triton.cudagraphs": True, "graph_partition": partition}
    torch._dynamo.utils.counters.clear()
    found = fuse(lambda x, row: tuned(program(x, row), row), *calls, options=options, dynamic=dynamic, repeats=4)
    assert "Launched as a programmatic dependent launch" in found and not any(each.startswith("No") for each in found)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "setting", "expected"), [(4096, "", True), (4096, "0", False), (2**16, "", False)])
def test_short_launches_overlap_and_keep_the_order_of_the_stream(device, monkeypatch, rows, setting, expected):
    monkeypatch.setenv("TRITON_HOP_DEPENDENT_LAUNCH", setting)

    def f(x):
        for step in range(40):  # each overwrites the memory that the one before it is reading
            x = norm(x.view(-1, 128)).view(128, -1).T.contiguous() if step % 8 == 0 else norm(x.view(-1, 128))
        return x

    x = random(device, rows, 128)
    compiled = torch.compile(f, fullgraph=True, mode="reduce-overhead")
    with verdicts() as found:
        for _ in range(20):
            assert torch.equal(compiled(x), f(x))
    assert ("Launched as a programmatic dependent launch" in found) == expected


class Program(torch.nn.Module):
    forward = staticmethod(program)


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_package(device, gpu, tmp_path, dynamic):
    example = random(device, 24, 40), random(device, 40)
    shapes = ({0: torch.export.Dim("rows", min=2, max=1024)}, None) if dynamic else None
    exported = torch.export.export(Program(), example, dynamic_shapes=shapes)

    def results(name, options):
        path = str(tmp_path / f"{name}.pt2")
        torch._inductor.aoti_compile_and_package(exported, package_path=path, inductor_configs=dict(options))
        loaded = torch._inductor.aoti_load_package(path)
        return [loaded(example[0][:rows], example[1]) for rows in ((24, 16, 5) if dynamic else (24,))]

    with verdicts() as found:
        actual = results("fused", {})
    assert_same_bits(actual, results("unfused", OFF))
    assert sum(each.startswith("Fused") for each in found) >= 2, found


_IN_A_NEW_PROCESS = """
import logging, sys, torch, torch_triton_hop
from fusing import norm
torch_triton_hop.install()
logging.getLogger("torch_triton_hop").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("torch_triton_hop").setLevel(logging.INFO)
x = torch.arange(160.0, device=sys.argv[1]).view(4, 40)
assert torch.equal(torch.compile(lambda x: norm(x) * 2)(x), norm(x) * 2)
print("hits", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.long
def test_a_new_process_makes_the_wrapper_from_cached_code(device, tmp_path):
    first, second = (run_python("-c", _IN_A_NEW_PROCESS, device, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in "12")
    assert "hits 0" in first and "hits 1" in second and "Fused mul after `out`" in second


def test_a_kernels_annotations_and_defaults_stay(device):
    @triton.jit(do_not_specialize=["n"])
    def kernel(x, out, n: tl.int64, scale: tl.float64 = 0.1, num_stages: tl.constexpr = 3):
        i = tl.arange(0, 32)
        tl.store(out + i, tl.load(x + i) * scale + n * 2**31 + num_stages)

    def f(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, 1, num_stages=2)
        return -out

    assert fused(f, (random(device, 32, dtype=torch.float64),)) == ["neg after `out`"]


@pytest.mark.gpu
def test_a_kernel_without_fma_takes_no_sum(device):
    kernel = triton.jit(triple)

    def f(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, out, 32, 32, enable_fp_fusion=False)
        return out * x + 1

    assert "enable_fp_fusion" in refusal(f, (random(device, 32, dtype=torch.float32),))
