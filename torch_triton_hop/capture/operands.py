"""Sorts a call's arguments into what a description fixes and what a graph computes."""

from typing import Any

import torch

from ..description import constants
from ..description.descriptors import storable_fields
from ..description.launch import Description, Launch
from ..description.parameters import (
    Constant,
    DataPtr,
    Descriptor,
    Group,
    Parameter,
    Pointer,
    Scalar,
    dtype_name,
    item_name,
)
from ..errors import UnsupportedLaunchError, explained
from ..ops.symfloat import note_floats
from .values import (
    RUN_IT_EAGERLY,
    DeferredField,
    Stride,
    TracedDescriptor,
    TracedNumber,
    TracedTensor,
    is_traced,
    specialized,
)

# Each one doubles what the analysis may have to cover. Further ones are guarded.
_MOST_VARYING_BOOLS = 4


class Operands:
    """Collects the operands of one call, while it makes a `Parameter` of each argument."""

    def __init__(self, may_break: bool) -> None:
        self._may_break = may_break
        self.values: dict[str, Any] = {}
        self._descriptors: dict[str, dict[str, Any]] = {}

    def add(self, name: str, value: Any) -> Parameter:
        """The Parameter for an argument that is no constexpr. Collects the operands in it."""
        if isinstance(value, TracedDescriptor):
            self.values[name], self._descriptors[name] = value.base, descriptor_fields(value)
            return Descriptor(dtype_name(value.base.dtype), value.kind)
        if isinstance(value, TracedTensor):
            self.values[name] = value
            return DataPtr() if value.dtype is None else Pointer(dtype_name(value.dtype))
        if isinstance(value, tuple):
            items = tuple(self.add(item_name(name, index), item) for index, item in enumerate(value))
            return Group(items, getattr(value, "_fields", None))
        if isinstance(value, TracedNumber | int | float):
            self.values[name] = _plain_number(value)
            if isinstance(value, TracedNumber):
                note_floats(value.example)
            return Scalar()
        return constant(name, value)

    def add_constexpr(self, name: str, value: Any, may_vary: bool = False) -> Parameter:
        """The Parameter for a constexpr: a guarded constant, or an operand for some symbolic numbers.

        A bool has two values, so a launch can choose its binary at run time and spare a guard. That is done if
        `may_vary`, if the bool comes from a tensor, and under export, where a guard would narrow the sizes that the
        program takes. Another number from a tensor has more values than the analysis can cover, so each launch must
        check it. That is done only where the graph cannot break.
        """
        bools = sum(is_traced(each, torch.SymBool) for each in self.values.values())
        may_vary = (may_vary or torch.compiler.is_exporting()) and bools < _MOST_VARYING_BOOLS
        if is_traced(value, torch.SymBool) and (may_vary or value.example.node.hint is None):
            return self.add(name, value)
        if isinstance(value, TracedNumber) and value.example.node.hint is None and not self._may_break:
            return self.add(name, value)
        return constant(name, value)

    def launch(self, description: Description, grid: list[Any]) -> Launch:
        if not description.tensors:
            cause = "The launch has no tensor argument, and so no device."
            raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))
        offsets = {name: self.values[name].offset for name in description.tensors if self.values[name].offset != 0}
        return Launch(description, grid, self.values, self._descriptors, offsets)


def _plain_number(value: Any) -> Any:
    """To Triton, an IntEnum in place of a number is just that number."""
    if isinstance(value, TracedNumber | Stride | bool):
        return value
    return int(value) if isinstance(value, int) else float(value)


def descriptor_fields(descriptor: TracedDescriptor) -> dict[str, Any]:
    """The fields as a graph holds them.

    Only the shape and the strides may stay symbolic; the rest is compiled into the kernel.
    """
    fields = descriptor.fields
    if any(isinstance(value, DeferredField) for value in fields.values()):
        cause = "A descriptor's block shape is what an earlier launch's autotuning will leave in it."
        raise UnsupportedLaunchError(explained(cause, "Set `block_shape` again, or make a new descriptor."))
    return storable_fields(
        {name: value if name in ("shape", "strides") else specialized(value) for name, value in fields.items()}
    )


def constant(name: str, value: Any) -> Constant:
    """The argument as a Constant, under guards. Raises UnsupportedLaunchError if no graph can store it."""
    value = specialized(value)
    try:
        constants.encode(value)
    except TypeError as error:
        remedy = "Pass a number, string, dtype, enum, jitted function, or a tuple or frozen dataclass of those."
        raise UnsupportedLaunchError(explained(f"Argument `{name}`: {error}.", remedy)) from None
    return Constant(value)
