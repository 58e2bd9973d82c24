"""Generates jitted functions from text, such as a kernel that calls the user's as a helper and leaves it unchanged."""

import hashlib
import inspect
import linecache
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from triton.runtime.jit import JITFunction

from ..compat.triton_language import compilable

# Each name that a wrapper adds starts with this, so that it hides none of the kernel's parameters.
PREFIX = "tth_"
FILE_PREFIX = "<torch_triton_hop "  # of the name of each generated function's file
_KERNEL = f"{PREFIX}kernel"


class CannotWrap(Exception):
    """The message says what about the kernel is in the way."""


def define(parameters: Sequence[str], lines: Sequence[str], scope: Mapping[str, Any], name: str) -> Any:
    """A Python function for `JITFunction`, with `scope` for its globals. `name` is a label, and may be any text."""
    source = f"def generated({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    file = f"{FILE_PREFIX}{digest}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {**scope, "__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop("generated")
    # Triton compiles a helper once for each qualified name, so that must tell two sources apart.
    function.__name__, function.__qualname__ = name, f"generated_{digest}.<locals>.{name}"
    return function


def wrap_kernel(
    kernel: Any,
    added: Sequence[str] = (),
    before: Sequence[str] = (),
    replaced: Mapping[str, str] = {},
    scope: Mapping[str, Any] = {},
    unspecialized: Sequence[str] = (),
) -> JITFunction:
    """A kernel that runs the statements `before`, and then calls this one. It has that one's name and settings.

    It takes the parameters `added` and then the kernel's own. It passes those on, or else the expression that
    `replaced` has for one. `unspecialized` are those of `added` for `do_not_specialize`.
    """
    kernel = compilable(kernel)
    own = kernel.signature.parameters.values()
    if kernel.is_gluon():
        raise CannotWrap("it is a Gluon kernel")
    if any(each.kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD or each.name.startswith(PREFIX) for each in own):
        raise CannotWrap(f"a parameter is starred, only for a keyword or a position, or named `{PREFIX}...`")
    call = f"{_KERNEL}({', '.join(replaced.get(name, name) for name in kernel.arg_names)})"
    function = define([*added, *kernel.arg_names], [*before, call], {**scope, _KERNEL: kernel}, kernel.fn.__name__)
    function.__annotations__ = {each.name: each.annotation for each in own if each.annotation is not each.empty}
    function.__defaults__ = kernel.fn.__defaults__
    return JITFunction(
        function,
        do_not_specialize=[*unspecialized, *(each.name for each in kernel.params if each.do_not_specialize)],
        do_not_specialize_on_alignment=[each.name for each in kernel.params if each.do_not_specialize_on_alignment],
        debug=kernel.debug,
        repr=kernel.repr,
    )
