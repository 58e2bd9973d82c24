"""Has a tracer's fake tensors forget their `.item()` and `nonzero()` at each write that changes no version."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.private import detect_fake_mode
from ..ops.fake_memos import forget_values
from ..ops.graph_utils import all_nodes, descriptions_of
from ..ops.hop import HAS_LAUNCHED, mutation
from ..ops.in_place.effects import example_of, storage_of
from ..ops.in_place.schemas import name_of, written_arguments
from .dynamo.scope import is_in_scope


def patch_dynamo_node(original_create: Callable[..., Node]) -> Callable[..., Node]:
    def create_node(tracer: Any, *args: Any, **kwargs: Any) -> Node:
        node = original_create(tracer, *args, **kwargs)
        if node.target is mutation or _is_region(node) or (_is_foreach(node) and is_in_scope()):
            _forget(node, tracer.output_graph.nn_modules, tracer.output_graph.tracing_context.fake_mode)
        return node

    return create_node


def patch_make_fx_node(original_create: Callable[..., Node]) -> Callable[..., Node]:
    """Here a launch itself runs on the fake tensors."""

    def create_node(tracer: Any, *args: Any, **kwargs: Any) -> Node:
        node = original_create(tracer, *args, **kwargs)
        may_write = _is_region(node) or (_is_foreach(node) and hasattr(tracer, HAS_LAUNCHED))
        if may_write and (mode := detect_fake_mode(list(map(example_of, node.all_input_nodes)))) is not None:
            _forget(node, dict(tracer.root.named_children()), mode)
        return node

    return create_node


def _is_region(node: Node) -> bool:
    """A nested region is not traced again for its second call."""
    return node.target is torch.ops.higher_order.invoke_subgraph


def _is_foreach(node: Node) -> bool:
    return name_of(node).startswith("_foreach")


def _forget(node: Node, modules: Mapping[str, Any], mode: Any) -> None:
    region = _region_of(node, modules)
    launches = [each for call in ([node] if region is None else all_nodes(region)) for each in descriptions_of(call)]
    if launches or region is None:
        written = [example_of(each) for each in _written_by(node, modules) if storage_of(each) is not None]
        forget_values(mode, written, anywhere=any(each.untracked for each in launches))


def _region_of(node: Node, modules: Mapping[str, Any]) -> GraphModule | None:
    body = modules.get(getattr(node.args[0], "target", "")) if _is_region(node) else None
    return body if isinstance(body, GraphModule) else None


def _written_by(node: Node, modules: Mapping[str, Any]) -> list[Node]:
    if (region := _region_of(node, modules)) is not None:
        inner = dict(region.named_children())
        written = {storage_of(each) for call in region.graph.nodes for each in _written_by(call, inner)}
        pairs = zip(region.graph.find_nodes(op="placeholder"), node.args[2:], strict=False)
        return [operand for placeholder, operand in pairs if storage_of(placeholder) in written]
    if node.target is mutation:
        return [node.kwargs["arguments"][name] for name in descriptions_of(node)[0].writes]
    return written_arguments(node)
