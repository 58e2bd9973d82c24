"""Functions of Python's `math` and `operator`, and comparisons, on numbers that tracing does not know."""

import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import (
    BuiltinVariable,
    PolyfilledFunctionVariable,
    SkipFunctionVariable,
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import UnspecializedPythonVariable
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.dynamo import Handler, get_items, may_break_graph, type_of
from ...ops.symfloat import floats_from_tensors
from ..powers_of_two import starts_nested_smear
from .random_numbers import NUMBERS, call_on_draws
from .scope import is_in_scope
from .tracer import constant_variable

_C_FUNCTIONS = (BuiltinVariable, PolyfilledFunctionVariable, SkipFunctionVariable, TorchInGraphFunctionVariable)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _divmod(number: Any, divisor: Any) -> Any:
    return number // divisor, number % divisor


def _is_nan(number: Any) -> Any:
    return number != number


def _is_inf(number: Any) -> Any:
    return abs(number) == math.inf


def _is_finite(number: Any) -> Any:
    return (number > -math.inf) & (number < math.inf)


_CLASSIFIERS = {math.isnan: _is_nan, math.isinf: _is_inf, math.isfinite: _is_finite}


def patch_call_for_math(original_call: Callable[..., None]) -> Callable[..., None]:
    def call_function(tx: Any, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        function = _numeric_function(callee)
        if function is None or kwargs or not is_in_scope():
            return original_call(tx, callee, args, kwargs)
        args = [each.realize() for each in args]
        if function is math.prod and len(args) == 1 and issubclass(type_of(args[0]), types.GeneratorType):
            args = [constant_variable(tx, get_items(tx, args[0]))]
        result = _call_on_numbers(tx, function, args) if all(isinstance(each, NUMBERS) for each in args) else None
        if result is None:
            return original_call(tx, callee, args, kwargs)
        tx.push(result)

    return call_function


def _numeric_function(callee: VariableTracker) -> Any:
    if not isinstance(callee := callee.realize(), _C_FUNCTIONS):
        return None
    function = getattr(callee, "fn", None) or callee.value
    return function if function is divmod or getattr(function, "__module__", None) in ("math", "_operator") else None


def _call_on_numbers(tx: Any, function: Any, args: list[Any]) -> VariableTracker | None:
    if function is divmod and len(args) == 2 and not all(each.is_python_constant() for each in args):
        return UserFunctionVariable(_divmod).call_function(tx, args, {})
    if any(isinstance(each, UnspecializedPythonVariable) for each in args):
        return call_on_draws(tx, function, args)
    if function in _CLASSIFIERS and len(args) == 1 and _may_be_nan(args[0]):
        return UserFunctionVariable(_CLASSIFIERS[function]).call_function(tx, args, {})
    return None


def patch_handler_for_new_symbols(original_make_handler: Callable[..., Any]) -> Any:
    """Hides a number's expression from sympy, where that would draw a wrong conclusion from it or take too long."""

    def make_handler(builtin: Any, kinds: Sequence[type], has_kwargs: bool) -> Any:
        original = original_make_handler(builtin, kinds, has_kwargs)
        if SymNodeVariable not in kinds or not all(issubclass(each, NUMBERS) for each in kinds):
            return original
        if builtin in (operator.or_, operator.ior):
            return functools.partial(_bitwise_or, original)
        return functools.partial(_compare, original) if builtin in _COMPARISONS else original

    return staticmethod(make_handler)


def _bitwise_or(original: Handler, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
    """Each `next_power_of_2` makes an expression 64 times as long."""
    result = original(tx, args, kwargs)
    is_nested = isinstance(result, SymNodeVariable) and starts_nested_smear(result.sym_num)
    return _with_new_symbol(tx, result) if is_nested and not may_break_graph(tx) else result


def _compare(original: Handler, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
    """Sympy knows no NaN, so it takes `x != x` for false and `abs(x) >= 0` for true."""
    result = original(tx, args, kwargs)
    if not (any(map(_may_be_nan, args)) and _is_decided(result) and is_in_scope()):
        return result
    return original(tx, [_with_new_symbol(tx, each) if _may_be_nan(each) else each for each in args], kwargs)


def _may_be_nan(number: Any) -> bool:
    """For a float from a tensor, unless a `torch._check` has tested it. Dynamo guards that no other float is NaN."""
    if not isinstance(number, SymNodeVariable) or number.python_type() is not float:
        return False
    checks = [each.expr for group in number.sym_num.node.shape_env.deferred_runtime_asserts.values() for each in group]
    return any(not any(check.has(symbol) for check in checks) for symbol in floats_from_tensors(number.sym_num))


def _is_decided(truth: Any) -> bool:
    if truth.is_python_constant():
        return True
    return statically_known_true(truth.sym_num) or statically_known_true(torch.sym_not(truth.sym_num))


def _with_new_symbol(tx: Any, number: VariableTracker) -> VariableTracker:
    options = {"dtype": torch.float64 if type_of(number) is float else torch.int64, "device": "cpu"}
    holder = wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", torch.scalar_tensor, (number.as_proxy(),), options)
    )
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "item", (holder.as_proxy(),), {}))
