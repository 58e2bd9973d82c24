"""Stands for the result of an `autograd.Function` with launches in an exported program, which has only its forward.

Autograd does not see a launch, so the Function's share of a gradient would be left out silently.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import UnsafeGradientError, explained


@torch.library.custom_op("triton_hop::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor, name: str) -> torch.Tensor:
    """An op, because `torch.compile` traces a backward that may never run."""
    cause = f"An exported program has no backward for the autograd.Function that launches `{name}`."
    remedy = "Train the module itself, or launch in a `triton_op` with `register_autograd`."
    raise UnsafeGradientError(explained(cause, remedy))


_refuse_gradient.register_fake(lambda gradient, name: gradient.new_empty(()))


class _ForwardOnly(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, result: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        return result.detach()  # autograd would refuse a later write to a view

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.name, ctx.layouts = inputs[0], [(each.shape, each.device, each.dtype) for each in inputs[2:]]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refused = _refuse_gradient(gradient, ctx.name)
        return (
            None,
            None,
            *(refused.to(device, dtype).expand(shape).contiguous() for shape, device, dtype in ctx.layouts),
        )


def _forward_only(result: torch.Tensor, arguments: Sequence[torch.Tensor], name: str) -> torch.Tensor:
    trained = [each for each in arguments if each.requires_grad and torch.is_grad_enabled()]
    return _ForwardOnly.apply(name, result.detach(), *trained) if trained else result


_library = torch.library.Library("triton_hop", "FRAGMENT")
_library.define("forward_only(Tensor(a) result, Tensor[] arguments, str name) -> Tensor(a)")
_library.impl("forward_only", _forward_only, "CompositeImplicitAutograd")
forward_only = torch.ops.triton_hop.forward_only.default
