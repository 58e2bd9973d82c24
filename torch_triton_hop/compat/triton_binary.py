"""What the C launcher and packages must know about a kernel that Triton has compiled."""

import contextlib
import dataclasses
import functools
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from triton import knobs
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler.compiler import make_backend, max_shared_mem
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources

_LARGEST_ORDINARY_SHARED_MEMORY = 228 * 1024
_TENSOR_MAP_TF32 = 11
# Of a multiprocessor, in every GPU since Ampere; some have fewer warps. Registers go to a warp in batches.
_REGISTERS, _REGISTER_BATCH, _WARPS, _PROGRAMS, _RESERVED_SHARED_BYTES = 65536, 256, 64, 32, 1024


@dataclasses.dataclass(frozen=True)
class TensorMapFormat:
    element_type: int  # a CUtensorMapDataType
    element_size: int
    swizzle: int
    pads_with_nan: bool
    box: list[int]

    @property
    def head(self) -> list[int]:
        """The fields that come before the box in `MapFormat` of driver.h."""
        return [len(self.box), self.element_type, self.element_size, self.swizzle, int(self.pads_with_nan)]


@dataclasses.dataclass(frozen=True)
class OperandType:
    name: str  # "constexpr" if the value is compiled in
    is_annotated: bool
    is_multiple_of_16: bool


@dataclasses.dataclass(frozen=True)
class Resources:
    """What each thread of a binary needs."""

    registers: int
    stack: int  # in bytes; it holds the registers that are spilled


def resources_of(binary: Any) -> Resources:
    """It asks no driver, because a package's binary may be for another GPU."""
    return _read_resources(bytes(binary.asm["cubin"]))


@functools.lru_cache(maxsize=16)
def _read_resources(cubin: bytes) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return Resources(*(max(map(int, re.findall(rf"{name}:(\d+)", usage))) for name in ("REG", "STACK")))


