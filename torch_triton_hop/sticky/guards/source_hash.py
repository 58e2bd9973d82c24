"""Hashes the user's functions and kernels, so that an edit makes a variant stale.

Comments, docstrings and positions in a file do not count. Manifests store these hashes, so their input must not change.
"""

import dis
import hashlib
import types
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from ...description.kernel_id import KernelId, TunerId, layers
from .walk import closure_of


def hash_repr(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def hash_function(function: Any) -> str:
    """Hashes the bytecode that is loaded. The file may have been edited since."""
    return hash_repr(_describe_code(function.__code__))


def hash_kernel(kernel: Any) -> str:
    """Hashes a kernel with its autotuners, heuristics and hooks.

    This also registers the kernel and its autotuner, so that a loaded program finds them even if it cannot import them.
    """
    described: list[Any] = []
    for layer in layers(kernel):
        if isinstance(layer, Autotuner):
            hooks = (layer.early_config_prune, *(config.pre_hook for config in layer.configs))
            described.append((TunerId.of(layer).digest, list(map(_describe_hook, hooks))))
        elif isinstance(layer, Heuristics):
            described.append({name: _describe_hook(each) for name, each in layer.values.items()})
    return hash_repr([*described, KernelId.of(layer).digest])


def _describe_code(code: types.CodeType) -> list[Any]:
    instructions = [(each.opname, _describe_operand(each.argval)) for each in dis.get_instructions(code)]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    return [arguments, instructions, getattr(code, "co_exceptiontable", None)]


def _describe_operand(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _describe_code(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _describe_hook(hook: Any) -> Any:
    if not isinstance(hook, types.FunctionType):
        if not hasattr(hook, "func"):  # as a `functools.partial` has
            return None
        return [_describe_hook(hook.func), _keep_constants([*hook.args, *hook.keywords.values()])]
    cells = list(closure_of(hook).values())
    helpers = [hash_function(each) for each in cells if isinstance(each, types.FunctionType)]
    return hash_function(hook), helpers, _keep_constants([*cells, *(hook.__defaults__ or ())])


def _keep_constants(values: Any) -> list[Any]:
    """Drops the values that may change. A list of names, as in `init_to_zero(["out"])`, counts as a constant."""
    kept = (each for each in values if isinstance(each, int | float | str | tuple) or _is_list_of_names(each))
    return [_keep_constants(each) if isinstance(each, tuple) else each for each in kept]


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)
