"""What the function returns, as data around the flat list of tensors that an artifact returns."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..description import constants
from ..errors import UncacheableError, explained

Rebuild = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]  # from the outputs and the inputs

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict}


def encode(value: Any, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor], class_path: Any) -> Any:
    """The function's result as JSON data, whose new tensors are added to `outputs`.

    `class_path` gives the path at which a call's circumstances have a class.
    """
    inner = functools.partial(encode, inputs=inputs, outputs=outputs, class_path=class_path)
    if isinstance(value, torch.Tensor):
        if (index := _position(value, inputs)) is not None:
            return {"input": index}
        if _position(value, outputs) is None:
            outputs.append(value)
        return {"output": _position(value, outputs)}
    if type(value) in _NUMBERS:
        return {"number": inner(torch.scalar_tensor(value, dtype=_NUMBERS[type(value)], device="cpu"))["output"]}
    if name := next((name for name, kind in _SEQUENCES.items() if type(value) is kind), None):
        return {name: [inner(item) for item in value]}
    if name := next((name for name, kind in _MAPPINGS.items() if type(value) is kind), None):
        return {name: [inner(item) for item in value.items()]}
    if isinstance(value, enum.Enum):
        return {"class": class_path(type(value)), "member": inner(value.value)}
    if (fields := _fields(value)) is not None:
        return {"class": class_path(type(value)), "fields": {name: inner(getattr(value, name)) for name in fields}}
    try:
        return {"constant": constants.encode(value)}
    except TypeError:
        remedy = "Return tensors and numbers, in tuples, lists, dicts, named tuples and dataclasses."
        raise UncacheableError(explained(f"The function returns a {type(value).__qualname__}.", remedy)) from None


def _position(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> int | None:
    return next((index for index, each in enumerate(tensors) if each is tensor), None)


def _fields(value: Any) -> Sequence[str] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        return names if isinstance(value, dict) else list(dict.fromkeys((*names, *getattr(value, "__dict__", ()))))
    if isinstance(value, tuple):  # the second is for what torch.max and the like return
        return getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    return None


def rebuilder(data: Any, find_class: Callable[[str], type]) -> Rebuild:
    """A function that makes the result which `encode` has turned into `data`."""
    inner = functools.partial(rebuilder, find_class=find_class)
    match data:
        case {"output": index}:
            return lambda outputs, inputs: outputs[index]
        case {"input": index}:
            return lambda outputs, inputs: inputs[index]
        case {"number": index}:
            return lambda outputs, inputs: outputs[index].item()
        case {"constant": stored}:
            value = constants.decode(stored)
            return lambda outputs, inputs: value
        case {"class": path, "member": value}:
            member = find_class(path)(inner(value)((), ()))
            return lambda outputs, inputs: member
        case {"class": path, "fields": fields}:
            make = functools.partial(_instance, find_class(path), list(fields))
            return _assembled(make, list(map(inner, fields.values())))
    ((name, items),) = data.items()
    return _assembled((_SEQUENCES | _MAPPINGS)[name], list(map(inner, items)))


def _assembled(make: Callable[[list[Any]], Any], parts: list[Rebuild]) -> Rebuild:
    return lambda outputs, inputs: make([part(outputs, inputs) for part in parts])


def _instance(cls: Any, names: list[str], values: list[Any]) -> Any:
    if issubclass(cls, tuple):
        return cls._make(values) if hasattr(cls, "_make") else cls(values)
    if issubclass(cls, dict):  # as in Hugging Face's outputs, whose `__post_init__` fills the dict
        return cls(**dict(zip(names, values, strict=True)))
    instance = object.__new__(cls)  # `__post_init__` has had its effect in the trace
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance
