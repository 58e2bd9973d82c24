"""Memory access in Triton's interpreter, whose builder methods differ between 3.6 and 3.9."""

from typing import Any

import numpy as np
from triton._C.libtriton import interpreter as native
from triton.runtime.interpreter import TensorHandle, _get_np_dtype


def load(pointers: TensorHandle, mask: Any) -> TensorHandle:
    element_type = pointers.get_element_ty()
    dtype = _get_np_dtype(element_type)
    return TensorHandle(native.load(pointers.data, mask, np.zeros(pointers.data.shape, dtype), dtype), element_type)


def store(pointers: TensorHandle, value: TensorHandle, mask: Any) -> None:
    native.store(pointers.data, value.data, mask)


def addressed(handle: Any, selection: Any) -> tuple[TensorHandle, Any]:
    """The pointers of a descriptor's or a block pointer's block, and which of them lie inside the tensor."""
    pointers, inside = handle.materialize_pointers(selection)
    return pointers, inside.data if isinstance(inside, TensorHandle) else inside
