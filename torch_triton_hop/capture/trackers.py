"""One tracker for each link of `t.data_ptr() -> create descriptor -> kernel[grid](descriptor)`.

They only mark their values. Dynamo's usual handling of functions and objects does the rest, so that attribute
writes, guards and reconstruction at a graph break work as they do for any other Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedObjectVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables import tensor as tensor_variables
from triton.runtime.jit import KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from ..legacy_tma import create_1d_tma_descriptor, create_2d_tma_descriptor
from .addresses import TensorAddress

DESCRIPTOR_FACTORIES = (TensorDescriptor.from_tensor, create_1d_tma_descriptor, create_2d_tma_descriptor)


class DataPtrVariable(tensor_variables.DataPtrVariable):
    """The address of `from_tensor`."""

    in_descriptor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The log outlives the restart with which Dynamo goes back to place a graph break.
        InstructionTranslator.current_tx().speculation_log.takes_addresses = True

    @classmethod
    def create(cls, *args: Any, **kwargs: Any) -> "DataPtrVariable":
        return cls(*args, **kwargs)

    def python_type(self) -> type:
        return int

    def reconstruct(self, codegen: Any) -> None:
        if not (self.in_descriptor or codegen.tx.output.compile_subgraph_reason.graph_break):
            super().reconstruct(codegen)  # the function is returning it, and the caller expects a plain int
            return
        codegen.add_push_null(lambda: codegen.load_import_from(TensorAddress.__module__, TensorAddress.__name__))
        codegen(self.from_tensor)
        codegen.call_function(1, False)


class CreateTMADescriptorVariable(UserFunctionVariable):
    """One of DESCRIPTOR_FACTORIES."""

    def call_function(
        self, tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
    ) -> VariableTracker:
        for argument in (*args[:1], *([kwargs["ptr"]] if "ptr" in kwargs else [])):
            if isinstance(argument.realize(), DataPtrVariable):
                argument.realize().in_descriptor = True  # wherever the descriptor goes, its tensor goes too
        return super().call_function(tx, args, kwargs)


class TMADescriptorVariable(UserDefinedObjectVariable):
    """A TensorDescriptor, made in the traced code or passed into it."""


class KernelVariable(UserDefinedObjectVariable):
    """A jitted function, or an autotuner or heuristics around one."""


def tracking_inputs(original_wrap: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    """For values that come from outside the traced code."""

    def wrap(builder: Any, value: Any) -> VariableTracker:
        if issubclass(type(value), KernelInterface):
            builder.install_guards(GuardBuilder.ID_MATCH)
            return KernelVariable(value, source=builder.source)
        if issubclass(type(value), TensorDescriptor):
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            descriptor = TMADescriptorVariable(value, source=builder.source)
            return builder.tx.output.side_effects.track_object_existing(value, descriptor)
        if any(value is factory for factory in DESCRIPTOR_FACTORIES):
            builder.install_guards(GuardBuilder.CLOSURE_MATCH)
            return CreateTMADescriptorVariable(value, source=builder.source)
        if type(value) is TensorAddress and value.tensor is not None:
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            tensor = VariableTracker.build(builder.tx, value.tensor, AttrSource(builder.source, "tensor"))
            return DataPtrVariable(tensor.realize(), source=builder.source)
        return original_wrap(builder, value)

    return wrap


def tracking_new_objects(original_get_variable_cls: Callable[..., type]) -> Callable[..., type]:
    """For objects that the traced code constructs."""

    def get_variable_cls(side_effects: Any, user_cls: type) -> type:
        if issubclass(user_cls, TensorDescriptor):
            return TMADescriptorVariable
        return original_get_variable_cls(side_effects, user_cls)

    return get_variable_cls


def tracking_addresses(original_class: type) -> type:
    """For `Tensor.data_ptr()`."""
    return DataPtrVariable


def keeping_locals(original_live_variables: Callable[..., set[str]]) -> Callable[..., set[str]]:
    """At a graph break Dynamo frees the locals that are not named again, though an address may still lead to one."""

    def livevars_analysis(instructions: Any, instruction: Any) -> set[str]:
        live, tx = original_live_variables(instructions, instruction), InstructionTranslator.current_tx()
        is_break = instructions is tx.instructions and not tx.current_instruction.opname.startswith("RETURN")
        if is_break and getattr(tx.speculation_log, "takes_addresses", False):
            return {*live, *(name for name in tx.symbolic_locals if not name.startswith("__"))}  # those are Dynamo's
        return live

    return livevars_analysis


def seeing_hidden_tensors(original_has_tensor: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Dynamo skips a frame in which it sees no tensor, as when all of them are behind descriptors."""

    def has_tensor_in_frame(frame: Any) -> bool:
        return original_has_tensor(frame) or any(_hides_tensor(value, depth=3) for value in frame.f_locals.values())

    return has_tensor_in_frame


def _hides_tensor(value: Any, depth: int) -> bool:
    if depth and issubclass(type(value), list | tuple | dict):  # the limit ends cycles
        return any(_hides_tensor(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return issubclass(type(value), TensorAddress | TensorDescriptor)
