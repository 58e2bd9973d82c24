"""Packages a TMA kernel with AOTInductor, and runs the package from main.cpp. Needs a Hopper GPU and a C++ compiler."""

import subprocess
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth


@triton.jit
def double_kernel(src, dst):
    at = [tl.program_id(0) * 16, 0]
    dst.store(at, src.load(at) * 2)


class Double(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        descriptors = [TensorDescriptor.from_tensor(each, [16, 64]) for each in (x, out)]
        double_kernel[(triton.cdiv(x.shape[0], 16),)](*descriptors)
        return out


def build_package(path, device="cuda"):
    with tth.install():
        example, rows = torch.randn(32, 64, device=device), torch.export.Dim("rows")
        program = torch.export.export(Double(), (example,), dynamic_shapes=[{0: rows}])
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def build_program(path):
    home = Path(torch.__file__).parent
    libraries = ["-ltorch", "-ltorch_cpu", "-lc10", *(["-ltorch_cuda"] if torch.version.cuda else [])]
    flags = ["-std=c++20", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    flags += ["-Wl,--no-as-needed"]  # nothing names libtorch_cuda, which registers the runner for GPU packages
    subprocess.run(["c++", Path(__file__).with_name("main.cpp"), "-o", path, *flags, *libraries], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build_package(f"{folder}/model.pt2")
        build_program(f"{folder}/run")
        subprocess.run([f"{folder}/run", f"{folder}/model.pt2"], check=True)
