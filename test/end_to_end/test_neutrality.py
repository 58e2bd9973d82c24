"""`install()` changes nothing for code without a launch, and finds the code that has one."""

import contextlib
import marshal
import os
import re

import pytest
import torch
import torch.nn.functional as F
from support import double, numbers
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_triton_hop as tth
from torch_triton_hop.errors import UnsafeGradientError, UnsupportedLaunchError

pytestmark = pytest.mark.usefixtures("plugin")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Typed(Reverse):
    @classmethod
    def apply(cls, x):
        return super().apply(x)


class Routing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, template, x):
        ctx.mark_non_differentiable(index := x.argmax())
        return (x * 2).contiguous().view_as(template), None, index

    @staticmethod
    def backward(ctx, grad, *_):
        return None, grad * 2


def breaks(x):
    y = (x * 2).sin()
    torch._dynamo.graph_break()
    return y.cos() * x


def mutates(x):
    y = x * 1
    y[:, :2].mul_(3)
    return y[0], y.clone() + 0


def logs_addresses(x):
    log = [x.data_ptr()]
    torch._dynamo.graph_break()
    return x * len(marshal.loads(marshal.dumps(log)))


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Dropout()),
    "batch_norm": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(True)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 8),
    "checkpoint": lambda: lambda x: checkpoint(lambda y: F.silu(y @ y.t()), x, use_reentrant=False),
    "cond": lambda: lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "breaks": lambda: breaks,
    "mutates": lambda: mutates,
    "returned_view": lambda: lambda x: Reverse.apply(x)[1:],
    "own_apply": lambda: lambda x: Typed.apply(x) * 2,
    "one_tensor_twice": lambda: lambda x: Routing.apply(x, x)[0],
    "environment": lambda: lambda x: x * len(os.environ.get("UNSET_VARIABLE", "abc")),
    "hasattr": lambda: lambda x: x + hasattr(x.shape[0], "dtype") + x.is_inference(),
    "addresses": lambda: logs_addresses,
}


def compiled_form(make_model, backend, is_installed, device="cpu"):
    """Dynamo's graphs, their guards, the graph breaks and Inductor's code, as text."""
    graphs, guards = [], []

    def recording(module, inputs):
        graphs.append(module.print_readable(print_output=False))
        return torch._dynamo.lookup_backend(backend)(module, inputs)

    def train():
        torch.manual_seed(0)
        with torch.device(device):
            model, x = make_model(), torch.ones(4, 8, requires_grad=True)
        optimize = torch._dynamo.optimize(recording, guard_export_fn=guards.extend, dynamic=True)
        results = torch.utils._pytree.tree_leaves(optimize(lambda x: model(x))(x * 1))
        results[0].sum().backward()
        return [each._is_view() for each in results], x.grad.tolist()

    tth.uninstall()
    torch._dynamo.reset()
    counters.clear()
    with (
        tth.install() if is_installed else contextlib.nullcontext(),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        seen, codes = run_and_get_code(train)
    checks = sorted(f"{each.name} {each.create_fn_name()}" for each in guards)
    code = [line for each in codes for line in each.splitlines() if not line.lstrip().startswith("#")]
    texts = graphs, checks, list(counters["graph_break"]), code
    return seen, [[re.sub(r"\d{6,}|(?<=dict___)\d+", "", each) for each in part] for part in texts]


@pytest.mark.parametrize("model", MODELS)
def test_graphs_guards_and_breaks_are_pytorchs_own(model):
    if model == "cond":  # PyTorch adds a guard the first time that a process traces it
        compiled_form(MODELS[model], "aot_eager", is_installed=False)
    alone, installed = (compiled_form(MODELS[model], "aot_eager", each) for each in (False, True))
    assert alone == installed and installed[1][0] and installed[1][1]


@pytest.mark.once
@pytest.mark.parametrize("model", ["mlp", "mutates", "breaks"])
@pytest.mark.long
def test_generated_code_is_pytorchs_own(model, device):
    alone, installed = (compiled_form(MODELS[model], "inductor", each, device) for each in (False, True))
    assert alone == installed and installed[1][3]


def test_addresses_are_plain_numbers():
    def tied(a, b):
        return sum({each.data_ptr(): each for each in (a, b)}.values())

    assert "triton_hop" not in make_fx(tied)(torch.ones(2), torch.ones(2)).code
    assert type(TwoTensor(torch.ones(2), torch.ones(2)).data_ptr()) is int


def test_what_pytorch_makes_of_addresses_in_one_graph_stays():
    def fn(x):
        return x + (x.data_ptr() == x.data_ptr())

    def outcome():
        torch._dynamo.reset()
        return torch.compile(fn, backend="eager", fullgraph=True)(TwoTensor(torch.ones(1), torch.ones(1))).a.item()

    tth.uninstall()
    try:
        alone = outcome()
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this torch cannot compare addresses")
    with tth.install():
        assert outcome() == alone == 2


class Launchers:
    hidden = staticmethod(double)


def launch_by_a_computed_name(x):
    return getattr(Launchers, "neddih"[::-1] if x.ndim else "")(x)


def test_a_kernel_that_no_name_leads_to_still_gets_the_workarounds(device):
    def fn(x):
        return Typed.apply(x) + launch_by_a_computed_name(x.detach())

    with pytest.raises(UnsafeGradientError, match="`apply` of its own"):
        torch.compile(fn, backend="aot_eager", fullgraph=True)(numbers(device, 4).requires_grad_())


def test_an_address_is_not_lost_to_a_kernel_that_no_name_leads_to(device):
    def fn(x):
        return launch_by_a_computed_name(x) + (x.data_ptr() % 16 == 0)

    def address_first(x):
        return (x.data_ptr() % 16 == 0) + launch_by_a_computed_name(x)

    x = numbers(device, 4)
    assert torch.equal(torch.compile(address_first, backend="aot_eager", fullgraph=True)(x), x * 2 + 1)
    assert "assert_address" in make_fx(fn)(x).code
    with pytest.raises(UnsupportedLaunchError, match="was not followed"):
        make_fx(address_first)(x)


def test_a_newer_torch_keeps_the_workarounds(monkeypatch, device):
    tth.uninstall()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.17.0"))
    with pytest.warns(UserWarning, match="not tested with torch 2.17"):
        tth.install()
    with pytest.raises(UnsafeGradientError):
        torch.compile(lambda x: double(Typed.apply(x)), backend="eager", fullgraph=True)(numbers(device, 4))
