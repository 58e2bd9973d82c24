"""Attributes of the class of an autograd.Function, such as a flag that its callers test."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import AutogradFunctionVariable, GetAttrVariable, VariableTracker

from ...compat.dynamo import Handler, break_graph, may_break_graph
from ...errors import UnsupportedModeError, explained
from ..dynamo.scope import is_in_scope
from ..guards.calls import guarded_call


def patch_function_hasattr(original_hasattr: Handler) -> Handler:
    """`getattr` with a default asks this first."""

    def call_obj_hasattr(variable: Any, tx: Any, name: str) -> VariableTracker:
        return guarded_call(tx, functools.partial(hasattr, variable.fn_cls, name))

    return call_obj_hasattr


def patch_push(original_push: Callable[..., None]) -> Callable[..., None]:
    """Reads a plain attribute, which Dynamo puts off for good, in case it is a method.

    Where the graph may break it does, which also lets a backward see a later value.
    """

    def push(tx: Any, value: Any) -> None:
        if type(value) is GetAttrVariable and type(owner := value.obj) is AutogradFunctionVariable and owner.source:
            found = inspect.getattr_static(owner.fn_cls, value.name, push)
            if not hasattr(type(found), "__get__") and not may_break_graph(tx) and is_in_scope():
                value = VariableTracker.build(tx, found, AttrSource(owner.source, value.name))
        original_push(tx, value)

    return push


def patch_store_attribute(original_store: Callable[..., None]) -> Callable[..., None]:
    def store_attr(effects: Any, owner: Any, name: str, *rest: Any, **options: Any) -> None:
        if type(owner) is AutogradFunctionVariable:
            cause = f"The code sets `{owner.fn_cls.__qualname__}.{name}`, and Dynamo would lose that."
            break_graph(UnsupportedModeError(explained(cause, "Set it outside of the compiled code.")))
        original_store(effects, owner, name, *rest, **options)

    return store_attr
