"""The descriptor API of Triton 3.2, on top of today's TensorDescriptor.

An old descriptor knows the size of its elements but not their type, which the kernel gives at each load. So it
describes integers, and loads and stores bitcast.
"""

import contextlib
import ctypes
import os
import sys
import types
from typing import Any

import torch
import triton.language as tl
import triton.tools
from triton.tools.tensor_descriptor import TensorDescriptor

from .description.address import Address
from .errors import InterpreterLimitError, explained
from .utils.patching import Undo, replace

_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULE_NAME = "triton.tools.experimental_descriptor"

_enabled: list[contextlib.ExitStack] = []


def create_1d_tma_descriptor(ptr: int, dim: int, block_dim: int, element_size: int) -> TensorDescriptor:
    """Describe `dim` contiguous elements at the address `ptr`, to be moved `block_dim` at a time."""
    return TensorDescriptor(UntypedMemory(ptr, element_size), [dim], [1], [block_dim])


def create_2d_tma_descriptor(
    ptr: int, dim1: int, dim0: int, block_dim1: int, block_dim0: int, element_size: int
) -> TensorDescriptor:
    """Describe a contiguous matrix of `dim1` rows and `dim0` columns at the address `ptr`."""
    return TensorDescriptor(UntypedMemory(ptr, element_size), [dim1, dim0], [dim0, 1], [block_dim1, block_dim0])


def enable_legacy_tma() -> Undo:
    """Give Triton back its 3.2 names, until the process ends or, in a `with` statement, until the block does."""
    if _enabled:
        return Undo(None)
    stack = contextlib.ExitStack()
    module = sys.modules[_MODULE_NAME] = _legacy_module()
    stack.callback(sys.modules.pop, _MODULE_NAME)
    stack.enter_context(replace(triton.tools, "experimental_descriptor", module))
    stack.enter_context(replace(tl, "_experimental_descriptor_load", _experimental_descriptor_load))
    stack.enter_context(replace(tl, "_experimental_descriptor_store", _experimental_descriptor_store))
    _enabled.append(stack)
    return Undo(lambda: _enabled.pop().close())


def _legacy_module() -> types.ModuleType:
    module = types.ModuleType(_MODULE_NAME, __doc__)
    vars(module).update(
        create_1d_tma_descriptor=create_1d_tma_descriptor,
        create_2d_tma_descriptor=create_2d_tma_descriptor,
        enable_in_pytorch=lambda: False,  # or Inductor would generate kernels for the real Triton 3.2
    )
    return module


@tl.core.builtin
def _experimental_descriptor_load(
    desc_pointer: Any, offsets: Any, shape: Any, dtype: Any, _semantic: Any = None
) -> Any:
    block = desc_pointer.load(offsets, _semantic=_semantic)
    wanted, described = ([int(size) for size in sizes] for sizes in (shape, block.shape))
    if wanted != described:
        raise ValueError(f"the load asks for a block of {wanted}, but the descriptor was created for {described}")
    return _semantic.bitcast(block, tl.core._unwrap_if_constexpr(dtype))


@tl.core.builtin
def _experimental_descriptor_store(desc_pointer: Any, value: Any, offsets: Any, _semantic: Any = None) -> Any:
    return desc_pointer.store(offsets, _semantic.bitcast(value, desc_pointer.dtype), _semantic=_semantic)


class UntypedMemory(Address):
    """The base of an old descriptor."""

    def __init__(self, address: int, element_size: int) -> None:
        if element_size not in _INTEGER_TYPES:
            raise ValueError(f"element_size must be 1, 2, 4 or 8 bytes, not {element_size}")
        super().__init__(address, _INTEGER_TYPES[element_size])

    # Under TRITON_INTERPRET=1, Triton copies each tensor to the host and back with the methods below.
    # Host memory needs no copy, so they give it nothing to move.

    def untyped_storage(self) -> torch.UntypedStorage:
        if not _is_host_memory(self.address):
            cause = "Triton's interpreter cannot follow a Triton 3.2 descriptor into GPU memory."
            raise InterpreterLimitError(explained(cause, "Unset TRITON_INTERPRET, or use CPU tensors."))
        return torch.UntypedStorage(0)

    def _unchanged(self, *args: Any, **kwargs: Any) -> "UntypedMemory":
        return self

    new_empty = set_ = size = stride = storage_offset = _unchanged


def _is_host_memory(address: int) -> bool:
    """Whether this process can read the address.

    The operating system is made to read a byte, since it reports a fault that would kill the process.
    """
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * 1).from_address(address)) == 1
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
