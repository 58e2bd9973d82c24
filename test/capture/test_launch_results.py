"""Code that uses the compiled kernel which a launch returns."""

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, double_kernel, numbers
from triton.compiler.compiler import CompiledKernel

from torch_triton_hop.capture.dynamo import launch_result
from torch_triton_hop.errors import UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture(autouse=True)
def as_on_a_gpu(device, launches, monkeypatch):
    """The interpreter returns no kernel."""
    monkeypatch.setattr(launch_result, "can_time", lambda device: True)


def launch(x):
    return double_kernel[(1,)](x, x, x.numel(), 4)


def test_a_result_that_is_not_used_costs_no_break(device):
    def fn(x):
        kernel = launch(x)
        return x + 1 if kernel is not None and isinstance(kernel, CompiledKernel) else x

    recorder, x = Recorder(), numbers(device, 4)
    assert torch.equal(x * 2 + 1, torch.compile(fn, backend=recorder)(x))
    assert len(recorder.launches) == 1


def test_a_result_that_is_read_breaks_the_graph(device):
    def fn(x):
        launch(x)
        return x + len(launch(x).name)

    recorder, x = Recorder(), numbers(device, 4)
    assert torch.equal(x * 4 + len("double_kernel"), torch.compile(fn, backend=recorder)(x))
    assert recorder.graphs > 1
    with pytest.raises(UnsupportedLaunchError, match="uses the compiled kernel"):
        torch._dynamo.reset()
        torch.compile(fn, backend="eager", fullgraph=True)(x)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_result_that_is_kept_or_returned_is_eagers_kernel_and_costs_no_break(device, is_tuned):
    kept, tuned = {}, triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], [])(double_kernel)
    tuned.cache["torch.float32", "torch.float32"] = tuned.configs[1]

    def fn(x):
        kept["kernel"] = launch(x * 1)
        return tuned[(1,)](x, x, n=x.shape[0]) if is_tuned else double_kernel[(1,)](x, x, x.shape[0], BLOCK=32)

    compiled = torch.compile(fn, backend="aot_eager", dynamic=True, fullgraph=True)
    for n in 5, 16:
        found, first = compiled(numbers(device, n)), kept["kernel"]
        expected = fn(x := numbers(device, n))
        assert (found, found.n_regs, first) == (expected, expected.n_regs, kept["kernel"])
    before = x.clone()
    found[1, 1, 1](x, x, 16, 32)
    assert torch.equal(x, before * 2)


def by_address(x):
    return address_kernel[(1,)](x.data_ptr(), x.data_ptr(), x)


@triton.jit
def address_kernel(src, dst, x):
    tl.store(x, tl.load(x) * 2)


def test_a_launch_whose_kernel_cannot_be_found_runs_in_eager(device):
    x = numbers(device, 1)
    assert torch.compile(by_address, backend="eager")(x) is by_address(x)


def test_where_no_break_is_allowed_a_later_use_raises(device):
    class Launching(torch.nn.Module):
        def forward(self, x):
            return launch(x)

    x = numbers(device, 1) + 1
    for fn in (
        torch.compile(by_address, backend="eager", fullgraph=True),
        torch.export.export(Launching(), (x,)).module(),
    ):
        expected, result = x * 2, fn(x)
        assert torch.equal(x, expected)
        with pytest.raises(UnsupportedLaunchError, match="uses the compiled kernel"):
            _ = result.name
