"""Lays out one compiled kernel's parameters as the tables that launcher.c reads."""

import array
import dataclasses
import struct
from collections.abc import Sequence
from typing import Any

from ..compat.triton_binary import SCRATCH_POINTERS, needs_only_plain_launch, operand_types, tensor_map_format
from ..description.launch import Launch
from ..description.parameters import DataPtr, Descriptor, Pointer

_WORD, _INT32, _FLOAT32, _MAP = range(4)
_MAX_RANK = 5
_WARP_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Slot:
    """In a launch template: the value of the operand at this position of each call."""

    index: int


def filled(template: Launch, operands: Sequence[Any]) -> Launch:
    return template.map(lambda value: operands[value.index] if isinstance(value, Slot) else value)


class NotCovered(Exception):
    """The launch needs something that only Triton's own launcher does."""


@dataclasses.dataclass
class Tables:
    header: list[int]
    parameters: list[list[int]] = dataclasses.field(default_factory=list)
    maps: list[list[int]] = dataclasses.field(default_factory=list)

    def as_bytes(self) -> list[bytes]:
        tables = [self.header], self.parameters, self.maps
        return [array.array("q", [cell for row in rows for cell in row]).tobytes() for rows in tables]


def lay_out(template: Launch, example: Launch, binary: Any, device: int) -> Tables:
    """`binary` is what Triton compiled for `example`, which is `template` with its slots filled."""
    metadata = binary.metadata
    if not needs_only_plain_launch(metadata):
        raise NotCovered
    tables = Tables([binary.function, device, _WARP_SIZE * metadata.num_warps, metadata.shared, *_terms(template.grid)])
    types = {name: each.name for name, each in operand_types(binary.src).items()}
    for name, operand in template.description.operands.items():
        if isinstance(operand, Descriptor):
            _add_descriptor(tables, template, name, metadata)
        elif isinstance(operand, DataPtr) and types[name] not in ("i64", "u64"):
            raise NotCovered  # a null address
        elif isinstance(operand, Pointer | DataPtr):
            tables.parameters.append([_WORD, *_address(template, name)])
        elif types.get(name, "constexpr") != "constexpr":  # Triton compiles a 1 or a constexpr into the binary
            _add_number(tables, _scalar_kind(types[name], example.operands[name]), template.operands[name])
    for _ in range(SCRATCH_POINTERS):
        _add_number(tables, _WORD, 0)
    return tables


def _scalar_kind(type_name: str, example: Any) -> int:
    """A site makes a new plan when a value leaves the example's class, so the example speaks for them all."""
    if type(example) is float and type_name in ("fp32", "fp64"):
        return _FLOAT32 if type_name == "fp32" else _WORD
    if type(example) is bool and type_name in ("u1", "i1"):
        return _WORD  # the machine is little-endian, so the kernel finds the low byte first
    if type(example) is int and type_name == "i32":
        return _INT32
    if type(example) is int and type_name == ("i64" if example < 2**63 else "u64"):
        return _WORD
    raise NotCovered  # an annotation asks for a conversion


def _add_descriptor(tables: Tables, template: Launch, name: str, metadata: Any) -> None:
    fields, index = template.descriptors[name], len(tables.maps)
    layout = tensor_map_format(metadata, index, fields)
    shape, strides = fields["shape"], fields["strides"]
    if layout is None or len(layout.box) != len(shape):
        raise NotCovered
    unused = [0] * (_MAX_RANK - len(shape))
    head = [len(shape), layout.element_type, layout.element_size, layout.swizzle, fields["padding"] == "nan"]
    sizes = _terms([*shape, *unused, *strides, *unused])
    tables.maps.append([*head, *layout.box, *unused, *_address(template, name), *sizes])
    _add_number(tables, _MAP, index)
    for size in shape:
        _add_number(tables, _INT32, size)
    for stride in strides:
        _add_number(tables, _WORD, stride)


def _add_number(tables: Tables, kind: int, value: Any) -> None:
    tables.parameters.append([kind, *_terms([value, 0])])


def _address(template: Launch, name: str) -> list[int]:
    return _terms([template.operands[name], template.offsets.get(name, 0)])


def _terms(values: Any) -> list[int]:
    return [cell for value in values for cell in ([value.index, 0] if isinstance(value, Slot) else [-1, _bits(value)])]


def _bits(number: int | float) -> int:
    """The 64 bits of a constant, as a signed integer."""
    raw = struct.pack("d", number) if isinstance(number, float) else struct.pack("Q", number % 2**64)
    return struct.unpack("q", raw)[0]
