"""Host code that computes with `data_ptr()`."""

import operator

import pytest
import torch
import triton
import triton.language as tl
from support import Recorder, assert_matches_eager, double, legacy_kernel, numbers

import torch_triton_hop as tth
from torch_triton_hop.description.launch import Description

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("plugin")]

QUESTIONS = {
    "alignment": lambda a, b: a.data_ptr() % 16 == 0,
    "residue": lambda a, b: (a.data_ptr() + 4) % 32,
    "mask": lambda a, b: bool(15 & a.data_ptr()),
    "truth of a residue": lambda a, b: 1 if a.data_ptr() % 16 else 2,
    "both aligned": lambda a, b: (a.data_ptr() | b.data_ptr()) % 16 == 0,
    "all aligned": lambda a, b: all(each.data_ptr() % 8 == 0 for each in (a, b)),
    "equal": lambda a, b: a.data_ptr() == b.data_ptr(),
    "equal to a view": lambda a, b: a[1:].data_ptr() != a.data_ptr() + a.element_size(),
    "distance": lambda a, b: a[3:].data_ptr() - a.data_ptr(),
    "order": lambda a, b: a[1:].data_ptr() > a.data_ptr(),
    "equal to an empty view": lambda a, b: a[:0].data_ptr() == a.data_ptr(),
    "null": lambda a, b: (a.data_ptr() == 0, a[:0].data_ptr() == 0, not a.data_ptr()),
}


def input_pairs(device):
    memory = numbers(device, 64)
    yield from [(memory[i : i + 16], memory[j : j + 16]) for i, j in [(0, 32), (1, 32), (4, 4), (4, 6), (0, 32)]]
    yield memory[:16], numbers(device, 16)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("where", ["inputs", "views of inputs", "intermediates", "one of each"])
