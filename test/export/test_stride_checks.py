"""An exported program that was traced through a branch on strides, and is called with another layout."""

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import numbers, observe
from torch.fx.experimental.proxy_tensor import make_fx

from torch_triton_hop.errors import InputMismatchError

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def add_kernel(x, row_stride, column_stride):
    at = x + tl.arange(0, 4)[:, None] * row_stride + tl.arange(0, 8) * column_stride
    tl.store(at, tl.load(at) + 100)


def strides_of(x):
    return x.stride() if x is not None else (0, 0)


def add(x):
    add_kernel[(1,)](x, *strides_of(x))
    return x


TRACERS = {
    "non_strict": lambda fn, x: export(fn, x, dynamic=None).module(),
    "strict": lambda fn, x: export(fn, x, dynamic=None, strict=True).module(),
    "dynamic": lambda fn, x: export(fn, x).module(),
    "decomposed": lambda fn, x: export(fn, x, dynamic=None).run_decompositions().module(),
    "make_fx": lambda fn, x: make_fx(fn, tracing_mode="fake")(x),
}
LAYOUTS = {
    "rows": lambda device: [numbers(device, 4, 8)],
    "columns": lambda device: [numbers(device, 8, 4).t()],
}


def has_rows(x):
    return x.stride(1) == 1


def in_a_helper(x):
    return add(x) + 1 if has_rows(x) else x + 2


def through_a_name(x):
    _, inner = strides_of(x)
    step = inner * 2
    return add(x) + 1 if step == 2 else x + 2


def after_a_write(x):
    y = add(x) * 2
    return y + 1 if y.is_contiguous() else y + 2


def decides_whether_the_input_is_written(x):
    if x.stride(-1) != 1:
        x = x.contiguous()
    return add(x) + 1


BRANCHES = [in_a_helper, through_a_name, after_a_write, decides_whether_the_input_is_written]


@pytest.mark.parametrize("fn", BRANCHES, ids=lambda each: each.__name__)
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("example, other", [("rows", "columns"), ("columns", "rows")])
def test_other_branch_is_refused(device, tracer, fn, example, other):
    traced = TRACERS[tracer](fn, *LAYOUTS[example](device))
    torch.testing.assert_close(*(observe(each, lambda: LAYOUTS[example](device)) for each in (traced, fn)))
    with pytest.raises(InputMismatchError, match="has the strides"):
        traced(*LAYOUTS[other](device))


@pytest.mark.parametrize("tracer", TRACERS)
def test_error_has_the_line_of_the_test(device, tracer):
    with pytest.raises(InputMismatchError, match=rf"test_stride_checks.py:{has_rows.__code__.co_firstlineno + 1}\b"):
        TRACERS[tracer](in_a_helper, *LAYOUTS["rows"](device))(*LAYOUTS["columns"](device))


def passes_strides(x):
    row_stride, column_stride = x.stride()
    add_kernel[(1,)](x, row_stride, column_stride=column_stride * 1)
    return x + 1


def copies_only_to_read(x):
    x = x if x.is_contiguous() else x.contiguous()
    return add(x.clone(memory_format=torch.contiguous_format))


@pytest.mark.parametrize("fn", [passes_strides, copies_only_to_read], ids=lambda each: each.__name__)
@pytest.mark.parametrize("tracer", ["non_strict", "strict", "decomposed"])
def test_other_layout_is_adapted_if_no_result_depends_on_it(device, tracer, fn):
    traced = TRACERS[tracer](fn, *LAYOUTS["rows"](device))
    torch.testing.assert_close(*(observe(each, lambda: LAYOUTS["columns"](device)) for each in (traced, fn)))


def test_only_the_stride_that_was_tested_is_checked(device):
    def fn(x):
        return add(x.clone()) if x.stride(1) == 1 else x

    traced, padded = TRACERS["non_strict"](fn, numbers(device, 4, 8)), numbers(device, 4, 16)[:, :8]
    torch.testing.assert_close(traced(padded), fn(padded))


def test_dynamic_size_may_become_one(device):
    def fn(x):
        y = x.transpose(0, 1)
        y = y.view(-1) if y.is_contiguous() else y.reshape(-1)
        return y + add(x.new_zeros(4, 8)).sum()

    traced = export(fn, numbers(device, 3, 5, 2), dynamic=[{1: torch.export.Dim("length", min=1)}]).module()
    torch.testing.assert_close(traced(x := numbers(device, 3, 1, 2)), fn(x))


def test_compiling_the_program_keeps_the_check(device, functional_backend):
    compiled = torch.compile(TRACERS["non_strict"](in_a_helper, numbers(device, 4, 8)), backend=functional_backend)
    torch.testing.assert_close(*(observe(each, lambda: LAYOUTS["rows"](device)) for each in (compiled, in_a_helper)))
    with pytest.raises(Exception, match="another layout"):
        compiled(*LAYOUTS["columns"](device))


@pytest.mark.parametrize("strict", [False, True])
def test_code_without_a_launch_gets_no_check(device, strict):
    program = export(lambda x: x + 1 if has_rows(x) else x + 2, numbers(device, 4, 8), strict=strict)
    assert "triton_hop" not in program.graph_module.code
