"""`install(trace_through=...)`: traces the functions that the named packages hide with `torch.compiler.disable`.

The packages stay as they are, so it makes no difference when they are imported. After a graph break inside a hidden
function, that function runs in eager, as its authors meant it to.
"""

import sys
import types
from collections.abc import Sequence
from typing import Any

from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UserFunctionVariable, VariableTracker

from ...compat.dynamo import Handler, function_of
from ..dynamo.scope import enter_scope

PACKAGES: set[str] = set()

_MARK, _ORIGINAL = "_torchdynamo_disable", "_torchdynamo_orig_callable"


def is_traced_through(function: Any) -> bool:
    module = f"{getattr(function, '__module__', None)}."
    return any(module.startswith(f"{package}.") for package in PACKAGES)


def patch_skipped_call(original_call: Handler) -> Handler:
    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if not _is_disabled_by_package(variable.value):
            return original_call(variable, tx, args, kwargs)
        return _traceable_variable(tx, variable.value, variable.source).call_function(tx, list(args), kwargs)

    return call_function


def patch_inline_for_disabled(original_inline: Handler) -> Handler:
    """Also for a decorator above `disable`, to which `functools.wraps` has copied the mark."""

    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        if not _is_disabled_by_package(function := function_of(callee)):
            return original_inline(tx, callee, args, kwargs, *rest, **options)
        return _traceable_variable(tx, function, callee.get_source()).call_function(tx, list(args), kwargs)

    return inline


def _is_disabled_by_package(function: Any) -> bool:
    is_marked = isinstance(function, types.FunctionType) and vars(function).get(_MARK) and _ORIGINAL in vars(function)
    return bool(is_marked) and is_traced_through(function) and not _is_disabled_by_user(function)


def _is_disabled_by_user(wrapper: types.FunctionType) -> bool:
    """`disable(package.function)` takes that function's name. But the package itself does not hold the result."""
    if not _is_made_by_disable(wrapper) or (module := sys.modules.get(wrapper.__module__)) is None:
        return False
    named: Any = module
    for name in wrapper.__qualname__.split("."):
        named = getattr(named, name, None)
    named, hidden = (getattr(each, "__func__", each) for each in (named, vars(wrapper)[_ORIGINAL]))
    is_held = any(each is wrapper for each in (named, *vars(module).values()))
    return not is_held and innermost_fn(named) is innermost_fn(hidden)


def _is_made_by_disable(function: types.FunctionType) -> bool:
    return bool(vars(function)["_torchdynamo_wrapper_id"] == id(function))


def _traceable_variable(tx: Any, function: Any, source: Any) -> VariableTracker:
    enter_scope(tx)
    if _is_made_by_disable(function):
        return VariableTracker.build(tx, vars(function)[_ORIGINAL], source and AttrSource(source, _ORIGINAL)).realize()
    unmarked = types.FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    unmarked.__defaults__, unmarked.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return UserFunctionVariable(unmarked, source=source)