@pytest.mark.parametrize("name", QUESTIONS)
def test_answers_are_eagers(device, name, where, dynamic):
    def fn(a, b):
        if where == "views of inputs":
            a, b = a[a.numel() // 8 :], b[2:]
        if where in ("intermediates", "one of each"):
            a = (a + 1)[a.numel() // 16 :]
        if where == "intermediates":
            b = b + 1
        return QUESTIONS[name](a, b), a + 1

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for a, b in input_pairs(device):
        assert compiled(a, b)[0] == fn(a, b)[0]


def test_only_the_answer_is_guarded(device, functional_backend):
    compiled = torch.compile(
        lambda x: double(x) if x.data_ptr() % 16 == 0 else x + 1, backend=functional_backend, fullgraph=True
    )
    torch._dynamo.utils.counters.clear()
    for start in range(9):
        x = numbers(device, 32)[start : start + 16]
        assert torch.equal(compiled(x), x + 1 if start % 4 else x * 2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


def test_overlap_of_inputs(device):
    def overlap(a, b):
        return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes

    compiled = torch.compile(lambda a, b: a + int(overlap(a, b)), backend="aot_eager", fullgraph=True)
    for a, b in input_pairs(device):
        assert torch.equal(compiled(a, b), a + int(overlap(a, b)))


def test_what_cannot_be_known_breaks_the_graph(device):
    def fn(x):
        y = x + 1
        address = y.data_ptr() + 8
        return y, address // 4096, address

    y, page, address = torch.compile(fn, backend="aot_eager")(numbers(device, 8))
    assert (page, address) == ((y.data_ptr() + 8) // 4096, y.data_ptr() + 8)


IN_CONTAINERS = {
    "list": lambda p: (p + 4 in [p], p + 0 in [p]),
    "tuple": lambda p: ((p + 4,) == (p,), (p + 0,) == (p,)),
    "set": lambda p: len({p, p + 0, p + 4}),
    "dict": lambda p: {p: 1}.get(p + 0),
    "None": lambda p: p != None,  # noqa: E711
}


@pytest.mark.parametrize("name", IN_CONTAINERS)
def test_addresses_in_containers(device, name):
    def fn(x):
        return IN_CONTAINERS[name](x.data_ptr()), x + 1

    x = numbers(device, 8)
    assert torch.compile(fn, backend="eager")(x)[0] == fn(x)[0]


@torch.library.custom_op("test_addresses::tail", mutates_args=())
def tail(x: torch.Tensor) -> torch.Tensor:
    return x.clone()[1:]


tail.register_fake(lambda x: x.new_empty(x.numel() - 1))


@pytest.mark.parametrize("make", [tail, lambda x: x.as_strided([2], [1], 4), lambda x: x[x < 0]])
def test_addresses_that_fake_tensors_get_wrong(device, make):
    def fn(x):
        y = make(x)
        return y.data_ptr() % 16, y.data_ptr() == 0, x + 1

    compiled, memory = torch.compile(fn, backend="eager"), numbers(device, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (memory[:8], memory[1:9]):
            assert compiled(x)[:2] == fn(x)[:2]


def test_a_gradient_may_be_misaligned(device, functional_backend):
    class Reveal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x + x.data_ptr() % 16

        backward = staticmethod(lambda ctx, grad: grad * (grad.data_ptr() % 16))

    x = numbers(device, 8).requires_grad_()
    compiled = torch.compile(lambda x: torch.cat([x[:1].detach(), Reveal.apply(x)]), backend=functional_backend)
    compiled(x).backward(torch.ones(9, device=device))
    assert x.grad.unique().item() == 4


@triton.jit
def copy_by_address(src_address, dst_address):
    i = tl.arange(0, 16)
    src, dst = src_address.to(tl.pointer_type(tl.float32)), dst_address.to(tl.pointer_type(tl.float32))
    tl.store(dst + i, tl.load(src + i) * 2)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_address_with_an_offset_as_an_argument(device, backend, dynamic):
    def fn(x, cache):
        address = cache.data_ptr()
        address += cache.stride(0) * cache.element_size()
        y = x + 1
        copy_by_address[(1,)](4 + y[1:].data_ptr(), address - 8)
        return cache * 2

    assert_matches_eager(fn, lambda: [numbers(device, 24), numbers(device, 3, 20)], backend, dynamic=dynamic)


def test_an_address_argument_is_tied_to_its_tensor(device):
    recorder = Recorder()
    fn = torch.compile(lambda x, y: copy_by_address[(1,)](x.data_ptr(), y.data_ptr()), backend=recorder, fullgraph=True)
    fn(numbers(device, 16), numbers(device, 16))
    description = Description.from_text(recorder.launches[0].args[0])
    assert (description.writes, description.untracked) == (("dst_address",), False)


def test_an_inputs_address_after_any_arithmetic(device, backend):
    def fn(x, out):
        out.add_(1)
        copy_by_address[(1,)](x.data_ptr(), out[1:].data_ptr() // 16 * 16)
        return out + 1

    assert_matches_eager(fn, lambda: [numbers(device, 16), numbers(device, 24)], backend)


def test_offset_address_across_a_graph_break(device, legacy_tma, backend):
    def fn(x):
        out = torch.zeros_like(x)
        source, destination = x.data_ptr() + 128, out.data_ptr() + 64
        torch._dynamo.graph_break()
        descriptors = [tth.create_1d_tma_descriptor(each + 16, 32, 32, 4) for each in (source, destination)]
        legacy_kernel[(1,)](*descriptors, 32, tl.float32)
        return out + 1

    assert_matches_eager(fn, lambda: [numbers(device, 128)], backend, fullgraph=False)


@triton.jit
def grouped_kernel(table):
    row, i = table + tl.program_id(0) * 3, tl.arange(0, 64)
    src, dst = tl.load(row).to(tl.pointer_type(tl.float32)), tl.load(row + 1).to(tl.pointer_type(tl.float32))
    inside = i < tl.load(row + 2)
    tl.store(dst + i, tl.load(src + i, inside) * 2, inside)


def grouped_double(tensors):
    tensors = [each + 0 for each in tensors]
    outs = [torch.zeros_like(each) for each in tensors]
    rows = [[x.data_ptr(), out.data_ptr() + 4, x.numel() - 1] for x, out in zip(tensors, outs, strict=True)]
    table = torch.tensor(rows, device=outs[0].device)
    scratch = [each * 0 - 1 for each in outs]  # would take the memory of anything that was freed
    grouped_kernel[(len(outs),)](table)
    return [out + each for out, each in zip(outs, scratch, strict=True)]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_table_of_addresses_and_sizes(device, backend, dynamic):
    assert_matches_eager(
        lambda *xs: grouped_double(xs), lambda: [numbers(device, n) for n in (10, 20, 30)], backend, dynamic=dynamic
    )


def assigned(x, out):
    table = torch.full([3], 8, device=x.device)
    table[0], table[1] = x.data_ptr(), int(out.data_ptr())
    return table


TABLES = {
    "assigned": assigned,
    "by keyword": lambda x, out: torch.tensor(data=(x.data_ptr(), out.data_ptr(), 8), requires_grad=False).to(x.device),
    "from offsets": lambda x, out: torch.cat([out.data_ptr() + torch.arange(2) * 32, torch.tensor([8])]).to(x.device),
}


@pytest.mark.parametrize("name", TABLES)
def test_other_ways_to_make_a_table(device, functional_backend, name):
    def fn(x):
        out = x + 1
        grouped_kernel[(1,)](TABLES[name](x, out))
        return out + 1

    assert_matches_eager(fn, lambda: [numbers(device, 16)], functional_backend)


STORES = {
    "method": lambda table, i, address: table.__setitem__(i, address),
    "of the class": lambda table, i, address: torch.Tensor.__setitem__(table, i, address),
    "of its type": lambda table, i, address: type(table).__setitem__(table, slice(i, i + 1), address),
    "by name": lambda table, i, address: operator.methodcaller("__setitem__", i, address)(table),
    "operator": lambda table, i, address: operator.setitem(table, i, address),
}


@pytest.mark.parametrize("name", STORES)
def test_other_ways_to_assign_an_address(device, name):
    def fn(x):
        y, out, table = x + 1, x * 0, torch.full([3], 8, device=x.device)
        STORES[name](table, 0, y.data_ptr() + 4)
        STORES[name](table, 1, out.data_ptr())
        grouped_kernel[(1,)](table)
        return out + 1

    is_traceable = name != "operator" or torch.__version__ >= "2.14"  # whatever the value is
    assert_matches_eager(fn, lambda: [numbers(device, 16)], "aot_eager", fullgraph=is_traceable)


def test_tables_in_forward_and_backward(device, functional_backend):
    class Grouped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: tuple(grouped_double([a, b])))
        backward = staticmethod(lambda ctx, a, b: tuple(grouped_double([a.contiguous(), b.contiguous()])))

    def gradients(fn):
        inputs = [torch.ones(n, device=device, requires_grad=True) for n in (10, 20)]
        return torch.autograd.grad(fn(*inputs), inputs)

    def loss(a, b):
        a, b = Grouped.apply(a * 2, b)
        return (a * a).sum() + b.sum()

    compiled = torch.compile(loss, backend=functional_backend, fullgraph=True)
    torch.testing.assert_close(gradients(compiled), gradients(loss))


def test_table_that_leaves_the_graph(device, functional_backend):
    def fn(x):
        y = x + 1
        return y, torch.tensor([x.data_ptr(), y[1:].data_ptr()], dtype=torch.uint64)

    y, table = torch.compile(fn, backend=functional_backend, fullgraph=True)(x := numbers(device, 8))
    assert (table.dtype, table.tolist()) == (torch.uint64, [x.data_ptr(), y.data_ptr() + 4])


def test_size_that_a_guard_fixes_beside_a_table(device, functional_backend):
    def fn(x):
        y, n = x + 1, x.numel() - 1
        table = torch.tensor([[x.data_ptr(), y.data_ptr(), n]], device=device)
        grouped_kernel[(1,)](table)
        return y * 2 if n == 9 else y

    assert_matches_eager(fn, lambda: [numbers(device, 10)], functional_backend, dynamic=True)
