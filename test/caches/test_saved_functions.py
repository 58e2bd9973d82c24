"""`caching_precompile`, `aot_compile` and `standalone_compile` in a new process, and the cache key of a `triton_op`."""

import functools
import json
import sys
import uuid

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, double, load_source, run_python
from torch._dynamo.utils import counters
from torch._inductor import CompiledArtifact, standalone_compile
from torch.library import triton_op, wrap_triton
from triton.runtime import driver

from torch_triton_hop.caches.code_hash import CodeHash
from torch_triton_hop.errors import KernelChangedError, UnsafeGradientError

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.mark.long
def test_a_new_process_loads_what_is_unchanged_and_nothing_else(tmp_path):
    def run(mode, edited):
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / f"{mode}{edited}"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        output = run_python(ROOT / "test/common/saved_program.py", mode, tmp_path, EDITED=edited, **variables)
        return json.loads(output.splitlines()[-1])

    saved = run("save", "0")
    cache, ahead = (functools.partial(dict.fromkeys, saved[each]) for each in ("cache", "ahead"))
    assert saved == {"cache": cache("compiled"), "ahead": ahead("loaded"), "standalone": "loaded"}
    assert run("load", "0") == {**saved, "cache": cache("loaded"), "assigned": "compiled"}
    assert run("load", "1") == {
        "cache": cache("compiled"),
        "ahead": ahead("refused"),
        "standalone": "KernelChangedError",
    }


def test_guards_on_the_driver_can_be_saved(launches, device, tmp_path):
    def function(x):
        return x[: driver.active.get_current_target().warp_size + driver.active.get_current_device()]

    def keep(guards):
        return [each.guard_type not in ("ID_MATCH", "CLOSURE_MATCH", "CLASS_MATCH", "MODULE_MATCH") for each in guards]

    x = torch.zeros(99, device=device)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, fullgraph=True, options={"guard_filter_fn": keep})
        compiled.aot_compile(((x,), {})).save_compiled_function(tmp_path / "saved")
        with (tmp_path / "saved").open("rb") as file:
            assert torch.compiler.load_compiled_function(file, f_globals=globals())(x).shape == function(x).shape


SETTINGS = {"scale": 2}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return double(grad.contiguous()) * SETTINGS["scale"] / triton.cdiv(4, 2)


def scale(x):
    return Scale.apply(x)


@pytest.mark.once
def test_a_backward_that_reads_globals_loads_without_them_and_is_checked(device, tmp_path, monkeypatch):
    x = torch.ones(8, device=device, requires_grad=True)
    with (
        torch._dynamo.config.patch(enable_aot_compile=True),
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
    ):
        torch.compile(scale, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(tmp_path / "saved")
        with (tmp_path / "saved").open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    assert torch.autograd.grad(loaded(x).sum(), x)[0].tolist() == [2] * 8
    loss = loaded(x).sum()
    monkeypatch.setitem(SETTINGS, "scale", 3)
    with pytest.raises(UnsafeGradientError):
        loss.backward()


@triton.jit
def times(x, out, K: tl.constexpr):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * K)


def launch(x, factor):
    out = torch.empty_like(x)
    wrap_triton(times)[(1,)](x, out, K=factor)
    return out


@pytest.mark.parametrize("has_own_fake", [False, True])
@pytest.mark.once
def test_a_triton_op_is_never_stale_and_inductors_cache_serves_it(device, tmp_path, monkeypatch, has_own_fake):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    setting = tmp_path / "factor"

    @triton_op(f"cached_{uuid.uuid4().hex}::op", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return launch(x, int(setting.read_text()))

    if has_own_fake:
        op.register_fake(lambda x: torch.empty_like(x))
    counters.clear()
    for factor in (2, 3, 2):
        setting.write_text(str(factor))
        torch._dynamo.reset()
        assert torch.compile(lambda x: op(x), fullgraph=True)(torch.ones(8, device=device))[0] == factor
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@triton.jit
def plus(x, out, K: tl.constexpr):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) + K)


