"""What differs in Triton's interpreter between 3.6 and 3.9: mostly how its builder accesses memory."""

from typing import Any

import numpy as np
from triton._C.libtriton import interpreter as native
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder

# Of the builder's methods that are fixed, 3.9 has dropped the first, and 3.6 has yet to get the second.
ABSENT_METHODS = frozenset(
    name for name in ("create_tensor_pointer_load", "create_dot_scaled") if not hasattr(interpreter_builder, name)
)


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
