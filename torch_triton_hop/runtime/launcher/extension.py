"""Builds the C modules on first use, with the helper and the cache that Triton has for its own launchers."""

import contextlib
import ctypes
import dataclasses
import functools
import re
import threading
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import torch
from triton.runtime.build import compile_module_from_src

from ...compat.private import (
    TORCH_C_FILE,
    DisableTorchDispatch,
    DisableTorchFunction,
    RecordFunctionFast,
    TensorBase,
    alloc_tensor_by_stealing_from_void_ptr,
    is_jit_tracing,
    len_torch_dispatch_stack,
    storage_address,
)
from ...compat.triton_descriptors import DESCRIPTOR_TYPES
from ...errors import DriverError

_TENSOR_GETTERS = ("data_ptr", "dtype", "device_type", "device_index")


@functools.cache
def launcher() -> Any:
    """The C module, built and connected to torch and to the CUDA driver. For other vendors it only dispatches."""
    return load_launcher("libcuda.so.1" if torch.version.cuda else None, _torch_library())


@functools.cache
def start_building() -> threading.Thread:
    """Builds the launcher in a thread. That takes about a second, once for each of Triton's cache folders."""

    def build() -> None:
        with contextlib.suppress(Exception):  # whoever needs the launcher tries again, and gets the error
            _built()

    thread = threading.Thread(target=build, name=__name__)
    thread.start()
    return thread


def build_module(name: str) -> Any:
    return compile_module_from_src(read_with_headers(__package__, f"csrc/{name}.c"), f"triton_hop_{name}")


@functools.cache
def _built() -> Any:
    return build_module("launcher")


def load_launcher(driver_library: str | None, stream_library: ctypes.CDLL) -> Any:
    if start_building.cache_info().currsize:
        start_building().join()
    module, library = _built(), _torch_library()
    module.open_driver(driver_library, DriverError)
    getters = [getattr(library, f"aoti_torch_get_{name}") for name in _TENSOR_GETTERS]
    getters.append(stream_library.aoti_torch_get_current_cuda_stream if driver_library else None)
    module.open_torch(
        [ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters],
        library.aoti_torch_device_type_cuda(),
        *_plain_tensor_types(),
        vars(torch.autograd.profiler),
        RecordFunctionFast,
        len_torch_dispatch_stack,
        is_jit_tracing,
        {each: _fixed_fields(each) for each in DESCRIPTOR_TYPES.values()},
    )
    return module


@functools.cache
def memory_guard() -> Any:
    """The C module that checks how a graph's inputs lie in memory."""
    module = build_module("memory_guard")
    getter = ctypes.cast(_torch_library().aoti_torch_get_data_ptr, ctypes.c_void_p).value
    base = TensorBase
    module.open_torch(base, storage_address, base.data_ptr, getter, _storage_field())
    return module


def read_with_headers(package: str, name: str) -> str:
    """The text of a package's C or C++ file with the headers of csrc/ pasted in, since compilers get one text."""
    headers = files(__package__).joinpath("csrc")
    source = files(package).joinpath(name).read_text()
    return re.sub(r'#include "(.*)"', lambda match: headers.joinpath(match[1]).read_text(), source)


def tensor_behind(handle: int) -> torch.Tensor:
    """The tensor of an AtenTensorHandle. The handle stays its owner's."""
    own = ctypes.c_void_p()
    _torch_library().aoti_torch_new_tensor_handle(ctypes.c_void_p(handle), ctypes.byref(own))
    return alloc_tensor_by_stealing_from_void_ptr(_new_capsule(own, None, None))


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


@functools.cache
def _torch_library() -> ctypes.CDLL:
    """torch's extension module as a library. Its symbols include those of the libraries that it needs."""
    return ctypes.CDLL(TORCH_C_FILE)


def _plain_tensor_types() -> Sequence[type]:
    """The two types whose C++ tensor the launcher may take from right behind the object's header.

    If this build of torch keeps it elsewhere, they are types that no tensor has.
    """
    return (torch.Tensor, torch.nn.Parameter) if _follows_header(_sample()) else (TensorBase,) * 2


def _storage_field() -> int:
    """The offset at which a C++ tensor holds its storage, which the stable interface does not give. -1 if unknown."""
    sample = _sample()
    words = list((ctypes.c_void_p * 8).from_address(sample._cdata))
    storage = storage_address(sample)
    return words.index(storage) * ctypes.sizeof(ctypes.c_void_p) if storage in words and _follows_header(sample) else -1


def _follows_header(tensor: torch.Tensor) -> bool:
    return ctypes.c_void_p.from_address(id(tensor) + object.__basicsize__).value == tensor._cdata


def _sample() -> torch.Tensor:
    with DisableTorchDispatch(), DisableTorchFunction():
        return torch.empty(0, device="cpu")


def _fixed_fields(descriptor_type: Any) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(descriptor_type))
    return tuple(name for name in names if name not in ("base", "shape", "strides"))
