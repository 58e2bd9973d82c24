"""What Triton's autotuner does with a call, for the code that must do the same without running it.

`Autotuner.run` looks up the call's key in its cache. For a new key it prunes the configs and benchmarks the rest. Then
it calls the chosen config's `pre_hook`, and passes the call on with that config's values as keywords.

The first half of this module works on a `Call`, and the second on a `Launch`.
"""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics

from ..compat.triton_compiler import UNFIT_CONFIG_ERRORS
from ..compat.triton_language import KERNEL_TYPES, compilable
from ..errors import NotAKernelError, explained
from ..utils.user_code import users_line
from .descriptors import make_descriptor
from .kernel_id import layers
from .launch import Call, Description, Launch, tuning_of
from .parameters import (
    Constant,
    DataPtr,
    Descriptor,
    Group,
    Operand,
    Parameter,
    Scalar,
    item_name,
    operands_in,
    parameter_name,
)
from .tuning import Tuning, derived_operand, variant_grid

# The attributes in which an autotuner leaves its results for the user to read.
RESULT_ATTRIBUTES = ("best_config", "bench_time", "configs_timings")


def lock_of(tuner: Autotuner) -> threading.RLock:
    """The autotuner's lock. It keeps the arguments of its current call, so only one thread may be in it."""
    return vars(tuner).get("_triton_hop_lock") or vars(tuner).setdefault("_triton_hop_lock", threading.RLock())


def with_grid(call: Call, grid: Any, warmup: bool = False) -> Call:
    """The call with the two keywords that `kernel[grid]` adds. Hooks, pruning and heuristics are given them too."""
    return Call(call.args, {"grid": grid, "warmup": warmup, **call.kwargs})


def with_config(call: Call, config: Config) -> Call:
    """The call that the autotuner passes on. Raises TypeError if the caller has passed what the config sets."""
    return Call(call.args, dict(**call.kwargs, **config.all_kwargs()))


def key_of(tuner: Autotuner, call: Call) -> tuple[Any, ...]:
    """The call's key in the autotuner's cache: the arguments that its `key` names, and then every dtype."""
    arguments = {name: value for name, value in call.by_name(tuner).items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in arguments.values() if hasattr(value, "dtype"))
    return *(arguments[name] for name in tuner.keys if name in arguments), *dtypes


def key_in_graph(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """An autotuner's key with a shape in place of each tensor.

    Eager tunes once for each tensor object that the key names, but a graph has no such objects.
    """
    return tuple(tuple(getattr(each, "shape", ())) if hasattr(each, "data_ptr") else each for each in key)


def prune(tuner: Autotuner, call: Call) -> Sequence[Config]:
    """The configs that the autotuner would benchmark for this call."""
    pruner = copy.copy(tuner)
    pruner.nargs = _positional(tuner, call)
    return pruner.prune_configs(call.kwargs) if len(tuner.configs) > 1 else tuner.configs


def prune_early(tuner: Autotuner, configs: list[Config], call: Call) -> list[Config]:
    """The first step of `prune`, on the given configs. It is the only step that can make new ones."""
    return list(tuner.early_config_prune(configs, _positional(tuner, call), **call.kwargs))


def _positional(tuner: Autotuner, call: Call) -> dict[str, Any]:
    return Call(call.args, {}).by_name(tuner)


def call_pre_hook(tuner: Autotuner, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Calls the config's hook, if it has one. It takes no `Call`, since eager launches and Dynamo go through it."""
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()})


def compiles(compile_config: Callable[[], object]) -> bool:
    """Makes the call. False if that raises an error for which an autotuner skips a config."""
    try:
        compile_config()
    except UNFIT_CONFIG_ERRORS:
        return False
    return True


def compile_each(compile_config: Callable[[Any], Any], candidates: Iterable[Any]) -> list[Any]:
    """The results for the candidates that an autotuner would not skip. Raises the first error if it would skip all."""
    results, failures = [], []
    for each in candidates:
        try:
            results.append(compile_config(each))
        except UNFIT_CONFIG_ERRORS as failure:
            failures.append(failure)
    if failures and not results:
        raise failures[0]
    return results


def jitted_function(kernel: Any, caller: str) -> Any:
    """The function below a kernel's autotuners and heuristics. `caller` names the public function for the error."""
    *above, function = layers(kernel)
    if not (isinstance(function, KERNEL_TYPES) and all(isinstance(each, Autotuner | Heuristics) for each in above)):
        cause = f"{caller}() takes a @triton.jit kernel, not {type(kernel).__name__}."
        raise NotAKernelError(explained(cause, "Pass the kernel itself, without its grid.", users_line()))
    return function


def expand(kernel: Any, call: Call, select: Callable[[Autotuner, Call], Iterable[Config]]) -> Iterator[Call]:
    """Yields one call of the jitted function for each config that `select` picks. Launches nothing."""
    if isinstance(kernel, Autotuner):
        for config in select(kernel, call):
            inner = with_config(call, config)
            if config.pre_hook is not None:  # it may set a descriptor's block shape, but must not clear a tensor
                inner = inner.map(_copy_descriptor)
                call_pre_hook(kernel, config, *inner.map(_on_meta))
            yield from expand(kernel.fn, inner, select)
    elif isinstance(kernel, Heuristics):
        for name, heuristic in kernel.values.items():
            call = Call(call.args, {**call.kwargs, name: heuristic(call.by_name(kernel))})
        yield from expand(kernel.fn, call, select)
    else:
        yield call


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape")


