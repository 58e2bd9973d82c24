"""Compile-time values as JSON. Decoding evaluates nothing."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from ..compat.triton_language import KERNEL_TYPES
from .identity import KernelId


def encode(value: Any) -> Any:
    """Raises TypeError for a value that would not come back the same."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, tuple):
        return encode_tuple([encode(item) for item in value], getattr(value, "_fields", None))
    if type(value) is list:
        return {"list": [encode(item) for item in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    if type(value) is tl.constexpr:
        return {"constexpr": encode(value.value)}
    if isinstance(value, (JITCallable, *KERNEL_TYPES)):
        return {"function": str(KernelId.of(value))}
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
            return {key: decode(item) for key, item in items.items()}
        case {"dtype": name}:
            return tl.dtype(name)
        case {"constexpr": value}:
            return tl.constexpr(decode(value))
        case {"function": identity}:
            return KernelId.parse(identity).resolve()
        case dict() | list():
            raise ValueError(f"unknown constant {data!r}")
    return data


def encode_tuple(items: list[Any], fields: Iterable[str] | None) -> dict[str, Any]:
    return {"tuple": items} if fields is None else {"tuple": items, "fields": list(fields)}


def make_tuple(items: Iterable[Any], fields: Iterable[str] | None) -> tuple[Any, ...]:
    """A kernel sees only the field names of a named tuple, so its class need not be the user's."""
    return tuple(items) if fields is None else _named_tuple(tuple(fields))(*items)


@functools.lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", fields, rename=True)
