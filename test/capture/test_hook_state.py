"""A config's hook runs as often as in eager, and a graph notices what changes about its configs."""

import collections
import functools
import itertools
import os
import random
import types

import pytest
import torch
import triton
from support import Recorder, numbers
from test_autotuning import add_block_kernel, added, configs, launcher, placeholders, set_rows, tuned_tiles
from torch._inductor.scheduler import Scheduler

from torch_triton_hop.errors import UnforeseenConfigError, UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


CALLS = 0


def count_in_a_global(args):
    global CALLS
    CALLS += 1
    args["dst"].fill_(CALLS)


def from_global():
    global CALLS
    CALLS = 0
    return count_in_a_global


def from_cell():
    calls = 0

    def hook(args):
        nonlocal calls
        args["dst"].fill_(calls := calls + 1)

    return hook


def from_object():
    class Counting:
        calls = 0

        def __call__(self, args):
            self.calls += 1
            type(self).calls = 100
            args["dst"].fill_(self.calls)

    return Counting()


class Logging:
    def __init__(self):
        self.log = []

    def note(self):
        self.log.append(1)
        return len(self.log)


class Inheriting(Logging):
    def __call__(self, args):
        args["dst"].fill_(self.note())


def filling(state, take):
    return lambda args: args["dst"].fill_(take(state))


HOOKS = {
    "global": from_global,
    "cell": from_cell,
    "object": from_object,
    "method": Inheriting,
    "list": lambda: filling(list(range(9)), lambda state: state.pop()),
    "deque": lambda: filling(collections.deque(range(9)), lambda state: state.popleft()),
    "dict": lambda: functools.partial(lambda seen, args: args["dst"].fill_(seen.setdefault(len(seen), len(seen))), {}),
    "iterator": lambda: filling(itertools.count(), next),
    "random": lambda: filling(random.Random(0), lambda state: state.randrange(100)),
}


def with_hook(hook):
    kernel = triton.autotune(configs(pre_hook=hook), [])(add_block_kernel)
    kernel.cache["torch.float32", "torch.float32"] = kernel.configs[0]
    return launcher(kernel)


def outputs(fn, device):
    return [fn(torch.zeros(8, device=device), torch.zeros(8, device=device))[0].item() for _ in range(3)]


@pytest.mark.parametrize("kind", HOOKS)
def test_tracing_leaves_a_hooks_state_alone(device, kind):
    expected = outputs(with_hook(HOOKS[kind]()), device)
    assert outputs(torch.compile(with_hook(HOOKS[kind]()), backend="aot_eager", fullgraph=True), device) == expected


@pytest.mark.parametrize("in_global", [False, True])
def test_code_that_reads_what_a_hook_changed(device, in_global):
    log = []
    launch = with_hook(from_global() if in_global else lambda args: log.append(args["dst"].zero_().ndim))
    compiled = torch.compile(lambda x, out: launch(x, out) * 0 + (CALLS if in_global else len(log)), backend="eager")
    assert outputs(compiled, device) == [1, 2, 3]


def test_block_shapes_from_a_hook_that_cannot_be_tried(device):
    calls = itertools.count()
    kernel = tuned_tiles(lambda args: (next(calls), set_rows(args)))

    def fn(x):
        kernel[(3,)](*placeholders(x, x), x.shape[0])

    with pytest.raises(UnsupportedLaunchError, match="forbid a call during tracing"):
        torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 24, 32))
    assert next(calls) == 0


@pytest.mark.parametrize("has_state", [False, True])
def test_a_hook_with_state_stays_out_of_cuda_graphs(device, has_state, monkeypatch):
    state, reasons, codegen = types.SimpleNamespace(step=1), [], Scheduler.codegen

    def noting(scheduler):
        launches = (each.node for each in scheduler.nodes if hasattr(each.node, "why_not_replayed"))
        reasons.extend(each.why_not_replayed() for each in launches)
        return codegen(scheduler)

    monkeypatch.setattr(Scheduler, "codegen", noting)
    fn = with_hook((lambda args: args["dst"].fill_(state.step)) if has_state else lambda args: args["dst"].fill_(1))
    assert outputs(torch.compile(fn, options={"fx_graph_cache": False}), device) == [33] * 3
    assert [each is not None for each in reasons] == [has_state]


def test_a_replay_reads_the_state_of_its_call(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    state = types.SimpleNamespace()
    launch = with_hook(lambda args: args["dst"].fill_(state.step))
    compiled = torch.compile(lambda x: launch(x * 0, x + 1) - 32, mode="reduce-overhead")
    for state.step in range(5):
        assert compiled(numbers(device, 8))[0].item() == state.step


@pytest.mark.parametrize("change", ["kwargs", "hook", "replaced"])
def test_a_config_that_is_changed_in_place(device, change):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": lambda listed, *_, **__: listed[:1]})
    kernel, recorder = kernel(add_block_kernel), Recorder()
    compiled = torch.compile(launcher(kernel), backend=recorder, fullgraph=True)
    assert [added(compiled, device), added(compiled, device), recorder.graphs] == [32, 32, 1]
    if change == "replaced":
        kernel.configs[0] = triton.Config({"BLOCK": 32})
        kernel.cache.clear()
    if change == "hook":
        kernel.configs[0].pre_hook = lambda args: args["dst"].sub_(16)
    else:
        kernel.configs[0].kwargs["BLOCK"] = 16
    assert added(compiled, device) == 16


def test_a_hook_that_pruning_brings_in_later(device, functional_backend):
    later = []
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": lambda listed, *_, **__: later or listed[:1]})
    compiled = torch.compile(launcher(kernel(add_block_kernel)), backend=functional_backend, dynamic=True)
    assert added(compiled, device) == 32
    later[:] = configs(32, pre_hook=lambda args: args["dst"].add_(1))
    assert [added(compiled, device, 200) for _ in range(3)] == [33] * 3
    later[:] = configs(32, pre_hook=lambda args: args["src"].add_(1))
    with pytest.raises(UnforeseenConfigError, match="may write what"):
        added(compiled, device, 300)


def test_a_config_that_the_traced_code_changes(device):
    kernel = triton.autotune(configs(), ["n"], {"early_config_prune": lambda listed, *_, **__: listed[:1]})(
        add_block_kernel
    )

    def fn(x, out):
        kernel.configs[0].kwargs["BLOCK"] = 16
        return launcher(kernel)(x, out)

    assert added(torch.compile(fn, backend="eager"), device) == 16


def test_a_hook_that_writes_only_later_what_the_traced_code_reads(device):
    state = {"is_on": False, "calls": 0}

    def hook(args):
        if state["is_on"]:
            state["calls"] += 1

    launch = with_hook(hook)
    compiled = torch.compile(lambda x, out: launch(x, out) * 0 + state["calls"], backend="eager")
    assert outputs(compiled, device) == [0] * 3
    state["is_on"] = True
    assert outputs(compiled, device) == [1, 2, 3]


def test_a_hook_that_only_reads_may_set_block_shapes(device):
    is_large = functools.cache(lambda: False)
    kernel = tuned_tiles(lambda args: is_large() or os.environ.get("UNSET") or next(iter([0])) or set_rows(args))

    def fn(x):
        kernel[(3,)](*placeholders(x, x), x.shape[0])

    torch.compile(fn, backend="eager", fullgraph=True)(x := torch.zeros(24, 32, device=device))
    assert x.unique().item() == 8
