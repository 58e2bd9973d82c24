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
    ConstantVariable,
    PolyfilledFunctionVariable,
    SkipFunctionVariable,
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import UnspecializedPythonVariable

from ...compat.dynamo import Handler, call_builtin, get_items, may_break_graph, type_of
from ...ops.arithmetic import FUNCTIONS, LOGICAL
from ...ops.hints import SYMBOLIC
from ...ops.symfloat import floats_from_tensors, note_floats
from ..floats import call_op, needs_op
from ..powers_of_two import starts_nested_smear
from .random_numbers import NUMBERS, call_on_draws
from .scope import is_in_scope
from .tracer import constant_variable

_C_FUNCTIONS = (BuiltinVariable, PolyfilledFunctionVariable, SkipFunctionVariable, TorchInGraphFunctionVariable)
_NOT_IN_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "and", "or")
}


def _divmod(number: Any, divisor: Any) -> Any:
    return number // divisor, number % divisor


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
    if function is math.isnan and len(args) == 1 and floats_from_tensors(getattr(args[0], "sym_num", None)):
        return call_builtin(tx, operator.ne, args[0], args[0])
    return _call_exactly(tx, function, args) if function in FUNCTIONS.values() else None


def _call_exactly(tx: Any, function: Any, args: Sequence[Any]) -> VariableTracker | None:
    """None where PyTorch's own result is Python's."""
    numbers = [each.sym_num if isinstance(each, SymNodeVariable) else getattr(each, "value", None) for each in args]
    if not all(isinstance(each, (int, float, *SYMBOLIC)) for each in numbers) or not needs_op(function, numbers):
        return None
    for each in (each for each in numbers if isinstance(each, SYMBOLIC)):
        note_floats(each)
    options = map(ConstantVariable.create, (function.__name__, function in LOGICAL))
    return UserFunctionVariable(call_op).call_function(tx, [*options, *args], {})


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
        function = _NOT_IN_PLACE.get(builtin, builtin)
        if function is operator.or_:
            original = functools.partial(_bitwise_or, original)
        is_ours = function in FUNCTIONS.values() and len(kinds) == 2 and not has_kwargs
        return functools.partial(_exactly, function, original) if is_ours else original

    return staticmethod(make_handler)


def _exactly(function: Any, original: Handler, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
    has_floats = any(type_of(each) is not int for each in args)
    result = _call_exactly(tx, function, args) if has_floats and is_in_scope() else None
    return original(tx, args, kwargs) if result is None else result


def _bitwise_or(original: Handler, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
    """Each `next_power_of_2` makes an expression 64 times as long."""
    result = original(tx, args, kwargs)
    is_nested = isinstance(result, SymNodeVariable) and starts_nested_smear(result.sym_num)
    return _with_new_symbol(tx, result) if is_nested and not may_break_graph(tx) else result


def _with_new_symbol(tx: Any, number: VariableTracker) -> VariableTracker:
    options = {"dtype": torch.int64, "device": "cpu"}
    holder = wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", torch.scalar_tensor, (number.as_proxy(),), options)
    )
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "item", (holder.as_proxy(),), {}))
