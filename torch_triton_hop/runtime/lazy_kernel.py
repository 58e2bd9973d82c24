"""What a captured launch returns in the place of its compiled kernel. Few callers look at that, so it is found late."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

from ..compat.frames import never_compiled
from ..description.address import Address
from ..description.launch import Call
from .binary import warm_up
from .triton_launch import choose_device


class LazyKernel(CompiledKernel):
    """Passes every attribute on to the kernel that `find` gives."""

    def __init__(self, find: Callable[[], Any]) -> None:
        object.__setattr__(self, "_find", find)

    @functools.cached_property
    def _found(self) -> Any:
        return self._find()

    def __del__(self) -> None:
        """Triton's would unload the kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_find", "_found")):
            raise AttributeError(name)
        return getattr(self._found, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._found, name, value)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, CompiledKernel) and self.hash == other.hash)

    def __hash__(self) -> int:
        return hash(self._found)


class _TensorMetadata(Address):
    """What Triton and heuristics may ask of a tensor, without its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.data_ptr(), tensor.dtype, tensor.untyped_storage().nbytes())
        self.shape, self.device, self._strides = tensor.shape, tensor.device, tensor.stride()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device="meta"), name)


@never_compiled
def kernel_of_launch(kernel: Any, keywords: tuple[str, ...], *values: Any) -> LazyKernel:
    """For the launch that a graph has just made. The last `values` are those of `keywords`."""
    devices = [each.device for each in values if isinstance(each, torch.Tensor)]
    light = [_TensorMetadata(each) if isinstance(each, torch.Tensor) else each for each in values]
    config = kernel.best_config if isinstance(kernel, Autotuner) else None

    @never_compiled
    def find() -> Any:
        count, device = len(light) - len(keywords), choose_device(devices)
        kwargs = dict(zip(keywords, light[count:], strict=True)) | (config.all_kwargs() if config else {})
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            binary = warm_up(kernel.fn if config else kernel, Call(tuple(light[:count]), kwargs))
            binary._init_handles()
        return binary

    return LazyKernel(find)
