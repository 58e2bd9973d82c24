"""`warmup`, `precompile`, the workers, and how many binaries get compiled."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from support import double_kernel, load_source, numbers, tile_kernel
from torch._inductor import config as inductor_config
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompilationError
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.cache import FileCacheManager
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.analysis.accesses import target_for
from torch_triton_hop.compat.triton_compiler import specialize
from torch_triton_hop.errors import NotAKernelError, UnknownTargetError, WorkerError
from torch_triton_hop.parallel import compiler, pool
from torch_triton_hop.runtime import tuning

pytestmark = pytest.mark.usefixtures("plugin")


POINTERS = torch.float32, torch.float32


def fresh(kernel, **options):
    return triton.jit(kernel.fn, **options)


@pytest.fixture
def workers():
    with inductor_config.patch(compile_threads=2):
        yield
    compiler._shared_pool().close()
    compiler._forget_workers()


@triton.jit
def store_kernel(out, number):
    tl.store(out, number)


@triton.jit
def limited_kernel(src, dst, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 128)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, i < n) * 2, i < n)


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": each}) for each in blocks], ["n"], **options)(fresh(limited_kernel))


def doubles(kernel, x, **kwargs):
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out := torch.empty_like(x), x.numel(), **kwargs)
    return out


WAYS = {
    "fast_launch": lambda kernel: lambda out, number: tth.fast_launch(kernel)[(1,)](out, number),
    "compiled": lambda kernel: torch.compile(lambda out, number: kernel[(1,)](out, number), fullgraph=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("numbers", "options", "expected"),
    [([5] * 10, {}, 1), ([1, 2, 4, 8, 16, 32], {}, 3), ([1, 2, 4, 8, 16, 32], {"do_not_specialize": ["number"]}, 1)],
    ids=["equal", "ints", "do_not_specialize"],
)
def test_how_many_binaries_launches_need(device, launches, compilations, workers, way, numbers, options, expected):
    @triton.jit(**options)
    def kernel(out, number):
        tl.store(out, number)

    launch, out = WAYS[way](kernel), torch.zeros(1, device=device)
    for number in numbers:
        launch(out, number)
        assert out.item() == number
    assert (len(compilations), len(kernel.device_caches[0][0])) == (expected, expected)


def test_after_warmup_a_launch_compiles_nothing(device, launches, compilations):
    @triton.jit
    def kernel(out, pair, DTYPE: tl.constexpr, scale):
        tl.store(out, (tl.load(pair[0]) + pair[1]).to(DTYPE) * tl.load(scale))

    (binary,) = tth.warmup(
        kernel, torch.float16, (tl.float32, 3), tl.float16, scale=torch.int32, grid=(1,), num_warps=2
    )
    assert (compilations, launches) == (["here"], [])
    out, x = torch.zeros(1, dtype=torch.float16, device=device), torch.ones(1, device=device)
    assert kernel[(1,)](out, (x, 5), tl.float16, scale=x.int(), num_warps=2) is binary
    assert (compilations, out.item()) == (["here"], 6)


def test_warmup_takes_the_configs_that_survive_in_parallel(device, launches, compilations, workers):
    prune = {"early_config_prune": lambda configs, named, grid, warmup: configs[1:]}
    kernel = tth.fast_launch(tuned(16, 32, 64, 256, prune_configs_by=prune))
    assert [each.src.constants for each in tth.warmup(kernel, *POINTERS, 100)] == [{(3,): 32}, {(3,): 64}]
    x = numbers(device, 100)
    assert (torch.equal(doubles(kernel, x), x * 2), compilations) == (True, ["worker"] * 2)


def test_warmup_runs_hooks_on_stand_ins(device, launches, compilations):
    def hook(arguments):
        arguments["src"].block_shape = [arguments["ROWS"], 32]
        arguments["out"].zero_()

    @triton.autotune([triton.Config({"ROWS": rows}, pre_hook=hook) for rows in (8, 16)], [])
    @triton.jit
    def kernel(src, out, ROWS: tl.constexpr):
        tl.store(out, tl.sum(src.load([0, 0])))

    described, out = TensorDescriptor.from_tensor(numbers(device, 16, 32), [1, 1]), torch.ones(2, device=device)
    for placeholder in (out[1:], torch.float32):
        tth.warmup(kernel, described, placeholder)
    assert (out.tolist(), described.block_shape, len(compilations)) == ([1, 1], [1, 1], 4)
    kernel[(1,)](described, out[1:])
    assert len(compilations) == 4


def test_a_dtype_has_no_size_to_offer():
    kernel = triton.heuristics({"BLOCK": lambda arguments: arguments["src"].shape[0]})(fresh(double_kernel))
    with pytest.raises(AttributeError, match=r"(?s)no `shape`.*test_precompiling.*meta"):
        tth.warmup(kernel, *POINTERS, 32)
    assert tth.warmup(kernel, torch.empty(32, device="meta"), torch.float32, 32)[0].src.constants == {(3,): 32}


@gluon.jit
def gluon_kernel(out):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(out + gl.arange(0, 128, layout), 1.0)


def test_workers_make_the_binaries_that_this_process_would(compilations, monkeypatch, tmp_path):
    factor = tl.constexpr(3)

    @triton.jit
    def closure(a, b, c):
        c.store([0, 0], tl.dot(a.load([0, 0]), b.load([0, 0])).to(tl.float16) * factor)

    described = TensorDescriptor.from_tensor(torch.empty(64, 64, dtype=torch.float16, device="meta"), [64, 64])
    wanted = [(closure, [described] * 3), (tuned(32, 256), (*POINTERS, 7), {}), (gluon_kernel, POINTERS[:1])] * 2
    binaries = tth.precompile(iter(wanted), workers=2, target="sm_90")
    assert (compilations, {each.metadata.target.arch for each in binaries}) == (["worker"] * 3, {90})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "other"))
    monkeypatch.setattr("torch_triton_hop.parallel.api.start", lambda *args: None)
    for kernel in closure, wanted[1][0].fn, gluon_kernel:
        kernel.device_caches.clear()
    own = tth.precompile(wanted, target="sm_90")
    assert compilations[3:] == ["here"] * 3
    assert [(each.kernel, each.metadata) for each in own] == [(each.kernel, each.metadata) for each in binaries]


def test_after_precompile_a_launch_compiles_nothing(device, launches, compilations, capsys):
    tth.precompile([(fresh(double_kernel), (*POINTERS, n), {"BLOCK": 64}) for n in (7, 64)], workers=1)
    for n in (100, 128):
        x = numbers(device, n)
        assert torch.equal(doubles(fresh(double_kernel), x, BLOCK=64), x * 2)
    assert (compilations, capsys.readouterr().err) == (["worker"] * 2, "")


def test_another_vendor_and_the_progress_bar(compilations, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    binaries = tth.precompile([(store_kernel, (torch.float32, n)) for n in (1, 2)], workers=1, target="gfx942")
    assert ["hsaco" in each.asm for each in binaries] == [True, True]
    assert [line[-4:].strip() for line in capsys.readouterr().err.split("\r")[1:]] == ["0/2", "1/2", "2/2"]


def test_mistakes_are_named():
    with pytest.raises(UnknownTargetError, match="hopper"):
        tth.precompile([], target="hopper")
    for wrong in ([store_kernel], [(store_kernel, torch.float32, 3)], [(print, ())]):
        with pytest.raises(NotAKernelError, match="precompile"):
            tth.precompile(wrong)
    with pytest.raises(ValueError, match="at least one worker"):
        tth.precompile([], workers=0)
    with pytest.raises(CompilationError, match="power of 2"):
        tth.precompile([(double_kernel, (*POINTERS, 7, 48))])
    assert tth.precompile([]) == []


DYING = "import os, sys; print('triton_hop is ready', flush=True); sys.stdin.buffer.read(1); os.kill(os.getpid(), 9)"


def test_a_worker_that_dies_gives_an_error(device, launches, compilations, workers, monkeypatch):
    monkeypatch.setattr(pool, "_START", DYING)
    with pytest.raises(WorkerError, match="compiling `store_kernel` was killed"):
        tth.precompile([(store_kernel, (torch.float32, n)) for n in (1, 2, 16)], workers=2)

    @triton.jit
    def kernel(out):
        tl.store(out, 3)

    compiled, out = torch.compile(lambda out: kernel[(1,)](out), fullgraph=True), torch.zeros(1, device=device)
    with pytest.raises(WorkerError, match="compiling `kernel` was killed"):
        compiled(out)
    compiled(out)
    assert out.item() == 3


def test_if_no_worker_starts_this_process_compiles(compilations, workers, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.warns(UserWarning, match="did not start"):
        assert len(tth.warmup(tuned(32, 64), *POINTERS, 100)) == 2
    with pytest.raises(WorkerError, match="did not start"):
        tth.precompile([(store_kernel, (torch.float32, 1))])


def test_idle_workers_leave_and_others_come(compilations, workers, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.01)
    for size in (100, 128):
        tth.warmup(tuned(32, 64), *POINTERS, size)
        for thread in list(compiler._shared_pool()._threads):
            thread.join()
    assert compilations == ["worker"] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_its_parents_workers(device, compilations, workers, monkeypatch):
    monkeypatch.setattr(pool, "_START", "import time; time.sleep(100)")
    monkeypatch.setattr(compiler, "wait_for", lambda entry: None)
    tth.warmup(tuned(32, 64), *POINTERS, 100)
    assert len(compiler._pending) == 2
    if (child := os.fork()) == 0:
        os._exit(len(compiler._pending))
    assert os.waitpid(child, 0)[1] == 0


def test_a_graphs_kernels_and_configs_are_compiled_by_workers(device, launches, compilations, workers, monkeypatch):
    monkeypatch.setattr(tuning, "can_time", lambda device: True)
    monkeypatch.setattr(tuning, "target_for", lambda device: triton.runtime.driver.active.get_current_target())
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "CPU", raising=False)
    plain, tiles = fresh(double_kernel), fresh(tile_kernel)
    whole, pruned = tuned(32, 64), tuned(8, 16, 128, prune_configs_by={"early_config_prune": lambda c, n, **_: c[1:]})

    @torch.compile(fullgraph=True, dynamic=True)
    def fn(x):
        y = doubles(pruned, doubles(whole, doubles(plain, x[1:], BLOCK=64))).view(4, 8)
        tiles[(1, 1)](*(TensorDescriptor.from_tensor(each, [4, 8]) for each in (y, y)))
        return y

    x = numbers(device, 33)
    for _ in range(2):
        assert torch.equal(fn(x).flatten(), x[1:] * 16)
    assert compilations == ["worker"] * 6


def cached_files(folder, suffix):
    return [path for path in folder.rglob(f"*{suffix}") if path.name.startswith(("store_kernel", "__grp__store"))]


DAMAGES = {
    "cut binary": (".cubin", lambda data: data[:-8]),
    "altered binary": (".cubin", lambda data: data[:512].ljust(len(data), b"\0")),
    "altered records": (".json", lambda data: data.replace(b'"num_warps": 4', b'"num_warps": 8')),
    "garbled records": (".json", lambda data: data[:20]),
    "garbled text": (".ptx", lambda data: b"\xff" + data),
    "missing binary": (".cubin", None),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_binary_is_rebuilt(device, launches, compilations, tmp_path, damage):
    out, (suffix, change) = torch.zeros(1, device=device), DAMAGES[damage]
    fresh(store_kernel)[(1,)](out, 2)
    for path in cached_files(tmp_path, suffix):
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    for number in (3, 4):
        fresh(store_kernel)[(1,)](out, number)
    assert (out.item(), compilations) == (4, ["here"] * 2)


EDITED = """
import dataclasses, types, triton, triton.language as tl
settings = types.ModuleType("settings")
settings.GAIN = tl.constexpr({n})
operation = [tl.exp, tl.log][{n} - 2]
@triton.jit
def helper(): return {n}.
@triton.jit
def reading(): return settings.GAIN * 1.
@dataclasses.dataclass(frozen=True)
class Record:
    function: object = None
    GAIN = _GAIN = {n}
