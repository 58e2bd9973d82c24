"""An exported program or a package checks what tracing assumed of sizes, overlap, dtypes and strides."""

import io
import sys

import pytest
import torch
import triton
import triton.language as tl
from deployed import export
from support import double, double_kernel, numbers, observe, stencil_kernel
from torch.library import triton_op, wrap_triton

from torch_triton_hop.errors import InputMismatchError

pytestmark = pytest.mark.usefixtures("plugin")


WAYS = ["non_strict", "strict", "decomposed", "loaded", pytest.param("package", marks=pytest.mark.once)]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.fixture
def deploy(request, refused):
    """Gives what to run, and a function that asserts that a call of it is refused."""

    def make(way, fn, *args, dynamic=None):
        program = export(fn, *args, dynamic=dynamic, strict=way == "strict")
        if way == "package":
            run = request.getfixturevalue("package")(program)
            return run, lambda pattern, *args: refused(pattern, run, *args)
        program = program.run_decompositions() if way in ("decomposed", "loaded", "compiled") else program
        run = (reloaded(program) if way == "loaded" else program).module()
        run = torch.compile(run) if way == "compiled" else run

        def is_refused(pattern, *args):
            with pytest.raises(InputMismatchError, match=pattern):
                run(*args)

        return run, is_refused

    return make


