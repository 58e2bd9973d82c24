"""Tells the user's code from that of Python, torch, Triton and the plugin."""

import sys
import types

_LIBRARIES = frozenset(("numpy", "torch", "torchgen", "triton", __package__))
_LIBRARIES |= {"filelock", "mpmath", "networkx", "optree", "sympy", "typing_extensions"}  # that torch calls
_STANDARD_LIBRARY = types.__file__.rpartition("/")[0]


def is_users(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    if root in sys.stdlib_module_names:  # unless the user has a `code.py` or a `profile.py`
        return not (getattr(sys.modules.get(root), "__file__", None) or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)
    return root not in _LIBRARIES


def runs_users_code(frame: types.FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


def runs_tritons_code(frame: types.FrameType) -> bool:
    """The function that binds a kernel's arguments is generated, and belongs to no module."""
    return frame.f_globals.get("__name__", "").startswith("triton.") or "specialize_impl" in frame.f_globals


def users_line() -> str | None:
    """The innermost line of the user's on the stack."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (runs_tritons_code(frame) or not runs_users_code(frame)):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
