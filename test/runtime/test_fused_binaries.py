"""What is read from the two Hopper binaries of a fusion, which need no GPU to build, and what the clock decides."""

import contextlib
import dataclasses
import re
import types

import pytest
import torch
import triton
import triton.language as tl
from fusing import fuse, random
from fusion_pairs import kernels as pair_kernels
from fusion_pairs import launches
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.inductor.fusion import search
from torch_triton_hop.runtime.fusion import call_site, choice, kernels
from torch_triton_hop.runtime.fusion import verdict as checks
from torch_triton_hop.runtime.fusion.rounding import why_rounded_differently
from torch_triton_hop.runtime.fusion.verdict import Binaries, check_source

pytestmark = pytest.mark.usefixtures("plugin")

SHARED_BYTES = 232448


@pytest.fixture
def trial(monkeypatch):
    """Compiles a function on CPU tensors, and gives the launch in numbers, its fusion and its binaries."""

    def run(function, *inputs):
        found = []

        def record(launch, fusion, contest):
            found.append((choice._as_numbers(launch, fusion), fusion))
            raise KeyboardInterrupt  # interpreting it would take long

        monkeypatch.setattr(call_site, "why_not_fused", record)
        monkeypatch.setattr(search, "has_gpu", lambda: False)
        with pytest.raises(KeyboardInterrupt):
            torch.compile(function, fullgraph=True, dynamic=False)(*inputs)
        return *found[0], Binaries.of(*found[0], HOPPER)

    return run


@triton.jit
def norm_kernel(x, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row)))


def norm(x):
    out = torch.empty_like(x)
    norm_kernel[(x.shape[0],)](x, out, x.shape[1], num_warps=8)
    return out


def quantized(x, row):
    return (norm(x).float() * row).clamp(-448, 448).to(torch.float8_e4m3fn)


def accesses(binary):
    return set(re.findall(r"(?:ld|st)\.global\S*", binary.asm["ptx"]))


def test_a_narrow_result_keeps_the_layout_and_the_vectors(trial):
    *_, binaries = trial(quantized, random("cpu", 4, 4096), random("cpu", 4096))
    assert binaries.why_unfit(SHARED_BYTES) is None
    assert accesses(binaries.fused) == {"ld.global.v4.b32", "st.global.v2.b32"}


def test_a_layout_that_changes_a_sum_is_refused(trial, monkeypatch):
    monkeypatch.setattr(kernels, "VECTOR_BYTES", 32)
    monkeypatch.setattr(kernels, "_wrapper", kernels._wrapper.__wrapped__)
    *_, binaries = trial(quantized, random("cpu", 4, 4096), random("cpu", 4096))
    assert "own sums" in binaries.why_unfit(SHARED_BYTES)


@triton.jit
def multiply_add_kernel(x, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i) * 3 + 1)


def test_a_product_that_no_longer_joins_its_sum_is_refused(trial):
    def f(x):
        out = torch.empty_like(x)
        multiply_add_kernel[(1,)](x, out)
        return out * 5 + 7

    *_, binaries = trial(f, random("cpu", 1024, dtype=torch.float32))
    plain, fused = binaries.plain.asm, binaries.fused.asm
    assert not why_rounded_differently(plain, fused)
    assert not why_rounded_differently(
        {key: plain[key].replace("test_fused_", "elsewhere_") for key in ("ttgir", "ptx")}, fused
    )
    assert "own sums" in why_rounded_differently(
        plain, {**fused, "ttgir": fused["ttgir"].replace("arith.mulf", "ttg.convert_layout", 1)}
    )


@triton.jit
def divide_add_kernel(x, y, out, n, IS_LATE: tl.constexpr):
    i = tl.arange(0, 512)
    term = 0.0 if IS_LATE else tl.load(y + i, i < n)
    quotient = tl.load(x + i) / tl.load(x + 512 + i)
    tl.store(out + i, quotient + (tl.load(y + i, i < n) if IS_LATE else term))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_prologue_may_not_come_between_a_quotient_and_its_sum(trial, is_late):
    """On a Hopper the two are one FMA only if the assembler can have the other term in time."""

    def f(x, y):
        out = torch.empty_like(y)
        divide_add_kernel[(1,)](x, y * 3, out, 496, is_late)
        return out

    *_, binaries = trial(f, random("cpu", 1024, dtype=torch.float32), random("cpu", 512, dtype=torch.float32))
    assert bool(why_rounded_differently(binaries.plain.asm, binaries.fused.asm)) == is_late


