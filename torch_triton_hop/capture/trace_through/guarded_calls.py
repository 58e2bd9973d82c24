"""Calls that Dynamo cannot trace in a package that is traced through. They are made for real, and guards repeat them.

Libraries hide code mostly because it picks an implementation from a registry, under a lock, or probes the machine once
and caches the result. No tensor is involved, and one more call does no harm.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from ...compat.dynamo import Handler, break_graph, function_of
from ...description.source_hash import visible_names
from ...errors import UnsupportedLaunchError, explained
from ...runtime.bytecode import LOCKS
from ..dynamo.side_effects import changed_by_traced_code
from ..guards.calls import guarded_call
from ..snapshot import Snapshot
from .disable import is_traced_through
from .purity import is_repeatable, may_make_tensor, reach_of_uncached


def patch_inline_for_guarded_calls(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function = function_of(callee)
        may_be_called = is_traced_through(function) and _takes_lock_or_imports(function) and is_repeatable(function)
        result = _try_guarded_call(tx, function, args, kwargs) if may_be_called else None
        return original_inline(tx, callee, args, kwargs, *rest, **options) if result is None else result

    return inline


def patch_cached_call(original_call: Handler) -> Handler:
    """Dynamo would ignore the cache, and trace the function below it, which then makes its result anew each time."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        cached = variable.wrapper_obj
        if not (hasattr(cached, "cache_info") and is_traced_through(cached)):
            return original_call(variable, tx, args, kwargs)
        if (result := _try_guarded_call(tx, cached, given := [*variable.self_args(), *args], kwargs)) is not None:
            return result
        is_keyed_by_value = all(_is_constant(each) or each.is_symnode_like() for each in (*given, *kwargs.values()))
        if may_make_tensor(cached) or not is_keyed_by_value:
            cause = f"`{cached.__name__}` has a cache of tensors or objects, and cannot be called while tracing."
            break_graph(UnsupportedLaunchError(explained(cause, "Give it only constants, or allow a graph break.")))
        return original_call(variable, tx, args, kwargs)

    return call_function


def _takes_lock_or_imports(function: Any) -> bool:
    visible = visible_names(function)
    named = (visible.get(name) for name in (*function.__code__.co_names, *function.__code__.co_freevars))
    return any(isinstance(each, LOCKS) or each is importlib or each is importlib.import_module for each in named)


def _try_guarded_call(tx: Any, function: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker | None:
    """A variable tracker for the call's result, or None if the function must be traced after all."""
    if not all(map(_is_constant, (*args, *kwargs.values()))):
        return None
    reach = reach_of_uncached(function)
    if changed_by_traced_code(tx, reach.objects.keys(), reach.names) is not None:
        return None
    keywords = {name: each.as_python_constant() for name, each in kwargs.items()}
    call = functools.partial(function, *(each.as_python_constant() for each in args), **keywords)
    try:
        return guarded_call(tx, call) if hasattr(function, "cache_info") or _is_idempotent(call) else None
    except Exception:  # the traced code may catch it
        return None


def _is_idempotent(call: "functools.partial[Any]") -> bool:
    """Whether a second call changes nothing, as with a cache. If it does, both calls are undone."""
    before = Snapshot(call.func)
    call()
    with (after := Snapshot(call.func)):
        call()
    if after.was_restored:
        before.restore()
    return not after.was_restored


def _is_constant(variable: VariableTracker) -> bool:
    return variable.is_python_constant() and _is_compared_by_value(variable.as_python_constant())


def _is_compared_by_value(value: Any) -> bool:
    plain = int | float | str | type | torch.device | torch.dtype | None
    return all(map(_is_compared_by_value, value)) if isinstance(value, tuple) else isinstance(value, plain)
