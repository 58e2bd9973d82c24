"""Chains of tiny in-place launches, and every way to run one. Each adds `step` to `total`, once for each launch."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.runtime.launcher import packing

LAUNCHES, TILE = 100, [16, 32]
WORKLOADS = {"pointers": LAUNCHES, "descriptors": LAUNCHES, "autotuned": LAUNCHES, "one launch": 1}


@triton.jit
def pointer_add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def descriptor_add(x, y, out):
    out.store([0, 0], x.load([0, 0]) + y.load([0, 0]))


tuned_add = triton.autotune(
    [triton.Config({"BLOCK": 512}, num_warps=warps) for warps in (2, 4)], key=["n"], restore_value=["out"]
)(pointer_add)


def chain(workload, decorate=lambda kernel: kernel, launches=None):
    """Descriptors are made for each launch, as real code makes them."""
    plain, described, tuned = map(decorate, (pointer_add, descriptor_add, tuned_add))
    describe, launches = TensorDescriptor.from_tensor, launches or WORKLOADS[workload]

    def pointers(total, step):
        for _ in range(launches):
            plain[(1,)](total, step, total, 512, BLOCK=512)

    def descriptors(total, step):
        for _ in range(launches):
            described[(1,)](describe(total, TILE), describe(step, TILE), describe(total, TILE))

    def autotuned(total, step):
        for _ in range(launches):
            tuned[(1,)](total, step, total, 512)

    return {"descriptors": descriptors, "autotuned": autotuned}.get(workload, pointers)


def eager_with_plugin(workload, total, step):
    tth.install()
    return chain(workload)


def torch_add(workload, total, step):
    def run(total, step):
        for _ in range(WORKLOADS[workload]):
            torch.add(total, step, out=total)

    return run


def compiled(workload, total, step, *, plugin=False, **options):
    if plugin:
        tth.install()
    for tensor in (total, step) if options.get("triton.cudagraphs") else ():
        torch._dynamo.mark_static_address(tensor)  # or a graph that writes its input is not recorded
    return torch.compile(chain(workload), fullgraph=True, dynamic=False, options=options)


def hooked(workload, total, step, **options):
    """With a launch hook that does nothing, as under a profiler. It is set first, since stock reads it only once."""
    triton.knobs.runtime.launch_enter_hook.add(_ignore)
    return compiled(workload, total, step, **options)


def _ignore(metadata):
    pass


def without_c_launcher(workload, total, step):
    """The path that other vendors' GPUs take. Stock takes the same path on all of them."""
    packing.is_launchable = lambda metadata: False
    return compiled(workload, total, step, plugin=True)


def custom_op(workload, total, step):
    launch = chain(workload, launches=1)
    schema = "(Tensor(a!) total, Tensor step) -> ()"
    op = torch.library.custom_op(f"chains::{workload.replace(' ', '_')}", launch, mutates_args=["total"], schema=schema)

    def run(total, step):
        for _ in range(WORKLOADS[workload]):
            op(total, step)

    return torch.compile(run, fullgraph=True, dynamic=False)


def package(workload, total, step):
    class Model(torch.nn.Module):
        def forward(self, total, step):
            run(total, step)
            return step[:0].new_empty(0)

    tth.install()
    run, path = chain(workload), os.path.join(tempfile.mkdtemp(), "model.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(Model(), (total, step)), package_path=path)
    loader = torch._inductor.aoti_load_package(path).loader
    return lambda total, step: loader.run([total, step])


def bare_loop(workload, total, step):
    """Of the same binary, with the parameters packed once."""
    library, c = _bare_library(), ctypes
    if workload == "descriptors":
        described = TensorDescriptor.from_tensor(total, TILE)
        binary = descriptor_add.warmup(described, described, described, grid=None)
        values, memory = [], c.create_string_buffer(128 * 4)
        for index, (tensor, layout) in enumerate(
            zip((total, step, total), binary.metadata.tensordesc_meta, strict=True)
        ):
            tensor_map = (c.c_char * 128).from_buffer(memory, -c.addressof(memory) % 128 + 128 * index)
            assert library.describe(tensor_map, c.c_void_p(tensor.data_ptr()), layout["swizzle"]) == 0
            values += [tensor_map, *map(c.c_int32, TILE), *map(c.c_int64, tensor.stride())]
    else:
        binary = pointer_add.warmup(total, step, total, 512, BLOCK=512, grid=None)
        values = [*(c.c_void_p(each.data_ptr()) for each in (total, step, total)), c.c_int32(512)]
    binary._init_handles()
    values += [c.c_void_p(), c.c_void_p()]  # no scratch memory
    parameters = (c.c_void_p * len(values))(*map(c.addressof, values))
    stream, threads = c.c_void_p(torch.cuda.current_stream().cuda_stream), 32 * binary.metadata.num_warps
    arguments = c.c_void_p(binary.function), threads, binary.metadata.shared, stream, parameters, WORKLOADS[workload]
    return lambda total, step, keep_alive=values: library.loop(*arguments)


@functools.cache
def _bare_library():
    path = Path(tempfile.mkdtemp(), "bare_loop.so")
    folders = [*(f"-I{each}" for each in nvidia.include_dirs), *(f"-L{each}" for each in nvidia.library_dirs())]
    source = Path(__file__).with_name("bare_loop.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", *folders, source, "-l:libcuda.so.1", "-o", path], check=True)
    return ctypes.CDLL(str(path))


CUDA_GRAPHS = {"triton.cudagraphs": True}
STATIC = {"static_launch_user_defined_triton_kernels": True, "compile_threads": 1}  # workers are not told of the first

# Each is given the workload and its tensors, and returns a function of the tensors.
MODES = {
    "bare C loop": bare_loop,
    "torch.add(out=)": torch_add,
    "eager Triton": lambda workload, *tensors: chain(workload),
    "eager Triton, plugin installed": eager_with_plugin,
    "fast_launch": lambda workload, *tensors: chain(workload, tth.fast_launch),
    "custom_op": custom_op,
    "stock": compiled,
    "stock, static launcher": functools.partial(compiled, **STATIC),
    "stock, cpp_wrapper": functools.partial(compiled, cpp_wrapper=True),
    "stock, CUDA graphs": functools.partial(compiled, **CUDA_GRAPHS),
    "stock, launch hook": hooked,
    "plugin": functools.partial(compiled, plugin=True),
    "plugin, cpp_wrapper": functools.partial(compiled, plugin=True, cpp_wrapper=True),
    "plugin, CUDA graphs": functools.partial(compiled, plugin=True, **CUDA_GRAPHS),
    "plugin, launch hook": functools.partial(hooked, plugin=True),
    "plugin, Triton's launcher": without_c_launcher,
    "plugin, AOTInductor": package,
}
