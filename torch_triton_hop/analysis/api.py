"""The public `analyze`."""

import dataclasses
from typing import Any

from triton.runtime.jit import MockTensor

from ..description.configs import compile_each, expand, is_descriptor, jitted_function
from ..description.launch import Call
from ..description.parameters import parameter_name
from .accesses import Accesses, find_accesses, target_for
from .op_effects import Access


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
    function, call = jitted_function(kernel, "analyze"), Call(args, kwargs).map(MockTensor.wrap_dtype)
    calls, target = expand(kernel, call, lambda tuner, _: tuner.configs), _target(call)
    return summary(Accesses.union(compile_each(lambda each: find_accesses(function, each, target), calls)))


def summary(accesses: Accesses) -> Analysis:
    reasons = accesses.reasons

    def parameters(access: Access) -> frozenset[str]:
        return frozenset(parameter_name(each.operand) for each in reasons if each.access is access and each.operand)

    unknown_writes = any(each.access is Access.WRITE and each.operand is None for each in reasons)
    return Analysis(parameters(Access.READ), parameters(Access.WRITE), unknown_writes, tuple(map(str, reasons)))


def _target(call: Call) -> Any:
    devices = (getattr(value.base if is_descriptor(value) else value, "device", None) for value in call.flattened())
    return target_for(next((device for device in devices if getattr(device, "type", "cpu") != "cpu"), None))
