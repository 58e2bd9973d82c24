"""Turns `triton_hop_mutation` into `triton_hop_functional`, or into `triton_hop_in_place` if it needs real memory.

A kernel is given addresses, not views, and may touch any part of the allocation behind one. So both ops
work on whole bases, and the operands that share a base keep their distance from each other.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ..description.launch import Description
from ..description.parameters import dtype_name
from ..errors import UnsupportedModeError, explained
from .bases import base_of, byte_offset, functionalizing, lazy_signs, lazy_signs_error, restore_eager_strides, update
from .checks.launch_layouts import laid_out_as_traced
from .flops import has_formula
from .graph_utils import all_nodes
from .hop import CONFIGURING, PLANNED, functional, in_place, mutation, redispatch, written_bases
from .in_place.functionalize import is_given_to_this_backward, is_kept, keep_in_place, store_in_ref
from .in_place.graph_edits import Edits


@mutation.py_functionalize_impl
def _functionalize_mutation(ctx: Any, description: str, **values: Any) -> None:
    parsed = Description.from_text(description)
    if parsed.untracked and not PLANNED.get():
        cause = f"`{parsed.kernel.short_name}` uses addresses of unknown origin, so it needs the graph's real memory."
        raise UnsupportedModeError(explained(cause, "Use torch.compile or torch.export.", parsed.kernel.location()))
    values.pop("keeps_alive", None)
    with contextlib.ExitStack() as stack:
        with functionalizing(ctx):
            arguments = stack.enter_context(laid_out_as_traced(parsed, values))
        _launch(ctx, *_configured(ctx, description, {**values, "arguments": arguments}))
        with functionalizing(ctx):
            stack.close()


def _launch(ctx: Any, description: str, values: dict[str, Any]) -> None:
    parsed = Description.from_text(description)
    bases = {name: base_of(values["arguments"][name]) for name in parsed.tensors}
    for base in bases.values():
        (store_in_ref if is_kept(base) else restore_eager_strides)(ctx, base)
    if _needs_real_memory(ctx, parsed, bases):
        escapes = parsed.may_write_anything
        for name in parsed.tensors if escapes else parsed.writes:
            keep_in_place(ctx, [bases[name]], escapes=escapes)
        redispatch(ctx, in_place, description, **_on_bases(ctx, parsed, values, bases))
    elif parsed.writes:
        values = {**_on_bases(ctx, parsed, values, bases), "serial": _next_serial(ctx)}
        written = [bases[base.operands[0]] for base in written_bases(description, values)]
        if any(any(lazy_signs(base)) for base in written):  # its new value would be a plain tensor
            raise lazy_signs_error()
        for base, result in zip(written, redispatch(ctx, functional, description, **values), strict=True):
            update(ctx, base, result)


def _needs_real_memory(ctx: Any, description: Description, bases: dict[str, torch.Tensor]) -> bool:
    """Whether the launch does more than make new values of tensors that only this graph can see."""
    if (
        description.untracked
        or description.reports
        or any(name not in description.writes for name in description.waits)
    ):
        return True
    changed = [bases[name] for name in description.writes]
    return any(is_kept(base) or is_given_to_this_backward(ctx, base) for base in changed)


def _on_bases(ctx: Any, description: Description, values: dict[str, Any], bases: dict[str, Any]) -> dict[str, Any]:
    """The mutation op's values, with each tensor replaced by its base and an entry in `views`."""
    values, views = dict(values), {}
    displacements = values.pop("offsets", {})
    is_unguarded = values.pop("traced", None) is not None
    # Hooks and FLOP formulas see views. An exported program may be counted by a formula that is registered later.
    needs_layouts = description.tuning is not None or is_unguarded or has_formula(description)
    numbers: dict[int, int] = {}
    for name, base in bases.items():
        view = values["arguments"][name]
        offset = byte_offset(ctx, view, base) + displacements.get(name, 0)
        views[name] = {
            "base": numbers.setdefault(id(base), len(numbers)),
            "offset": offset,
            "strides": _strides(ctx, base),
        }
        if is_unguarded:
            views[name]["dtype"] = dtype_name(base.dtype)
        if needs_layouts and name not in displacements:
            views[name]["layout"] = _layout(ctx, view)
    return {**values, "arguments": {**values["arguments"], **bases}, "views": views}


@functional.py_functionalize_impl
def _functionalize_functional(ctx: Any, description: str, **values: Any) -> Any:
    description, values = _configured(ctx, description, values)
    return ctx.wrap_tensors(redispatch(ctx, functional, description, **values))


@in_place.py_functionalize_impl
def _functionalize_in_place(ctx: Any, description: str, **values: Any) -> Any:
    description, values = _configured(ctx, description, values)
    return ctx.wrap_tensors(redispatch(ctx, in_place, description, **values))


def _configured(ctx: Any, description: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    configure = CONFIGURING.get()
    if configure is None or Description.from_text(description).tuning is None:
        return description, values
    with functionalizing(ctx):  # the config's hook is traced
        return configure(description, values)


def patch_materialize_graph(original_materialize: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """`scan` partitions its body for training, after `torch.func.functionalize`, which does not tell of bases."""

    def materialize_as_graph(function: Any, args: Any, **options: Any) -> GraphModule:
        module = original_materialize(function, args, **options)
        if not any(node.target is mutation for node in all_nodes(module)):
            return module
        with Edits() as edits:
            for node in all_nodes(module):
                if node.target is torch.ops.higher_order.invoke_subgraph:  # PyTorch would reuse its first trace
                    edits.inline_region(node)
            edits.apply()
            return original_materialize(dispatch_functionalize(module, FunctionalTensorMode()), args, **options)

    return materialize_as_graph


def functionalized(module: GraphModule, examples: Sequence[Any]) -> GraphModule:
    """The graph that `make_fx` has traced on these very examples, with functional launches. It changes no input."""
    for node in module.graph.find_nodes(op="call_function", target=mutation):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "traced"}
    module.recompile()
    result = make_fx(dispatch_functionalize(module, FunctionalTensorMode()))(*examples)
    result.graph.eliminate_dead_code()
    return result


def _next_serial(ctx: Any) -> int:
    return next(vars(ctx.mode).setdefault("_triton_hop_serials", itertools.count()))


def _strides(ctx: Any, base: torch.Tensor) -> list[Any]:
    return list(ctx.unwrap_tensors(base).stride())


def _layout(ctx: Any, view: torch.Tensor) -> dict[str, Any]:
    return {
        "dtype": dtype_name(view.dtype),
        "shape": list(ctx.unwrap_tensors(view).shape),
        "strides": _strides(ctx, view),
    }
