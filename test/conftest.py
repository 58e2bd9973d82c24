import functools
import gc
import json
import re
import uuid

import hypothesis
import mock_gpu
import mock_triton
import pytest
import torch
import torch._inductor.config
import triton
from torch._inductor import compile_fx
from triton.compiler import CompiledKernel

import torch_triton_hop as tth
from torch_triton_hop.analysis import accesses
from torch_triton_hop.caches import binaries, timings
from torch_triton_hop.caches.store import Store
from torch_triton_hop.capture.guards import input_memory
from torch_triton_hop.parallel.pool import Pool
from torch_triton_hop.sticky import building
from torch_triton_hop.utils import patching

hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

collect_ignore = ["analysis/triton_3_2"]  # .ci/run gives it an environment of its own

HAS_TMA = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)

if torch.cuda.is_available():
    triton.runtime.driver.active.get_current_target()  # it keeps torch.cuda's functions, which some tests replace

torch._inductor.config.compile_threads = 1  # the tests run in parallel already
torch._inductor.config.aot_inductor.compile_wrapper_opt_level = "O0"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, and not only the quick set")
    parser.addoption("--rest", action="store_true", help="leave out the quick set, which has run already")
    parser.addoption("--long-fuzz", action="store_true", help="generate 5,000 kernels and 1,000 programs")


def pytest_generate_tests(metafunc):
    """A long hunt runs as ten parts with different seeds, so that it spreads over the workers."""
    if "part" in metafunc.fixturenames:
        long_fuzz = metafunc.config.getoption("--long-fuzz")
        metafunc.parametrize(("long_fuzz", "part"), [(long_fuzz, part) for part in range(10 if long_fuzz else 1)])


def quick_set(items):
    """The first case of each test that takes no more than a few seconds."""
    first_cases = {}
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("long")):
            first_cases.setdefault(item.nodeid.partition("[")[0], item)
    return list(first_cases.values())


def pytest_collection_modifyitems(config, items):
    is_chosen = config.option.all or config.option.file_or_dir or config.option.keyword or config.option.markexpr
    if config.option.rest or not is_chosen:
        quick = set(quick_set(items))
        left_out = quick if config.option.rest else set(items) - quick
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_TMA:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper or later NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that the imports have made


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def plugin():
    """The plugin is installed, and Dynamo has compiled nothing yet."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with tth.install():
        accesses.disk = None  # some tests count analyses, and some plant faults in them
        yield


@pytest.fixture
def legacy_tma():
    with tth.enable_legacy_tma():
        yield


@pytest.fixture
def device():
    """The GPU if there is one. Without one, eager launches run in the interpreter too."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """Inductor copies misaligned inputs only on a GPU. Where there is none, it is told to do so on the CPU."""
    if device == "cpu":
        monkeypatch.setattr(input_memory, "_ALIGNED_DEVICES", ("cpu",))
        for name in ("get_input_idxs_to_check", "should_assume_input_aligned"):
            monkeypatch.setattr(compile_fx, name, taking_all_for_gpus(getattr(compile_fx, name)))


def taking_all_for_gpus(original):
    def call(*args):
        with (
            patching.replace(compile_fx, "is_gpu", bool),
            patching.replace(torch._inductor.utils, "is_gpu", bool),
        ):
            return original(*args)

    return call


@pytest.fixture(scope="session")
def mock_library(tmp_path_factory):
    return mock_gpu.build_library(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(device, mock_library, monkeypatch):
    """Where there is no GPU, packages are built for CPU tensors and this mock."""
    return mock_gpu.MockGpu(mock_library, monkeypatch) if device == "cpu" else None


@pytest.fixture
def launches(device, mock_library, monkeypatch):
    """The names of the kernels that Triton itself launches. Where there is no GPU, it is given a mock.

    Kernels remember their GPU, so a test that uses this defines its own.
    """
    names, launcher_of = [], CompiledKernel.run.fget

    def counting(binary):
        launcher = launcher_of(binary)
        raises = isinstance(launcher, functools.partial)
        return launcher if raises else lambda *args: names.append(binary.name) or launcher(*args)

    mock = mock_triton.MockTriton(mock_library, monkeypatch) if device == "cpu" else None
    monkeypatch.setattr(CompiledKernel, "run", property(counting))
    yield names
    if mock is not None:
        mock.close()


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """With an empty Triton cache: for each binary that is made, "here" or "worker"."""
    made, submit = [], Pool.submit
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(binaries, "_store", Store(f"binaries/{uuid.uuid4()}"))  # a page of the docs loads binaries
    monkeypatch.setattr(Pool, "submit", lambda *args: made.append("worker") or submit(*args))

    def listen(*, cache_hit, src, **_):
        if not cache_hit and not src.name.startswith("triton_"):  # Inductor's own
            made.append("here")

    monkeypatch.setitem(vars(triton.knobs.compilation), "listener", listen)
    return made


@pytest.fixture(autouse=True)
def no_earlier_timings():
    """Equal autotuners of different tests, or of an earlier run, must not share them."""
    timings._store = Store(f"timings/{uuid.uuid4()}")


class Sticky:
    """A cache named "test" in a folder of its own. Each `wrap` starts afresh, as a new process would."""

    def __init__(self, directory, monkeypatch):
        self.directory, self.folder, self.builds = directory, directory / "test", 0
        self.set_mode = lambda mode: monkeypatch.setenv("TORCH_COMPILE_STICKY_CACHE", mode)
        build = building.build

        def counting(*args):
            self.builds += 1
            return build(*args)

        monkeypatch.setattr(building, "build", counting)

    def wrap(self, function, mode=None):
        if mode is not None:
            self.set_mode(mode)
        return tth.sticky_cache("test", self.directory)(function)

    def variants(self):
        return json.loads((self.folder / "manifest.json").read_text())["variants"]


@pytest.fixture
def sticky(tmp_path_factory, monkeypatch):
    return Sticky(tmp_path_factory.mktemp("sticky"), monkeypatch)


@pytest.fixture
def package(gpu, tmp_path):
    def build(program, **configs):
        path = str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=configs)
        return torch._inductor.aoti_load_package(path)

    return build


@pytest.fixture
def refused(capfd):
    """AOTInductor's runner raises a message of its own; some versions only print the package's."""

    def check(pattern, call, *args):
        with pytest.raises(RuntimeError) as caught:
            call(*args)
        assert re.search(pattern, str(caught.value) + capfd.readouterr().err)

    return check


INDUCTOR = pytest.param("inductor", marks=pytest.mark.once)  # each graph takes a C++ build


@pytest.fixture(params=["eager", "aot_eager", INDUCTOR])
def backend(request):
    return request.param


@pytest.fixture(params=["aot_eager", INDUCTOR])
def functional_backend(request):
    return request.param
