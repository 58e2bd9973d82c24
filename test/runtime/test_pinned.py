"""Launches on pinned tensors alone, with a mock GPU. test_gpu.py has them on a real one."""

import pytest
import torch
import triton
import triton.language as tl
from support import numbers

from torch_triton_hop.runtime import entry, triton_launch
from torch_triton_hop.runtime.launcher import call_site
from torch_triton_hop.runtime.tuning import call_site as tuned_site

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="pins nothing, and needs the mock GPU"),
    pytest.mark.usefixtures("plugin"),
]


@pytest.fixture
def pin(launches, monkeypatch):
    """Makes tensors count as pinned."""
    pinned = {}
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: torch._C._storage_address(tensor) in pinned)
    monkeypatch.setattr(triton_launch, "current_gpu", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(call_site, "has_gpu", lambda: True)
    for module in torch.accelerator, torch.cuda:
        monkeypatch.setattr(module, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "mock")
    monkeypatch.setattr(entry, "make_call_site", call_site.make_call_site)  # the mock GPU would take all CPU tensors
    monkeypatch.setattr(entry, "TunedLaunch", tuned_site.TunedLaunch)

    def pin_in_place(tensor):
        pinned[torch._C._storage_address(tensor)] = tensor
        return tensor

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pin_in_place(tensor.clone()))
    return pin_in_place


def new_kernel():
    @triton.jit
    def add_to(src, dst, unused, BLOCK: tl.constexpr = 64):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(dst + i, tl.load(dst + i) + tl.load(src + i))

    return add_to


def compiled_sum(kernel, backend):
    @torch.compile(backend=backend, fullgraph=True)
    def add(src, dst, empty):
        kernel[lambda meta: (128 // meta["BLOCK"],)](src, dst, empty)

    def check(pin_src, pin_dst):
        src, dst = pin_src(numbers("cpu", 128)), pin_dst(numbers("cpu", 128))
        expected = src + dst
        add(src, dst, torch.empty(0))
        assert torch.equal(dst, expected)

    return check


def unpinned(tensor):
    return tensor


def test_each_call_of_one_graph_runs_where_its_tensors_allow(pin, launches, backend):
    check, counts = compiled_sum(new_kernel(), backend), []
    for pins in (pin, pin), (unpinned, unpinned), (pin, unpinned), (pin, pin):
        check(*pins)
        counts.append(len(launches))
    assert counts == [1, 1, 1, 2]


def test_a_compiled_launch_skips_tritons_choice_of_a_binary(pin, launches, monkeypatch):
    check = compiled_sum(new_kernel(), "inductor")
    check(pin, pin)
    monkeypatch.setattr(triton_launch, "_run", None)
    check(pin, pin)
    assert len(launches) == 2


def test_configs_are_timed_though_an_earlier_call_was_interpreted(pin, launches, backend):
    tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], [])(new_kernel())
    check = compiled_sum(tuner, backend)
    check(unpinned, unpinned)
    assert (launches, tuner.cache) == ([], {})
    check(pin, pin)
    assert (len(launches), list(tuner.cache.values())) == (3, [tuner.configs[-1]])
