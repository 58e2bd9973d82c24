"""All that a call's result can depend on, but the sizes and contents of its tensors, as text that a manifest holds."""

import collections
import contextlib
import dataclasses
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ...description.parameters import dtype_name
from ...errors import UncacheableError, explained
from ..library_calls import Settings
from . import walk
from .source_hash import digest, function_digest, kernel_digest

FUNCTION = "<function>"
# In place of a module's name: that of the function itself, os.environ, and torch's settings.
HOME, ENVIRONMENT, SETTING = "", "$", "?"

_LONGEST_FACT = 200
_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # the last while tracing
_BY_VALUE = (walk.open_by_repr, walk.open_set, walk.open_constexpr, walk.open_method)
_CONTAINERS = (dict, list, tuple, collections.deque, types.MappingProxyType)


class Place(NamedTuple):
    """A global variable, an environment variable or a setting of torch."""

    module: str
    name: str

    def __str__(self) -> str:
        prefixes = {HOME: "global.", ENVIRONMENT: "$", SETTING: "torch."}
        return prefixes.get(self.module, f"{self.module}.") + self.name

    @property
    def is_variable(self) -> bool:
        return self.module not in (ENVIRONMENT, SETTING)

    def namespace(self, function: Callable[..., Any]) -> Any:
        if not self.is_variable:
            return os.environ if self.module == ENVIRONMENT else Settings
        if self.module == HOME:
            return home_of(function)
        with contextlib.suppress(ImportError):  # the function imports it only when it runs
            return vars(importlib.import_module(self.module))
        return {}


def home_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals of the module that defines the function."""
    function = inspect.unwrap(function)
    home = sys.modules.get(type(function).__module__)  # for a module, or another object that can be called
    return getattr(function, "__globals__", None) or getattr(home, "__dict__", {})


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def settings() -> tuple[Any, ...]:
    """The settings of torch that change what a function computes."""
    found: tuple[Any, ...] = (torch.get_default_dtype(),)
    if torch._C._len_torch_function_stack() and (device := torch.get_default_device()).type != "cpu":
        found += (device,)
    if torch._C._is_any_autocast_enabled():
        found += tuple(torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda"))
    return found


@dataclasses.dataclass
class Circumstances:
    """All that a call can see. Each value has a path, such as `self.layers.0.weight` or `global.SCALE`."""

    facts: dict[str, str] = dataclasses.field(default_factory=dict)
    sources: dict[str, str] = dataclasses.field(default_factory=dict)  # digests of functions and kernels
    tensors: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # each once
    values: list[Any] = dataclasses.field(default_factory=list)  # all but numbers and strings
    passed: set[str] = dataclasses.field(default_factory=set)  # the arguments and their parts, but not a module's
    classes: dict[str, type] = dataclasses.field(default_factory=dict)
    opaque: dict[str, type] = dataclasses.field(default_factory=dict)  # see `parts.is_opaque`
    _twins: dict[str, str] = dataclasses.field(default_factory=dict)
    _paths: dict[int, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, function: Any, arguments: Mapping[str, Any], places: Sequence[Place], with_autograd: bool = False
    ) -> "Circumstances":
        found = cls()
        found.facts["<default dtype, device and autocast>"] = str(settings())
        for name, value in arguments.items():
            found._add(name, value, is_passed=True)
        found._add(FUNCTION, function)
        for place in places:
            found._add(str(place), place.namespace(function).get(place.name))
        if with_autograd:
            found._add_autograd()
        return found

    @classmethod
    def of_values(cls, values: list[Any]) -> "Circumstances":
        found = cls()
        found._add("", values)
        return found

    def differences(self, other: "Circumstances") -> list[str]:
        def state(each: Circumstances, path: str) -> Any:
            return each.facts.get(path), each.sources.get(path), id(each.tensors.get(path))

        return [path for path in {**self.facts, **other.facts} if state(self, path) != state(other, path)]

    def is_seen_once(self, path: str) -> bool:
        return path not in self._twins.values()

    def is_tensor(self, path: str) -> bool:
        return self._twins.get(path, path) in self.tensors

    def _add_autograd(self) -> None:
        self.facts["<grad mode>"] = "inference" if torch.is_inference_mode_enabled() else str(torch.is_grad_enabled())
        for path, tensor in self.tensors.items():
            self.facts[path] += f" ({type(tensor).__name__}, requires_grad={tensor.requires_grad})"

    def _add(self, path: str, value: Any, is_passed: bool = False) -> None:
        if is_passed:
            self.passed.add(path)
        if type(value) in walk.PLAIN:
            self.facts[path] = _shortened(repr(value))
            return
        if walk.is_opaque(value):
            self.opaque[path] = type(value)
        if id(value) in self._paths:
            self._twins[path] = self._paths[id(value)]
            self.facts[path] = f"the same as `{self._twins[path]}`"
        else:
            self._add_parts(path, value, is_passed)

    def _add_parts(self, path: str, value: Any, is_passed: bool) -> None:
        open_value = walk.opener(type(value))
        if not isinstance(value, tuple) and open_value not in _BY_VALUE:  # equal constants are one only by chance
            self._paths[id(value)] = path
        mark, names, items = open_value(value)
        self.facts[path] = _shortened(self._fact(path, value, open_value, mark, is_passed))
        self.values.append(value)
        is_passed = is_passed and not callable(value)
        for name, item in zip(names, items, strict=True):
            self._add(self._inner_path(path, name, isinstance(value, _CONTAINERS)), item, is_passed)

    def _inner_path(self, path: str, name: Any, is_item: bool) -> str:
        inner = f"{path}[{walk.key_text(name)}]" if is_item and name != "__class__" else f"{path}.{name}"
        while inner in self.facts:
            inner += "'"
        return inner

    def _fact(self, path: str, value: Any, open_value: walk.Opener, mark: Any, is_passed: bool) -> str:
        if open_value is walk.open_tensor:
            if type(value) not in _TENSOR_TYPES or not walk.is_plain_memory(value):
                cause = f"`{path}` is a tensor subclass, or is sparse, nested, or a lazy conjugate or negation."
                raise UncacheableError(explained(cause, "Pass a plain, dense tensor."))
            self.tensors[path] = value
            return f"a {dtype_name(value.dtype)} tensor of rank {value.dim()} on {value.device}"
        if walk.is_users_function(value):
            self.sources[path] = function_digest(value)
            return f"the function {value.__qualname__}"
        if isinstance(value, types.ModuleType):
            return f"the module {value.__name__}"
        if open_value is walk.open_by_identity:
            self.sources[path] = kernel_digest(value)
            return "a Triton kernel"
        if open_value is walk.open_class:
            self.classes[path] = value
            return f"the class {walk.library_name(value)}"
        if path in self.opaque and mark is None and is_passed:
            cause = f"`{path}` is a {type(value).__qualname__}, of which the cache cannot tell whether it changes."
            raise UncacheableError(explained(cause, "Pass numbers, strings, tensors, or containers of those."))
        return _container_fact(value) if mark is None else str(mark)


def _container_fact(value: Any) -> str:
    if isinstance(value, Mapping) and isinstance(value, _CONTAINERS):
        return f"a {type(value).__name__} with the keys [{', '.join(map(walk.key_text, value))}]"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, _CONTAINERS) else "")


def _shortened(fact: str) -> str:
    return fact if len(fact) <= _LONGEST_FACT else f"{fact[: _LONGEST_FACT // 2]}... ({digest(fact)})"
