"""What each release has stored still opens. store.py made these folders, under Python 3.11 with torch 2.11."""

import json
import shutil
import sys
from pathlib import Path

import batched_model
import decorated_model
import pooled_model
import pytest
import torch
from released_model import Model, gain_kernel
from support import observe, run_python
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

import torch_triton_hop as tth
from torch_triton_hop.caches import store
from torch_triton_hop.caches.binaries import Entry
from torch_triton_hop.compat.triton_compiler import specialize
from torch_triton_hop.ops.hop import LaunchOperator
from torch_triton_hop.sticky import runner
from torch_triton_hop.sticky.manifest import Manifest
from torch_triton_hop.sticky.variant import environment

pytestmark = pytest.mark.usefixtures("plugin")

LATER = Path(__file__).with_name("after_0b7b100")  # what the first release could not store


@pytest.fixture(params=["0b7b100"])
def release(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "release")


def assert_runs_the_model(run):
    torch.testing.assert_close(*(observe(each, lambda: [torch.arange(40.0)]) for each in (run, Model())))


@pytest.fixture(autouse=True)
def on_the_cpu(device):
    if device != "cpu":
        pytest.skip("the files are for CPU tensors, which Triton takes only where there is no GPU")


@pytest.mark.parametrize("name", ["program.pt2", "decomposed.pt2"])
def test_exported_program(release, name):
    module = torch.export.load(release / name).module()
    assert_runs_the_model(module)
    assert_runs_the_model(torch.compile(module, backend="aot_eager", fullgraph=True))


def test_exported_program_with_a_vmap_and_a_check():
    program, x = torch.export.load(LATER / "batched.pt2"), torch.rand(3, 8)
    (text,) = (node.args[0] for node in program.graph.nodes if isinstance(node.target, LaunchOperator))
    assert json.loads(text)["version"] == 2
    torch.testing.assert_close(program.module()(x), torch.stack([*map(batched_model.shifted, x)]))
    with pytest.raises(ValueError, match="a negative input"):
        program.module()(x - 1)


def test_exported_program_that_keeps_tensors_in_place():
    module = torch.export.load(LATER / "pooled.pt2").module()
    torch.testing.assert_close(*(observe(each, pooled_model.examples) for each in (module, pooled_model.Model())))


def test_repro_script(tmp_path):
    call = "print(Repro()(torch.ones(8))[0].sum().item())"
    script = f"import torch\nfrom torch import device\n{(LATER / 'repro.txt').read_text()}\n{call}"
    assert run_python("-c", script, cwd=tmp_path) == "36.0\n"


@pytest.fixture
def load_sticky(sticky, monkeypatch):
    """Only loads from a stored folder, whichever versions of torch and Triton have built it."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("a digest of bytecode holds for one version of Python")

    def load(folder, function):
        (variant,) = Manifest(folder).variants()
        monkeypatch.setattr("torch_triton_hop.sticky.variant.environment", lambda _: variant.environment)
        sticky.set_mode("runtime")
        return tth.sticky_cache(folder.name, folder.parent)(function)

    return load


def test_sticky_variant_with_a_counter_and_a_context_manager_as_decorator(release, load_sticky):
    cached, model = load_sticky(release / "decorated", decorated_model.Model.forward), decorated_model.Model()
    for model.calls in range(2):
        assert cached(model, torch.ones(1)) == 4


def test_sticky_variant_with_a_view_and_a_setting(load_sticky):
    functions = load_sticky(LATER / "sticky", pooled_model.view_and_setting), pooled_model.view_and_setting
    torch.testing.assert_close(*(observe(each, lambda: [torch.arange(8.0)]) for each in functions))


def test_sticky_folder(release, sticky):
    manifest = Manifest(release / "sticky")
    (variant,) = manifest.variants()
    run = runner.load(variant, manifest.read(variant.artifact))
    assert_runs_the_model(lambda x: run([x]))

    fits = variant.environment == environment(torch.device("cpu"))
    sticky.set_mode("auto")
    assert_runs_the_model(lambda x: tth.sticky_cache("sticky", release)(Model.forward)(Model(), x))
    assert (sticky.builds, variant in manifest.variants()) == (0 if fits else 1, True)


def test_cache_entry(release, monkeypatch):
    """Its name is a hash of the plugin's source among other things, so only its format can be put to the test."""
    (path,) = release.glob("triton_hop/analyses/*.json")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(release))
    monkeypatch.setattr(store.Store, "_name", lambda *_: str(path.relative_to(release)))
    accesses, _ = store.Store("analyses").get("")
    assert [each[:2] for each in accesses] == [["read", "x"], ["written", "x"]]


def test_sealed_binary(release, compilations):
    files = {name: bytes.fromhex(text) for name, text in json.loads((release / "binary.json").read_text()).items()}
    entry = Entry.of(specialize(gain_kernel, (torch.ones(1),), {}, GPUTarget("cuda", 90, 32)))
    assert not entry.make_ready()
    manager = get_cache_manager(entry._under_tritons_key.hash)
    manager.put_group(entry.name, {name: manager.put(data, name) for name, data in files.items()})
    assert entry.make_ready() and entry._files() == files
