"""The sticky cache with AOTInductor packages, and with several processes."""

import concurrent.futures

import deployed
import pytest
import torch
from support import double, numbers, run_python

from torch_triton_hop import errors
from torch_triton_hop.sticky import building

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture
def packaged(gpu, monkeypatch):
    if gpu is not None:
        monkeypatch.setattr(building, "is_packaged", lambda device: True)


LOAD = """
import sys, torch, deployed, torch_triton_hop as tth
cached = tth.sticky_cache("test", sys.argv[1])(deployed.tiled_double)
x = torch.ones(5, 36, device=sys.argv[2])
out = cached(x)
print([name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules], out.sum().item())
"""


@pytest.mark.once
@pytest.mark.long
def test_runtime_mode_imports_no_compiler(sticky, packaged, device):
    x = numbers(device, 40, 64)
    assert torch.equal(sticky.wrap(deployed.tiled_double, "compile")(x), x * 2)
    printed = run_python("-c", LOAD, sticky.directory, device, TORCH_COMPILE_STICKY_CACHE="runtime")
    assert printed.startswith("[] 360.0" if device == "cuda" else "[] ")  # that process's mock computes nothing
    (variant,) = sticky.variants()
    assert variant["artifact"]["kind"] == "package"
    assert device == "cpu" or variant["environment"]["GPU"] == "sm_{}{}".format(*torch.cuda.get_device_capability())


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, x, *, y, shift=1):
        deployed.increment(self.steps)
        out = deployed.add_transposed(torch.relu(self.linear(x)), y) + shift
        return {"out": out, "rows": x.shape[0], "ones": out.new_ones(x.shape[0] + 1)}


def test_a_module(sticky, packaged, device, monkeypatch):
    original = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", sticky.wrap(original))
    for mode, rows in ("compile", 20), ("runtime", 7), ("runtime", 64):
        sticky.set_mode(mode)
        model, x, y = Decoder().to(device), numbers(device, rows, 32), numbers(device, 32, rows)
        torch.testing.assert_close(model(x, y=y), original(model, x, y=y))
        assert model.steps == 2


@pytest.mark.parametrize(
    "write", [lambda x, out: double(x, out), lambda x, out: out.copy_(x * 2)], ids=["launch", "op"]
)
@pytest.mark.slow
def test_writes_reach_views_and_overlap_is_refused(sticky, packaged, device, write):
    def fn(x, out):
        write(x, out)

    cached, memory = sticky.wrap(fn, "auto"), torch.ones(40, device=device)
    for start in 16, 21:
        assert cached(memory[:8], memory[start : start + 8]) is None
    assert memory.tolist() == [1] * 16 + [2] * 13 + [1] * 11
    assert memory._version >= 2
    with pytest.raises(errors.ArtifactMismatchError, match="writes `out`, which overlaps `x`"):
        cached(memory[:8], memory[4:12])
    assert sticky.builds == 1


@pytest.mark.slow
def test_interleaved_views_do_not_overlap(sticky, packaged, device):
    cached, memory = sticky.wrap(lambda x, out: out.copy_(x), "auto"), numbers(device, 6, 2, 4)
    assert cached(memory[:, 0], out := memory[:, 1]) is out
    assert torch.equal(memory[:, 0], memory[:, 1])


BUILD = """
import os, sys, torch, torch_triton_hop as tth
from support import double

@tth.sticky_cache("test", sys.argv[1])
def fn(x, shift):
    return double(x) + shift

def check(*shifts):
    x = torch.ones(8, device=sys.argv[2])
    assert all(torch.equal(fn(x, shift), x * 2 + shift) for shift in shifts)

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return child

torch.set_num_threads(1)
os.environ["TORCH_COMPILE_STICKY_CACHE"] = "compile"
"""

AT_ONCE = """
tth.sticky_cache("imports what the children need", sys.argv[1])(double)(torch.ones(8))
children = [in_child(lambda: check(index % 4)) for index in range(8)]
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
os.environ["TORCH_COMPILE_STICKY_CACHE"] = "runtime"
check(0, 1, 2, 3)
"""


@pytest.mark.slow
def test_eight_processes_build_at_once(sticky):
    run_python("-c", BUILD + AT_ONCE, sticky.directory, "cpu", CUDA_VISIBLE_DEVICES="")
    assert len(sticky.variants()) == len(list(sticky.folder.glob("*.pt2"))) == 4


@pytest.mark.gpu
def test_eight_processes_build_packages_at_once(sticky):
    def run(code):
        run_python("-c", BUILD + code, sticky.directory, "cuda", TORCHINDUCTOR_COMPILE_THREADS="1")

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(run, [f"check({index % 2})" for index in range(8)]))
    run("os.environ['TORCH_COMPILE_STICKY_CACHE'] = 'runtime'; check(0, 1)")
    assert len(sticky.variants()) == len(list(sticky.folder.glob("*.pt2"))) == 2


KILLED = """
import pathlib

def killed_before(name):
    replace = pathlib.Path.replace
    pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if new.suffix == name else replace(old, new)
    check(1)

def load(*shifts):
    os.environ["TORCH_COMPILE_STICKY_CACHE"] = "runtime"
    check(*shifts)

check(0)
steps = [lambda: killed_before(".pt2"), lambda: load(0), lambda: killed_before(".json")]
steps += [lambda: load(0), lambda: check(2), lambda: load(0, 2)]
print([os.waitpid(in_child(step), 0)[1] for step in steps])
"""


@pytest.mark.slow
def test_a_killed_build_leaves_the_old_artifact_whole(sticky):
    printed = run_python("-c", BUILD + KILLED, sticky.directory, "cpu", CUDA_VISIBLE_DEVICES="")
    assert printed.strip() == "[9, 0, 9, 0, 0, 0]"
    assert len(sticky.variants()) == 2
    assert not list(sticky.folder.glob("*unfinished"))
