"""Integer tensors that stand for sizes, as in `torch.empty(offsets[-1], heads)`.

PyTorch's argument parser fails on one beside a dynamic size, so it is read with `.item()` first, as eager would.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from ...compat.dynamo import Handler, get_items, may_break_graph, type_of
from ...compat.workarounds.autograd_function import fake_of
from ..launch import is_index
from .tracer import constant_variable

_FUNCTIONS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.empty_strided)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "view", "reshape", "expand", "repeat")


def patch_factory_function(original_call: Handler) -> Handler:
    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if any(variable.value is each for each in _FUNCTIONS) and not may_break_graph(tx):
            args, kwargs = _with_numbers(tx, args, kwargs, has_fill=variable.value is torch.full)
        return original_call(variable, tx, args, kwargs)

    return call_function


def patch_shape_method(original_call: Handler) -> Handler:
    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name in _METHODS and not may_break_graph(tx):
            args, kwargs = _with_numbers(tx, args, kwargs, has_fill=name == "new_full")
        return original_call(tensor, tx, name, args, kwargs)

    return call_method


def _with_numbers(tx: Any, args: Sequence[Any], kwargs: Any, has_fill: bool) -> tuple[list[Any], Any]:
    count = 1 if has_fill else len(args)
    named = {name: _read(tx, each) if name in ("size", "shape") else each for name, each in kwargs.items()}
    return [*(_read(tx, each) for each in args[:count]), *args[count:]], named


def _read(tx: Any, size: Any) -> VariableTracker:
    if size.is_tensor():
        return (
            size.call_method(tx, "item", [], {}) if type_of(size) is torch.Tensor and is_index(fake_of(size)) else size
        )
    items = get_items(tx, size) if type_of(size) in (tuple, list) else []
    if not any(each.is_tensor() for each in items):
        return size
    return constant_variable(tx, tuple(_read(tx, each) for each in items))
