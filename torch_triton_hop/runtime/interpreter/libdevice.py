"""NVIDIA's libdevice on NumPy arrays.

Triton's own bindings check the types and pick a symbol, such as `__nv_tanhf`. Most symbols are functions of C's math
library, with the same special values, so that computes them. The tables have the rest.
"""

import contextlib
import ctypes
import functools
import platform
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

Function = Callable[..., Any]

_LIBM = "libm.so.6"
_IN_LIBM = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10 exp2 expm1 fabs fdim floor
    fmod hypot j0 j1 ldexp lgamma log log10 log1p log2 logb nearbyint pow remainder rint round scalbn sin sinh tan tanh
    tgamma trunc y0 y1
"""
# The arguments of `fesetround`.
_ROUNDING_MODES = {
    "x86_64": {"rd": 0x400, "ru": 0x800, "rz": 0xC00},
    "aarch64": {"rd": 0x800000, "ru": 0x400000, "rz": 0xC00000},
}
_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_INT_MIN, _INT_MAX = -(2**31), 2**31 - 1


def call_extern(library: str, path: str, symbol: str, args: list[TensorHandle], kind: Any, *_: Any) -> TensorHandle:
    """The builder's `create_extern_elementwise`."""
    dtype = np.dtype(_get_np_dtype(kind.scalar))
    function = _find(symbol.removeprefix("__nv_"), dtype) if symbol.startswith("__nv_") else None
    if function is None:
        raise NotImplementedError(f"the external function {symbol}")
    result = function(*np.broadcast_arrays(*(each.data for each in args)))
    return TensorHandle(np.asarray(result).astype(dtype), kind.scalar)


@functools.cache
def _find(name: str, dtype: np.dtype[Any]) -> Function | None:
    if re.fullmatch(r"[a-z]+_as_[a-z]+", name):
        return lambda x: x.view(dtype)
    if found := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r[nzdu])", name):
        to_whole, integer = _TO_WHOLE[found[2]], np.dtype(f"{found[1]}int{8 * dtype.itemsize}")
        return lambda x: _to_integer(to_whole(x), integer)
    if found := re.fullmatch(r"(?:u?int|u?ll|double)2(?:float|double)_(r[nzdu])", name):
        return _rounding(found[1], lambda x: _convert(x, dtype))
    if found := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?(?:_(r[nzdu]))?", name):
        return _rounding(found[2] or "rn", _ROUNDED_ONCE[found[1]])
    for each in (name, name.removesuffix("f"), name.removesuffix("d")):  # the suffix says which type it takes
        if each in _ON_BITS:
            return _ON_BITS[each]
        if each in _IN_DOUBLE:
            return functools.partial(_call_in_double, _IN_DOUBLE[each])
    return None


def _call_in_double(function: Function, *args: Any) -> Any:
    return function(*(each.astype(np.float64) if each.dtype.kind == "f" else each for each in args))


def _libm(name: str, *args: Any) -> Any:
    """Calls a function of C on each element. Its result has the type of its first floating-point argument."""
    dtype = next(each.dtype for each in args if each.dtype.kind == "f")
    types = map(np.ctypeslib.as_ctypes_type, (dtype, *(each.dtype for each in args)))
    function = ctypes.PYFUNCTYPE(*types)((name + "f" * (dtype == np.float32), _library()))
    results = map(function, *(each.ravel().tolist() for each in args))
    return np.fromiter(results, dtype).reshape(args[0].shape)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBM)


def _special(name: str, x: Any) -> Any:
    return getattr(torch.special, name)(torch.from_numpy(np.array(x))).numpy()


def _rounding(mode: str, function: Function) -> Function | None:
    """The function under a rounding mode of the CPU's. None if it is not known how to set that."""
    if mode == "rn":
        return function
    modes = _ROUNDING_MODES.get(platform.machine())
    return None if modes is None else _cpu_rounding(modes[mode])(function)


@contextlib.contextmanager
def _cpu_rounding(mode: int) -> Iterator[None]:
    before = _library().fegetround()
    _library().fesetround(mode)
    try:
        yield
    finally:
        _library().fesetround(before)


def _convert(x: Any, dtype: np.dtype[Any]) -> Any:
    """A CPU may convert an unsigned number by a subtraction, whose zero is negative when it rounds down."""
    return np.abs(x.astype(dtype)) if x.dtype.kind == "u" else x.astype(dtype)


def _to_integer(whole: Any, dtype: np.dtype[Any]) -> Any:
    """Saturates, as PTX's `cvt` does. NaN gives 0 if both types have 32 bits, and otherwise the highest bit alone."""
    limits = np.iinfo(dtype)
    for_nan = 0 if whole.itemsize == dtype.itemsize == 4 else limits.min or 2 ** (limits.bits - 1)
    conditions = [np.isnan(whole), whole >= float(limits.max + 1), whole <= float(limits.min)]
    return np.select(conditions, list(np.array([for_nan, limits.max, limits.min], dtype)), whole.astype(dtype))


def _sinpi(x: Any) -> Any:
    """Reduces the argument before it is multiplied, which is exact, so that a whole number gives 0."""
    nearest = np.rint(x)
    sine = np.sin(np.pi * (x - nearest)) * np.where(nearest % 2, -1, 1)
    return np.where(x == nearest, x * 0, sine)


