"""PyTorch's repro scripts run in a process that has none of the user's code."""

import linecache
import os
import subprocess
import sys
import threading

import pytest
import torch
import triton
from support import ROOT, double, run_python
from torch._dynamo import debug_utils
from torch._dynamo.repro import after_dynamo, aoti
from torch.fx.experimental.proxy_tensor import make_fx

from torch_triton_hop.diagnostics.repro.unpacking import restore
from torch_triton_hop.errors import DescriptionFormatError

pytestmark = pytest.mark.usefixtures("plugin")

CELL = r'''
import dataclasses, enum, functools, types, typing
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
import torch_triton_hop as tth

GAIN = tl.constexpr(2)

class Mode(enum.IntEnum):
    OFF = 0
    ON = 1

@dataclasses.dataclass(frozen=True)
class Record:
    step: int

class Limits(typing.NamedTuple):
    low: int = 1

class Settings:  # the hash of a kernel that reads it has its address
    base = 3

    @property
    def bias(self):
        return self.base + 1

@tl.core._aggregate
class Box:
    value: tl.tensor

    @triton.constexpr_function
    def __init__(self, value):
        self.value = value

@triton.jit
def gained(value):
    return Box(value).value * GAIN

library = types.ModuleType("library")
library.gained, library.settings, library.limits = gained, Settings(), Limits()
RECORD = Record(5)

def make_kernel(factor):
    FACTOR = tl.constexpr(factor)

    @triton.heuristics({"A": lambda args: factor, "B": lambda args: factor + 1})
    @triton.jit(do_not_specialize=["n"])
    def scale(x, out, n, F: tl.constexpr, M: tl.constexpr, R: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
        """Quotes (\'\'\'), a backslash (\\) and é stay text."""
        i = tl.arange(0, 64)
        extra = library.settings.bias + library.limits.low + R.step + A * B + tl.sum(i)

        tl.store(out + i, F(library.gained(tl.load(x + i, i < n))) * FACTOR + extra)  # the store

    return tth.fast_launch(scale)

scale = make_kernel(3)
seen = []

@functools.cache
def tile(size):
    return [size]

def set_tiles(arguments):
    seen.append(arguments["TILE"])
    arguments["source"].block_shape = arguments["target"].block_shape = tile(arguments["TILE"])

@triton.autotune(
    [triton.Config({"TILE": size}, pre_hook=set_tiles) for size in (16, 32, 64)], [], restore_value=["counts"],
    prune_configs_by={"early_config_prune": lambda configs, *args, **kwargs: configs[1:]},
)
@triton.jit
def copy_tiles(source, target, counts, TILE: tl.constexpr):
    target.store([tl.program_id(0) * TILE], source.load([tl.program_id(0) * TILE]))

def function(x):
    y, z = torch.empty_like(x), torch.empty_like(x)
    scale[(1,)](x, y, 64, gained, Mode.ON, RECORD)
    copy_tiles[lambda meta: (64 // meta["TILE"],)](*(TensorDescriptor.from_tensor(each, [8]) for each in (y, z)), x)
    return z
'''

# Runs each script as a program, and then its graph on known numbers. The last one has had its kernel edited.
DRIVER = """
import runpy, sys, torch
for script in sys.argv[2:]:
    sys.argv[1:], device = [], globals().get("device") or sys.argv[1]
    print(runpy.run_path(script, run_name="__main__")["mod"](torch.arange(64.0, device=device))[0].sum().item())
"""


