"""The analysis on real TTIR from Triton 3.2.0, in an environment with no torch (requirements/triton-3.2.txt)."""

import importlib.util

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from torch_triton_hop.analysis.points_to import find_effects
from torch_triton_hop.analysis.ttir import read_module


def effects(kernel, types):
    backend, context = make_backend(GPUTarget("cuda", 90, 32)), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
    ttir = source.make_ir(
        backend.parse_options({}), backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    found = find_effects(read_module(ttir), range(len(types)))
    assert all(each.operation.location[0].endswith(".py") for each in found)
    return {(kernel.arg_names[each.argument], each.access.name, each.operation.name) for each in found}


def test_environment():
    assert triton.__version__ == "3.2.0"
    assert importlib.util.find_spec("torch") is None


@triton.jit
def store_block(descriptor, block):
    tl._experimental_descriptor_store(descriptor, block, [0])


def test_descriptor_store_through_a_call_in_a_loop():
    @triton.jit
    def kernel(src, dst, unused):
        for _ in range(tl.program_id(0)):
            store_block(dst, tl._experimental_descriptor_load(src, [0], [64], tl.float32))

    assert effects(kernel, ["nvTmaDesc"] * 3) == {
        ("src", "READ", "tt.experimental_descriptor_load"),
        ("dst", "WRITE", "tt.experimental_descriptor_store"),
    }


def test_tensor_map_built_on_the_device_stands_for_its_tensor():
    @triton.jit
    def kernel(src, dst, src_map, dst_map):
        tl.extra.cuda.experimental_device_tensormap_create1d(src_map, src, 64, 64, tl.float32)
        tl.extra.cuda.experimental_device_tensormap_create1d(dst_map, dst, 64, 64, tl.float32)
        tl.extra.cuda.experimental_tensormap_fenceproxy_acquire(dst_map)
        store_block(dst_map, tl._experimental_descriptor_load(src_map, [0], [64], tl.float32))

    found = effects(kernel, ["*fp32", "*fp32", "*i8", "*i8"])
    assert {(name, operation) for name, access, operation in found if access == "WRITE"} == {
        ("src_map", "tt.experimental_tensormap_create"),
        ("dst_map", "tt.experimental_tensormap_create"),
        ("dst_map", "tt.experimental_descriptor_store"),
        ("dst", "tt.experimental_descriptor_store"),
    }
    assert ("src", "READ", "tt.experimental_descriptor_load") in found
