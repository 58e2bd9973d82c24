"""What `aot_inductor.emit_multi_arch_kernel` adds to a package: each binary for later GPUs too."""

import dataclasses
import functools
import logging
from typing import Any

from torch._inductor import config
from triton.backends.compiler import GPUTarget

from ...compat.architectures import architecture_number, assemble, is_forward_compatible, listed_architectures

_log = logging.getLogger(__name__)


def oldest_target(here: GPUTarget) -> GPUTarget:
    """What to compile for. As for Inductor's own kernels, `cuda.arch` may name another GPU than this machine's."""
    if config.aot_inductor.emit_multi_arch_kernel and config.cuda.arch is not None:
        return dataclasses.replace(here, arch=architecture_number(str(config.cuda.arch)))
    return here


def other_images(binary: Any) -> list[bytes]:
    """What a package gives a driver that refuses the binary: cubins of the same PTX, newest first, and last that PTX.

    So all have the parameters and the launch settings of the binary itself.
    """
    if not config.aot_inductor.emit_multi_arch_kernel:
        return []
    own, is_portable = binary.metadata.target.arch, is_forward_compatible(binary.asm["ptx"])
    listed = sorted(listed_architectures() - {own}, reverse=True)
    later = [each for each in listed if each > own and is_portable]
    if len(later) < len(listed):
        _warn_of_missing(own, tuple(each for each in listed if each not in later))
    return [*(assemble(binary, each) for each in later), binary.asm["ptx"].encode()]


@functools.cache
def _warn_of_missing(own: int, missing: tuple[int, ...]) -> None:
    names = ", ".join(f"sm_{each}" for each in missing)
    _log.warning("Launches are compiled for sm_%s, whose PTX does not run on %s. Set `cuda.arch` lower.", own, names)
