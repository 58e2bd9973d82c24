import functools
import importlib.metadata
import inspect
import pkgutil
import re
import runpy
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, Recorder, double, double_kernel, numbers, run_python
from triton.runtime import Autotuner, Heuristics, JITFunction

import torch_triton_hop as tth
from torch_triton_hop.compat import features, hooks, patches, private
from torch_triton_hop.errors import MissingHookError, UnsupportedLaunchError
from torch_triton_hop.utils.patching import replace

pytestmark = pytest.mark.usefixtures("plugin")


def patched_attributes():
    """What each owner itself holds, so that a staticmethod or an inherited attribute would show."""
    found = []
    for patch in (*patches.SUPPORT, *patches.CAPTURE):
        module, _, path = patch.target.partition(":")
        owner, _, name = path.rpartition(".")
        found.append(vars(pkgutil.resolve_name(f"{module}:{owner}")).get(name))
    return found


def test_import_is_light():
    code = "import sys, torch_triton_hop; print([m for m in ('torch', 'triton') if m in sys.modules])"
    assert run_python("-c", code).strip() == "[]"


def test_analysis_imports_no_torch():
    code = "import sys, torch_triton_hop as tth; tth.analyze; print('torch' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


@pytest.mark.long
def test_public_names_can_first_be_used_in_compiled_code():
    code = (
        "import torch, torch_triton_hop as tth; tth.install(); "
        "describe = lambda x: (x + 1, tth.create_1d_tma_descriptor(x.data_ptr(), 64, 32, 4).shape); "
        "print(torch.compile(describe, backend='eager', fullgraph=True)(torch.ones(64))[1])"
    )
    assert run_python("-c", code).strip() == "[64]"


def test_every_public_name_exists():
    assert all(getattr(tth, name) for name in tth.__all__)
    with pytest.raises(AttributeError):
        tth.no_such_name  # noqa: B018


def test_install_is_idempotent_and_uninstall_restores_everything():
    tth.uninstall()
    before = patched_attributes()
    tth.install()
    installed = patched_attributes()
    assert installed != before
    tth.install()
    assert patched_attributes() == installed
    tth.uninstall()
    tth.uninstall()
    assert patched_attributes() == before


def test_with_block_undoes_only_its_own_install():
    installed = patched_attributes()
    with tth.install():
        pass
    assert patched_attributes() == installed
    tth.uninstall()
    before = patched_attributes()
    with pytest.raises(KeyError), tth.install():
        raise KeyError
    assert patched_attributes() == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("torch._dynamo.symbolic_convert:InstructionTranslatorBase", "inline_user_function_return"),
        ("triton.runtime.jit:JITFunction", "_pack_args"),
    ],
)
def test_missing_hook_is_named_and_nothing_changes(monkeypatch, owner, name):
    tth.uninstall()
    before = patched_attributes()
    with monkeypatch.context() as patch:
        patch.delattr(pkgutil.resolve_name(owner), name)
        with pytest.raises(MissingHookError, match=name):
            tth.install()
    assert patched_attributes() == before


