"""Finds the tensor that a view was taken from, during functionalization.

`Tensor._base` is autograd's record, and is empty after `detach()`, `.data` or `view(dtype)` and in inference
mode. Functionalization's own storages know the truth but do not tell, so note each base as it is created.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ..errors import NotInstalledError, explained

_bases: "weakref.WeakValueDictionary[int, FunctionalTensor]" = weakref.WeakValueDictionary()


def noting_bases(original_new: Callable[..., FunctionalTensor]) -> Any:
    def new(*args: Any, **kwargs: Any) -> FunctionalTensor:
        tensor = original_new(*args, **kwargs)
        if tensor.layout is torch.strided:
            storage = _storage(tensor)
            base = _bases.setdefault(storage, tensor) if tensor.is_base_tensor() else _bases.get(storage)
            if base is not None and base is not tensor:
                tensor._triton_hop_base = base  # it must live as long as its views
        return tensor

    return staticmethod(new)


def base_of(tensor: torch.Tensor) -> FunctionalTensor:
    """The functional tensor that this one is a view of, or the tensor itself if it is no view."""
    if isinstance(tensor, FunctionalTensor):
        base = _bases.get(_storage(tensor))
        if base is not None and _storage(base) == _storage(tensor):  # set_() can give it another
            return base
        if tensor.is_base_tensor():
            return tensor
    cause = "A Triton launch is being functionalized, but the tensor behind one of its views is not known."
    remedy = "Call torch_triton_hop.install() first, and use torch.compile rather than torch.func.functionalize."
    raise NotInstalledError(explained(cause, remedy))


def _storage(tensor: FunctionalTensor) -> int:
    return tensor.elem.untyped_storage()._cdata
