"""Normalizes a traced call, once, into a `Launch` with its analysis. Knows nothing of Dynamo."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from ..analysis.accesses import Accesses, target_for
from ..analysis.first_accesses import FirstAccess
from ..analysis.op_effects import Access
from ..analysis.symbolic import Varying, covering_accesses, numeric_constexprs
from ..compat.triton_compiler import star_position
from ..compat.triton_language import compilable
from ..description.kernel_id import KernelId
from ..description.launch import Call, Description, Launch
from ..description.parameters import Constant, Descriptor, dtype_name
from ..errors import KernelCompilationError, TritonHopError, UnsupportedLaunchError, explained
from ..ops.distances import start_in_bytes
from ..ops.hints import hint_of
from ..runtime.batched import check_writes_are_batched, whole_batch
from ..runtime.bytecode import keys_read
from ..runtime.triton_launch import choose_device
from ..utils import events
from .async_compile import prepare_for
from .operands import Operands, constant
from .values import RUN_IT_EAGERLY, Stride, TracedNumber, TracedTensor, Tracer, example_of
from .vmap import find_strides_read

_NATIVE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)

# The most bytes that a real storage may have on either side of its fake one. A sticky build cuts those off.
CUT_FROM_STORAGES = ContextVar("cut_from_storages", default=0)


def describe_launch(tracer: Tracer, jitted: Any, call: Call) -> Launch:
    """The Launch for `jitted.run(*call.args, **call.kwargs)`.

    Raises UnsupportedLaunchError if no graph can hold it.
    """
    kernel = read_kernel(tracer, jitted)
    grid, call = split_off_grid(tracer, call)
    bind(kernel, call)
    launch = _normalize(kernel, trace_grid(tracer, kernel, grid, call), call.map(tracer.read), tracer)
    accesses = analyze_launches(launch, [launch])
    return finish_launch(_with_native_descriptor_types(launch, accesses), accesses)


def read_kernel(tracer: Tracer, jitted: Any) -> Any:
    """The jitted function behind a tracer's value. Refuses one that has pre-run hooks."""
    if tracer.items(tracer.attribute(jitted, "pre_run_hooks")):
        raise UnsupportedLaunchError(explained("The kernel has pre-run hooks.", RUN_IT_EAGERLY))
    return tracer.read(jitted)


def split_off_grid(tracer: Tracer, call: Call) -> tuple[Any, Call]:
    """The `grid` of a call of `run`, and the call without `grid` and `warmup`."""
    kwargs = dict(call.kwargs)
    grid, warmup = kwargs.pop("grid", None), kwargs.pop("warmup", None)
    if grid is None or warmup is None or tracer.read(warmup):
        raise UnsupportedLaunchError(explained("The call is not a launch with a grid.", "Warm kernels up in eager."))
    return grid, Call(call.args, kwargs)


def bind(kernel: Any, call: Call) -> dict[str, Any]:
    """The arguments that were passed, by parameter name."""
    function = compilable(kernel)
    kwargs = {name: value for name, value in call.kwargs.items() if name in function.arg_names}
    try:
        return function.signature.bind(*call.args, **kwargs).arguments
    except TypeError as error:
        cause = f"Wrong arguments for `{function.__name__}`: {_get_eager_error(function, call) or error}."
        raise KernelCompilationError(explained(cause, "Match the kernel's signature.")) from error


def _get_eager_error(function: Any, call: Call) -> TypeError | None:
    """The error that Python itself gives for arguments that are known not to fit. The body does not run."""
    try:
        function.fn(*call.args, **{name: None for name in call.kwargs if name in function.arg_names})
    except TypeError as error:
        return error
    return None


def call_with_arguments(tracer: Tracer, function: Any, traced: Mapping[str, Any], constants: Mapping[str, Any]) -> Any:
    """Calls a grid function or a heuristic with its dict, of which only the part that it can read is built."""
    wanted = keys_read(tracer.code(function))
    built = {name: tracer.constant(each) for name, each in constants.items() if wanted is None or name in wanted}
    arguments = {name: each for name, each in traced.items() if wanted is None or name in wanted}
    return tracer.call(function, {**built, **arguments})


