"""A launch outside of a graph, between the graph's forward and its backward."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
import triton
import triton.language as tl
from support import double, double_kernel, numbers
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth
from torch_triton_hop.errors import UnsafeGradientError
from torch_triton_hop.runtime import graph_replay, saved_tensors

pytestmark = pytest.mark.usefixtures("plugin")

PARTITIONING = "aot_eager_decomp_partition"


def recomputes(x, weight):
    """Eager saves `x + 1` and its sine. A compiled backward computes both again from `x`."""
    return (x + 1).sin().sin() * weight


def reads_both_ways(x, weight):
    """Eager's backward reads `x` too, so no one version of it would do."""
    return x.sin().sin() * weight


def overwrite(x, _):
    double(x, x)


def assert_as_in_eager(fn, device, between, backend=PARTITIONING, **options):
    actual = gradient(torch.compile(fn, backend=backend), device, between, **options)
    torch.testing.assert_close(actual, gradient(fn, device, between, **options), equal_nan=True)


def gradient(fn, device, between, make_x=lambda device: numbers(device, 64)):
    torch.manual_seed(0)
    x, weight = make_x(device).requires_grad_(), numbers(device, 64).requires_grad_()
    out = fn(x, weight)
    between(x.detach(), out.detach())
    return torch.autograd.grad(out.sum(), (x, weight))


@triton.jit
def descriptor_kernel(x):
    x.store([0], x.load([0]) * 2)


@triton.jit
def optional_kernel(x, out, IN_PLACE: tl.constexpr):
    tl.store(x if IN_PLACE else out, tl.load(x) * 2)


@triton.jit
def unannotated_kernel(x, out, in_place):
    optional_kernel(x, out, in_place)


@triton.jit
def address_kernel(address, WRITES: tl.constexpr):
    pointer = address.to(tl.pointer_type(tl.float32))
    tl.store(pointer, tl.load(pointer) * 2) if WRITES else tl.load(pointer)


@triton.jit
def table_kernel(table):
    address_kernel(tl.load(table), True)


SETTINGS = types.ModuleType("settings")


@triton.jit
def edited_kernel(x, out):
    optional_kernel(x, out, SETTINGS.IN_PLACE)


def after_an_edit(x):
    for SETTINGS.IN_PLACE in map(tl.constexpr, (False, True)):
        edited_kernel[(1,)](x, torch.empty_like(x))


@triton.jit
def beside_kernel(address, unused):
    address_kernel(address, True)


def by_address(address, unused):
    beside_kernel[(1,)](address, unused)


def through_a_table(x):
    table_kernel[(1,)](torch.tensor([x.data_ptr()], device=x.device))


class Overwrite(torch.nn.Module):
    def forward(self, x):
        return double(x, x)


def by_flag(x):
    for in_place in (False, True):
        optional_kernel[(1,)](x, torch.empty_like(x), in_place)


TUNED = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=[])(double_kernel)
WRITERS = {
    "eager": lambda x: double(x, x),
    "a part": lambda x: double(x[60:], x[60:]),
    "by a flag": by_flag,
    "tuned": lambda x: TUNED[(1,)](x, x, 64),
    "descriptor": lambda x: descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x, [64])),
    "a constexpr value": lambda x: [unannotated_kernel[(1,)](x, x + 0, tl.constexpr(each)) for each in (False, True)],
    "an exported program": lambda x: torch.export.export(Overwrite(), (x.clone(),)).module()(x),
    "another graph": lambda x: torch.compile(lambda x: double(x, x), backend="inductor")(x),
    "after an edit": after_an_edit,
    "an address": lambda x: address_kernel[(1,)](x[5:].data_ptr(), True),
    "an address in a graph": lambda x: torch.compile(by_address, fullgraph=True)(x.data_ptr(), x + 0),
    "a dynamic address": lambda x: torch.compile(by_address, fullgraph=True, dynamic=True)(x.data_ptr(), x + 0),
    "an address, op by op": lambda x: torch.compile(by_address, fullgraph=True, backend="eager")(x.data_ptr(), x + 0),
    "a table in a graph": lambda x: torch.compile(through_a_table, fullgraph=True)(x),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_backward_recomputes_from_the_old_contents(device, writer):
    assert_as_in_eager(recomputes, device, lambda x, _: WRITERS[writer](x))


@pytest.mark.parametrize(
    ("fn", "make_x"),
    [
        (reads_both_ways, lambda device: numbers(device, 64)),
        (lambda x, w: recomputes(x.as_strided([64], [1], 64), w), lambda device: numbers(device, 128)[64:]),
        (recomputes, lambda device: numbers(device, 128)[::2]),
    ],
    ids=["read both ways", "as_strided", "with gaps"],
)
def test_a_backward_raises_where_a_copy_cannot_stand_in(device, fn, make_x):
    with pytest.raises(UnsafeGradientError, match=r"overwritten a tensor of shape \(64,\)(.|\n)*At: .*support.py:\d+"):
        gradient(torch.compile(fn, backend=PARTITIONING), device, overwrite, make_x)


