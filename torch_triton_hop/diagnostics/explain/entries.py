"""Turns a launch into its entry in the report."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from triton.compiler.errors import CompilationError

from ...analysis.accesses import Accesses, target_for
from ...analysis.api import Analysis, analyze, summary
from ...analysis.symbolic import launch_accesses
from ...compat.private import current_graph_task_id
from ...description.configs import configured, is_descriptor
from ...description.launch import Call, Launch
from ...description.parameters import dtype_name, parameter_name
from ...ops.hints import hint_of
from ...runtime.triton_launch import device_of
from ...utils.user_code import UNKNOWN_LINE
from . import report


@dataclasses.dataclass
class Capture:
    """What the compiler has told of one launch."""

    source: str
    example: Launch  # with fake tensors and symbolic numbers
    accesses: Accesses | None  # None if it was captured earlier, as in an exported program
    names: Mapping[str, str]  # of its tensors in the graph, by operand
    config: Mapping[str, Any] | None = None  # of an autotuner that has only one
    in_backward: bool = False  # it was traced in the backward of an autograd.Function
    copies: dict[bool, tuple[report.Copy, ...]] = dataclasses.field(default_factory=dict)  # by "is backward"
    refusals: dict[bool, Sequence[str]] = dataclasses.field(default_factory=dict)  # of fusions; likewise


def make_captured_entry(
    launch: Launch,
    capture: Capture | None,
    config: Mapping[str, Any] | None,
    path: str,
    reason: str | None,
    fusions: Sequence[str] = (),
) -> report.LaunchEntry:
    """The entry for a launch in a graph. `capture` is None if the graph runs uncompiled, as an exported one may."""
    capture = capture or Capture(UNKNOWN_LINE, launch, None, {})
    description, backward = launch.description, capture.in_backward or _is_in_backward()
    analysis = _analysis(launch, capture)
    writes = sorted({*analysis.writes, *map(parameter_name, description.writes)})
    unexplained = (name for name in writes if name not in analysis.writes)
    hooked = (f"`{name}` may be written by a hook, or under another config" for name in unexplained)
    return report.LaunchEntry(
        kernel=description.kernel.short_name,
        source=capture.source,
        backward=backward,
        captured=True,
        grid=_sizes(launch.grid) if len(launch.grid) == 3 else (),  # or it depends on a config that was never chosen
        config=_plain_config(config or capture.config),
        descriptors=tuple(
            _descriptor(name, _tensor(capture, name), fields) for name, fields in launch.descriptors.items()
        ),
        reads=tuple(sorted(analysis.reads)),
        writes=tuple(writes),
        reasons=(*analysis.reasons, *hooked),
        # A checkpoint runs forward code again during the backward pass.
        copies=capture.copies.get(backward, capture.copies.get(False, ())),
        path=path,
        path_reason=reason,
        fusions=(*fusions, *capture.refusals.get(backward, ())),
    )


def make_eager_entry(
    kernel: Any, call: Call, grid: Sequence[int], source: str, config: Mapping[str, Any] | None, path: str
) -> report.LaunchEntry:
    operands = call.by_operand(kernel)
    analysis = _eager_analysis(kernel, call, operands)
    return report.LaunchEntry(
        kernel=kernel.fn.__name__,
        source=source,
        backward=_is_in_backward(),
        captured=False,
        grid=_sizes((*grid, 1, 1)[:3]),
        config=_plain_config(config),
        descriptors=tuple(
            _descriptor(name, _type_of(each.base), vars(each)) for name, each in operands.items() if is_descriptor(each)
        ),
        reads=tuple(sorted(analysis.reads)),
        writes=tuple(sorted(analysis.writes)),
        reasons=analysis.reasons,
        copies=(),
        path=path,
        path_reason="no graph holds it, as after a graph break or where compiling is disabled",
    )


def _eager_analysis(kernel: Any, call: Call, operands: Mapping[str, Any]) -> Analysis:
    """The analysis, or the worst case for a kernel that does not compile, yet runs under TRITON_INTERPRET=1."""
    try:
        return analyze(kernel, *call.args, **call.kwargs)
    except CompilationError:
        memory = (name for name, value in operands.items() if hasattr(value, "data_ptr") or is_descriptor(value))
        names = frozenset(map(parameter_name, memory))
        return Analysis(names, names, True, ("anything may be read and written: Triton cannot compile the kernel",))


def _is_in_backward() -> bool:
    return current_graph_task_id() != -1


def _analysis(launch: Launch, capture: Capture) -> Analysis:
    if capture.accesses is not None:
        return summary(capture.accesses)
    if (tuning := launch.description.tuning) is not None:  # it has not run, so any config will do
        launch = configured(launch, 0, tuning.tuner.resolve(launch.description.kernel).configs[0].all_kwargs())
    example = launch.map(lambda value: hint_of(value, unknown=2))
    return summary(launch_accesses(example, target_for(device_of(launch))))


def _descriptor(name: str, tensor: str, fields: Mapping[str, Any]) -> report.DescriptorEntry:
    block_shape = tuple(map(int, fields["block_shape"]))
    return report.DescriptorEntry(name, tensor, _sizes(fields["shape"]), _sizes(fields["strides"]), block_shape)


def _tensor(capture: Capture, operand: str) -> str:
    """The name and type of the tensor as the user passed it. At run time only its base is left."""
    kind = _type_of(capture.example.operands[operand])
    return f"{capture.names[operand]} ({kind})" if operand in capture.names else kind


def _type_of(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"the {dtype_name(tensor.dtype)} memory at an address"
    return f"{dtype_name(tensor.dtype)}[{', '.join(map(str, _sizes(tensor.shape)))}]"


def _sizes(sizes: Sequence[Any]) -> tuple[int | str, ...]:
    return tuple(map(_size, sizes))


def _size(size: Any) -> int | str:
    """Its present value, without a guard on it, or its expression if it depends on data."""
    hint = hint_of(size)
    return str(size) if hint is None else int(hint)


def _plain_config(config: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return None if config is None else {name: _plain(value) for name, value in config.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    is_plain = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)
