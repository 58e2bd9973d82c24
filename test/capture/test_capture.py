"""What Dynamo captures, where it breaks the graph, and what it says when it may not."""

import collections
import pickle

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, double, double_kernel, legacy_kernel, numbers, tile_kernel
from torch._dynamo import graph_break
from torch._dynamo.exc import Unsupported
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.description.launch import Description
from torch_triton_hop.errors import InvalidDescriptorError, KernelCompilationError, UnsupportedLaunchError

pytestmark = [pytest.mark.usefixtures("legacy_tma"), pytest.mark.usefixtures("plugin")]


@pytest.mark.parametrize("breaks", [{1}, {2}, {3}, {4}, {1, 2, 3, 4}], ids=str)
def test_launch_is_captured_after_a_break_in_the_legacy_chain(device, backend, breaks):
    def fn(x):
        y, out = x + 1, torch.zeros_like(x)  # y is not used after its address is taken, but must stay alive
        source, destination = y.data_ptr(), out.data_ptr()
        if 1 in breaks:
            graph_break()
        noise = x * 100  # would take over y's memory
        descriptors = [tth.create_1d_tma_descriptor(each, x.numel(), 32, 4) for each in (source, destination)]
        if 2 in breaks:
            graph_break()
        launch = legacy_kernel[(4,)]
        if 3 in breaks:
            graph_break()
        launch(*descriptors, 32, tl.float32)
        if 4 in breaks:
            graph_break()
        return out + noise

    recorder, x = Recorder(backend), numbers(device, 100)
    compiled = torch.compile(fn, backend=recorder)
    for x in (numbers(device, 100), numbers(device, 100)):  # the second call has other addresses
        assert torch.equal(compiled(x), (x + 1) * 2 + x * 100)
    assert len(recorder.launches) == 1


def test_addresses_cross_a_break_that_no_op_precedes(device):
    def fn(x, out):
        source, destination = x.data_ptr(), out.data_ptr()
        graph_break()
        descriptors = [tth.create_1d_tma_descriptor(each, 128, 32, 4) for each in (source, destination)]
        graph_break()
        legacy_kernel[(4,)](*descriptors, 32, tl.float32)

    recorder = Recorder()
    assert_matches_eager(fn, lambda: [numbers(device, 128), numbers(device, 128)], recorder, fullgraph=False)
    assert len(recorder.launches) == 1


@pytest.mark.parametrize("explicit", [False, True])
def test_launch_is_captured_after_breaks_around_a_descriptor(device, backend, explicit):
    def fn(x):
        create = TensorDescriptor if explicit else TensorDescriptor.from_tensor
        out = torch.zeros_like(x)
        graph_break()
        layout = (list(x.shape), list(x.stride())) if explicit else ()
        source, destination = create(x + 1, *layout, [16, 16]), create(out, *layout, [16, 16])
        graph_break()
        source.block_shape = destination.block_shape = [16, 32]
        graph_break()
        tile_kernel[(2, 2)](source, destination)
        return out

    recorder = Recorder(backend)
    assert_matches_eager(fn, lambda: [numbers(device, 32, 64)], recorder, fullgraph=False)
    assert len(recorder.launches) == 1


def test_legacy_descriptor_from_a_helper_with_a_break_keeps_its_tensor(device):
    def describe(tensor):
        graph_break()
        return tth.create_1d_tma_descriptor(tensor.view(-1).data_ptr(), 128, 32, 4)

    def fn(x):
        out = torch.zeros_like(x)
        legacy_kernel[(4,)](describe(x), describe(out), 32, tl.float32)
        return out

    recorder = Recorder()
    assert_matches_eager(fn, lambda: [numbers(device, 128)], recorder, fullgraph=False)
    assert len(recorder.launches) == 1


