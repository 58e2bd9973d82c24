"""The analysis of a launch in a graph, where tensors have no address and numbers may be symbolic."""

import contextlib
from collections.abc import Collection
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.tools.tensor_descriptor import TensorDescriptor

from ..description.address import Address
from ..description.launch import Descriptor, Launch, Operand, Scalar
from .accesses import Accesses, find_accesses

# A value from each class that Triton compiles to different TTIR: i32, i64, and 1, which becomes a constant.
_INT32, _INT64, _ONE = 3, 2**31 + 3, 1


def launch_accesses(launch: Launch, symbolic_ints: Collection[str], target: GPUTarget) -> Accesses:
    """`launch` holds example numbers. The result covers other values of the operands in `symbolic_ints` too."""
    examples = {name: launch.operands[name] for name in symbolic_ints}
    first = _with_values(launch, {name: _INT32 if value == 1 else value for name, value in examples.items()}, target)
    reasons, operations = first.reasons, first.operations
    for value in (_INT32, _INT64, _ONE) if symbolic_ints else ():
        with contextlib.suppress(CompilationError):  # then a launch with such values raises, and touches nothing
            other = _with_values(launch, dict.fromkeys(symbolic_ints, value), target)
            reasons, operations = reasons + other.reasons, operations + other.operations
    return Accesses(tuple(dict.fromkeys(reasons)), operations)


def _with_values(launch: Launch, overrides: dict[str, int], target: GPUTarget) -> Accesses:
    def stand_in(name: str, operand: Operand) -> Any:
        if isinstance(operand, Scalar):
            return overrides.get(name, launch.operands[name])
        address = Address(0, operand.dtype)
        if not isinstance(operand, Descriptor):
            return address
        descriptor = object.__new__(TensorDescriptor)  # its checks need real sizes
        vars(descriptor).update(launch.descriptors[name], base=address)
        return descriptor

    description = launch.description
    return find_accesses(description.kernel.resolve(), description.call_arguments(stand_in), target)
