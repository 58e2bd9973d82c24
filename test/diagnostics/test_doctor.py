"""`doctor` finds each fault that is really there, gives a remedy, and survives what it reports."""

import os
import subprocess
import sys
import sysconfig

import pytest
import torch
import triton.runtime.build
from support import ROOT, run_python

from torch_triton_hop.__main__ import main
from torch_triton_hop.diagnostics.doctor import gpu, installation, run
from torch_triton_hop.runtime.launcher import extension


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs some of the checks in this process. Returns the exit status and the text."""
    checks = {**run.BASICS, **run.CHECKS}

    def examine(*subjects):
        monkeypatch.setattr(run, "BASICS", {})
        monkeypatch.setattr(run, "CHECKS", {subject: checks[subject] for subject in subjects})
        monkeypatch.setattr(sys, "argv", ["torch_triton_hop", "doctor"])
        return main(), capsys.readouterr().out

    return examine


def assert_fault(result, *words):
    status, text = result
    assert status == 1 and "FAULT" in text and "The check failed" not in text, text
    assert text.count("FAULT") == text.count("Remedy: ") and all(word in text for word in words), text


def plant(folder, name, source):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)


@pytest.mark.slow
def test_sound_installation():
    text = run_python("-m", "torch_triton_hop", "doctor")
    assert text.endswith("No faults found.\n") and all(subject in text for subject in (*run.BASICS, *run.CHECKS))


def test_quick_checks_pass_here(doctor):
    status, text = doctor("Python", "variables", "folders", "hooks", "backend", "interpreter", "GPU")
    assert status == 0, text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "fails: ModuleNotFoundError: No module named"),
        ("import os; os.kill(os.getpid(), 11)", "Segmentation fault"),
    ],
    ids=["missing", "crashing"],
)
def test_broken_libraries(tmp_path, source, words):
    plant(tmp_path, "torch", source)
    plant(tmp_path, "triton", "raise OSError('libtriton.so is damaged')")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    command = [sys.executable, "-m", "torch_triton_hop", "doctor"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert_fault((result.returncode, result.stdout), words, "libtriton.so is damaged", "Not checked", "2 faults")
    assert not result.stderr


def test_unsupported_and_unmatched_versions(doctor, tmp_path, monkeypatch):
    plant(tmp_path, "torch", "__version__ = '2.9.1+cpu'")
    plant(tmp_path, "triton", "__version__ = '3.7.0'")
    (tmp_path / "torch-2.9.1.dist-info").mkdir()
    (tmp_path / "torch-2.9.1.dist-info/METADATA").write_text("Name: torch\nRequires-Dist: triton~=3.8.0; os_name\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert_fault(doctor("torch", "Triton"), "2.9.1+cpu is not supported", "3.7.0 is not the 3.8", "triton==3.8.*")


def test_supported_versions_are_those_of_the_distribution():
    for name, (oldest, newest) in installation.SUPPORTED.items():
        requirement = f'"{name}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"'
        assert requirement in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("name", ["inline_user_function_return", "log_graph_break"])
def test_missing_hook(doctor, monkeypatch, name):
    monkeypatch.delattr(torch._dynamo.symbolic_convert.InstructionTranslatorBase, name)
    assert_fault(doctor("hooks"), name)


def test_missing_private_name_that_install_does_not_import(doctor, monkeypatch):
    monkeypatch.delattr("torch._inductor.aot_compile")
    assert_fault(doctor("hooks"), "aot_compile")


@pytest.fixture
def chosen_compiler(monkeypatch):
    """Later Tritons remember the first one that they find."""
    if hasattr(triton.runtime.build, "_find_compiler"):
        monkeypatch.setattr(triton.runtime.build, "_find_compiler", triton.runtime.build._find_compiler.__wrapped__)


@pytest.mark.parametrize("compiler", ["/bin/false", "/no/such/cc"])
def test_broken_c_compiler_is_found_though_the_launcher_is_cached(doctor, monkeypatch, chosen_compiler, compiler):
    extension.build_module("launcher")
    monkeypatch.setenv("CC", compiler)
    assert_fault(doctor("C compiler"), compiler, "set CC")


def test_missing_python_headers(doctor, monkeypatch, tmp_path):
    paths = sysconfig.get_paths()
    monkeypatch.setattr(sysconfig, "get_paths", lambda **_: {**paths, "include": str(tmp_path)})
    assert_fault(doctor("C compiler"), "Python.h", "python3-dev")


@pytest.mark.parametrize("compiler", ["/bin/false", "/bin/true"])
def test_broken_cpp_compiler(doctor, compiler):
    with torch._inductor.config.patch({"cpp.cxx": (compiler,)}):
        assert_fault(doctor("C++ compiler"), compiler, "set CXX")


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"])
def test_folder_that_cannot_be_made(doctor, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, str(tmp_path / "new" / "cache"))
    status, text = doctor("folders")
    assert status == 0 and "can be made" in text and not (tmp_path / "new").exists()
    (tmp_path / "new").touch()
    assert_fault(doctor("folders"), f"{tmp_path}/new/cache", f"set {variable}")


@pytest.mark.parametrize(
    "variable", ["TRITON_HOP_CHECK", "TORCH_COMPILE_STICKY_CACHE", "TORCHINDUCTOR_COMPILE_THREADS"]
)
def test_bad_variable(doctor, monkeypatch, variable):
    monkeypatch.setenv(variable, "sometimes")
    assert_fault(doctor("variables"), f"{variable} is 'sometimes'")


def test_broken_interpreter(doctor, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.interpreter_builder.create_masked_store", lambda *_, **__: None)
    assert_fault(doctor("interpreter"), "wrong result")
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert_fault(doctor("interpreter"), "numpy")


def test_entry_point_is_only_a_note(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    status, text = doctor("backend")
    assert status == 0 and text.startswith("note")
    (tmp_path / "registered/x-1.dist-info").mkdir(parents=True)
    (tmp_path / "registered/x-1.dist-info/entry_points.txt").write_text("[torch_dynamo_backends]\ntriton_hop = x:y\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "registered")])
    assert doctor("backend")[1].startswith("ok")


def test_no_gpu_is_a_note_and_an_old_driver_a_fault(doctor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(gpu, "driver_version", lambda: None)
    status, text = doctor("GPU")
    assert status == 0 and text.startswith("note")
    monkeypatch.setattr(gpu, "driver_version", lambda: (12, 4))
    assert_fault(doctor("GPU"), "CUDA 12.4", "Update the driver")


def test_gpus_with_and_without_tma(doctor, launches, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "get_device_name", ["A100", "H100"].__getitem__)
        patch.setattr(torch.cuda, "get_device_capability", lambda index=1: [(8, 0), (9, 0)][index])
        patch.setattr(triton.runtime.driver.active, "get_current_target", lambda: None)
        status, text = doctor("GPU")
        assert status == 0 and "A100, sm_80, has no TMA" in text and "H100, sm_90, has TMA" in text
        patch.setattr(extension, "launcher", lambda: torch.ops.load_library("/no/such/libcuda.so.1"))
        assert_fault(doctor("GPU"), "cannot open the driver")


def test_a_check_that_raises_does_not_stop_the_others(doctor, monkeypatch):
    monkeypatch.setattr("torch_triton_hop.sticky.manifest.default_directory", lambda: 1 / 0)
    status, text = doctor("folders", "Python")
    assert status == 1 and "ZeroDivisionError" in text and sys.executable in text
