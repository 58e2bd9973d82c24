"""What Dynamo does in place of inlining the few Triton functions that it cannot trace."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, VariableTracker
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_or_false
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from ..compat.dynamo import break_graph, get_attribute, get_items, type_of
from ..compat.triton_language import compilable
from ..description.launch import Call
from ..errors import InvalidDescriptorError, UnsupportedLaunchError, explained
from ..ops.definitions import mutation, op_values
from .describe import RUN_IT_EAGERLY, bind, describe_launch, descriptor_fields
from .reading import read
from .stale_values import forget_written_values
from .trackers import KernelVariable
from .values import TracedNumber

Handler = Callable[..., VariableTracker]


def intercepting_calls(original_inline: Handler) -> Handler:
    handlers: dict[types.CodeType, Handler] = {
        JITFunction.run.__code__: _launch,
        InterpretedFunction.run.__code__: _launch,
        Autotuner.run.__code__: _launch_autotuned,
        TensorDescriptor.__post_init__.__code__: _check_descriptor,
        torch.library.wrap_triton.__code__: _unwrapped,
    }

    def inline(tx: Any, function: Any, args: Sequence[Any], kwargs: Any, *rest: Any, **options: Any) -> VariableTracker:
        handler = handlers.get(function.get_code())
        if handler is None:
            return original_inline(tx, function, args, kwargs, *rest, **options)
        try:
            return handler(tx, *args, **kwargs)
        except UnsupportedLaunchError as error:
            break_graph(error)

    return inline


def _launch(
    tx: Any, variable: VariableTracker, /, *args: VariableTracker, **kwargs: VariableTracker
) -> VariableTracker:
    kernel = read(tx, variable)
    grid, warmup = kwargs.pop("grid", None), kwargs.pop("warmup", None)
    if grid is None or warmup is None or read(tx, warmup):
        raise UnsupportedLaunchError(explained("The call is not a launch with a grid.", "Warm kernels up in eager."))
    if get_items(tx, get_attribute(tx, variable, "pre_run_hooks")):
        raise UnsupportedLaunchError(explained("The kernel has pre-run hooks.", RUN_IT_EAGERLY))
    if not issubclass(type_of(grid.realize()), tuple | list):
        grid = grid.call_function(tx, [_grid_argument(tx, kernel, Call(args, kwargs))], {})
    call = Call(tuple(read(tx, each) for each in args), {name: read(tx, each) for name, each in kwargs.items()})
    launch = describe_launch(kernel, read(tx, grid), call)
    tx.output.create_proxy("call_function", mutation, (launch.description.to_text(),), op_values(launch))
    forget_written_values(tx, launch)
    return ConstantVariable.create(None)


def _grid_argument(tx: Any, kernel: Any, call: Call) -> VariableTracker:
    """The dict that a grid function is given: every parameter by name."""

    def default(value: Any) -> Any:
        return KernelVariable(value) if isinstance(value, KernelInterface) else value

    passed, parameters = bind(kernel, call), compilable(kernel).params
    by_name = {each.name: passed[each.name] if each.name in passed else default(each.default) for each in parameters}
    return VariableTracker.build(tx, by_name)


def _launch_autotuned(tx: Any, tuner: VariableTracker, /, *args: Any, **kwargs: Any) -> VariableTracker:
    if len(get_items(tx, get_attribute(tx, tuner, "configs"))) > 1:
        cause = "Autotuning over several configs cannot be put in a graph."
        raise UnsupportedLaunchError(explained(cause, f"Keep one config. Or: {RUN_IT_EAGERLY}"))
    return UserFunctionVariable(_run_only_config).call_function(tx, [tuner, *args], kwargs)


def _run_only_config(_tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo inlines this."""
    config = _tuner.configs[0]
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(_tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})
    _tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _unwrapped(tx: Any, triton_kernel: VariableTracker) -> VariableTracker:
    """`wrap_triton` makes a launch visible to PyTorch's own capture. We see it anyway."""
    return triton_kernel


def _check_descriptor(tx: Any, variable: VariableTracker) -> VariableTracker:
    """Run Triton's own checks on symbolic sizes, which turns them into guards."""
    descriptor = read(tx, variable)
    tensor = descriptor.base.example
    stand_in = object.__new__(TensorDescriptor)
    vars(stand_in).update({name: _symbolic(value) for name, value in descriptor_fields(descriptor).items()})
    with tx.fake_mode:  # Triton asks no fake tensor for its address
        dtype = descriptor.base.dtype
        stand_in.base = tensor.new_empty(0, dtype=dtype if isinstance(dtype, torch.dtype) else None)
    try:
        if guard_or_false(tensor.storage_offset() * tensor.element_size() % 16 != 0):
            raise ValueError("base must be 16-byte aligned")
        stand_in.__post_init__()
    except GuardOnDataDependentSymNode:
        pass  # the launch checks again, when the sizes are known
    except (AssertionError, TypeError, ValueError) as error:
        remedy = "Change the tensor's layout or the descriptor's arguments; eager Triton refuses it too."
        raise InvalidDescriptorError(explained(f"Invalid TMA descriptor: {error}.", remedy)) from error
    return ConstantVariable.create(None)


def _symbolic(value: Any) -> Any:
    if isinstance(value, list):
        return [_symbolic(item) for item in value]
    return value.example if isinstance(value, TracedNumber) else value
