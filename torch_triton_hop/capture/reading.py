"""Reads Dynamo's trackers into the values of values.py."""

import dataclasses
from typing import Any

import torch
import triton.language as tl
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.tensor import (
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
    UnspecializedPythonVariable,
)
from torch._subclasses.fake_tensor import FakeTensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from ..compat.dynamo import get_attribute, get_items, type_of
from ..description.constants import make_tuple
from ..errors import UnsupportedLaunchError, explained
from ..legacy_tma import UntypedMemory
from .describe import RUN_IT_EAGERLY
from .trackers import DataPtrVariable, KernelVariable, TMADescriptorVariable
from .values import TracedDescriptor, TracedNumber, TracedTensor, specialized


def read(tx: Any, variable: VariableTracker) -> Any:
    variable = variable.realize()
    if isinstance(variable, TMADescriptorVariable):
        return _read_descriptor(tx, variable)
    if isinstance(variable, KernelVariable):
        return variable.value
    if isinstance(variable, SymNodeVariable):
        return _read_number(variable)
    if isinstance(variable, TensorVariable):
        return _read_tensor(variable)
    if isinstance(variable, DataPtrVariable):
        raise UnsupportedLaunchError(explained("A kernel is given a `data_ptr()` as a number.", "Pass the tensor."))
    return _read_object(tx, variable, type_of(variable))


def _read_object(tx: Any, variable: VariableTracker, kind: Any) -> Any:
    if kind is tl.constexpr:
        return tl.constexpr(specialized(_read_attribute(tx, variable, "value")))
    if issubclass(kind, tuple | list):
        items = [read(tx, item) for item in get_items(tx, variable)]
        return items if issubclass(kind, list) else make_tuple(items, getattr(kind, "_fields", None))
    if kind is TensorWrapper:
        return dataclasses.replace(_read_attribute(tx, variable, "base"), dtype=_read_attribute(tx, variable, "dtype"))
    if kind is UntypedMemory:
        return _read_untyped_memory(tx, variable)
    if variable.is_python_constant():
        return variable.as_python_constant()
    raise UnsupportedLaunchError(explained(f"A graph cannot pass a kernel a {kind.__qualname__}.", RUN_IT_EAGERLY))


def _read_attribute(tx: Any, owner: VariableTracker, name: str) -> Any:
    return read(tx, get_attribute(tx, owner, name))


def _read_number(variable: SymNodeVariable) -> Any:
    example = variable.sym_num
    return TracedNumber(variable.as_proxy(), example) if hasattr(example, "node") else example


def _read_tensor(variable: TensorVariable) -> TracedTensor:
    if isinstance(variable, NumpyNdarrayVariable | UnspecializedPythonVariable):
        cause = "A kernel is given a NumPy value or a random number, which Dynamo holds as a tensor."
        raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))
    example = variable.as_proxy().node.meta["example_value"]
    if not isinstance(example, FakeTensor) or example.layout is not torch.strided:
        cause = f"A kernel is given a {type_of(variable).__qualname__} that has no plain memory of its own."
        raise UnsupportedLaunchError(explained(cause, "Pass the local, dense tensor inside it."))
    return TracedTensor(variable.as_proxy(), example, example.dtype)


def _read_untyped_memory(tx: Any, memory: VariableTracker) -> TracedTensor:
    address = get_attribute(tx, memory, "address")
    if not isinstance(address, DataPtrVariable):
        cause = "A TMA descriptor was made from an address whose tensor is not known."
        raise UnsupportedLaunchError(explained(cause, "Call `tensor.data_ptr()` inside the compiled code."))
    return dataclasses.replace(read(tx, address.from_tensor), dtype=_read_attribute(tx, memory, "dtype"), untyped=True)


def _read_descriptor(tx: Any, descriptor: TMADescriptorVariable) -> TracedDescriptor:
    fields = {each.name: _read_attribute(tx, descriptor, each.name) for each in dataclasses.fields(TensorDescriptor)}
    base = fields.pop("base")
    if not isinstance(base, TracedTensor):
        raise UnsupportedLaunchError(explained("The base of a TMA descriptor is not a tensor.", RUN_IT_EAGERLY))
    return TracedDescriptor(base, fields)
