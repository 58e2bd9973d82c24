"""Stores the structure of the function's result as JSON, and rebuilds the result from an artifact's flat outputs.

A pytree spec would not do: a result may also hold sizes, inputs, views of inputs, and classes that are not registered.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat.private import storage_address
from ..description import constants
from ..errors import UncacheableError, explained
from .guards.walk import is_plain_memory

Rebuild = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]  # from the outputs and the inputs

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict}


@dataclasses.dataclass
class Encoder:
    """Turns the function's result into JSON data, and adds its new tensors to `outputs`."""

    reals: Sequence[torch.Tensor]
    inputs: Sequence[torch.Tensor]  # their fakes
    outputs: list[torch.Tensor]
    class_path: Callable[[type], str]  # where a later call finds a class: a guard's path, or an importable name

    def encode(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if type(value) in _NUMBERS:
            number = torch.scalar_tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
            return {"number": self._tensor(number)["output"]}
        if name := next((name for name, kind in _SEQUENCES.items() if type(value) is kind), None):
            return {name: list(map(self.encode, value))}
        if name := next((name for name, kind in _MAPPINGS.items() if type(value) is kind), None):
            return {name: list(map(self.encode, value.items()))}
        if isinstance(value, enum.Enum):
            return {"class": self.class_path(type(value)), "member": self.encode(value.value)}
        if (names := _fields(value)) is not None:
            fields = {name: self.encode(getattr(value, name)) for name in names}
            return {"class": self.class_path(type(value)), "fields": fields}
        try:
            return {"constant": constants.encode(value)}
        except TypeError:
            remedy = "Return tensors and numbers, in tuples, lists, dicts, named tuples and dataclasses."
            raise UncacheableError(explained(f"The function returns a {type(value).__qualname__}.", remedy)) from None

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        for index, (real, fake) in enumerate(zip(self.reals, self.inputs, strict=True)):
            if tensor is real or tensor is fake:
                return {"input": index}
            is_view = storage_address(tensor) == storage_address(fake) and is_plain_memory(tensor)
            if is_view and not real.requires_grad:
                # The view is taken outside of the artifact, since a package returns a copy if it writes the input.
                start = tensor.storage_offset() * tensor.element_size() - fake.storage_offset() * fake.element_size()
                layout = self.encode((tensor.dtype, tuple(tensor.shape), tensor.stride(), start))
                return {"view": index, "layout": layout}
        if _position(tensor, self.outputs) is None:
            self.outputs.append(tensor)
        return {"output": _position(tensor, self.outputs)}


def _position(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> int | None:
    return next((index for index, each in enumerate(tensors) if each is tensor), None)


def _fields(value: Any) -> Sequence[str] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        return names if isinstance(value, dict) else list(dict.fromkeys((*names, *getattr(value, "__dict__", ()))))
    if isinstance(value, tuple):  # the second is for what torch.max and the like return
        return getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    return None


def make_rebuilder(data: Any, find_class: Callable[[str], type]) -> Rebuild:
    """A function that makes the result which an Encoder has turned into `data`."""
    inner = functools.partial(make_rebuilder, find_class=find_class)
    match data:
        case {"output": index}:
            return lambda outputs, inputs: outputs[index]
        case {"input": index}:
            return lambda outputs, inputs: inputs[index]
        case {"view": index, "layout": stored}:
            layout = inner(stored)
            return lambda outputs, inputs: _make_view(inputs[index], *layout(outputs, inputs))
        case {"number": index}:
            return lambda outputs, inputs: outputs[index].item()
        case {"constant": stored}:
            value = constants.decode(stored)
            return lambda outputs, inputs: value
        case {"class": path, "member": value}:
            member = find_class(path)(inner(value)((), ()))
            return lambda outputs, inputs: member
        case {"class": path, "fields": fields}:
            make = functools.partial(_make_instance, find_class(path), list(fields))
            return _combine(make, list(map(inner, fields.values())))
    ((name, items),) = data.items()
    return _combine((_SEQUENCES | _MAPPINGS)[name], list(map(inner, items)))


def _make_view(base: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, start: int) -> torch.Tensor:
    """`start` is in bytes from that of `base`."""
    offset = (base.storage_offset() * base.element_size() + start) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


def _combine(make: Callable[[list[Any]], Any], parts: list[Rebuild]) -> Rebuild:
    return lambda outputs, inputs: make([part(outputs, inputs) for part in parts])


def _make_instance(cls: Any, names: list[str], values: list[Any]) -> Any:
    if issubclass(cls, tuple):
        return cls._make(values) if hasattr(cls, "_make") else cls(values)
    if issubclass(cls, dict):  # as in Hugging Face's outputs, whose `__post_init__` fills the dict
        return cls(**dict(zip(names, values, strict=True)))
    instance = object.__new__(cls)  # `__post_init__` has had its effect in the trace
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance
