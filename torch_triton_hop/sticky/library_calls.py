"""Decides which library functions a cached function may call: those that only compute, and readers of SETTINGS.

Any other call may read state that has no guard, or have a side effect that a cached call would drop.
"""

import functools
import operator
import re
from typing import Any

import torch

from ..compat.private import TensorBase

# Paths below `torch`. A variant guards those that its function has read. A stored one may name any, so remove none.
SETTINGS = (
    *(f"backends.cuda.matmul.allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16")),
    *(f"backends.cuda.{each}_sdp_enabled" for each in ("flash", "mem_efficient", "math", "cudnn")),
    *(f"backends.cudnn.{each}" for each in ("allow_tf32", "benchmark", "deterministic", "enabled")),
    *(f"distributed.{each}" for each in ("is_initialized", "get_rank", "get_world_size")),
    *("backends.cuda.matmul.allow_tf32", "backends.cuda.matmul.fp32_precision", "get_float32_matmul_precision"),
    *("are_deterministic_algorithms_enabled", "get_num_threads", "cuda.current_device"),
)

# Standard modules that only compute. trace/side_effects.py checks the state of `random`.
_PURE_MODULES = {
    *("abc", "argparse", "ast", "base64", "bisect", "cmath", "collections", "collections_abc", "configparser"),
    *("contextlib", "contextvars", "copy", "copyreg", "dataclasses", "decimal", "enum", "fractions", "functools"),
    *("frozen_importlib", "gc", "hashlib", "heapq", "importlib", "inspect", "itertools", "json", "keyword"),
    *("logging", "math", "numbers", "operator", "posixpath", "random", "re", "statistics", "string", "struct"),
    *("sys", "textwrap", "thread", "traceback", "types", "typing", "unicodedata", "warnings", "weakref"),
    *("builtins", "platform", "weakrefset", "zlib"),
}
# The functions that are refused in a module above, or allowed in any other.
_EXCEPTIONS = {
    "builtins": ("breakpoint", "input", "open", "print"),
    "configparser": ("read", "read_file", "write"),
    "logging": ("getEffectiveLevel", "setLevel"),
    "os": ("getenv", "__getitem__"),  # trace/find_globals.py guards the variables that these read
    "pathlib": ("__fspath__", "__str__", "__truediv__", "name", "parent", "stem", "suffix"),
    "posix": ("fspath",),
    "posixpath": ("abspath", "expanduser", "expandvars", "islink", "lexists", "realpath"),
    "threading": ("RLock",),
}
_NUMPY_FILES = re.compile(r"load|save|fromfile|tofile|genfromtxt").match

# In torch and Triton, a call is refused if its module has state and its name suggests an access to that state.
_HAS_STATE = re.compile(
    r"(torch(\._C)?|torch\.(backends|distributed|cuda|accelerator|random|serialization|utils\._config_module)\b.*"
    r"|triton\.knobs)$"
).match
_TOUCHES_STATE = re.compile(
    r"_?(get|set|is|are|has|use|enable)_|.*(_enabled|seed|mem_get_info|memory_(allocated|reserved))$|(load|save)$"
    r"|__[gs]et(attr)?__$"
).match
# But these follow from what a variant guards anyway, or from its machine.
_IS_FIXED = re.compile(
    r".*(autocast|default_device|grad_enabled|inference_mode|torch_function|_supported|device_module|_available|tracing_state)"
    r"|get_default_dtype"  # not its setter: export does not record that call
    r"|get_device_|get_arch_list|is_(built|tensor|storage|current_stream_capturing)$"
).match


@functools.lru_cache(maxsize=4096)
def is_allowed_call(module: str, name: str) -> bool:
    """Whether the user's code may call a library's function, by the module that defines it and its name."""
    root = module.partition(".")[0]
    if root in ("torch", "triton"):
        return not (_HAS_STATE(module) and (_TOUCHES_STATE(name) or settings_named(name))) or bool(_IS_FIXED(name))
    if root == "numpy":
        return not _NUMPY_FILES(name)
    if root in ("sympy", "typing_extensions", __name__.partition(".")[0]):
        return True
    return (root.lstrip("_") in _PURE_MODULES) != (name in _EXCEPTIONS.get(root, ()))


def locate_builtin(function: Any) -> tuple[str, str]:
    """The module and the name of a function or a method that is written in C."""
    name, owner = function.__name__, function.__self__
    classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    if function.__module__ is None or function.__qualname__.startswith("_VariableFunctions"):
        definer = next((each for each in classes if name in vars(each)), torch.Tensor)
        is_op = function.__module__ is not None or issubclass(definer, TensorBase)
        return "torch.ops" if is_op else definer.__module__, name
    return function.__module__, name


def settings_named(name: str) -> list[str]:
    return [path for path in SETTINGS if path.rpartition(".")[2] == name]


class Settings:
    """The namespace of the global sources that are settings of torch."""

    @staticmethod
    def get(path: str) -> Any:
        try:
            value = operator.attrgetter(path)(torch) if path in SETTINGS else None
            return value() if callable(value) else value
        except (AssertionError, RuntimeError, ValueError):  # there is no GPU or process group, or two APIs disagree
            return None
