"""Raises WrapperTensorError when a kernel is given a wrapper subclass, such as a DTensor.

A wrapper's `data_ptr()` is null, and Triton would pass that to the kernel. Checking each argument would slow every
launch. So the wrapper classes get a `data_ptr` that raises when Triton calls it, and plain tensors pay nothing.
"""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import triton.language as tl
from triton.runtime.jit import JITFunction, TensorWrapper

from ..compat.frames import never_compiled
from ..compat.private import (
    DisableTorchFunction,
    FakeTensor,
    FunctionalTensor,
    is_functorch_wrapped,
    is_traceable_wrapper_subclass,
)
from ..compat.triton_descriptors import DESCRIPTOR_TYPES
from ..description.address import Address
from ..description.parameters import leaves
from ..errors import WrapperTensorError, explained
from ..utils.patching import Undo, replace
from ..utils.user_code import runs_tritons_code, runs_users_code, users_line
from .kernel_search import frames_reach_kernel

# The commonest types of arguments, which an eager launch tells by one lookup. An int may be an address.
PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
NO_MEMORY = frozenset((bool, float, str, types.NoneType, types.FunctionType, tl.dtype, tl.constexpr, JITFunction))
_WITH_BASE = (TensorWrapper, *DESCRIPTOR_TYPES.values())

# By name, because importing these classes is slow, and some builds of torch lack them.
_REMEDIES = {
    "DTensor": "Call the kernel through `torch.distributed.tensor.experimental.local_map`, or pass `to_local()`.",
    "AsyncCollectiveTensor": "Pass what `torch.distributed._functional_collectives.wait_tensor` returns for it.",
    "NestedTensor": "Pass its `values()` and `offsets()`.",
}


def wrapper_error(kind: type, location: str | None = None) -> WrapperTensorError:
    """The error for a kernel that is given a wrapper of this class."""
    cause = f"This {kind.__qualname__} only wraps other tensors, so it has no address that a kernel could use."
    remedies = (_REMEDIES[each.__name__] for each in kind.__mro__ if each.__name__ in _REMEDIES)
    return WrapperTensorError(explained(cause, next(remedies, "Pass the plain tensor inside it."), location))


def refuse_transformed(tensor: torch.Tensor, location: str | None = None) -> None:
    """Raises WrapperTensorError if `grad` or another transform has wrapped the real or traced tensor."""
    if is_functorch_wrapped(tensor):
        cause = "A kernel is given a tensor that a `torch.func` transform has wrapped, so it has no address."
        remedy = (
            "Launch in the `forward` of an autograd.Function that has `setup_context`. For a launch in `backward`, "
            "apply a second such Function there."
        )
        raise WrapperTensorError(explained(cause, remedy, location)) from None


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a real or a traced tensor only wraps others, and has no memory of its own."""
    if not _may_wrap(type(tensor)):
        return False
    with DisableTorchFunction():
        return is_traceable_wrapper_subclass(tensor) or _is_null(tensor, torch.Tensor.data_ptr(tensor))


def _may_wrap(kind: Any) -> bool:
    dispatches = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not issubclass(kind, FakeTensor | FunctionalTensor)


def _is_null(tensor: torch.Tensor, address: int) -> bool:
    """Whether the tensor, whose `data_ptr()` is `address`, lacks memory.

    An empty tensor's address is null even if it is no wrapper, so there the class decides.
    """
    if tensor.numel() == 0:
        return is_traceable_wrapper_subclass(tensor)
    return address in (0, tensor.storage_offset() * tensor.element_size())


class NullAddress(int):
    """A wrapper's `data_ptr()`. It is an ordinary number to all but Triton, which asks each argument for `data_ptr`."""

    kind: type

    @staticmethod
    def of(kind: type, value: int) -> "NullAddress":
        address = NullAddress(value)
        address.kind = kind
        return address

    @never_compiled
    def data_ptr(self) -> NoReturn:
        raise wrapper_error(self.kind, users_line())

    @never_compiled
    def __add__(self, other: Any) -> Any:
        return NullAddress.of(self.kind, int(self) + other) if isinstance(other, int) else NotImplemented

    @never_compiled
    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) is int else super().__sub__(other)

    @never_compiled
    def __mod__(self, modulus: Any) -> Any:
        if runs_tritons_code(sys._getframe(1)):  # it tests the alignment of a Triton 3.2 descriptor
            self.data_ptr()
        return super().__mod__(modulus)

    __radd__ = __add__

    def __reduce__(self) -> Any:
        return int, (int(self),)


