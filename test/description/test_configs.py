"""The model of Triton's autotuner does what the installed Triton does."""

import types

import pytest
import torch
import triton
import triton.language as tl

from torch_triton_hop.description import configs
from torch_triton_hop.description.launch import Call

X, OUT = torch.empty(8, device="meta"), torch.empty(8, dtype=torch.int32, device="meta")
CALLS = [Call((X, OUT, 8), {}), Call((X,), {"n": 8, "dst": OUT, "debug": True}), Call((X, None), {})]


@triton.jit
def kernel(src, dst, n=0, BLOCK: tl.constexpr = 1):
    pass


@pytest.mark.parametrize("call", CALLS)
def test_key_pruning_and_hook_match_tritons(call):
    seen = []

    def early(listed, positional, **keywords):
        seen.append((list(positional), list(keywords)))
        return listed[1:]

    listed = [triton.Config({"BLOCK": block}, pre_hook=lambda args: seen.append(list(args))) for block in (8, 16, 32)]
    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 1}
    tuner, call = triton.autotune(listed, ["n"], pruning)(kernel), configs.with_grid(call, (1,))
    tuner._bench = lambda *args, **kwargs: [0.0]
    tuner.fn = types.SimpleNamespace(run=lambda *args, **kwargs: seen.append(list(kwargs)))
    tuner.run(*call.args, **call.kwargs)
    expected, seen[:] = list(seen), []

    (config,) = configs.prune(tuner, call)
    configs.call_pre_hook(tuner, config, *call)
    seen.append(list(configs.with_config(call, config).kwargs))
    assert seen == expected
    assert tuner.cache == {configs.key_of(tuner, call): config}
    assert (configs.prune_early(tuner, listed, call), seen[-1]) == (listed[1:], expected[0])
