"""What `triton_hop_mutation` does with batched operands. It takes all levels of a nested vmap at once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from ...analysis.accesses import Accesses, target_for
from ...analysis.symbolic import Varying, covering_accesses
from ...compat.private import (
    TransformType,
    are_functorch_transforms_active,
    current_transform,
    unwrap_batched,
)
from ...description.configs import under_each_config
from ...description.launch import Launch
from ...errors import UnsupportedLaunchError, explained
from ...runtime.batched import check_writes_are_batched, is_example, whole_batch
from ...runtime.subclasses import refuse_transformed
from ...runtime.triton_launch import choose_device
from ..checks.launch_layouts import laid_out_as_traced
from ..hop import mutation, op_values, read_launch
from .alignment import aligned_for_kernel, plan_padding
from .batch import Batch, hint
from .history import history_of, open_vmaps
from .layout import laid_out_for_kernel, plan_copies
from .one_launch import as_one_launch, free_axes

_MOST_PROGRAMS = 65_535  # on axes 1 and 2 of a grid


@mutation.py_impl(TransformType.Vmap)
def _launch_on_batch(_: Any, description: str, **values: Any) -> None:
    launch = read_launch(description, values)
    parsed, given = launch.description, {name: launch.operands[name] for name in launch.description.tensors}
    for tensor in given.values():
        refuse_transformed(whole_batch(tensor))
    check_writes_are_batched(parsed.kernel.short_name, given, parsed.writes)
    accesses = functools.cache(lambda: _analyze(launch))
    with (
        laid_out_as_traced(parsed, values) as arguments,
        _unwrapped({name: arguments[name] for name in given}) as (sizes, batches),
        laid_out_for_kernel(launch, batches, accesses) as (launch, batches),
        aligned_for_kernel(launch, batches, accesses) as batches,
    ):
        _launch_all(launch, sizes, batches, accesses)


def check_batch(launch: Launch) -> None:
    """For Dynamo and export, which run the rule only later, from a graph.

    There PyTorch loses an error that is raised inside a vmap, or leaves that vmap open.
    """
    tensors = {name: launch.operands[name] for name in launch.description.tensors}
    if not any(map(is_example, tensors.values())):
        return
    accesses = functools.cache(lambda: _analyze(launch))
    with _unwrapped(tensors) as (sizes, batches):
        plan_copies(launch, batches, accesses)
        plan_padding(launch, batches, accesses)
        if free_unbacked_symbols(sizes) and len(free_axes(launch, batches, accesses)) < len(sizes):
            cause = (
                "The kernel is launched once for each example of a `vmap`, whose size depends on a tensor's contents."
            )
            raise UnsupportedLaunchError(explained(cause, "Pad the batch to a known size, or allow a graph break."))


@contextlib.contextmanager
def _unwrapped(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[list[Any], dict[str, Batch]]]:
    """Leaves the transforms. Gives the size of each vmap that batches an operand, outermost first, and the operands."""
    sizes: list[Any] = []
    levels: dict[int, dict[str, int | None]] = {}
    for opened in open_vmaps.stack:
        opened.note_inputs()
    with contextlib.ExitStack() as stack:
        while are_functorch_transforms_active() and (top := current_transform()).key() != TransformType.Functionalize:
            if top.key() == TransformType.Vmap:
                pairs = {name: unwrap_batched(tensor, top.level()) for name, tensor in tensors.items()}
                tensors = {name: tensor for name, (tensor, _) in pairs.items()}
                if found := [tensor.shape[dim] for tensor, dim in pairs.values() if dim is not None]:
                    sizes.insert(0, found[0])
                    levels = {top.level(): {name: dim for name, (_, dim) in pairs.items()}, **levels}
            stack.enter_context(top.lower())
        yield sizes, {name: _batch(name, tensor, levels) for name, tensor in tensors.items()}


def _batch(name: str, tensor: torch.Tensor, levels: Mapping[int, Mapping[str, int | None]]) -> Batch:
    batch = Batch.by_level(tensor, [dims[name] for dims in levels.values()])
    first_given = min(history_of(tensor).given_to, default=math.inf)
    dims = (dim for level, dim in zip(levels, batch.dims, strict=True) if dim is not None and level < first_given)
    return dataclasses.replace(batch, allocated=tuple(dims))


def _launch_all(launch: Launch, sizes: list[Any], batches: dict[str, Batch], accesses: Callable[[], Accesses]) -> None:
    if not sizes:
        return _emit(launch.with_operands(_tensors(batches)))
    trivial = [level for level, size in enumerate(sizes) if statically_known_true(size <= 1)]
    if not trivial and len(axes := free_axes(launch, batches, accesses)) >= len(sizes):
        if (level := _too_long(sizes)) is not None:
            return _launch_in_parts(launch, sizes, batches, accesses, level)
        by_axis = dict(zip(axes, sizes, strict=False))
        if (single := as_one_launch(launch, batches, by_axis, _analyze)) is not None:
            return _emit(single)
    level = trivial[0] if trivial else 0
    for index in range(sizes[level]):
        examples = {name: batch.select(level, index) for name, batch in batches.items()}
        _launch_all(launch, [*sizes[:level], *sizes[level + 1 :]], examples, accesses)


def _too_long(sizes: list[Any]) -> int | None:
    return next((level for level, size in enumerate(sizes) if guard_or_false(size > _MOST_PROGRAMS)), None)


def _launch_in_parts(
    launch: Launch, sizes: list[Any], batches: dict[str, Batch], accesses: Callable[[], Accesses], level: int
) -> None:
    total = int(sizes[level])
    for start in range(0, total, _MOST_PROGRAMS):
        length = min(_MOST_PROGRAMS, total - start)
        parts = {name: batch.narrow(level, start, length) for name, batch in batches.items()}
        _launch_all(launch, [*sizes[:level], length, *sizes[level + 1 :]], parts, accesses)


def _tensors(batches: Mapping[str, Batch]) -> dict[str, torch.Tensor]:
    return {name: batch.tensor for name, batch in batches.items()}


def _emit(launch: Launch) -> None:
    mutation(dataclasses.replace(launch.description, strides_read=()).to_text(), **op_values(launch))


def _analyze(launch: Launch) -> Accesses:
    """The accesses under each config, and for any value of a symbolic number."""
    target = target_for(choose_device(launch.operands[name].device for name in launch.description.tensors))
    return covering_accesses((each.map(_any_value) for each in under_each_config(launch)), target)


def _any_value(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return Varying(hint(value), None if value.node.hint is None else value)
    if isinstance(value, torch.SymBool):
        return Varying(True)
    return 1.0 if isinstance(value, torch.SymFloat) else value
