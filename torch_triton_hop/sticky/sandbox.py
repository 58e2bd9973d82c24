"""Runs a function on fake tensors, finds the globals that it reads as it runs, and undoes its side effects."""

import contextlib
import dis
import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._subclasses.fake_tensor import is_fake

from ..errors import UncacheableError, explained
from ..user_code import is_users, runs_users_code
from .circumstances import ENVIRONMENT, HOME, Circumstances, Place, home_of, is_within
from .editing import Substitution, restorer, variable_restorer

_ERRANDS = ("importlib", "logging", "sympy", "warnings")
_READS_ENVIRONMENT = os.environ.__getitem__.__code__
_LEADS_TO_ENVIRONMENT = (os.getenv.__code__, Mapping.get.__code__, Mapping.__contains__.__code__)
_TRACES_CODE = InstructionTranslatorBase.run.__code__  # as for the branches of torch.cond, which are never run


class TensorsFound(BaseException):
    """A global holds tensors, so the trace must start again with more inputs."""


class Sandbox:
    """Each trace sees the side effects of the last. The end of a `with` block takes them all back."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._restorers: dict[Any, Callable[[], None]] = {}  # by place, or by the id of a value
        self._keeps_alive: list[Any] = []
        self._entered: dict[int, types.CodeType] = {}  # by id: equal code may have other globals
        self._names: dict[str, None] = {}  # of each global, attribute and import in the code that has run
        self._modules: dict[str, None] = {}  # that this code can get at
        self._errands_outside = _errands()
        self.places: list[Place] = []
        self.changed: list[str] = []  # paths

    def __enter__(self) -> None:
        self._take_stock()

    def __exit__(self, kind: Any, *exception: object) -> None:
        try:
            after = None if kind else self.circumstances()
        finally:
            self._restore()
        changed = self.circumstances().differences(after) if after else []
        self.changed = [path for path in changed if not any(is_within(path, each) for each in changed if each != path)]

    def circumstances(self) -> Circumstances:
        return Circumstances.of(self._function, self._arguments, self.places)

    @contextlib.contextmanager
    def with_tensors(self, seen: Circumstances, fakes: Sequence[torch.Tensor]) -> Iterator[tuple[Any, Any]]:
        """Gives the function and its arguments, with `fakes` for the tensors there and in every variable."""
        try:
            with Substitution(zip(seen.tensors.values(), fakes, strict=True)) as substitution:
                function, arguments = substitution.of(self._function), substitution.of(dict(self._arguments))
                for place in self.places:
                    namespace = place.namespace(self._function)
                    substitution.in_variable(namespace, place.name, namespace.get(place.name))
                with self._watching(function, arguments):
                    yield function, arguments
        except TensorsFound:
            self._restore()
            raise

    @contextlib.contextmanager
    def _watching(self, function: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
        before = Circumstances.of(function, arguments, self.places)
        profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # the first for cProfile
        self._add([])  # it may have imported something
        _check_changes(before, Circumstances.of(function, arguments, self.places))

    def _restore(self) -> None:
        for restore in self._restorers.values():
            restore()

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event != "call":
            return
        if frame.f_code is _READS_ENVIRONMENT:
            if (variable := _variable_read(frame)) and not self._is_on_errand():
                self._add(variable)
        elif frame.f_code is _TRACES_CODE:
            self._enter(frame.f_locals["self"].f_code, frame.f_locals["self"].f_globals)
        elif id(frame.f_code) not in self._entered:
            self._enter(frame.f_code, frame.f_globals)

    def _enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if not is_users(namespace.get("__name__")):
            self._entered[id(code)] = code
        elif not self._is_on_errand() and (module := self._name_of(namespace)) is not None:
            self._entered[id(code)] = code
            self._names.update(dict.fromkeys(code.co_names))
            self._modules.update(dict.fromkeys(_imports(code, namespace)))
            self._add([Place(module, name) for name in _globals(code, namespace)])

    def _is_on_errand(self) -> bool:
        return _errands() > self._errands_outside

    def _name_of(self, namespace: dict[str, Any]) -> str | None:
        if namespace is home_of(self._function):
            return HOME
        name = namespace.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is namespace:
            return "__main__" if name == "__mp_main__" else name
        if "__file__" in namespace:
            cause = f"The function runs code of {namespace['__file__']}, which another process could not find by name."
            raise UncacheableError(explained(cause, "Import that file as a module."))
        return None  # generated, as the `__new__` of a named tuple is

    def _add(self, places: list[Place]) -> None:
        while new := [place for place in dict.fromkeys((*places, *self._in_modules())) if place not in self.places]:
            self.places += new
            for place in new:
                if place.module != ENVIRONMENT:
                    self._restorers[place] = variable_restorer(place.namespace(self._function), place.name)
            self._take_stock()
            values = [place.namespace(self._function).get(place.name) for place in new]
            if not all(map(is_fake, Circumstances.of(values, {}, ()).tensors.values())):
                raise TensorsFound

    def _in_modules(self) -> Iterator[Place]:
        """Any attribute that the code names may be read from any module that it can get at."""
        for module in filter(is_users, self._modules):
            attributes = getattr(sys.modules.get(module), "__dict__", {})
            yield from (Place(module, name) for name in self._names if name in attributes and name[:2] != "__")

    def _take_stock(self) -> None:
        for value in self.circumstances().values:
            if isinstance(value, types.ModuleType):
                self._modules[value.__name__] = None
            elif id(value) not in self._restorers:
                self._restorers[id(value)] = restorer(value)
                self._keeps_alive.append(value)


def _check_changes(before: Circumstances, after: Circumstances) -> None:
    for path in before.differences(after):
        if any(path in each.passed or each.is_tensor(path) for each in (before, after)):
            cause = f"The function changes `{path}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Return the value, or write it into a tensor in place."))


def _globals(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname.endswith("_GLOBAL") and (step.argval in namespace or step.opname != "LOAD_GLOBAL"):
            yield step.argval
    if callable(namespace.get(code.co_name)):  # it may have been reached by a way that shows nowhere, as through an op
        yield code.co_name


def _imports(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                yield from (name, name.partition(".")[0])


def _errands() -> int:
    """How many frames on the stack are on a library's own business. The code that they call is not the function's."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(module.partition(".")[0] in _ERRANDS for module in modules)


def _variable_read(frame: Any) -> list[Place]:
    name, frame = frame.f_locals["key"], frame.f_back
    while frame.f_code in _LEADS_TO_ENVIRONMENT:
        frame = frame.f_back
    return [Place(ENVIRONMENT, name)] if runs_users_code(frame) else []