def test_address_of_unknown_tensor_runs_eagerly(device, backend):
    def fn(x, address):
        out = torch.zeros_like(x)
        source, destination = (tth.create_1d_tma_descriptor(each, 128, 32, 4) for each in (address, out.data_ptr()))
        x.add_(1)
        legacy_kernel[(4,)](source, destination, 32, tl.float32)
        return out + 1

    x = torch.ones(128, device=device)
    assert torch.equal(torch.compile(fn, backend=backend)(x, x.data_ptr()), torch.full_like(x, 5))
    torch._dynamo.reset()
    with pytest.raises(UnsupportedLaunchError, match="tensor is not known"):
        torch.compile(fn, backend=backend, fullgraph=True)(x, x.data_ptr())


def test_address_keeps_its_memory_when_the_tensor_is_given_other_memory(device):
    def fn(x, other):
        keep, out = x.view(-1), torch.zeros_like(x)
        address = x.data_ptr()
        torch.compiler.disable(lambda: x.set_(other))()
        source, destination = (tth.create_1d_tma_descriptor(each, 128, 32, 4) for each in (address, out.data_ptr()))
        legacy_kernel[(4,)](source, destination, 32, tl.float32)
        return out, keep

    out, _ = torch.compile(fn, backend="eager")(torch.ones(128, device=device), torch.zeros(128, device=device))
    assert torch.equal(out, torch.full_like(out, 2))


def test_address_is_an_int_to_the_caller(device):
    seen = []

    def fn(x):
        address = x.data_ptr()
        torch.compiler.disable(seen.append)(address)
        return (x + 1), x.data_ptr(), address % 16

    x = numbers(device, 8)
    _, returned, remainder = torch.compile(fn, backend="eager")(x)
    assert (type(returned), returned, remainder) == (int, x.data_ptr(), 0)
    assert seen == [x.data_ptr()]
    assert type(pickle.loads(pickle.dumps(seen[0]))) is int


def test_descriptor_saved_for_backward(device, backend):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            ctx.source = TensorDescriptor.from_tensor(x, [16, 32])
            tile_kernel[(1, 1)](ctx.source, TensorDescriptor.from_tensor(out, [16, 32]))
            return out

        @staticmethod
        def backward(ctx, grad):
            out = torch.empty_like(ctx.source.base)
            tile_kernel[(1, 1)](ctx.source, TensorDescriptor.from_tensor(out, [16, 32]))
            return out * grad

    x = numbers(device, 16, 32).requires_grad_()
    torch.compile(lambda x: Double.apply(x + 1), backend=backend, fullgraph=True)(x).sum().backward()
    assert torch.equal(x.grad, (x + 1) * 2)


