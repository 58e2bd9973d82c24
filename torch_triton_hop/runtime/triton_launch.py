"""The general way to run a launch: rebuild the user's call and hand it to Triton."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..analysis.symbolic import numeric_constexprs
from ..compat.private import DisableTorchDispatch, is_fake
from ..compat.triton_language import compilable, compiling_if_interpreted
from ..description.address import Address
from ..description.descriptors import make_descriptor
from ..description.launch import Call, Launch
from ..description.parameters import DataPtr, Descriptor, Operand, Scalar, dtype_name
from .interpreter.execute import interpret
from .launch_hooks import profile_range
from .scratch import use_torch_allocator
from .write_check import check_constexprs, check_writes, is_checking


def run_directly(launch: Launch) -> None:
    with check_writes(launch) if is_checking() else contextlib.nullcontext():
        _run(launch)


def _run(launch: Launch) -> None:
    kernel, call = launch.description.kernel.resolve(), call_arguments(launch)
    device = device_of(launch)
    if device.type == "cpu":
        interpret(kernel, launch.grid, call)
    elif device.type != "meta":
        scratch = use_torch_allocator() if launch.description.own_scratch else contextlib.nullcontext()
        seen = profile_range(launch.description.kernel.short_name)
        # Compiled even under TRITON_INTERPRET=1: the interpreter cannot copy a bare address to the host.
        with torch.get_device_module(device).device(device), compiling_if_interpreted(kernel), scratch, seen:
            compilable(kernel).run(*call.args, grid=tuple(launch.grid), warmup=False, **call.kwargs)


def device_of(launch: Launch) -> torch.device:
    """The device that the launch runs on. Fake tensors do not show pinning, so on them the CPU may turn out wrong."""
    return device_for([launch.operands[name] for name in launch.description.tensors])


def device_for(tensors: Sequence[torch.Tensor]) -> torch.device:
    device = choose_device(each.device for each in tensors)
    return current_gpu() if device.type == "cpu" and _are_pinned(tensors) else device


def current_gpu() -> torch.device:
    return torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())


def _are_pinned(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a GPU can reach them all. An empty tensor has no memory to pin, and Triton takes its null address."""
    if any(map(is_fake, tensors)):
        return False
    with DisableTorchDispatch():
        return {each.is_pinned() for each in tensors if each.numel()} == {True}


def choose_device(devices: Iterable[torch.device]) -> torch.device:
    """The device that a launch runs on: the first that is not the CPU, since a kernel may take pinned memory."""
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def call_arguments(launch: Launch) -> Call:
    """The user's call, rebuilt from a launch on real tensors."""

    def value_of(name: str, operand: Operand) -> Any:
        if isinstance(operand, Scalar):
            return launch.operands[name]
        tensor, offset = launch.operands[name], launch.offsets.get(name, 0)
        if isinstance(operand, DataPtr):
            return tensor.data_ptr() + offset
        pointer = _pointer(tensor, offset, operand.dtype)
        if not isinstance(operand, Descriptor):
            return pointer
        descriptor = make_descriptor(operand, pointer, launch.descriptors[name])
        descriptor.__post_init__()
        return descriptor

    if launch.description.tuning is None and (values := numeric_constexprs(launch)):
        check_constexprs(launch, values, device_of(launch))
    return launch.description.call_arguments(value_of)


def _pointer(tensor: torch.Tensor, offset: int, dtype: str) -> Any:
    if offset == 0 and dtype == dtype_name(tensor.dtype):
        return tensor
    if offset == 0 and not hasattr(torch, dtype):
        return triton.reinterpret(tensor, tl.dtype(dtype))
    return Address(tensor.data_ptr() + offset, element_type(dtype), tensor.untyped_storage().nbytes())


def element_type(name: str) -> Any:
    return getattr(torch, name, None) or tl.dtype(name)
