"""Whatever a Triton launch does in eager mode, it does under torch.compile.

Only the names in `__all__` are public. They load on first use, so importing the package costs nothing.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from .errors import TritonHopError

if TYPE_CHECKING:  # type checkers and editors cannot follow `__getattr__`
    from . import testing
    from .analysis.api import analyze
    from .diagnostics.explain.api import explain
    from .fast.api import fast_launch
    from .legacy_tma import create_1d_tma_descriptor, create_2d_tma_descriptor, enable_legacy_tma
    from .ops.launch_info import LaunchInfo, launch_info
    from .parallel.api import precompile, warmup
    from .plugin import install, uninstall
    from .sticky.api import sticky_cache

__version__ = "0.1.0"

__all__ = [
    "LaunchInfo",
    "TritonHopError",
    "analyze",
    "create_1d_tma_descriptor",
    "create_2d_tma_descriptor",
    "enable_legacy_tma",
    "explain",
    "fast_launch",
    "install",
    "launch_info",
    "precompile",
    "sticky_cache",
    "testing",
    "uninstall",
    "warmup",
]

_MODULES = {
    "LaunchInfo": ".ops.launch_info",
    "analyze": ".analysis.api",
    "create_1d_tma_descriptor": ".legacy_tma",
    "create_2d_tma_descriptor": ".legacy_tma",
    "enable_legacy_tma": ".legacy_tma",
    "explain": ".diagnostics.explain.api",
    "fast_launch": ".fast.api",
    "install": ".plugin",
    "launch_info": ".ops.launch_info",
    "precompile": ".parallel.api",
    "sticky_cache": ".sticky.api",
    "uninstall": ".plugin",
    "warmup": ".parallel.api",
}

# Like torch's loggers, ours do not follow the root logger. TORCH_LOGS finds them by their modules' names, and has set a
# level already if torch was imported first.
if logging.getLogger(__name__).level == logging.NOTSET:
    logging.getLogger(__name__).setLevel(logging.WARNING)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module(".testing", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
