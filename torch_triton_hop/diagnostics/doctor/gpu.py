"""Checks the GPUs and their driver. A machine without one is no fault."""

import ctypes
from collections.abc import Iterator

from .findings import Finding, described, fault, note, ok

_WITHOUT_GPU = "Launches on CPU tensors run in Triton's interpreter."


def check_gpu() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        yield _without_gpu(torch.version.cuda, driver_version())
    elif torch.version.hip:
        yield note(f"{torch.cuda.get_device_name()} is not NVIDIA's, so launches take Triton's own path.")
    else:
        for index in range(torch.cuda.device_count()):
            yield _device(index, torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        yield _check_driver(torch.version.cuda, driver_version())


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that NVIDIA's driver supports."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _without_gpu(built_for: str | None, driver: tuple[int, int] | None) -> Finding:
    if driver is None:
        return note(f"There is none, or no NVIDIA driver. {_WITHOUT_GPU}")
    if built_for is None:
        return note(f"There is an NVIDIA driver, but this torch is built without CUDA. {_WITHOUT_GPU}")
    if driver[0] < int(built_for.partition(".")[0]):
        cause = f"The driver supports CUDA {driver[0]}.{driver[1]}, and this torch is built for {built_for}."
        return fault(cause, f"Update the driver, or install a torch for CUDA {driver[0]}.")
    return note(f"There is an NVIDIA driver, but torch sees no GPU; see CUDA_VISIBLE_DEVICES. {_WITHOUT_GPU}")


def _device(index: int, name: str, capability: tuple[int, int]) -> Finding:
    gpu = f"cuda:{index}, {name}, sm_{capability[0]}{capability[1]},"
    if capability >= (9, 0):
        return ok(f"{gpu} has TMA.")
    return note(f"{gpu} has no TMA. Triton turns descriptors into pointers, and launches those kernels itself.")


def _check_driver(built_for: str, driver: tuple[int, int] | None) -> Finding:
    from triton.runtime.driver import driver as tritons_driver

    from ...runtime.launcher import extension

    try:
        tritons_driver.active.get_current_target()
        extension.launcher()
    except Exception as error:
        remedy = "Fix the C compiler or the folders, if they are at fault. Else put libcuda.so.1 on LD_LIBRARY_PATH."
        return fault(f"Triton or the launcher cannot open the driver: {described(error)}", remedy)
    supported = "" if driver is None else f" It supports CUDA {driver[0]}.{driver[1]}, and torch uses {built_for}."
    return ok(f"Triton and the launcher open the driver.{supported}")
