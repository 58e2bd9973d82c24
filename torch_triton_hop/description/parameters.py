"""The kinds of value that a kernel's parameter can be given.

An *operand* is a tensor or a number that reaches the kernel at run time. It is named after its parameter;
inside a tuple the position is added, as in "strides.1".
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import constants


@dataclasses.dataclass(frozen=True)
class Pointer:
    dtype: str  # torch's name for it, or Triton's after triton.reinterpret


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor. The operand is its tensor; its other fields are in `Launch.descriptors`."""

    dtype: str
    kind: str = ""  # a key of DESCRIPTOR_TYPES


@dataclasses.dataclass(frozen=True)
class DataPtr:
    """The operand is a tensor, and the kernel is given its address as an integer."""


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number, which Triton types and specializes by its value at run time."""


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any


@dataclasses.dataclass(frozen=True)
class Group:
    """A tuple argument."""

    items: tuple["Parameter", ...]
    fields: tuple[str, ...] | None


Operand = Pointer | Descriptor | DataPtr | Scalar
Parameter = Operand | Constant | Group


def item_name(group: str, index: int) -> str:
    return f"{group}.{index}"


def parameter_name(operand: str) -> str:
    return operand.partition(".")[0]


def dtype_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a (nested) tuple argument under their operand names; any other argument as it is."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from leaves(item_name(name, index), item)
    else:
        yield name, value


def operands_in(name: str, parameter: Parameter) -> Iterator[tuple[str, Operand]]:
    if isinstance(parameter, Group):
        for index, item in enumerate(parameter.items):
            yield from operands_in(item_name(name, index), item)
    elif not isinstance(parameter, Constant):
        yield name, parameter


def build_argument(name: str, parameter: Parameter, value_of: Callable[[str, Operand], Any]) -> Any:
    if isinstance(parameter, Group):
        items = (build_argument(item_name(name, index), item, value_of) for index, item in enumerate(parameter.items))
        return constants.make_tuple(items, parameter.fields)
    return parameter.value if isinstance(parameter, Constant) else value_of(name, parameter)


def encode_parameters(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    return {name: _encode(parameter) for name, parameter in parameters.items()}


def decode_parameters(data: Mapping[str, Any]) -> dict[str, Parameter]:
    return {name: _decode(item) for name, item in data.items()}


def _encode(parameter: Parameter) -> Any:
    match parameter:
        case Pointer(dtype):
            return f"pointer {dtype}"
        case Descriptor(dtype, kind):
            return f"descriptor {dtype} {kind}".rstrip()
        case DataPtr():
            return "data_ptr"
        case Constant(value):
            return {"constant": constants.encode(value)}
        case Group(items, fields):
            return constants.encode_tuple([_encode(item) for item in items], fields)
        case Scalar():
            return "scalar"
    raise TypeError(f"{parameter!r} has no JSON form")


def _decode(data: Any) -> Parameter:
    match data.split() if isinstance(data, str) else data:
        case ["pointer", dtype]:
            return Pointer(dtype)
        case ["descriptor", dtype, *kind]:
            return Descriptor(dtype, *kind)
        case ["data_ptr"]:
            return DataPtr()
        case ["scalar"]:
            return Scalar()
        case {"constant": value}:
            return Constant(constants.decode(value))
        case {"tuple": items}:
            return Group(tuple(map(_decode, items)), tuple(data["fields"]) if "fields" in data else None)
    raise ValueError(f"unknown parameter {data!r}")