@triton.jit
def product_kernel(x, out, ROWS: tl.constexpr):
    i = tl.arange(0, 1024)
    for row in range(ROWS):
        tl.store(out + row * 1024 + i, tl.load(x + i) * tl.load(x + 1024 + i))


def product(x, rows=1, programs=1):
    out = x.new_empty(rows, 1024)
    product_kernel[(programs,)](x, out, rows)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_fma_joins_the_kernel_and_a_rule(trial, dtype):
    *_, binaries = trial(lambda x, y: product(x) + y, random("cpu", 2048, dtype=dtype), random("cpu", 1, dtype=dtype))
    assert "xor" in binaries.fused.asm["ptx"] and "fma." not in binaries.fused.asm["ptx"].replace("fma.rn.bf16x2", "")


@pytest.mark.parametrize(
    ("function", "doubt"),
    [
        (lambda x: product(x * 3), None),
        (lambda x: product(x * 3, programs=8), "several times"),
        (lambda x: product(x, rows=8) * 3, None),
        (lambda x: product(x, rows=8) / x[0], "few programs"),
    ],
    ids=["once", "in each program", "cheap in a loop", "costly in a loop"],
)
def test_what_may_be_slower_is_doubtful(trial, function, doubt):
    launch, fusion, binaries = trial(function, random("cpu", 2048))
    found = binaries.why_doubtful(launch, fusion, SHARED_BYTES)
    assert found is None if doubt is None else doubt in found


@triton.jit
def matmul_kernel(a, b, c, K):
    for tile in tl.range(tl.program_id(0), 4, 2, flatten=True):
        total = tl.zeros((128, 256), tl.float32)
        for step in range(tl.cdiv(K, 64)):
            total = tl.dot(a.load([tile * 128, step * 64]), b.load([0, step * 64]).T, total)
        c.store([tile * 128, 0], total.to(c.dtype))


def matmul(a, b):
    c = a.new_empty(512, 256)
    described = (TensorDescriptor.from_tensor(*each) for each in ((a, [128, 64]), (b, [256, 64]), (c, [128, 256])))
    matmul_kernel[(2,)](*described, a.shape[1], num_warps=8, num_stages=3)
    return c


@pytest.mark.long
@pytest.mark.parametrize(("shape", "reason"), [((256,), None), ((512, 256), "shared memory")])
def test_a_matmul_takes_a_bias_but_has_no_room_for_a_residual(trial, shape, reason):
    inputs = random("cpu", 512, 128), random("cpu", 256, 128), random("cpu", *shape)
    launch, fusion, binaries = trial(lambda a, b, other: matmul(a, b) + other, *inputs)
    found = binaries.why_unfit(SHARED_BYTES) or binaries.why_doubtful(launch, fusion, SHARED_BYTES)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(("term", "is_refused"), [((70, 48), True), ((48,), False)])
def test_a_change_of_layout_may_not_part_a_rules_product_from_its_sum(trial, term, is_refused):
    """The product is in the layout of the dot, and a whole tensor is loaded in another."""

    def f(a, b, column, other):
        c = torch.empty_like(a)
        launches.described_matmul(pair_kernels.descriptor_matmul, a, b, c)
        return c * column + other

    inputs = (random("cpu", *shape, dtype=torch.float32) for shape in ((70, 48), (48, 48), (70, 1), term))
    *_, binaries = trial(f, *inputs)
    assert ("fma.rn.f32" in binaries.fused.asm["ptx"]) != is_refused
    assert ("FMA" in (binaries.why_unfit(SHARED_BYTES) or "")) == is_refused


def test_a_dependent_launch_waits_before_it_touches_memory(trial):
    launch, fusion, _ = trial(lambda x, s: product(x) * s, random("cpu", 2048), random("cpu", 1))
    fusion = dataclasses.replace(fusion, overlaps=True)
    assert check_source(launch, fusion, HOPPER) is None
    assert "older" in check_source(launch, fusion, dataclasses.replace(HOPPER, arch=80))
    binary = Binaries.of(launch, fusion, HOPPER).fused
    steps = re.findall(r"griddepcontrol\.\w+|(?:ld|st)\.global", binary.asm["ptx"])
    assert binary.metadata.launch_pdl and steps[:2] == ["griddepcontrol.wait", "griddepcontrol.launch_dependents"]


@triton.jit
def copies_kernel(x, out, other):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i))
    tl.store(other + i, tl.load(x + i))


def copied_and_scaled(x):
    copies_kernel[(1024,)](x, out := torch.empty_like(x), other := torch.empty_like(x))
    return out * 3, other


