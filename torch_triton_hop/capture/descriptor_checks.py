"""Triton's own checks of a new descriptor, run on symbolic sizes, which turns them into guards."""

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..description.address import Address
from ..description.descriptors import make_descriptor
from ..description.parameters import Descriptor
from ..errors import InvalidDescriptorError, explained
from ..ops.hints import hint_of
from .operands import descriptor_fields
from .values import TracedDescriptor, example_of


def check_descriptor(descriptor: TracedDescriptor, is_misaligned: bool) -> None:
    """Raises InvalidDescriptorError for a descriptor that eager Triton would refuse."""
    base = descriptor.base
    address = Address(0, base.dtype if isinstance(base.dtype, torch.dtype) else base.example.dtype)
    fields = {name: example_of(value) for name, value in descriptor_fields(descriptor).items()}
    try:
        if is_misaligned:
            raise ValueError("base must be 16-byte aligned")
        make_descriptor(Descriptor("", descriptor.kind), address, fields).__post_init__()
    except GuardOnDataDependentSymNode:
        pass  # the launch checks again, when the sizes are known
    except (AssertionError, TypeError, ValueError) as error:
        shape, strides = ([hint_of(each, "?") for each in fields[name]] for name in ("shape", "strides"))
        cause = f"Invalid TMA descriptor: {error}.\n  It has shape {shape} and strides {strides}, of {address.dtype}."
        remedy = "Pad the rows, copy the tensor, or change the descriptor's arguments; eager Triton refuses it too."
        raise InvalidDescriptorError(explained(cause, remedy)) from error
