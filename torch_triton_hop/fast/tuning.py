"""`fast_launch` for the layers above a jitted function: an autotuner whose key is known, and heuristics."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling
from triton.runtime.autotuner import Autotuner, Config, Heuristics

from ..compat.frames import never_compiled
from ..description.configs import call_pre_hook, key_of, lock_of
from ..description.launch import Call
from ..runtime.launcher import extension
from ..runtime.launcher.dispatch_cache import CacheEntry, Guard, remember, same_attributes, same_entries, same_size

_CONSTANT, _DTYPE, _UNUSED = "c", "d", "-"


class TunerLearner:
    """The Python half of an autotuner's dispatcher.

    `slow` launches through the autotuner itself, and `below` launches what it wraps.
    """

    def __init__(self, tuner: Autotuner, slow: Callable[..., Any], below: Callable[..., Any]) -> None:
        self._tuner, self._slow, self._below = tuner, slow, below
        self._wrapped, self._keys = tuner.fn, _key_names(tuner)
        self._routes: dict[Any, CacheEntry] = {}

    def make_dispatcher(self) -> Any:
        names = self._tuner.arg_names
        roles = "".join(map(self._role, names))
        places = {name: position for position, name in enumerate(names)}
        return extension.launcher().tuner_dispatcher(roles.encode(), self._routes, self.learn, places, self._slow)

    def _role(self, name: str) -> str:
        """What of an argument goes into the dispatcher's key."""
        if self._keys is None:
            return _UNUSED
        return _CONSTANT if name in self._keys else _DTYPE

    @never_compiled
    def learn(self, key: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Leaves the launch to the autotuner unless that already has a config for it."""
        tuner = self._tuner
        entry = () if key is None else key_of(tuner, Call(args, kwargs))
        config = None if key is None else self._cached_config(entry)
        if config is None or not kwargs.keys().isdisjoint(config.all_kwargs()):
            with lock_of(tuner):
                return self._slow(grid, *args, **kwargs)
        target = self._below if config.pre_hook is None else self._launcher_with_hook(config)
        values = config.all_kwargs() if config.pre_hook is None else {}
        notes = ((vars(tuner), "best_config", config),)
        details = (*kwargs, *values), tuple(values.values())  # all keywords, and the values that the dispatcher adds
        remember(self._routes, key, CacheEntry(target, tuple(_guard_config(tuner, entry, config)), notes, details))
        tuner.best_config = config
        return target(grid, *args, **kwargs, **values)

    def _cached_config(self, entry: Any) -> Any:
        """The config for a key of the autotuner's cache.

        None if it has none yet, or is no longer what the dispatcher was made for.
        """
        tuner = self._tuner
        if not (_still_wraps(tuner, self._wrapped) and _key_names(tuner) == self._keys and type(tuner.cache) is dict):
            return None
        config = tuner.configs[0] if self._keys is None else tuner.cache.get(entry)
        return config if type(config) is Config else None

    def _launcher_with_hook(self, config: Config) -> Callable[..., Any]:
        @never_compiled
        def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            call_pre_hook(self._tuner, config, args, {"grid": grid, "warmup": False, **kwargs})
            return self._below(grid, *args, **kwargs, **config.all_kwargs())  # the hook may have changed them

        return launch


def with_heuristics(layer: Heuristics, slow: Callable[..., Any], below: Callable[..., Any]) -> Callable[..., Any]:
    """`Heuristics.run` on top of `below`. It runs on each launch, so it spares the calls that `expand` makes."""
    wrapped = layer.fn

    @never_compiled
    def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not _still_wraps(layer, wrapped) or "warmup" in layer.values:
            return slow(grid, *args, **kwargs)
        positional = dict(zip(layer.arg_names, args, strict=False))
        for name, heuristic in layer.values.items():
            kwargs[name] = heuristic({**positional, "grid": grid, "warmup": False, **kwargs})
        return below(kwargs.pop("grid", grid), *args, **kwargs)

    return launch


def _still_wraps(layer: Any, wrapped: Any) -> bool:
    return layer.fn is wrapped and "run" not in vars(wrapped)


def _key_names(tuner: Autotuner) -> list[str] | None:
    """The names in the autotuner's key. None if it has one config, so that no argument counts."""
    return list(tuner.keys) if len(tuner.configs) > 1 else None


def _guard_config(tuner: Autotuner, entry: Any, config: Config) -> Iterator[Guard]:
    yield from same_attributes(tuner, "fn", "keys", "configs", "cache")
    yield from same_attributes(tuner.fn, "run")
    yield from (same_size(each) for each in (tuner.keys, tuner.configs) if isinstance(each, list))
    if len(tuner.configs) > 1:
        yield tuner.cache, entry, config
    elif isinstance(tuner.configs, list):
        yield tuner.configs, 0, config
    yield from same_attributes(config, *vars(config))
    yield same_size(config.kwargs)
    yield from same_entries(config.kwargs, config.kwargs)
