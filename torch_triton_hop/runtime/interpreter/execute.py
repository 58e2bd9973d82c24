"""Runs each program of a grid in Triton's interpreter. `triton.language` is patched only meanwhile."""

import contextlib
import itertools
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from ...compat.triton_language import KERNEL_TYPES, LANGUAGE_LOCK, compilable, jitted_tensor_methods
from ...description.constants import make_tuple
from ...description.launch import Call
from ...errors import InterpreterLimitError, explained
from ...utils.patching import replace
from ..launch_hooks import announce_launch
from . import arithmetic, narrow_floats, null_pointers
from .functions import FunctionRewriter, scalar

_REMEDY = "Run this kernel on a GPU."


def interpret(kernel: Any, grid: Sequence[int], call: Call) -> None:
    """Runs each program of the grid in turn, on CPU tensors."""
    function = compilable(kernel)
    if function.is_gluon():
        raise InterpreterLimitError(explained(f"`{function.__name__}` is a Gluon kernel.", _REMEDY))
    without_options = {name: value for name, value in call.kwargs.items() if name in function.arg_names}
    bound = function.signature.bind(*call.args, **without_options)
    bound.apply_defaults()
    sizes = (*grid, 1, 1)[:3]
    name = function.__name__
    with announce_launch(name), LANGUAGE_LOCK, _patch_language() as rewriter, _explain_failures(rewriter, name):
        # Under TRITON_INTERPRET=1 eager leaves a float a Python float, and eager is what we must match.
        floats = function is kernel
        for each in function.params:
            bound.arguments[each.name] = _convert_argument(each, bound.arguments[each.name], floats)
        args, kwargs = bound.args, bound.kwargs
        interpreter.interpreter_builder.set_grid_dim(*sizes)
        for program in itertools.product(*map(range, sizes)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            rewriter.call(kernel, *args, **kwargs)


@contextlib.contextmanager
def _patch_language() -> Iterator[FunctionRewriter]:
    rewriter = FunctionRewriter()
    methods = jitted_tensor_methods()
    with contextlib.ExitStack() as stack:
        # _patch_lang patches the modules that it finds among a function's globals.
        with_both_modules = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(with_both_modules).restore)
        fixes = (each.apply_fixes() for each in (arithmetic, narrow_floats, null_pointers))  # each wraps those before
        for fix in itertools.chain.from_iterable(fixes):
            stack.enter_context(fix)
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes overflow and divide by zero all the time
        for kernel_type in KERNEL_TYPES:
            stack.enter_context(replace(kernel_type, "__call__", lambda *args, **kw: rewriter.call(*args, **kw)))
        for owner, name in ((interpreter.ReduceOps, "generic_reduce"), (interpreter.ScanOps, "generic_scan")):
            stack.enter_context(replace(owner, name, _with_rewritten_combiner(getattr(owner, name))))
        for name, method in methods.items():
            stack.enter_context(replace(tl.tensor, name, lambda *args, _method=method, **kw: _method(*args, **kw)))
        yield rewriter


def _with_rewritten_combiner(original: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter would call the plain Python function behind the jitted one that combines two elements."""

    def combine_all(operation: Any, *args: Any) -> Any:
        with replace(operation, "combine_fn", types.SimpleNamespace(fn=operation.combine_fn)):
            return original(operation, *args)

    return combine_all


@contextlib.contextmanager
def _explain_failures(rewriter: FunctionRewriter, name: str) -> Iterator[None]:
    """Turns any error but a failed assertion into an InterpreterLimitError at the kernel's line.

    The kernel has compiled to TTIR, so the fault is the interpreter's.
    """
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in rewriter.files]
        location = f"{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else None
        cause = f"Triton's interpreter cannot run `{name}` on CPU tensors: {error!r}"
        raise InterpreterLimitError(explained(cause, _REMEDY, location)) from error


def _convert_argument(parameter: Any, value: Any, convert_floats: bool) -> Any:
    if parameter.is_constexpr:
        return value
    if parameter.annotation_type and isinstance(value, int | float):
        return scalar(value, tl.str_to_ty(parameter.annotation_type, None))
    return _convert_value(value, convert_floats)


def _convert_value(value: Any, convert_floats: bool) -> Any:
    """The argument as the interpreter holds it. Triton's conversion mistypes bools, and 2**31 to 2**32."""
    if isinstance(value, tuple):
        return make_tuple((_convert_value(item, convert_floats) for item in value), getattr(value, "_fields", None))
    if isinstance(value, int) or (convert_floats and isinstance(value, float)):
        return scalar(value, tl.str_to_ty(mangle_type(value), None))
    return interpreter._implicit_cvt(value)
