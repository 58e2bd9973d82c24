"""Dynamo as a `Tracer`: reads its trackers into the values of ../values.py."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import torch
import triton.language as tl
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.variables import (
    ConstantVariable,
    NestedUserFunctionVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import (
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
    UnspecializedPythonVariable,
)
from triton.runtime.jit import MockTensor

from ...compat.dynamo import call_builtin, get_attribute, get_items, has_attribute, may_break_graph, type_of
from ...compat.triton_descriptors import DESCRIPTOR_TYPES, descriptor_kind
from ...description.constants import is_frozen_record, make_record, make_tuple
from ...errors import UnsupportedLaunchError, explained
from ...legacy_tma import UntypedMemory
from ...ops.strides import is_strided_fake
from ...ops.symfloat import float_in
from ...runtime.batched import whole_batch
from ...runtime.subclasses import is_wrapper, refuse_transformed, wrapper_error
from ..guards.saved import install_global
from ..values import (
    RUN_IT_EAGERLY,
    DeferredField,
    Stride,
    TracedDescriptor,
    TracedNumber,
    TracedTensor,
    specialized,
    typed_address,
)
from .marked_variables import read_mark
from .random_numbers import random_number
from .variables import (
    DataPtrVariable,
    DeferredFieldVariable,
    KernelVariable,
    TMADescriptorVariable,
    refuse_untraced_wrapper,
)


class DynamoTracer:
    def __init__(self, tx: Any) -> None:
        self._tx = tx
        self.own_scratch = getattr(tx.output, "triton_hop_sets_allocator", False)
        self.may_break = may_break_graph(tx)

    def read(self, value: VariableTracker) -> Any:
        variable = value.realize()
        if isinstance(variable, TMADescriptorVariable):
            return self._read_descriptor(variable)
        if isinstance(variable, KernelVariable):
            return variable.value
        if isinstance(variable, SymNodeVariable):
            return self._read_number(variable)
        if read_mark(self._tx, variable):
            return Stride(variable.as_python_constant())
        if isinstance(variable, NumpyNdarrayVariable):
            return self._read_numpy_float(variable)
        if isinstance(variable, UnspecializedPythonVariable):
            return self.read(random_number(self._tx, variable))
        if isinstance(variable, TensorVariable):
            return _read_tensor(variable)
        if isinstance(variable, DataPtrVariable):
            return dataclasses.replace(self.read(variable.from_tensor), dtype=None, offset=self.read(variable.offset))
        if isinstance(variable, DeferredFieldVariable):
            return DeferredField(variable.example)
        return self._read_object(variable, type_of(variable))

    def constant(self, value: Any) -> VariableTracker:
        return constant_variable(self._tx, value)

    def attribute(self, owner: VariableTracker, name: str) -> VariableTracker:
        return get_attribute(self._tx, owner, name)

    def assign(self, owner: VariableTracker, name: str, value: VariableTracker) -> None:
        call_builtin(self._tx, setattr, owner, ConstantVariable.create(name), value)

    def items(self, value: VariableTracker) -> list[VariableTracker] | None:
        return get_items(self._tx, value) if issubclass(type_of(value.realize()), tuple | list) else None

    def entry(self, mapping: VariableTracker, key: str) -> VariableTracker:
        return self.attribute(mapping, "get").call_function(self._tx, [ConstantVariable.create(key)], {}).realize()

    def call(self, function: VariableTracker, arguments: Mapping[str, VariableTracker]) -> VariableTracker:
        try:
            return function.call_function(self._tx, [VariableTracker.build(self._tx, dict(arguments))], {}).realize()
        except TorchRuntimeError as error:  # eager may never get here: pruning can remove the config
            cause = f"A grid function or a heuristic fails: {str(error).splitlines()[0]}"
            raise UnsupportedLaunchError(explained(cause, "Have it work for every config.")) from error

    def code(self, function: VariableTracker) -> types.CodeType | None:
        is_plain = type(function.realize()) in (UserFunctionVariable, NestedUserFunctionVariable)
        return function.get_code() if is_plain else None

    def deferred(self, example: Any, place: tuple[str, str, str]) -> VariableTracker:
        return DeferredFieldVariable(example, place)

    def _read_object(self, variable: VariableTracker, kind: Any) -> Any:
        if kind is tl.constexpr:
            return tl.constexpr(specialized(self._read_attribute(variable, "value")))
        if issubclass(kind, tuple | list):
            items = [self.read(item) for item in get_items(self._tx, variable)]
            return items if issubclass(kind, list) else make_tuple(items, getattr(kind, "_fields", None))
        if kind is MockTensor:  # for a warm-up
            return MockTensor(self._read_attribute(variable, "dtype"))
        if kind is UntypedMemory:
            return self._read_untyped_memory(variable)
        refuse_untraced_wrapper(variable)
        if self._is_pointer(variable):
            return self._read_pointer(variable)
        if is_frozen_record(kind):
            return make_record(kind, {name: specialized(each) for name, each in self._fields(variable, kind).items()})
        if variable.is_python_constant():
            return variable.as_python_constant()
        raise UnsupportedLaunchError(explained(f"A graph cannot pass a kernel a {kind.__qualname__}.", RUN_IT_EAGERLY))

    def _is_pointer(self, variable: VariableTracker) -> bool:
        is_object = isinstance(variable, UserDefinedObjectVariable) and not issubclass(type_of(variable), torch.Tensor)
        return is_object and all(has_attribute(self._tx, variable, name) for name in ("data_ptr", "dtype"))

    def _read_pointer(self, owner: VariableTracker) -> TracedTensor:
        """To Triton, any object with `data_ptr()` and `dtype` is a tensor."""
        address = self.read(self.attribute(owner, "data_ptr").call_function(self._tx, [], {}))
        return typed_address(address, self._read_attribute(owner, "dtype"), type_of(owner))

    def _read_number(self, variable: SymNodeVariable) -> Any:
        example, proxy = variable.sym_num, variable.as_proxy()
        if isinstance(example, torch.SymBool) and proxy.tracer is not self._tx.output.current_tracer:
            return specialized(example)  # torch.cond takes no bool from outside its branches
        is_stride = read_mark(self._tx, variable)
        return TracedNumber(proxy, example, is_stride) if hasattr(example, "node") else example

    def _read_numpy_float(self, variable: NumpyNdarrayVariable) -> Any:
        """To Triton an `np.float64`, as from `np.sqrt`, is a float. Dynamo holds it as a tensor."""
        example = variable.as_proxy().node.meta["example_value"]
        if example.dim() or example.dtype is not torch.float64:
            cause = "A kernel is given a NumPy value other than a float64 number, which eager Triton refuses too."
            raise UnsupportedLaunchError(explained(cause, "Convert it with int() or float()."))
        number = self._tx.output.create_proxy("call_function", float_in, (variable.as_proxy(),), {})
        return self.read(wrap_fx_proxy(self._tx, number))

    def _read_attribute(self, owner: VariableTracker, name: str) -> Any:
        return self.read(self.attribute(owner, name))

    def _fields(self, owner: VariableTracker, kind: Any) -> dict[str, Any]:
        return {each.name: self._read_attribute(owner, each.name) for each in dataclasses.fields(kind)}

    def _read_untyped_memory(self, memory: VariableTracker) -> TracedTensor:
        address = self.attribute(memory, "address")
        if not isinstance(address, DataPtrVariable):
            cause = "A TMA descriptor was made from an address whose tensor is not known."
            raise UnsupportedLaunchError(explained(cause, "Call `tensor.data_ptr()` inside the compiled code."))
        return dataclasses.replace(self.read(address), dtype=self._read_attribute(memory, "dtype"), untyped=True)

    def _read_descriptor(self, descriptor: TMADescriptorVariable) -> TracedDescriptor:
        kind = descriptor_kind(type_of(descriptor))
        assert kind is not None
        fields = self._fields(descriptor, DESCRIPTOR_TYPES[kind])
        base = fields.pop("base")
        if not isinstance(base, TracedTensor) or base.dtype is None:
            raise UnsupportedLaunchError(explained("The base of a TMA descriptor is not a tensor.", RUN_IT_EAGERLY))
        return TracedDescriptor(base, fields, kind)


def constant_variable(tx: Any, value: Any) -> VariableTracker:
    """A tracker for a value that does not come from the traced code.

    Dynamo takes most objects only if it can find them again, so those are installed as globals.
    """
    if isinstance(value, VariableTracker):
        return value
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        built = {key: constant_variable(tx, item) for key, item in items}
        return VariableTracker.build(tx, built if isinstance(value, dict) else type(value)(built.values()))
    if ConstantVariable.is_literal(value):
        return ConstantVariable.create(value)
    return VariableTracker.build(tx, value, install_global(tx.output, "__triton_hop", value, value)).realize()


def _read_tensor(variable: TensorVariable) -> TracedTensor:
    example = variable.as_proxy().node.meta["example_value"]
    if is_wrapper(memory := whole_batch(example)):
        raise wrapper_error(type(memory))
    refuse_transformed(memory)
    if not is_strided_fake(memory):
        cause = f"A kernel is given a {type_of(variable).__qualname__} that has no plain memory of its own."
        raise UnsupportedLaunchError(explained(cause, "Pass a dense tensor."))
    if getattr(type_of(variable), "data_ptr", None) is not torch.Tensor.data_ptr:
        cause = f"A kernel is given a {type_of(variable).__qualname__}, which has a `data_ptr` of its own."
        raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))
    return TracedTensor(variable.as_proxy(), example, example.dtype)