def trace_grid(
    tracer: Tracer, kernel: Any, grid: Any, call: Call, config: Mapping[str, Any] | None = None
) -> list[Any]:
    """The three sizes of a grid that is a sequence or a function. `config` has the autotuner's values."""
    if tracer.items(grid) is None:
        grid = _call_grid(tracer, compilable(kernel), grid, call, config or {})
    sizes = tracer.read(grid)
    if not tracer.may_break and isinstance(sizes, tuple | list) and any(map(_is_size_in_tensor, sizes)):
        sizes = tracer.read(tracer.call(tracer.constant(_read_sizes), {"grid": grid}))
    if not (isinstance(sizes, tuple | list) and 1 <= len(sizes) <= 3 and all(map(_is_size, sizes))):
        remedy = "Give one to three integers; a tensor that holds one needs `fullgraph=True`."
        raise UnsupportedLaunchError(explained("The grid is not a sequence of integers.", remedy))
    return [*sizes, 1, 1][:3]


def _call_grid(tracer: Tracer, function: Any, grid: Any, call: Call, config: Mapping[str, Any]) -> Any:
    """A grid function is given the kernel's parameters, with their defaults, and no launch option."""
    names, star = function.arg_names, star_position(function)
    defaults = {each.name: each.default for each in function.params if each.has_default}
    passed = dict(zip(names, call.args[:star], strict=False)) | call.kwargs
    if star is not None:
        passed[names[star]] = tracer.constant(call.args[star:])
    return call_with_arguments(tracer, grid, _only(names, passed), _only(names, {**defaults, **config}))


