"""Decorators that remember a function's results by the identity and the version of its tensors.

A graph has neither, so the function below is traced, once in a graph for the same arguments.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import VariableTracker

from ...compat.dynamo import Handler, function_of, may_break_graph
from ...compat.private import disable_current_modes
from ...compat.workarounds.autograd_function import fake_of
from ...description.launch import Call
from ...runtime.bytecode import reach_of
from ..snapshot import Snapshot
from .disable import is_traced_through


def patch_inline_for_tensor_caches(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function, call = function_of(callee), Call(tuple(args), kwargs)
        if not (hasattr(function, "__wrapped__") and is_traced_through(function)) or may_break_graph(tx):
            return original_inline(tx, callee, args, kwargs, *rest, **options)
        if (source := callee.get_source()) is None or not _is_tensor_cache(function, call):
            return original_inline(tx, callee, args, kwargs, *rest, **options)
        install_guard(source.make_guard(GuardBuilder.CLOSURE_MATCH))
        results = vars(tx.output.current_tracer).setdefault("triton_hop_cached_results", {})
        if (key := (function, len(args), *kwargs, *map(_key_of, (*args, *kwargs.values())))) not in results:
            below = VariableTracker.build(tx, vars(function)["__wrapped__"], AttrSource(source, "__wrapped__"))
            results[key] = below.call_function(tx, list(args), kwargs)
        return results[key]

    return inline


def _key_of(variable: Any) -> Any:
    if variable.is_tensor():
        return variable.as_proxy().node, fake_of(variable)._version
    return repr(variable.as_python_constant()) if variable.is_python_constant() else variable.realize()


def _is_tensor_cache(wrapper: Any, call: Call) -> bool:
    """Tries it around a stand-in, which two equal calls must reach once, with their arguments and for their result."""
    seen, result = [], object()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        seen.append(Call(args, kwargs).map(id))
        return result

    cells = wrapper.__closure__ or ()
    closure = tuple(types.CellType(stand_in) if each == types.CellType(wrapper.__wrapped__) else each for each in cells)
    trial = types.FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
    if all(map(lambda one, other: one is other, closure, cells)) or "_version" not in reach_of(trial).names:
        return False
    with disable_current_modes(), torch.inference_mode(False), Snapshot(trial):
        args, kwargs = given = call.map(lambda each: torch.empty(0) if each.is_tensor() else None)
        try:
            return trial(*args, **kwargs) is trial(*args, **kwargs) is result and seen == [given.map(id)]
        except Exception:
            return False
