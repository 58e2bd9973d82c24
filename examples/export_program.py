"""Exports a model with a kernel for any number of rows, saves it, loads it, and runs it.

The file names the kernel by its module and a hash of its source. So a process that loads it must call `install()` and
be able to import the kernel: keep yours in a module, not in the script. examples/cpp needs no Python at all.
"""

import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

import torch_triton_hop as tth


@triton.jit
def rms_norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside, other=0.0)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(weight + columns, inside), inside)


class RMSNorm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(width))

    def forward(self, x):
        (rows, width), out = x.shape, torch.empty_like(x)
        rms_norm_kernel[(rows,)](x, self.weight, out, width, 1e-6, BLOCK=triton.next_power_of_2(width))
        return out


if __name__ == "__main__":
    tth.install()
    device, width = "cuda" if torch.cuda.is_available() else "cpu", 200
    model, example = RMSNorm(width).to(device), torch.randn(8, width, device=device)
    program = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program.run_decompositions(), Path(folder) / "norm.pt2")
        loaded = torch.export.load(Path(folder) / "norm.pt2").module()

    x = torch.randn(21, width, device=device)
    with torch.no_grad():
        expected = torch.nn.functional.rms_norm(x, [width], model.weight, 1e-6)
        for run in (loaded, torch.compile(loaded, fullgraph=True)):
            torch.testing.assert_close(run(x), expected, rtol=1e-4, atol=1e-4)
    print(f"the loaded program, as it is and compiled, matches rms_norm on {device}")