def test_grid_function_sees_defaults_and_descriptors(device):
    @triton.jit
    def kernel(src, dst, ROWS: tl.constexpr = 16, DTYPE: tl.constexpr = tl.float32):
        row = tl.program_id(0) * ROWS
        dst.store([row, 0], src.load([row, 0]).to(DTYPE))

    def fn(x):
        out = torch.zeros_like(x)
        descriptors = [TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, out)]
        kernel[lambda meta: (meta["src"].shape[0] // meta["ROWS"],)](*descriptors)
        return out

    assert_matches_eager(fn, lambda: [numbers(device, 48, 32)], "aot_eager")


def test_autotuner_with_one_config_and_wrap_triton(device):
    def clear(arguments):
        arguments["dst"].fill_(7)

    tuned = triton.autotune([triton.Config({"BLOCK": 64}, pre_hook=clear)], key=[])(double_kernel)

    def fn(x):
        out = torch.empty_like(x)
        tuned[(1,)](x, out, 50)
        return out

    def wrapped(x):
        out = torch.empty_like(x)
        torch.library.wrap_triton(double_kernel)[(1,)](x, out, 64, 64)
        return out

    assert_matches_eager(fn, lambda: [numbers(device, 64)], "aot_eager")
    x, recorder = numbers(device, 64), Recorder()
    assert torch.equal(torch.compile(wrapped, backend=recorder, fullgraph=True)(x), x * 2)
    assert len(recorder.launches) == 1


def test_parameter_named_like_an_option_is_one_only_by_keyword(device):
    @triton.jit
    def kernel(dst, num_warps: tl.constexpr):
        tl.store(dst, num_warps)

    x = torch.zeros(1, device=device)
    torch.compile(lambda: kernel[(1,)](x, 3), fullgraph=True)()  # as an option, 3 is refused
    assert x.item() == 3


def test_text_stays_text(device):
    text = "\"'''\\\n{x} $slot é"

    @triton.jit(repr=lambda _: "size")  # the binary's name must be ASCII
    def größe(dst, TEXT: tl.constexpr, LENGTH: tl.constexpr):
        tl.store(dst, len(TEXT) == LENGTH)

    x = torch.zeros(1, device=device)
    torch.compile(lambda: größe[(1,)](x, text, len(text)), fullgraph=True)()
    assert x.item() == 1


def test_launch_that_only_prints_is_kept(device, backend, capfd):
    @triton.jit
    def kernel(src):
        tl.device_print("seen", tl.load(src))

    def fn(x):
        y = x * 2
        kernel[(1,)](y.detach(), num_warps=1)
        return y.sin()

    torch.compile(fn, backend=backend, fullgraph=True)(
        torch.full((1,), 21.0, device=device, requires_grad=True)
    ).backward()
    if device == "cuda":
        torch.cuda.synchronize()
    assert capfd.readouterr().out.count("42.") == (32 if device == "cuda" else 1)


def test_launch_that_prints_is_kept_though_nothing_reads_what_it_writes(device, functional_backend, capfd):
    @triton.jit
    def kernel(src, dst):
        tl.device_print("seen", tl.load(src))
        tl.store(dst, 1)

    def fn(x):
        kernel[(1,)](x, torch.empty_like(x), num_warps=1)

    torch.compile(fn, backend=functional_backend, fullgraph=True)(torch.full((1,), 42.0, device=device))
    if device == "cuda":
        torch.cuda.synchronize()
    assert "42." in capfd.readouterr().out


@triton.jit
def increment_kernel(counter):
    tl.store(counter, tl.load(counter) + 1)


def item_of_a_counter(x):
    counter, seen = x[:2].long(), []
    view = counter[0]
    for _ in range(3):
        increment_kernel[(1,)](counter)
        seen.append(view.item())
    return x * seen[0], x * seen[1], x * seen[2]


def nonzero_of_a_mask(x):
    mask = torch.zeros_like(x)
    before = mask.nonzero()
    increment_kernel[(1,)](mask)
    return before.sum(), mask.nonzero().shape[0] + x


def small_constant(x):
    index = torch.tensor(0, device=x.device)
    increment_kernel[(1,)](index)
    return x * index.item(), x.index_select(0, index)


@pytest.mark.parametrize("fn", [item_of_a_counter, nonzero_of_a_mask, small_constant])
def test_values_known_while_tracing_do_not_survive_a_write(device, functional_backend, fn):
    assert_matches_eager(fn, lambda: [numbers(device, 8)], functional_backend)


def test_float_that_simplifies_to_an_integer_stays_a_float(device):
    @triton.jit
    def kernel(dst, number):
        tl.store(dst, number.dtype == tl.float32)

    def fn(x):
        kernel[(1,)](x, x.shape[0] * 0.0)

    assert_matches_eager(fn, lambda: [numbers(device, 8)], "inductor", dynamic=True)


def test_descriptor_that_becomes_invalid_raises_as_in_eager(device, functional_backend):
    def fn(x):
        out = torch.zeros_like(x)
        tile_kernel[(2, 2)](TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32]))
        return out

    compiled = torch.compile(fn, backend=functional_backend, dynamic=True)
    x = numbers(device, 24, 40)
    assert torch.equal(compiled(x), x * 2)
    with pytest.raises(AssertionError, match="strides must be 16-byte aligned"):
        compiled(numbers(device, 24, 41))


Options = collections.namedtuple("Options", "scale")


@triton.jit
def broken_kernel(dst):
    tl.store(dst + tl.arange(0, 3), 0)


def hooked_kernel():
    kernel = triton.jit(double_kernel.fn)
    kernel.add_pre_run_hook(lambda *args, **kwargs: None)
    return kernel


