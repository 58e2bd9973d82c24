"""Finds the globals and settings that a function reads, and the calls that it may not make, by watching it run."""

import contextlib
import functools
import gc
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
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ...errors import UncacheableError, explained
from ...utils.user_code import is_users, runs_users_code, users_line
from ..guards import walk
from ..guards.state import ENVIRONMENT, HOME, SETTING, Place
from ..library_calls import names_of_builtin, only_computes, settings_named
from . import bytecode
from .fakes import BUILTINS, is_shadow

_ERRANDS = ("importlib", "logging", "sympy", "warnings", "weakref")
_READS_ENVIRONMENT = os.environ.__getitem__.__code__
_LEADS_TO_ENVIRONMENT = (os.getenv.__code__, Mapping.get.__code__, Mapping.__contains__.__code__)
_TRACES_CODE = InstructionTranslatorBase.run.__code__  # as for the branches of torch.cond, which are never run
_FORWARDING = ("logging", "torch._compile", "torch._dynamo.eval_frame", "typing_extensions")  # or decorating
_DISPATCHES, _TESTS_SCALAR = functools.singledispatch(id).dispatch.__code__, numpy.isscalar.__code__
_LOGS = logging.Logger._log.__code__
_READ_FILES = ("open", "read_text", "read_bytes")
_HOOKS_OF_ALL_MODULES = [Place("torch.nn.modules.module", f"_global_forward_{kind}") for kind in ("pre_hooks", "hooks")]


class Refusal(BaseException):
    """Carries an UncacheableError out through the function, which may catch any Exception."""


