"""One tracker for each link of `t.data_ptr() -> create descriptor -> kernel[grid](descriptor)`.

They only mark their values. Dynamo's usual handling of functions and objects does the rest, so that attribute
writes, guards and reconstruction at a graph break work as they do for any other Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables import tensor as tensor_variables
from triton.runtime.jit import KernelInterface

from ...compat.dynamo import UnknownInteger, before_attribute_reads, break_graph, reconstruct_call
from ...compat.triton_descriptors import DESCRIPTOR_TYPES
from ...legacy_tma import create_1d_tma_descriptor, create_2d_tma_descriptor
from ...runtime.subclasses import NullAddress, is_wrapper, wrapper_error
from ...runtime.tuning import field_as_tuned
from ..addresses import TensorAddress, plain_address
from ..guards.saved import guard_kernel_content
from ..marked_numbers import is_marked
from ..tuning.state import read_tuning_result
from .live_locals import kept_at_break
from .restart import restart
from .scope import current_translator, enter_scope, is_in_scope

DESCRIPTOR_FACTORIES = (
    *(each.from_tensor for each in DESCRIPTOR_TYPES.values()),
    create_1d_tma_descriptor,
    create_2d_tma_descriptor,
)
_RETRIED = "triton_hop_retried_addresses"
_DESCRIPTORS = tuple(DESCRIPTOR_TYPES.values())


class DataPtrVariable(UnknownInteger, tensor_variables.DataPtrVariable):
    """The address of `from_tensor`, plus `offset` bytes. data_ptr.py computes with it."""

    in_descriptor = False

    def __init__(self, *args: Any, offset: VariableTracker | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.offset = ConstantVariable.create(0) if offset is None else offset
        _note_address()

    def python_type(self) -> type:
        return int

    def reconstruct(self, codegen: Any) -> None:
        # If the function is returning it, the caller expects a plain int.
        keeps_tensor = self.in_descriptor or codegen.tx.output.compile_subgraph_reason.graph_break
        reconstruct_call(codegen, TensorAddress if keeps_tensor else plain_address, self.from_tensor, self.offset)


def takes_addresses(tx: Any) -> bool:
    """Whether the function that is being compiled has called `data_ptr()`."""
    return getattr(tx.speculation_log, "takes_addresses", False)


def refuse_untraced_wrapper(variable: VariableTracker) -> None:
    """Breaks the graph for a wrapper tensor without `__tensor_flatten__`, which Dynamo holds as a plain object."""
    value = variable.realize().value if isinstance(variable.realize(), UserDefinedObjectVariable) else None
    if isinstance(value, torch.Tensor) and is_wrapper(value):
        break_graph(wrapper_error(type(value)))


class CreateTMADescriptorVariable(UserFunctionVariable):
    """One of DESCRIPTOR_FACTORIES."""

    def call_function(
        self, tx: Any, args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
    ) -> VariableTracker:
        argument = args[0] if args else kwargs.get("ptr")
        if argument is not None:
            refuse_untraced_wrapper(argument)
            if isinstance(argument.realize(), DataPtrVariable):
                argument.realize().in_descriptor = True  # wherever the descriptor goes, its tensor goes too
        return super().call_function(tx, args, kwargs)


class TMADescriptorVariable(UserDefinedObjectVariable):
    """A TensorDescriptor, made in the traced code or passed into it."""


class DeferredFieldVariable(VariableTracker):
    """A field of a descriptor that autotuning will set. Any use breaks the graph, and then it is known."""

    def __init__(self, example: Any, place: tuple[str, str, str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.example, self.place = example, place

    def reconstruct(self, codegen: Any) -> None:
        reconstruct_call(codegen, field_as_tuned, *map(ConstantVariable.create, self.place))


class KernelVariable(UserDefinedObjectVariable):
    """A jitted function, or an autotuner or heuristics around one."""


before_attribute_reads(KernelVariable, read_tuning_result)


def patch_variable_builder(original_wrap: Callable[..., VariableTracker]) -> Callable[..., VariableTracker]:
    """Gives our trackers to the kernels, descriptors and addresses that come from outside the traced code."""

    def wrap(builder: Any, value: Any) -> VariableTracker:
        if issubclass(type(value), KernelInterface):
            enter_scope(builder.tx)
            builder.install_guards(GuardBuilder.ID_MATCH)
            guard_kernel_content(builder.tx.output, builder.source, value)
            builder.tx.speculation_log.names_kernels = True  # so a call that breaks the graph may be a launch
            kernel = KernelVariable(value, source=builder.source)
            return builder.tx.output.side_effects.track_object_existing(value, kernel)
        if type(value).__module__ == "triton_hop_launcher":  # in a `kernel[grid]` that `fast_launch` has made
            builder.install_guards(GuardBuilder.ID_MATCH)
            return VariableTracker.build(builder.tx, value.traced, AttrSource(builder.source, "traced")).realize()
        if value is triton.set_allocator:  # calls.py takes it from here
            return UserFunctionVariable(value, source=builder.source)
        if issubclass(type(value), _DESCRIPTORS):
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            descriptor = TMADescriptorVariable(value, source=builder.source)
            return builder.tx.output.side_effects.track_object_existing(value, descriptor)
        if any(value is factory for factory in DESCRIPTOR_FACTORIES):
            enter_scope(builder.tx)
            builder.install_guards(GuardBuilder.CLOSURE_MATCH)
            return CreateTMADescriptorVariable(value, source=builder.source)
        if type(value) is NullAddress:
            break_graph(wrapper_error(value.kind))
        if type(value) is TensorAddress and value.tensor is not None:
            enter_scope(builder.tx)
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            tensor = VariableTracker.build(builder.tx, value.tensor, AttrSource(builder.source, "tensor"))
            offset = VariableTracker.build(builder.tx, value.offset, AttrSource(builder.source, "offset"))
            return DataPtrVariable(tensor.realize(), offset=offset.realize(), source=builder.source)
        if is_marked(value):  # from a vmap that runs in eager
            builder.install_guards(GuardBuilder.TYPE_MATCH)
            return VariableTracker.build(builder.tx, value.unmarked, AttrSource(builder.source, "unmarked")).realize()
        return original_wrap(builder, value)

    return wrap


def patch_variable_class(original_get_variable_cls: Callable[..., type]) -> Callable[..., type]:
    """Gives our tracker to the descriptors that the traced code constructs."""

    def get_variable_cls(side_effects: Any, user_cls: type) -> type:
        if issubclass(user_cls, _DESCRIPTORS):
            return TMADescriptorVariable
        return original_get_variable_cls(side_effects, user_cls)

    return get_variable_cls


def patch_data_ptr_variable(original_class: type) -> type:
    """Gives our tracker to the result of `Tensor.data_ptr()`, in a function that has to do with Triton."""

    class ChoosingClass(type):
        def __instancecheck__(cls, variable: Any) -> bool:
            return isinstance(variable, original_class)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            _note_address()  # also for a kernel after a graph break that no name leads to
            is_ours = is_in_scope() or _RETRIED in vars(InstructionTranslator.current_tx().speculation_log)
            return (DataPtrVariable if is_ours else original_class)(*args, **kwargs)

        create = __call__

    return ChoosingClass("DataPtrVariable", (), {})


def patch_translator_run(original_run: Callable[[Any], None]) -> Callable[[Any], None]:
    """Where no graph break is allowed and PyTorch's own tracker fails, as it does for almost any use."""

    def run(tx: Any) -> None:
        try:
            original_run(tx)
        except (Unsupported, NotImplementedError):
            log = vars(tx.speculation_log)
            if not (takes_addresses(tx) and tx.one_graph) or _RETRIED in log or is_in_scope():
                raise
            log[_RETRIED] = True
            restart(tx, "PyTorch cannot trace this use of data_ptr()")

    return run


