"""A kernel reads a constant or a helper that changes within a process, or differs between two."""

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import Recorder, load_source

import torch_triton_hop as tth
from torch_triton_hop.errors import KernelChangedError

pytestmark = pytest.mark.usefixtures("plugin")


SOURCE = """
import types, torch, triton, triton.language as tl

settings = types.ModuleType("settings")
settings.KEEP = tl.constexpr({keep})

class Options:
    KEEP = tl.constexpr(False)

settings.Options = Options

@triton.jit
def keeping(kept):
    tl.store(kept, 7.0)

@triton.jit
def helper(kept):
    pass

@triton.jit
def passed(kept):
    if settings.KEEP:
        keeping(kept)

@triton.jit
def kernel(out, kept, F: tl.constexpr):
    tl.store(out, 1.0)
    {statement}

def run(x):
    out, kept = torch.empty_like(x), torch.zeros_like(x)
    kernel[(1,)](out, kept, {argument})
    return out + kept
"""
ON, OFF = tl.constexpr(True), tl.constexpr(False)
EDITS = {
    "module": ("if settings.KEEP: keeping(kept)", None, lambda m: (m.settings, "KEEP", ON)),
    "class": ("if settings.Options.KEEP: keeping(kept)", None, lambda m: (m.Options, "KEEP", ON)),
    "in_a_helper": ("passed(kept)", None, lambda m: (m.settings, "KEEP", ON)),
    "in_a_passed_helper": ("F(kept)", "passed", lambda m: (m.settings, "KEEP", ON)),
    "another_helper": ("helper(kept)", None, lambda m: (m, "helper", m.keeping)),
}


def load(edit, folder, keep=False):
    statement, argument, _ = EDITS[edit]
    return load_source(SOURCE.format(statement=statement, argument=argument, keep=keep), folder)


@pytest.mark.parametrize("edit", EDITS)
def test_compiled_function_follows_an_edit_and_its_undoing(device, tmp_path, monkeypatch, edit):
    module, x = load(edit, tmp_path), torch.ones(1, device=device)
    run = torch.compile(module.run, backend=(recorder := Recorder()), fullgraph=True)
    results = [run(x).item()]
    with monkeypatch.context() as patch:
        patch.setattr(*EDITS[edit][2](module))
        results += [run(x).item(), run(x).item()]
    assert ([*results, run(x).item()], recorder.graphs) == ([1, 8, 8, 1], 2)


def test_an_equal_value_compiles_nothing(device, tmp_path):
    module, x = load("module", tmp_path), torch.ones(1, device=device)
    run = torch.compile(module.run, backend=(recorder := Recorder()), fullgraph=True)
    run(x)
    module.settings.KEEP = OFF
    assert (run(x).item(), recorder.graphs) == (1, 1)


def test_exported_program_refuses_an_edited_kernel(device, tmp_path):
    module, x = load("module", tmp_path), torch.ones(1, device=device)
    program = export(module.run, x, dynamic=None).run_decompositions().module()
    module.settings.KEEP = ON
    with pytest.raises(KernelChangedError):
        program(x)


@pytest.mark.parametrize("edit", ["module", "class", "in_a_helper", "another_helper"])
def test_binary_follows_an_edit_and_its_undoing(launches, compilations, tmp_path, monkeypatch, edit):
    def stores():
        return tth.warmup(module.kernel, torch.float32, torch.float32, None)[0].asm["ttir"].count("tt.store")

    module = load(edit, tmp_path)
    counts = [stores()]
    with monkeypatch.context() as patch:
        patch.setattr(*EDITS[edit][2](module))
        counts.append(stores())
    assert [*counts, stores()] == [1, 2, 1]


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="nests one compilation in another, which only works without a GPU"
)
def test_two_versions_that_compile_at_once_get_their_own_binaries(compilations, tmp_path, monkeypatch):
    def stores(keep):
        kernel = load("module", tmp_path, keep).kernel
        (binary,) = tth.precompile([(kernel, (torch.float32, torch.float32, None))], workers=1, target="sm_80")
        return binary.asm["ttir"].count("tt.store")

    def after_the_other(*args, original=triton.compile, **kwargs):
        monkeypatch.setattr(triton, "compile", original)
        assert stores(True) == 2
        return original(*args, **kwargs)

    monkeypatch.setattr(triton, "compile", after_the_other)
    assert [stores(keep) for keep in (False, True, False)] == [1, 2, 1]
    assert len(compilations) == 2