def _cospi(x: Any) -> Any:
    distance = np.abs(x - 2 * np.rint(x / 2))  # to an even number
    return np.sin(np.pi * (0.5 - distance))


def _erfcinv(x: Any) -> Any:
    return np.where(x < 0.5, -_special("ndtri", x / 2) / np.sqrt(2), _special("erfinv", 1 - x))


def _bessel_i(order: int, x: Any) -> Any:
    return np.where(np.isinf(x), np.sign(x) ** order * np.inf, _special(f"i{order}", x))


def _bessel(name: str, order: Any, x: Any) -> Any:
    return np.where(order < 0, np.nan, _libm(name, order, x))


def _norm(*sides: Any) -> Any:
    return functools.reduce(np.hypot, sides)


def _ilogb(x: Any) -> Any:
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [_INT_MAX, _INT_MIN], np.frexp(x)[1] - 1)


def _fast_divide(x: Any, y: Any) -> Any:
    """It multiplies by the reciprocal, which is 0 for the largest divisors."""
    return np.where(np.abs(y) > 2.0**126, x * np.copysign(0.0, y), x / y)


def _on_integers(function: Function, is_signed: bool = True) -> Function:
    """Applies a function of Python's integers, which cannot overflow, and keeps the low 64 bits of each result."""

    def apply(*args: Any) -> Any:
        numbers = (each.view(f"{'' if is_signed else 'u'}int{8 * each.itemsize}").ravel().tolist() for each in args)
        return np.array([each % 2**64 for each in map(function, *numbers)], np.uint64).reshape(args[0].shape)

    return apply


def _permute_bytes(low: int, high: int, selector: int) -> int:
    source = (high << 32 | low).to_bytes(8, "little")
    return int.from_bytes(bytes(source[selector >> shift & 7] for shift in (0, 4, 8, 12)), "little")


def _signed_24(number: int) -> int:
    return (number + 2**23) % 2**24 - 2**23


_ROUNDED_ONCE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "fma": functools.partial(_libm, "fma"),
}

# These are computed in float64, and then rounded to the result's type.
_IN_DOUBLE: dict[str, Function] = {
    **{name: functools.partial(_libm, name) for name in _IN_LIBM.split()},
    **{f"fast_{name}": functools.partial(_libm, name) for name in ("sin", "cos", "tan", "exp", "exp10")},
    **{f"fast_{name}": functools.partial(_libm, name) for name in ("log", "log2", "log10")},
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    "cospi": _cospi,
    "cyl_bessel_i0": functools.partial(_bessel_i, 0),
    "cyl_bessel_i1": functools.partial(_bessel_i, 1),
    "erfcinv": _erfcinv,
    "erfcx": functools.partial(_special, "erfcx"),
    "erfinv": functools.partial(_special, "erfinv"),
    "fast_fdivide": _fast_divide,
    "fast_pow": lambda x, y: np.exp2(y * np.log2(x)),
    "ilogb": _ilogb,
    "jn": functools.partial(_bessel, "jn"),
    "llrint": lambda x: _to_integer(np.rint(x), np.dtype(np.int64)),
    "llround": lambda x: _to_integer(_libm("round", x), np.dtype(np.int64)),
    "normcdf": lambda x: _libm("erfc", -x / np.sqrt(2)) / 2,
    "normcdfinv": functools.partial(_special, "ndtri"),
    "powi": lambda x, exponent: _libm("pow", x, exponent.astype(np.float64)),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "saturate": lambda x: np.where(x > 0, np.minimum(x, 1), 0),
    "sinpi": _sinpi,
    "yn": functools.partial(_bessel, "yn"),
}

_SIGNED_OR_NOT: dict[str, Function] = {
    "hadd": lambda x, y: (x + y) >> 1,
    "rhadd": lambda x, y: (x + y + 1) >> 1,
    "mulhi": lambda x, y: x * y >> 32,
    "mul64hi": lambda x, y: x * y >> 64,
    "sad": lambda x, y, z: abs(x - y) + z,
}

# These take their arguments as they are.
_ON_BITS: dict[str, Function] = {
    **{name: _on_integers(function) for name, function in _SIGNED_OR_NOT.items()},
    **{f"u{name}": _on_integers(function, is_signed=False) for name, function in _SIGNED_OR_NOT.items()},
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("ffs", "ffsll"), _on_integers(lambda x: (x & -x).bit_length())),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("popc", "popcll"), _on_integers(int.bit_count, is_signed=False)),
    "brev": _on_integers(lambda x: int(f"{x:032b}"[::-1], 2), is_signed=False),
    "brevll": _on_integers(lambda x: int(f"{x:064b}"[::-1], 2), is_signed=False),
    "byte_perm": _on_integers(_permute_bytes, is_signed=False),
    "clz": _on_integers(lambda x: 32 - x.bit_length(), is_signed=False),
    "clzll": _on_integers(lambda x: 64 - x.bit_length(), is_signed=False),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | low.view(np.uint32)).view(np.float64),
    "isinf": np.isinf,
    "isnan": np.isnan,
    "mul24": _on_integers(lambda x, y: _signed_24(x) * _signed_24(y)),
    "nextafter": np.nextafter,
    "signbit": np.signbit,
    "umul24": _on_integers(lambda x, y: (x % 2**24) * (y % 2**24)),
}
