"""Compile-time values as JSON. Decoding evaluates nothing."""

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from ..compat.triton_language import KERNEL_TYPES
from .kernel_id import KernelId, import_object, put_at

# A class that is defined in a function cannot be imported. Equal names are told apart by a number.
_classes: dict[str, list[type]] = {}


def encode(value: Any) -> Any:
    """The value as JSON data. Raises TypeError for one that `decode` would not give back the same."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, tuple):
        return encode_tuple([encode(item) for item in value], getattr(value, "_fields", None))
    if type(value) is list:
        return {"list": [encode(item) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": encode_values(value)}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    if _is_torch_dtype(value):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    if type(value) is tl.constexpr:
        return {"constexpr": encode(value.value)}
    if isinstance(value, (JITCallable, *KERNEL_TYPES)):
        return {"function": str(KernelId.of(value))}
    if isinstance(value, enum.Enum):
        return {"enum": _class_name(type(value)), "value": encode(value.value)}
    if is_frozen_record(type(value)):
        return {"record": _class_name(type(value)), "values": encode_values(vars(value))}
    raise TypeError(f"a constant of type {type(value).__qualname__} cannot be stored in a graph")


def decode(data: Any) -> Any:
    match data:
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return make_tuple(map(decode, items), data.get("fields"))
        case {"list": items}:
            return [decode(item) for item in items]
        case {"dict": items}:
            return decode_values(items)
        case {"dtype": name}:
            return tl.dtype(name)
        case {"torch_dtype": name} if _is_torch_dtype(dtype := import_object("torch", name)):
            return dtype
        case {"constexpr": value}:
            return tl.constexpr(decode(value))
        case {"function": identity}:
            return KernelId.parse(identity).resolve()
        case {"enum": name, "value": value}:
            return _decode_member(named_class(name), decode(value))
        case {"record": name, "values": values}:
            return make_record(named_class(name), decode_values(values))
        case dict() | list():
            raise ValueError(f"unknown constant {data!r}")
    return data


def encode_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: encode(value) for name, value in values.items()}


def decode_values(data: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decode(item) for name, item in data.items()}


def is_frozen_record(cls: Any) -> bool:
    """Whether it is a frozen dataclass without slots, as Gluon's layouts are."""
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen and not hasattr(cls, "__slots__")  # type: ignore[union-attr]


def make_record(cls: type, values: Mapping[str, Any]) -> Any:
    """An instance of a frozen dataclass with these fields, made without running its constructor."""
    if not is_frozen_record(cls):
        raise TypeError(f"{cls} is not a frozen dataclass")
    record: Any = object.__new__(cls)
    vars(record).update(values)
    return record


def _is_torch_dtype(value: Any) -> bool:
    """By name, since this module must not import torch."""
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _decode_member(cls: Any, value: Any) -> enum.Enum:
    if not issubclass(cls, enum.Enum):
        raise TypeError(f"{cls} is not an enum")
    return cls(value)


def _class_name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    namesakes = _classes.setdefault(name, [])
    if cls not in namesakes:
        namesakes.append(cls)
    return f"{name}#{namesakes.index(cls)}"


def adopt_class(text: str, cls: type) -> None:
    """Has `cls` stand for the class that another process has named so."""
    name, _, number = text.rpartition("#")
    put_at(_classes.setdefault(name, []), int(number), cls)


def named_class(text: str) -> type:
    name, _, number = text.rpartition("#")
    if int(number) < len(_classes.get(name, ())):
        return _classes[name][int(number)]
    try:
        return import_object(*name.split(":"))
    except ImportError as error:
        raise ValueError(f"the class {name} cannot be imported ({error})") from error


def encode_tuple(items: list[Any], fields: Iterable[str] | None) -> dict[str, Any]:
    return {"tuple": items} if fields is None else {"tuple": items, "fields": list(fields)}


def make_tuple(items: Iterable[Any], fields: Iterable[str] | None) -> tuple[Any, ...]:
    """A tuple, which is a named one if there are `fields`.

    A kernel sees only the field names of a named tuple, so its class need not be the user's.
    """
    return tuple(items) if fields is None else _named_tuple(tuple(fields))(*items)


@functools.lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", fields, rename=True)
