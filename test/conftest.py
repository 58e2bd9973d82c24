import hypothesis
import pytest
import torch
import torch._inductor.config

import torch_triton_hop as tth

hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

collect_ignore = ["triton_3_2"]  # .ci/run gives it an environment of its own

HAS_TMA = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)

torch._inductor.config.compile_threads = 1  # the tests run in parallel already


def pytest_addoption(parser):
    parser.addoption("--long-hunt", action="store_true", help="generate 5,000 kernels and 1,000 programs")


def pytest_generate_tests(metafunc):
    """A long hunt runs as ten parts with different seeds, so that it spreads over the workers."""
    if "part" in metafunc.fixturenames:
        long_hunt = metafunc.config.getoption("--long-hunt")
        metafunc.parametrize(("long_hunt", "part"), [(long_hunt, part) for part in range(10 if long_hunt else 1)])


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_TMA:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper or later NVIDIA GPU"))


@pytest.fixture(autouse=True)
def plugin():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with tth.install():
        yield


@pytest.fixture
def legacy_tma():
    with tth.enable_legacy_tma():
        yield


@pytest.fixture
def device():
    """The GPU if there is one. Without one, eager launches run in the interpreter too."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["eager", "aot_eager", "inductor"])
def backend(request):
    return request.param


@pytest.fixture(params=["aot_eager", "inductor"])
def functional_backend(request):
    return request.param
