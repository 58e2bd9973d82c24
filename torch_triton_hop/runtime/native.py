"""Builds the C launcher on first use, with the helper and the cache that Triton has for its own launchers."""

import functools
import importlib.resources
from typing import Any

from triton.runtime.build import compile_module_from_src

from ..errors import DriverError


@functools.cache
def launcher() -> Any:
    return load_launcher("libcuda.so.1")


def load_launcher(driver_library: str) -> Any:
    source = importlib.resources.files(__package__).joinpath("launcher.c").read_text()
    module = compile_module_from_src(source, "triton_hop_launcher")
    module.open_driver(driver_library, DriverError)
    return module
