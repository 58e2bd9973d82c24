"""Lays out a binary's parameters, and packs them into the tables that csrc/packed_launch.h reads.

A package's C++ is written from the same list of parameters.
"""

import array
import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...compat.frames import never_compiled
from ...compat.triton_binary import (
    TensorMapFormat,
    is_launchable,
    launch_settings,
    load_function,
    operand_types,
    tensor_map_format,
)
from ...description.launch import Launch
from ...description.parameters import DataPtr, Descriptor, Pointer, Scalar
from . import extension

_WORD, _INT32, _FLOAT32, _MAP, _SCRATCH = range(5)
_MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class Slot:
    """In a launch template: the value of the operand at this position of each call."""

    index: int


def fill_slots(template: Launch, operands: Sequence[Any]) -> Launch:
    """The template with `operands[slot.index]` in place of each Slot."""
    return template.map(lambda value: operands[value.index] if isinstance(value, Slot) else value)


class NotCovered(Exception):
    """The launch needs something that only Triton's own launcher does. The message says what."""


class Argument(NamedTuple):
    """What a launch passes for one operand. Each number in it is a Slot or a constant."""

    kind: type  # Pointer, Descriptor, DataPtr or Scalar
    value: Any  # the number, or the tensor's address
    example: Any = 0  # the value that the binary was chosen for
    offset: Any = None  # bytes added to the address
    fields: Mapping[str, Any] = {}  # of a descriptor


class BinaryParameter(NamedTuple):
    operand: str
    type: str  # Triton's name for it, such as "i32" or "*fp16"
    argument: Argument
    tensor_map: TensorMapFormat | None = None  # of a descriptor, unless it is no ordinary tiled tensor map


def template_arguments(template: Launch, examples: Mapping[str, Any]) -> dict[str, Argument]:
    return {
        name: Argument(
            type(operand),
            template.operands[name],
            examples[name],
            template.offsets.get(name),
            template.descriptors.get(name, {}),
        )
        for name, operand in template.description.operands.items()
    }


def list_parameters(binary: Any, arguments: Mapping[str, Argument]) -> list[BinaryParameter]:
    """The binary's parameters in the order in which the driver takes them, without the two for scratch memory.

    A descriptor becomes a tensor map, followed by its sizes and its strides.
    """
    parameters, maps = [], 0
    for name, known in operand_types(binary.src).items():
        argument = arguments.get(name)
        # Triton compiles a 1 or a constexpr into the binary. An address that is 1 now may be another next time.
        if known.name == "constexpr" and (argument is None or argument.kind is not DataPtr):
            continue
        if argument is None:
            raise NotCovered(f"the default of `{name}` is no number")
        if argument.kind is not Descriptor:
            parameters.append(BinaryParameter(name, known.name, argument))
            continue
        fields = argument.fields
        parameters.append(BinaryParameter(name, known.name, argument, tensor_map_format(binary.metadata, maps, fields)))
        parameters += [BinaryParameter(name, "i32", Argument(Scalar, size)) for size in fields["shape"]]
        parameters += [BinaryParameter(name, "i64", Argument(Scalar, stride)) for stride in fields["strides"]]
        maps += 1
    return parameters


def pack_launch(
    binary: Any, arguments: Mapping[str, Argument], grid: Sequence[Any], device: int, allocate: Callable[..., Any]
) -> Any:
    """The launcher's PackedLaunch. `device` must be current, and `allocate` is what triton.set_allocator takes."""
    if not is_launchable(binary.metadata):
        raise NotCovered("the binary is instrumented, has oversized shared memory, or is not for an NVIDIA GPU")
    launcher, (rows, maps) = extension.launcher(), _make_tables(list_parameters(binary, arguments))
    if (function := load_function(binary, device)) is None:
        raise NotCovered("the kernel is too large for the GPU")
    if len(rows) > launcher.MAX_PARAMETERS or len(maps) > launcher.MAX_MAPS:
        raise NotCovered(f"it has over {launcher.MAX_PARAMETERS} parameters or {launcher.MAX_MAPS} descriptors")
    header = [function, device, *launch_settings(binary.metadata), *_terms(grid)]
    tables = map(_as_bytes, ([header], rows, maps))
    subject = f"the Triton kernel `{binary.src.fn.__qualname__}`"
    # This holds the binary, with which the function would die.
    return launcher.PackedLaunch(*tables, binary.name, subject, functools.partial(_allocate_for, binary, allocate))


def _make_tables(parameters: Sequence[BinaryParameter]) -> tuple[list[list[int]], list[list[int]]]:
    """The rows of the C structs `Parameter` and `MapRecipe`."""
    rows, maps = [], list[list[int]]()
    for each in parameters:
        if each.argument.kind is Descriptor:
            rows.append([_MAP, *_terms([len(maps), 0])])
            maps.append(_map_recipe(each))
        else:
            rows.append([_parameter_kind(each), *_terms([each.argument.value, each.argument.offset or 0])])
    # The kernel's scratch memory, and then the profiler's.
    return [*rows, [_SCRATCH, *_terms([0, 0])], [_WORD, *_terms([0, 0])]], maps


def _map_recipe(parameter: BinaryParameter) -> list[int]:
    argument, tensor_map = parameter.argument, parameter.tensor_map
    if tensor_map is None:
        raise NotCovered("a descriptor is no tiled tensor map: the GPU has no TMA, or it is im2col or padded fp4")
    shape, strides = argument.fields["shape"], argument.fields["strides"]
    unused = [0] * (_MAX_RANK - len(shape))
    key = _terms([argument.value, argument.offset or 0, *shape, *unused, *strides, *unused])
    return [*tensor_map.head, *tensor_map.box, *unused, *key]


@never_compiled
def _allocate_for(binary: Any, allocate: Callable[[int, int, int], Any], size: int, stream: int) -> Any:
    return allocate(size, binary.metadata.global_scratch_align, stream)


def _parameter_kind(parameter: BinaryParameter) -> int:
    """How the launcher passes an address or a number.

    A launch is packed again when a number leaves its example's class, so the example speaks for them all.
    """
    kind, example, type_name = parameter.argument.kind, parameter.argument.example, parameter.type
    if kind is DataPtr and type_name not in ("i64", "u64"):
        raise NotCovered(f"`{parameter.operand}` is a null address")
    if kind is DataPtr or (kind is Pointer and type_name.startswith("*")):
        return _WORD
    if isinstance(example, float) and type_name in ("fp32", "fp64"):
        return _FLOAT32 if type_name == "fp32" else _WORD
    if isinstance(example, bool) and type_name in ("u1", "i1"):
        return _WORD  # the machine is little-endian, so the kernel finds the low byte first
    if isinstance(example, int) and type_name == "i32" and -(2**31) <= example < 2**31:
        return _INT32
    if isinstance(example, int) and type_name == ("i64" if example < 2**63 else "u64"):
        return _WORD
    raise NotCovered(f"an annotation asks to convert a Python {type(example).__name__} to {type_name}")


def _as_bytes(rows: list[list[int]]) -> bytes:
    return array.array("q", [cell for row in rows for cell in row]).tobytes()


def _terms(values: Any) -> list[int]:
    """Two cells for each value: a slot's index and 0, or -1 and a constant's bits."""
    cells = []
    for value in values:
        cells += [value.index, 0] if isinstance(value, Slot) else [-1, _bits(value)]
    return cells


def _bits(number: int | float) -> int:
    """The 64 bits of a constant, as a signed integer."""
    raw = struct.pack("d", number) if isinstance(number, float) else struct.pack("Q", number % 2**64)
    return struct.unpack("q", raw)[0]