def programs_per_multiprocessor(binary: Any, shared_bytes: int) -> int:
    """`shared_bytes` is the most that the GPU gives one program."""
    metadata = binary.metadata
    per_warp = -(-resources_of(binary).registers * metadata.target.warp_size // _REGISTER_BATCH) * _REGISTER_BATCH
    by_shared = (shared_bytes + _RESERVED_SHARED_BYTES) // (metadata.shared + _RESERVED_SHARED_BYTES)
    return min(min(_REGISTERS // per_warp, _WARPS) // metadata.num_warps, by_shared, _PROGRAMS)


def await_binary(binary: Any) -> Any:
    """The compiled kernel itself. Under `triton.AsyncCompileMode` a warm-up returns a future of it."""
    return binary.result() if hasattr(binary, "result") else binary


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


def options_of(binary: Any) -> dict[str, Any] | None:
    """The launch options with which a binary was compiled, without the defaults. None if one is no plain value."""
    metadata, defaults = binary.metadata._asdict(), vars(make_backend(binary.metadata.target).parse_options({}))
    if asked := re.search(r'"ttg.num-warps" = (\d+)', binary.asm.get("ttgir", "")):
        metadata["num_warps"] = int(asked[1])  # warp specialization adds to it
    defaults = json.loads(json.dumps(defaults, default=str))  # as Triton stores the metadata
    for each in metadata, defaults:  # a cached binary may name the libdevice of another installation of this Triton
        each["extern_libs"] = [
            (name, path.rpartition("/triton/backends/")[2]) for name, path in each.get("extern_libs") or ()
        ]
    options = {name: metadata[name] for name, each in defaults.items() if metadata.get(name, each) != each}
    return options if all(isinstance(each, int | str | None) for each in options.values()) else None


def missing_from_packages(metadata: Any, scratch_alignment: int) -> str | None:
    """What the kernel needs that a package's launch does not give."""
    if metadata.global_scratch_size and metadata.global_scratch_align > scratch_alignment:
        return f"scratch memory aligned to {metadata.global_scratch_align} bytes"
    if any("nvshmem" in name for name, _ in getattr(metadata, "extern_libs", None) or ()):
        return "NVSHMEM, which must initialize each module that is loaded"
    return _special_need(metadata)


def is_launchable(metadata: Any) -> bool:
    """Whether the C launcher can launch the binary."""
    return metadata.target.backend == "cuda" and _special_need(metadata) is None


def storage_limit(target: GPUTarget) -> int | None:
    """The size in bytes up to which a storage gets other binaries than a larger one does, if the target has such."""
    return 2**31 - 1 if target.backend == "hip" else None


def specializes_as_keyed(target: GPUTarget) -> bool:
    """Whether the C launcher's key and `storage_limit` hold all that the target's backend asks of an argument."""
    if target.backend in ("cuda", "hip"):
        return True
    backend, rules = type(make_backend(target)), ("get_int_specialization", "get_tensor_specialization")
    return all(getattr(backend, name) is getattr(BaseBackend, name) for name in rules)


def _special_need(metadata: Any) -> str | None:
    if metadata.profile_scratch_size or getattr(metadata, "instrumentation_mode", None):
        return "instrumentation"
    return "oversized shared memory" if metadata.shared > _LARGEST_ORDINARY_SHARED_MEMORY else None


def launch_settings(metadata: Any) -> list[int]:
    """The fields of `Settings` in driver.h."""
    flags = int(metadata.launch_cooperative_grid), int(metadata.launch_pdl)
    return [_threads(metadata), metadata.shared, metadata.num_ctas, *flags, metadata.global_scratch_size]


def _threads(metadata: Any) -> int:
    return metadata.num_warps * metadata.target.warp_size


def load_function(binary: Any, device: int) -> int | None:
    """The driver's handle, or None if the kernel is too large for `device`, which must be current."""
    if binary.module is None and hasattr(nvidia, "make_launcher") and not _has_load_hooks():
        return _loaded_without_launcher(binary, device)
    try:
        return None if isinstance(binary.run, functools.partial) else binary.function  # reading `run` loads it
    except OutOfResources:  # only the first time; from then on `run` is a partial that raises it
        return None


def check_resources(metadata: Any, shared_bytes: int) -> None:
    """Raises as Triton does before it loads a binary. No device reports its tensor memory, which counts in columns."""
    columns = 576 if metadata.target.arch == 107 else 512
    if metadata.shared > shared_bytes:
        raise OutOfResources(metadata.shared, shared_bytes, "shared memory")
    if (getattr(metadata, "tmem_size", None) or 0) > columns:
        raise OutOfResources(metadata.tmem_size, columns, "tensor memory")


def _has_load_hooks() -> bool:
    """As a profiler sets them, or a library that must initialize each module."""
    hooks = knobs.runtime.kernel_load_start_hook, knobs.runtime.kernel_load_end_hook
    return any(getattr(each, "calls", each) for each in hooks)


def _loaded_without_launcher(binary: Any, device: int) -> int | None:
    """For Triton 3.6, whose own way to load a binary runs the C compiler to make a launcher for it."""
    if not hasattr(binary, "triton_hop_function"):
        shared_bytes, function = binary.metadata.shared, None
        with contextlib.suppress(OutOfResources):
            check_resources(binary.metadata, max_shared_mem(device))
            _, loaded, _, _, threads = driver.active.utils.load_binary(binary.name, binary.kernel, shared_bytes, device)
            function = loaded if _threads(binary.metadata) <= threads else None
        binary.triton_hop_function = function
    return binary.triton_hop_function


def tensor_map_format(metadata: Any, index: int, fields: Mapping[str, Any]) -> TensorMapFormat | None:
    """The format of the kernel's `index`-th descriptor, if it is an ordinary tiled tensor map.

    Before Hopper, Triton turns descriptors into pointers.
    """
    if not metadata.tensordesc_meta:
        return None
    described = metadata.tensordesc_meta[index]
    box = described["block_size"]
    if described["fp4_padded"] or described.get("is_im2col") or len(box) != len(fields["shape"]):
        return None
    rounds = fields.get("round_f32_to_tf32")  # Triton 3.6 has no such field
    element_type = _TENSOR_MAP_TF32 if rounds else nvidia.TMA_DTYPE_DEVICE_TO_HOST[described["elem_type"]]
    return TensorMapFormat(element_type, described["elem_size"], described["swizzle"], fields["padding"] == "nan", box)
