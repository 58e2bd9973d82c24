"""What is done around an eager launch through Triton. Most need none of it, and csrc/shortcut.c skips it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ..compat.frames import never_compiled
from ..compat.modes import PRE_DISPATCH_MODES
from ..compat.private import are_functorch_transforms_active, is_jit_tracing, len_torch_dispatch_stack, storage_address
from ..compat.triton_compiler import has_driver
from ..compat.triton_descriptors import DESCRIPTOR_TYPES
from ..description.kernel_id import layers
from ..description.launch import Call
from .jit_trace import check_trace_keeps_launch
from .launcher.extension import build_module
from .no_data import RUN_KEYWORDS, has_data, lacks_data, skip_launch
from .no_gpu import run_without_gpu
from .saved_tensors import CAPTURES, SMALLEST_ADDRESS, WATCHED, before_eager_launch, is_any_watched
from .subclasses import NO_MEMORY, PLAIN_TENSORS, refuse_wrappers
from .tuning.proxies import KernelProxy

_log = logging.getLogger(__name__)


def add_shortcut(wrapper: Callable[..., Any]) -> None:
    """From now on, an ordinary call of the wrapper goes straight to its `__wrapped__`.

    A call is ordinary if nothing observes it, and if all its tensors are plain, have data and are not watched.
    """
    if has_driver() and (module := _shortcut()) is not None:
        module.attach(wrapper)


@functools.cache
def _shortcut() -> Any:
    try:
        module = build_module("shortcut")
    except Exception as error:  # with a warm cache, Triton itself launches without a C compiler
        _log.info("Eager launches take no shortcut, since it cannot be built: %s", error)
        return None
    types = PLAIN_TENSORS, NO_MEMORY, frozenset(DESCRIPTOR_TYPES.values())
    module.configure(_is_observed, *types, WATCHED, CAPTURES, storage_address, SMALLEST_ADDRESS)
    return module


@never_compiled
def _is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the interpreter must see each launch."""
    has_modes = len_torch_dispatch_stack() > 0 or PRE_DISPATCH_MODES[0] is not None  # without a further call
    return has_modes or are_functorch_transforms_active() or is_jit_tracing() or not has_driver()


def launch_eagerly(run: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls Triton's `run`, unless the launch has no data, or there is no GPU."""
    if not (kwargs.get("warmup") or _prepare(kernel, args, kwargs)):
        return None
    run = run if has_driver() or not isinstance(kernel, JITFunction) else run_without_gpu
    try:
        return run(kernel, *args, **kwargs)
    except Exception:  # Triton's C code puts errors of its own in the place of a wrapper's refusal
        refuse_wrappers((*args, *kwargs.values()))
        raise


def _prepare(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the launch is to be made."""
    if is_jit_tracing():
        check_trace_keeps_launch([*layers(kernel)][-1].__name__)
    values = (*args, *kwargs.values())
    if not has_data(values, kwargs.get("grid")) and _may_skip(kernel) and lacks_data(kernel, Call(args, kwargs)):
        skip_launch(kernel, Call(args, kwargs))
        return False
    if WATCHED and not isinstance(kernel, Autotuner) and is_any_watched(values):
        before_eager_launch(kernel, *args, **{name: kwargs[name] for name in kwargs if name not in RUN_KEYWORDS})
    return True


def _may_skip(kernel: Any) -> bool:
    """Not a launch that another tracer would then lack, nor a graph's copy of an autotuner, which must choose."""
    return get_proxy_mode() is None and not isinstance(kernel.fn, KernelProxy)
