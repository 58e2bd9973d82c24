"""A launch's description and its kernel's identity: the same in every process, and different when the code is."""

import dataclasses
import json
import sys

import pytest
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from support import double_kernel, load_source, run_python

import torch_triton_hop as tth
from torch_triton_hop.description import constants, kernel_id
from torch_triton_hop.description.kernel_id import KernelId
from torch_triton_hop.description.launch import Description
from torch_triton_hop.description.parameters import Pointer
from torch_triton_hop.errors import DescriptionFormatError, KernelChangedError, KernelNotFoundError

pytestmark = pytest.mark.usefixtures("plugin")


SOURCE = """
import types
import triton
import triton.language as tl

GAIN = tl.constexpr(2)
settings = types.ModuleType("settings")
settings.BIAS = tl.constexpr(10)

@triton.constexpr_function
def width():
    return 16

@triton.jit
def inner(x, shift=100):
    return x + shift

@triton.jit
def outer(x):
    return inner(x) * GAIN + settings.BIAS

@triton.jit
def unused(x):
    return x - 7

@triton.autotune([triton.Config({})], key=[])
@triton.jit
def kernel(dst, n):
    tl.store(dst + tl.arange(0, width()), outer(n))
"""


def digest(source, folder):
    module = load_source(source, folder)
    for function in vars(module).values():  # the file's name follows its content
        if getattr(function, "__module__", None) == module.__name__:
            function.__module__ = "kernels"
    module.kernel.fn.__module__ = "kernels"
    return KernelId.of(module.kernel.fn).digest


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("outer(n)", "outer(n + 1)", True),
        ("x + shift", "x - shift", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("constexpr(10)", "constexpr(11)", True),
        ("return 16", "return 32", True),
        ("@triton.jit\ndef kernel", '@triton.jit(do_not_specialize=["n"])\ndef kernel', True),
        ("x - 7", "x - 8", False),
        ("GAIN = ", "\n\n\nGAIN = ", False),
    ],
)
def test_identity_follows_what_the_kernel_uses(old, new, matters, tmp_path):
    assert (digest(SOURCE, tmp_path) != digest(SOURCE.replace(old, new), tmp_path)) == matters


@pytest.mark.parametrize("interpret", ["0", "1"])
@pytest.mark.once
@pytest.mark.long
def test_another_process_finds_the_kernel(interpret):
    found = f"KernelId.parse({str(KernelId.of(double_kernel))!r}).resolve()"
    code = f"from torch_triton_hop.description.kernel_id import KernelId; print({found}.__name__)"
    assert run_python("-c", code, TRITON_INTERPRET=interpret).strip() == "double_kernel"


def test_missing_and_changed_kernels_are_told_apart(tmp_path, monkeypatch):
    module = load_source(SOURCE, tmp_path)
    kernel = KernelId.of(module.kernel.fn)
    monkeypatch.setattr(kernel_id, "_registry", {})
    assert kernel.resolve() is module.kernel.fn
    kernel_id._registry.clear()
    module.GAIN = tl.constexpr(5)
    with pytest.raises(KernelChangedError):
        kernel.resolve()
    del sys.modules[module.__name__]
    with pytest.raises(KernelNotFoundError, match=module.__name__):
        kernel.resolve()


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([tl.int8, tl.bfloat16])


@given(
    st.recursive(scalars, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner))
)
@pytest.mark.long
def test_constants_come_back_the_same(value):
    text = json.dumps(constants.encode(value), allow_nan=False)
    assert repr(constants.decode(json.loads(text))) == repr(value)


@pytest.mark.parametrize(("old", "new"), [('"version": 1', '"version": 3'), ("pointer", "pointy"), ("{", "[")])
def test_unreadable_description_is_named(old, new):
    text = Description(KernelId.of(double_kernel), {"src": Pointer("float32")}, 0, {}).to_text()
    with pytest.raises(DescriptionFormatError):
        Description.from_text(text.replace(old, new))


def test_an_object_counts_by_its_class_and_by_what_the_kernel_can_read():
    @dataclasses.dataclass(frozen=True)
    class First:
        size: int
        token: object = dataclasses.field(default_factory=object, repr=False, compare=False)
        calls = 0

    @dataclasses.dataclass(frozen=True)
    class Second(First):
        pass

    def identity(value):
        constant = tl.constexpr(value)

        @triton.jit
        def kernel(out):
            tl.store(out, constant.size)

        return KernelId.of(kernel)

    before = identity(First(1))
    First.calls += 1
    assert [identity(each) == before for each in (First(1), First(2), Second(1))] == [True, False, False]


@pytest.mark.parametrize("name", ["create_1d_tma_descriptor", "create_2d_tma_descriptor"])
def test_legacy_tma_functions_keep_the_names_that_sticky_manifests_store(name):
    function = getattr(tth, name)
    assert (function.__module__, function.__qualname__) == ("torch_triton_hop.legacy_tma", name)
