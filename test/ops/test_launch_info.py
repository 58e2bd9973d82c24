"""What a graph pass learns of a node."""

import pytest
import torch
import triton
import triton.language as tl
from support import double, double_kernel, numbers, tile_kernel
from torch._inductor import config as inductor_config
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_hop as tth

pytestmark = pytest.mark.usefixtures("plugin")


@triton.jit
def add_kernel(pair, total, unused, scale, ADD: tl.constexpr):
    i = tl.arange(0, 16)
    value = tl.load(pair[0] + i) * scale
    if ADD:
        value += tl.load(total + i)
    tl.store(total + i, value)


def launches_of(graph):
    return list(filter(None, map(tth.launch_info, graph.nodes)))


class Model(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def in_dynamo(fn, x):
    found = []
    torch.compile(fn, backend=lambda module, _: found.extend(launches_of(module.graph)) or module, dynamic=True)(x)
    return found


def in_inductor(fn, x):
    found = []

    def look(graph):
        found.extend(each for each in launches_of(graph) if each.reads is not None)

    with inductor_config.patch(post_grad_custom_post_pass=look, force_disable_caches=True):
        torch.compile(fn, fullgraph=True, dynamic=True)(x)
    return found


def exported(fn, x):
    return launches_of(torch.export.export(Model(fn), (x,)).graph)


def decomposed(fn, x):
    return launches_of(torch.export.export(Model(fn), (x,)).run_decompositions().graph)


@pytest.mark.parametrize("stage", [decomposed, exported, in_dynamo, pytest.param(in_inductor, marks=pytest.mark.once)])
def test_kernel_reads_and_writes(device, stage):
    def fn(x):
        total = double(x)
        add_kernel[(1,)]((x, 3), total, x, 0.5, ADD=True, num_warps=2)
        return total

    first, second = stage(fn, numbers(device, 16))
    assert (first.kernel, first.reads, first.writes) == (double_kernel, {"src"}, {"dst"})
    assert (second.kernel, second.reads, second.writes) == (add_kernel, {"pair.0", "total"}, {"total"})
    assert list(second.arguments) == ["pair.0", "pair.1", "total", "unused", "scale", "ADD"]
    assert (second.arguments["pair.1"], second.arguments["ADD"]) == (3, True)
    assert not second.has_other_effects
    before = first.results["dst"] if stage in (decomposed, in_inductor) else first.arguments["dst"]
    assert second.arguments["total"] is before


def test_a_view_is_an_offset_from_its_base(device):
    (launch,) = decomposed(lambda x: double(x[4:]), numbers(device, 16))
    assert (launch.arguments["src"].op, launch.offsets) == ("placeholder", {"src": 16})


@pytest.mark.parametrize("last", [True, False])
def test_every_config_of_an_autotuner_counts(device, last):
    tuned = triton.autotune([triton.Config({"ADD": add}) for add in (False, last)], key=[])(add_kernel)
    (launch,) = in_dynamo(lambda x: (tuned[(1,)]((x,), x + 1, x, 2.0), x)[1], numbers(device, 16))
    assert (launch.kernel, launch.reads) == (add_kernel, {"pair.0", "total"} if last else {"pair.0"})


def test_descriptors(device):
    def fn(x):
        out = torch.empty_like(x)
        tile_kernel[(1, 1)](*(TensorDescriptor.from_tensor(each, [16, 16]) for each in (x, out)))
        return out

    (launch,) = in_dynamo(fn, numbers(device, 16, 16))
    assert (launch.reads, launch.writes) == ({"src"}, {"dst"})


def test_a_launch_that_does_more_says_so(device):
    @triton.jit
    def follow_kernel(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    (launch,) = in_dynamo(
        lambda x: follow_kernel[(1,)](torch.tensor([x.data_ptr()], device=x.device)), numbers(device, 4)
    )
    assert launch.has_other_effects
