"""What a user gets: the wheel, the demo and the examples."""

import runpy
import shutil
import zipfile

import pytest
from support import ROOT, run_python

from torch_triton_hop.demo.run import run_demo


@pytest.mark.once
@pytest.mark.long
def test_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_triton_hop", source / "torch_triton_hop")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.filename.endswith("-py3-none-any.whl")
        data = (
            "py.typed",
            "runtime/launcher/csrc/launcher.c",
            "runtime/launcher/csrc/driver.h",
            "inductor/aoti/package.h",
        )
        assert {f"torch_triton_hop/{name}" for name in data} <= set(wheel.namelist())
        wheel.extractall(site)
    printed = run_python("-m", "torch_triton_hop", "demo", "--verbose", cwd=site)
    assert printed.count("persistent_matmul writes `c`") == 6
    assert "tma_descriptor_metadata" in printed
    assert printed.endswith("\nOK\n")


@pytest.mark.once
def test_demo_prints_a_few_lines(capsys):
    assert run_demo(verbose=False)
    printed = capsys.readouterr().out
    assert "Captured 6 launches" in printed and "tma_descriptor_metadata" not in printed
    assert len(printed.splitlines()) <= 10


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.once
def test_example(path, capsys, plugin, legacy_tma):
    """As `python path` runs it, but in this process. The fixtures undo its `install()` and `enable_legacy_tma()`."""
    runpy.run_path(str(path), run_name="__main__")
    assert "matches" in capsys.readouterr().out


def test_each_example_is_listed():
    listed = (ROOT / "examples" / "README.md").read_text()
    assert [path.name for path in (ROOT / "examples").glob("*.py") if f"({path.name})" not in listed] == []
