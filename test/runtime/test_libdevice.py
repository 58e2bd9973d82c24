"""libdevice in the interpreter, against mpmath, exact fractions and the values that CUDA documents.

On a GPU, the same tests confirm the expected values.
"""

import inspect
import math
import re
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_helpers import libdevice as inductors_libdevice
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.cuda.libdevice import tanh as cuda_tanh
from triton.language.extra.libdevice import tanh

from torch_triton_hop.runtime.interpreter import execute
from torch_triton_hop.runtime.interpreter import libdevice as table

pytestmark = pytest.mark.usefixtures("plugin")

INF, NAN = math.inf, math.nan
f32, f64, i32, i64, u32, u64 = torch.float32, torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64


@triton.jit
def apply_kernel(args, out, n, NAME: tl.constexpr):
    i = tl.arange(0, 16)
    function: tl.constexpr = getattr(cuda_libdevice, NAME)
    x = tl.load(args[0] + i, i < n)
    if len(args) == 1:
        result = function(x)
    elif len(args) == 2:
        result = function(x, tl.load(args[1] + i, i < n))
    elif len(args) == 3:
        result = function(x, tl.load(args[1] + i, i < n), tl.load(args[2] + i, i < n))
    else:
        result = function(x, tl.load(args[1] + i, i < n), tl.load(args[2] + i, i < n), tl.load(args[3] + i, i < n))
    tl.static_assert(result.dtype == out.dtype.element_ty or result.dtype == tl.int1)
    tl.store(out + i, result, i < n)


@pytest.fixture
def apply(device):
    def call(name, dtypes, *columns):
        """`dtypes` has those of the arguments and of the result, or is one for all."""
        *given, returned = dtypes if isinstance(dtypes, tuple) else (dtypes,) * (len(columns) + 1)
        args = tuple(torch.tensor(each, dtype=dtype).to(device) for each, dtype in zip(columns, given, strict=True))
        out = torch.empty(len(columns[0]), dtype=returned, device=device)
        if device == "cpu":  # without the analysis, which would take most of the time
            execute.interpret(apply_kernel, (1,), execute.Call((args, out, len(out), name), {}))
        else:
            apply_kernel[(1,)](args, out, len(out), name)
        return out.tolist()

    return call


def norm(*sides):
    return mpmath.sqrt(sum(each**2 for each in sides))


