"""Turns `triton_hop_mutation` into `triton_hop_functional`.

A kernel is given addresses, not views, and may touch any part of the allocation behind one. So the functional
op works on whole bases, and the operands that share a base keep their distance from each other.
"""

import contextlib
import itertools
from typing import Any

import torch

from ..description.launch import Description
from ..description.parameters import dtype_name
from ..errors import UnsupportedModeError, explained
from .bases import base_of
from .definitions import CONFIGURING, functional, mutation, written_bases
from .distances import byte_distance, fixed_distance
from .layouts import has_strides
from .traced_layouts import laid_out_as_traced


@mutation.py_functionalize_impl
def _functionalize_mutation(ctx: Any, description: str, **values: Any) -> None:
    parsed = Description.from_text(description)
    if parsed.untracked or parsed.reports:
        effect = "uses addresses of unknown origin or stores addresses" if parsed.untracked else "prints or asserts"
        cause = f"`{parsed.kernel.short_name}` {effect}, which a functional graph cannot express."
        remedy = "Use torch.compile, which runs such a launch between graphs."
        raise UnsupportedModeError(explained(cause, remedy, parsed.kernel.location()))
    if not parsed.writes:
        return
    with contextlib.ExitStack() as stack:
        with _functionalizing(ctx):
            arguments = stack.enter_context(laid_out_as_traced(parsed, values))
        _write_bases(ctx, *_configured(ctx, description, {**values, "arguments": arguments}))
        with _functionalizing(ctx):
            stack.close()


def _functionalizing(ctx: Any) -> Any:
    """Turns the functional mode back on, which is off while it calls our rules.

    `torch.func.functionalize` has no mode, and is refused further on.
    """
    return getattr(ctx, "mode", contextlib.nullcontext())


def _write_bases(ctx: Any, description: str, values: dict[str, Any]) -> None:
    """Calls the functional op on the operands' bases, and makes its results their new values."""
    parsed = Description.from_text(description)
    arguments, views = dict(values["arguments"]), {}
    displacements = values.pop("offsets", {})
    is_unguarded = values.pop("traced", None) is not None
    bases: dict[int, int] = {}
    for name in parsed.tensors:
        view, base = arguments[name], base_of(arguments[name])
        _restore_eager_strides(ctx, base)
        index = bases.setdefault(id(base), len(bases))
        arguments[name] = base
        offset = _byte_offset(ctx, view, base) + displacements.get(name, 0)
        views[name] = {"base": index, "offset": offset, "strides": _strides(ctx, base)}
        if is_unguarded:
            views[name]["dtype"] = dtype_name(base.dtype)
        if parsed.tuning is not None and name not in displacements:
            views[name]["layout"] = _layout(ctx, view)
    values = {**values, "arguments": arguments, "views": views, "serial": _next_serial(ctx)}
    written = [arguments[base.operands[0]] for base in written_bases(description, values)]
    for base, result in zip(written, _redispatch(ctx, functional, description, values), strict=True):
        _update(ctx, base, result)


@functional.py_functionalize_impl
def _functionalize_functional(ctx: Any, description: str, **values: Any) -> Any:
    return ctx.wrap_tensors(_redispatch(ctx, functional, *_configured(ctx, description, values)))


def _configured(ctx: Any, description: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    configure = CONFIGURING.get()
    if configure is None or Description.from_text(description).tuning is None:
        return description, values
    with _functionalizing(ctx):  # the config's hook is traced
        return configure(description, values)


def _redispatch(ctx: Any, op: Any, description: str, values: dict[str, Any]) -> Any:
    unwrapped = ctx.unwrap_tensors(values)
    with ctx.redispatch_to_next():
        return op(description, **unwrapped)


def _next_serial(ctx: Any) -> int:
    return next(vars(ctx.mode).setdefault("_triton_hop_serials", itertools.count()))


def _update(ctx: Any, base: torch.Tensor, value: torch.Tensor) -> None:
    ctx.replace(base, value)
    ctx.mark_mutation_hidden_from_autograd(base)
    ctx.commit_update(base)
    ctx.sync(base)


def _restore_eager_strides(ctx: Any, base: torch.Tensor) -> None:
    """Copies the base's value into the strides that it has in eager, if it has lost them.

    `x.add_(1)` becomes `x + 1`, whose strides need not be those of `x`. The wrapper still has the old ones.
    """
    value = ctx.unwrap_tensors(base)
    if not has_strides(value, base.stride()):
        with ctx.redispatch_to_next():
            restrided = torch.ops.aten.copy.default(value.new_empty_strided(value.shape, base.stride()), value)
        _update(ctx, base, restrided)


def _strides(ctx: Any, base: torch.Tensor) -> list[Any]:
    return list(ctx.unwrap_tensors(base).stride())


def _layout(ctx: Any, view: torch.Tensor) -> dict[str, Any]:
    return {
        "dtype": dtype_name(view.dtype),
        "shape": list(ctx.unwrap_tensors(view).shape),
        "strides": _strides(ctx, view),
    }


def _byte_offset(ctx: Any, view: torch.Tensor, base: torch.Tensor) -> Any:
    view, base = ctx.unwrap_tensors((view, base))
    if (distance := fixed_distance(view, base)) is not None:
        return distance
    with ctx.redispatch_to_next():
        return byte_distance(view, base)