class Discovery:
    """Collects the places that are read within `watching()`.

    `on_found` is given new places before the code that reads them goes on, and answers with all values in sight.
    """

    def __init__(self, home: dict[str, Any], on_found: Callable[[list[Place]], Iterable[Any]]) -> None:
        self._home, self._on_found = home, on_found
        self._visited: dict[int, types.CodeType] = {}  # by id: equal code may have other globals
        self._modules: dict[str, None] = {}  # that the code can get at
        self._pending: list[Place] = []
        self._errands_outside = _errands()
        self._shadowing = contextlib.ExitStack()
        self._namespaces: dict[int, dict[str, Any]] = {}  # those whose code names one of BUILTINS
        self._users: set[int] = set()  # ids of `codes`
        self._suspects: set[int] = set()  # ids of libraries' code that does more than compute
        self.needs_plain_sizes = False
        self.logged_at: str | None = None  # in the latest run
        self.codes: list[types.CodeType] = []  # the user's
        self.names: dict[str, None] = {}  # in that code
        self.places: list[Place] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._look_at(self._on_found([]))
        self._report()
        self.logged_at = None
        with self._shadowing, _without_garbage_collection(), _profiled(self._on_event):
            for namespace in self._namespaces.values():
                self._shadow_builtins(namespace)
            yield
        self._report()  # it may have imported something

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._on_call(frame)
        elif event == "c_call" and id(frame.f_code) in self._users and not only_computes(*names_of_builtin(argument)):
            self._judge(frame, *names_of_builtin(argument))

    def _on_call(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if code is _LOGS and id(_caller(frame).f_code) in self._users:
            self.logged_at = users_line()
        if namespace is vars(random) and _takes_entropy(frame):
            while frame.f_globals is namespace and frame.f_back is not None:
                frame = frame.f_back
            # These replace the first seed. If they take none, the two traces of a build differ.
            if id(frame.f_code) in self._users and {"seed", "RandomState"}.isdisjoint(frame.f_code.co_names):
                self._judge(frame, "os", "urandom")
            return
        if code is _READS_ENVIRONMENT:
            if runs_users_code(_reader(frame)) and not self._is_on_errand():
                self._pending.append(Place(ENVIRONMENT, frame.f_locals["key"]))
            return
        if code is _TRACES_CODE:
            code, namespace = frame.f_locals["self"].f_code, frame.f_locals["self"].f_globals
        if (code is _DISPATCHES or code is _TESTS_SCALAR) and not self._is_on_errand():
            given = frame.f_locals[code.co_varnames[0]]
            self.needs_plain_sizes |= given is torch.SymInt or type(given) is torch.SymInt
        if id(code) not in self._visited:
            self._visit(code, namespace)
        if id(code) in self._suspects and id((caller := _caller(frame)).f_code) in self._users:
            self._judge(caller, namespace["__name__"], code.co_name)

    def _visit(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if not is_users(module := namespace.get("__name__")):
            self._visited[id(code)] = code
            if not only_computes(module or "", code.co_name):
                self._suspects.add(id(code))
        elif not self._is_on_errand():
            self._read(code, namespace)
            self._report()

    def _judge(self, caller: types.FrameType, module: str, name: str) -> None:
        """For a call that does more than compute. Unless it reads a known setting, it is refused before it runs."""
        if self._is_on_errand() or (module, name) == ("torch.backends", "__getattr__"):  # that only finds a function
            return
        attribute = bytecode.name_at(caller)
        paths = settings_named(attribute or name)
        if attribute:  # several objects have an `enabled`
            paths = [path for path in paths if f"torch.{path}".split(".")[-2] in caller.f_code.co_names]
        if name.startswith("__set") or not paths:
            raise Refusal(uses_hidden_state(f"`{attribute or name}` of `{module.lstrip('_')}`", users_line()))
        self._pending += [Place(SETTING, path) for path in paths]

    def _shadow_builtins(self, namespace: dict[str, Any]) -> None:
        for name in BUILTINS.keys() - namespace.keys():
            namespace[name] = BUILTINS[name]
            self._shadowing.callback(namespace.pop, name, None)

    def _is_on_errand(self) -> bool:
        return _errands() > self._errands_outside

    def _read(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._visited[id(code)] = code
        if (module := self._name_of(namespace)) is not None:
            self.codes.append(code)
            self._users.add(id(code))
            self.needs_plain_sizes |= bytecode.tests_exact_type(code)
            self._pending += [Place("sys", "argv")] if "argv" in code.co_names else []
            self.names.update(dict.fromkeys(bytecode.names_in(code)))
            self._modules.update(dict.fromkeys(bytecode.imports_in(code, namespace)))
            self._pending += [
                Place(module, name)
                for name in bytecode.globals_in(code, namespace)
                if not is_shadow(namespace.get(name))
            ]
            if not BUILTINS.keys().isdisjoint(code.co_names):
                self._shadow_builtins(self._namespaces.setdefault(id(namespace), namespace))

    def _read_unrun(self, function: Any) -> None:
        """Reads a function and those that it names, though they may not run, as below a warm `lru_cache`."""
        if walk.is_users_function(function) and id(function.__code__) not in self._visited:
            self._read(function.__code__, function.__globals__)
            if reader := next((each for each in function.__code__.co_names if each in _READ_FILES), None):
                line = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
                raise Refusal(uses_hidden_state(f"`{reader}` below a `functools.lru_cache`", line))
            if {"environ", "getenv"} & set(function.__code__.co_names):
                texts = (each for each in function.__code__.co_consts if isinstance(each, str) and each.isidentifier())
                self._pending += [Place(ENVIRONMENT, text) for text in texts]
            for name in function.__code__.co_names:
                self._read_unrun(function.__globals__.get(name))

    def _name_of(self, namespace: dict[str, Any]) -> str | None:
        if namespace is self._home:
            return HOME
        name = namespace.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is namespace:
            return "__main__" if name == "__mp_main__" else name
        if "__file__" in namespace:
            cause = f"The function runs code of {namespace['__file__']}, which another process could not find by name."
            raise UncacheableError(explained(cause, "Import that file as a module."))
        return None  # generated, as the `__new__` of a named tuple is

    def _report(self) -> None:
        while new := [each for each in dict.fromkeys((*self._pending, *self._in_modules())) if each not in self.places]:
            self.places += new
            self._pending.clear()
            with torch._C.DisableTorchFunction():  # the modes of the traced code must not see us look at tensors
                self._look_at(self._on_found(new))

    def _look_at(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, types.ModuleType):
                self._modules[value.__name__] = None
            elif isinstance(value, torch.nn.Module) and _HOOKS_OF_ALL_MODULES[0] not in self._pending:
                self._pending += _HOOKS_OF_ALL_MODULES
            elif isinstance(value, walk.LRU_CACHE):
                self._read_unrun(value.__wrapped__)

    def _in_modules(self) -> Iterator[Place]:
        """The places that the code may read as `module.name`: any name in it, of any module that it can get at."""
        for module in filter(is_users, self._modules):
            attributes = getattr(sys.modules.get(module), "__dict__", {})
            yield from (
                Place(module, name)
                for name in self.names
                if name in attributes and not name.startswith("__") and not is_shadow(attributes[name])
            )


@contextlib.contextmanager
def _profiled(on_event: Callable[..., None]) -> Iterator[None]:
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
def _without_garbage_collection() -> Iterator[None]:
    """Stops the collector, whose callbacks and finalizers would pass for the function's code."""
    was_enabled, callbacks = gc.isenabled(), gc.callbacks[:]
    gc.disable()
    gc.callbacks.clear()  # Dynamo collects all the same
    try:
        yield
    finally:
        gc.callbacks[:0] = callbacks
        if was_enabled:
            gc.enable()


def uses_hidden_state(what: str, line: str | None = None) -> UncacheableError:
    cause = f"The function uses {what}, whose state or effect the cache cannot follow."
    return UncacheableError(explained(cause, "Do that outside of it, and pass a plain value or a tensor.", line))


def _caller(frame: Any) -> types.FrameType:
    frame = frame.f_back
    while frame.f_globals.get("__name__") in _FORWARDING:
        frame = frame.f_back
    return frame


def _errands() -> int:
    """How many frames on the stack are on a library's own business. The code that they call is not the function's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(
        frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__", "").partition(".")[0] in _ERRANDS
        for frame in frames
    )


def _reader(frame: Any) -> types.FrameType:
    frame = frame.f_back
    while frame.f_code in _LEADS_TO_ENVIRONMENT:
        frame = frame.f_back
    return frame


def _takes_entropy(frame: types.FrameType) -> bool:
    """For a frame of `random`. NumPy's generators get their seeds there too, if they are given none."""
    values = frame.f_locals
    return isinstance(values.get("self"), random.SystemRandom) or (
        frame.f_code.co_name == "seed" and values["a"] is None
    )
