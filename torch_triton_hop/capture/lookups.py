"""Lookups in a package that is traced through: Dynamo cannot trace them, so they are called.

Libraries hide code mostly because it picks an implementation from a registry, under a lock, or probes the machine once
and caches the answer. No tensor is involved, and to ask once more does no harm.
"""

import dis
import functools
import importlib
import itertools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from ..compat.dynamo import function_of
from ..description.fingerprint import visible_names
from .hidden_code import Handler, is_traced_through
from .host_code import LOCKS, instructions_of, reach_of
from .pending import changed_by_traced_code
from .questions import guarded_answer

_ARITHMETIC = ("BINARY_OP", "BINARY_ADD", "BINARY_SUBTRACT", "INPLACE_")
# Code that names one of these may give another answer each time, or do something on the way.
_UNREPEATABLE = {"next", "pop", "popleft", "popitem", "send", "read", "write", "print", "time", "uuid", "secrets"}
_TENSOR_MAKERS = {"random", "tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "item"}


def calling_lookups(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function = function_of(callee)
        is_lookup = is_traced_through(function) and _takes_lock_or_imports(function)
        answer = _answer(tx, function, args, kwargs) if is_lookup else None
        return original_inline(tx, callee, args, kwargs, *rest, **options) if answer is None else answer

    return inline


def calling_cached_functions(original_call: Handler) -> Handler:
    """Dynamo would ignore the cache, and trace the function below it."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        cached = variable.wrapper_obj
        is_lookup = hasattr(cached, "cache_info") and is_traced_through(cached) and not variable.self_args()
        answer = _answer(tx, cached, args, kwargs) if is_lookup else None
        return original_call(variable, tx, args, kwargs) if answer is None else answer

    return call_function


def _takes_lock_or_imports(function: Any) -> bool:
    visible = visible_names(function)
    named = (visible.get(name) for name in (*function.__code__.co_names, *function.__code__.co_freevars))
    return any(isinstance(each, LOCKS) or each is importlib or each is importlib.import_module for each in named)


def _answer(tx: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> VariableTracker | None:
    """None if it must be traced after all."""
    if not all(map(_is_plain, (*args, *kwargs.values()))) or not _is_repeatable(tx, function):
        return None
    keywords = {name: each.as_python_constant() for name, each in kwargs.items()}
    try:
        return guarded_answer(
            tx, functools.partial(function, *(each.as_python_constant() for each in args), **keywords)
        )
    except Exception:  # the traced code may catch it
        return None


def _is_plain(variable: VariableTracker) -> bool:
    return variable.is_python_constant() and _is_immutable(variable.as_python_constant())


def _is_immutable(value: Any) -> bool:
    plain = int | float | str | torch.device | torch.dtype | None
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, plain)


def _is_repeatable(tx: Any, function: Any) -> bool:
    function = getattr(function, "__wrapped__", function) if hasattr(function, "cache_info") else function
    reach = reach_of(function, os.environ)
    functions = [each for each in reach.objects.values() if isinstance(each, types.FunctionType)]
    return (
        _returns_value(function.__code__)
        and not reach.names & (_UNREPEATABLE | _TENSOR_MAKERS)
        and not any(isinstance(each, torch.Tensor) for each in reach.objects.values())
        and not any(_counts(each.__code__) for each in functions if is_traced_through(each))
        and changed_by_traced_code(tx, reach.objects.keys(), reach.names) is None
    )


def _returns_value(code: types.CodeType) -> bool:
    """A function that returns nothing is called for its effect."""
    return any(
        (each.opname == "RETURN_CONST" and each.argval is not None)
        or (each.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, each in itertools.pairwise(dis.get_instructions(code))
    )


def _counts(code: types.CodeType) -> bool:
    """Whether it stores the result of arithmetic anywhere but in a local variable, as `self.calls += 1` does."""
    has_computed = False
    for each in instructions_of(code):
        if each.opname.startswith(("STORE_", "RETURN_", "POP_")):
            if has_computed and each.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR"):
                return True
            has_computed = False
        has_computed |= each.opname.startswith(_ARITHMETIC) and each.argrepr != "[]"
    return False
