"""Triton's launch hooks and PyTorch's profiler see each launch, by name, whichever way it goes."""

import pytest
import torch
import triton
import triton.language as tl
from torch.profiler import profile

import torch_triton_hop as tth

pytestmark = pytest.mark.usefixtures("plugin")


def program(tuned, decorate=lambda kernel: kernel):
    @triton.jit(launch_metadata=lambda grid, metadata, arguments: {"bytes": arguments["x"].element_size()})
    def watched_kernel(x, STEP: tl.constexpr):
        tl.store(x, tl.load(x) + STEP)

    configs = [triton.Config({"STEP": 1}, num_warps=warps) for warps in ((1, 2) if tuned else (1,))]
    kernel = decorate(triton.autotune(configs, [], restore_value=["x"])(watched_kernel))

    def fn(x):
        kernel[(1,)](x[4:])
        kernel[(1,)](x[4:])

    return fn


PATHS = {
    "fast_launch": lambda: program(False, tth.fast_launch),
    "fast_launch, tuned": lambda: program(True, tth.fast_launch),
    "inductor": lambda: torch.compile(program(False), fullgraph=True),
    "inductor, tuned": lambda: torch.compile(program(True), fullgraph=True),
    "aot_eager": lambda: torch.compile(program(False), backend="aot_eager", fullgraph=True),
}


@pytest.fixture(params=PATHS)
def run(request, device, launches):
    fn, x = PATHS[request.param](), torch.zeros(8, device=device)
    for _ in range(2):
        fn(x)
    return lambda: [x.zero_(), fn(x), x[4].item()][-1]


def test_launch_hooks(run, launches, monkeypatch):
    runtime, entered, left = triton.knobs.runtime, [], []
    runtime.launch_enter_hook.add(entered.append)
    try:
        assert run() == 2
    finally:
        runtime.launch_enter_hook.remove(entered.append)
    with monkeypatch.context() as patch:
        patch.setitem(vars(runtime), "launch_exit_hook", left.append)  # how it was set before there were chains
        assert run() == 2
    seen = [each.get() for each in entered + left]
    assert [(each["name"], each.get("bytes", 4)) for each in seen] == [("watched_kernel", 4)] * 4
    assert (run(), len(entered), len(left)) == (2, 2, 2)


@pytest.mark.parametrize("path", ["fast_launch, tuned", "inductor", "inductor, tuned"])
def test_launches_are_fast_again_once_the_hook_is_gone(path, device, launches, monkeypatch):
    fn, x = PATHS[path](), torch.zeros(8, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda metadata: None])
        fn(x), fn(x)
    fn(x)
    launches.clear()
    monkeypatch.setattr("torch_triton_hop.runtime.launcher.call_site.run_directly", launches.append)
    fn(x)
    assert launches == []


def test_profiler(run, device):
    with profile() as profiler:
        assert run() == 2
    kinds = sorted(event.device_type.name for event in profiler.events() if event.name == "watched_kernel")
    assert kinds == ["CPU"] * 2 + ["CUDA"] * 2 * (device == "cuda")
