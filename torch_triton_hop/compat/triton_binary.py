"""What the C launcher and packages must know about a kernel that Triton has compiled for an NVIDIA GPU."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

# Every kernel ends with two pointers to scratch memory: the kernel's own, and the profiler's.
SCRATCH_POINTERS = 2

# Each of these asks for something that a plain cuLaunchKernel does not give.
_SPECIAL_NEEDS = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)
_LARGEST_ORDINARY_SHARED_MEMORY = 228 * 1024
_TENSOR_MAP_TF32 = 11


@dataclasses.dataclass(frozen=True)
class TensorMapFormat:
    element_type: int  # a CUtensorMapDataType
    element_size: int
    swizzle: int
    box: list[int]


@dataclasses.dataclass(frozen=True)
class OperandType:
    name: str  # "constexpr" if the value is compiled in
    is_annotated: bool
    is_multiple_of_16: bool


def operand_types(source: Any) -> dict[str, OperandType]:
    """What a binary takes each operand for. An item of a tuple is named like "strides.1"."""
    types = {}
    for parameter in source.fn.params:
        for path, name in _leaves((parameter.num,), source.signature[parameter.name]):
            is_multiple = any(attribute == "tt.divisibility" for attribute, *_ in source.attrs.get(path, ()))
            operand = ".".join([parameter.name, *map(str, path[1:])])
            types[operand] = OperandType(name, bool(parameter.annotation_type), is_multiple)
    return types


def _leaves(path: tuple[int, ...], types: Any) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(types, tuple):
        for index, item in enumerate(types):
            yield from _leaves((*path, index), item)
    else:
        yield path, types


def missing_from_packages(metadata: Any, scratch_alignment: int) -> str | None:
    """What the kernel needs that a package's launch does not give."""
    if metadata.profile_scratch_size or getattr(metadata, "instrumentation_mode", None):
        return "instrumentation"
    if metadata.shared > _LARGEST_ORDINARY_SHARED_MEMORY:
        return "oversized shared memory"
    if metadata.global_scratch_size and metadata.global_scratch_align > scratch_alignment:
        return f"scratch memory aligned to {metadata.global_scratch_align} bytes"
    return None


def needs_only_plain_launch(metadata: Any) -> bool:
    return (
        metadata.target.backend == "cuda"
        and metadata.num_ctas == 1
        and metadata.shared <= _LARGEST_ORDINARY_SHARED_MEMORY
        and not any(getattr(metadata, need, None) for need in _SPECIAL_NEEDS)
    )


def tensor_map_format(metadata: Any, index: int, fields: Mapping[str, Any]) -> TensorMapFormat | None:
    """The format of the kernel's `index`-th descriptor, if it is an ordinary tiled tensor map.

    Before Hopper, Triton turns descriptors into pointers.
    """
    if not metadata.tensordesc_meta:
        return None
    described = metadata.tensordesc_meta[index]
    if described["fp4_padded"] or described.get("is_im2col"):
        return None
    rounds = fields.get("round_f32_to_tf32")  # Triton 3.6 has no such field
    element_type = _TENSOR_MAP_TF32 if rounds else TMA_DTYPE_DEVICE_TO_HOST[described["elem_type"]]
    return TensorMapFormat(element_type, described["elem_size"], described["swizzle"], described["block_size"])
