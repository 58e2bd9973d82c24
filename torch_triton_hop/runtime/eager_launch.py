"""What is done before each eager launch through Triton. It is a hot path, so each step starts with a quick test."""

from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from triton.runtime.autotuner import Autotuner

from ..compat.private import is_jit_tracing
from ..description.kernel_id import layers
from ..description.launch import Call
from .jit_trace import check_trace_keeps_launch
from .no_data import RUN_KEYWORDS, lacks_data, may_lack_data, skip_launch
from .saved_tensors import WATCHED, before_eager_launch, is_any_watched
from .tuning.proxies import KernelProxy


def prepare_launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a call of `run`. Returns whether it is to be made."""
    if is_jit_tracing():
        check_trace_keeps_launch([*layers(kernel)][-1].__name__)
    if may_lack_data(args, kwargs) and _may_skip(kernel) and lacks_data(kernel, Call(args, kwargs)):
        skip_launch(kernel, Call(args, kwargs))
        return False
    if WATCHED and is_any_watched((*args, *kwargs.values())) and not isinstance(kernel, Autotuner):
        before_eager_launch(kernel, *args, **{name: kwargs[name] for name in kwargs if name not in RUN_KEYWORDS})
    return True


def _may_skip(kernel: Any) -> bool:
    """Not a launch that another tracer would then lack, nor a graph's copy of an autotuner, which must choose."""
    return get_proxy_mode() is None and not isinstance(kernel.fn, KernelProxy)
