"""Compiles the functions of a module, and prints what that took. test_caches.py runs it in new processes.

python cached_program.py FOLDER [save | load]
"""

import contextlib
import json
import sys
from pathlib import Path

import mock_gpu
import mock_triton
import pytest
import torch
from torch._dynamo.utils import counters
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner

import torch_triton_hop as tth
from torch_triton_hop.runtime import tuning

folder, action = Path(sys.argv[1]), sys.argv[-1]
device, patch = "cuda" if torch.cuda.is_available() else "cpu", pytest.MonkeyPatch()
if action == "load":
    torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes())


def count(owner, name, counter):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kw: counters["work"].update([counter]) or original(*args, **kw))


def measure(function):
    counters.clear()
    result = torch.compile(function, fullgraph=True)(torch.ones(1, 1, device=device))
    hits = counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]
    return {"result": result.item(), "hits": hits, "work": sorted(counters["work"])}


sys.path.append(str(folder))
import programs  # noqa: E402

count(ASTSource, "make_ir", "ttir")
count(Autotuner, "_bench", "tuning")
report = {name: measure(getattr(programs, name)) for name in programs.WITHOUT_PLUGIN}
tth.install()
with contextlib.ExitStack() as stack:
    if device == "cpu":
        stack.callback(mock_triton.MockTriton(mock_gpu.build_library(folder), patch).close)
        patch.setattr(tuning, "can_time", lambda device: True)
        patch.setattr(torch.cpu, "get_device_name", lambda device: "CPU", raising=False)
    report |= {name: measure(getattr(programs, name)) for name in programs.WITH_PLUGIN}
    if action == "save":
        (folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
print(json.dumps(report))
