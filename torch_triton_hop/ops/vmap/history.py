"""What has happened to a storage under `vmap`, which its tensors do not show."""

import dataclasses
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...compat.frames import never_compiled
from ...compat.private import DisableTorchFunction, get_unwrapped, is_functorch_wrapped
from ...runtime.batched import is_example


@dataclasses.dataclass
class History:
    given_to: set[int] = dataclasses.field(default_factory=set)  # the levels of vmap that had it as an input
    strides_read: bool = False  # whether the code has asked for a stride that steps over other examples


_histories: "weakref.WeakKeyDictionary[torch.UntypedStorage, History]" = weakref.WeakKeyDictionary()


def history_of(tensor: torch.Tensor) -> History:
    while is_functorch_wrapped(tensor):
        tensor = get_unwrapped(tensor)
    try:
        with DisableTorchFunction():
            return _histories.setdefault(tensor.untyped_storage(), History())
    except RuntimeError:  # it has no storage, and so gets to no kernel
        return History()


def patch_add_batch_dim(original_add: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @never_compiled
    def add(tensor: torch.Tensor, dim: int, level: int) -> Any:
        if not _is_wrapped_again():
            history = history_of(tensor)
            history.given_to.add(level)
            history.strides_read &= is_example(tensor)  # what an earlier vmap has read no longer counts
        return original_add(tensor, dim, level)

    return add


def _is_wrapped_again() -> bool:
    """`generate_vmap_rule` unwraps the arguments of a Function, and passes them to a vmap of its own."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch._functorch", "torch._dynamo")):
        if frame.f_code.co_name in ("wrap_batched", "_flat_vmap"):
            return frame.f_code.co_name == "wrap_batched"
        frame = frame.f_back
    return False
