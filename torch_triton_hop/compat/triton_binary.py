"""What the C launcher must know about a kernel that Triton has compiled for an NVIDIA GPU."""

import dataclasses
from collections.abc import Mapping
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
