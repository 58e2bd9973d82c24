"""Builds the C launcher on first use, with the helper and the cache that Triton has for its own launchers."""

import functools
from importlib.resources import files
from typing import Any

from triton.runtime.build import compile_module_from_src

from ..errors import DriverError


@functools.cache
def launcher() -> Any:
    return load_launcher("libcuda.so.1")


def load_launcher(driver_library: str) -> Any:
    module = compile_module_from_src(source_with_driver(__package__, "launcher.c"), "triton_hop_launcher")
    module.open_driver(driver_library, DriverError)
    return module


def source_with_driver(package: str, name: str) -> str:
    """The compiler is given one text, so the header is pasted in."""
    source, header = (
        files(home).joinpath(file).read_text() for home, file in ((package, name), (__package__, "driver.h"))
    )
    return source.replace('#include "driver.h"', header)
