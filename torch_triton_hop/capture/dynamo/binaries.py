"""Dynamo's side of ../binaries.py."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable, VariableTracker
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import MockTensor

from ...compat.dynamo import break_graph, reconstruct_call, type_of
from ...description.launch import Call
from ...errors import UnsupportedLaunchError, explained
from ..binaries import call_of_kernel, warmed_up
from ..values import RUN_IT_EAGERLY
from .data_ptr import is_misaligned
from .tracer import DynamoTracer


def trace_warm_up(tx: Any, kernel: VariableTracker, call: Call) -> VariableTracker:
    tracer = DynamoTracer(tx)
    return tracer.constant(warmed_up(tracer, kernel, call, lambda tensor: is_misaligned(tx, tensor, 16)))


def trace_wrap_dtype(tx: Any, arg: VariableTracker) -> VariableTracker:
    """A warm-up takes a dtype for a tensor. Torch 2.11 cannot trace how Triton tests for one."""
    return DynamoTracer(tx).constant(MockTensor(arg.as_python_constant())) if type_of(arg) is torch.dtype else arg


def trace_init_handles(tx: Any, binary: VariableTracker) -> VariableTracker:
    """Loads the binary now. A guard sees to it that later calls have the same one."""
    DynamoTracer(tx).attribute(binary, "src")  # the result of a captured launch does not allow that
    if binary.source is None:
        raise UnsupportedLaunchError(explained("The traced code constructs a compiled kernel.", RUN_IT_EAGERLY))
    install_guard(binary.source.make_guard(GuardBuilder.ID_MATCH))
    try:
        binary.realize().value._init_handles()
    except OutOfResources as error:  # the traced code may catch it
        raise UnsupportedLaunchError(explained(f"The kernel cannot be loaded: {error}", RUN_IT_EAGERLY)) from error
    return ConstantVariable.create(None)


def trace_grid_of_binary(tx: Any, binary: VariableTracker, grid: VariableTracker) -> VariableTracker:
    trace_init_handles(tx, binary)
    return _BinaryWithGrid(binary.realize(), grid)


class _BinaryWithGrid(VariableTracker):
    def __init__(self, binary: Any, grid: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.binary, self.grid = binary, grid

    def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        tracer = DynamoTracer(tx)
        try:
            call = call_of_kernel(tracer, self.binary.value, args, kwargs)
        except UnsupportedLaunchError as error:
            break_graph(error)
        run = tracer.attribute(tracer.constant(self.binary.value.src.fn), "run")
        run.call_function(tx, list(call.args), {**call.kwargs, "grid": self.grid, "warmup": tracer.constant(False)})
        return ConstantVariable.create(None)

    def reconstruct(self, codegen: Any) -> None:
        reconstruct_call(codegen, operator.getitem, self.binary, self.grid)
