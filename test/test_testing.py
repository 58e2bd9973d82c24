"""The backward graph of `captured_graphs`. test/capture/test_graphs.py shows the other two."""

import torch
from support import double, numbers

import torch_triton_hop as tth


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return double(gradient) + gradient


def test_the_backward_is_shown_and_not_run(device):
    x = numbers(device, 64).requires_grad_()
    graphs = tth.testing.captured_graphs(Triple.apply, x)
    assert 'triton_hop_functional(\'{"kernel": "double_kernel"' in graphs.backward
    assert "triton_hop" not in graphs.functional
    assert x.grad is None
    assert tth.testing.captured_graphs(Triple.apply, x) == graphs
    assert tth.testing.captured_graphs(Triple.apply, x.detach()).backward == ""