ANY, POSITIVE, UNIT = (
    [-7.25, -0.8125, -(2**-20), 0.375, 1.5625, 5.125],
    [2**-20, 0.375, 1.5625, 20.5],
    [-0.75, 2**-20, 0.5],
)
SAME_NAME = {
    **dict.fromkeys(
        [
            "asinh",
            "atan",
            "ceil",
            "cos",
            "cosh",
            "cospi",
            "erf",
            "erfc",
            "exp",
            "expm1",
            "floor",
            "sin",
            "sinh",
            "sinpi",
            "tan",
            "tanh",
        ],
        ANY,
    ),
    **dict.fromkeys(["cbrt", "log", "log10", "log1p", "sqrt"], POSITIVE),
    **dict.fromkeys(["acos", "asin", "atanh", "erfinv"], UNIT),
    "acosh": [1.25, 30],
}
REFERENCES = {name: (getattr(mpmath, name), points) for name, points in SAME_NAME.items()} | {
    "abs": (abs, ANY),
    "atan2": (mpmath.atan2, ANY, ANY[::-1]),
    "cyl_bessel_i0": (lambda x: mpmath.besseli(0, x), ANY),
    "cyl_bessel_i1": (lambda x: mpmath.besseli(1, x), ANY),
    "erfcinv": (lambda x: mpmath.erfinv(1 - x), [2**-60, 0.375, 0.875, 1.75]),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [*ANY, 100]),
    "exp10": (lambda x: 10**x, ANY),
    "exp2": (lambda x: 2**x, ANY),
    "fdim": (lambda x, y: max(x - y, 0), ANY, ANY[::-1]),
    "fma": (lambda x, y, z: x * y + z, ANY, ANY, ANY[::-1]),
    "hypot": (norm, ANY, ANY[::-1]),
    "j0": (mpmath.j0, ANY),
    "j1": (mpmath.j1, ANY),
    "lgamma": (lambda x: mpmath.log(abs(mpmath.gamma(x))), ANY),
    "log2": (lambda x: mpmath.log(x, 2), POSITIVE),
    "norm3d": (norm, ANY, ANY, ANY[::-1]),
    "norm4d": (norm, ANY, ANY, ANY, ANY[::-1]),
    "normcdf": (mpmath.ncdf, ANY),
    "normcdfinv": (lambda x: mpmath.sqrt(2) * mpmath.erfinv(2 * x - 1), [2**-60, 0.375, 0.875]),
    "pow": (mpmath.power, POSITIVE, ANY[1:5]),
    "rcbrt": (lambda x: 1 / mpmath.cbrt(x), POSITIVE),
    "rhypot": (lambda *sides: 1 / norm(*sides), ANY, ANY[::-1]),
    "rnorm3d": (lambda *sides: 1 / norm(*sides), ANY, ANY, ANY[::-1]),
    "rnorm4d": (lambda *sides: 1 / norm(*sides), ANY, ANY, ANY, ANY[::-1]),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), POSITIVE),
    "tgamma": (mpmath.gamma, ANY),
    "y0": (lambda x: mpmath.bessely(0, x), POSITIVE),
    "y1": (lambda x: mpmath.bessely(1, x), POSITIVE),
}
FAST = {
    f"fast_{name}f": REFERENCES[name] for name in ["cos", "exp", "exp10", "log", "log10", "log2", "pow", "sin", "tan"]
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 2**-23), (f64, 2**-45)], ids=["float32", "float64"])
def test_against_mpmath(apply, device, dtype, tolerance):
    for name, (reference, *columns) in (REFERENCES | FAST if (dtype, device) == (f32, "cpu") else REFERENCES).items():
        with mpmath.workdps(50):
            expected = [float(reference(*map(mpmath.mpf, row))) for row in zip(*columns, strict=True)]
        allowed = tolerance if device == "cpu" else 64 * tolerance
        assert apply(name, dtype, *columns) == pytest.approx(expected, rel=allowed, abs=0), name


def test_bessel_functions_of_any_order(apply):
    for name, reference in (("jn", mpmath.besselj), ("yn", mpmath.bessely)):
        expected = [float(reference(2, 1.5)), float(reference(5, 9.0)), NAN]
        assert apply(name, (i32, f64, f64), [2, 5, -1], [1.5, 9.0, 1.0]) == pytest.approx(expected, nan_ok=True)