BRANCHES = {
    "equal": (lambda n: n == 1, 1),
    "greater": (lambda n: n * 4 > 4, 1),
    "empty": (lambda n: 0 == n, 0),  # noqa: SIM300
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("branch", BRANCHES)
def test_branch_on_a_small_size(device, deploy, way, branch):
    test, size = BRANCHES[branch]

    def fn(x):
        return double(x) + (1 if test(x.shape[0]) else 2)

    run, is_refused = deploy(way, fn, numbers(device, 4), dynamic=True)
    for x in [numbers(device, each) for each in (1, 7) if each != size]:
        torch.testing.assert_close(run(x), fn(x))
    is_refused("traced for sizes above 1", numbers(device, size))


@pytest.mark.parametrize("strict", [False, True])
def test_comparison_without_a_launch_gets_no_check(device, strict):
    program = export(lambda x: x + 1 if x.shape[0] == 1 else x + 2, numbers(device, 4), strict=strict)
    assert "triton_hop" not in program.graph_module.code


@triton_op("test_traced_assumptions::double", mutates_args=())
def double_op(x: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    wrap_triton(double_kernel)[(triton.cdiv(n, 64),)](x, out, n, 64)
    return out


@pytest.mark.once
@pytest.mark.long
def test_loaded_program_of_triton_ops_keeps_its_guards(device, package, refused):
    run = package(reloaded(export(by_blocks, numbers(device, 32))))
    torch.testing.assert_close(run(x := numbers(device, 48)), x * 2 + 2)
    refused("holds only if", run, numbers(device, 20))


def by_blocks(x):
    return double_op(x) + (1 if x.shape[0] % 16 else 2)


@pytest.mark.once
@pytest.mark.long
def test_guard_that_holds_maxsize(device, deploy):
    def fn(x):
        return double(x)[1:] + (1 if torch.sym_min(x.shape[0], sys.maxsize) % 16 else 2)

    run, is_refused = deploy("package", fn, numbers(device, 32), dynamic=True)
    torch.testing.assert_close(run(x := numbers(device, 48)), fn(x))
    is_refused("holds only if", numbers(device, 20))


@triton.jit
def bump_kernel(x, stride):
    at = x + tl.arange(0, 4)[:, None] * stride + tl.arange(0, 4)
    tl.store(at, tl.load(at) + 1)


def bump_and_compare(state, window):
    before = window * 1
    bump_kernel[(1,)](state, state.stride(0))
    return window - before


@pytest.mark.parametrize("way", [*WAYS[2:], pytest.param("compiled", marks=pytest.mark.once)])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_written_input_that_overlaps_another(device, deploy, way):
    def views(start):
        return (pool := numbers(device, 4, 12))[:, :4], pool[:, start : start + 4]

    run, is_refused = deploy(way, bump_and_compare, views(0)[0], views(0)[1])
    torch.testing.assert_close(*(observe(each, lambda: views(4)) for each in (run, bump_and_compare)))
    is_refused("overlaps", *views(2))


@pytest.mark.once
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.long
def test_package_takes_the_overlap_of_its_example_unless_it_must_copy(device, deploy):
    def views(start):
        return (pool := numbers(device, 40))[:16].view(4, 4), pool[start : start + 16].view(4, 4)

    run, is_refused = deploy("package", bump_and_compare, *views(8))
    torch.testing.assert_close(*(observe(each, lambda: views(4)) for each in (run, bump_and_compare)))
    is_refused("overlaps", *views(5))


@pytest.mark.once
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("way", ["package", "compiled"])
@pytest.mark.long
def test_alignment_is_checked_on_the_callers_tensor(device, deploy, way):
    def fn(x):
        return double(x) + x if x.data_ptr() % 16 == 0 else x * 0

    run, is_refused = deploy(way, fn, (pool := numbers(device, 16))[:8])
    torch.testing.assert_close(run(pool[4:12]), fn(pool[4:12]))
    is_refused("looked at a tensor's address", pool[1:9])


@pytest.mark.once
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("way", ["package", "compiled"])
@pytest.mark.long
def test_halo_of_a_view_that_loses_its_alignment(device, deploy, way):
    def fn(read, written):
        written.mul_(2)
        stencil_kernel[(1,)](read, first := torch.empty_like(read))
        stencil_kernel[(1,)](written, second := torch.empty_like(read))
        stencil_kernel[(1,)](read, written)
        return first + second + read + written

    def views(start):
        return [numbers(device, 32)[start : start + 8] for _ in range(2)]

    run, _ = deploy(way, fn, *views(4))
    for start in (4, 5, 8):
        torch.testing.assert_close(*(observe(each, lambda start=start: views(start)) for each in (run, fn)))


@pytest.mark.once
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("way", ["package", "compiled"])
@pytest.mark.long
def test_halo_that_lies_in_another_input(device, deploy, way):
    def fn(left, right):
        right.mul_(2)
        stencil_kernel[(1,)](left, out := torch.empty_like(left))
        return out + right

    def views(start):
        return numbers(device, 40)[start : start + 16].split(8)

    run, _ = deploy(way, fn, *views(4))
    for start in (4, 5):
        torch.testing.assert_close(*(observe(each, lambda start=start: views(start)) for each in (run, fn)))


@pytest.mark.parametrize("way", WAYS[:4])
def test_reinterpreted_tensor_of_another_dtype(device, deploy, way):
    def fn(x):
        out = torch.empty(4, dtype=torch.int32, device=device)
        double_kernel[(1,)](triton.reinterpret(x, tl.int32), out, 4 if x.is_floating_point() else 2, 64)
        return out

    deploy(way, fn, torch.zeros(4, device=device))[1]("dtype", numbers(device, 4).int())


@triton.jit
def next_row_kernel(row, out, stride):
    tl.store(out + tl.arange(0, 4), tl.load(row + stride + tl.arange(0, 4)))


@pytest.mark.parametrize("way", WAYS)
def test_stride_of_a_single_row(device, deploy, way):
    def fn(row):
        next_row_kernel[(1,)](row, out := row.new_empty(4), row.stride(0))
        return out

    run, is_refused = deploy(way, fn, numbers(device, 4, 4)[:1])
    torch.testing.assert_close(run(row := numbers(device, 4, 4)[:1]), fn(row))
    is_refused("has the stride", numbers(device, 4, 8)[:1, :4])


@triton.jit
def bounded_kernel(src, dst, N: tl.constexpr):
    tl.store(dst + tl.arange(0, 32), tl.load(src + tl.arange(0, 32)), tl.arange(0, 32) < N)


def with_a_size_in_a_constexpr(x):
    bounded_kernel[(1,)](x, out := torch.zeros_like(x), tl.constexpr(x.shape[0] - 20))
    return out


HOST_CODE = {
    "order": lambda x: double(x) + (x.data_ptr() < x[8:].data_ptr()) + 2 * (x.data_ptr() >= x[8:].data_ptr()),
    "isinstance": lambda x: double(x) + isinstance(x.data_ptr(), int),
    "table": lambda x: double(x) + torch.tensor([x.data_ptr(), x[4:].data_ptr()], requires_grad=False).diff().to(x),
    "constexpr": with_a_size_in_a_constexpr,
}


@pytest.mark.parametrize("code", HOST_CODE)
@pytest.mark.parametrize("way", WAYS[:2])
def test_both_tracers_answer_as_eager_does(device, deploy, way, code):
    run, _ = deploy(way, HOST_CODE[code], x := numbers(device, 32), dynamic=True)
    torch.testing.assert_close(run(x), HOST_CODE[code](x))