@never_compiled
def refuse_wrappers(arguments: Iterable[Any]) -> None:
    """Raises WrapperTensorError if any real argument is a wrapper, or comes from the address of one.

    A wrapper whose class has a working `data_ptr` of its own passes.
    """
    for _, value in leaves("", tuple(arguments)):
        if isinstance(value := base_of(value), torch.Tensor) and is_functorch_wrapped(value):
            refuse_transformed(value, users_line())
        if isinstance(value, Address) or (isinstance(value, torch.Tensor) and _may_wrap(type(value))):
            value = value.data_ptr()
        if isinstance(value, NullAddress):
            raise wrapper_error(value.kind, users_line()) from None


def base_of(argument: Any) -> Any:
    """What is behind a descriptor or the result of `triton.reinterpret`. Any other argument stays."""
    while isinstance(argument, _WITH_BASE):
        argument = argument.base
    return argument


def patch_interpreted_run(original_run: Callable[..., Any]) -> Callable[..., Any]:
    """Checks each launch under TRITON_INTERPRET=1, where Triton asks for storages and not for addresses."""

    @functools.wraps(original_run)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        refuse_wrappers((*args, *kwargs.values()))
        return original_run(kernel, *args, **kwargs)

    return run


def mark_null_addresses() -> Undo:
    """Overrides `data_ptr` in each present or future subclass that may be a wrapper and has none of its own."""
    marked: weakref.WeakSet[Any] = weakref.WeakSet()

    def mark(kind: Any) -> None:
        if _may_wrap(kind) and kind.data_ptr is torch.Tensor.data_ptr:
            kind.data_ptr = _make_data_ptr(kind)
            marked.add(kind)

    def __init_subclass__(kind: Any, **options: Any) -> None:
        super(torch.Tensor, kind).__init_subclass__(**options)
        mark(kind)

    def unmark() -> None:
        for kind in marked:
            del kind.data_ptr

    stack = contextlib.ExitStack()
    stack.callback(unmark)
    stack.enter_context(replace(torch.Tensor, "__init_subclass__", classmethod(__init_subclass__)))
    for kind in _subclasses(torch.Tensor):
        mark(kind)
    return Undo(stack.close)


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _make_data_ptr(owner: Any) -> Callable[[Any], Any]:
    @never_compiled
    def data_ptr(tensor: Any) -> Any:
        address = super(owner, tensor).data_ptr()
        if type(address) is not int or not _is_null(tensor, address):  # while it is traced, it is no int
            return address
        if runs_tritons_code(caller := sys._getframe(1)):
            raise wrapper_error(type(tensor), users_line())
        return NullAddress.of(type(tensor), address) if _may_reach_kernel(caller) else address

    return data_ptr


def _may_reach_kernel(caller: types.FrameType) -> bool:
    """Whether the caller may give the address to a kernel. Other code gets the plain int, as without the plugin."""
    if not runs_users_code(caller):
        return caller.f_globals.get("__name__", "").startswith(__name__.partition(".")[0])
    return frames_reach_kernel([(caller.f_code, caller.f_globals, caller.f_locals)])


DATA_PTR_CODE = _make_data_ptr(None).__code__  # Dynamo would inline it for a subclass that it cannot trace


def inner_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """The plain tensors in a wrapper that can be traced, each with the attributes that lead to it."""
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from inner_tensors(getattr(value, name), (*path, name))
    elif path and isinstance(value, torch.Tensor) and value.layout is torch.strided:
        yield path, value
