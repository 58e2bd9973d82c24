"""Makes `triton.language` fit to compile, even in a process that runs Triton's interpreter.

`triton.jit` decides once, from TRITON_INTERPRET, whether a function is compiled or interpreted, and Triton's
own library functions are no exception. The plugin needs both: TTIR to analyse, the interpreter to run.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from ..utils.patching import replace

# The interpreter patches `triton.language` for the whole process while it runs.
LANGUAGE_LOCK = threading.RLock()

# What `triton.jit` returns.
KERNEL_TYPES = (JITFunction, InterpretedFunction)

_twins: "weakref.WeakKeyDictionary[InterpretedFunction, JITFunction]" = weakref.WeakKeyDictionary()


def compilable(kernel: Any) -> JITFunction:
    """The JITFunction that `kernel` is, or would be without TRITON_INTERPRET=1."""
    if not issubclass(type(kernel), InterpretedFunction):
        return kernel
    if kernel not in _twins:
        state = object.__getattribute__(kernel, "__dict__")
        _twins[kernel] = JITFunction(state["fn"], **state["kwargs"])
    return _twins[kernel]


def unmade_aggregate(cls: type) -> tuple[Any, tuple[type]] | None:
    """If the class is an aggregate: Triton's decorator, and the arguments from which it has made the class."""
    if "__triton_aggregate__" not in vars(cls):
        return None
    return tl.core._aggregate, (inspect.getclosurevars(cls.__new__).nonlocals["cls"],)


@functools.cache
def jitted_tensor_methods() -> dict[str, Any]:
    """Methods such as `x.sum()` that are jitted functions and not builtins."""
    candidates = {name: getattr(tl, name, None) for name in vars(tl.tensor)}
    return {name: function for name, function in candidates.items() if isinstance(function, KERNEL_TYPES)}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let Triton's code generator take every interpreted function for its compilable twin."""
    with LANGUAGE_LOCK, contextlib.ExitStack() as stack:
        remove_interpreter_leftovers()
        # isinstance() consults __class__, so forwarding every attribute also forwards the type.
        stack.enter_context(replace(InterpretedFunction, "__getattribute__", _attribute_of_twin))
        for name, function in jitted_tensor_methods().items():
            stack.enter_context(replace(tl.tensor, name, compilable(function)))
        if triton.knobs.runtime.interpret:
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.interpret = False
        yield


def compiling_if_interpreted(kernel: Any) -> contextlib.AbstractContextManager[None]:
    return compiling() if isinstance(kernel, InterpretedFunction) else contextlib.nullcontext()


def _attribute_of_twin(function: InterpretedFunction, name: str) -> Any:
    return getattr(compilable(function), name)


def remove_interpreter_leftovers() -> None:
    """Undo the patches that Triton's interpreter (3.6 to 3.9) forgets after a kernel calls a helper.

    It makes them anew on each launch, so it loses nothing.
    """
    modules = (tl, tl.core, tl.math)
    for module in modules:
        for name, value in list(vars(module).items()):
            if _is_leftover(value):
                namesakes = [_builtin_inside(value), *(vars(other).get(name, value) for other in modules)]
                setattr(module, name, next((each for each in namesakes if not _is_leftover(each)), value))


def _is_leftover(value: Any) -> bool:
    function = value.func if isinstance(value, functools.partial) else value
    return value is print or getattr(function, "__globals__", None) is vars(interpreter)


def _builtin_inside(leftover: Any) -> Any:
    return (getattr(leftover, "__kwdefaults__", None) or {}).get("member", leftover)