def _copy_descriptor(value: Any) -> Any:
    if is_descriptor(value):
        value = copy.copy(value)
        vars(value).update({name: list(each) for name, each in vars(value).items() if isinstance(each, list)})
        value.base = _on_meta(value.base)
    return value


def _on_meta(value: Any) -> Any:
    is_tensor = hasattr(value, "new_empty_strided")
    return value.new_empty_strided(value.shape, value.stride(), device="meta") if is_tensor else value


def tuner_of(launch: Launch) -> Autotuner:
    return tuning_of(launch.description).tuner.resolve(launch.description.kernel)


def key_values(launch: Launch) -> list[Any]:
    """The launch's values on which its autotuner's key depends: the numbers it names, and the sizes of its tensors."""
    names, values = tuner_of(launch).keys, []
    for name, operand in launch.description.operands.items():
        if parameter_name(name) not in names:
            continue
        if isinstance(operand, Scalar):
            values.append(launch.operands[name])
        else:
            values += launch.layouts[name]["shape"] if launch.layouts else launch.operands[name].shape
    return values


def traced_call(launch: Launch, address_of: Callable[[str], Any]) -> Call:
    """The autotuner's call, rebuilt from a launch on fake tensors. `address_of(operand)` gives each `data_ptr()`."""

    def value_of(name: str, operand: Operand) -> Any:
        if isinstance(operand, Descriptor):
            return make_descriptor(operand, launch.operands[name], launch.descriptors[name])
        return address_of(name) if isinstance(operand, DataPtr) else launch.operands[name]

    return launch.description.call_arguments(value_of)


def must_call_hook(tuning: Tuning, tuner: Autotuner, config: Config) -> bool:
    """Whether each launch must call the config's hook, because the graph does not hold all that it does."""
    return config.pre_hook is not None and (tuning.calls_hooks or has_unlisted_hook(tuner, config))


def has_unlisted_hook(tuner: Autotuner, config: Config) -> bool:
    """Whether the config has a hook that none of the autotuner's own has. Pruning may return such a config."""
    return config.pre_hook is not None and not any(config.pre_hook is each.pre_hook for each in tuner.configs)


def configured(launch: Launch, variant_index: int, values: Mapping[str, Any]) -> Launch:
    """The plain launch that an autotuned one becomes under a config, whose `all_kwargs()` are `values`.

    The launch may hold proxies, fake tensors, Inductor IR or real tensors.
    """
    variant, operands = tuning_of(launch.description).variants[variant_index], dict(launch.operands)
    for item in variant.derived.items():
        operands.update({name: operands[derived_operand(name, variant_index)] for name, _ in operands_in(*item)})
    plain = _plain_description(launch.description, variant.derived, values, operands)
    descriptors = {name: {**fields, **variant.fields.get(name, {})} for name, fields in launch.descriptors.items()}
    operands = {name: operands[name] for name in plain.operands}
    return Launch(plain, variant_grid(launch.grid, variant_index), operands, descriptors, launch.offsets)


def under_each_config(launch: Launch, configs: Iterable[Config] | None = None) -> Iterator[Launch]:
    """The plain launches that a launch may become, under these configs or its autotuner's. A plain one stays."""
    if (tuning := launch.description.tuning) is None:
        yield launch
        return
    for config in configs or tuner_of(launch).configs:
        if (variant := tuning.variant_for(values := config.all_kwargs())) is not None:
            yield configured(launch, variant, values)


def _plain_description(
    description: Description, derived: Mapping[str, Parameter], values: Mapping[str, Any], operands: dict[str, Any]
) -> Description:
    """Sorts what the call, the heuristics and the config give into parameters and options. Adds to `operands`."""
    given, parameters = {**description.parameters, **derived}, {}
    for each in compilable(description.kernel.resolve()).params:
        if each.name in given:
            parameters[each.name] = given.pop(each.name)
        elif each.name in values or (each.has_default and not each.is_constexpr):
            value = values.get(each.name, each.default)
            parameters[each.name] = (
                Constant(value) if each.is_constexpr else _runtime_parameter(each.name, value, operands)
            )
    derived_options = {name: each.value for name, each in given.items() if isinstance(each, Constant)}
    options = {**description.options, **values, **derived_options}
    options = {name: value for name, value in options.items() if name not in parameters}
    return dataclasses.replace(description, parameters=parameters, options=options, tuning=None)


def _runtime_parameter(name: str, value: Any, operands: dict[str, Any]) -> Parameter:
    """The parameter for a config's value, or a default, that is no constexpr. Adds its numbers to `operands`."""
    if isinstance(value, tuple):
        items = tuple(_runtime_parameter(item_name(name, index), item, operands) for index, item in enumerate(value))
        return Group(items, getattr(value, "_fields", None))
    if not isinstance(value, int | float):
        return Constant(value)
    operands[name] = value
    return Scalar()
