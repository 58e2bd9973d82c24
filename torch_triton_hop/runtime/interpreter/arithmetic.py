"""Fixes the operations where some supported version of the interpreter fails or disagrees with the GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import ReduceOps, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from ...compat.triton_interpreter import addressed, load, store
from ...utils.patching import Undo, replace
from .libdevice import call_extern

_original_binary_op = builder.binary_op
_original_min_max = ReduceOps.min_max


def apply_fixes() -> Iterator[Undo]:
    methods = {
        "binary_op": _binary_op,
        "create_minnumf": lambda lhs, rhs: builder.binary_op(lhs, rhs, np.fmin),  # these two ignore NaN
        "create_maxnumf": lambda lhs, rhs: builder.binary_op(lhs, rhs, np.fmax),
        "create_clampf": _clamp,
        "create_umulhi": _high_product,
        "create_histogram": _histogram,
        "create_int_to_ptr": _int_to_pointer,
        "create_descriptor_reduce": _descriptor_reduce,
        "create_extern_elementwise": call_extern,
    }
    for name, method in methods.items():
        yield replace(builder, name, method)
    yield replace(ReduceOps, "min_max", _min_max)
    # Triton 3.6 calls int() on a one-element array, which NumPy refuses from 2.4 on.
    yield replace(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))


def _binary_op(lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
    """Triton's int1 wraps around, whereas NumPy's bool saturates. A comparison would keep the type of its operands."""
    if lhs.data.dtype == np.bool_ and op in (np.add, np.subtract):
        op = np.logical_xor
    result = _original_binary_op(lhs, rhs, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _clamp(value: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
    larger, smaller = (np.fmax, np.fmin) if nans == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
    return builder.binary_op(builder.binary_op(value, low, larger), high, smaller)


def _min_max(reduction: ReduceOps, block: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
    """Over nothing but NaN, the value is NaN. The index is the last: `tl.argmax` keeps the earlier of two only if it
    compares as greater or equal.
    """
    data, axis, keep_dims = block.handle.data, reduction.axis, reduction.keep_dims
    if data.dtype.kind != "f" or not (only_nan := np.isnan(data).all(axis, keepdims=True)).any():
        return _original_min_max(reduction, block, val_reduce_op, idx_reduce_op)

    def filling(reduce: Any, filler: Any) -> Any:
        def reduce_block(*_: Any, **__: Any) -> Any:
            others = reduce(np.where(only_nan, 0, data), axis=axis, keepdims=keep_dims)
            return np.where(only_nan.reshape(np.shape(others)), filler, others)

        return reduce and reduce_block

    last = data.size // only_nan.size - 1
    return _original_min_max(reduction, block, filling(val_reduce_op, np.nan), filling(idx_reduce_op, last))


def _high_product(lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
    """The upper half of the unsigned product. Signed operands take part by their bits."""
    bits = 8 * lhs.data.itemsize
    unsigned = np.dtype(f"uint{bits}")
    wide = object if bits == 64 else np.uint64  # Python's integers, where NumPy has none that is wide enough
    product = lhs.data.astype(unsigned).astype(wide) * rhs.data.astype(unsigned).astype(wide)
    return TensorHandle((product // 2**bits).astype(unsigned).astype(lhs.data.dtype), lhs.dtype.scalar)


def _histogram(values: TensorHandle, bins: int, mask: TensorHandle | None) -> TensorHandle:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return TensorHandle(np.bincount(values.data[counted], minlength=bins).astype(np.int32), tl.int32)


def _int_to_pointer(address: TensorHandle, pointer_type: Any) -> TensorHandle:
    """Some builds of Python have their heap below 2**31, and there Triton types a tensor's address as int32."""
    unsigned = address.data.view(f"uint{8 * address.data.itemsize}")
    return TensorHandle(unsigned.astype(np.uint64), pointer_type.scalar)


def _descriptor_reduce(kind: Any, descriptor: Any, value: TensorHandle, offsets: list[TensorHandle]) -> None:
    """Programs run one after another, so a load and a store are atomic enough."""
    kinds = ir.DESCRIPTOR_REDUCE_KIND
    combine = {
        kinds.ADD: np.add,
        kinds.MIN: np.fmin,
        kinds.MAX: np.fmax,
        kinds.AND: np.bitwise_and,
        kinds.OR: np.bitwise_or,
        kinds.XOR: np.bitwise_xor,
    }[kind]
    pointers, inside = addressed(descriptor, offsets)
    store(pointers, builder.binary_op(load(pointers, inside), value, combine), inside)