class Mask(torch.autograd.Function):
    """A compiled forward saves `x > 8`, which is smaller than `x`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x + weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] > 8), gradient


UNSAVED = {
    "an input": (lambda x, weight: Mask.apply(x, weight), overwrite),
    "an output": (lambda x, weight: (x - weight).relu(), lambda _, out: double(out + 1, out)),
}


@pytest.mark.parametrize("case", UNSAVED)
def test_a_backward_raises_if_only_eagers_has_saved_the_tensor(device, case):
    fn, between = UNSAVED[case]
    assert_as_in_eager(fn, device, lambda x, out: [double(x), double(out)])
    with pytest.raises(UnsafeGradientError, match=r"overwritten a tensor(.|\n)*At: .*support.py:\d+"):
        gradient(torch.compile(fn, backend=PARTITIONING), device, between)


def test_an_unsaved_tensor_is_found_beside_a_subclass_and_is_not_kept_alive(device):
    compiled = torch.compile(lambda pair, x, weight: (pair + 1, Mask.apply(x, weight)), backend=PARTITIONING)
    pair, weight = TwoTensor(numbers(device, 4), numbers(device, 4)), numbers(device, 64).requires_grad_()
    with pytest.raises(UnsafeGradientError):
        gradient(lambda *args: compiled(pair, *args)[1], device, overwrite)
    out = compiled(pair, x := weight * 1, weight)[1]
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None
    out.sum().backward()


@pytest.mark.once
@pytest.mark.long
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_precompiled_graph_is_seen(device, tmp_path):
    compiled = torch.compile(overwrite, fullgraph=True).aot_compile(((numbers(device, 64), None), {}))
    compiled.save_compiled_function(tmp_path / "saved")
    with (tmp_path / "saved").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    for each in (compiled, loaded):
        assert_as_in_eager(recomputes, device, lambda x, _, each=each: each(x, None))


@pytest.mark.parametrize("kind", [torch.nn.Parameter, type("Subclass", (torch.Tensor,), {})])
def test_a_copy_stands_in_for_other_types_of_tensor(device, kind):
    if kind is not torch.nn.Parameter and torch.__version__ < "2.16":
        pytest.skip("torch 2.11 cannot run a compiled graph on this subclass, with or without the plugin")
    assert_as_in_eager(
        recomputes, device, overwrite, make_x=lambda device: kind._make_subclass(kind, numbers(device, 64))
    )


@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_checkpoint_around_a_graph_and_a_launch(device, needs_grad):
    def around(fn):
        def body(x, weight):
            out = fn(y := (x if needs_grad else x.detach()) * 1, weight)
            overwrite(y.detach(), None)
            return out.sin() + x

        return gradient(lambda *args: checkpoint(body, *args, use_reentrant=False), device, lambda *_: None)

    with contextlib.nullcontext() if needs_grad else pytest.raises(UnsafeGradientError):
        torch.testing.assert_close(around(torch.compile(recomputes, backend=PARTITIONING)), around(recomputes))


def test_a_hook_that_packs_an_alias(device):
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (0, each.detach()), lambda pair: pair[1]):
        actual = gradient(torch.compile(recomputes, backend=PARTITIONING), device, overwrite)
    torch.testing.assert_close(actual, gradient(recomputes, device, overwrite))


def test_fast_launch_is_seen_without_leaving_c(device, launches):
    kernel = tth.fast_launch(triton.jit(double_kernel.fn))
    kernel[(1,)](numbers(device, 64), numbers(device, 64), 64, BLOCK=64)
    assert_as_in_eager(recomputes, device, lambda x, _: kernel[(1,)](x, x, 64, BLOCK=64))
    assert len(launches) == 1


@pytest.mark.once
@pytest.mark.long
def test_a_graph_from_the_cache_is_watched(device):
    gradient(torch.compile(recomputes), device, lambda *_: None)
    torch._dynamo.reset()
    counters.clear()
    assert_as_in_eager(recomputes, device, overwrite, "inductor")
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_compiled_autograd(device):
    def backward(fn):
        x = torch.ones(64, device=device, requires_grad=True)
        loss = torch.compile(fn, backend=PARTITIONING)(x, 2).sum()
        double(x.detach(), x.detach())
        with compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return x.grad

    two = torch.full((64,), 2.0, device=device)
    torch.testing.assert_close(backward(recomputes), 2 * two.cos() * two.sin().cos())
    with pytest.raises(UnsafeGradientError):
        backward(reads_both_ways)


def test_a_kernel_after_a_break_that_no_name_leads_to(device):
    holder = type("Holder", (), {"run_double": staticmethod(double)})

    def fn(x, weight, name="double"):
        out = recomputes(x, weight)
        torch._dynamo.graph_break()
        getattr(holder, f"run_{name}")(x.detach(), x.detach())
        return out

    assert_as_in_eager(fn, device, lambda *_: None)


@pytest.mark.once
@pytest.mark.long
def test_an_output_whose_clone_inductor_has_removed(device):
    def fn(x, weight):
        return (x @ weight * x / 1e5).exp().clone()

    assert_as_in_eager(fn, device, lambda _, out: double(out, out), "inductor")


def other_half(x, _):
    rest = x.as_strided([64], [1], 64)
    double(rest, rest)


def with_nan(device):
    pool = numbers(device, 128)
    pool[0] = torch.nan
    return pool[:64]


HARMLESS = {
    "it only reads": (reads_both_ways, lambda x, _: double(x)),
    "it only reads an address": (reads_both_ways, lambda x, _: address_kernel[(1,)](x.data_ptr(), False)),
    "it writes another part of the storage": (reads_both_ways, other_half),
    "eager saves the input too": (lambda x, weight: x * weight, lambda x, _: double(x, x)),
    "a checkpoint": (lambda *args: checkpoint(recomputes, *args, use_reentrant=False), lambda x, _: double(x, x)),
    "the output is not saved": (recomputes, lambda _, out: double(out, out)),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_eager_agrees_with_is_allowed(device, case):
    fn, between = HARMLESS[case]
    assert_as_in_eager(fn, device, between, make_x=with_nan)


def test_a_tensor_that_a_hook_has_copied_may_be_overwritten(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        assert_as_in_eager(reads_both_ways, device, overwrite)


def test_a_second_backward_is_checked(device):
    x = numbers(device, 64).requires_grad_()
    loss = torch.compile(reads_both_ways, backend=PARTITIONING)(x, 2).sum()
    loss.backward(retain_graph=True)
    double(x.detach(), x.detach())
    with pytest.raises(UnsafeGradientError):
        loss.backward()


@pytest.mark.parametrize("runs_backward", [True, False])
def test_the_watch_ends_and_holds_no_memory(device, runs_backward):
    compiled, weight = torch.compile(recomputes, backend=PARTITIONING), numbers(device, 64).requires_grad_()
    compiled(numbers(device, 64), weight)
    gc.collect()
    x = numbers(device, 64)
    out, storage = compiled(x, weight), weakref.ref(x.untyped_storage())
    double(x)
    assert saved_tensors.WATCHED
    assert x.data_ptr() in [each.data_ptr() for each in out.grad_fn.saved_tensors]  # a reader causes no copy
    del x
    if runs_backward:
        out.sum().backward()
    else:
        del out
    assert not saved_tensors.WATCHED and storage() is None


@pytest.fixture
def cuda_graph(monkeypatch):
    """Has our patches of a CUDA graph. The interpreter does run what is captured, so a replay writes nothing more."""
    capturing = []
    monkeypatch.setattr(saved_tensors, "_is_capturing", lambda: bool(capturing))

    class Graph:
        __enter__ = graph_replay.patch_capture_begin(capturing.append)
        __exit__ = graph_replay.patch_capture_end(lambda *_: capturing.clear())

        def replay(self):
            self.was_replayed = True

    return Graph()


@pytest.mark.parametrize("writer", ["eager", "an address", "another graph"])
def test_a_replay_repeats_the_writes_that_were_captured(device, cuda_graph, writer):
    x, other = numbers(device, 64), numbers(device, 64)
    with cuda_graph:
        WRITERS[writer](x)
        double(other)
    x.copy_(numbers(device, 64))

    def replay(x, _):
        cuda_graph.replay()
        x.data.mul_(2)

    expected = gradient(recomputes, device, lambda *_: None, lambda _: x.clone())
    torch.testing.assert_close(
        gradient(torch.compile(recomputes, backend=PARTITIONING), device, replay, lambda _: x), expected
    )
    gradient(
        torch.compile(reads_both_ways, backend=PARTITIONING), device, lambda *_: cuda_graph.replay(), lambda _: other
    )
    assert cuda_graph.was_replayed


def test_a_graph_without_writes_replays_as_it_did(cuda_graph):
    with cuda_graph:
        pass
    assert not vars(cuda_graph) and 0 not in saved_tensors.WATCHED


def test_a_capture_holds_the_copy_and_refuses_the_comparison(device, cuda_graph):
    with cuda_graph:
        assert_as_in_eager(recomputes, device, overwrite)
        with pytest.raises(UnsafeGradientError):
            gradient(torch.compile(reads_both_ways, backend=PARTITIONING), device, other_half, with_nan)


def test_a_launch_that_is_only_captured_causes_no_copy(device, cuda_graph):
    out = torch.compile(recomputes, backend=PARTITIONING)(x := numbers(device, 64).requires_grad_(), 2)
    with cuda_graph:
        overwrite(x.detach(), None)
    assert x.data_ptr() in [each.data_ptr() for each in out.grad_fn.saved_tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_real_cuda_graph(is_whole):
    compiled, x, graph = torch.compile(recomputes), numbers("cuda", 64), torch.cuda.CUDAGraph()
    start = x.clone()

    def step(fn, write):
        out = fn(leaf := x.detach().requires_grad_(), 2)
        write()
        return torch.autograd.grad(out.sum(), leaf)

    expected = step(recomputes, lambda: None)
    step(compiled, lambda: double(x, x))
    with torch.cuda.graph(graph):
        actual = step(compiled, lambda: double(x, x)) if is_whole else double(x, x)
    x.copy_(start)
    if is_whole:
        graph.replay()
    torch.testing.assert_close(actual if is_whole else step(compiled, graph.replay), expected)
