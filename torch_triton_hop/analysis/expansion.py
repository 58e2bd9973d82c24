"""From a call of a kernel with autotuners and heuristics above it to the calls of the jitted function."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics

from ..compat.triton_language import KERNEL_TYPES
from ..description.kernel_id import layers
from ..description.launch import Call
from ..errors import NotAKernelError, explained
from ..utils.user_code import users_line

Configs = Callable[[Autotuner, Call], Iterable[Config]]


def jitted_function(kernel: Any, caller: str) -> Any:
    """The function below a kernel's autotuners and heuristics. `caller` names the public function for the error."""
    *above, function = layers(kernel)
    if not (isinstance(function, KERNEL_TYPES) and all(isinstance(each, Autotuner | Heuristics) for each in above)):
        cause = f"{caller}() takes a @triton.jit kernel, not {type(kernel).__name__}."
        raise NotAKernelError(explained(cause, "Pass the kernel itself, without its grid.", users_line()))
    return function


def expand(kernel: Any, call: Call, configs: Configs) -> Iterator[Call]:
    """Yields one call of the jitted function for each config that `configs` picks. Launches nothing."""
    if isinstance(kernel, Autotuner):
        for config in configs(kernel, call):
            yield from expand(kernel.fn, _configured(kernel, config, call), configs)
    elif isinstance(kernel, Heuristics):
        for name, heuristic in kernel.values.items():
            call = Call(call.args, {**call.kwargs, name: heuristic(call.by_name(kernel))})
        yield from expand(kernel.fn, call, configs)
    else:
        yield call


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape")


def _configured(tuner: Autotuner, config: Config, call: Call) -> Call:
    call = Call(call.args, dict(**call.kwargs, **config.all_kwargs()))
    if config.pre_hook is not None:  # it may set a descriptor's block shape, but also clear a tensor
        call = call.map(_own_descriptor)
        config.pre_hook(call.map(_without_memory).by_name(tuner))
    return call


def _own_descriptor(value: Any) -> Any:
    if is_descriptor(value):
        value = copy.copy(value)
        vars(value).update({name: list(each) for name, each in vars(value).items() if isinstance(each, list)})
        value.base = _without_memory(value.base)
    return value


def _without_memory(value: Any) -> Any:
    is_tensor = hasattr(value, "new_empty_strided")
    return value.new_empty_strided(value.shape, value.stride(), device="meta") if is_tensor else value