# The name, the dtypes, each argument's values, and the results.
EXACT = [
    ("tanh", f32, [INF, -INF, -0.0, NAN], [1.0, -1.0, -0.0, NAN]),
    ("log", f32, [0, -1, INF], [-INF, NAN, INF]),
    ("exp", f32, [89, -200], [INF, 0.0]),
    ("rsqrt", f32, [0.0, -0.0, INF, -1], [INF, -INF, 0.0, NAN]),
    ("rsqrt_rn", f32, [4], [0.5]),
    ("cbrt", f32, [-8], [-2.0]),
    ("pow", f32, [1, NAN, -2, -2, -0.0], [NAN, 0, 3, 0.5, -1], [1.0, 1.0, -8.0, NAN, -INF]),
    ("pow", (f64, i32, f64), [-2, 2, NAN], [3, -2, 0], [-8.0, 0.25, 1.0]),
    ("fast_powf", f32, [-2], [2], [NAN]),
    ("fast_dividef", f32, [3, 2.0**127, INF], [4, 2.0**127, 2.0**127], [0.75, 0.0, NAN]),
    ("sinpi", f64, [1, -2, 1e300, 1.5, INF], [0.0, -0.0, 0.0, -1.0, NAN]),
    ("cospi", f64, [0.5, -1.5, 3, 1e300, INF], [0.0, 0.0, -1.0, 1.0, NAN]),
    ("erfinv", f32, [1, -1, 2], [INF, -INF, NAN]),
    ("erfcinv", f32, [0, 2, 1, -1, 3], [INF, -INF, 0.0, NAN, NAN]),
    ("erfcx", f32, [INF, -INF], [0.0, INF]),
    ("normcdfinv", f32, [0, 1, 2], [-INF, INF, NAN]),
    ("cyl_bessel_i0", f32, [0, -INF], [1.0, INF]),
    ("tgamma", f32, [-0.0, -1], [-INF, NAN]),
    ("lgamma", f32, [0, -2, -INF], [INF, INF, INF]),
    ("norm3d", f32, [INF], [NAN], [1], [INF]),
    ("round", f32, [0.5, -2.5, 0.49999997, -0.25], [1.0, -3.0, 0.0, -0.0]),
    ("rint", f32, [0.5, -2.5, 3.5], [0.0, -2.0, 4.0]),
    ("nearbyint", f64, [2.5], [2.0]),
    ("trunc", f32, [-1.75], [-1.0]),
    ("llrint", (f32, i64), [2.5, 1e30, -INF, NAN], [2, 2**63 - 1, -(2**63), -(2**63)]),
    ("llround", (f64, i64), [2.5, -0.5], [3, -1]),
    ("fmod", f32, [-7, 1, 3], [2, 0, INF], [-1.0, NAN, 3.0]),
    ("remainder", f32, [7, 5], [2, 2], [-1.0, 1.0]),
    ("copysign", f32, [3], [-0.0], [-3.0]),
    ("nextafter", f32, [1], [2], [1 + 2**-23]),
    ("ldexp", (f32, i32, f32), [3, 1], [4, 200], [48.0, INF]),
    ("scalbn", (f64, i32, f64), [3], [-1], [1.5]),
    ("logb", f32, [10, 0], [3.0, -INF]),
    ("ilogb", (f32, i32), [10, 0.25, 0, INF, NAN], [3, -2, -(2**31), 2**31 - 1, -(2**31)]),
    ("saturatef", f32, [-1, 0.5, 2, NAN], [0.0, 0.5, 1.0, 0.0]),
    ("fma", f32, [1 + 2**-12], [1 + 2**-12], [-1], [2**-11 + 2**-24]),
    ("isnan", (f64, i32), [NAN, INF], [1, 0]),
    ("isinf", (f32, i32), [NAN, -INF], [0, 1]),
    ("finitef", (f32, i32), [NAN, INF, 1], [0, 0, 1]),
    ("isfinited", (f64, i32), [INF, 1], [0, 1]),
    ("signbit", (f32, i32), [-0.0, 1], [1, 0]),
    ("abs", i32, [-3, -(2**31)], [3, -(2**31)]),
    ("clz", i32, [0, 1, -1], [32, 31, 0]),
    ("clz", (i64, i32), [0, 2**40], [64, 23]),
    ("ffs", (i64, i32), [0, 12, -(2**63)], [0, 3, 64]),
    ("popc", i32, [-1, 5], [32, 2]),
    ("brev", i32, [1, 6], [-(2**31), 0x60000000]),
    ("brev", i64, [2], [2**62]),
    ("byte_perm", i32, [0x33221100], [0x77665544], [0x0F52], [0x00775522]),
    ("mulhi", i32, [-2, 2**30], [3, 16], [-1, 4]),
    ("mulhi", u32, [2**32 - 2], [3], [2]),
    ("mulhi", i64, [-2], [3], [-1]),
    ("mulhi", u64, [2**63], [6], [3]),
    ("mul24", i32, [0x1FFFFFF], [5], [-5]),
    ("mul24", u32, [0x1FFFFFF], [5], [0xFFFFFF * 5]),
    ("hadd", i32, [2**31 - 1, -3], [2**31 - 1, 0], [2**31 - 1, -2]),
    ("rhadd", u32, [2**32 - 1], [2**32 - 2], [2**32 - 1]),
    ("sad", (i32, i32, u32, i32), [-3], [4], [10], [17]),
    ("float_as_int", (f32, i32), [-2], [-(2**30)]),
    ("longlong_as_double", (i64, f64), [2**62], [2.0]),
    ("double2hiint", (f64, i32), [-2], [-(2**30)]),
    ("double2loint", (f64, i32), [1 + 2**-52], [1]),
    ("hiloint2double", (i32, i32, f64), [0x3FF00000], [-1], [1 + (2**32 - 1) * 2**-52]),
    ("float2int_rn", (f32, i32), [2.5, 3e9, -INF, NAN], [2, 2**31 - 1, -(2**31), 0]),
    ("float2int_rd", (f32, i32), [-2.25], [-3]),
    ("double2int_ru", (f64, i32), [2.25, NAN], [3, -(2**31)]),
    ("float2uint_rz", (f32, i32), [2.75, -5, 1e10], [2, 0, -1]),  # Triton types the result as signed
    ("int2float_ru", (i32, f32), [2**24 + 1], [2.0**24 + 2]),
    ("ll2float_rz", (i64, f32), [1 - 2**40], [2.0**16 - 2**40]),
    ("uint2float_rd", (u32, f32), [2**32 - 1, 0], [2.0**32 - 256, 0.0]),
    ("ull2double_rd", (u64, f64), [2**64 - 1, 0], [2.0**64 - 2048, 0.0]),
    ("double2float_rz", (f64, f32), [1e300, 1 - 2**-40], [(2 - 2**-23) * 2**127, 1 - 2**-24]),
    ("sqrt_ru", f32, [1 + 2**-23, 4], [1 + 2**-23, 2.0]),
    ("sqrt_rd", f64, [1 + 2**-52], [1.0]),
]


