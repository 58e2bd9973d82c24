"""A hash of Python that runs while a graph is traced, but that Dynamo does not see: hooks, and the body of an op."""

import dis
import functools
import importlib
import importlib.util
import inspect
import os
import re
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import JITCallable

from ..compat.custom_ops import OP_TYPES, op_name, traced_functions
from ..compat.triton_language import KERNEL_TYPES
from ..description.kernel_id import KernelId, TunerId
from ..description.source_hash import SourceHash, instructions_of, source_nodes, visible_names
from ..utils.user_code import is_users

_TUNER_SETTINGS = ("fn", "keys", "configs", "reset_to_zero", "restore_value", "configs_top_k")
_TUNER_CALLBACKS = ("pre_hook", "post_hook", "early_config_prune", "perf_model")
_CALLED_BY_AUTOGRAD = ("forward", "setup_context", "backward")
_FILE_READERS = {"open", "read", "read_text", "read_bytes", "load", "loadtxt", "fromfile"}


class CodeHash(SourceHash):
    """Follows the user's code as a source hash does, and also into autotuners, heuristics and ops.

    It registers each kernel and autotuner on its way, so that a graph from a cache finds those made in a function too.
    """

    def __init__(self, *values: Any) -> None:
        self.tuners: list[TunerId] = []
        self._names: set[str] = set()  # the globals and attributes that its functions use
        try:
            super().__init__(*values)
            is_known = self._names.isdisjoint(_FILE_READERS)
        except Exception:  # a container may hold itself, and the user's `repr` or property may raise anything
            is_known = False
        if not is_known:
            self._texts.append(uuid.uuid4().hex)  # so it equals no other, and saved code is never taken for current
        elif not self._names.isdisjoint(("environ", "getenv")):
            strings = set(re.findall(r"""['"](\w+)(?=['"])""", " ".join(self._texts)))
            self._texts += [f"{name}={os.environ[name]}" for name in sorted(strings & os.environ.keys())]

    @property
    def identity(self) -> str:
        """The digest, and which of several equal autotuners the code leads to."""
        return " ".join((self.portable_digest, *map(str, self.tuners)))

    def _add(self, value: Any, is_nested: bool = True) -> None:
        if isinstance(value, OP_TYPES):
            self._add_op(op_name(value), value)
        elif isinstance(value, (JITCallable, *KERNEL_TYPES)):
            self._texts.append(KernelId.of(value).digest)
        elif isinstance(value, Autotuner | Heuristics):
            self._add_layer(value)
        elif isinstance(value, Config):
            self._add((value.all_kwargs(), value.pre_hook))
        elif isinstance(value, torch.Tensor | torch.nn.Module):
            self._texts.append(type(value).__name__)
        elif isinstance(value, functools.partial):
            self._add((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            self._add((value.__func__, value.__self__))
        elif inspect.isroutine(value) and hasattr(value, "__wrapped__"):
            self._add_decorated(value)
        elif (inspect.isroutine(value) or isinstance(value, type)) and not is_users(_module_of(value)):
            self._texts.append(f"{_module_of(value)}:{getattr(value, '__qualname__', '')}")
        else:
            super()._add(value, is_nested)

    def _add_op(self, name: str, op: Any) -> None:
        self._texts.append(name)
        if not self._was_visited(op):
            self._add(traced_functions(name))

    def _add_layer(self, layer: Any) -> None:
        if self._was_visited(layer):
            return
        if isinstance(layer, Heuristics):
            self._add((layer.fn, layer.values))
        else:
            self.tuners.append(TunerId.of(layer))
            self._add([getattr(layer, name, None) for name in (*_TUNER_SETTINGS, *_TUNER_CALLBACKS)])

    def _add_decorated(self, wrapper: Any) -> None:
        """`inspect` would skip the code of a decorator that uses `functools.wraps`."""
        if self._was_visited(wrapper):
            return
        self._add(wrapper.__wrapped__)
        if isinstance(wrapper, types.FunctionType) and is_users(wrapper.__globals__.get("__name__")):
            code, names = wrapper.__code__, wrapper.__globals__
            self._add(types.FunctionType(code, names, None, wrapper.__defaults__, wrapper.__closure__))

    def _add_function(self, definition: Any) -> None:
        """Also goes by the bytecode: a lambda's line may not parse alone, and the source hash follows no import."""
        super()._add_function(definition)
        function = inspect.unwrap(definition)
        instructions = list(instructions_of(function.__code__))
        names = sorted({each.argval for each in instructions if isinstance(each.argval, str)})
        imports = (each.argval for each in instructions if each.opname == "IMPORT_NAME" and each.argval)
        spaces = [vars(importlib.import_module(name)) for name in imports if is_users(name) and _exists(name)]
        self._attributes.update(names)
        self._names.update(each.argval for each in instructions if each.opcode in dis.hasname)
        for space in spaces if source_nodes(definition) else [visible_names(function), *spaces]:
            self._add([space[name] for name in names if name in space])

    def _may_read(self, name: str, member: Any) -> bool:
        return name in _CALLED_BY_AUTOGRAD or super()._may_read(name, member)


def hash_of_op(name: str) -> str:
    return CodeHash(name, traced_functions(name)).identity


def hash_of_tuner(tuner: TunerId, kernel: KernelId) -> str:
    return CodeHash(tuner.resolve(kernel)).portable_digest


class Expected:
    """What a function returned when the graph was traced. Only a copy that has been unpickled calls it again."""

    def __init__(self, function: Callable[[], Any], result: Any, is_loaded: bool = False) -> None:
        self._function, self.result, self._is_loaded = function, result, is_loaded

    @classmethod
    def now(cls, function: Callable[..., Any], *args: Any) -> "Expected":
        return cls(functools.partial(function, *args), function(*args))

    def holds(self) -> bool:
        return not self._is_loaded or self._function() == self.result

    def __reduce__(self) -> tuple[Any, ...]:
        return Expected, (self._function, self.result, True)


def _exists(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _module_of(definition: Any) -> str:
    return getattr(definition, "__module__", None) or "builtins"
