"""Guards that Triton's own launch of a kernel would still choose the binary that it chose before."""

import os
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton import knobs

from ...compat.triton_compiler import OPTION_KNOBS
from .dispatch_cache import Guard, same_attributes, same_entries, same_size


def guard_settings(kernel: Any) -> Iterator[Guard]:
    """Guards on all that decides, beside the arguments, what Triton's launch does."""
    yield same_size(kernel.pre_run_hooks)
    yield from same_attributes(kernel, "pre_run_hooks", "debug", "device_caches")
    yield from same_attributes(knobs.runtime, "debug", "add_stages_inspection_hook")
    yield from same_attributes(knobs.compilation, *OPTION_KNOBS)
    variables = [knobs.compilation.knob_descriptors[name].key for name in OPTION_KNOBS]
    yield from same_entries(os.environ._data, map(os.fsencode, variables))  # type: ignore[attr-defined]


def guard_cached_binary(kernel: Any, device: int, binary: Any) -> list[Guard]:
    """Guards that the binary stays in the kernel's cache, which people clear to have it compiled again.

    Empty if the cache cannot vouch for it.
    """
    if knobs.runtime.add_stages_inspection_hook is not None or device not in kernel.device_caches:
        return []  # from Triton 3.7 on, what that hook returns is part of each launch's key
    binaries = kernel.device_caches[device][0]
    keys = [key for key, each in binaries.copy().items() if each is binary]
    return [*same_entries(kernel.device_caches, [device]), *same_entries(binaries, keys)] if keys else []


def guard_globals(kernel: Any) -> Iterator[Guard]:
    """Guards on the globals that the kernel reads. Triton refuses to launch it once they have changed."""
    for (name, _), (_, scope) in kernel.used_global_vals.items():
        yield from same_entries(scope, [name])
        if isinstance(scope.get(name), tl.constexpr):
            yield from same_attributes(scope[name], "value")