def test_exact_and_special_values(apply):
    results = [(name, apply(name, dtypes, *columns), expected) for name, dtypes, *columns, expected in EXACT]
    assert [each for each in results if repr(each[1]) != repr(each[2])] == []  # which tells -0.0 from 0.0


OPERATIONS = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "rcp": lambda x: 1 / x,
    "fma": lambda x, y, z: x * y + z,
}


@pytest.mark.parametrize(("dtype", "number"), [(f32, np.float32), (f64, np.float64)], ids=["float32", "float64"])
def test_rounding_modes(apply, dtype, number):
    for name, operation in OPERATIONS.items():
        columns = (torch.randn(operation.__code__.co_argcount, 16, dtype=dtype) ** 3).tolist()
        results = (apply(f"{name}_{mode}", dtype, *columns) for mode in ("rd", "ru", "rz", "rn"))
        for down, up, toward_zero, nearest, *row in zip(*results, *columns, strict=True):
            exact = operation(*map(Fraction, row))
            assert down == exact == up or (down < exact < up == np.nextafter(number(down), number(INF))), name
            assert toward_zero == min(down, up, key=abs)
            assert abs(Fraction(nearest) - exact) == min(exact - Fraction(down), Fraction(up) - exact)


def test_the_tables_have_all_of_tritons_functions_but_one():
    symbols = set(re.findall(r'"__nv_(\w+)"', inspect.getsource(cuda_libdevice)))
    assert {each for each in symbols if table._find(each, np.dtype(np.float32)) is None} == {"rcp64h"}


@triton.jit
def log_add_exp(x, y):
    return tl.maximum(x, y) + libdevice.log1p(libdevice.exp(-tl.abs(x - y)))


@tl.core.extern
def own_binding(x, _semantic=None):
    symbols = {(tl.float32,): ("__nv_tanhf", tl.float32)}
    return tl.core.extern_elementwise("", "", [x], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def every_way_kernel(src, out):
    i = tl.arange(0, 8)
    x = tl.load(src + i)
    tl.store(out + i, libdevice.tanh(x))
    tl.store(out + 8 + i, cuda_libdevice.tanh(x))
    tl.store(out + 16 + i, inductors_libdevice.tanh(x))
    tl.store(out + 24 + i, tl.extra.libdevice.tanh(x))
    tl.store(out + 32 + i, triton.language.extra.cuda.libdevice.tanh(x))
    tl.store(out + 40 + i, tanh(x))
    tl.store(out + 48 + i, cuda_tanh(x))
    tl.store(out + 56 + i, own_binding(x))
    tl.store(out + 64 + i, libdevice.pow(x, 2) * libdevice.exp2(1.0))
    tl.store(out + 72 + i, tl.associative_scan(x, 0, log_add_exp))
    tl.store(out + 80 + i, tl.where(libdevice.isnan(libdevice.sqrt(x)), 1, 0))


def test_every_way_to_reach_a_function(device):
    def fn(x):
        every_way_kernel[(1,)](x, out := x.new_empty(11, 8))
        return out

    x = torch.randn(8, device=device)
    expected = torch.stack([*[x.tanh()] * 8, 2 * x * x, x.logcumsumexp(0), x < 0])
    torch.testing.assert_close(fn(x), expected)
    torch.testing.assert_close(torch.compile(fn, backend="aot_eager", fullgraph=True)(x), expected)
