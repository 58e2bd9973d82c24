"""Changes the values that a function can see, in place, and changes them back. Copies would lose their identity."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from . import parts

_UNSET = object()


def restorer(value: Any) -> Callable[[], None]:
    """A function that gives `value` back the parts that it has now."""
    containers = [value] if isinstance(value, dict | list | set | collections.deque) else []
    containers += parts.attribute_dicts(value)
    steps: list[Callable[[], None]] = [functools.partial(_refill, each, _contents(each)) for each in containers]
    if isinstance(value, parts.LRU_CACHE):
        steps.append(functools.partial(_drop_fakes, value))
    if isinstance(value, type):
        steps.append(functools.partial(_remove_others, value, set(vars(value))))
    if isinstance(value, type) or parts.is_users_function(value):
        steps += [variable_restorer(value, name) for name in parts.opener(type(value))(value)[1]]
    elif parts.has_attributes(value):
        steps += [variable_restorer(value, name) for name in parts.slots(type(value))]

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _contents(container: Any) -> list[Any]:
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) != list(map(id, contents)):
        container.clear()
        if isinstance(container, dict):
            for key, item in zip(contents[::2], contents[1::2], strict=True):
                container[key] = item
        elif isinstance(container, set):
            container.update(contents)
        else:
            container.extend(contents)


def _drop_fakes(cache: Any) -> None:
    if any(map(is_fake, parts.tensors_in_cache(cache))):
        cache.cache_clear()


def _remove_others(cls: type, names: set[str]) -> None:
    for name in vars(cls).keys() - names:
        if not name.startswith("__"):
            delattr(cls, name)


def variable_restorer(owner: Any, name: Any) -> Callable[[], None]:
    return functools.partial(_write, owner, name, _read(owner, name))


def _home(owner: Any, name: Any) -> tuple[Any, Any, bool]:
    """What really holds a part, its name there, and whether it is an item."""
    if isinstance(owner, types.FunctionType) and name in owner.__code__.co_freevars:
        return (owner.__closure__ or ())[owner.__code__.co_freevars.index(name)], "cell_contents", False
    for attributes in parts.attribute_dicts(owner):
        if name in attributes:
            return attributes, name, True
    return owner, name, isinstance(owner, dict | list | collections.deque)


def _read(owner: Any, name: Any) -> Any:
    holder, name, is_item = _home(owner, name)
    with contextlib.suppress(AttributeError, KeyError, ValueError):  # the last for an empty cell
        if isinstance(holder, type) and name != "__bases__":
            return vars(holder)[name]
        return holder[name] if is_item else getattr(holder, name)
    return _UNSET


def _write(owner: Any, name: Any, value: Any) -> None:
    if _read(owner, name) is value:
        return
    holder, name, is_item = _home(owner, name)
    kind: Any = type if isinstance(holder, type) else object  # their methods do not mind a frozen dataclass
    if is_item and value is _UNSET:
        holder.pop(name)
    elif is_item:
        holder[name] = value
    elif value is _UNSET:
        kind.__delattr__(holder, name)
    else:
        kind.__setattr__(holder, name, value)


class Substitution:
    """Puts other tensors wherever the given ones are, until the end of a `with` block."""

    def __init__(self, pairs: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._substitutes = {id(old): new for old, new in pairs}
        self._done: dict[int, tuple[Any, Any]] = {}  # it keeps the original alive, whose id is its key
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Substitution":
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def in_variable(self, owner: Any, name: Any, value: Any) -> None:
        if (new := self.of(value)) is not value:
            self._undo.callback(_write, owner, name, value)
            _write(owner, name, new)

    def of(self, value: Any) -> Any:
        """The value with the substitutes in it. It is changed in place, unless it is a tensor or is immutable."""
        if type(value) in parts.PLAIN:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._substitutes.get(id(value), value)  # for a cycle that leads back here
            self._done[id(value)] = value, self._changed(value)
        return self._done[id(value)][1]

    def _changed(self, value: Any) -> Any:
        _, names, items = parts.opener(type(value))(value)
        items = list(items)
        if isinstance(value, torch.Tensor):
            substitute = self._substitutes[id(value)]
            vars(substitute).update(zip(names, map(self.of, items), strict=True))
            vars(substitute)[parts.ATTACHED] = names
            return substitute
        new = list(map(self.of, items))
        if all(each is item for each, item in zip(new, items, strict=True)):
            return value
        if isinstance(value, functools.partial):
            return functools.partial(new[0], *new[1], **new[2])
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(new[: len(value)])
        if isinstance(value, types.MethodType):
            return types.MethodType(new[1], new[0])
        for name, item in zip(names, items, strict=True):
            self.in_variable(value, name, item)
        return value
