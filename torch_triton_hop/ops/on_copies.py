"""The functional op on real tensors, for the backends that do not put launches back in place."""

import dataclasses
from typing import Any

import torch

from ..compat.private import DispatchKey
from ..runtime.entry import run_launch
from ..runtime.storages import as_bytes, wait_for_pinned
from .checks.launch_layouts import check_dtype
from .hop import functional, read_bases, read_launch
from .strides import allocate_like, has_strides, owns_storage


@functional.py_impl(DispatchKey.CompositeExplicitAutograd)
def _launch_on_copies(description: str, **values: Any) -> tuple[torch.Tensor, ...]:
    launch = read_launch(description, values)
    operands, results, windows = dict(launch.operands), [], []
    for name, view in values["views"].items():
        if "dtype" in view:
            check_dtype(launch.description, name, operands[name], view["dtype"])
    tensors = [operands[name] for name in launch.description.tensors]
    wait_for_pinned(tensors)  # the host makes the copies of pinned tensors, and copies them back
    for base in read_bases(description, values):
        tensor = original = operands[base.operands[0]]
        if not has_strides(tensor, base.strides):
            tensor = allocate_like(tensor, base.strides).copy_(tensor)
        elif base.written:
            tensor = in_storage(tensor, tensor.untyped_storage().clone())  # with all the memory around it
        if tensor is not original and original.is_cpu and original.is_pinned():  # or no GPU could reach the copy
            tensor = in_storage(tensor, as_bytes(tensor.untyped_storage()).pin_memory().untyped_storage())
        if base.written and has_strides(original, base.strides) and not owns_storage(tensor):
            windows.append((original, tensor))
        operands.update(dict.fromkeys(base.operands, tensor))
        if base.written:
            results.append(tensor)
    run_launch(dataclasses.replace(launch, operands=operands))
    wait_for_pinned(tensors)
    for original, result in windows:
        _deliver_writes_around(original, result)
    return tuple(results)


def _deliver_writes_around(original: torch.Tensor, result: torch.Tensor) -> None:
    """Copies to the caller's storage what the kernel wrote in `result`'s storage outside of its elements.

    A graph input can be a view that the kernel steps out of, and no value in the graph stands for the memory around it.
    """
    storage = result._triton_hop_callers_storage = getattr(
        original, "_triton_hop_callers_storage", original.untyped_storage()
    )
    around = result.untyped_storage().clone()
    in_storage(original, around).copy_(original)
    changed = as_bytes(around) != as_bytes(original.untyped_storage())
    if changed.any():
        as_bytes(storage)[changed] = as_bytes(around)[changed]


def in_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
