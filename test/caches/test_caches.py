"""What a new process finds of an earlier one's work, and what it must not."""

import functools
import json
import sys
from types import ModuleType

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, run_python

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses
from torch_triton_hop.caches import store
from torch_triton_hop.description import constants, kernel_id
from torch_triton_hop.runtime import tuning

pytestmark = pytest.mark.usefixtures("plugin")


PROGRAMS = """
import torch, triton, triton.language as tl

GAIN = tl.constexpr({n})
WITH_PLUGIN = ["unchanged", "kernel", "helper", "constant", "configs", "{first}"]
WITHOUT_PLUGIN = ["{second}"]

def launching(kernel):
    return lambda x: [kernel[(1,)](x), x][1]

def tuned(*values):
    configs = [triton.Config(dict(VALUE=value)) for value in values]
    timings = iter(range(9, 0, -1))
    return triton.autotune(configs, [], do_bench=lambda run, quantiles: [run(), next(timings)][1:])

@triton.jit
def innermost(): return {n}
@triton.jit
def inner(): return innermost()

@tuned(6, 7)
@triton.jit
def same(x, VALUE: tl.constexpr): tl.store(x, VALUE)
@triton.jit
def edited(x): tl.store(x, {n})
@triton.jit
def calling(x): tl.store(x, inner())
@triton.jit
def reading(x): tl.store(x, GAIN)
@tuned(1, {n})
@triton.jit
def choosing(x, VALUE: tl.constexpr): tl.store(x, VALUE)

unchanged, kernel, helper, constant, configs = map(launching, (same, edited, calling, reading, choosing))
def product(x): return x @ x
def sum_and_product(x): return torch.addmm(x, x, x)
"""


@pytest.mark.once
@pytest.mark.long
def test_new_processes_reuse_all_that_has_not_changed(device, tmp_path):
    def run(action, cache, **fields):
        (tmp_path / "programs.py").write_text(PROGRAMS.format(**fields))
        folders = {f"{name}_CACHE_DIR": str(tmp_path / cache / name) for name in ("TORCHINDUCTOR", "TRITON")}
        variables = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", **folders}
        printed = run_python(
            ROOT / "test/common/cached_program.py", tmp_path, action, PYTHONDONTWRITEBYTECODE="1", **variables
        )
        return {name: tuple(each.values()) for name, each in json.loads(printed).items()}

    def missed(n):
        edits = dict.fromkeys(["kernel", "helper", "constant"], (n, 0, ["ttir"]))
        return {**edits, "configs": (n, 0, ["ttir", "tuning"]), "product": (1, 0, []), "sum_and_product": (2, 0, [])}

    original = {"n": 2, "first": "product", "second": "sum_and_product"}
    cold = run("save", "a", **original)
    assert cold == {"unchanged": (7, 0, ["ttir", "tuning"]), **missed(2)}
    assert run("load", "b", **original) == {name: (result, 2, []) for name, (result, *_) in cold.items()}
    # The last two have changed sides: what was compiled with the plugin is now compiled without, and the reverse.
    edited = run("-", "a", n=3, first="sum_and_product", second="product")
    assert edited == {"unchanged": (7, 2, []), **missed(3)}


@pytest.fixture
def analyses(monkeypatch, tmp_path):
    """Analyzes as a new process would, and says whether that took TTIR."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    tth.uninstall()
    tth.install()  # the tests' own install keeps no analyses
    made, analyze = [], accesses._analyze
    monkeypatch.setattr(accesses, "_analyze", lambda *args: made.append(1) or analyze(*args))

    def run(kernel, *args):
        accesses._cache.clear()
        made.clear()
        return tth.analyze(kernel, *args), bool(made)

    return run


@triton.jit
def copy_kernel(src, dst):
    tl.store(dst, tl.load(src))


DAMAGES = {
    "cut": lambda text: text[:-9],
    "empty": lambda text: "",
    "other JSON": lambda text: "[1]",
    "altered": lambda text: text.replace("dst", "src"),
    "later format": lambda text: text.replace('"version": 1', '"version": 2'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(analyses, tmp_path, damage):
    first, _ = analyses(copy_kernel, torch.int8, torch.int8)
    (entry,) = (tmp_path / "cache").rglob("*.json")
    entry.write_text(DAMAGES[damage](entry.read_text()))
    assert [analyses(copy_kernel, torch.int8, torch.int8) for _ in range(2)] == [(first, True), (first, False)]


OTHER_VERSIONS = {
    "plugin": (store, "_source_hash", lambda: "other"),
    "torch": (torch, "__version__", "2.99"),
    "Triton": (triton, "__version__", "3.99"),
    "Triton's build": (store, "_triton_build", lambda: "other"),
    "caches are off": (store, "caches_are_off", lambda: True),
}


@pytest.mark.parametrize("other", OTHER_VERSIONS)
def test_entries_of_other_versions_are_ignored(analyses, monkeypatch, other):
    assert [analyses(copy_kernel, torch.int8, torch.int8)[1] for _ in range(2)] == [True, False]
    monkeypatch.setattr(*OTHER_VERSIONS[other])
    assert analyses(copy_kernel, torch.int8, torch.int8)[1]


def test_a_folder_that_cannot_be_written(analyses, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert analyses(copy_kernel, torch.int8, torch.int8)[0].writes == {"dst"}


def test_reasons_cite_the_lines_of_today(analyses, tmp_path):
    kernel = "import triton, triton.language as tl\n@triton.jit\ndef kernel(x): helper(x)\n"
    for gap in (0, 5):
        (tmp_path / "k.py").write_text(source := kernel + "\n" * gap + "@triton.jit\ndef helper(x): tl.store(x, 1)\n")
        exec(compile(source, tmp_path / "k.py", "exec"), names := {"__name__": "k"})
        assert f"k.py:{5 + gap}" in analyses(names["kernel"], torch.int8)[0].reasons[0]


HIDDEN = """
import dataclasses, enum, sys, types, triton, triton.language as tl
settings = sys.modules["hidden_settings"] = types.ModuleType("hidden_settings")
settings.FIRST = {first}
class Mode(enum.Enum):
    ONLY = 0
    FIRST = property(lambda self: {first})
