"""The decorator, which returns an object with the kernel's own state, of a subclass that launches faster."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

from ..compat.frames import never_compiled
from ..errors import NotAKernelError, explained
from ..utils.user_code import users_line
from .kernel import FastKernel, can_be_learned
from .tuning import TunerLearner, with_heuristics

Kernel = TypeVar("Kernel")
Launcher = Callable[..., Any]  # takes the grid, and then the kernel's arguments


def fast_launch(kernel: Kernel) -> Kernel:
    """Put above `triton.jit`, `triton.autotune` or `triton.heuristics`, to make `kernel[grid](...)` cheaper.

    The result is used like `kernel`, shares its state, and launches the binary that it would.
    """
    if not isinstance(kernel, KernelInterface):
        cause = f"`fast_launch` was given a {type(kernel).__qualname__}, which is no Triton kernel."
        raise NotAKernelError(explained(cause, "Put it above @triton.jit, not below.", users_line()))
    if isinstance(kernel, _Fast | InterpretedFunction):
        return kernel
    if _layer_type(kernel) is None:
        message = f"fast_launch cannot skip the code of {type(kernel).__qualname__}. Put it right above @triton.jit."
        warnings.warn(message, stacklevel=2)
        return kernel
    fast: Any = object.__new__(fast_type(type(kernel)))
    fast.__dict__, fast._launcher = vars(kernel), None
    return fast


def plain_type(kernel: Any) -> Any:
    """The class that the kernel has without `fast_launch`."""
    return type(kernel).__bases__[-1] if issubclass(type(kernel), _Fast) else type(kernel)


class _Fast:
    __slots__ = ()

    @never_compiled
    def __getitem__(self: Any, grid: Any) -> Any:
        if is_dynamo_compiling() or "run" in self.__dict__:
            return KernelInterface.__getitem__(self, grid)
        return functools.partial(self._launcher or _launcher_of(self), grid)

    @never_compiled
    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or is_dynamo_compiling():
            return super().run(*args, grid=grid, warmup=warmup, **kwargs)  # type: ignore[misc]
        return (self._launcher or _launcher_of(self))(grid, *args, **kwargs)

    def __getstate__(self) -> Any:
        return vars(self), {"_launcher": None}  # a copy has a state of its own


@functools.cache
def fast_type(plain: type) -> type:
    return type(plain.__name__, (_Fast, plain), {"__slots__": ("_launcher",), "__module__": plain.__module__})


def _layer_type(layer: Any) -> type | None:
    """Which of Triton's classes the layer launches like. None if its class overrides the launch."""
    own = plain_type(layer)
    known = (each for each in (JITFunction, Autotuner, Heuristics) if issubclass(own, each))
    return next((each for each in known if own.run is each.run and own.__getitem__ is each.__getitem__), None)


def _launcher_of(layer: Any) -> Launcher:
    if not isinstance(layer, _Fast):
        return _new_launcher(layer)
    fast: Any = layer
    fast._launcher = fast._launcher or _new_launcher(fast)
    return fast._launcher


def _new_launcher(layer: Any) -> Launcher:
    kind, slow = _layer_type(layer), _through_triton(layer)
    if kind is None or not _has_nvidia_gpu():
        return slow
    if kind is JITFunction:
        return FastKernel(layer, slow).make_dispatcher() if can_be_learned(layer) else slow
    below = _launcher_of(layer.fn)
    return (
        TunerLearner(layer, slow, below).make_dispatcher() if kind is Autotuner else with_heuristics(layer, slow, below)
    )


def _through_triton(layer: Any) -> Launcher:
    own = plain_type(layer)

    @never_compiled
    def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return own.run(layer, *args, grid=grid, warmup=False, **kwargs)

    return launch


def _has_nvidia_gpu() -> bool:
    return torch.cuda.is_available() and not torch.version.hip
