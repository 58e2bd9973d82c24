"""The captured graphs, as text. EXPECTTEST_ACCEPT=1 refreshes them."""

import pytest
import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from support import double, legacy_kernel, run_python, tile_kernel
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

pytestmark = [pytest.mark.usefixtures("legacy_tma"), pytest.mark.usefixtures("plugin")]


@triton.jit
def copy_1d(src, dst):
    dst.store([0], src.load([0]))


@triton.jit
def legacy_2d(src, dst):
    tl._experimental_descriptor_store(dst, tl._experimental_descriptor_load(src, [0, 0], [16, 32], tl.float32), [0, 0])


def new_1d(x, out):
    copy_1d[(1,)](TensorDescriptor.from_tensor(x, [32]), TensorDescriptor.from_tensor(out, [32]))


def new_2d(x, out):
    source = TensorDescriptor(x, x.shape, x.stride(), [16, 32], padding="nan")
    tile_kernel[(x.shape[0] // 16, 2)](source, TensorDescriptor.from_tensor(out, [16, 32]))


def old_1d(x, out):
    source, destination = (tth.create_1d_tma_descriptor(t.data_ptr(), x.shape[0], 32, 4) for t in (x, out))
    legacy_kernel[(x.shape[0] // 32,)](source, destination, 32, tl.float32)


def old_2d(x, out):
    legacy_2d[(1,)](*(tth.create_2d_tma_descriptor(t.data_ptr(), *x.shape, 16, 32, 4) for t in (x, out)))


def graphs(fn, *shape, dynamic=False):
    x, out = torch.zeros(shape), torch.zeros(shape)
    for tensor in (x, out) if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    return tth.testing.captured_graphs(fn, x, out)


def test_new_api_1d_static():
    captured = graphs(new_1d, 64)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, L_x_ : torch.Tensor, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "copy_1d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "copy_1d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': arg0_1, 'dst': arg1_1},
        tma_descriptor_metadata = {'src': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_new_api_1d_dynamic():
    captured = graphs(new_1d, 64, dynamic=True)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, s77 : torch.SymInt, L_x_ : torch.Tensor, s41 : torch.SymInt, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "copy_1d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [s77], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [s41], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1, arg2_1, arg3_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "copy_1d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': arg1_1, 'dst': arg3_1},
        tma_descriptor_metadata = {'src': {'shape': [arg0_1], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [arg2_1], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_new_api_2d_static():
    captured = graphs(new_2d, 32, 64)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, L_x_ : torch.Tensor, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "tile_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [2, 2, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'nan'}, 'dst': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "tile_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [2, 2, 1],
        arguments = {'src': arg0_1, 'dst': arg1_1},
        tma_descriptor_metadata = {'src': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'nan'}, 'dst': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [64, 1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [64, 1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_new_api_2d_dynamic():
    captured = graphs(new_2d, 32, 64, dynamic=True)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, s77 : torch.SymInt, L_x_ : torch.Tensor, s41 : torch.SymInt, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    floordiv = s77 // 16
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "tile_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [floordiv, 2, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [s77, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'nan'}, 'dst': {'shape': [s41, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1, arg2_1, arg3_1):
    floordiv = arg0_1 // 16
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "tile_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [floordiv, 2, 1],
        arguments = {'src': arg1_1, 'dst': arg3_1},
        tma_descriptor_metadata = {'src': {'shape': [arg0_1, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'nan'}, 'dst': {'shape': [arg2_1, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [64, 1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [64, 1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_old_api_1d_static():
    captured = graphs(old_1d, 64)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, L_x_ : torch.Tensor, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "legacy_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32", "BLOCK": {"constant": 32}, "DTYPE": {"constant": {"dtype": "fp32"}}}, "positional": 4, "writes": ["dst"], "version": 1}',
        grid = [2, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "legacy_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32", "BLOCK": {"constant": 32}, "DTYPE": {"constant": {"dtype": "fp32"}}}, "positional": 4, "writes": ["dst"], "version": 1}',
        grid = [2, 1, 1],
        arguments = {'src': arg0_1, 'dst': arg1_1},
        tma_descriptor_metadata = {'src': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [64], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_old_api_1d_dynamic():
    captured = graphs(old_1d, 64, dynamic=True)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, s77 : torch.SymInt, L_x_ : torch.Tensor, s41 : torch.SymInt, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    floordiv = s77 // 32
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "legacy_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32", "BLOCK": {"constant": 32}, "DTYPE": {"constant": {"dtype": "fp32"}}}, "positional": 4, "writes": ["dst"], "version": 1}',
        grid = [floordiv, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [s77], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [s77], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1, arg2_1, arg3_1):
    floordiv = arg0_1 // 32
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "legacy_kernel", "parameters": {"src": "descriptor float32", "dst": "descriptor float32", "BLOCK": {"constant": 32}, "DTYPE": {"constant": {"dtype": "fp32"}}}, "positional": 4, "writes": ["dst"], "version": 1}',
        grid = [floordiv, 1, 1],
        arguments = {'src': arg1_1, 'dst': arg3_1},
        tma_descriptor_metadata = {'src': {'shape': [arg0_1], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}, 'dst': {'shape': [arg0_1], 'strides': [1], 'block_shape': [32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_old_api_2d_static():
    captured = graphs(old_2d, 32, 64)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, L_x_ : torch.Tensor, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "legacy_2d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}, 'dst': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "legacy_2d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': arg0_1, 'dst': arg1_1},
        tma_descriptor_metadata = {'src': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}, 'dst': {'shape': [32, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [64, 1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [64, 1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_old_api_2d_dynamic():
    captured = graphs(old_2d, 32, 64, dynamic=True)
    assert_expected_inline(
        captured.dynamo,
        """\
def forward(self, s77 : torch.SymInt, L_x_ : torch.Tensor, s41 : torch.SymInt, L_out_ : torch.Tensor):
    l_x_ = L_x_
    l_out_ = L_out_
    triton_hop_mutation = torch.ops.higher_order.triton_hop_mutation('{"kernel": "legacy_2d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': l_x_, 'dst': l_out_},
        tma_descriptor_metadata = {'src': {'shape': [s77, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}, 'dst': {'shape': [s77, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}})
    return ()
""",
    )
    assert_expected_inline(
        captured.functional,
        """\
def forward(self, arg0_1, arg1_1, arg2_1, arg3_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "legacy_2d", "parameters": {"src": "descriptor float32", "dst": "descriptor float32"}, "positional": 2, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': arg1_1, 'dst': arg3_1},
        tma_descriptor_metadata = {'src': {'shape': [arg0_1, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}, 'dst': {'shape': [arg0_1, 64], 'strides': [64, 1], 'block_shape': [16, 32], 'padding': 'zero'}},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [64, 1]}, 'dst': {'base': 1, 'offset': 0, 'strides': [64, 1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_views_of_one_base():
    def fn(x, out):
        double(out[:16], out[32:48])

    assert_expected_inline(
        graphs(fn, 64).functional,
        """\
def forward(self, arg0_1):
    triton_hop_functional = torch.ops.higher_order.triton_hop_functional('{"kernel": "double_kernel", "parameters": {"src": "pointer float32", "dst": "pointer float32", "n": "scalar", "BLOCK": {"constant": 64}}, "positional": 3, "writes": ["dst"], "version": 1}',
        grid = [1, 1, 1],
        arguments = {'src': arg0_1, 'dst': arg0_1, 'n': 16},
        tma_descriptor_metadata = {},
        views = {'src': {'base': 0, 'offset': 0, 'strides': [1]}, 'dst': {'base': 0, 'offset': 128, 'strides': [1]}}, serial = 0)
    getitem = triton_hop_functional[0]
    return (getitem,)
""",
    )


def test_text_does_not_depend_on_earlier_calls():
    first = graphs(new_1d, 64)
    graphs(new_1d, 128)
    assert graphs(new_1d, 64) == first


@pytest.mark.once
@pytest.mark.long
def test_text_is_the_same_in_another_process():
    code = "import sys; sys.path.append('test/capture')\n"
    code += "import test_graphs as t; print(t.graphs(t.new_2d, 32, 64, dynamic=True))"
    assert run_python("-c", code, PYTHONHASHSEED="7").strip() == str(graphs(new_2d, 32, 64, dynamic=True))


def test_modules_and_backward_graphs():
    from torch_triton_hop.demo.mlp import MLP

    captured = tth.testing.captured_graphs(MLP(32, 32, 1).half(), torch.ones(32, 32, dtype=torch.float16))
    assert captured.dynamo.count("higher_order.triton_hop_mutation(") == 6
    assert captured.functional.count("higher_order.triton_hop_functional(") == 2