@dataclasses.dataclass(frozen=True)
class Callable:
    def __call__(self): return {n}
@dataclasses.dataclass(frozen=True)
class Kind{n}:
    pass
settings.KIND, settings.TABLE = Kind{n}(), dict(a=helper)
module = [tl.math, tl.extra.libdevice][{n} - 2]
@triton.constexpr_function
def private(record): return record._GAIN
@triton.constexpr_function
def called(function): return function()
@triton.constexpr_function
def kind(): return int(type(settings.KIND).__name__[-1])
@triton.constexpr_function
def looked_up(): return settings.TABLE["a"]
@triton.jit
def kernel(out, F: tl.constexpr): tl.store(out, {use})
argument = {argument}
"""
MISSED_BY_TRITON = {
    "a module's constant": ("settings.GAIN", "None"),
    "the same in a helper that is passed": ("F()", "reading"),
    "a helper in a tuple": ("F[0]()", "(helper,)"),
    "a helper in a record": ("F.function()", "Record(helper)"),
    "a class's constant": ("F.GAIN", "Record()"),
    "a class's private constant": ("private(F)", "Record()"),
    "a special method": ("called(F)", "Callable()"),
    "an object's class": ("kind()", "None"),
    "a helper in a dict": ("looked_up()()", "None"),
    "another name for a module": ("module.sqrt(tl.load(out)) + module.exp(tl.load(out))", "None"),
    "another name for a builtin": ("operation(tl.load(out))", "None"),
}


@pytest.mark.parametrize("edit", MISSED_BY_TRITON)
def test_an_edit_that_tritons_key_misses(launches, compilations, tmp_path, edit):
    (use, argument), binaries = MISSED_BY_TRITON[edit], []
    for n in (2, 2, 3):
        module = load_source(EDITED.format(n=n, use=use, argument=argument), tmp_path)
        binaries.append(module.kernel.run(torch.ones(1), module.argument, grid=None, warmup=True).kernel)
    assert (binaries[0] == binaries[1] != binaries[2], compilations) == (True, ["here"] * 2)


@pytest.mark.parametrize(("use", "expected"), [("settings.GAIN", 2), ("helper()", 1)])
def test_what_triton_made_alone_is_trusted_as_far_as_its_key_goes(
    device, launches, compilations, tmp_path, use, expected
):
    source = EDITED.format(n=2, use=use, argument=None)
    alone = specialize(
        load_source(source, tmp_path).kernel, (torch.ones(1), None), {}, target_for(torch.device(device))
    )
    triton.compile(alone.source, alone.target, vars(alone.options))
    for _ in range(2):
        load_source(source, tmp_path).kernel[(1,)](torch.ones(1, device=device), None)
    assert len(compilations) == expected


def test_a_binary_in_memory_is_not_stored_for_an_edited_kernel(device, launches, compilations, tmp_path):
    module = load_source(EDITED.format(n=2, use="settings.GAIN", argument=None), tmp_path)
    (old,) = tth.warmup(module.kernel, torch.float32, None)
    module.settings.GAIN = tl.constexpr(3)
    tth.warmup(module.kernel, torch.float32, None)
    assert tth.warmup(fresh(module.kernel), torch.float32, None)[0].kernel != old.kernel


def test_a_stale_binary_in_a_cache_that_cannot_be_written(compilations, monkeypatch, tmp_path):
    def binary(n):
        return tth.warmup(load_source(EDITED.format(n=n, use="settings.GAIN", argument=0), tmp_path).kernel, tl.int8, 0)

    def put(manager, *args, original=FileCacheManager.put, **kwargs):
        if manager.cache_dir.startswith(str(tmp_path)):
            raise PermissionError
        return original(manager, *args, **kwargs)

    (old,) = binary(2)
    monkeypatch.setattr(FileCacheManager, "put", put)
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda binary: None)
    assert [binary(n)[0].kernel == old.kernel for n in (2, 3)] == [True, False]


def test_what_triton_compiles_in_threads_gets_a_checksum(device, launches, compilations, tmp_path):
    for _ in range(2):
        kernel = load_source(EDITED.format(n=2, use="settings.GAIN", argument=0), tmp_path).kernel
        with ThreadPoolExecutor(1) as threads, triton.AsyncCompileMode(threads):
            kernel.warmup(torch.float32, 0, grid=(1,))
    assert compilations == ["here"]


def plain_python():
    pass


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_kernel_that_triton_cannot_hash_raises_as_in_eager(device, launches, workers, fullgraph):
    @triton.jit
    def kernel(out, NEVER: tl.constexpr):
        if NEVER:
            plain_python()
        tl.store(out, 2)

    with pytest.raises(RuntimeError, match="Unsupported function referenced"):
        torch.compile(lambda out: kernel[(1,)](out, False), fullgraph=fullgraph)(torch.zeros(1, device=device))
    assert kernel.hash is None  # not Triton's placeholder, under which any source would find the same binary


@pytest.mark.parametrize("in_workers", [True, False])
def test_a_kernel_that_asks_for_its_target_is_told_the_named_one(compilations, monkeypatch, in_workers):
    @triton.jit
    def kernel(out):
        tl.store(out, 1089 if tl.target_info.cuda_capability_geq(8, 9) else 1080)

    monkeypatch.setattr(compiler, "_is_patched", lambda target: not in_workers)
    for arch in (80, 89):
        assert f"{1000 + arch} : i32" in tth.precompile([(kernel, [torch.int32])], target=f"sm_{arch}")[0].asm["ttir"]
    assert compilations == ["worker" if in_workers else "here"] * 2


def test_a_patched_compiler_works_in_its_own_process(compilations, monkeypatch):
    make_ptx = CUDABackend.make_ptx
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *args: make_ptx(*args) + "// patched\n")
    assert "patched" in tth.precompile([(fresh(store_kernel), (torch.float32, 2))])[0].asm["ptx"]


def test_binaries_are_found_after_inductor_has_moved_tritons_cache(
    device, launches, compilations, monkeypatch, tmp_path
):
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    tth.warmup(fresh(store_kernel), torch.float32, 2)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "inductor/triton/0"))
    fresh(store_kernel)[(1,)](torch.zeros(1, device=device), 2)
    assert compilations == ["here"]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "the user's choice"))
    fresh(store_kernel)[(1,)](torch.zeros(1, device=device), 2)
    assert compilations == ["here"] * 2
