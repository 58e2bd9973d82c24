"""`install()` and `uninstall()`: they apply and undo the tables of compat/patches.py."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .compat import patches
from .compat.features import TRACE_THROUGH
from .compat.hooks import check_features, is_needed, own_name
from .errors import PackageNameError, explained
from .utils.patching import Undo, replace, wrap
from .utils.user_code import is_users

_lock = threading.RLock()  # never held while Dynamo's lock is taken, because backend.py takes them the other way round


class _Changes:
    """They are in effect for as long as anyone holds them."""

    def __init__(self, make: Callable[[], Iterator[Undo]]) -> None:
        self._make, self._undo, self.holders = make, contextlib.ExitStack(), 0

    def hold(self) -> Undo:
        with _lock:
            if not self.holders:
                self._undo = _entered(self._make())
            self.holders += 1
        return Undo(self._release)

    def _release(self) -> None:
        with _lock:
            self.holders -= 1
            if not self.holders:
                self._undo.close()


def _entered(changes: Iterable[Undo]) -> contextlib.ExitStack:
    """If one of them fails, the earlier ones are undone."""
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        return stack.pop_all()


def _patched(table: Iterable[patches.Patch]) -> Iterator[Undo]:
    from .capture.dynamo.scope import only_in_scope

    for patch in table:
        if is_needed(patch) and not patch.feature.missing:
            wrapper = _ours(patch.wrapper)
            yield wrap(patch.target, functools.partial(only_in_scope, wrapper) if patch.only_with_triton else wrapper)


def _supporting() -> Iterator[Undo]:
    from .compat.frames import never_compile

    for name in importlib.import_module(__package__).__all__:  # Dynamo could not trace their lazy import
        getattr(importlib.import_module(__package__), name)
    for module in patches.RULES:
        _ours(module)
    yield from _patched(patches.SUPPORT)
    functions = (*map(pkgutil.resolve_name, patches.NEVER_COMPILED), *map(_ours, patches.OURS_NEVER_COMPILED))
    for code in dict.fromkeys(each.__code__ for outer in functions for each in (outer, inspect.unwrap(outer))):
        for each in (code, *(inner for inner in code.co_consts if isinstance(inner, types.CodeType))):
            yield never_compile(each)
    for name in patches.OTHER_CHANGES:
        yield _ours(name)()


def _capturing() -> Iterator[Undo]:
    from .capture.nonstrict import tracer

    yield from _patched(patches.CAPTURE)
    yield replace(tracer, "is_on", True)


def _ours(name: str) -> Any:
    return pkgutil.resolve_name(own_name(name))


SUPPORT = _Changes(_supporting)
CAPTURE = _Changes(_capturing)  # hold SUPPORT first, since these patches wrap some of those


def capturing() -> contextlib.ExitStack:
    """As `install()`, but for a `with` block in which no code that was compiled earlier is used, so it can stay."""
    check_features()
    return _hold_all()


def _hold_all() -> contextlib.ExitStack:
    return _entered(changes.hold() for changes in (SUPPORT, CAPTURE))


_installed: list[contextlib.ExitStack] = []


def install(*, trace_through: Iterable[str] = ()) -> Undo:
    """Capture Triton launches with this plugin, in the whole process.

    `trace_through` names packages whose functions are traced although `torch.compiler.disable` hides them. A later
    call can only add to those. In a `with` statement, the end of the block undoes what this call did.
    """
    names = _checked(trace_through)
    with _lock:
        if is_first := not _installed:
            check_features()
        TRACE_THROUGH.require(bool(names))
        if is_first:
            _installed.append(_hold_all())
        added = names - _traced_through()
        _traced_through().update(added)
    if not (is_first or added):
        return Undo(None)
    _forget_compiled_code()
    return Undo(uninstall if is_first else lambda: _hide_again(added))


def uninstall() -> None:
    """Undo `install()`, if it is in effect."""
    with _lock:
        if not _installed:
            return
        _installed.pop().close()
        _traced_through().clear()
    _forget_compiled_code()


def _checked(packages: Iterable[str]) -> set[str]:
    names = [] if isinstance(packages, str) else list(packages)
    wrong = [each for each in names if not isinstance(each, str) or not all(map(str.isidentifier, each.split(".")))]
    if wrong or isinstance(packages, str):
        cause = f"`trace_through` takes a list of package names, and was given {wrong[0] if wrong else packages!r}."
        raise PackageNameError(explained(cause, 'Name them as an import does: `["fla", "liger_kernel"]`.'))
    if needed := [each for each in names if not is_users(each)]:
        cause = f"`trace_through` names {needed[0]}, whose hidden code must stay hidden for the compiler to work."
        raise PackageNameError(explained(cause, "Name only libraries of kernels, or your own packages."))
    return set(names)


def _traced_through() -> set[str]:
    from .capture.trace_through.disable import PACKAGES

    return PACKAGES


def _hide_again(packages: set[str]) -> None:
    _traced_through().difference_update(packages)
    _forget_compiled_code()


def _forget_compiled_code() -> None:
    """A function that was compiled with the other capture must not keep that graph."""
    pkgutil.resolve_name("torch._dynamo:reset_code_caches")()
