"""What has happened to a storage under `vmap`, which its tensors do not show."""

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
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


def _note_input(tensor: torch.Tensor, level: int, is_starting: bool) -> None:
    history = history_of(tensor)
    history.given_to.add(level)
    if is_starting and not is_example(tensor):
        history.strides_read = False  # what an earlier vmap has read no longer counts


class OpenVmap:
    """One that runs as plain Python. Its inputs are noted only when it may launch, so that other code is no slower."""

    mode: Any = None  # the one under which its body runs

    def __init__(self, level: int, local_variables: Mapping[str, Any]) -> None:
        self.level, self.local_variables = level, local_variables

    def note_inputs(self, is_starting: bool = False) -> None:
        """The vmap of a `generate_vmap_rule` has none of its own."""
        inputs, dims = (self.local_variables.get(name, ()) for name in ("flat_args", "flat_in_dims"))
        for tensor, dim in zip(inputs, dims, strict=True):
            if dim is not None:
                _note_input(tensor, self.level, is_starting)


class _OpenVmaps(threading.local):
    def __init__(self) -> None:
        self.stack: list[OpenVmap] = []


open_vmaps = _OpenVmaps()


def patch_add_batch_dim(original_add: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """For a vmap that Dynamo traces or that a graph holds."""

    @never_compiled
    def add(tensor: torch.Tensor, dim: int, level: int) -> Any:
        stack = open_vmaps.stack
        if not (stack and stack[-1].level == level) and not _is_wrapped_again():
            _note_input(tensor, level, is_starting=True)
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
