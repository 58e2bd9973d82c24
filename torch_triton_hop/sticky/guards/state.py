"""The guards that a manifest stores: a line of text for each value that a call can reach.

Each value has a path, such as `self.layers.0.eps` or `global.SCALE`, and its guard is text such as `1e-05` or
`a float32 tensor of rank 2 on cuda:0`. A variant fits a call if the texts are equal, so their wording must not change.
"""

import collections
import contextlib
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...compat.private import FakeTensor, is_any_autocast_enabled, len_torch_function_stack
from ...description.parameters import dtype_name
from ...errors import UncacheableError, explained
from ..library_calls import Settings
from . import walk
from .source_hash import hash_function, hash_kernel, hash_repr

# In place of a module's name, these mean the module of the cached function, `os.environ`, and torch's settings.
OWN_MODULE, ENVIRONMENT, SETTING = "", "$", "?"

_LONGEST_GUARD = 200
_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # the last while tracing
_CONTAINERS = (dict, list, tuple, collections.deque, types.MappingProxyType)
# Two equal values of these kinds are one object only by chance, so their aliasing is not guarded.
_BY_VALUE = (walk.unpack_by_repr, walk.unpack_set, walk.unpack_constexpr, walk.unpack_method)


class GlobalSource(NamedTuple):
    """Where a function reads a value that it is not passed: a global, an environment variable or a setting of torch."""

    module: str
    name: str

    def __str__(self) -> str:
        prefixes = {OWN_MODULE: "global.", ENVIRONMENT: "$", SETTING: "torch."}
        return prefixes.get(self.module, f"{self.module}.") + self.name

    @property
    def is_variable(self) -> bool:
        return self.module not in (ENVIRONMENT, SETTING)

    def namespace(self, function: Callable[..., Any]) -> Any:
        """The object whose `get(self.name)` gives the value."""
        if not self.is_variable:
            return os.environ if self.module == ENVIRONMENT else Settings
        if self.module == OWN_MODULE:
            return globals_of(function)
        with contextlib.suppress(ImportError):  # the function may import it only when it runs
            return vars(importlib.import_module(self.module))
        return {}


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals of the module that defines the function, or the class of a callable object."""
    function = inspect.unwrap(function)
    module = sys.modules.get(type(function).__module__)
    return getattr(function, "__globals__", None) or getattr(module, "__dict__", {})


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def global_state() -> tuple[Any, ...]:
    """The default dtype, the default device and autocast, on which every function depends."""
    found: tuple[Any, ...] = (torch.get_default_dtype(),)
    if len_torch_function_stack() and (device := torch.get_default_device()).type != "cpu":
        found += (device,)
    if is_any_autocast_enabled():
        found += tuple(torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda"))
    return found


class GuardState:
    """The guards of one call, and the values that were met while making them. The dicts are by path.

    `stored` has the paths of the variant that these guards will be compared with.
    """

    def __init__(
        self,
        function: Any,
        arguments: Mapping[str, Any],
        sources: Sequence[GlobalSource],
        with_autograd: bool = False,
        stored: Container[str] = (),
    ) -> None:
        self.guards = {"<default dtype, device and autocast>": str(global_state())}
        self.source_hashes: dict[str, str] = {}  # of functions and kernels
        self.tensors: dict[str, torch.Tensor] = {}  # each at its first path; these are the inputs of a variant
        self.classes: dict[str, type] = {}
        self.opaque: dict[str, type] = {}  # the types of the values that are `walk.is_opaque`
        self.aliases: dict[str, str] = {}  # the first path of an object that was met again
        self.argument_paths: set[str] = set()  # the arguments and their children, but not those of a module
        self.values: list[Any] = []  # all but the constants
        self._first_paths: dict[int, str] = {}  # by id
        self._stored = stored

        for name, value in arguments.items():
            self._add(name, value, is_argument=True)
        self._add("<function>", function)
        for source in sources:
            self._add(str(source), source.namespace(function).get(source.name))
        if with_autograd:
            self._add_autograd()

    def changed_paths(self, other: "GuardState") -> list[str]:
        """The paths at which the two differ. A tensor differs from any other tensor object."""

        def at(state: GuardState, path: str) -> Any:
            return state.guards.get(path), state.source_hashes.get(path), id(state.tensors.get(path))

        return [path for path in {**self.guards, **other.guards} if at(self, path) != at(other, path)]

    def tensor_at(self, path: str) -> torch.Tensor | None:
        return self.tensors.get(self.aliases.get(path, path))

    def _add_autograd(self) -> None:
        self.guards["<grad mode>"] = "inference" if torch.is_inference_mode_enabled() else str(torch.is_grad_enabled())
        for path, tensor in self.tensors.items():
            self.guards[path] += f" ({type(tensor).__name__}, requires_grad={tensor.requires_grad})"

    def _add(self, path: str, value: Any, is_argument: bool = False) -> None:
        if is_argument:
            self.argument_paths.add(path)
        if type(value) in walk.CONSTANT_TYPES:
            self.guards[path] = _shorten(repr(value))
            return
        if walk.is_opaque(value):
            self.opaque[path] = type(value)
        if id(value) in self._first_paths:
            self.aliases[path] = self._first_paths[id(value)]
            self.guards[path] = f"the same as `{self.aliases[path]}`"
            return
        unpack = walk.unpacker_for(type(value))
        if not isinstance(value, tuple) and unpack not in _BY_VALUE:
            self._first_paths[id(value)] = path
        context, names, children = unpack(value)
        self.guards[path] = _shorten(self._make_guard(path, value, unpack, context))
        self.values.append(value)
        for name, child in zip(names, children, strict=True):
            if name is not walk.STATE or not self._was_stored_without_state(path):
                self._add(self._child_path(path, value, name), child, is_argument and not callable(value))

    def _was_stored_without_state(self, path: str) -> bool:
        """Release 0b7b100 did not walk a library object's state, so what is in there had its first path elsewhere."""
        return path in self._stored and f"{path}.{walk.STATE}" not in self._stored

    def _child_path(self, path: str, parent: Any, name: Any) -> str:
        is_item = isinstance(parent, _CONTAINERS) and name != "__class__"
        child = f"{path}[{walk.key_text(name)}]" if is_item else f"{path}.{name}"
        while child in self.guards:  # two keys may have the same text
            child += "'"
        return child

    def _make_guard(self, path: str, value: Any, unpack: walk.Unpacker, context: Any) -> str:
        if unpack is walk.unpack_tensor:
            if type(value) not in _TENSOR_TYPES or not walk.is_plain_memory(value):
                cause = f"`{path}` is a tensor subclass, or is sparse, nested, or a lazy conjugate or negation."
                raise UncacheableError(explained(cause, "Pass a plain, dense tensor."))
            self.tensors[path] = value
            return f"a {dtype_name(value.dtype)} tensor of rank {value.dim()} on {value.device}"
        if walk.is_users_function(value):
            self.source_hashes[path] = hash_function(value)
            return f"the function {value.__qualname__}"
        if isinstance(value, types.ModuleType):
            return f"the module {value.__name__}"
        if unpack is walk.unpack_kernel:
            self.source_hashes[path] = hash_kernel(value)
            return "a Triton kernel"
        if unpack is walk.unpack_class:
            self.classes[path] = value
            return f"the class {walk.qualified_name(value)}"
        if path in self.opaque and context is None and path in self.argument_paths:
            cause = f"`{path}` is a {type(value).__qualname__}, of which the cache cannot tell whether it changes."
            raise UncacheableError(explained(cause, "Pass numbers, strings, tensors, or containers of those."))
        return _describe_container(value) if context is None else str(context)


def _describe_container(value: Any) -> str:
    if isinstance(value, dict | types.MappingProxyType):
        return f"a {type(value).__name__} with the keys [{', '.join(map(walk.key_text, value))}]"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, _CONTAINERS) else "")


def _shorten(guard: str) -> str:
    return guard if len(guard) <= _LONGEST_GUARD else f"{guard[: _LONGEST_GUARD // 2]}... ({hash_repr(guard)})"