HOOKED = hooked_kernel()
TUNED = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])(double_kernel)
TUNED_TWICE = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])(TUNED)

REFUSALS = {
    "strides": (lambda x: TensorDescriptor(x, [4, 15], [15, 1], [4, 16]), InvalidDescriptorError, "16-byte"),
    "alignment": (lambda x: TensorDescriptor.from_tensor(x[1:], [16]), InvalidDescriptorError, "base must be"),
    "block": (lambda x: tth.create_1d_tma_descriptor(x.data_ptr(), 64, 24, 4), InvalidDescriptorError, "power of 2"),
    "compilation": (lambda x: broken_kernel[(1,)](x), KernelCompilationError, "power of 2"),
    "arguments": (lambda x: double_kernel[(1,)](x, x), KernelCompilationError, "missing 2 required positional"),
    "option": (lambda x: double_kernel[(1,)](x, x, 1, 64, warps=2), KernelCompilationError, "warps"),
    "tensor grid": (lambda x: double_kernel[(x[0],)](x, x, 1, 64), UnsupportedLaunchError, "grid"),
    "numpy": (lambda x: double_kernel[(1,)](x, x, np.int32(3), 64), UnsupportedLaunchError, "NumPy"),
    "data-dependent": (
        lambda x: double_kernel[(1,)](x, x, 1, 64, num_warps=torch.randint(1, 3, [1]).item()),
        UnsupportedLaunchError,
        "contents",
    ),
    "hooks": (lambda x: HOOKED[(1,)](x, x, 1, 64), UnsupportedLaunchError, "pre-run hooks"),
    "conflict": (lambda x: TUNED[(1,)](x, x, 1, BLOCK=8), KernelCompilationError, "Conflicting meta-parameters"),
    "two tuners": (lambda x: TUNED_TWICE[(1,)](x, x, 1), UnsupportedLaunchError, "Below the autotuner"),
    "address order": (lambda x: (x + 1).data_ptr() < x.data_ptr(), UnsupportedLaunchError, "not known until"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_gives_line_cause_and_remedy(device, name):
    fn, error_type, cause = REFUSALS[name]
    with pytest.raises(error_type, match=cause) as caught:
        torch.compile(fn, backend="eager", fullgraph=True)(numbers(device, 64))
    assert isinstance(caught.value, tth.TritonHopError)
    assert isinstance(caught.value, Unsupported)
    assert "Remedy:" in str(caught.value)
    assert f'test_capture.py", line {fn.__code__.co_firstlineno}' in str(caught.value)


def test_kernel_that_does_not_compile_raises_tritons_error(device):
    with pytest.raises(triton.CompilationError):
        torch.compile(lambda x: broken_kernel[(1,)](x + 1), backend="eager")(numbers(device, 64))


def test_wrapper_subclass_is_refused(device):
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(numbers(device, 64), numbers(device, 64))
    with pytest.raises(UnsupportedLaunchError, match="TwoTensor"):
        torch.compile(double, backend="eager", fullgraph=True)(x)


def test_refused_launch_adds_no_graphs_of_tritons_own_code(device):
    def fn(x):
        out = x + 1
        HOOKED[(1,)](x, out, 64, 64)
        return out + 1

    recorder = Recorder()
    assert_matches_eager(fn, lambda: [numbers(device, 64)], recorder, fullgraph=False)
    assert (recorder.graphs, recorder.launches) == (2, [])


def test_constants_survive_the_description(device):
    @triton.jit
    def kernel(dst, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr):
        tl.store(dst + tl.arange(0, 1), tl.full([1], A.scale + B[1], C) + D)

    recorder, x = Recorder(), torch.zeros(1, device=device)
    half = tl.constexpr(0.5)
    torch.compile(lambda: kernel[(1,)](x, Options(2), (1, 3), tl.float16, half), backend=recorder, fullgraph=True)()
    assert x.item() == 5.5
    text = recorder.launches[0].args[0]
    assert Description.from_text(text).to_text() == text
