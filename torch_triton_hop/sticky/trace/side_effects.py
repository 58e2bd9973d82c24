"""Undoes the side effects of tracing a function, and refuses those that a cached call would drop."""

import contextlib
import gc
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy
import torch
import torch.utils._pytree as pytree

from ...compat.private import is_fake
from ...errors import UncacheableError, explained
from ...ops.hints import SYMBOLIC
from ...utils.user_code import users_line
from ..guards import walk
from ..guards.state import GuardState

_UNSET = object()
_TWISTER_WORDS = 624  # the position of a Mersenne Twister that has been seeded and not drawn from


def hidden_state_error(what: str, line: str | None = None) -> UncacheableError:
    cause = f"The function uses {what}, whose state or effect the cache cannot follow."
    return UncacheableError(explained(cause, "Do that outside of it, and pass a plain value or a tensor.", line))


def check_mutations(before: GuardState, after: GuardState) -> None:
    """Raises if a trace has changed an argument, or has stored a tensor or a symbolic size anywhere."""
    for path in before.changed_paths(after):
        is_input = any(path in each.argument_paths or each.tensor_at(path) is not None for each in (before, after))
        if is_input or after.opaque.get(path) in SYMBOLIC:
            cause = f"The function changes `{path}`, which a cached call would not do."
            raise UncacheableError(explained(cause, "Return the value, or write it into a tensor in place."))


class UndoLog:
    """The first known state of some globals and objects."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}  # by id
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._classes: list[tuple[type, set[str]]] = []  # each with the names in its dict

    def save_global(self, namespace: dict[str, Any], name: str) -> None:
        self._globals.append((namespace, name, namespace.get(name, _UNSET)))

    def save_values(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._values:
                continue
            self._values[id(value)] = value
            containers, attributes = walk.mutable_storage(value)
            if containers and isinstance(value, type):  # its dict can be written only through attributes
                self._classes.append((value, set(vars(value))))
                attributes = [(value, name) for name in walk.unpack_class(value)[1]]
            self._containers += [(each, _contents(each)) for each in containers if isinstance(each, walk.MUTABLE)]
            self._attributes += [(owner, name, _read_attribute(owner, name)) for owner, name in attributes]

    def undo(self) -> None:
        for namespace, name, value in self._globals:
            if value is _UNSET:
                namespace.pop(name, None)
            else:
                namespace[name] = value
        for container, contents in self._containers:
            _refill(container, contents)
        for cls, names in self._classes:
            for name in vars(cls).keys() - names:
                if not name.startswith("__"):
                    delattr(cls, name)
        for owner, name, value in self._attributes:
            _write_attribute(owner, name, value)
        for cache, tensors in self._tensors_in_lru_caches():
            if any(map(is_fake, tensors)):
                cache.cache_clear()

    def check_lru_caches(self) -> None:
        for cache, tensors in self._tensors_in_lru_caches():
            if tensors:
                name = cache.__qualname__
                cause = f"`{name}` keeps a tensor in a `functools.lru_cache`, where it could change unseen."
                raise UncacheableError(explained(cause, "Pass it as an argument, or keep it in a module or a global."))

    def _tensors_in_lru_caches(self) -> Iterable[tuple[Any, list[torch.Tensor]]]:
        for cache in (each for each in self._values.values() if isinstance(each, walk.LRU_CACHE)):
            contents = pytree.tree_leaves(gc.get_referents(cache))  # it shows them only to the garbage collector
            yield cache, [each for each in contents if isinstance(each, torch.Tensor)]


def _contents(container: Any) -> list[Any]:
    """The items. Those of a dict are its keys and values in turn."""
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(contents[::2], contents[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _read_attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, type) and name != "__bases__":
        return vars(owner).get(name, _UNSET)  # `getattr` would bind it, or find a base's
    with contextlib.suppress(AttributeError, ValueError):  # the second for an empty cell
        return getattr(owner, name)
    return _UNSET


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    if _read_attribute(owner, name) is value:
        return
    base: Any = type if isinstance(owner, type) else object  # whose methods can write to a frozen dataclass
    if value is _UNSET:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


class RandomnessCheck:
    """Refuses a trace that draws from a global generator, or that leaves a generator seeded by the operating system.

    The second cannot be refused at once. `RandomState(0)` takes such a seed and then replaces it, and so does
    `generator = Random()` with `generator.seed(0)`. A RandomState shows no draw between those two steps, so only the
    comparison of two traces can catch one.
    """

    def __init__(self) -> None:
        self._global_state = _state_of_global_generators()
        self._unseeded: dict[int, tuple[Any, str | None]] = {}  # by id: each generator, and the user's line

    def on_call(self, frame: types.FrameType, is_from_user: bool) -> bool:
        """Looks at a call into the module `random`. Returns whether it takes entropy that nothing can replace."""
        generator = frame.f_locals.get("self")
        if isinstance(generator, random.SystemRandom):  # NumPy's generators get their seeds from one too
            if not is_from_user or (generator := _random_state_under_construction()) is None:
                return is_from_user
            self._unseeded[id(generator)] = generator, users_line()
        elif frame.f_code.co_name == "seed" and frame.f_locals["a"] is None:
            if is_from_user:
                self._unseeded[id(generator)] = generator, users_line()
        elif frame.f_code.co_name == "seed" and id(generator) in self._unseeded and _is_unused(generator):
            del self._unseeded[id(generator)]
        return False

    def check(self) -> None:
        for generator, line in self._unseeded.values():
            # A RandomState drops its seed sequence when it is given a seed.
            if isinstance(generator, random.Random) or generator._bit_generator._seed_seq is not None:
                raise hidden_state_error("`urandom` of `os`", line)
        if self._global_state != _state_of_global_generators():
            cause = "The function draws from `random` or `numpy.random`, and a cached call would repeat that draw."
            raise UncacheableError(explained(cause, "Draw outside of it, or with torch."))


def _is_unused(generator: Any) -> bool:
    return random.Random.getstate(generator)[1][-1] == _TWISTER_WORDS


def _random_state_under_construction() -> Any:
    """Its constructor is compiled and has no frame, so it is looked for among the youngest objects."""
    states = (each for each in gc.get_objects(0) if issubclass(type(each), numpy.random.RandomState))
    return next((each for each in states if each._bit_generator is None), None)


def _state_of_global_generators() -> Any:
    _, words, position, *_ = numpy.random.get_state()
    return random.getstate(), words.tobytes(), position
