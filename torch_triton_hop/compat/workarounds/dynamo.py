"""Ordinary Python that libraries run around their launches, and that Dynamo does not trace well."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, VariableTracker

from ..dynamo import Handler, call_builtin, type_of


def patch_missing_key(original_get: Handler) -> Handler:
    """Or an environment variable that `os.environ.get` has missed would be taken to be unset for ever."""

    def get_item(mapping: Any, tx: Any, key: VariableTracker) -> VariableTracker:
        if key not in mapping:
            mapping.install_dict_contains_guard(tx, [key])
        return original_get(mapping, tx, key)

    return get_item


def patch_symnode_hasattr(original_hasattr: Handler) -> Handler:
    """For a symbolic number. Autotuners ask each argument whether it has a `dtype`."""

    def call_obj_hasattr(number: Any, tx: Any, name: str) -> VariableTracker:
        return ConstantVariable.create(hasattr(number.python_type()(), name))

    return call_obj_hasattr


def patch_is_inference(original_call: Handler) -> Handler:
    """For a tensor from outside the graph. Fake tensors are never inference tensors, so the real one is asked."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        real = _real_tensor(tensor, tx) if name == "is_inference" and not (args or kwargs) else None
        if real is None:
            return original_call(tensor, tx, name, args, kwargs)
        answer = CallFunctionNoArgsSource(AttrSource(tensor.source, name))
        install_guard(answer.make_guard(GuardBuilder.CONSTANT_MATCH))
        return ConstantVariable.create(real.is_inference())

    return call_method


def patch_fixed_stride(original_call: Handler) -> Handler:
    """An in-place op can fix a dynamic stride. Dynamo notes the symbolic integer, and fails when asked for it."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "stride" and tensor.stride is not None:
            tensor.stride = tuple(map(int, tensor.stride))
        return original_call(tensor, tx, name, args, kwargs)

    return call_method


def patch_extend_by_object(original_call: Handler) -> Handler:
    """For `f(a, *options)`, where the class of `options` has an `__iter__`."""

    def call_method(items: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "extend" and len(args) == 1 and isinstance(given := args[0].realize(), UserDefinedObjectVariable):
            is_python = isinstance(getattr(type_of(given), "__iter__", None), types.FunctionType)
            args = [call_builtin(tx, iter, given)] if is_python else args
        return original_call(items, tx, name, args, kwargs)

    return call_method


def _real_tensor(tensor: Any, tx: Any) -> torch.Tensor | None:
    graph_input = tx.output.input_source_to_var.get(tensor.source) if tensor.source else None
    return None if graph_input is None else getattr(graph_input.proxy.node.meta.get("grapharg"), "example", None)