def _note_address() -> None:
    """The log outlives the restart with which Dynamo goes back to place a graph break."""
    InstructionTranslator.current_tx().speculation_log.takes_addresses = True


def patch_prune_locals(original_prune: Callable[[Any], None]) -> Callable[[Any], None]:
    """Spares the locals that an address may lead to. live_locals.py says which they are."""

    def prune_dead_locals(tx: Any) -> None:
        root, values = tx.output.root_tx, dict(tx.symbolic_locals)
        original_prune(tx)
        if not root.current_instruction.opname.startswith("RETURN"):
            tx.triton_hop_kept = kept_at_break(tx, values, set(tx.symbolic_locals), takes_addresses(root))
            tx.symbolic_locals.update(tx.triton_hop_kept)

    return prune_dead_locals


def patch_livevars(original_live_variables: Callable[..., set[str]]) -> Callable[..., set[str]]:
    """Dynamo prunes the innermost function's locals once more, for the instruction after the break."""

    def livevars_analysis(instructions: Any, instruction: Any) -> set[str]:
        output = getattr(current_translator(), "output", None)
        kept = getattr(output.current_tx, "triton_hop_kept", ()) if output is not None else ()
        return original_live_variables(instructions, instruction).union(kept)

    return livevars_analysis


def patch_has_tensor_in_frame(original_has_tensor: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Has Dynamo compile a frame whose tensors are all behind descriptors or addresses, which it would skip."""

    def has_tensor_in_frame(frame: Any) -> bool:
        return original_has_tensor(frame) or any(_hides_tensor(value, depth=3) for value in frame.f_locals.values())

    return has_tensor_in_frame


def _hides_tensor(value: Any, depth: int) -> bool:
    if depth and issubclass(type(value), list | tuple | dict):  # the limit ends cycles
        return any(_hides_tensor(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return issubclass(type(value), (TensorAddress, *_DESCRIPTORS))
