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
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker

from ..compat.dynamo import Handler, break_graph, function_of
from ..description.fingerprint import visible_names
from ..errors import UnsupportedLaunchError, explained
from .hidden_code import is_traced_through
from .host_code import LOCKS, Reach, instructions_of, reach_of
from .pending import changed_by_traced_code
from .questions import guarded_answer

_ARITHMETIC = ("BINARY_OP", "BINARY_ADD", "BINARY_SUBTRACT", "INPLACE_")
# Code that names one of these may give another answer each time, or do something on the way.
_UNREPEATABLE = {"next", "pop", "popleft", "popitem", "send", "read", "write", "print", "time", "uuid", "secrets"}
_TENSOR_MAKERS = {"random", "tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "item"}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR")
_MUTATORS = frozenset(("add", "append", "clear", "discard", "extend", "insert", "remove", "setattr", "update"))
_NEVER_FALL_THROUGH = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD", "RAISE_VARARGS", "RERAISE")


def calling_lookups(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function = function_of(callee)
        is_lookup = is_traced_through(function) and _takes_lock_or_imports(function) and _is_repeatable(function)
        answer = _answer(tx, function, args, kwargs) if is_lookup else None
        return original_inline(tx, callee, args, kwargs, *rest, **options) if answer is None else answer

    return inline


def calling_cached_functions(original_call: Handler) -> Handler:
    """Dynamo would ignore the cache, and trace the function below it, which then makes its result anew each time."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        cached = variable.wrapper_obj
        if not (hasattr(cached, "cache_info") and is_traced_through(cached)):
            return original_call(variable, tx, args, kwargs)
        if (answer := _answer(tx, cached, [*variable.self_args(), *args], kwargs)) is not None:
            return answer
        if _reach_of(cached).names & _TENSOR_MAKERS:
            cause = f"`{cached.__name__}` seems to keep a tensor in its cache, and cannot be called while tracing."
            break_graph(UnsupportedLaunchError(explained(cause, "Give it only constants, or allow a graph break.")))
        return original_call(variable, tx, args, kwargs)

    return call_function


def _takes_lock_or_imports(function: Any) -> bool:
    visible = visible_names(function)
    named = (visible.get(name) for name in (*function.__code__.co_names, *function.__code__.co_freevars))
    return any(isinstance(each, LOCKS) or each is importlib or each is importlib.import_module for each in named)


def _answer(tx: Any, function: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker | None:
    """None if it must be traced after all."""
    if not all(map(_is_plain, (*args, *kwargs.values()))):
        return None
    reach = _reach_of(function)
    if changed_by_traced_code(tx, reach.objects.keys(), reach.names) is not None:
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
    plain = int | float | str | type | torch.device | torch.dtype | None
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, plain)


def _reach_of(function: Any) -> Reach:
    return reach_of(function.__wrapped__ if hasattr(function, "cache_info") else function, os.environ)


def _is_repeatable(function: Any) -> bool:
    reach = _reach_of(function)
    reached = reach.objects.values()
    codes = [each.__code__ for each in reached if isinstance(each, types.FunctionType) and is_traced_through(each)]
    writers = _MUTATORS | {code.co_name for code in codes if _always_writes(code, _MUTATORS)}
    return (
        _returns_value(function.__code__)
        and not _always_writes(function.__code__, writers)
        and not reach.names & (_UNREPEATABLE | _TENSOR_MAKERS)
        and not any(isinstance(each, torch.Tensor) for each in reached)
        and not any(map(_counts, codes))
    )


def _always_writes(code: types.CodeType, writers: Collection[str]) -> bool:
    """Whether each way to a `return` stores something or names a writer. To fill a memo, it would do so only once."""
    instructions = list(dis.get_instructions(code))
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    waiting, seen = {0}, set()
    while waiting:
        seen.add(index := waiting.pop())
        each = instructions[index]
        if each.opname in ("RETURN_VALUE", "RETURN_CONST"):
            return False
        if _stores(each, code) or (each.opcode in dis.hasname and each.argval in writers):
            continue
        if each.opcode in (*dis.hasjrel, *dis.hasjabs) and not each.opname.startswith("SETUP_"):  # not to a handler
            waiting.add(index_at[each.argval])
        if not each.opname.startswith(_NEVER_FALL_THROUGH):
            waiting.add(index + 1)
        waiting -= seen
    return True


def _stores(instruction: dis.Instruction, code: types.CodeType) -> bool:
    """Anywhere but in a local variable."""
    is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
    return is_nonlocal or instruction.opname in _STORES


def _returns_value(code: types.CodeType) -> bool:
    """A function that returns nothing is called for its effect."""
    return any(
        (each.opname == "RETURN_CONST" and each.argval is not None)
        or (each.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, each in itertools.pairwise(dis.get_instructions(code))
    )


def _counts(code: types.CodeType) -> bool:
    """Whether it stores the result of arithmetic, as `self.calls += 1` does."""
    has_computed = False
    for each in instructions_of(code):
        if each.opname.startswith(("STORE_", "RETURN_", "POP_")):
            if has_computed and each.opname in (*_STORES, "STORE_DEREF"):
                return True
            has_computed = False
        has_computed |= each.opname.startswith(_ARITHMETIC) and each.argrepr != "[]"
    return False
