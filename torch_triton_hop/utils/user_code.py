"""Tells the user's code from that of Python, torch, Triton and the plugin, and finds the user's line in a stack."""

import functools
import importlib.util
import linecache
import os
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

UNKNOWN_LINE = "an unknown line"

_PLUGIN = __name__.partition(".")[0]
_LIBRARIES = frozenset(("numpy", "torch", "torchgen", "triton", _PLUGIN))
_LIBRARIES |= {"filelock", "mpmath", "networkx", "optree", "sympy", "typing_extensions"}  # that torch calls
_STANDARD_LIBRARY = types.__file__.rpartition("/")[0]


def is_users(module: str | None) -> bool:
    """Whether the module of this name is the user's. A library of kernels counts as the user's."""
    root = (module or "").partition(".")[0]
    if root in sys.stdlib_module_names:  # the user may have a `code.py` or a `profile.py` all the same
        file = getattr(sys.modules.get(root), "__file__", None)
        return bool(file and not file.startswith(_STANDARD_LIBRARY))
    return root not in _LIBRARIES


def runs_users_code(frame: types.FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


def runs_tritons_code(frame: types.FrameType) -> bool:
    """Whether the frame is Triton's. That includes its generated binder of arguments, which is in no module."""
    return frame.f_globals.get("__name__", "").startswith("triton.") or "specialize_impl" in frame.f_globals


def users_line() -> str | None:
    """The file and line of the innermost frame of the user's on Python's stack, if there is one."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (runs_tritons_code(frame) or not runs_users_code(frame)):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def cite(file: str, line: int) -> str:
    """The file and line, followed by the source there if it can be read."""
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def innermost_users_line(places: Iterable[tuple[str, int]]) -> str:
    """Cites the user's last place in a stack that PyTorch has recorded, outermost frame first.

    Such a stack names files and not modules, so this cannot ask `is_users`.
    """
    own = [place for place in places if not place[0].startswith(_library_folders())]
    return cite(*own[-1]) if own else UNKNOWN_LINE


def line_of_node(node: Any) -> str:
    """Cites the user's line from which a node of an FX graph was traced."""
    found = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return innermost_users_line((file, int(line)) for file, line in found)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, ("torch", "triton", _PLUGIN)))
    return tuple(os.path.dirname(spec.origin or "") + os.sep for spec in specs)
