"""Under export, passes each result of an `autograd.Function` with launches through `forward_only`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ...compat.dynamo import Handler, is_exported
from ...compat.workarounds.autograd_function import fake_of, outputs_of
from ...description.launch import Description
from ...ops.forward_only import forward_only
from ...ops.graph_utils import all_nodes
from ...ops.hop import mutation
from ...utils.patching import replace
from ...utils.user_code import is_users


def patch_export_for_functions(original_export: Callable[..., Any]) -> Callable[..., Any]:
    def export_to_aten_ir(*args: Any, **kwargs: Any) -> Any:
        with replace(BackwardCFunction, "__init__", _before_forward):
            return original_export(*args, **kwargs)

    return export_to_aten_ir


def _before_forward(ctx: Any) -> None:
    """`apply` makes a context and then looks `forward` up. It cannot be patched itself, since code keeps aliases."""
    function = ctx._forward_cls
    if (mode := get_proxy_mode()) is None or not mode.pre_dispatch or not is_users(function.__module__):
        return
    graph = mode.tracer.graph

    def forward(*args: Any, **kwargs: Any) -> Any:
        undo.__exit__()
        start = _last_node(graph)
        result = function.forward(*args, **kwargs)
        arguments = _differentiable((*args, *kwargs.values()))
        if arguments and (kernel := _launched_after(start, graph, mode.tracer.root._modules)) is not None:
            for each in _differentiable(result if isinstance(result, tuple) else [result]):
                forward_only(each, arguments, kernel)  # it returns the same tensor, which now stands for this node
        return result

    undo = replace(function, "forward", staticmethod(forward))


def patch_apply_for_export(original_apply: Handler) -> Handler:
    """For strict export."""

    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        start = _last_node(graph := tx.output.current_tracer.graph)
        result = original_apply(variable, tx, args, kwargs)
        if is_exported(tx.output) and (kernel := _launched_after(start, graph, tx.output.nn_modules)) is not None:
            arguments = [each.as_proxy() for each in _differentiable_trackers((*args, *kwargs.values()))]
            for each in _differentiable_trackers(outputs_of(result)) if arguments else ():
                node = tx.output.create_proxy("call_function", forward_only, (each.as_proxy(), arguments, kernel), {})
                each.proxy = wrap_fx_proxy(tx, node).as_proxy()
        return result

    return call_apply


def _last_node(graph: Graph) -> Node | None:
    return next(iter(reversed(graph.nodes)), None)


def _launched_after(start: Node | None, graph: Graph, attributes: Mapping[str, Any]) -> str | None:
    """The name of one such kernel. A `triton_op` does not count, since it can have a backward of its own."""
    added = list(itertools.takewhile(lambda node: node is not start, reversed(graph.nodes)))
    subgraphs = [attributes.get(node.target) for node in added if node.op == "get_attr"]
    added += (node for each in subgraphs if isinstance(each, GraphModule) for node in all_nodes(each))
    return next(
        (Description.from_text(node.args[0]).kernel.short_name for node in added if node.target is mutation), None
    )


def _differentiable(values: Iterable[Any]) -> list[torch.Tensor]:
    return [
        each for each in values if isinstance(each, torch.Tensor) and (each.is_floating_point() or each.is_complex())
    ]


def _differentiable_trackers(variables: Iterable[Any]) -> list[Any]:
    return [each.realize() for each in variables if each.is_tensor() and _differentiable([fake_of(each)])]
