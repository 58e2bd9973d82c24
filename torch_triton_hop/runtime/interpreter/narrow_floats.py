"""Fixes the interpreter's arithmetic on bfloat16 and float8.

NumPy has neither, so the interpreter keeps their bits in integers, and then adds, compares and multiplies
those integers. Here each such operation is done in float32 and rounded as the GPU rounds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle, _get_np_dtype
from triton.runtime.interpreter import interpreter_builder as builder

from ...compat.triton_interpreter import ABSENT_METHODS, addressed, load, store
from ...utils.patching import Undo, replace

_TORCH_TYPES = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
    "fp16": torch.float16,
    "fp32": torch.float32,
}

Method = Callable[..., Any]


def apply_fixes() -> Iterator[Undo]:
    elementwise = ("binary_op", "unary_op", "create_fma", "create_erf", "create_rsqrt", "create_dot")
    methods: list[tuple[Any, str, Callable[[Method], Method]]] = [
        *((builder, name, _fix_elementwise) for name in elementwise),
        (builder, "cast_impl", _fix_cast),
        (builder, "create_fp_to_fp", _fix_cast),
        (builder, "create_atomic_rmw", _fix_atomic_add),
        (builder, "create_descriptor_load", _fix_descriptor_padding),
        (builder, "create_tensor_pointer_load", _fix_block_pointer_padding),
        (builder, "create_dot_scaled", _refuse_bfloat16),
        (ReduceOps, "sum", _fix_reduction),
        (ReduceOps, "min_max", _fix_reduction),
        (ScanOps, "cumsum", _fix_reduction),
        (ScanOps, "cumprod", _fix_reduction),
    ]
    for owner, name, fix in methods:
        if name not in ABSENT_METHODS:
            yield replace(owner, name, fix(getattr(owner, name)))
    yield replace(builder, "get_bf16", lambda value: _narrow(np.array([value]), tl.bfloat16))


def _is_narrow(dtype: Any) -> bool:
    return dtype.scalar.is_bf16() or dtype.scalar.is_fp8()


def _holds_narrow(value: Any) -> bool:
    # The result of a comparison keeps its operands' dtype, over bools.
    return isinstance(value, TensorHandle) and _is_narrow(value.dtype) and value.data.dtype != np.bool_


def _torch_type(dtype: Any) -> torch.dtype:
    if dtype.name not in _TORCH_TYPES:
        raise NotImplementedError(f"arithmetic on {dtype}")
    return _TORCH_TYPES[dtype.name]


def _widen(value: Any) -> Any:
    if not _holds_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data))
    return TensorHandle(bits.view(_torch_type(value.dtype.scalar)).float().numpy(), tl.float32)


def _narrow(data: Any, dtype: Any, toward_zero: bool = False) -> TensorHandle:
    exact, torch_type = torch.from_numpy(np.array(data, np.float64)), _torch_type(dtype)
    if dtype.is_fp8():  # the GPU's conversion saturates
        exact = exact.clamp(torch.finfo(torch_type).min, torch.finfo(torch_type).max)
    rounded = exact.to(torch_type)
    bits = rounded.view(getattr(torch, f"uint{dtype.primitive_bitwidth}")).numpy()
    if toward_zero:
        bits = bits - (rounded.double().abs() > exact.abs()).numpy().astype(bits.dtype)
    return TensorHandle(bits.view(_get_np_dtype(dtype)), dtype)


def _fix_elementwise(original: Method) -> Method:
    def method(*args: Any) -> TensorHandle:
        if not any(map(_holds_narrow, args)):
            return original(*args)
        result = original(*map(_widen, args))
        dtype = [each for each in args if isinstance(each, TensorHandle)][-1].dtype.scalar  # a dot's accumulator
        return _narrow(result.data, dtype) if _is_narrow(dtype) and result.data.dtype != np.bool_ else result

    return method


def _fix_cast(_: Method) -> Method:
    def cast(source: TensorHandle, target: Any, rounding: Any = None) -> TensorHandle:
        data, dtype, toward_zero = _widen(source).data, target.scalar, rounding == ir.ROUNDING_MODE.RTZ
        if _is_narrow(dtype) or toward_zero:
            return _narrow(data, dtype, toward_zero)
        return TensorHandle(data.astype(_get_np_dtype(dtype)), dtype)

    return cast


def _fix_atomic_add(original: Method) -> Method:
    def update(kind: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *order: Any) -> Any:
        if kind != ir.ATOMIC_OP.FADD or not _holds_narrow(value):
            return original(kind, pointers, value, mask, *order)
        old = np.zeros_like(value.data)
        for index in zip(*np.nonzero(mask.data), strict=True):  # one at a time: two may share an address
            pointer, addend = (TensorHandle(each.data[index].reshape(1), each.dtype) for each in (pointers, value))
            before = load(pointer, np.ones(1, bool))
            store(pointer, builder.binary_op(before, addend, np.add), np.ones(1, bool))
            old[index] = before.data[0]
        return TensorHandle(old, value.dtype.scalar)

    return update


def _pad_with_nan(block: TensorHandle, inside: Any) -> TensorHandle:
    nan = _narrow(np.array([np.nan]), block.dtype.scalar)
    return TensorHandle(np.where(inside, block.data, nan.data), block.dtype)


def _fix_descriptor_padding(original: Method) -> Method:
    def load_block(descriptor: Any, offsets: Any, *args: Any, **kwargs: Any) -> TensorHandle:
        block = original(descriptor, offsets, *args, **kwargs)
        if descriptor.padding == ir.PADDING_OPTION.PAD_NAN and _holds_narrow(block):
            return _pad_with_nan(block, addressed(descriptor, offsets)[1])
        return block

    return load_block


def _fix_block_pointer_padding(original: Method) -> Method:
    def load_block(pointer: Any, checked: Any, padding: Any, *args: Any) -> TensorHandle:
        block = original(pointer, checked, padding, *args)
        if padding == ir.PADDING_OPTION.PAD_NAN and _holds_narrow(block):
            return _pad_with_nan(block, addressed(pointer, checked)[1])
        return block

    return load_block


def _refuse_bfloat16(original: Method) -> Method:
    def dot_scaled(*args: Any) -> TensorHandle:
        if any(_holds_narrow(each) and each.dtype.scalar.is_bf16() for each in args):
            raise NotImplementedError("tl.dot_scaled of bfloat16, which it would squeeze through float16")
        return original(*args)

    return dot_scaled


def _fix_reduction(original: Method) -> Method:
    """For the reductions and scans that the interpreter hands to NumPy whole."""

    @functools.wraps(original)
    def reduce(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holds_narrow(tensor.handle):
            return original(self, tensor, *args, **kwargs)

        def restore(result: Any) -> Any:
            if isinstance(result, tuple | list):
                return type(result)(map(restore, result))
            return result.to(tensor.dtype) if result.dtype.is_floating() else result  # an index stays

        return restore(original(self, tensor.to(tl.float32), *args, **kwargs))

    return reduce
