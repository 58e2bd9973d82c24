"""Skips an eager launch on meta or fake tensors, which have shapes and no memory.

Triton would give the kernel null addresses, and an autotuner would time that and keep the result.
"""

import contextlib
from collections.abc import Collection
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner

from ..analysis.accesses import Accesses, find_accesses, target_for
from ..analysis.op_effects import Access
from ..compat.private import FakeTensor
from ..compat.triton_language import compilable
from ..description.address import Address
from ..description.configs import compile_each, expand, is_descriptor, jitted_function, key_of
from ..description.launch import Call
from ..errors import UnsupportedLaunchError, explained
from ..utils.user_code import users_line
from .subclasses import NO_MEMORY, PLAIN_TENSORS, base_of, refuse_wrappers

RUN_KEYWORDS = ("grid", "warmup")
_LOWEST_ADDRESS = 2**16  # Linux maps nothing below it
_LOWEST_GPU_ADDRESS = 2**32


def has_data(values: tuple[Any, ...], grid: Any) -> bool | None:
    """A quick test before `lacks_data`. False if some tensor lacks data, and None if there is no tensor."""
    found = None
    for each in values:
        if (kind := type(each)) is int or each is grid or kind in NO_MEMORY:
            continue
        if kind in PLAIN_TENSORS:
            answer: bool | None = not each.is_meta
        elif isinstance(each, tuple):
            answer = has_data(each, grid)
        else:
            answer = not _is_absent(each) if _is_memory(each) else None
        if answer is False:
            return False
        found = found or answer
    return found


def lacks_data(kernel: Any, call: Call) -> bool:
    """Whether the launch has nothing to compute."""
    arguments = call.by_operand(kernel)
    if not (memory := {name: each for name, each in arguments.items() if _is_memory(each)}):
        return _has_only_null_addresses(kernel, call)
    absent = {name for name, each in memory.items() if _is_absent(each)}
    may_have_address = any(type(each) is int and each >= _LOWEST_ADDRESS for each in arguments.values())
    if len(absent) == len(memory) and not (may_have_address and all(map(_is_meta, memory.values()))):
        return True
    return bool(absent) and _writes_only_absent(kernel, call, memory, absent)


def _is_meta(value: Any) -> bool:
    """The address of a fake tensor is made up, so only beside meta tensors is a large number a real address."""
    return type(base_of(value)) in PLAIN_TENSORS


def skip_launch(kernel: Any, call: Call) -> None:
    refuse_wrappers(call.flattened())
    if isinstance(kernel, Autotuner):  # for code that reads it after the launch
        kernel.best_config = kernel.configs[0]
        with contextlib.suppress(KeyError, TypeError):  # a symbolic size has no hash
            kernel.best_config = kernel.cache[key_of(kernel, call)]


def _is_memory(value: Any) -> bool:
    return is_descriptor(value) or (hasattr(value, "data_ptr") and not isinstance(value, int))


def _is_absent(value: Any) -> bool:
    base = base_of(value)
    if isinstance(base, Address):  # a Triton 3.2 descriptor is never empty, so only `data_ptr()` can have been null
        return base is not value and base.address < _LOWEST_ADDRESS
    return isinstance(base, FakeTensor) or (isinstance(base, torch.Tensor) and base.is_meta)


def _writes_only_absent(kernel: Any, call: Call, memory: dict[str, Any], absent: set[str]) -> bool:
    """For a launch that has real tensors too. False if the others are placeholders that the kernel leaves alone."""
    real = memory.keys() - absent
    devices = (getattr(base_of(memory[name]), "device", None) for name in real)
    accesses = _analyze(kernel, call, next((each for each in devices if each and each.type != "cpu"), None))
    used = {name for name in absent & _used(accesses) if not _is_empty(memory[name])}
    if not (written := real & accesses.operands(Access.WRITE)):
        return bool(absent & _used(accesses)) or not (real or accesses.untracked)
    if used:
        cause = (
            f"`{min(used)}` is a meta or fake tensor, so the kernel has no data with which to write `{min(written)}`."
        )
        raise UnsupportedLaunchError(explained(cause, "Allocate on the device of the inputs.", users_line()))
    return False


def _is_empty(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 0


def _has_only_null_addresses(kernel: Any, call: Call) -> bool:
    """For a launch without tensors. The `data_ptr()` of a meta tensor is a plain 0, plus the offset of a view."""
    numbers = {name: each for name, each in call.by_operand(kernel).items() if type(each) is int}
    if 0 not in numbers.values() or max(numbers.values()) >= _LOWEST_GPU_ADDRESS:
        return False
    for candidates in (list(numbers), [name for name, each in numbers.items() if each == 0]):
        with contextlib.suppress(CompilationError, RuntimeError):  # some number must keep its 32 bits
            addresses = [numbers[name] for name in _used(_analyze(kernel, call, None, candidates)) & numbers.keys()]
            return 0 in addresses and max(addresses) < _LOWEST_ADDRESS
    return False


def _analyze(kernel: Any, call: Call, device: torch.device | None, addresses: Collection[str] = ()) -> Accesses:
    """The accesses under all configs. `addresses` are integer operands that may stand for tensors."""
    function, target = compilable(jitted_function(kernel, "run")), target_for(device)
    wide = {each.name for each in function.params if not each.is_constexpr}.intersection(addresses)

    def widened(name: str, value: Any) -> Any:
        return value + _LOWEST_GPU_ADDRESS if name in wide else value  # only 64 bits make a pointer

    def analyze(configured: Call) -> Accesses:
        args = (*map(widened, function.arg_names, configured.args), *configured.args[len(function.arg_names) :])
        kwargs = {name: widened(name, each) for name, each in configured.kwargs.items() if name not in RUN_KEYWORDS}
        return find_accesses(function, Call(args, kwargs), target, addresses)

    return Accesses.union(compile_each(analyze, expand(kernel, call, lambda tuner, _: tuner.configs)))


def _used(accesses: Accesses) -> set[str]:
    return {*accesses.operands(Access.READ), *accesses.operands(Access.WRITE)}