def _only(names: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def is_index(tensor: torch.Tensor) -> bool:
    """Whether Python takes it for an integer, as Triton's launcher does in a grid."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    return is_integer and all(statically_known_true(each == 1) for each in tensor.shape)


def _is_size_in_tensor(size: Any) -> bool:
    return isinstance(size, TracedTensor) and size.dtype is size.example.dtype and is_index(size.example)


def _read_sizes(arguments: Mapping[str, Any]) -> list[Any]:
    return [each.item() if isinstance(each, torch.Tensor) else each for each in arguments["grid"]]


def _is_size(size: Any) -> bool:
    return isinstance(size.example if isinstance(size, TracedNumber) else size, int | torch.SymInt)


def _normalize(kernel: Any, grid: list[Any], call: Call, tracer: Tracer) -> Launch:
    passed, operands, star = bind(kernel, call), Operands(tracer.may_break), star_position(kernel)
    starred = star is not None and len(call.args) > star
    positional = star + 1 if star is not None and starred else len(call.args)
    parameters = {}
    for each in compilable(kernel).params:
        if each.num == star and not starred:
            continue
        add = operands.add_constexpr if each.is_constexpr else operands.add
        parameter = add(each.name, passed.get(each.name, each.default))
        if each.name in passed or not isinstance(parameter, Constant):
            parameters[each.name] = parameter
    options = {name: constant(name, value).value for name, value in call.kwargs.items() if name not in passed}
    description = Description(
        KernelId.of(kernel), parameters, positional, options, own_scratch=tracer.own_scratch, starred=starred
    )
    return operands.launch(description, grid)


def analyze_launches(call: Launch, launches: Iterable[Launch]) -> Accesses:
    """The accesses of all of `launches`, which are what `call` may come to under its configs."""
    description = call.description
    device = choose_device(call.operands[name].example.device for name in description.tensors)
    prepare_for(device)
    try:
        return covering_accesses((each.map(example_value) for each in launches), target_for(device))
    except TritonHopError:
        raise
    except Exception as error:  # Triton's front end raises many types
        causes = "\n".join(f"{type(each).__name__}: {each}" for each in _with_causes(error))
        cause = f"Triton cannot compile `{description.kernel.short_name}` with these arguments:\n{causes}"
        raise KernelCompilationError(explained(cause, "Fix the kernel or its arguments.")) from error


def finish_launch(
    launch: Launch, accesses: Accesses, also_writes: Iterable[str] = (), untracked: bool = False
) -> Launch:
    """The launch as it enters the graph: with what the analysis found, and with proxies for values."""

    def in_order(names: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in launch.description.tensors if name in names)

    examples = {name: launch.operands[name].example for name in launch.description.tensors}
    # Its check of a constexpr is like an assertion: it must run even if the writes that are known are dead.
    is_checked = bool(numeric_constexprs(launch.map(example_value)))
    untracked = _reaches_another_storage(launch, accesses) or untracked
    description = dataclasses.replace(
        launch.description,
        writes=in_order({*accesses.operands(Access.WRITE), *also_writes}),
        waits=in_order(accesses.operands(Access.WAIT)),
        signals=in_order(accesses.operands(Access.SIGNAL)),
        indexed=in_order({*accesses.operands(Access.INDEX), *_find_far_offsets(launch, accesses)}),
        reports=accesses.reports or is_checked,
        untracked=untracked or accesses.untracked,
        untracked_reads_only=not untracked and accesses.untracked_reads_only,
        strides_read=find_strides_read(launch, examples),
    )
    _check_meta_is_alone(launch, description.writes)
    check_writes_are_batched(description.kernel.short_name, examples, description.writes)
    if events.is_listening():
        description = description.with_new_call_id()
    in_graph = dataclasses.replace(launch, description=description).map(lambda value: getattr(value, "proxy", value))
    events.emit(events.LaunchTraced(in_graph, accesses))
    return in_graph


def _check_meta_is_alone(launch: Launch, writes: Iterable[str]) -> None:
    """A graph skips a launch whose device is meta, and makes any other. Eager goes by what the kernel accesses."""
    devices = {name: launch.operands[name].example.device for name in launch.description.tensors}
    deciding = (choose_device(devices.values()), *(devices[name] for name in writes))
    if any(each.type == "meta" for each in devices.values()) and any(each.type != "meta" for each in deciding):
        raise UnsupportedLaunchError(explained("The launch has both meta tensors and real ones.", RUN_IT_EAGERLY))


def _find_far_offsets(launch: Launch, accesses: Accesses) -> Iterator[str]:
    """The tensors to whose address the kernel adds a number that may be the distance to another tensor."""
    examples = {name: getattr(each, "example", each) for name, each in launch.operands.items()}
    sizes = free_symbols([examples[name] for name in launch.description.tensors])
    for tensor, number in accesses.offsets:
        value = examples.get(number)  # a config's own numbers are absent
        if not isinstance(value, int | torch.SymInt):
            continue
        is_within = 0 <= hint_of(value, unknown=0) < hint_of(examples[tensor].numel(), unknown=1)
        if not is_within or not free_symbols(value) <= sizes:
            yield tensor


def _reaches_another_storage(launch: Launch, accesses: Accesses) -> bool:
    """Such a launch is treated as one that follows an address. That keeps inputs where they are, but not weights."""
    names = sorted({each.operand for each in accesses.first if _leaves_its_storage(launch, each)})
    if names and (torch.compiler.is_exporting() or (inductor_config.freezing and not torch.is_grad_enabled())):
        cause = f"The kernel steps out of the storage of `{names[0]}`, and export and freezing may move tensors apart."
        raise UnsupportedLaunchError(explained(cause, "Pass the kernel the tensor that it accesses."))
    return bool(names)


def _leaves_its_storage(launch: Launch, access: FirstAccess) -> bool:
    tensor = launch.operands[access.operand]
    start = hint_of(start_in_bytes(tensor.example) + example_of(tensor.offset) + access.offset[0])
    size = hint_of(whole_batch(tensor.example).untyped_storage().nbytes())
    cut = CUT_FROM_STORAGES.get()
    return bool(size) and start is not None and not -cut <= start < size + cut


def _with_causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_with_causes(error.__cause__)]


def example_value(value: Any) -> Any:
    """A traced number as the analysis takes it: a float, or a `Varying`. Any other value stays."""
    if not isinstance(value, TracedNumber):
        return int(value) if isinstance(value, Stride) else value
    example = hint_of(value.example, unknown=2)
    if isinstance(example, float):
        return example
    return Varying(example, None if hint_of(value.example) is None else value.example)


def _with_native_descriptor_types(launch: Launch, accesses: Accesses) -> Launch:
    """Give Triton 3.2 descriptors their tensors' dtypes, if the kernel then only loses its bitcasts.

    A bitcast sends the operands of `tl.dot` through registers.
    """
    bases = {name: launch.operands[name] for name in launch.descriptors if name in launch.description.parameters}
    native = {name: Descriptor(dtype_name(base.example.dtype)) for name, base in bases.items() if _can_retype(base)}
    if not native:
        return launch
    description = dataclasses.replace(launch.description, parameters={**launch.description.parameters, **native})
    retyped = dataclasses.replace(launch, description=description)
    try:
        same = _without_bitcasts(analyze_launches(retyped, [retyped])) == _without_bitcasts(accesses)
    except KernelCompilationError:
        same = False
    return retyped if same else launch


def _can_retype(base: TracedTensor) -> bool:
    dtype = base.example.dtype
    return base.untyped and dtype in _NATIVE_FLOATS and dtype.itemsize == base.dtype.itemsize


def _without_bitcasts(accesses: Accesses) -> list[str]:
    return [name for name in accesses.operations if name != "tt.bitcast"]
