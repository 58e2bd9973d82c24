"""The guard check of a warm call: flattens the call into a hashable key and its tensors. It is written for speed.

Two calls with equal keys have the same guard state, provided that the objects which a key names by id stay alive.
Modules and globals seldom change, so they are flattened once. Later calls only check that nothing in them was assigned.
"""

import contextvars
import functools
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy
import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from ...description.kernel_id import current_digest, layers, same_configs
from . import walk
from .state import GlobalSource, global_state
from .walk import CONSTANT_TYPES, unpack_module, unpack_tensor, unpacker_for

Check = Callable[[], bool]

_MOST_REMEMBERED = 1024
# Python takes quadratic time to compile a function with many variables.
_VALUES_PER_CHECK, _LONGEST_UNROLLED = 16, 32

_flat_modules: dict[int, "_FlatModule"] = {}  # by the module's id
_tokens: dict[Any, object] = {}  # one for each key of a `_Flat`, and quicker to hash than that key


def remember(memory: dict[Any, Any], key: Any, value: Any) -> Any:
    """Stores and returns the value. A full dict is emptied first."""
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


class CallFlattener:
    """Flattens the calls of a function that reads these global sources."""

    def __init__(self, function: Callable[..., Any], sources: Sequence[GlobalSource]) -> None:
        self.sources, self._function = sources, function
        variables = [each for each in sources if each.is_variable]
        self._namespaces = [each.namespace(function) for each in variables]
        self._names = [each.name for each in variables]
        self._queries = [(each.namespace(function).get, each.name) for each in sources if not each.is_variable]
        self._flat_globals: _Flat | None = None
        self._can_reuse_globals = True

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
        key: list[Any] = [global_state(), torch.is_grad_enabled(), len(args), *kwargs]
        if self._queries:
            key += [get(name) for get, name in self._queries]
        values, tensors = (*args, *kwargs.values()), []  # type: ignore[var-annotated]
        roots = [self._function, *map(dict.get, self._namespaces, self._names)]
        if (flat := self._flatten_globals(roots)) is None:
            _flatten((*values, *roots), key, tensors, {}, None)
        else:
            key.append(flat.token)
            _flatten(values, key, tensors, flat.seen.copy(), None)
        if len(set(map(id, tensors))) < len(tensors):  # one tensor appears twice
            first: dict[int, int] = {}
            key.append(tuple([first.setdefault(id(each), len(first)) for each in tensors]))
        return tuple(key), tensors

    def _flatten_globals(self, roots: list[Any]) -> "_Flat | None":
        """The function and its globals, or None if they must be flattened on each call."""
        flat = self._flat_globals
        if flat is not None and all(map(operator.is_, roots, flat.roots)) and flat.is_unchanged():
            return flat
        self._flat_globals = None
        if self._can_reuse_globals:
            flat = _Flat(roots)
            self._can_reuse_globals = flat.is_reusable and not flat.tensors  # which we must not keep alive
            self._flat_globals = flat if self._can_reuse_globals else None
        return self._flat_globals


class _Flat:
    """Values that were flattened once: a token for their key, their tensors, and a check that they are unchanged.

    If `module` is given, it is the only root, and no reference to it is kept.
    """

    def __init__(self, roots: list[Any], module: Any = None) -> None:
        key: list[Any] = []
        unpacked: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.seen: dict[int, int] = {}
        _flatten(roots, key, self.tensors, self.seen, unpacked)
        self.token = _tokens.get(tuple(key)) or remember(_tokens, tuple(key), object())
        self.roots = roots if module is None else []
        # If the module holds itself, the check would keep it alive for ever.
        children = (child for value in unpacked for child in unpacker_for(type(value))(value)[2])
        holds_itself = module is not None and any(each is module for each in children)
        self.is_reusable = all(map(_can_check, unpacked)) and not holds_itself
        self.is_unchanged = _make_check(unpacked if self.is_reusable else (), module)


class _FlatModule(_Flat):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__([module], module)
        identity, self.kind, self.state = id(module), type(module), vars(module)
        self._reference = weakref.ref(module, lambda _: _flat_modules.pop(identity, None))
        _flat_modules.pop(identity, None)
        if self.is_reusable:
            _flat_modules[identity] = self