CHOSEN = [times]


def launch_chosen(x):
    CHOSEN[0][(1,)](x, out := torch.empty_like(x), K=3)
    return out


@pytest.mark.once
@pytest.mark.parametrize("module", ["this", "another"])
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile_notices_that_a_global_names_another_kernel(device, tmp_path, module):
    caller = load_source(f"from {__name__} import launch_chosen\ndef call(x):\n    return launch_chosen(x)\n", tmp_path)
    x, function = torch.ones(8, device=device), launch_chosen if module == "this" else caller.call
    torch.compile(function, fullgraph=True).aot_compile(((x,), {})).save_compiled_function(tmp_path / "saved")
    with (tmp_path / "saved").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    assert loaded(x)[0] == 3
    CHOSEN[0] = plus
    try:
        with pytest.raises(RuntimeError, match=r"CHOSEN.* is the Triton kernel that was traced"):
            loaded(x)
    finally:
        CHOSEN[0] = times
    assert loaded(x)[0] == 3


FACTOR = 2


def hook(arguments):
    arguments["out"].fill_(FACTOR)


HOOKED = triton.autotune([triton.Config({"K": 2}, num_warps=each, pre_hook=hook) for each in (1, 2)], [])(times)


@triton_op("saved_functions::by_factor", mutates_args=())
def by_factor(x: torch.Tensor) -> torch.Tensor:
    return launch(x, FACTOR)


def launch_hooked(x):
    HOOKED[(1,)](x, out := torch.empty_like(x))
    return out


@pytest.mark.once
@pytest.mark.parametrize("function", [lambda x: by_factor(x), launch_hooked], ids=["op", "hook"])
def test_a_standalone_artifact_notices_an_edit(device, tmp_path, monkeypatch, function):
    def save(graph, inputs):
        standalone_compile(graph, inputs, dynamic_shapes="from_graph").save(path=path)
        return graph

    x, path = torch.ones(8, device=device), str(tmp_path / "saved")
    for factor in (3, 4):
        torch._dynamo.reset()
        torch.compile(function, backend=save, fullgraph=True)(x)
        assert torch.equal(CompiledArtifact.load(path=path)(x)[0], function(x))
        monkeypatch.setitem(globals(), "FACTOR", factor)
        with pytest.raises(KernelChangedError, match=r"(?s)has changed since.*test_saved_functions.py:\d+"):
            CompiledArtifact.load(path=path)(x)


SOURCES = {
    "a lambda": "FACTOR = {}\nTABLE = {{\n    'a': lambda: FACTOR,\n}}\ndef body():\n    return TABLE['a']()\n",
    "an import": "FACTOR = {}\ndef body():\n    from edited import FACTOR\n    return FACTOR\n",
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_hash_of_a_saved_function_follows(kind, tmp_path, monkeypatch):
    digests = []
    for factor in (2, 3, 2):
        monkeypatch.setitem(sys.modules, "edited", module := load_source(SOURCES[kind].format(factor), tmp_path))
        digests.append(CodeHash(module.body).identity)
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize("read", ["os.environ.get('SOME_FACTOR')", "os.getenv(NAME)"])
def test_the_hash_has_the_environment_variables_that_the_code_names(read, tmp_path, monkeypatch):
    module = load_source(f"import os\nNAME = 'SOME_FACTOR'\ndef body():\n    return {read}\n", tmp_path)
    digests = []
    for value in "232":
        monkeypatch.setenv("SOME_FACTOR", value)
        digests.append(CodeHash(module.body).identity)
    assert digests[0] == digests[2] != digests[1]


def test_code_that_reads_a_file_is_never_current(tmp_path):
    def body():
        return int((tmp_path / "factor").read_text())

    assert CodeHash(body).identity != CodeHash(body).identity


def test_a_hash_that_cannot_be_finished_equals_no_other():
    cyclic = []
    cyclic.append(cyclic)
    assert CodeHash(cyclic).identity != CodeHash(cyclic).identity
