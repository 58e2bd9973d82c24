"""Inductor's aids for debugging see a launch."""

import fnmatch
import json
import re
import zipfile

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import assert_matches_eager, double, numbers
from torch._inductor import debug
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.utils import run_and_get_code
from torch.profiler import profile

pytestmark = pytest.mark.usefixtures("plugin")

PROVENANCE = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False}


@triton.jit
def negate_kernel(x):
    tl.store(x, -tl.load(x))


def three_launches(x):
    out = double(x)
    negate_kernel[(1,)](out)
    return double(x, out, 1)


def handles_and_calls(code):
    """Each kernel that has a provenance handle, with the next line of code that names it."""
    lines = [line.strip() for line in code.splitlines()]
    for index, line in enumerate(lines):
        if match := re.search(r"\[Provenance debug handles\] (\w+_kernel):\d+", line):
            later = (each for each in lines[index:] if not each.startswith(("#", "//")))
            yield match[1], next(each for each in later if match[1] in each)


@pytest.fixture
def information(monkeypatch):
    """What goes into kernel_information.json, and the node mappings that tlparse shows."""
    found, dump = {}, debug.dump_inductor_provenance_info

    def recording():
        found.update(kernels=debug.create_kernel_information_json(), mappings=dump())
        return found["mappings"]

    monkeypatch.setattr(debug, "dump_inductor_provenance_info", recording)
    return found


def test_each_launch_of_a_batch_has_provenance(device, information):
    compiled = torch.compile(three_launches, fullgraph=True, options=PROVENANCE)
    _, (code,) = run_and_get_code(compiled, numbers(device, 8))
    names, calls = zip(*handles_and_calls(code), strict=True)
    assert names == ("double_kernel", "negate_kernel", "double_kernel")
    assert len(set(calls)) == 1 and calls[0].startswith("launch_")
    kernels = [information["kernels"][handle] for handle in re.findall(r"handles\] (\S+)", code)]
    lines = ["out = double(x)", "negate_kernel[(1,)](out)", "return double(x, out, 1)"]
    for kernel, line in zip(kernels, lines, strict=True):
        (trace,), (node,) = kernel["stack_traces"], kernel["post_grad_nodes"]
        assert [each for each in lines if each in trace] == [line]
        assert [each[:19] for each in kernel["pre_grad_nodes"]] == ["triton_hop_mutation"]
        assert len(information["mappings"]["postToCppCode"][node]) == 1


def test_a_launch_in_place_has_provenance(device, information):
    pool = numbers(device, 32)
    torch.compile(lambda a, b: [double(a, b), None][1], fullgraph=True, options=PROVENANCE)(pool[:4], pool[2:6])
    (kernel,) = information["kernels"].values()
    assert kernel["pre_grad_nodes"] == ["triton_hop_mutation"] and "double(a, b)" in kernel["stack_traces"][0]


@pytest.mark.slow
def test_provenance_and_the_printer_in_cpp(device, capfd):
    options = {**PROVENANCE, "cpp_wrapper": True, "aot_inductor.debug_intermediate_value_printer": "2"}
    _, (code,) = run_and_get_code(torch.compile(three_launches, options=options), numbers(device, 8))
    assert [name for name, _ in handles_and_calls(code)] == ["double_kernel", "negate_kernel", "double_kernel"]
    assert "after_launch - negate_kernel - buf" in capfd.readouterr().out


@pytest.mark.once
@pytest.mark.long
def test_provenance_the_printer_and_the_profiler_in_a_package(device, package, tmp_path, capfd):
    options = {**PROVENANCE, "cpp.enable_kernel_profile": True, "aot_inductor.debug_intermediate_value_printer": "2"}
    x = numbers(device, 8)
    run, files = package(export(three_launches, x), **options), zipfile.ZipFile(tmp_path / "model.pt2")
    source, information = (
        files.read(*fnmatch.filter(files.namelist(), end)) for end in ("*wrapper.cpp", "*information.json")
    )
    assert [name for name, _ in handles_and_calls(source.decode())] == [
        "double_kernel",
        "negate_kernel",
        "double_kernel",
    ]
    kernels = {name.partition(":")[0]: each for name, each in json.loads(information).items()}
    assert kernels["negate_kernel"]["pre_grad_nodes"] == ["triton_hop_mutation_1"]
    assert "in forward" in kernels["negate_kernel"]["stack_traces"][0]
    with profile(record_shapes=True) as profiler:
        assert torch.equal(run(x), three_launches(x))
    ranges = [(each.name, each.input_shapes) for each in profiler.events() if each.input_shapes]
    assert ("negate_kernel", [[8]]) in ranges and ("double_kernel", [[8], [8]]) in ranges
    assert "after_launch - negate_kernel - buf" in capfd.readouterr().out


def test_the_printer_shows_operands_before_and_after(device, capsys):
    options = {"debug_intermediate_value_printer": "2", "filtered_kernel_names": "negate_kernel"}
    with torch._inductor.config.patch({f"aot_inductor.{name}": value for name, value in options.items()}):
        torch.compile(three_launches)(torch.ones(2, device=device))
    printed = re.findall(r"inductor: (\w+) - (\w+) - \w+\ntensor\(\[ ?(\S+),", capsys.readouterr().out)
    assert printed == [("before_launch", "negate_kernel", "2."), ("after_launch", "negate_kernel", "-2.")]


def test_the_printer_saves_operands(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"aot_inductor.debug_intermediate_value_printer": "1", "fx_graph_cache": False}
    torch.compile(three_launches, options=options, dynamic=True)(torch.ones(2, device=device))
    assert [torch.load(each).tolist() for each in sorted(tmp_path.rglob("*negate_kernel*"))] == [[-2, 2], [2, 2]]


def test_debug_sync_kernel_waits_after_each_launch(device, monkeypatch):
    monkeypatch.setattr(CppScheduling, "codegen_sync", lambda _: debug.V.graph.wrapper_code.writeline("'synchronize'"))
    options = {"triton.debug_sync_kernel": True, "fx_graph_cache": False}
    _, (code,) = run_and_get_code(torch.compile(three_launches, options=options), numbers(device, 8))
    order = "".join(each[0] for each in re.findall(r"^ +\S*?(launch_|synchronize)", code, re.MULTILINE))
    assert re.fullmatch("s*(ls+){3}", order)


def test_nan_asserts_see_what_a_launch_returns(device):
    with pytest.raises(AssertionError):
        torch.compile(double, options={"nan_asserts": True})(torch.full((4,), 3e38, device=device))


def test_launches_are_inside_the_range_of_the_wrapper(device):
    compiled, x = torch.compile(double, options={"profiler_mark_wrapper_call": True}), numbers(device, 8)
    compiled(x)
    with profile() as profiler:
        compiled(x)
    parents = [each.cpu_parent.name for each in profiler.events() if each.name == "double_kernel" and each.cpu_parent]
    assert ["inductor_wrapper_call" in name for name in parents] == [True]


def test_memory_planning(device):
    def fn(x):
        first, second = double(x), double(x[1:])
        double(double(double(first)), second, 5)
        return double(second)

    options = {"memory_planning": True}
    assert "alloc_from_pool" in run_and_get_code(torch.compile(fn, options=options), numbers(device, 40))[1][0]
    assert_matches_eager(fn, lambda: [numbers(device, 33)], "inductor", options=options)
