"""Functions of Python's `math` and `operator`, and comparisons, on numbers that tracing does not know."""

import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import sympy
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
    """On a tensor, because PyTorch's ranges of symbols go wrong at infinity."""
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu").isinf().item()


def _is_finite(number: Any) -> Any:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu").isfinite().item()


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
    if function is divmod and len(args) == 2 and _divides_as_python(args):
        return UserFunctionVariable(_divmod).call_function(tx, args, {})
    if any(isinstance(each, UnspecializedPythonVariable) for each in args):
        return call_on_draws(tx, function, args)
    if function in _CLASSIFIERS and len(args) == 1 and _floats_in(args[0]):
        return UserFunctionVariable(_CLASSIFIERS[function]).call_function(tx, args, {})
    return None


def _divides_as_python(args: list[Any]) -> bool:
    """PyTorch's `//` of symbolic floats rounds otherwise. Draws are divided before the graph runs."""
    if any(isinstance(each, SymNodeVariable) for each in args):
        return all(type_of(each) is int for each in args)
    return not all(each.is_python_constant() for each in args)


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
    if not (any(map(_may_be_nan, args)) and is_in_scope() and _is_decided(result)):
        return result
    return original(tx, [_with_new_symbol(tx, each) if _may_be_nan(each) else each for each in args], kwargs)


def _floats_in(number: Any) -> set[sympy.Symbol]:
    """Those from tensors, if it is a float itself. Dynamo guards that no other symbolic float is NaN."""
    is_float = isinstance(number, SymNodeVariable) and number.python_type() is float
    return floats_from_tensors(number.sym_num) if is_float else set()


def _may_be_nan(number: Any) -> bool:
    """Not after a `torch._check` that a NaN would have failed."""
    if not (symbols := _floats_in(number)):
        return False
    checks = (each.expr for group in number.sym_num.node.shape_env.deferred_runtime_asserts.values() for each in group)
    refusing = (check for check in checks if check.is_Relational and not isinstance(check, sympy.Ne))
    return bool(symbols.difference(*(check.free_symbols for check in refusing)))


def _is_decided(truth: Any) -> bool:
    if not isinstance(truth, SymNodeVariable):
        return bool(truth.is_python_constant())
    return statically_known_true(truth.sym_num) or statically_known_true(torch.sym_not(truth.sym_num))


def _with_new_symbol(tx: Any, number: VariableTracker) -> VariableTracker:
    options = {"dtype": torch.float64 if type_of(number) is float else torch.int64, "device": "cpu"}
    holder = wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", torch.scalar_tensor, (number.as_proxy(),), options)
    )
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "item", (holder.as_proxy(),), {}))
