"""An empty tensor has the address 0. A GPU's compiler drops a load from it that nothing uses, but the interpreter
would end the process.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from ...utils.patching import Undo, replace

_UNMAPPED_BYTES = 4096


class _Poison(TensorHandle):
    """The result of such a load, which raises only if it is used."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.attr = dtype, dict[str, Any]()

    @property
    def data(self) -> NoReturn:
        raise ValueError("the value was loaded from a null pointer, such as an empty tensor's")

    def clone(self) -> "_Poison":
        return self


def apply_fixes() -> Iterator[Undo]:
    original_load, original_store = builder.create_masked_load, builder.create_masked_store

    def load(pointers: TensorHandle, mask: TensorHandle, *args: Any, **kwargs: Any) -> TensorHandle:
        if _is_null(pointers, mask):
            return _Poison(pointers.get_element_ty())
        return original_load(pointers, mask, *args, **kwargs)

    def store(pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any, **kwargs: Any) -> Any:
        if _is_null(pointers, mask):
            raise ValueError("a store to a null pointer, such as an empty tensor's")
        return original_store(pointers, value, mask, *args, **kwargs)

    yield replace(builder, "create_masked_load", load)
    yield replace(builder, "create_masked_store", store)


def _is_null(pointers: TensorHandle, mask: TensorHandle) -> bool:
    return bool(((pointers.data < _UNMAPPED_BYTES) & mask.data).any())
