"""For test_backend.py. It never imports the plugin itself, and prints what it finds as JSON."""

import json
import sys

import torch
import torch._inductor.compile_fx
import triton
import triton.language as tl
from torch._dynamo.output_graph import OutputGraph
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def double_kernel(src, dst):
    dst.store([0], src.load([0]) * 2)


@triton.jit
def clear_kernel(out):
    tl.store(out, 0)


def double(x):
    out = torch.empty_like(x)
    double_kernel[(1,)](TensorDescriptor.from_tensor(x, [16]), TensorDescriptor.from_tensor(out, [16]))
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, gradient):
        return double(gradient * 1)


def with_a_break(x):
    y = Double.apply(x)
    torch._dynamo.graph_break()
    return Double.apply(y)


def ops_that_another_backend_gets():
    class Seen(Exception):
        pass

    def backend(module, inputs):
        raise Seen(module.code)

    try:
        torch.compile(lambda x: clear_kernel[(1,)](x), backend=backend, fullgraph=True)(torch.ones(16, device=DEVICE))
    except Exception as error:
        return [name for name in ("triton_kernel_wrapper_mutation", "triton_hop_mutation") if name in str(error)]


def settings_of_inductor(**arguments):
    seen, original = [], torch._inductor.compile_fx.compile_fx
    torch._inductor.compile_fx.compile_fx = lambda module, _, config_patches, **__: (
        seen.append(config_patches) or module
    )
    torch.compile(lambda x: x + 1, backend="triton_hop", **arguments)(torch.ones(1))
    torch._inductor.compile_fx.compile_fx = original
    return seen


found = {"imported before": "torch_triton_hop" in sys.modules}
unpatched = OutputGraph.call_user_compiler
x = torch.ones(16, device=DEVICE, requires_grad=True)
out = torch.compile(with_a_break, backend="triton_hop")(x)
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
torch.compile(with_a_break, backend="triton_hop")(x)
found["graphs of a second call"] = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
found["another backend gets"] = ops_that_another_backend_gets()
out.sum().backward()
found["results"] = [out.unique().tolist(), x.grad.unique().tolist()]
found["breaks"] = len(torch._dynamo.utils.counters["graph_break"])
found["mode"] = settings_of_inductor(mode="reduce-overhead")
found["options"] = settings_of_inductor(options={"epilogue_fusion": False})

with sys.modules["torch_triton_hop"].install():
    found["installed, another backend gets"] = ops_that_another_backend_gets()
    torch.compile(lambda x: x + 2, backend="triton_hop", options={"size_asserts": False})(x.new_empty(0))
    found["and still"] = ops_that_another_backend_gets()
found["capture is off"] = OutputGraph.call_user_compiler is unpatched

try:
    torch.compile(lambda x: x + 3, backend=lambda *graph: torch._dynamo.lookup_backend("triton_hop")(*graph))(x)
except Exception as error:
    found["behind another backend"] = "NotInstalledError" in str(error)
torch.compiler.reset()
print(json.dumps(found))
