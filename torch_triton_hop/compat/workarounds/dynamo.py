"""Ordinary Python that libraries run around their launches, and that Dynamo does not trace well."""

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)

from ...errors import UnsupportedLaunchError, explained
from ..dynamo import Handler, break_graph, call_builtin, type_of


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


def patch_fixed_stride(original_call: Handler) -> Handler:
    """An in-place op can fix a dynamic stride. Dynamo notes the symbolic integer, and fails when asked for it."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "stride" and tensor.stride is not None:
            tensor.stride = tuple(map(int, tensor.stride))
        return original_call(tensor, tx, name, args, kwargs)

    return call_method


def patch_item_through_integer(original_call: Handler) -> Handler:
    """For a bool. An assertion would replace its symbol by 1, after which nothing reads the tensor."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not (name == "item" and tensor.dtype is torch.bool and tx.output.shape_env.allow_scalar_outputs):
            return original_call(tensor, tx, name, args, kwargs)
        number = tensor.call_method(tx, "int", [], {}).call_method(tx, "item", [], {})
        return call_builtin(tx, operator.ne, number, ConstantVariable.create(0))

    return call_method


def patch_random_float(original_wrap: Handler) -> Handler:
    """Dynamo traces with a tensor of 32 bits, and then passes one of 64, whose bytes Inductor misreads."""

    def wrap_unspecialized_primitive(builder: Any, value: Any) -> VariableTracker:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return original_wrap(builder, value)
        finally:
            torch.set_default_dtype(default)

    return wrap_unspecialized_primitive


def patch_own_generator(original_call: Handler) -> Handler:
    """Dynamo takes the state of a `random.Random` from outside for a constant, so each call would draw the same."""

    def call_method(generator: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        is_outside = generator.source is not None and not tx.output.side_effects.is_modified(generator)
        if is_outside and name in generator._supported_fn_names:
            cause = "Before torch 2.15, a graph cannot draw from a `random.Random` that was made outside it."
            break_graph(UnsupportedLaunchError(explained(cause, f"Call `random.{name}`, or allow a graph break.")))
        return original_call(generator, tx, name, args, kwargs)

    return call_method


def patch_extend_by_object(original_call: Handler) -> Handler:
    """For `f(a, *options)`, where the class of `options` has an `__iter__`."""

    def call_method(items: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "extend" and len(args) == 1 and isinstance(given := args[0].realize(), UserDefinedObjectVariable):
            is_python = isinstance(getattr(type_of(given), "__iter__", None), types.FunctionType)
            args = [call_builtin(tx, iter, given)] if is_python else args
        return original_call(items, tx, name, args, kwargs)

    return call_method


def patch_detect_assert(original_detect: Callable[..., bool]) -> Callable[..., bool]:
    """Dynamo turns an `assert` into an op on a tensor. One on a tuple or another object must stay a branch."""

    def detect(*args: Any) -> bool:
        frame: Any = sys._getframe(1)
        while frame.f_globals["__name__"] != symbolic_convert.__name__:
            frame = frame.f_back
        value = frame.f_locals["value"].realize()  # it is off Dynamo's stack by now
        is_number = isinstance(value, TensorVariable | SymNodeVariable) or value.is_python_constant()
        return is_number and original_detect(*args)

    return detect


def patch_cached_logging(original_call: Handler) -> Handler:
    """A logger's method with a cache, such as `warning_once`, acts only in its first call. So that is made now."""

    def call_method(logger: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        method: Any = getattr(logger.value, name, None)
        try:
            return original_call(logger, tx, name, args, kwargs)
        except Unsupported as error:
            if not hasattr(method, "cache_info") or kwargs or not all(each.is_python_constant() for each in args):
                raise
            error.remove_from_stats()
        return ConstantVariable.create(method(*(each.as_python_constant() for each in args)))

    return call_method
