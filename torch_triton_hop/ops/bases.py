"""Finds the tensor that a view was taken from during functionalization, and gives it a new value.

`Tensor._base` is autograd's record, and is empty after `detach()`, `.data` or `view(dtype)` and in inference
mode. Functionalization's own storages know the truth but do not tell, so note each base as it is created.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ..compat.private import detect_fake_mode
from ..errors import NotInstalledError, UnsupportedModeError, explained
from .distances import byte_distance, fixed_distance
from .strides import has_strides

_bases: "weakref.WeakValueDictionary[int, FunctionalTensor]" = weakref.WeakValueDictionary()


def patch_functional_tensor(original_new: Callable[..., FunctionalTensor]) -> Any:
    def new(*args: Any, **kwargs: Any) -> FunctionalTensor:
        tensor = original_new(*args, **kwargs)
        if tensor.layout is torch.strided:
            storage = _storage(tensor)
            base = _bases.setdefault(storage, tensor) if tensor.is_base_tensor() else _bases.get(storage)
            if base is not None and base is not tensor:
                tensor._triton_hop_base = base  # it must live as long as its views
        return tensor

    return staticmethod(new)


def patch_unwrap_for_metadata(original_unwrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Unwrapping makes a view of a written base again, and a size that depends on data gets a new symbol then.

    This pass traces nothing, so no node could bind that symbol.
    """

    def from_fun(value: Any) -> Any:
        if (mode := detect_fake_mode()) is None or mode.shape_env is None:
            return original_unwrap(value)
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            return original_unwrap(value)

    return from_fun


def find_base(tensor: torch.Tensor) -> FunctionalTensor | None:
    """The functional tensor that this one is a view of, or the tensor itself if it is no view."""
    if not isinstance(tensor, FunctionalTensor) or tensor.layout is not torch.strided:
        return None
    base = _bases.get(_storage(tensor))
    if base is not None and _storage(base) == _storage(tensor):  # set_() can give it another
        return base
    return tensor if tensor.is_base_tensor() else None


def base_of(tensor: torch.Tensor) -> FunctionalTensor:
    if (base := find_base(tensor)) is not None:
        return base
    cause = "A Triton launch is being functionalized, but the tensor behind one of its views is not known."
    remedy = "Call torch_triton_hop.install() first, and use torch.compile rather than torch.func.functionalize."
    raise NotInstalledError(explained(cause, remedy))


def _storage(tensor: FunctionalTensor) -> int:
    return tensor.elem.untyped_storage()._cdata


def functionalizing(ctx: Any) -> Any:
    """Turns the functional mode back on, which is off while it calls our rules.

    `torch.func.functionalize` has no mode, and is refused further on.
    """
    return getattr(ctx, "mode", contextlib.nullcontext())


def update(ctx: Any, base: torch.Tensor, value: torch.Tensor, is_hidden: bool = True) -> None:
    """Gives the base a new value. Autograd is told of it only if it is not hidden."""
    # AOTAutograd adds up the changes that are hidden and those without gradients, so none may count as both.
    with torch.inference_mode(False) if is_hidden else contextlib.nullcontext():
        ctx.replace(base, value)
    if is_hidden:
        ctx.mark_mutation_hidden_from_autograd(base)
    ctx.commit_update(base)
    ctx.sync(base)


def restore_eager_strides(ctx: Any, base: torch.Tensor) -> None:
    """Copies the base's value into the strides that it has in eager, if it has lost them.

    `x.add_(1)` becomes `x + 1`, whose strides need not be those of `x`. The wrapper still has the old ones.
    A write through `x.conj()` makes the value a conjugate view, whose memory has other signs.
    """
    value = ctx.unwrap_tensors(base)
    has_other_signs = lazy_signs(value) != lazy_signs(base)
    if has_other_signs and any(lazy_signs(base)):
        raise lazy_signs_error()
    if has_other_signs or not has_strides(value, base.stride()):
        with ctx.redispatch_to_next():
            restrided = torch.ops.aten.copy.default(value.new_empty_strided(value.shape, base.stride()), value)
        update(ctx, base, restrided)


def lazy_signs(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def lazy_signs_error() -> UnsupportedModeError:
    cause = "A kernel is given an input that is a conjugate or negative view, and the graph writes that input."
    return UnsupportedModeError(explained(cause, "Pass the tensor itself, and take the view in the compiled code."))


def byte_offset(ctx: Any, view: torch.Tensor, base: torch.Tensor) -> Any:
    # Unwrapping makes a stale view again, and all its siblings from `unbind` or `split`. Its wrapper mostly will do.
    has_moved = fixed_distance(base, ctx.unwrap_tensors(base)) != 0
    if not has_moved and (distance := fixed_distance(view, base)) is not None:
        return distance
    view, base = ctx.unwrap_tensors((view, base))
    if (distance := fixed_distance(view, base)) is not None:
        return distance
    with ctx.redispatch_to_next():
        return byte_distance(view, base)