def _flatten(
    values: Collection[Any], key: list[Any], tensors: list[Any], seen: dict[int, int], unpacked: list[Any] | None
) -> None:
    """Appends the values to `key` and `tensors`. `seen` numbers objects by id; `unpacked`, if given, collects them."""
    for value in values:
        kind = type(value)
        if kind is torch.Tensor and not value.__dict__ and unpacked is None:
            tensors.append(value)
            key.append(value.dtype)
        elif kind in CONSTANT_TYPES:
            key += kind, value
        elif kind is float:
            key += kind, value.hex()  # 0.0 equals -0.0, and NaN not even itself
        elif (identity := id(value)) in seen:
            key.append(seen[identity])
        elif (unpack := unpacker_for(kind)) is unpack_module and unpacked is None:
            seen[identity], flat = len(seen), _flat_modules.get(identity)
            if flat is None or kind is not flat.kind or value.__dict__ is not flat.state or not flat.is_unchanged():
                flat = _FlatModule(value)
            key.append(flat.token)
            tensors += flat.tensors
        else:
            seen[identity] = len(seen)
            if unpack is unpack_tensor:
                tensors.append(value)
            if unpacked is not None:
                unpacked.append(value)
            context, names, children = unpack(value)
            key += kind, context, names
            if children:
                _flatten(children, key, tensors, seen, unpacked)


def _can_check(value: Any) -> bool:
    """Whether `_make_check` would notice every change of the value.

    An empty cell cannot be read, an array's elements have no identity, and the other two types differ by thread.
    """
    if walk.is_users_function(value):
        return all(cell != walk.EMPTY_CELL for cell in value.__closure__ or ())
    return not isinstance(value, numpy.ndarray | contextvars.ContextVar | threading.local)


def _make_check(values: Sequence[Any], module: Any) -> Check:
    """A check that the values still have the very children that they have now. It keeps no reference to `module`."""
    starts = range(0, len(values), _VALUES_PER_CHECK)
    checks = [_make_identity_check(values[start : start + _VALUES_PER_CHECK], module) for start in starts]
    checks += [_make_kernel_check(each) for each in values if isinstance(each, KernelInterface)]
    return checks[0] if len(checks) == 1 else lambda: all(check() for check in checks)


def _make_kernel_check(kernel: Any) -> Check:
    *outer, inner = layers(kernel)
    digest, tuners = current_digest(inner), [same_configs(each) for each in outer if isinstance(each, Autotuner)]
    return lambda: current_digest(inner) == digest and all(check() for check in tuners)


def _make_identity_check(values: Sequence[Any], module: Any) -> Check:
    views: list[Collection[Any]] = []  # which follow their containers
    attributes: list[tuple[Any, str]] = []
    for value in values:
        containers, own_attributes = walk.mutable_storage(value)
        attributes += own_attributes if value is not module else ()
        for each in containers:
            if not isinstance(each, dict | types.MappingProxyType):
                views.append(each)
            else:  # for speed, the names of attributes are not compared
                views += (each.keys(), each.values()) if each is value else (each.values(),)
    expected = [item for view in views for item in (view if len(view) <= _LONGEST_UNROLLED else [list(view)])]
    expected += (getattr(*each) for each in attributes if hasattr(*each))
    bind = _generate_check(tuple(map(len, views)), tuple(hasattr(*each) for each in attributes))
    return bind(*views, *itertools.chain(*attributes), *expected)


_CHECK = """
def bind({parameters}):
    def check():
        try:
            {lines}
        except (AttributeError, ValueError):  # something has been deleted, or a length has changed
            return False
        return True
    return check
"""


@functools.lru_cache(maxsize=256)
def _generate_check(lengths: tuple[int, ...], are_assigned: tuple[bool, ...]) -> Any:
    """Generates the code that checks views of these lengths, and attributes that are assigned or not.

    Straight-line code takes a third of the time of any loop. Only numbers go into its text.
    """
    parameters, lines, olds = [f"view{index}" for index in range(len(lengths))], ["pass"], itertools.count()
    for index, length in enumerate(lengths):
        if length > _LONGEST_UNROLLED:
            same = f"len(view{index}) == {length} and all(map(is_, view{index}, old{next(olds)}))"
            lines.append(f"if not ({same}): return False")
            continue
        news = [f"new{each}" for each in range(length)]
        lines.append(f"[{', '.join(news)}] = view{index}" if length else f"if view{index}: return False")
        lines += [f"if {new} is not old{next(olds)}: return False" for new in news]
    for index, is_assigned in enumerate(are_assigned):
        parameters.append(attribute := f"owner{index}, name{index}")
        differs = f"getattr({attribute}) is not old{next(olds)}" if is_assigned else f"hasattr({attribute})"
        lines.append(f"if {differs}: return False")
    parameters += (f"old{index}" for index in range(next(olds)))
    namespace: dict[str, Any] = {"is_": operator.is_}
    exec(_CHECK.format(parameters=", ".join(parameters), lines="\n            ".join(lines)), namespace)
    return namespace["bind"]
