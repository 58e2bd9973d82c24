"""`install(trace_through=...)`: traces the functions that the named packages hide with `torch.compiler.disable`.

The packages stay as they are, so it makes no difference when they are imported. After a graph break inside a hidden
function, that function runs in eager, as its authors meant it to.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserFunctionVariable, VariableTracker

from ..compat.dynamo import function_of

Handler = Callable[..., VariableTracker]

PACKAGES: set[str] = set()

_MARK, _HIDDEN = "_torchdynamo_disable", "_torchdynamo_orig_callable"


def is_traced_through(function: Any) -> bool:
    module = f"{getattr(function, '__module__', None)}."
    return any(module.startswith(f"{package}.") for package in PACKAGES)


def revealing_functions(original_call: Handler) -> Handler:
    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not _is_hidden(variable.value):
            return original_call(variable, tx, args, kwargs)
        return _revealed(tx, variable.value, variable.source).call_function(tx, list(args), kwargs)

    return call_function


def revealing_methods(original_inline: Handler) -> Handler:
    """Also for a decorator above `disable`, to which `functools.wraps` has copied the mark."""

    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        if not _is_hidden(function := function_of(callee)):
            return original_inline(tx, callee, args, kwargs, *rest, **options)
        return _revealed(tx, function, callee.get_source()).call_function(tx, list(args), kwargs)

    return inline


def _is_hidden(function: Any) -> bool:
    is_marked = isinstance(function, types.FunctionType) and vars(function).get(_MARK) and _HIDDEN in vars(function)
    return bool(is_marked) and is_traced_through(function)


def _revealed(tx: Any, function: types.FunctionType, source: Any) -> VariableTracker:
    if vars(function)["_torchdynamo_wrapper_id"] == id(function):
        return VariableTracker.build(tx, vars(function)[_HIDDEN], source and AttrSource(source, _HIDDEN)).realize()
    unmarked = types.FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    unmarked.__defaults__, unmarked.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return UserFunctionVariable(unmarked, source=source)