@pytest.fixture
def judging(monkeypatch):
    """Decides about a launch on large CPU tensors as if they were a Hopper's. Gives the refusal, and what is stored."""
    found, stored = [], {}

    def record(launch, fusion, contest):
        found.append((launch, fusion))
        raise KeyboardInterrupt

    monkeypatch.setattr(call_site, "why_not_fused", record)
    monkeypatch.setattr(search, "has_gpu", lambda: False)
    with pytest.raises(KeyboardInterrupt):
        torch.compile(copied_and_scaled, fullgraph=True)(random("cpu", 2**20))
    gpu = types.SimpleNamespace(name="H100", shared_memory_per_block_optin=SHARED_BYTES)
    monkeypatch.setattr(choice, "device_of", lambda launch: torch.device("cuda"))
    monkeypatch.setattr(choice, "target_for", lambda device: HOPPER)
    monkeypatch.setattr(choice, "keeps_timings", lambda: True)
    monkeypatch.setattr(choice, "_store", types.SimpleNamespace(get=stored.get, put=stored.__setitem__))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(choice, "_microseconds", lambda times: times)

    def judge(contest, change=lambda launch: launch):
        """As in a new process. Here a contest gives its times."""
        monkeypatch.setattr(choice, "_known", {})
        monkeypatch.setattr(checks, "_checked", {})
        return choice.why_not_fused(change(found[0][0]), found[0][1], contest), list(stored.values())

    return judge


def raising(error):
    def function(*args):
        raise error

    return function


def test_only_a_lasting_verdict_is_stored(judging, monkeypatch):
    slower, refusal = lambda: [[20.0] * 3, [10.0] * 3], "it is slower: 20.0 us against 10.0"
    assert judging(raising(torch.OutOfMemoryError())) == (None, [])
    assert judging(lambda: [[20.0, 30.0, 40.0], [10.0] * 3]) == (refusal, [])
    with pytest.raises(choice.NeedsTiming):
        judging(None)
    with torch.autograd.profiler.profile():
        assert judging(slower) == (refusal, [])
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_LAUNCH_BLOCKING", "1")
        assert judging(slower) == (refusal, [])
    with monkeypatch.context() as patch:
        patch.setattr(checks, "inlined_text", raising(OSError("No space left on device")))
        assert judging(slower) == ("the kernel does not compile with it (OSError: No space left on device)", [])
    assert judging(slower) == judging(None) == (refusal, [[refusal]])


def test_a_verdict_without_a_timing_does_not_serve_a_launch_that_can_be_timed(judging):
    assert judging(None, lambda launch: launch.with_operands({"x": launch.operands["other"]}))[0] is None
    with pytest.raises(choice.NeedsTiming):
        judging(None)


@pytest.mark.gpu
@pytest.mark.parametrize(("times", "verdict"), [([[10.0], [20.0]], "Fused"), ([[20.0], [10.0]], "it is slower")])
@pytest.mark.parametrize("graphs", [False, True])
def test_the_clock_decides_for_a_large_tensor(device, monkeypatch, times, verdict, graphs):
    contests, measure = [], choice._microseconds
    monkeypatch.setattr(choice, "_microseconds", lambda functions: contests.append(measure(functions)) or times)
    monkeypatch.setattr(choice, "_known", {})
    monkeypatch.setattr(choice, "_store", types.SimpleNamespace(get=lambda key: None, put=lambda key, value: None))
    inputs = random(device, 512, 4096), random(device, 4096)
    (found,) = fuse(quantized, inputs, repeats=4, options={"triton.cudagraphs": graphs})
    assert verdict in found and len(contests) == 1 and min(map(min, contests[0])) > 0


@pytest.mark.gpu
def test_it_is_fused_if_the_unfused_form_has_no_memory(device, monkeypatch):
    def refuse(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(call_site.FusedLaunch, "_allocate_raw", refuse)
    monkeypatch.setattr(choice, "_known", {})
    monkeypatch.setattr(choice, "_store", types.SimpleNamespace(get=lambda key: None, put=lambda key, value: None))
    (found,) = fuse(quantized, (random(device, 512, 4096), random(device, 4096)))
    assert found.startswith("Fused")


@pytest.mark.gpu
def test_a_kernel_that_updates_a_tensor_is_not_timed(device):
    @triton.jit
    def counting_kernel(x, out, again, counter):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(out + i, tl.load(x + i))
        tl.store(counter + i, tl.load(again + i) + 1)

    def f(x):
        out, counter = torch.empty_like(x), x.cumsum(0).round()
        counting_kernel[(1024,)](x, out, counter, counter)
        return out * 3, counter

    assert fuse(f, (torch.ones(2**20, device=device),)) == ["Fused mul after `out`"]