@pytest.fixture
def cell():
    """The globals of a notebook's cell, which no other process can import."""
    linecache.cache["<cell>"] = len(CELL), None, CELL.splitlines(keepends=True), "<cell>"
    exec(compile(CELL, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names


@pytest.fixture
def x(device):
    return torch.arange(64.0, device=device)


def dynamo_script(function, x):
    scripts = []

    def backend(graph, inputs):
        scripts.append(after_dynamo.generate_dynamo_fx_repro_string(graph, inputs, "aot_eager"))
        return graph

    torch.compile(function, backend=backend, fullgraph=True)(x)
    return scripts[0]


def totals(folder, x, *scripts):
    for number, script in enumerate(scripts):
        (folder / f"{number}.py").write_text(script)
    names = (f"{number}.py" for number in range(len(scripts)))
    return [float(each) for each in run_python("-c", DRIVER, x.device.type, *names, cwd=folder).split()]


@pytest.mark.long
def test_scripts_hold_their_kernels_which_can_be_edited(cell, x, tmp_path):
    expected = cell["function"](x).sum().item()
    options = {"trace.enabled": True, "trace.debug_dir": str(tmp_path), "fx_graph_cache": False}
    torch.compile(cell["function"], fullgraph=True, options=options)(x)
    (runnable,) = (each.read_text() for each in tmp_path.rglob("fx_graph_runnable.py"))
    after_dynamo = dynamo_script(cell["function"], x)
    edited = runnable.replace("+ extra)  # the store", "+ extra + 1)")
    assert totals(tmp_path, x, runnable, after_dynamo, edited) == [expected, expected, expected + 64]


@pytest.mark.long
def test_a_script_makes_the_kernel_of_a_vmap_again(x, tmp_path):
    options = {"trace.enabled": True, "trace.debug_dir": str(tmp_path), "fx_graph_cache": False}
    torch.compile(lambda x: torch.vmap(double)(x.view(4, 16)), fullgraph=True, options=options)(x)
    (runnable,) = (each.read_text() for each in tmp_path.rglob("fx_graph_runnable.py"))
    assert "batching" in runnable and totals(tmp_path, x, runnable) == [2 * x.sum().item()]


@pytest.mark.slow
def test_an_edit_that_writes_another_tensor_is_refused(cell, x, tmp_path):
    edited = dynamo_script(cell["function"], x).replace("# the store", "; tl.store(x, -1.0)")
    with pytest.raises(AssertionError, match="UnexpectedWriteError"):
        totals(tmp_path, x, edited)


@pytest.mark.slow
@pytest.mark.parametrize("after", ["dynamo", "aot"])
def test_the_minifier_finds_a_fault_behind_launches(cell, x, tmp_path, after):
    backend = "inductor" if after == "aot" else "relu_compile_error_TESTING_ONLY"
    fault = {f"{each}.inject_relu_bug_TESTING_ONLY": "compile_error" for each in ("cpp", "triton")}
    with (
        torch._dynamo.config.patch(repro_after=after, debug_dir_root=str(tmp_path)),
        torch._inductor.config.patch(fault),
        pytest.raises(torch._dynamo.exc.TorchDynamoException),
    ):
        torch.compile(lambda x: torch.relu(cell["function"](x.sin())).cos(), backend=backend)(x)
    (launcher,) = tmp_path.rglob("minifier_launcher.py")
    run_python(launcher, *(["minify", "--no-isolate"] if after == "aot" else []), cwd=tmp_path)
    assert "cos" not in (tmp_path / "repro.py").read_text().partition("def forward")[2].partition("def load_args")[0]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    failed = subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ("InductorError" if after == "aot" else "ReluCompileError") in failed.stderr


def test_the_script_of_a_package_defines_its_kernels_before_it_loads_the_program(cell, x, tmp_path):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: cell["function"](x)})()
    script = aoti.generate_compiler_repro_exported_program(torch.export.export(module, (x,)), save_dir=str(tmp_path))
    assert script.index("install()") < script.index("def copy_tiles") < script.index("torch.export.load")


@pytest.mark.parametrize("functional", [False, True])
def test_the_float64_reference_gives_a_kernel_its_own_dtypes(cell, x, functional):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep) if functional else keep
    expected = torch.compile(cell["function"], backend=backend, fullgraph=True)(x)
    reference, inputs = debug_utils.cast_to_fp64(graphs[0], [x])
    torch.testing.assert_close(reference(*inputs)[-1], expected.double())


def test_a_kernel_that_cannot_be_written_out_is_imported(cell, x):
    tuner = cell["copy_tiles"]
    tuner.lock = threading.Lock()
    assert "# The kernels are imported" in debug_utils.NNModuleToString.convert(make_fx(cell["function"])(x))


def test_the_script_of_a_graph_without_a_launch_is_unchanged(x):
    assert triton.__name__ not in debug_utils.NNModuleToString.convert(make_fx(lambda x: x + 1)(x))


def test_kernels_of_another_format_version_are_refused():
    with pytest.raises(DescriptionFormatError, match="version 2"):
        restore(version=2, sources=[], checksum="", state="")
