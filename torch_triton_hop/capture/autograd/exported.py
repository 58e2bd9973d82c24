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
from ...compat.workarounds.autograd_function import fake_of, has_setup_context, outputs_of
from ...ops.forward_only import forward_only
from ...ops.graph_utils import all_nodes, descriptions_of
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
    start = _last_node(graph := mode.tracer.graph)

    def after_forward(args: Sequence[Any], result: Any) -> None:
        if (kernel := _launched_after(start, graph, mode.tracer.root._modules)) is None:
            return
        if not has_setup_context(function):
            return _wrap_results(ctx, args, result, kernel)
        _after_next_call(function, "setup_context", lambda *_: _wrap_results(ctx, args, result, kernel))

    _after_next_call(function, "forward", after_forward)


def _after_next_call(owner: type, name: str, then: Callable[[Sequence[Any], Any], None]) -> None:
    def method(*args: Any, **kwargs: Any) -> Any:
        undo.__exit__()
        result = getattr(owner, name)(*args, **kwargs)
        then((*args, *kwargs.values()), result)
        return result

    undo = replace(owner, name, staticmethod(method))


def _wrap_results(ctx: Any, args: Sequence[Any], result: Any, kernel: str) -> None:
    marked, dirty = (set(map(id, each or ())) for each in (ctx.non_differentiable, ctx.dirty_tensors))
    arguments = list(filter(_is_differentiable, args))
    for each in filter(_is_differentiable, result if isinstance(result, tuple) else [result]):
        if arguments and id(each) not in marked:
            _wrap(each, arguments, kernel, id(each) in dirty)


def _wrap(result: torch.Tensor, arguments: list[torch.Tensor], kernel: str, is_dirty: bool) -> torch.Tensor:
    """While tracing, the op returns the same tensor, which then stands for the new node."""
    if is_dirty and result._is_view():  # only a write gives a base a new history
        return result.copy_(forward_only(result.detach(), arguments, kernel))
    return forward_only(result, arguments, kernel)


def patch_apply_for_export(original_apply: Handler) -> Handler:
    """For strict export."""

    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        start = _last_node(graph := tx.output.current_tracer.graph)
        result = original_apply(variable, tx, args, kwargs)
        if is_exported(tx.output) and (kernel := _launched_after(start, graph, tx.output.nn_modules)) is not None:
            _wrap_trackers(tx, _differentiable_trackers((*args, *kwargs.values())), result, kernel)
        return result

    return call_apply


def _wrap_trackers(tx: Any, args: list[Any], result: VariableTracker, kernel: str) -> None:
    """If no example needs a gradient, Dynamo only inlines the forward. Then any result may be differentiable."""
    is_recorded = torch.is_grad_enabled() and any(fake_of(each).requires_grad for each in args)
    for each in _differentiable_trackers(outputs_of(result)):
        if args and (fake_of(each).requires_grad or not is_recorded):
            is_dirty = is_recorded and any(fake_of(each) is fake_of(given) for given in args)
            operands = each.as_proxy(), [given.as_proxy() for given in args], kernel, is_dirty
            each.proxy = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", _wrap, operands, {})).as_proxy()


def _last_node(graph: Graph) -> Node | None:
    return next(iter(reversed(graph.nodes)), None)


def _launched_after(start: Node | None, graph: Graph, attributes: Mapping[str, Any]) -> str | None:
    """The name of one such kernel. A `triton_op` does not count, since it can have a backward of its own."""
    added = list(itertools.takewhile(lambda node: node is not start, reversed(graph.nodes)))
    subgraphs = [attributes.get(node.target) for node in added if node.op == "get_attr"]
    added += (node for each in subgraphs if isinstance(each, GraphModule) for node in all_nodes(each))
    launches = (each for node in added if node.target is mutation for each in descriptions_of(node))
    return next((each.kernel.short_name for each in launches), None)


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _differentiable_trackers(variables: Iterable[Any]) -> list[Any]:
    return [each.realize() for each in variables if each.is_tensor() and _is_differentiable(fake_of(each))]
