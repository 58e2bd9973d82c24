"""Runs a package's launches without a GPU: the mock driver hands each one to Triton's interpreter.

Only what the generated C++ gives the driver is used, decoded by the real Hopper binary's own idea of its parameters.
"""

import contextlib
import ctypes
import re
import struct
import subprocess
import traceback
from pathlib import Path
from unittest import mock

import torch
import triton.backends.nvidia
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_triton_hop.compat.triton_compiler import HOPPER
from torch_triton_hop.compat.triton_language import LANGUAGE_LOCK
from torch_triton_hop.description.address import Address
from torch_triton_hop.description.constants import make_tuple
from torch_triton_hop.description.launch import Call
from torch_triton_hop.runtime.interpreter import execute

PTX_PARAMETER = re.compile(r"^\s*\.param .*?\.[a-z](\d+) .*?_param_\d+(?:\[(\d+)\])?,?$", re.MULTILINE)
FORMATS = {"u1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
FORMATS |= {"fp16": "e", "fp32": "f", "fp64": "d"}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64, "i64": torch.int64}
DTYPES |= {"bf16": torch.bfloat16, "i16": torch.int16, "i32": torch.int32}
ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
)


def build_library(folder):
    """With the real cuda.h, which checks the plugin's own copies of the driver's types and numbers."""
    path, headers = Path(folder) / "libmock.so", Path(triton.backends.nvidia.__path__[0]) / "include"
    source = Path(__file__).with_name("mock_libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", "-o", path, source], check=True)
    return path


def fail_call(library, name):
    (ctypes.c_char * 64).in_dll(library, "failing_call").value = name.encode()


def set_on_launch(library, callback):
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(callback, ctypes.c_void_p).value


def contexts(device):
    """The mock's current context before, during and after a launch on the device, in each case that can arise."""
    primary, green = 100 + device, 200 + device
    return {
        "primary": (primary, primary, primary),
        "green": (green, green, green),
        "other device": (primary + 1, primary, primary + 1),
        "green of another device": (green + 1, primary, green + 1),
        "new thread": (0, primary, primary),
    }


def parameter_sizes(binary):
    return [int(bits) // 8 * int(count or 1) for bits, count in PTX_PARAMETER.findall(binary.asm["ptx"])]


class MockGpu:
    def __init__(self, path, monkeypatch):
        from torch_triton_hop.inductor.aoti import binaries, codegen

        self.library, self.compiled, self.launched = ctypes.CDLL(str(path)), [], []
        self._callback = ON_LAUNCH(self._on_launch)
        fail_call(self.library, "")
        set_on_launch(self.library, self._callback)
        source, compile_binary = codegen.read_with_headers, binaries._compile

        def recording(*args):
            self.compiled.append(compile_binary(*args))
            return self.compiled[-1]

        monkeypatch.setattr(binaries, "_compile", recording)
        monkeypatch.setattr(binaries, "gpu_of", lambda device: binaries.Gpu(HOPPER, 227 * 1024))
        monkeypatch.setattr(codegen, "read_with_headers", lambda *at: source(*at).replace("libcuda.so.1", str(path)))

    def _on_launch(self, cubin, geometry, values):
        try:
            # Where an assumption made no difference to the cubin, it need not hold.
            equals = (each for each in self.compiled if _starts_with(cubin, each.kernel))
            equals = (each for each in equals if _settings(each.metadata) == geometry[3:8])
            binary = min(equals, key=lambda each: len(each.src.constants) + sum(map(len, each.src.attrs.values())))
            self.launched.append(binary)
            run_binary(binary, geometry, values)
        except Exception:
            traceback.print_exc()
            return 719
        return 0


def _starts_with(address, data):
    """In steps, so as not to read past the end of a shorter cubin."""
    return all(
        ctypes.string_at(address + i, len(part)) == part for i in range(0, len(data), 64) if (part := data[i : i + 64])
    )


def _settings(metadata):
    attributes = metadata.num_ctas, metadata.launch_cooperative_grid, metadata.launch_pdl
    return [metadata.num_warps * 32, metadata.shared, *attributes]


def run_binary(binary, geometry, values):
    metadata, source, (x, y, z) = binary.metadata, binary.src, geometry[:3]
    raw = [ctypes.string_at(values[i], size) for i, size in enumerate(parameter_sizes(binary))]
    assert _settings(metadata) == geometry[3:8]
    assert x % metadata.num_ctas == 0
    args = [_argument(source, (index,), kind, raw) for index, kind in enumerate(source.signature.values())]
    scratch, profiler_scratch = (struct.unpack("Q", each)[0] for each in raw)
    assert (bool(scratch), profiler_scratch) == (bool(metadata.global_scratch_size), 0)
    ctypes.memset(scratch, 0xFF, x * y * z * metadata.global_scratch_size)
    run_on_device(source.fn, (x // metadata.num_ctas, y, z), args)


def run_on_device(kernel, grid, args):
    """A GPU tells no hook and no profiler."""
    with LANGUAGE_LOCK, mock.patch.object(execute, "announce_launch", contextlib.nullcontext):
        execute.interpret(kernel, grid, Call(tuple(args), {}))


def _argument(source, path, kind, raw):
    if isinstance(kind, tuple):
        items = [_argument(source, (*path, index), each, raw) for index, each in enumerate(kind)]
        return make_tuple(items, getattr(kind, "_fields", None))
    if kind == "constexpr":
        return source.constants[path]
    if kind.startswith("tensordesc"):
        return _descriptor(*re.search(r"<(\w+)\[(.*?)\]", kind).groups(), raw)
    if kind == "bf16":
        return struct.unpack("f", b"\0\0" + raw.pop(0))[0]
    (value,) = struct.unpack(FORMATS.get(kind, "Q"), raw.pop(0))
    assert not source.attrs.get(path) or value % 16 == 0, f"the binary takes {value} for a multiple of 16"
    return Address(value, DTYPES[kind[1:]]) if kind.startswith("*") else value


def _descriptor(type_name, block_text, raw):
    dtype, block = DTYPES[type_name], list(map(int, block_text.split(",")))
    _, rank, address, columns, rows, row_bytes, block_columns, block_rows, _, fill, *_ = struct.unpack(
        "16Q", raw.pop(0)
    )
    shape, strides = ([struct.unpack(layout, raw.pop(0))[0] for _ in range(rank)] for layout in "iq")
    assert (shape, strides) == ([rows, columns][-rank:], [row_bytes // dtype.itemsize, 1][-rank:])
    assert all(size % box == 0 for size, box in zip(block[::-1], (block_columns, block_rows), strict=False))
    return TensorDescriptor(Address(address, dtype), shape, strides, block, "nan" if fill else "zero")
