"""NVIDIA's architectures, as torch's options name them and as Triton's assembler takes them."""

import dataclasses
import os
import re
from typing import Any

from triton.compiler import make_backend


def architecture_number(name: str) -> int:
    """90 for "9.0", "90a" and "sm_90"."""
    return int(re.sub(r"\D", "", name))


def listed_architectures() -> set[int]:
    """Those that TORCH_CUDA_ARCH_LIST names."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "") in ("", "native"):
        return set()
    from torch.utils.cpp_extension import _get_cuda_arch_flags  # imports setuptools

    return {int(number) for flag in _get_cuda_arch_flags([]) for number in re.findall(r"code=sm_(\d+)", flag)}


def is_forward_compatible(ptx: str) -> bool:
    """Whether later GPUs can run it. From Hopper on, Triton's PTX has a target such as sm_90a, which they cannot."""
    return re.search(r"^\.target sm_\d+\b", ptx, re.MULTILINE) is not None


def assemble(binary: Any, architecture: int) -> bytes:
    """A cubin of the binary's PTX for a later GPU, from the ptxas that comes with Triton."""
    backend = make_backend(dataclasses.replace(binary.metadata.target, arch=architecture))
    return backend.make_cubin(binary.asm["ptx"], {}, binary.metadata, architecture)  # the metadata has the options
