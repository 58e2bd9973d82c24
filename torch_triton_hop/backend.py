"""`torch.compile(f, backend="triton_hop")`: Inductor behind our capture, for that compilation alone.

A backend is called only once its graph has been captured. So importing this module, which PyTorch does when it looks
the name up, adds a hook that turns our capture on around each frame that is compiled for this backend.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .compat.hooks import check_features, require
from .compat.private import TorchCompileInductorWrapper, compile_lock
from .compat.recompile import FRAME_CONVERSION
from .errors import NotInstalledError, explained
from .plugin import CAPTURE, SUPPORT
from .utils.patching import wrap


class _Backend:
    __name__ = "triton_hop"

    def __init__(self) -> None:
        self._used: dict[str, Any] = {}  # by their settings

    def __call__(self, module: Any, inputs: Sequence[Any], mode: Any = None, options: Any = None, **named: Any) -> Any:
        if not CAPTURE.holders:
            cause = "The triton_hop backend was handed a graph that PyTorch's own capture has made."
            remedy = 'Pass `backend="triton_hop"` to torch.compile itself, or call torch_triton_hop.install() first.'
            raise NotInstalledError(explained(cause, remedy))
        inductor = TorchCompileInductorWrapper(mode, options, None, **named)
        self._used[repr((mode, options))] = inductor
        return inductor(module, inputs)

    def reset(self) -> None:
        """For `torch.compiler.reset()`, which frees the memory of CUDA graphs this way."""
        while self._used:
            self._used.popitem()[1].reset()


triton_hop = _Backend()


def _is_ours(callback: Any) -> bool:
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None:
        callback = inner
    return getattr(callback, "compiler_fn", callback) is triton_hop


def _capturing_our_frames(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def convert_frame(callback: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(callback):
            return original_call(callback, *args, **kwargs)
        with compile_lock:  # or a compilation in another thread would find our capture on
            _keep_support()
            with CAPTURE.hold():
                return original_call(callback, *args, **kwargs)

    return convert_frame


@functools.cache
def _keep_support() -> None:
    """Backward graphs are compiled when they first run."""
    SUPPORT.hold()


check_features()
require([FRAME_CONVERSION], "the `triton_hop` backend")
wrap(FRAME_CONVERSION, _capturing_our_frames)  # never undone
