"""Turns the launches of a batch into one, if that gives the same bits. Each level of vmap takes an axis of the grid."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from ...analysis.accesses import Accesses
from ...description.batching import Batching
from ...description.launch import Description, Launch
from ...description.parameters import DataPtr, Pointer, Scalar
from ...description.wrapper import CannotWrap
from ..flops import counters_of, has_formula
from .alignment import ALIGNMENT
from .batch import Batch, hint, holds
from .layout import depends_on_alignment


def free_axes(launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]) -> list[int]:
    """The axes of the grid that the batch may take. None, if the examples must be launched in turn."""
    description = launch.description
    if not (_can_be_wrapped(description, batches) and _are_independent(description, batches)):
        return []
    steps = (batch.step(level) for batch in batches.values() for level in range(len(batch.dims)))
    if depends_on_alignment(accesses()) and not all(holds(step % ALIGNMENT == 0) for step in steps):
        return []
    return [
        axis
        for axis, size in enumerate(launch.grid)
        if axis not in accesses().axes and statically_known_true(size == 1)
    ]


def _can_be_wrapped(description: Description, batches: Mapping[str, Batch]) -> bool:
    """An autotuner chooses for one example's launch, and a FLOP formula counts that."""
    kernel, options = description.kernel.resolve(), description.options
    if description.tuning or description.has_other_effects or has_formula(description) or counters_of(kernel)[0]:
        return False
    if options.get("launch_cooperative_grid") or options.get("num_ctas", 1) != 1:
        return False
    if not isinstance(kernel, JITFunction) or kernel.noinline:
        return False
    typed = {each.name for each in kernel.params if each.annotation_type}  # such an address may arrive as a pointer
    kinds = {name: description.parameters.get(name) for name, batch in batches.items() if batch.is_batched}
    return all(isinstance(kind, Pointer) or (kind == DataPtr() and name not in typed) for name, kind in kinds.items())


def _are_independent(description: Description, batches: Mapping[str, Batch]) -> bool:
    """Whether no example writes memory that another is given."""
    for written in (batches[name] for name in description.writes):
        sharers = (each for each in batches.values() if each.shares_storage(written))
        if _may_overlap_itself(written) or not all(each.is_same(written) for each in sharers):
            return False
    return True


def _may_overlap_itself(batch: Batch) -> bool:
    extent = 1
    for stride, size in sorted(zip(batch.tensor.stride(), batch.tensor.shape, strict=True), key=lambda x: hint(x[0])):
        if not statically_known_true(size == 1) and not holds(stride >= extent):
            return True
        extent += (size - 1) * stride
    return False


def as_one_launch(
    launch: Launch,
    batches: Mapping[str, Batch],
    sizes: Mapping[int, Any],
    analyze: Callable[[Launch], Accesses],
) -> Launch | None:
    """The launch of the wrapper, or None if that does not compile. `sizes` has each level's size, by its axis."""
    description = launch.description
    moved = [name for name, batch in batches.items() if batch.is_batched]
    pointers = tuple(name for name in moved if isinstance(description.operands[name], Pointer))
    batching = Batching(tuple(sizes), pointers, tuple(name for name in moved if name not in pointers))
    steps = {step: batches[name].step(level) for step, (level, name) in batching.steps().items()}
    wrapped = dataclasses.replace(
        launch,
        description=dataclasses.replace(
            description,
            kernel=dataclasses.replace(description.kernel, batching=batching),
            parameters={**dict.fromkeys(steps, Scalar()), **description.parameters},
            positional=len(steps) + description.positional,
        ),
        grid=[sizes.get(axis, size) for axis, size in enumerate(launch.grid)],
        operands={**steps, **launch.operands, **{name: batch.tensor for name, batch in batches.items()}},
    )
    try:
        return None if analyze(wrapped).untracked else wrapped
    except (CannotWrap, CompilationError, RuntimeError):
        return None
