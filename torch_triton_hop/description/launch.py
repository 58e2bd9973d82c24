"""A launch, split into what is fixed (the description) and what a graph computes (the operands).

An *operand* is a tensor or a number that reaches the kernel at run time. It is named after its parameter;
inside a tuple the position is added, as in "strides.1".
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import DescriptionFormatError, explained
from . import constants
from .identity import KernelId

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Pointer:
    dtype: str  # torch's name for it, or Triton's after triton.reinterpret


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor. The operand is its tensor; its other fields are in `Launch.descriptors`."""

    dtype: str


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


Operand = Pointer | Descriptor | Scalar
Parameter = Operand | Constant | Group


class Call(NamedTuple):
    """What goes between the parentheses of `kernel[grid](...)`, launch options included."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Description:
    """Travels through graphs as JSON text, which every cache can hash and `torch.export` can store."""

    kernel: KernelId
    parameters: Mapping[str, Parameter]  # in the kernel's order; constants left at their default are absent
    positional: int  # how many were passed by position: a parameter named `num_stages` is an option only by keyword
    options: Mapping[str, Any]  # num_warps and the like
    writes: tuple[str, ...] = ()  # operands that the kernel may write through
    reports: bool = False  # it prints or asserts
    untracked: bool = False  # it follows addresses of unknown origin, or stores addresses

    def to_text(self) -> str:
        data = {
            "kernel": str(self.kernel),
            "parameters": {name: _encode(parameter) for name, parameter in self.parameters.items()},
            "positional": self.positional,
            "options": {name: constants.encode(value) for name, value in self.options.items()},
            "writes": list(self.writes),
            "reports": self.reports,
            "untracked": self.untracked,
        }
        return json.dumps({**{key: value for key, value in data.items() if value}, "version": FORMAT_VERSION})

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def from_text(text: str) -> "Description":
        try:
            data = json.loads(text)
            if data["version"] != FORMAT_VERSION:
                raise ValueError(f"its format version is {data['version']!r}, and ours is {FORMAT_VERSION}")
            return Description(
                KernelId.parse(data["kernel"]),
                {name: _decode(parameter) for name, parameter in data["parameters"].items()},
                data.get("positional", 0),
                {name: constants.decode(value) for name, value in data.get("options", {}).items()},
                tuple(data.get("writes", ())),
                data.get("reports", False),
                data.get("untracked", False),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            remedy = "Upgrade torch_triton_hop, or capture the graph again."
            raise DescriptionFormatError(explained(f"Cannot read a launch description: {error}.", remedy)) from error

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        """In the order in which the compiled kernel takes them."""
        return {name: leaf for item in self.parameters.items() for name, leaf in _operands(*item)}

    @functools.cached_property
    def tensors(self) -> list[str]:
        return [name for name, operand in self.operands.items() if not isinstance(operand, Scalar)]

    def call_arguments(self, value_of: Callable[[str, Operand], Any]) -> "Call":
        values = [(name, _build(name, parameter, value_of)) for name, parameter in self.parameters.items()]
        args = tuple(value for _, value in values[: self.positional])
        return Call(args, {**dict(values[self.positional :]), **self.options})


@dataclasses.dataclass(frozen=True)
class Launch:
    """A description with values. Each stage has its own kind: proxies, fake tensors, Inductor IR, real tensors."""

    description: Description
    grid: Sequence[Any]  # three sizes
    operands: Mapping[str, Any]
    descriptors: Mapping[str, Mapping[str, Any]]  # by operand: every field of a TensorDescriptor but `base`
    offsets: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by operand: bytes added to its address

    def values(self) -> dict[str, Any]:
        """Everything but the description, as nested dicts and lists."""
        return {"grid": self.grid, "operands": self.operands, "descriptors": self.descriptors, "offsets": self.offsets}

    def map(self, convert: Callable[[Any], Any]) -> "Launch":
        """The same launch with each value converted."""
        return Launch(self.description, **_converted(self.values(), convert))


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


# These recurse at the top level because a recursive closure is a reference cycle, which would keep tensors alive.


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _converted(item, convert) for key, item in value.items()}
    return [_converted(item, convert) for item in value] if isinstance(value, list | tuple) else convert(value)


def _build(name: str, parameter: Parameter, value_of: Callable[[str, Operand], Any]) -> Any:
    if isinstance(parameter, Group):
        items = (_build(item_name(name, index), item, value_of) for index, item in enumerate(parameter.items))
        return constants.make_tuple(items, parameter.fields)
    return parameter.value if isinstance(parameter, Constant) else value_of(name, parameter)


def _operands(name: str, parameter: Parameter) -> Iterator[tuple[str, Operand]]:
    if isinstance(parameter, Group):
        for index, item in enumerate(parameter.items):
            yield from _operands(item_name(name, index), item)
    elif not isinstance(parameter, Constant):
        yield name, parameter


def _encode(parameter: Parameter) -> Any:
    match parameter:
        case Pointer(dtype):
            return f"pointer {dtype}"
        case Descriptor(dtype):
            return f"descriptor {dtype}"
        case Constant(value):
            return {"constant": constants.encode(value)}
        case Group(items, fields):
            return constants.encode_tuple([_encode(item) for item in items], fields)
    return "scalar"


def _decode(data: Any) -> Parameter:
    match data.split() if isinstance(data, str) else data:
        case ["pointer", dtype]:
            return Pointer(dtype)
        case ["descriptor", dtype]:
            return Descriptor(dtype)
        case ["scalar"]:
            return Scalar()
        case {"constant": value}:
            return Constant(constants.decode(value))
        case {"tuple": items}:
            return Group(tuple(map(_decode, items)), tuple(data["fields"]) if "fields" in data else None)
    raise ValueError(f"unknown parameter {data!r}")
