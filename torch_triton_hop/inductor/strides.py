"""Gives a tensor of Inductor's IR the strides that it has in eager."""

from typing import Any

import sympy
import torch
from torch._inductor import ir

from .reinplace.liveness import memory_of


def with_strides(tensor: ir.TensorBox, strides: Any) -> ir.TensorBox:
    """The tensor, realized with these strides.

    That is `tensor` itself if possible, so that Inductor sees an input being written back.
    """
    tensor.realize()
    placed = ir.ExternKernel.require_exact_strides(tensor, [expression(stride) for stride in strides])
    placed = placed if isinstance(placed, ir.TensorBox) else ir.TensorBox(placed)
    placed.realize()
    return tensor if ir.is_storage_and_layout(tensor) and memory_of(placed) == memory_of(tensor) else placed


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
