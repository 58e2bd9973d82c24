"""Lays out one compiled kernel's parameters as the tables that csrc/plan.h reads."""

import array
import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...compat.frames import never_compiled
from ...compat.triton_binary import is_launchable, launch_settings, loaded_function, operand_types, tensor_map_format
from ...description.launch import Launch
from . import extension

_WORD, _INT32, _FLOAT32, _MAP, _SCRATCH = range(5)
_MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class Slot:
    """In a launch template: the value of the operand at this position of each call."""

    index: int


def filled(template: Launch, operands: Sequence[Any]) -> Launch:
    """The template with `operands[slot.index]` in place of each Slot."""
    return template.map(lambda value: operands[value.index] if isinstance(value, Slot) else value)


class NotCovered(Exception):
    """The launch needs something that only Triton's own launcher does. The message says what."""


class Layout:
    """Builds the plan for one binary. Add the kernel's operands in order, each as a number or a Slot."""

    def __init__(self, binary: Any) -> None:
        if not is_launchable(binary.metadata):
            raise NotCovered("the binary is instrumented, has oversized shared memory, or is not for an NVIDIA GPU")
        self._binary = binary
        self.types = {name: each.name for name, each in operand_types(binary.src).items()}
        self._parameters: list[list[int]] = []
        self._maps: list[list[int]] = []

    def add_pointer(self, address: Any, offset: Any = 0) -> None:
        self._parameters.append([_WORD, *_terms([address, offset])])

    def add_number(self, name: str, value: Any, example: Any) -> None:
        if self.types.get(name, "constexpr") != "constexpr":  # Triton compiles a 1 or a constexpr into the binary
            self._add(_scalar_kind(self.types[name], example), value)

    def add_descriptor(self, fields: Mapping[str, Any], address: Any, offset: Any = 0) -> None:
        index, shape, strides = len(self._maps), fields["shape"], fields["strides"]
        layout = tensor_map_format(self._binary.metadata, index, fields)
        if layout is None:
            raise NotCovered("a descriptor is no tiled tensor map: the GPU has no TMA, or it is im2col or padded fp4")
        unused = [0] * (_MAX_RANK - len(shape))
        key = _terms([address, offset, *shape, *unused, *strides, *unused])
        self._maps.append([*layout.head, *layout.box, *unused, *key])
        self._add(_MAP, index)
        for size in shape:
            self._add(_INT32, size)
        for stride in strides:
            self._add(_WORD, stride)

    def plan(self, grid: Sequence[Any], device: int, allocate: Callable[[int, int, int], Any]) -> Any:
        """The launcher's Plan. `device` must be current, and `allocate` is what triton.set_allocator takes."""
        binary, launcher = self._binary, extension.launcher()
        self._add(_SCRATCH, 0)
        self._add(_WORD, 0)  # the profiler's scratch memory
        function = loaded_function(binary, device)
        if function is None:
            raise NotCovered("the kernel is too large for the GPU")
        if len(self._parameters) > launcher.MAX_PARAMETERS or len(self._maps) > launcher.MAX_MAPS:
            raise NotCovered(f"it has over {launcher.MAX_PARAMETERS} parameters or {launcher.MAX_MAPS} descriptors")
        header = [function, device, *launch_settings(binary.metadata), *_terms(grid)]
        tables = map(_as_bytes, ([header], self._parameters, self._maps))
        subject = f"the Triton kernel `{binary.src.fn.__qualname__}`"
        # This holds the binary, with which the function would die.
        return launcher.Plan(*tables, binary.name, subject, functools.partial(_allocate_for, binary, allocate))

    def _add(self, kind: int, value: Any) -> None:
        self._parameters.append([kind, *_terms([value, 0])])


@never_compiled
def _allocate_for(binary: Any, allocate: Callable[[int, int, int], Any], size: int, stream: int) -> Any:
    return allocate(size, binary.metadata.global_scratch_align, stream)


def _scalar_kind(type_name: str, example: Any) -> int:
    """How the launcher passes a number like `example` to a parameter of this type.

    There is a new plan when a value leaves the example's class, so the example speaks for them all.
    """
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
