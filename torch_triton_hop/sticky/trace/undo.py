"""Takes back what tracing a function has changed in the values that it can see."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from torch._subclasses.fake_tensor import is_fake

from ..guards import walk

_UNSET = object()


def restorer(value: Any) -> Callable[[], None]:
    """A function that gives `value` back the parts that it has now."""
    containers = [value] if isinstance(value, dict | list | set | collections.deque) else []
    containers += walk.attribute_dicts(value)
    steps: list[Callable[[], None]] = [functools.partial(_refill, each, _contents(each)) for each in containers]
    if isinstance(value, walk.LRU_CACHE):
        steps.append(functools.partial(_drop_fakes, value))
    if isinstance(value, type):
        steps.append(functools.partial(_remove_others, value, set(vars(value))))
    if isinstance(value, type) or walk.is_users_function(value):
        steps += [variable_restorer(value, name) for name in walk.opener(type(value))(value)[1]]
    elif walk.has_attributes(value):
        steps += [variable_restorer(value, name) for name in walk.slots(type(value))]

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
    if any(map(is_fake, walk.tensors_in_cache(cache))):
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
    for attributes in walk.attribute_dicts(owner):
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
