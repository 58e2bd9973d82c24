"""TORCHINDUCTOR_FX_COMPILE_MODE: a graph that needs the plugin is compiled in this process."""

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor import compile_fx, compile_fx_ext, compile_fx_subproc

pytestmark = pytest.mark.usefixtures("plugin")


class SentError(Exception):
    pass


@pytest.fixture(params=["subprocess", "serialize", "async+subprocess", "progressive+subprocess"])
def mode(request, monkeypatch):
    def send(*args):
        raise SentError

    prefix, _, name = request.param.rpartition("+")
    monkeypatch.setattr(compile_fx, "fx_compile_mode", compile_fx.FxCompileMode[name.upper()])
    monkeypatch.setattr(compile_fx, "fx_compile_async", prefix == "async")
    monkeypatch.setattr(compile_fx, "fx_compile_progressive", prefix == "progressive")
    monkeypatch.setattr(compile_fx_subproc._SubprocessFxCompile, "_send_to_child_async", send)
    monkeypatch.setattr(compile_fx_ext._DebugSerdeFxCompile, "_send_to_child", send)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@triton.jit
def double(x, out):
    tl.store(out + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * 2)


def test_launches_on_values_and_in_place_stay_here(mode, device):
    def function(x, overlapping):
        double[(1,)](x, out := torch.empty_like(x))
        double[(1,)](out, overlapping)
        return out

    memory = torch.ones(12, device=device)
    assert torch.compile(function, fullgraph=True)(memory[:8], memory[4:]).tolist() == [2] * 8
    assert memory.tolist() == [1] * 4 + [4] * 8


def test_a_graph_without_a_launch_is_still_sent(mode, device):
    with pytest.raises(Exception, match="SentError"):
        torch.compile(lambda x: x.t(), fullgraph=True)(torch.ones(2, 2, device=device, requires_grad=True).detach())
