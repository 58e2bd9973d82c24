"""Functions that make a kernel on first use, and keep it. Dynamo cannot trace the making, but it can trace the lookup.

So such a function is called for real, as eager is about to call it, and tracing starts again.
"""

import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker
from torch.overrides import TorchFunctionMode
from triton.runtime.jit import KernelInterface

from ...compat.dynamo import Handler, break_graph, function_of
from ...description import constants
from ...description.launch import Call
from ...description.source_hash import visible_names
from ...errors import UnsupportedLaunchError, explained
from ...ops.hints import SYMBOLIC, hint_of
from ...runtime.bytecode import Reach, is_library, names_in, reach_of
from ..guards.calls import guarded_call
from ..snapshot import Snapshot
from ..trace_through.purity import may_fill_cache
from ..values import example_of, specialized
from .restart import restart
from .side_effects import changed_by_traced_code
from .tracer import DynamoTracer

_MAKERS = {"jit", "JITFunction", "autotune", "Autotuner"}
_REBINDING = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_FACTORIES = "triton_hop_factories"  # on an output graph: their code, and that of their helpers


def patch_inline_for_factories(original_inline: Handler) -> Handler:
    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        function = function_of(callee)
        if function is not None and not is_library(function) and may_fill_cache(function.__code__):
            call = _real_arguments(tx, function, Call(tuple(args), kwargs), takes_objects=True)
            if call is not None and _make_early(tx, functools.partial(function, *call.args, **call.kwargs)):
                restart(tx, "a kernel has been made, and can now be looked up")
        return original_inline(tx, callee, args, kwargs, *rest, **options)

    return inline


