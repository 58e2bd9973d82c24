"""A test of what is captured: it fails if a change breaks the graph, adds a copy, or lets the kernel write more.

Run it with pytest or as a script. `EXPECTTEST_ACCEPT=1` rewrites the expected text. It needs `pip install expecttest`.
"""

# ruff: noqa: E501

import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth


@triton.jit
def accumulate_kernel(total, x):
    start = tl.program_id(0) * total.block_shape[0]
    total.store([start], total.load([start]) + x.load([start]))


def add_to_sine(x):
    total = x.sin()  # an op that names no device, so that the text is the same on each
    accumulate_kernel[(triton.cdiv(x.numel(), 128),)](*(TensorDescriptor.from_tensor(t, [128]) for t in (total, x)))
    return total


def test_add_to_sine():
    x = torch.randn(1000, device="cuda" if torch.cuda.is_available() else "cpu")
    with tth.install():
        torch.testing.assert_close(torch.compile(add_to_sine, fullgraph=True)(x), x.sin() + x)
    graphs = tth.testing.captured_graphs(add_to_sine, x)
    assert_expected_inline(
        graphs.functional,
        """\
def forward(self, arg0_1):
    sin = torch.ops.aten.sin.default(arg0_1)
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "accumulate_kernel", "parameters": {"total": "descriptor float32", "x": "descriptor float32"}, "positional": 2, "writes": ["total"], "version": 1}',
        grid = [8, 1, 1],
        arguments = {'total': sin, 'x': arg0_1},
        tma_descriptor_metadata = {'total': {'shape': [1000], 'strides': [1], 'block_shape': [128], 'padding': 'zero'}, 'x': {'shape': [1000], 'strides': [1], 'block_shape': [128], 'padding': 'zero'}},
        views = {'total': {'base': 0, 'offset': 0, 'strides': [1]}, 'x': {'base': 1, 'offset': 0, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


if __name__ == "__main__":
    test_add_to_sine()
    print("the result matches plain PyTorch, and the graph matches the expected text")
