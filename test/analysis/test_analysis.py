"""`analyze`: sound, precise, and conservative with a reason."""

import pytest
import torch
import triton
import triton.language as tl
from support import double_kernel, load_source, numbers, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses, op_effects, origins
from torch_triton_hop.compat.triton_compiler import Specialization

pytestmark = pytest.mark.usefixtures("plugin")


HELPERS = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def move(src, dst):
    tl.store(dst, tl.load(src))

@triton.jit(noinline=True)
def clear(dst):
    tl.store(dst, 0)

@triton.jit
def both(x, y):
    return x + 1, y + 1

@triton.jit
def at(offset, address):
    return (offset + address).to(tl.pointer_type(tl.int64))

@triton.jit
def keep_first(x, y):
    return x

@triton.jit
def kernel(a, b, c, n, OFF: tl.constexpr = False):
    i = tl.arange(0, 8)
"""
POINTER = ".to(tl.pointer_type(tl.int64))"
DESCRIPTOR = "tl.make_tensor_descriptor(b, [64, 8], [8, 1], [{}, 8])"
BLOCK = "tl.zeros([8, 8], tl.int64)"
ASSEMBLY = 'tl.inline_asm_elementwise("", "=l,l", [{}], tl.int64, is_pure={}, pack=1)'

# body: (reads, writes, unknown writes)
BODIES = {
    "tl.store(c + tl.load(a + i), tl.load(b + i))": ("ab", "c", False),
    "move(a, b); tl.load(both(c, b)[0])": ("ac", "b", False),
    "move(a, b); move(a, c)": ("a", "bc", False),
    "x, y = both(a, b); u, v = both(b, c); tl.store(x, tl.load(v))": ("c", "a", False),
    "clear(b)": ("", "b", False),
    "pair = (a, (b, c)); tl.store(pair[1][0], 1)": ("", "b", False),
    "if OFF:\n        tl.store(a, 1)": ("", "", False),
    "if n > 3:\n        tl.store(a, 1)": ("", "a", False),
    "for _ in range(n):\n        tl.store(a, 1); a, b = b, a": ("", "ab", False),
    "for _ in range(n):\n        tl.store(a, tl.load(b)); a += 1; b += 1": ("b", "a", False),
    "while tl.load(c) > 0:\n        a, b = b, a\n    tl.store(a, 1)": ("c", "ab", False),
    "tl.store(tl.where(tl.load(c + i) > 0, a + i, b + i), 1)": ("c", "ab", False),
    "tl.atomic_cas(a, tl.load(c), tl.load(c)); tl.atomic_max(b, 1)": ("abc", "ab", False),
    f"tl.store((b.to(tl.int64) + tl.load(a)){POINTER}, 1)": ("a", "b", False),
    "tl.store(at(tl.load(a), b.to(tl.int64)), 1); tl.load(at(c.to(tl.int64), n))": ("ac", "b", False),
    "tl.store(a + (b.to(tl.int64) - a.to(tl.int64)) // 8, 1)": ("", "ab", False),
    "if a.to(tl.int64) % 16 == 0:\n        tl.store(b, 1)": ("", "b", False),
    f"tl.store(tl.load(a){POINTER}, 1)": ("a", "", True),
    f"tl.store(b, tl.load(tl.load(a){POINTER}))": ("a", "b", False),
    f"tl.store(n.to(tl.int64){POINTER}, 1)": ("", "", True),
    f"tl.store(tl.where(n > 0, b.to(tl.int64), tl.load(a)){POINTER}, 1)": ("a", "b", True),
    f"tl.store(tl.load(a, n > 0, b.to(tl.int64)){POINTER}, 1)": ("a", "b", True),
    f"tl.store(tl.reduce((b + i).to(tl.int64), 0, keep_first){POINTER}, 1)": ("", "b", True),
    f"tl.store(a + i, tl.sum({DESCRIPTOR.format(8)}.load([0, 0]), 0))": ("b", "a", False),
    f"{DESCRIPTOR.format(8)}.store([tl.load(a).to(tl.int32), 0], {BLOCK})": ("a", "b", False),
    f"b = b.to(tl.pointer_type(tl.int32)); {DESCRIPTOR.format(1)}.scatter({BLOCK}.to(tl.int32), i, 0)": (
        "",
        "b",
        False,
    ),
    f"tl.store(b, {ASSEMBLY.format('tl.load(a)', True)})": ("a", "b", False),
    ASSEMBLY.format("b.to(tl.int64)", False): ("b", "b", False),
    ASSEMBLY.format("tl.load(a)", False): ("a", "", True),
    "tl.store(b, libdevice.j0(tl.load(a).to(tl.float32)))": ("a", "b", False),
    "tl.device_print('', tl.load(a)); tl.debug_barrier(); tl.assume(n > 0)": ("a", "", False),
    "x = tl.load(a + i); tl.store(b + i, tl.sort(tl.gather(tl.cumsum(x), i, 0)))": ("a", "b", False),
}


def summary(analysis):
    return "".join(sorted(analysis.reads)), "".join(sorted(analysis.writes)), analysis.unknown_writes


def analyze_body(body, folder):
    return tth.analyze(load_source(f"{HELPERS}    {body}\n", folder).kernel, *[torch.int64] * 3, 5)


@pytest.mark.parametrize("body", BODIES, ids=lambda body: " ".join(body.split())[:60])
def test_reads_and_writes(body, tmp_path):
    assert summary(analyze_body(body, tmp_path)) == BODIES[body]


def test_reasons_cite_the_kernels_lines(tmp_path):
    folder = tmp_path / 'a "folder" é'
    folder.mkdir()
    analysis = analyze_body(f"move(a, b)\n    tl.store(tl.load(c){POINTER}, b.to(tl.int64))", folder)
    (file,) = folder.glob("*.py")
    helper, last = 8, HELPERS.count("\n") + 2
    store = f"tl.store(tl.load(c){POINTER}, b.to(tl.int64))"
    assert set(analysis.reasons) == {
        f"`a` may be read by tt.load at {file}:{helper}: tl.store(dst, tl.load(src))",
        f"`b` may be written by tt.store at {file}:{helper}: tl.store(dst, tl.load(src))",
        f"`c` may be read by tt.load at {file}:{last}: {store}",
        f"`b` may be stored as an address by tt.store at {file}:{last}: {store}",
        f"an address of unknown origin may be written by tt.store at {file}:{last}: {store}",
    }


def test_unknown_operation_may_write_what_reaches_it(monkeypatch, tmp_path):
    monkeypatch.delitem(op_effects.MEMORY, "tt.load")
    analysis = analyze_body("tl.load(b + 7)", tmp_path)
    assert summary(analysis) == ("b", "b", False)
    assert any("written by tt.load" in reason for reason in analysis.reasons)


def test_host_descriptors_and_tuples():
    @triton.jit
    def kernel(source, one, pair, total):
        tl.store(pair[2], tl.sum(source.load([0, 0])) + tl.load(pair[1]) + one)
        total.atomic_add([0], tl.full([16], 1, tl.float32))

    x = torch.zeros(16, 16)
    source, total = TensorDescriptor.from_tensor(x, [16, 16]), TensorDescriptor.from_tensor(x[0], [16])
    analysis = tth.analyze(kernel, source, 1, (None, x, x), total)
    assert (analysis.reads, analysis.writes) == ({"source", "pair", "total"}, {"pair", "total"})
    assert tth.analyze(tile_kernel, dst=source, src=source).writes == {"dst"}


def test_every_config_counts_and_hooks_touch_nothing():
    def hook(arguments):
        arguments["a"].zero_()
        arguments["tile"].block_shape = [16]

    configs = [triton.Config({"WHICH": which}, pre_hook=hook) for which in (0, 1, 2)]

    @triton.autotune(configs, key=[])
    @triton.heuristics({"LAST": lambda arguments: arguments["WHICH"] == 1})
    @triton.jit
    def kernel(a, b, c, tile, WHICH: tl.constexpr, LAST: tl.constexpr):
        tl.static_assert(WHICH < 2)
        tl.store(b if LAST else a, tl.sum(tile.load([0])))

    x = torch.ones(16)
    tile = TensorDescriptor.from_tensor(x, [1])
    assert tth.analyze(kernel, x, x, x, tile).writes == {"a", "b"}
    assert (x.sum().item(), tile.block_shape) == (16, [1])


def test_kernel_that_does_not_compile_raises_tritons_error(tmp_path):
    with pytest.raises(triton.CompilationError):
        analyze_body("tl.store(a + tl.arange(0, 3), 0)", tmp_path)


def test_holds_for_every_class_of_a_symbolic_integer(device, functional_backend):
    @triton.jit
    def kernel(narrow, wide, n):
        if (n + tl.zeros([], tl.int32)).dtype == tl.int64:
            tl.store(wide, 1)
        else:
            tl.store(narrow, 1)

    def fn(x, n):
        narrow, wide = x * 0, x * 0 + 5
        kernel[(1,)](narrow, wide, n)
        return narrow * 10 + wide

    compiled, x = torch.compile(fn, backend=functional_backend, dynamic=True, fullgraph=True), numbers(device, 1)
    assert [compiled(x, n).item() for n in (7, 2**40)] == [15, 1]


def test_runs_once_for_each_specialization(device, monkeypatch):
    generated, generate = [], Specialization.generate_ttir
    monkeypatch.setattr(accesses, "_cache", type(accesses._cache)())
    monkeypatch.setattr(Specialization, "generate_ttir", lambda self: generated.append(self) or generate(self))

    def fn(x):
        for n in 20, 21, 22, 32:
            double_kernel[(1,)](x, x, n, BLOCK=64)
        double_kernel[(1,)](x, x, 20, BLOCK=32)

    torch.compile(fn, fullgraph=True)(numbers(device, 64))
    assert len(generated) == 2


def test_work_grows_linearly(monkeypatch, tmp_path):
    """Counts steps, not time. Each address of an unrolled binary search depends on the last by several routes."""
    steps, union = [], origins.Origins.__or__
    monkeypatch.setattr(origins.Origins, "__or__", lambda *pair: steps.append(None) or union(*pair))
    counts = []
    for length in 20, 200:
        step = "a = tl.where(tl.load(a + 1) > 0, both(a, b)[0], a)"
        steps.clear()
        analyze_body(f"for _ in range(n):\n        for _ in tl.static_range({length}):\n            {step}", tmp_path)
        counts.append(len(steps))
    assert 5 * counts[0] < counts[1] < 11 * counts[0]
