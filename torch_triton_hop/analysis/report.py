"""The public `analyze`."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import MockTensor

from ..compat.triton_language import KERNEL_TYPES
from ..description.launch import Call
from ..description.parameters import leaves, parameter_name
from .accesses import Accesses, find_accesses, target_for
from .operations import Access


@dataclasses.dataclass(frozen=True)
class Analysis:
    reads: frozenset[str]
    writes: frozenset[str]
    unknown_writes: bool
    reasons: tuple[str, ...]


def analyze(kernel: Any, /, *args: Any, **kwargs: Any) -> Analysis:
    """What `kernel[grid](*args, **kwargs)` may read and write, over all its autotune configs. Runs nothing.

    A torch dtype may stand for a tensor. Raises Triton's own error if the kernel does not compile.
    """
    if not isinstance(kernel, (Autotuner, Heuristics, *KERNEL_TYPES)):
        raise TypeError(f"analyze() takes a @triton.jit kernel, not {type(kernel).__name__}")
    call = Call(args, kwargs).map(MockTensor.wrap_dtype)
    reasons = Accesses.union(_accesses(kernel, call, _target(call))).reasons

    def parameters(access: Access) -> frozenset[str]:
        return frozenset(parameter_name(each.operand) for each in reasons if each.access is access and each.operand)

    unknown_writes = any(each.access is Access.WRITE and each.operand is None for each in reasons)
    return Analysis(parameters(Access.READ), parameters(Access.WRITE), unknown_writes, tuple(map(str, reasons)))


def _target(call: Call) -> Any:
    values = (value for _, value in leaves("", (*call.args, *call.kwargs.values())))
    devices = (getattr(value.base if _is_descriptor(value) else value, "device", None) for value in values)
    return target_for(next((device for device in devices if getattr(device, "type", "cpu") != "cpu"), None))


def _accesses(kernel: Any, call: Call, target: Any) -> Iterator[Accesses]:
    if isinstance(kernel, Autotuner):
        yield from _accesses_of_configs(kernel, call, target)
    elif isinstance(kernel, Heuristics):
        for name, heuristic in kernel.values.items():
            call = Call(call.args, {**call.kwargs, name: heuristic(call.by_name(kernel))})
        yield from _accesses(kernel.fn, call, target)
    else:
        yield find_accesses(kernel, call, target)


def _accesses_of_configs(tuner: Autotuner, call: Call, target: Any) -> list[Accesses]:
    found: list[Accesses] = []
    failures = []
    for config in tuner.configs:
        configured = Call(call.args, dict(**call.kwargs, **config.all_kwargs()))
        if config.pre_hook is not None:  # it may set a descriptor's block shape, but also clear a tensor
            configured = configured.map(_disposable)
            config.pre_hook(configured.by_name(tuner))
        try:
            found += _accesses(tuner.fn, configured, target)
        except CompileTimeAssertionFailure as failure:  # the autotuner passes over such a config
            failures.append(failure)
    if not found:
        raise failures[0]
    return found


def _disposable(value: Any) -> Any:
    if _is_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = _disposable(value.base), list(value.block_shape)
    elif hasattr(value, "new_empty_strided"):
        value = value.new_empty_strided(value.shape, value.stride(), device="meta")
    return value


def _is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape")
