"""What each release has stored still opens. store.py made these folders, under Python 3.11 with torch 2.11."""

import json
import shutil
from pathlib import Path

import batched_model
import pytest
import torch
from released_model import Model, gain_kernel
from support import observe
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
    program, x = torch.export.load(Path(__file__).with_name("description_2") / "batched.pt2"), torch.rand(3, 8)
    (text,) = (node.args[0] for node in program.graph.nodes if isinstance(node.target, LaunchOperator))
    assert json.loads(text)["version"] == 2
    torch.testing.assert_close(program.module()(x), torch.stack([*map(batched_model.shifted, x)]))
    with pytest.raises(ValueError, match="a negative input"):
        program.module()(x - 1)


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
