"""Which arguments an ordinary op writes, or returns a view of."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import Node

from ...compat.private import OpOverload, OpOverloadPacket

# These write tensors, though neither a schema in Dynamo's graph nor the version of a fake tensor says so.
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
_BATCHING_VIEWS = ("_add_batch_dim", "_remove_batch_dim")  # with which `vmap` starts and ends


def name_of(call: Node) -> str:
    return str(getattr(call.target, "__name__", call.target))


def written_arguments(node: Node) -> list[Any]:
    """Without those that a Python operator or method writes, which show in their versions."""
    if node.op != "call_function":
        return []
    name = name_of(node).partition(".")[0]
    if name.endswith(_UPDATE_STATISTICS):
        return pytree.tree_leaves((node.args[1:], node.kwargs))
    if not isinstance(node.target, OpOverload | OpOverloadPacket) and not (name.startswith("_") and name.endswith("_")):
        return []
    op = node.target if isinstance(node.target, OpOverload | OpOverloadPacket) else getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, each) for each in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    # An overload with `out=` writes only what is passed by that name.
    return [
        value
        for each in overloads
        if isinstance(each, OpOverload)
        for value in written_by(each, node.args, node.kwargs)
    ]


def written_by(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return pytree.tree_leaves([value for formal, value in bind(op._schema, args, kwargs) if formal.is_write])


def viewed_argument(node: Node) -> Any:
    """The argument that a node of an exported program may return, or a view of."""
    if node.target is operator.getitem or name_of(node) in _BATCHING_VIEWS:
        return node.args[0]
    if isinstance(node.target, OpOverload) and any(each.alias_info for each in node.target._schema.returns):
        passed = bind(node.target._schema, node.args, node.kwargs)
        return next((value for formal, value in passed if formal.alias_info), None)
    return None


def was_mutated(fake: torch.Tensor) -> bool:
    return not fake.is_inference() and fake._version > 0


def bind(schema: torch.FunctionSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each formal argument of the schema, with what the call passes for it."""
    positional = (each.name for each in schema.arguments if not each.kwarg_only)
    values = {**dict(zip(positional, args, strict=False)), **kwargs}
    return [(each, values.get(each.name)) for each in schema.arguments]
