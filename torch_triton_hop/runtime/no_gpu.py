"""Eager launches and autotuning on a machine with no GPU, through the interpreter.

Triton's own launch can only raise there, so a graph break at a launch would end the program.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..analysis.accesses import find_accesses, target_for
from ..compat.triton_compiler import has_driver
from ..description.configs import call_pre_hook, compiles, with_config
from ..description.launch import Call
from ..errors import InterpreterLimitError, explained
from .interpreter.execute import interpret
from .subclasses import refuse_wrappers


def patch_bench(original_bench: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original_bench)
    def bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        if has_driver():
            return original_bench(tuner, *args, config=config, **kwargs)
        return placeholder_timing(compiles(lambda: _compile_config(tuner, config, Call(args, kwargs))))

    return bench


def patch_check_disk_cache(original_check: Callable[..., bool]) -> Callable[..., bool]:
    """Without a GPU, skips an autotuner's cache on disk, whose key names the GPU."""

    def check_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> bool:
        if has_driver():
            return original_check(tuner, key, configs, benchmark)
        benchmark()
        return False

    return check_disk_cache


def placeholder_timing(is_usable: bool) -> list[float]:
    """A timing for a config that has not run. Of equal ones an autotuner picks the first, so the first usable one."""
    return [0.0 if is_usable else math.inf] * 3  # Triton times three quantiles


def _compile_config(tuner: Any, config: Any, call: Call) -> None:
    call = with_config(call, config)
    call_pre_hook(tuner, config, *call)
    tuner.fn.run(*call.args, **{**call.kwargs, "warmup": True})


def run_without_gpu(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    call = Call(args, kwargs)
    for hook in kernel.pre_run_hooks:
        hook(*call.args, **call.kwargs)
    refuse_wrappers((*call.args, *call.kwargs.values()))
    find_accesses(kernel, call, target_for(None))  # raises what a GPU's compiler would
    if warmup:
        return
    _require_real_memory(call)
    if callable(grid):
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        grid = grid({**defaults, **call.by_name(kernel)})
    interpret(kernel, grid, call)


def _require_real_memory(call: Call) -> None:
    """A freed tensor has a null address, and the interpreter would follow it."""
    for value in call.flattened():
        tensor = getattr(value, "base", value)
        if isinstance(tensor, torch.Tensor) and not (tensor.is_cpu and tensor.data_ptr()) and tensor.numel():
            cause = f"A kernel was launched on a {type(tensor).__name__} that has no memory."
            raise InterpreterLimitError(explained(cause, "Pass real tensors, or launch under torch.compile."))
