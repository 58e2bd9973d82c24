"""Symbolic integers in any mix of Triton's classes: 32 bits, 64 bits, unsigned 64 bits, and the constant 1."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, load_source

from torch_triton_hop.analysis import accesses
from torch_triton_hop.analysis.integer_uses import inspected_parameters
from torch_triton_hop.analysis.op_effects import Access
from torch_triton_hop.analysis.symbolic import Varying, covering_accesses
from torch_triton_hop.compat.triton_compiler import HOPPER, Specialization
from torch_triton_hop.description.kernel_id import KernelId
from torch_triton_hop.description.launch import Description, Launch
from torch_triton_hop.description.parameters import Pointer, Scalar
from torch_triton_hop.errors import UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def is_wide(value):
    return value.dtype == tl.int64

@triton.constexpr_function
def is_constant(value):
    return isinstance(value, int)

@triton.jit
def like(value, pointer):
    return value.to(pointer.dtype.element_ty)

@triton.jit
def kernel(x, y, m, n):
    i = tl.arange(0, 8)
"""
INSPECTED = {
    "tl.store(y + i * m, like(tl.load(x + i, i < n), y))": "",
    "v = tl.load(x + m) / n; tl.store(y, tl.zeros([], dtype=v.dtype) + i.to(n.dtype))": "",
    "v = tl.load(x + m) / n; kind = v.dtype; tl.store(y, v.to(kind))": "",
    "if tl.load(x + m).dtype == tl.float16 or (x + n).dtype.element_ty == tl.int8: pass": "",
    "if n is not None and m == 1: pass": "",
    "if m.to(tl.int64).dtype == tl.int64: pass": "",
    "if m.dtype == tl.int64: pass": "m",
    "kind = (i + n).type.element_ty; tl.load(x, volatile=kind.is_int64())": "n",
    "if i.to(n.dtype).dtype == tl.int64: pass": "n",
    "for k in range(n): pair = (k, 0)\n    if pair[0].dtype.primitive_bitwidth > 32: pass": "n",
    "if isinstance(m, tl.constexpr): pass": "m",
    "if is_wide(m): pass": "mn",
    "if is_constant(n): pass": "mn",
}


@pytest.mark.parametrize("line", INSPECTED, ids=lambda line: " ".join(line.split())[:60])
def test_inspected_integers(line, tmp_path):
    kernel = load_source(f"{PRELUDE}    {line}\n", tmp_path).kernel
    assert "".join(sorted(inspected_parameters(kernel, [], frozenset("mn")))) == INSPECTED[line]


def test_a_helper_that_is_an_argument_may_inspect(tmp_path):
    module = load_source(f"{PRELUDE}    x(m)\n", tmp_path)
    assert inspected_parameters(module.kernel, [module.is_wide], frozenset("m")) == {"m"}


def writes(kernel, **integers):
    parameters = {name: Scalar() if name in integers else Pointer("int32") for name in kernel.arg_names}
    launch = Launch(Description(KernelId.of(kernel), parameters, 0, {}), [1, 1, 1], integers, {})
    return covering_accesses([launch], HOPPER).operands(Access.WRITE)


CLASSES = [
    "is_constant({})",
    *(f"not is_constant({{0}}) and {{0}}.dtype == tl.{t}" for t in ("int32", "int64", "uint64")),
]


@pytest.mark.parametrize(("first", "second"), itertools.permutations(CLASSES, 2))
def test_every_mix_of_two_is_covered(first, second, tmp_path):
    body = f"if {first.format('m')}:\n        if {second.format('n')}:\n            tl.store(y, 1)"
    assert writes(load_source(f"{PRELUDE}    {body}\n", tmp_path).kernel, m=Varying(5), n=Varying(5)) == {"y"}


def test_kernel_that_compiles_only_for_some_classes():
    @triton.jit
    def kernel(x, y, which, n):
        tl.store((y, x)[which], 0)
        if n > 1:
            tl.store(y, 1)

    assert writes(kernel, which=Varying(1), n=Varying(1)) == {"x", "y"}


def test_integers_that_are_not_inspected_add_no_cases(monkeypatch, tmp_path):
    generated, generate = [], Specialization.generate_ttir
    monkeypatch.setattr(accesses, "_cache", type(accesses._cache)())
    monkeypatch.setattr(Specialization, "generate_ttir", lambda self: generated.append(self) or generate(self))
    names = [f"n{index}" for index in range(12)]
    body = f"i = {' + '.join(names)}; tl.store(x + i, i.to(x.dtype.element_ty))\n    if False: tl.store(y, 0)"
    kernel = load_source(PRELUDE.replace("m, n)", f"{', '.join(names)})") + f"    {body}\n", tmp_path).kernel
    assert writes(kernel, **dict.fromkeys(names, Varying(5))) == {"x"}
    assert len(generated) == 3


@triton.jit
def three_widths_kernel(out, a, b, c):
    if a.dtype == tl.int64 and b.dtype == tl.int32 and c.dtype == tl.int64:
        tl.store(out, 1)


def test_further_inspected_integers_are_guarded(device):
    def fn(x, a, b, c):
        out = x * 0
        three_widths_kernel[(1,)](out, a, b, c)
        return out + 5

    recorder, x = Recorder(), torch.ones(1, device=device)
    compiled = torch.compile(fn, backend=recorder, dynamic=True, fullgraph=True)
    for integers in [(3, 4, 5), (2**40, 4, 6), (2**40, 4, 2**41), (3, 4, 2**42)]:
        assert compiled(x, *integers) == fn(x, *integers)
    assert recorder.graphs == 2


def test_too_many_inspected_integers_from_tensors_are_refused():
    @triton.jit
    def kernel(out, a, b, c, d, e):
        if (a + b + c + d + e).dtype == tl.int8:
            tl.store(out, 1)

    with pytest.raises(UnsupportedLaunchError, match="a, b, c, d, e"):
        writes(kernel, **dict.fromkeys("abcde", Varying(2)))
