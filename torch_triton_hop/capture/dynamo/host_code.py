"""Ordinary Python with which launchers work out their options, and which Dynamo does not trace."""

import bisect
import functools
import operator
import random
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, VariableTracker
from torch._dynamo.variables.user_defined import call_random_fn

from ...compat.dynamo import Handler, break_graph, call_builtin, get_items, type_of
from ...errors import UnsupportedLaunchError, explained
from ..values import specialized
from .data_branches import as_guarded_constant
from .scope import is_in_scope
from .tracer import DynamoTracer, constant_variable

_BISECTIONS = (bisect.bisect_left, bisect.bisect_right)
_DRAWS = (random.random, random.getrandbits)


def patch_default_argument(original_wrap: Handler) -> Handler:
    """Dynamo does not know where a constructor is from, and then takes only the plainest values as its defaults."""

    def wrap_bound_arg(tx: Any, value: Any, source: Any = None) -> VariableTracker:
        try:
            return original_wrap(tx, value, source)
        except Unsupported:
            return constant_variable(tx, value)

    return wrap_bound_arg


def patch_class_call(original_call: Handler) -> Handler:
    """For the same reason, Dynamo cannot call a class that is the `default_factory` of a dataclass's field."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        is_generated = (tx.f_code.co_name, tx.f_code.co_filename) == ("__init__", "<string>")
        if variable.source is None and is_generated:
            return constant_variable(tx, variable.value).call_function(tx, args, kwargs)
        return original_call(variable, tx, args, kwargs)

    return call_function


class _Key:
    """Lets Python's own algorithms order trackers. A comparison of symbolic sizes becomes a guard."""

    def __init__(self, tx: Any, value: VariableTracker, key: VariableTracker | None = None) -> None:
        self._tx = tx
        keyed = value if key is None or type_of(key) is NoneType else key.call_function(tx, [value], {})
        self._value = _without_symbolic_bools(tx, keyed)

    def __lt__(self, other: "_Key") -> bool:
        result = as_guarded_constant(self._tx, call_builtin(self._tx, operator.lt, self._value, other._value))
        if isinstance(result, SymNodeVariable) and result.sym_num.node.hint is not None:
            return bool(result.sym_num)
        if not result.is_python_constant():
            cause = "The order of some values depends on the contents of a tensor."
            break_graph(UnsupportedLaunchError(explained(cause, "Order by sizes, or allow a graph break.")))
        return bool(result.as_python_constant())


def _without_symbolic_bools(tx: Any, value: Any) -> VariableTracker:
    """PyTorch cannot order them."""
    if isinstance(value := value.realize(), SymNodeVariable) and value.python_type() is bool:
        return ConstantVariable.create(value.evaluate_expr())
    if (kind := type_of(value)) in (tuple, list):
        return constant_variable(tx, kind(_without_symbolic_bools(tx, each) for each in get_items(tx, value)))
    return value


def patch_handler_for_order(original_make_handler: Callable[..., Any]) -> Any:
    """For `min`, `max` and `sorted`, as they pick the config whose size is nearest to a dynamic one."""

    def make_handler(builtin: Any, types: Sequence[type], has_kwargs: bool) -> Any:
        original = original_make_handler(builtin, types, has_kwargs)

        def handle(tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, Any]) -> VariableTracker:
            has_items = len(args) == 1 and not issubclass(type_of(args[0].realize()), torch.Tensor)
            if not (is_in_scope() and (has_items or (len(args) > 1 and builtin is not sorted))):
                return original(tx, args, kwargs)
            items = get_items(tx, args[0]) if has_items else list(args)
            if items and _needs_guards(builtin, items, kwargs):
                return _order(tx, builtin, items, **kwargs)
            if (has_items or len(items) > 2) and not kwargs and float in map(type_of, items):
                # Two at a time, so that host_math.py sees each step that may meet a NaN.
                return functools.reduce(lambda best, each: call_builtin(tx, builtin, best, each), items)
            if not has_items:
                return original(tx, args, kwargs)
            listed = constant_variable(tx, items)  # an iterator is used up by now
            return original_make_handler(builtin, [type(listed)], has_kwargs)(tx, [listed], kwargs)

        return handle if builtin in (min, max, sorted) else original

    return staticmethod(make_handler)


def _needs_guards(builtin: Any, items: list[VariableTracker], options: dict[str, Any]) -> bool:
    """The least of plain numbers is an expression, which Dynamo makes without a guard."""
    if not options.keys() <= {"key", "reverse" if builtin is sorted else "default"}:
        return False
    return builtin is sorted or "key" in options or issubclass(type_of(items[0].realize()), tuple | list)


def _order(tx: Any, builtin: Any, items: list[Any], key: Any = None, reverse: Any = None, default: Any = None) -> Any:
    options = {} if reverse is None else {"reverse": specialized(DynamoTracer(tx).read(reverse))}
    result = builtin(items, key=lambda each: _Key(tx, each, key), **options)
    return constant_variable(tx, result)


def patch_list_sort(original_call: Handler) -> Handler:
    def call_method(items: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name != "sort" or args or not kwargs.keys() <= {"key", "reverse"} or not is_in_scope():
            return original_call(items, tx, name, args, kwargs)
        ordered = _order(tx, sorted, get_items(tx, items), **kwargs)
        original_call(items, tx, "clear", [], {})
        return original_call(items, tx, "extend", [ordered], {})

    return call_method


def patch_skipped_builtin(original_call: Handler) -> Handler:
    """For functions that are written in C."""

    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if any(variable.value is each for each in _BISECTIONS):
            return _bisect(tx, variable.value, *args, **kwargs)
        if any(variable.value is each for each in _DRAWS) and all(each.is_python_constant() for each in args):
            return call_random_fn(tx, variable.value, args, kwargs)
        return original_call(variable, tx, args, kwargs)

    return call_function


def _bisect(tx: Any, search: Any, /, a: Any, x: Any, lo: Any = None, hi: Any = None, *, key: Any = None) -> Any:
    given = {name: each for name, each in {"lo": lo, "hi": hi}.items() if each is not None}
    bounds = {name: specialized(DynamoTracer(tx).read(each)) for name, each in given.items()}
    index = search(get_items(tx, a), _Key(tx, x), **bounds, key=lambda each: _Key(tx, each, key))
    return ConstantVariable.create(index)
