"""Normalizes a traced call, once, into a `Launch` with its analysis. Knows nothing of Dynamo."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..analysis.accesses import Accesses, target_for
from ..analysis.launches import launch_accesses
from ..analysis.operations import Access
from ..compat.triton_language import compilable
from ..description import constants
from ..description.identity import KernelId
from ..description.launch import (
    Call,
    Constant,
    Description,
    Descriptor,
    Group,
    Launch,
    Parameter,
    Pointer,
    Scalar,
    dtype_name,
    item_name,
)
from ..errors import KernelCompilationError, TritonHopError, UnsupportedLaunchError, explained
from ..runtime.direct import choose_device
from .values import TracedDescriptor, TracedNumber, TracedTensor, specialized

RUN_IT_EAGERLY = "Allow a graph break here, and the launch runs as it does in eager."

_NATIVE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)


def describe_launch(kernel: Any, grid: Any, call: Call) -> Launch:
    """The result holds proxies. Raises UnsupportedLaunchError for a launch that no graph can hold."""
    launch = _normalize(kernel, grid, call)
    accesses = _analyze(launch)
    launch = _with_native_descriptor_types(launch, accesses)
    writes = tuple(name for name in launch.description.tensors if name in accesses.operands(Access.WRITE))
    description = dataclasses.replace(
        launch.description, writes=writes, reports=accesses.reports, untracked=accesses.untracked
    )
    return dataclasses.replace(launch, description=description).map(lambda value: getattr(value, "proxy", value))


def bind(kernel: Any, call: Call) -> dict[str, Any]:
    """The arguments that were passed, by parameter name."""
    function = compilable(kernel)
    kwargs = {name: value for name, value in call.kwargs.items() if name in function.arg_names}
    try:
        return function.signature.bind(*call.args, **kwargs).arguments
    except TypeError as error:
        cause = f"Wrong arguments for `{function.__name__}`: {error}."
        raise KernelCompilationError(explained(cause, "Match the kernel's signature.")) from error


def _normalize(kernel: Any, grid: Any, call: Call) -> Launch:
    passed, operands = bind(kernel, call), _Operands()
    parameters = {}
    for each in compilable(kernel).params:
        if each._param.kind is inspect.Parameter.VAR_POSITIONAL:
            raise UnsupportedLaunchError(explained(f"The kernel takes `*{each.name}`.", "Pass a tuple."))
        parameter = (_constant if each.is_constexpr else operands.add)(each.name, passed.get(each.name, each.default))
        if each.name in passed or not isinstance(parameter, Constant):
            parameters[each.name] = parameter
    options = {name: _constant(name, value).value for name, value in call.kwargs.items() if name not in passed}
    description = Description(KernelId.of(kernel), parameters, len(call.args), options)
    if not description.tensors:
        raise UnsupportedLaunchError(explained("The launch has no tensor argument, and so no device.", RUN_IT_EAGERLY))
    return Launch(description, _grid(grid), operands.values, operands.descriptors)


class _Operands:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.descriptors: dict[str, dict[str, Any]] = {}

    def add(self, name: str, value: Any) -> Parameter:
        if isinstance(value, TracedDescriptor):
            self.values[name], self.descriptors[name] = value.base, descriptor_fields(value)
            return Descriptor(dtype_name(value.base.dtype))
        if isinstance(value, TracedTensor):
            self.values[name] = value
            return Pointer(dtype_name(value.dtype))
        if isinstance(value, tuple):
            items = tuple(self.add(item_name(name, index), item) for index, item in enumerate(value))
            return Group(items, getattr(value, "_fields", None))
        if isinstance(value, TracedNumber) and isinstance(value.example, torch.SymBool):
            value = specialized(value)
        if isinstance(value, TracedNumber) or type(value) in (bool, int, float):
            self.values[name] = value
            return Scalar()
        return _constant(name, value)


def descriptor_fields(descriptor: TracedDescriptor) -> dict[str, Any]:
    """Only the shape and the strides may stay symbolic; the rest is compiled into the kernel.

    Flags that are off are left out, so that a graph does not depend on which flags this Triton has.
    """
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in descriptor.fields.items()}
    fixed = {name: value if name in ("shape", "strides") else specialized(value) for name, value in fields.items()}
    return {name: value for name, value in fixed.items() if value is not False}


def _constant(name: str, value: Any) -> Constant:
    value = specialized(value)
    try:
        constants.encode(value)
    except TypeError as error:
        remedy = "Pass a number, string, dtype, jitted function or a tuple of those."
        raise UnsupportedLaunchError(explained(f"Argument `{name}`: {error}.", remedy)) from None
    return Constant(value)


def _grid(grid: Any) -> list[Any]:
    def is_size(size: Any) -> bool:
        return isinstance(size.example if isinstance(size, TracedNumber) else size, int | torch.SymInt)

    if not (isinstance(grid, tuple | list) and 1 <= len(grid) <= 3 and all(map(is_size, grid))):
        remedy = "Give one to three integers; for a tensor, use `.item()`."
        raise UnsupportedLaunchError(explained("The grid is not a sequence of integers.", remedy))
    return [*grid, 1, 1][:3]


def _analyze(launch: Launch) -> Accesses:
    description = launch.description
    device = choose_device(launch.operands[name].example.device for name in description.tensors)
    symbolic = [name for name, value in launch.operands.items() if _is_traced(value, torch.SymInt)]
    try:
        return launch_accesses(launch.map(_example), symbolic, target_for(device))
    except TritonHopError:
        raise
    except Exception as error:  # Triton's front end raises many types
        causes = "\n".join(f"{type(each).__name__}: {each}" for each in _chain(error, lambda e: e.__cause__))
        cause = f"Triton cannot compile `{description.kernel.short_name}` with these arguments:\n{causes}"
        raise KernelCompilationError(explained(cause, "Mend the kernel or its arguments.")) from error


def _chain(first: Any, following: Callable[[Any], Any]) -> list[Any]:
    return [] if first is None else [first, *_chain(following(first), following)]


def _is_traced(value: Any, kind: type) -> bool:
    return isinstance(value, TracedNumber) and isinstance(value.example, kind)


def _example(value: Any) -> Any:
    if not isinstance(value, TracedNumber):
        return value
    node = value.example.node
    return node.pytype(2 if node.hint is None else node.hint)


def _with_native_descriptor_types(launch: Launch, accesses: Accesses) -> Launch:
    """Give Triton 3.2 descriptors their tensors' dtypes, if the kernel then only loses its bitcasts.

    A bitcast sends the operands of `tl.dot` through registers.
    """
    native = {
        name: Descriptor(dtype_name(base.example.dtype))
        for name in launch.descriptors.keys() & launch.description.parameters.keys()
        if (base := launch.operands[name]).untyped
        and base.example.dtype in _NATIVE_FLOATS
        and base.example.dtype.itemsize == base.dtype.itemsize
    }
    if not native:
        return launch
    description = dataclasses.replace(launch.description, parameters={**launch.description.parameters, **native})
    retyped = dataclasses.replace(launch, description=description)
    try:
        same = _without_bitcasts(_analyze(retyped)) == _without_bitcasts(accesses)
    except KernelCompilationError:
        same = False
    return retyped if same else launch


def _without_bitcasts(accesses: Accesses) -> list[str]:
    return [name for name in accesses.operations if name != "tt.bitcast"]
