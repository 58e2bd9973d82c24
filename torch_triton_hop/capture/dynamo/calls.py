"""What Dynamo does in place of inlining the few Triton functions that it cannot trace."""

import types
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, VariableTracker
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import MockTensor

from ...compat.dynamo import Handler, break_graph, function_of, type_of
from ...compat.triton_compiler import sharing_ttir
from ...compat.triton_descriptors import DESCRIPTOR_TYPES
from ...description.launch import Call
from ...errors import UnsupportedLaunchError, explained
from ...ops.hop import mutation, op_values
from ...ops.vmap.rule import check_batch
from ...runtime.subclasses import DATA_PTR_CODE
from ..async_compile import start_compiling
from ..binaries import is_warm_up
from ..descriptor_checks import check_descriptor
from ..launch import describe_launch
from ..run_wrappers import check_kernel_is_unwrapped, is_tritons_run, passes_on_to_run
from ..tuning.state import check_nothing_is_pending, count_launches, note_hook_states, note_launched
from ..tuning.variants import describe_tuned_launch, run_only_config
from ..values import RUN_IT_EAGERLY, example_in_graph
from .allocator import trace_set_allocator
from .binaries import trace_grid_of_binary, trace_init_handles, trace_warm_up, trace_wrap_dtype
from .data_branches import as_guarded_constant
from .data_ptr import is_misaligned, mark_address_distances
from .device_queries import driver_query
from .launch_result import track_result
from .restart import call_location
from .tracer import DynamoTracer
from .variables import refuse_untraced_wrapper


def patch_inline_for_triton(original_inline: Handler) -> Handler:
    handlers: dict[types.CodeType, Handler] = {
        **{each.__post_init__.__code__: _check_descriptor for each in DESCRIPTOR_TYPES.values()},
        DATA_PTR_CODE: _refuse_address,
        torch.library.wrap_triton.__code__: _unwrapped,
        MockTensor.wrap_dtype.__code__: trace_wrap_dtype,
        CompiledKernel._init_handles.__code__: trace_init_handles,
        CompiledKernel.__getitem__.__code__: trace_grid_of_binary,
        triton.set_allocator.__code__: trace_set_allocator,
    }

    def inline(tx: Any, callee: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        handler = handlers.get(callee.get_code()) or _for_run(function_of(callee)) or driver_query(callee.get_code())
        if handler is None:
            return original_inline(tx, callee, args, kwargs, *rest, **options)
        try:
            return handler(tx, *args, **kwargs)
        except UnsupportedLaunchError as error:
            break_graph(error)

    return inline


def _for_run(function: Any) -> Handler | None:
    if function is None or not (is_tritons_run(function) or passes_on_to_run(function)):
        return None
    return _run if is_tritons_run(function) else _for_run(function.__wrapped__) or _calling(function.__wrapped__)


def _calling(function: Any) -> Handler:
    return lambda tx, /, *args, **kwargs: DynamoTracer(tx).constant(function).call_function(tx, list(args), kwargs)


@sharing_ttir()
def _run(tx: Any, kernel: VariableTracker, /, *args: VariableTracker, **kwargs: VariableTracker) -> VariableTracker:
    tracer, kernel, place = DynamoTracer(tx), kernel.realize(), call_location(tx)
    check_kernel_is_unwrapped(tracer.read(kernel))
    check_nothing_is_pending(tx, tracer.read(kernel))
    options = kwargs.keys() - tracer.read(kernel).arg_names
    kwargs = {name: as_guarded_constant(tx, each) if name in options else each for name, each in kwargs.items()}
    if not issubclass(type_of(kernel), Autotuner):
        if is_warm_up(tracer, Call(args, kwargs)):
            return trace_warm_up(tx, kernel, Call(args, kwargs))
        launch = describe_launch(tracer, kernel, Call(args, kwargs))
    elif _count_configs(tracer, kernel) > 1:
        number = count_launches(tx, kernel.value) + 1
        launch, states = describe_tuned_launch(tracer, kernel, Call(args, kwargs), number)
        note_hook_states(tx, place, states)
        note_launched(tx, kernel.value, launch)
    else:
        kernel.value.best_config = kernel.value.configs[0]
        return UserFunctionVariable(run_only_config).call_function(tx, [kernel, *args], kwargs)
    check_batch(launch.map(example_in_graph))
    start_compiling(launch)
    launch = mark_address_distances(tx, launch)
    tx.output.create_proxy("call_function", mutation, (launch.description.to_text(),), op_values(launch))
    return track_result(tx, kernel, Call(args, kwargs), launch, place)


def _count_configs(tracer: DynamoTracer, tuner: VariableTracker) -> int:
    configs = tracer.attribute(tuner, "configs")
    if configs.source is None:
        cause = "The autotuner is made inside the compiled code, so it would tune on every call."
        raise UnsupportedLaunchError(explained(cause, "Apply triton.autotune outside of it."))
    return len(tracer.items(configs) or ())


def _unwrapped(tx: Any, triton_kernel: VariableTracker) -> VariableTracker:
    """`wrap_triton` makes a launch visible to PyTorch's own capture. We see it anyway."""
    return triton_kernel


def _refuse_address(tx: Any, owner: VariableTracker) -> VariableTracker:
    refuse_untraced_wrapper(owner)
    raise UnsupportedLaunchError(explained("Dynamo cannot trace this subclass of Tensor.", RUN_IT_EAGERLY))


def _check_descriptor(tx: Any, variable: VariableTracker) -> VariableTracker:
    descriptor = DynamoTracer(tx).read(variable)
    check_descriptor(descriptor, is_misaligned(tx, descriptor.base, 16))
    return ConstantVariable.create(None)