def test_failure_half_way_through_changes_nothing(monkeypatch):
    tth.uninstall()
    before = patched_attributes()
    monkeypatch.setattr("torch_triton_hop.inductor.cache_key.patch_cache_key", lambda original: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tth.install()
    assert patched_attributes() == before


@pytest.mark.long
def test_a_missing_import_is_named():
    code = (
        "import triton.runtime.jit as jit, torch_triton_hop as tth; del jit.create_function_from_signature\n"
        "try: tth.install()\n"
        "except tth.TritonHopError as error: print(type(error).__name__, error)"
    )
    assert re.match("MissingHookError .*triton_compiler.py.*create_function_from_signature", run_python("-c", code))


def test_without_triton_install_says_how_to_get_it(monkeypatch):
    tth.uninstall()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(MissingHookError, match=r"\[triton\]"):
        tth.install()


def test_every_private_name_exists():
    assert [name for name in private.NAMES if not hasattr(private, name)] == []


def test_lint_finds_a_private_name_outside_its_adapters(tmp_path):
    misplaced = runpy.run_path(str(ROOT / "scripts/check_private_names.py"))["misplaced"]
    (tmp_path / "inductor").mkdir()
    (tmp_path / "inductor/a.py").write_text("from torch._inductor import ir\nf(torch._dynamo.reset)\nimport triton._C")
    assert [each.split("`")[1] for each in misplaced(tmp_path)] == ["torch._dynamo.reset", "triton._C"]


def test_no_feature_is_off_in_a_supported_torch():
    assert hooks.check_features() == []


def test_a_patch_applies_only_to_its_versions(monkeypatch):
    old, new = (patches.Patch("target", "wrapper", "why", **{field: "2.14"}) for field in ("fixed_in", "added_in"))
    for version, is_needed in {
        "2.13.0+cu130": True,
        "2.14.0a0+git1": True,
        "2.14.0+cpu": False,
        "3.0.0": False,
    }.items():
        monkeypatch.setattr(torch, "__version__", version)
        assert (hooks.is_needed(old), hooks.is_needed(new)) == (is_needed, not is_needed)


class Doubling(torch.nn.Module):
    def forward(self, x):
        return double(x)


def in_ddp(x):
    active = replace(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", Doubling())
    with active, torch._dynamo.config.patch(optimize_ddp=False):
        torch.compile(Doubling(), backend="eager")(x)


def under_compiled_autograd(x):
    methods = {"forward": staticmethod(lambda _, x: x + 1), "backward": staticmethod(lambda _, grad: double(grad))}
    result = type("Custom", (torch.autograd.Function,), methods).apply(x.requires_grad_())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward(x.detach())


USES = {
    features.COMPILED_AUTOGRAD: under_compiled_autograd,
    features.CONTROL_FLOW: torch.compile(lambda x: torch.cond(x[0] > 0, double, torch.sin, (x,)), backend="eager"),
    features.CUDA_GRAPHS: torch.compile(Doubling(), mode="reduce-overhead"),
    features.DDP: in_ddp,
    features.EXPORT: lambda x: torch.export.export(Doubling(), (x,)),
    features.INDUCTOR: torch.compile(Doubling()),
    features.PACKAGES: lambda x: torch._inductor.aoti_compile_and_package(torch.export.export(Doubling(), (x,))),
    features.TRACE_THROUGH: lambda x: tth.install(trace_through=["fla"]),
    features.TRAINING: lambda x: torch.compile(Doubling(), backend="eager")(x.requires_grad_()),
}


@pytest.mark.parametrize("feature", USES, ids=lambda feature: feature.name)
def test_a_missing_target_turns_off_only_its_feature(monkeypatch, device, feature):
    tth.uninstall()
    monkeypatch.setattr(patches, "CAPTURE", (*patches.CAPTURE, patches.Patch("torch:gone", "plugin:wrap", "", feature)))
    with tth.install(), torch._inductor.config.patch(force_disable_caches=True):
        x = numbers(device, 64)
        assert torch.equal(torch.compile(double, backend="aot_eager", fullgraph=True)(x), x * 2)
        with pytest.raises(Exception, match=rf"For {re.escape(feature.name)}, torch_triton_hop needs torch\.gone"):
            USES[feature](x)


def test_a_graph_from_before_install_is_not_reused(device):
    recorder = Recorder("eager")
    compiled = torch.compile(lambda x: x + 1, backend=recorder)
    compiled(numbers(device, 4))
    tth.uninstall()
    compiled(numbers(device, 4))
    tth.install()
    compiled(numbers(device, 4))
    assert recorder.graphs == 3


@pytest.mark.long
def test_what_dynamo_has_cached_before_install_is_not_used():
    """It keeps a handler for each builtin and operator that it has traced."""
    code = """
import torch, torch_triton_hop as tth
from support import double
torch.compile(lambda x: x + min(len(x), 3) * (len(x) == 3), backend="eager", dynamic=True)(torch.ones(5))
tth.install()
model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: double(x) + (1 if len(x) == 1 else 2)})()
print(torch.export.export(model, (torch.ones(4),), dynamic_shapes=[{0: torch.export.Dim.AUTO}], strict=True).graph)
"""
    assert "assert_comparison" in run_python("-c", code)


def test_capture_works_again_after_reinstalling(device):
    tth.uninstall()
    x = numbers(device, 100)
    with tth.install():
        assert torch.equal(torch.compile(double, backend="aot_eager", fullgraph=True)(x), x * 2)


def test_legacy_names_are_opt_in_and_reversible():
    def names():
        return hasattr(tl, "_experimental_descriptor_load"), "triton.tools.experimental_descriptor" in sys.modules

    assert names() == (False, False)
    with tth.enable_legacy_tma():
        with tth.enable_legacy_tma():
            from triton.tools.experimental_descriptor import create_2d_tma_descriptor
        assert names() == (True, True)
        assert create_2d_tma_descriptor is tth.create_2d_tma_descriptor
    assert names() == (False, False)


class Tuned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        configs = [triton.Config({"BLOCK": size}) for size in (128, 256)]
        self.kernel = triton.autotune(configs, [])(triton.heuristics({})(double_kernel))

    def forward(self, x):
        self.kernel[(1,)](x, out := torch.zeros_like(x), 100)
        return out


def locking(run):
    lock = threading.RLock()

    @functools.wraps(run)
    def locked(self, *args, **kwargs):
        with lock:
            return run(self, *args, **kwargs)

    return locked


def shortening(run):
    def shortened(self, src, dst, n, **kwargs):
        return run(self, src, dst, min(n, 50), **kwargs)

    return shortened


@pytest.mark.parametrize("installed_first", [True, False])
@pytest.mark.parametrize(("owner", "wrapper"), [(Autotuner, locking), (JITFunction, locking), (Autotuner, shortening)])
def test_a_library_may_wrap_tritons_run(monkeypatch, device, owner, wrapper, installed_first):
    tth.uninstall()
    monkeypatch.setattr(owner, "run", tritons := owner.run)
    if installed_first:
        tth.install()
    owner.run = theirs = wrapper(owner.run)
    tth.install()
    fn, x, recorder = Tuned(), numbers(device, 100), Recorder("eager")
    assert torch.equal(torch.compile(fn, backend=recorder, fullgraph=True)(x), fn(x))
    assert len(recorder.launches) == 1
    tth.uninstall()
    assert owner.run is theirs and inspect.getclosurevars(theirs).nonlocals["run"] is tritons


@pytest.mark.parametrize("owner", [JITFunction, Heuristics])
def test_a_wrapper_that_a_graph_would_skip_breaks_the_graph(monkeypatch, device, owner):
    tth.uninstall()
    monkeypatch.setattr(owner, "run", owner.run)
    tth.install()
    owner.run = shortening(owner.run)
    x = torch.ones(100, device=device)
    with pytest.raises(UnsupportedLaunchError, match="test_install"):
        torch.compile(Tuned(), backend="eager", fullgraph=True)(x)
    assert torch.compile(Tuned(), backend="eager")(x).sum() == 100
    tth.uninstall()


def test_export_refuses_to_skip_a_wrapper(monkeypatch, device):
    tth.uninstall()
    monkeypatch.setattr(Autotuner, "run", shortening(Autotuner.run))
    with tth.install(), pytest.raises(UnsupportedLaunchError, match="before that module is imported"):
        torch.export.export(Tuned(), (numbers(device, 100),), strict=False)


def test_the_version_is_that_of_the_distribution():
    assert tth.__version__ == importlib.metadata.version("torch_triton_hop")