@dataclasses.dataclass(frozen=True)
class Record:
    FIRST = {first}
@triton.constexpr_function
def by_name(): return getattr(settings, "FIRST")
@triton.constexpr_function
def imported():
    import hidden_settings
    return hidden_settings.FIRST
@triton.jit
def kernel(a, b, F: tl.constexpr):
    if {question}:
        tl.store(a, 1)
    else:
        tl.store(b, 1)
"""
QUESTIONS = [("F.FIRST", each) for each in ("Mode.ONLY", "Record()", "Record")] + [
    ("by_name()", "0"),
    ("imported()", "0"),
]


@pytest.mark.parametrize(("question", "argument"), QUESTIONS)
def test_an_edit_that_the_kernels_source_does_not_show(analyses, tmp_path, monkeypatch, question, argument):
    for first, written in (True, "a"), (False, "b"):
        (tmp_path / "k.py").write_text(source := HIDDEN.format(first=first, question=question))
        exec(compile(source, tmp_path / "k.py", "exec"), names := vars(sys.modules.setdefault("k", ModuleType("k"))))
        monkeypatch.setattr(constants, "_classes", {})
        assert analyses(names["kernel"], torch.int8, torch.int8, eval(argument, names))[0].writes == {written}


@pytest.fixture
def tune(device, monkeypatch):
    """Tunes as a new process would. Returns the result, and the number of benchmarks."""
    monkeypatch.setattr(tuning, "can_time", lambda device: True)
    monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: "CPU", raising=False)
    monkeypatch.setattr("torch_triton_hop.runtime.no_gpu.has_driver", lambda: True)

    def run(*, again=False, step=1, n=2, registers=64, **options):
        @triton.jit
        def kernel(x, n, STEP: tl.constexpr, VALUE: tl.constexpr):
            tl.store(x, tl.load(x) + VALUE * STEP)

        def bench(launch, quantiles):
            timed.append(launch())
            return [-len(timed)]

        kernel_id._tuners.clear()
        torch._dynamo.reset()
        timed, configs = [], [triton.Config({"VALUE": value}, pre_hook=lambda arguments: None) for value in (1, 2, 3)]
        below = triton.heuristics({"maxnreg": lambda arguments: registers})
        tuned = triton.autotune(configs, ["n"], do_bench=functools.partial(bench), **options)(below(kernel))
        compiled = torch.compile(lambda x: tuned[(1,)](x, n, step), backend="aot_eager", fullgraph=True)
        for _ in range(1 + again):
            tuned.cache.clear()
            compiled(x := torch.full([1], 10.0, device=device))
        return x.item(), len(timed)

    monkeypatch.setattr(kernel_id, "_tuners", {})
    return run


def test_timings_are_kept_for_the_same_benchmark_key_only(tune, device, monkeypatch):
    assert [tune(), tune(), tune(again=True), tune(reset_to_zero=["x"])] == [(13, 3), (13, 0), (13, 3), (3, 0)]
    assert [tune(n=3), tune(step=2), tune(registers=128)] == [(13, 3), (16, 3), (13, 3)]
    assert tune(prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[:2]}) == (12, 2)
    with torch._inductor.config.patch(autotune_local_cache=False):
        assert tune() == (13, 3)
    monkeypatch.setattr(torch.get_device_module(device), "get_device_name", lambda device: "another GPU")
    assert tune() == (13, 3)


SETTINGS = ModuleType("settings")
SETTINGS.GAIN = tl.constexpr(2)


def test_pytorch_can_export_tritons_cache_after_a_config_has_failed(launches, compilations, device):
    """As `torch.compiler.precompile.capture` does. It refuses an entry that Triton would not have left."""
    runtime_cache = pytest.importorskip("torch.compiler._triton_runtime_cache")

    @triton.autotune([triton.Config({"VALUE": value}) for value in (1, 2)], [])
    @triton.jit
    def kernel(x, VALUE: tl.constexpr):
        tl.static_assert(VALUE == 1)
        tl.store(x, SETTINGS.GAIN)

    kernel[(1,)](torch.zeros(1, device=device))
    assert b"kernel.cubin" in runtime_cache.export_runtime_cache()
