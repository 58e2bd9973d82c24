"""Finds the global sources that a function reads, and refuses the library calls that it may not make.

Non-strict export runs the function as plain Python, so nothing records its reads. A profile hook (`sys.setprofile`)
sees each call instead. When it enters the user's code for the first time, that code's bytecode names its globals.
"""

import contextlib
import dis
import functools
import gc
import importlib.util
import itertools
import logging
import os
import random
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch

from ...compat.private import DisableTorchFunction, InstructionTranslatorBase
from ...errors import UncacheableError, explained
from ...utils.user_code import is_users, runs_users_code, users_line
from ..guards import walk
from ..guards.state import ENVIRONMENT, OWN_MODULE, SETTING, GlobalSource
from ..library_calls import is_allowed_call, locate_builtin, settings_named
from .fakes import BUILTIN_OVERRIDES, is_builtin_override
from .side_effects import RandomnessCheck, hidden_state_error

# What these packages call, such as the body of an imported module or a log handler, is not the function's own code.
_BACKGROUND_PACKAGES = ("importlib", "logging", "sympy", "warnings", "weakref")
_FORWARDING_MODULES = ("logging", "torch._compile", "torch._dynamo.eval_frame", "typing_extensions")  # of decorators
_READS_ENVIRONMENT = os.environ.__getitem__.__code__
_LEADS_TO_ENVIRONMENT = (os.getenv.__code__, Mapping.get.__code__, Mapping.__contains__.__code__)
_DYNAMO_TRACES = InstructionTranslatorBase.run.__code__  # as for the branches of torch.cond, which are never run
_DISPATCHES, _TESTS_SCALAR = functools.singledispatch(id).dispatch.__code__, numpy.isscalar.__code__
_LOGS = logging.Logger._log.__code__
_FILE_READERS = ("open", "read_text", "read_bytes")
_MODULE_HOOKS = [GlobalSource("torch.nn.modules.module", f"_global_forward_{each}") for each in ("pre_hooks", "hooks")]
# What follows the `int` in `n.__class__ is int`, `n.__class__ in (int, float)` and `case int():`.
_TYPE_TESTS = ("IS_OP", "COMPARE_OP", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "LOAD_CONST")


class Refusal(BaseException):
    """Carries an UncacheableError out through the function, which may catch any Exception."""


