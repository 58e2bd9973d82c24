"""AOTInductor's options for where a package's binaries go, and which GPUs they are for."""

import ctypes
import os
import re
import subprocess
import zipfile

import pytest
import torch
import triton
import triton.language as tl
from deployed import export, tiled_double
from support import double, numbers
from triton.language.target_info import cuda_capability_geq

from torch_triton_hop.errors import UnsupportedModeError
from torch_triton_hop.inductor.aoti import architectures

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="looks at the mock driver")
FROM_AMPERE = {"aot_inductor.emit_multi_arch_kernel": True, "cuda.arch": "80"}
FOR_WINDOWS = {"aot_inductor.cross_target_platform": "windows", "aot_inductor.package_constants_in_so": False}


def kind_of(image):
    """ "ptx", or the architecture in a cubin's ELF header."""
    header = ctypes.string_at(image, 52)
    return header[49 if header[8] >= 8 else 48] if header.startswith(b"\x7fELF") else "ptx"


@without_gpu
@pytest.mark.long
def test_each_gpu_gets_an_image_that_it_can_load(gpu, package, monkeypatch, tmp_path, refused):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0;10.0+PTX")
    x, offered, takes = numbers("cpu", 100), [], []
    package(export(double, x, dynamic=None), **FROM_AMPERE, **{"aot_inductor.embed_kernel_binary": True})

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def on_load(image):
        offered.append(image)
        return offered[0] if kind_of(image) in takes else None

    monkeypatch.setattr(
        ctypes.c_void_p.in_dll(gpu.library, "on_load"), "value", ctypes.cast(on_load, ctypes.c_void_p).value
    )
    for count, kind in enumerate([80, 100, 90, "ptx"], 1):
        offered[:], takes[:] = [], [kind]
        assert torch.equal(torch._inductor.aoti_load_package(str(tmp_path / "model.pt2"))(x), x * 2)
        assert len(offered) == count
    offered[:], takes[:] = [], []
    refused(
        "cuModuleLoadData, of a binary for sm_80",
        run := torch._inductor.aoti_load_package(str(tmp_path / "model.pt2")),
        x,
    )
    assert run and ctypes.string_at(offered[-1]).decode() == gpu.launched[-1].asm["ptx"]


@pytest.mark.gpu
def test_a_gpu_runs_the_images_of_an_older_one(package, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    x = numbers("cuda", 100)
    assert torch.equal(package(export(double, x), **FROM_AMPERE)(x), x * 2)


@without_gpu
@pytest.mark.slow
def test_a_package_of_sources_holds_the_binaries(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0;12.0")
    monkeypatch.setattr(architectures, "_warn_of_missing", lambda *args: missing.add(args))
    missing, options = set(), {"aot_inductor.package_cpp_only": True, "aot_inductor.emit_multi_arch_kernel": True}
    program, path = export(tiled_double, numbers("cpu", 16, 32), dynamic=None), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)
    assert missing == {(90, (120,))}
    zipfile.ZipFile(path).extractall(tmp_path)
    (source,) = tmp_path.rglob("*wrapper.cpp")
    assert re.search(r"_others\[\] = {\w+_image_0, nullptr}", source.read_text())
    headers = os.path.join(torch.__path__[0], "include")
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", f"-I{headers}", source], check=True)


@triton.jit
def writes_by_target(x, y):
    tl.store(x if cuda_capability_geq(8) and not cuda_capability_geq(9) else y, 1)


def by_target(x):
    writes_by_target[(1,)](x, y := x + 1)
    return y


@without_gpu
@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (tiled_double, FROM_AMPERE, "older than Hopper"),
        (by_target, FROM_AMPERE, "on sm_80 it writes other tensors"),
        (double, FOR_WINDOWS, "for Windows"),
    ],
)
def test_what_another_target_cannot_have_is_refused_by_name(package, function, options, reason):
    with pytest.raises(Exception, match=reason) as caught:
        package(export(function, numbers("cpu", 16, 32), dynamic=None), **options)
    assert isinstance(getattr(caught.value, "inner_exception", caught.value), UnsupportedModeError)
