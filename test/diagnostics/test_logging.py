"""The logs: quiet until TORCH_LOGS or `set_logs` asks, and never a line for each launch."""

import logging
import re

import pytest
import torch
import triton
import triton.language as tl
from support import double, numbers, run_python

import torch_triton_hop as tth
from torch_triton_hop.caches.store import Store

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.fixture
def logs(capsys, monkeypatch):
    """Takes what `set_logs` takes, and returns a function that gives the lines since its last call."""
    monkeypatch.delenv("TORCH_LOGS", raising=False)

    def lines():
        return [line for line in capsys.readouterr().err.splitlines() if re.match(r"[IV]\d{4} .*triton_hop/", line)]

    def turn_on(level, module="torch_triton_hop"):
        torch._logging.set_logs(modules={module: level})
        return lines

    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield turn_on
    with capsys.disabled():  # torch's handlers take the stream of the moment
        torch._logging.set_logs()


def count(lines, text):
    return sum(text in line for line in lines)


PROGRAM = """
import sys
sys.stderr = sys.stdout
for name in sys.argv[1].split():
    __import__(name)
import torch_triton_hop.caches.store, torch_triton_hop.runtime.launcher.call_site
for name in ("caches.store", "runtime.launcher.call_site"):
    sys.modules[f"torch_triton_hop.{name}"]._log.info(f"info from {name}")
    sys.modules[f"torch_triton_hop.{name}"]._log.debug(f"debug from {name}")
"""


@pytest.mark.once
@pytest.mark.parametrize(
    ("imports", "setting", "expected"),
    [
        ("torch", "torch_triton_hop", ["I info from caches.store", "I info from runtime.launcher.call_site"]),
        (
            "torch_triton_hop",
            "+torch_triton_hop.runtime",
            ["I info from runtime.launcher.call_site", "V debug from runtime.launcher.call_site"],
        ),
    ],
)
@pytest.mark.long
def test_torch_logs(imports, setting, expected):
    printed = run_python("-c", PROGRAM, imports, TORCH_LOGS=setting)
    assert [" ".join(each) for each in re.findall(r"^([IV])\d{4} .*\] (.*)$", printed, re.MULTILINE)] == expected


def test_quiet_whatever_the_root_logger_says():
    code = (
        "import logging, sys; logging.basicConfig(level=logging.DEBUG, stream=sys.stdout); "
        "import torch_triton_hop; log = logging.getLogger('torch_triton_hop.runtime.launcher.call_site'); "
        "log.info('hidden'); log.warning('shown'); print('torch' in sys.modules)"
    )
    assert run_python("-c", code) == "WARNING:torch_triton_hop.runtime.launcher.call_site:shown\nFalse\n"


@pytest.mark.once
def test_launches_and_copies(device, logs):
    def fn(x, y):
        return double(y, torch.empty_like(x).copy_(x), 32)

    lines, compiled = logs(logging.INFO), torch.compile(fn)
    compiled(numbers(device, 64), numbers(device, 64))
    first = lines()
    assert count(first, "Captured `double_kernel`, which writes ['dst'], at ") == count(first, "support.py:") == 1
    assert count(first, "Copy of `dst` for `double_kernel`: its old value") == 1
    assert not any(line.startswith("V") for line in first)
    compiled(numbers(device, 64), numbers(device, 64))
    assert lines() == []


def test_choices_plans_and_fallbacks_are_logged_once(device, launches, logs, monkeypatch):
    @triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])
    @triton.jit
    def clear_kernel(dst, BLOCK: tl.constexpr):
        tl.store(dst + tl.arange(0, BLOCK), 0)

    @triton.jit
    def convert_kernel(dst, value: tl.float32):
        tl.store(dst, value)

    lines, x = logs(logging.DEBUG, "torch_triton_hop.runtime"), numbers(device, 16)
    compiled = torch.compile(lambda x: (clear_kernel[(1,)](x), convert_kernel[(1,)](x, 5)))
    for _ in range(4):
        compiled(x)
    seen = lines()
    assert (
        count(seen, f"Autotuned `clear_kernel` for the key ('torch.float32',): {clear_kernel.best_config.all_kwargs()}")
        == 1
    )
    assert count(seen, "does not launch `convert_kernel`: an annotation") == 1
    assert count(seen, "New plan for `clear_kernel`") and not count(seen, "Captured")
    logs(logging.DEBUG)
    compiled(x)
    assert lines() == []
    fast_kernel = tth.fast_launch(triton.jit(convert_kernel.fn))
    for _ in range(3):
        fast_kernel[(1,)](x, 5)
    assert count(lines(), "does not launch `convert_kernel`: an annotation") == 1
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None])
    compiled(x)
    assert count(lines(), "a launch hook is set")
    compiled(x)
    assert lines() == []


def test_cache_hits_and_misses(logs, tmp_path):
    lines, store = logs(logging.DEBUG), Store("logged")
    store.get(str(tmp_path) + str(id(store)))
    store.put("key", 1)
    store.get("key")
    assert [re.search(r"Cache (\w+): triton_hop/logged/", line)[1] for line in lines()] == ["miss", "hit"]


@pytest.mark.slow
def test_sticky_cache(device, logs, sticky):
    lines, x = logs(logging.INFO, "torch_triton_hop.sticky"), numbers(device, 64)
    for _ in range(2):
        sticky.wrap(double, "auto")(x)
    assert [line.split("] ")[-1].split(" the sticky")[0][:6] for line in lines()] == ["The st", "Built", "Loaded"]
