"""Digests of the user's code. Comments, docstrings and positions in a file are no part of them."""

import dis
import hashlib
import types
from collections.abc import Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from ...description.kernel_id import KernelId, TunerId, layers
from .walk import closure_of


def digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def function_digest(function: Any) -> str:
    """A digest of the code that is loaded. Its file may have been edited since."""
    return digest(_code_facts(function.__code__))


def _code_facts(code: types.CodeType) -> list[Any]:
    steps = [(each.opname, _operand(each.argval)) for each in dis.get_instructions(code)]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    return [arguments, steps, getattr(code, "co_exceptiontable", None)]


def _operand(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _code_facts(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def kernel_digest(kernel: Any) -> str:
    """A digest of a kernel with its autotuners, heuristics and hooks.

    It also makes the kernel and its autotuner known to a loaded program, though they may not be importable.
    """
    return digest(list(_kernel_facts(kernel)))


def _kernel_facts(kernel: Any) -> Iterator[Any]:
    for layer in layers(kernel):
        if isinstance(layer, Autotuner):
            hooks = (layer.early_config_prune, *(config.pre_hook for config in layer.configs))
            yield TunerId.of(layer).digest, list(map(_hook_facts, hooks))
        elif isinstance(layer, Heuristics):
            yield {name: _hook_facts(each) for name, each in layer.values.items()}
    yield KernelId.of(layer).digest


def _hook_facts(hook: Any) -> Any:
    if not isinstance(hook, types.FunctionType):
        if not hasattr(hook, "func"):  # as a `functools.partial` has
            return None
        return [_hook_facts(hook.func), _constants([*hook.args, *hook.keywords.values()])]
    cells = list(closure_of(hook).values())
    helpers = [function_digest(each) for each in cells if isinstance(each, types.FunctionType)]
    return function_digest(hook), helpers, _constants([*cells, *(hook.__defaults__ or ())])


def _constants(values: Any) -> list[Any]:
    """Those of the values that cannot change. A list of names, as in `init_to_zero(["out"])`, counts as one."""
    plain = (each for each in values if isinstance(each, int | float | str | tuple | list))
    return [_constants(each) if isinstance(each, tuple) else each for each in plain if _is_fixed(each)]


def _is_fixed(value: Any) -> bool:
    return not isinstance(value, list) or (bool(value) and all(isinstance(each, str) for each in value))