class GlobalsFinder:
    """Collects what the code that runs within `profile()` reads. The findings add up over several runs.

    `on_found` is given new sources before the code reads them. It returns all values that the function can now reach.
    """

    def __init__(self, own_globals: dict[str, Any], on_found: Callable[[list[GlobalSource]], Iterable[Any]]) -> None:
        self.sources: list[GlobalSource] = []
        self.names: dict[str, None] = {}  # of the globals, attributes and imports in the user's code, in order
        self.needs_static_sizes = False  # the code could tell a SymInt from an int
        self.logged_at: str | None = None  # the line that emitted a log record in the latest run
        self._own_globals, self._on_found = own_globals, on_found
        self._pending: list[GlobalSource] = []  # not yet given to `on_found`
        self._modules: dict[str, None] = {}  # that the code can reach
        self._visited: dict[int, types.CodeType] = {}  # by id, since equal code may have other globals
        self._users_code: set[int] = set()  # ids
        self._disallowed_code: set[int] = set()  # ids
        self._overridden: dict[int, dict[str, Any]] = {}  # by id, the globals of code that names an overridden builtin
        self._overrides = contextlib.ExitStack()
        self._outer_background_frames = _count_background_frames()

    @contextlib.contextmanager
    def profile(self) -> Iterator[None]:
        self._scan_values(self._on_found([]))
        self._flush()
        self.logged_at, self._randomness = None, RandomnessCheck()
        with self._overrides, _pause_garbage_collection(), _set_profile_hook(self._on_event):
            for namespace in self._overridden.values():
                self._override_builtins(namespace)
            yield
        self._flush()  # it may have imported something
        self._randomness.check()

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._on_call(frame)
        elif event == "c_call" and self._is_users(frame) and not is_allowed_call(*locate_builtin(function)):
            self._on_disallowed_call(frame, *locate_builtin(function))

    def _on_call(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if code is _LOGS and self._is_users(_find_caller(frame)):
            self.logged_at = users_line()
        if namespace is vars(random):
            caller = _find_caller(frame, ("random",))
            if self._randomness.on_call(frame, self._is_users(caller) and not self._is_in_background()):
                self._on_disallowed_call(caller, "os", "urandom")
            return
        if code is _READS_ENVIRONMENT:
            if runs_users_code(_find_environment_reader(frame)) and not self._is_in_background():
                self._pending.append(GlobalSource(ENVIRONMENT, frame.f_locals["key"]))
            return
        if code is _DYNAMO_TRACES:
            code, namespace = frame.f_locals["self"].f_code, frame.f_locals["self"].f_globals
        if (code is _DISPATCHES or code is _TESTS_SCALAR) and not self._is_in_background():
            given = frame.f_locals[code.co_varnames[0]]
            self.needs_static_sizes |= given is torch.SymInt or type(given) is torch.SymInt
        if id(code) not in self._visited:
            self._on_new_code(code, namespace)
        if id(code) in self._disallowed_code and self._is_users(caller := _find_caller(frame)):
            self._on_disallowed_call(caller, namespace["__name__"], code.co_name)

    def _on_new_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if not is_users(module := namespace.get("__name__")):
            self._visited[id(code)] = code
            if not is_allowed_call(module or "", code.co_name):
                self._disallowed_code.add(id(code))
        elif not self._is_in_background():
            self._scan_code(code, namespace)
            self._flush()

    def _on_disallowed_call(self, caller: types.FrameType, module: str, name: str) -> None:
        """Refuses the call before it runs, unless it reads a setting that can be guarded."""
        if self._is_in_background() or (module, name) == ("torch.backends", "__getattr__"):  # that finds a function
            return
        attribute = _current_attribute(caller)
        paths = settings_named(attribute or name)
        if attribute:  # several objects have an `enabled`
            paths = [path for path in paths if f"torch.{path}".split(".")[-2] in caller.f_code.co_names]
        if name.startswith("__set") or not paths:
            raise Refusal(hidden_state_error(f"`{attribute or name}` of `{module.lstrip('_')}`", users_line()))
        self._pending += [GlobalSource(SETTING, path) for path in paths]

    def _is_users(self, frame: types.FrameType) -> bool:
        return id(frame.f_code) in self._users_code

    def _is_in_background(self) -> bool:
        return _count_background_frames() > self._outer_background_frames

    def _scan_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._visited[id(code)] = code
        if (module := self._module_name(namespace)) is None:
            return
        self._users_code.add(id(code))
        self.needs_static_sizes |= _tests_exact_type(code)
        self.names.update(dict.fromkeys((*code.co_names, *code.co_freevars, *_identifier_strings(code))))
        self._modules.update(dict.fromkeys(_imports_in(code, namespace)))
        if "argv" in code.co_names:
            self._pending.append(GlobalSource("sys", "argv"))
        names = (name for name in _globals_in(code, namespace) if not is_builtin_override(namespace.get(name)))
        self._pending += [GlobalSource(module, name) for name in names]
        if not BUILTIN_OVERRIDES.keys().isdisjoint(code.co_names):
            self._override_builtins(self._overridden.setdefault(id(namespace), namespace))

    def _scan_memoized(self, function: Any) -> None:
        """Scans a function below an `lru_cache`, and those that it names. They do not run if that cache is warm."""
        if not walk.is_users_function(function) or id(code := function.__code__) in self._visited:
            return
        self._scan_code(code, function.__globals__)
        if reader := next((name for name in code.co_names if name in _FILE_READERS), None):
            line = f"{code.co_filename}:{code.co_firstlineno}"
            raise Refusal(hidden_state_error(f"`{reader}` below a `functools.lru_cache`", line))
        if "environ" in code.co_names or "getenv" in code.co_names:
            self._pending += [GlobalSource(ENVIRONMENT, name) for name in _identifier_strings(code)]
        for name in code.co_names:
            self._scan_memoized(function.__globals__.get(name))

    def _scan_values(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, types.ModuleType):
                self._modules[value.__name__] = None
            elif isinstance(value, torch.nn.Module) and _MODULE_HOOKS[0] not in self._pending:
                self._pending += _MODULE_HOOKS
            elif isinstance(value, walk.LRU_CACHE):
                self._scan_memoized(value.__wrapped__)

    def _flush(self) -> None:
        """Reports the new sources, and those to which their values lead."""
        while True:
            found = dict.fromkeys((*self._pending, *self._module_attributes()))
            if not (new := [each for each in found if each not in self.sources]):
                return
            self.sources += new
            self._pending.clear()
            with DisableTorchFunction():  # the modes of the traced code must not see us look at tensors
                self._scan_values(self._on_found(new))

    def _module_attributes(self) -> Iterator[GlobalSource]:
        """What the code may read as `module.name`: any name that it uses, of any user module that it can reach."""
        for module in filter(is_users, self._modules):
            attributes = getattr(sys.modules.get(module), "__dict__", {})
            for name in self.names:
                if name in attributes and not name.startswith("__") and not is_builtin_override(attributes[name]):
                    yield GlobalSource(module, name)

    def _module_name(self, namespace: dict[str, Any]) -> str | None:
        """The name by which another process finds these globals. None for generated code, as in a named tuple."""
        if namespace is self._own_globals:
            return OWN_MODULE
        name = namespace.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is namespace:
            return "__main__" if name == "__mp_main__" else name
        if "__file__" in namespace:
            cause = f"The function runs code of {namespace['__file__']}, which another process could not find by name."
            raise UncacheableError(explained(cause, "Import that file as a module."))
        return None

    def _override_builtins(self, namespace: dict[str, Any]) -> None:
        for name in BUILTIN_OVERRIDES.keys() - namespace.keys():
            namespace[name] = BUILTIN_OVERRIDES[name]
            self._overrides.callback(namespace.pop, name, None)


@contextlib.contextmanager
def _set_profile_hook(on_event: Callable[..., None]) -> Iterator[None]:
    profiler: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        if hasattr(profiler, "enable"):  # cProfile's
            profiler.enable()
        else:
            sys.setprofile(profiler)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The collector's callbacks and finalizers would pass for the function's code."""
    was_enabled, callbacks = gc.isenabled(), gc.callbacks[:]
    gc.disable()
    gc.callbacks.clear()  # Dynamo collects all the same
    try:
        yield
    finally:
        gc.callbacks[:0] = callbacks
        if was_enabled:
            gc.enable()


def _find_caller(frame: Any, skipped_modules: tuple[str, ...] = _FORWARDING_MODULES) -> types.FrameType:
    frame = frame.f_back
    while frame.f_globals.get("__name__") in skipped_modules:
        frame = frame.f_back
    return frame


def _find_environment_reader(frame: Any) -> types.FrameType:
    frame = frame.f_back
    while frame.f_code in _LEADS_TO_ENVIRONMENT:
        frame = frame.f_back
    return frame


def _count_background_frames() -> int:
    """How many frames on the stack belong to a finalizer or to one of _BACKGROUND_PACKAGES."""
    return sum(
        frame.f_code.co_name == "__del__"
        or frame.f_globals.get("__name__", "").partition(".")[0] in _BACKGROUND_PACKAGES
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _identifier_strings(code: types.CodeType) -> list[str]:
    """The string constants that could be names, as for `getattr` or `getenv`."""
    return [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]


def _globals_in(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    for each in _instructions(code):
        if each.opname.endswith("_GLOBAL") and (each.argval in namespace or each.opname != "LOAD_GLOBAL"):
            yield each.argval
    if callable(namespace.get(code.co_name)):  # no code may name the function itself, if it is called through an op
        yield code.co_name


def _imports_in(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    instructions = _instructions(code)
    for level, each in zip(instructions, instructions[2:], strict=False):
        if each.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + each.argval, namespace.get("__package__"))
                yield from (name, name.partition(".")[0])


def _current_attribute(frame: types.FrameType) -> Any:
    """The name of the attribute that the frame is reading or writing, or None."""
    *_, current = (each for each in _instructions(frame.f_code) if each.offset <= frame.f_lasti)
    return current.argval if current.opname in ("LOAD_ATTR", "STORE_ATTR") else None


def _tests_exact_type(code: types.CodeType) -> bool:
    """Whether it may test the type of a number in a way that BUILTIN_OVERRIDES does not cover."""
    instructions = _instructions(code)
    compares = any(
        first.opname == "LOAD_GLOBAL" and first.argval in ("int", "float", "bool") and second.opname in _TYPE_TESTS
        for first, second in itertools.pairwise(instructions)
    )
    return compares and ("__class__" in code.co_names or any(each.opname == "MATCH_CLASS" for each in instructions))