def patch_cached_factory(original_call: Handler) -> Handler:
    """Dynamo ignores `functools.cache`, and would trace the making each time."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        cached, given = variable.wrapper_obj, Call((*variable.self_args(), *args), kwargs)
        call = _real_arguments(tx, cached.__wrapped__, given) if hasattr(cached, "cache_info") else None
        if call is None or not _fill_cache(tx, cached, bound := functools.partial(cached, *call.args, **call.kwargs)):
            return original_call(variable, tx, args, kwargs)
        given.map(lambda each: specialized(DynamoTracer(tx).read(each)))  # guards the sizes among them
        return guarded_call(tx, bound)

    return call_function


def _real_arguments(tx: Any, function: Any, call: Call, takes_objects: bool = False) -> Call | None:
    """None unless the function may make a kernel, and all that it is given or can reach is as it is in eager."""
    given = [*call.args, *call.kwargs.values()]
    if any(each.is_realized() and each.is_tensor() for each in given):
        return None
    objects = {id(each): each.value for each in given if takes_objects and _is_object_from_outside(each)}
    reach = reach_of(function, *objects.values(), opaque=(KernelInterface,))
    if reach.names.isdisjoint(_MAKERS) or reach.has_tensor:
        return None
    if changed_by_traced_code(tx, reach.objects.keys(), reach.names) is not None:
        return None
    try:
        return call.map(lambda each: objects[id(each)] if id(each) in objects else _constant_now(tx, each))
    except (TypeError, UnsupportedLaunchError):
        return None


def _is_object_from_outside(variable: VariableTracker) -> bool:
    is_object = variable.is_realized() and isinstance(variable.unwrap(), UserDefinedObjectVariable)
    return is_object and variable.source is not None


def _constant_now(tx: Any, variable: VariableTracker) -> Any:
    """Raises TypeError for a tensor, a number from one, or an object that a graph could not store either."""
    value = pytree.tree_map(example_of, DynamoTracer(tx).read(variable))
    if any(isinstance(each, SYMBOLIC) and hint_of(each) is None for each in pytree.tree_leaves(value)):
        raise TypeError("a number comes from a tensor")
    value = pytree.tree_map(hint_of, value)
    constants.encode(value)
    return value


def _make_early(tx: Any, call: functools.partial[Any]) -> bool:
    """Whether the call has made kernels, which a second one only looks up. If not, what they did is undone."""
    filled = vars(tx.speculation_log).setdefault("triton_hop_filled_caches", [])  # it outlives a restart
    given = (*call.args, *call.keywords.values())
    key = call.func, [id(each) if hasattr(each, "__dict__") else repr(each) for each in given]
    reach = reach_of(call, opaque=(KernelInterface,))
    vars(tx.output).setdefault(_FACTORIES, set()).update(each.__code__ for each in reach.functions)
    before, bindings = Snapshot(call), _bindings(reach)
    if key in filled or any(map(_is_a_stream, before.unrestorable)):  # a cache may have dropped its kernel again
        return False
    if (made := _kernels_from(call)) is not None and before.has_changed():
        after, changed = Snapshot(call), _changed_names(bindings, _bindings(reach), before)
        if changed.isdisjoint(_names_outside_factories(tx)) and _kernels_from(call) is made and not after.has_changed():
            filled.append(key)
            return True
    before.restore()
    return False


def _fill_cache(tx: Any, cached: Any, call: Callable[[], Any]) -> bool:
    """Whether the call gives kernels. It cannot be undone, so it is not made if that might show."""
    reach = reach_of(cached.__wrapped__, opaque=(KernelInterface,))
    at_risk = Snapshot(cached.__wrapped__).changed_objects
    stored = {each.argval for _, each in reach.instructions() if each.opname in _REBINDING}
    for (_, name), value in _bindings(reach).items():
        may_change = name in stored or (id(value) in at_risk and isinstance(value, Collection))
        if may_change and name in _names_outside_factories(tx):
            return False
    old, made, new = cached.cache_info(), _kernels_from(call), cached.cache_info()
    if made is not None and new.misses - old.misses > new.currsize - old.currsize:  # a guard may ask for the old one
        break_graph(UnsupportedLaunchError(explained("A full cache has evicted a kernel.", "Raise its `maxsize`.")))
    return made is not None


def _is_a_stream(value: Any) -> bool:
    """Whether each use may advance it, as it does an iterator, a file or a generator of random numbers."""
    kind = type(getattr(value, "__self__", value))
    return hasattr(kind, "__next__") or hasattr(kind, "random")


def _bindings(reach: Reach) -> dict[tuple[int, str], Any]:
    """The variables and attributes that the code names, by their owner and name."""
    names = reach.names.union(*(each.__code__.co_freevars for each in reach.functions))
    spaces = {id(each): getattr(each, "__dict__", {}) for each in reach.objects.values() if not is_library(each)}
    spaces |= {id(each): visible_names(each) for each in reach.functions}
    return {(owner, name): space[name] for owner, space in spaces.items() for name in names & space.keys()}


def _changed_names(old: dict[tuple[int, str], Any], new: dict[tuple[int, str], Any], before: Snapshot) -> set[str]:
    containers = {id(each) for each in before.changed() if isinstance(each, Collection)}
    return {key[1] for key, value in new.items() if old.get(key) is not value or id(value) in containers}


def _names_outside_factories(tx: Any) -> set[str]:
    """Of the code that has been traced. What it reads must not change early: it may test for a first call."""
    codes = set(tx.output.traced_code) - getattr(tx.output, _FACTORIES, set())
    users = (each for each in codes if not each.co_filename.startswith(os.path.join(torch.__path__[0], "")))
    return {name for code in users for name in (*names_in(code), *code.co_freevars)}


def _kernels_from(call: Callable[[], Any]) -> Any:
    """The result of the call, if that is a kernel or holds one, and else None."""
    try:
        with _WithoutTensors():
            result = call()
    except Exception:  # the traced code meets it again
        return None
    held = pytree.tree_leaves([result, getattr(result, "__dict__", None)])
    return result if any(isinstance(each, KernelInterface) for each in held) else None


class _WithoutTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError("the function also computes with tensors")
