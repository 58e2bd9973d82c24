"""`torch.compile(backend="triton_hop")`, in a process of its own, because it leaves a hook behind."""

import json

import torch
from support import ROOT, run_python


def test_the_backend_needs_no_import_and_leaves_other_compilations_alone():
    assert json.loads(run_python(ROOT / "test/common/backend_program.py")) == {
        "imported before": False,
        "graphs of a second call": 0,
        "another backend gets": ["triton_kernel_wrapper_mutation"] * torch.cuda.is_available(),  # stock needs a GPU
        "results": [[4], [4]],
        "breaks": 1,
        "mode": [{"triton.cudagraphs": True}],
        "options": [{"epilogue_fusion": False}],
        "installed, another backend gets": ["triton_hop_mutation"],
        "and still": ["triton_hop_mutation"],
        "capture is off": True,
        "behind another backend": True,
    }
