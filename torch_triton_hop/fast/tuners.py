"""The layers above a jitted function: an autotuner whose key is known, and heuristics."""

from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics

from ..compat.frames import never_compile
from ..description.launch import Call
from ..runtime import native
from ..runtime.routes import Route, Watch, remember, same_attributes, same_entries, same_size
from ..runtime.tuner_lock import lock_of

_CONSTANT, _DTYPE = "c", "d"


class TunerLearner:
    """`slow` launches through the autotuner itself, and `below` launches what it wraps."""

    def __init__(self, tuner: Autotuner, slow: Callable[..., Any], below: Callable[..., Any]) -> None:
        self._tuner, self._slow, self._below = tuner, slow, below
        self._wrapped, self._keys = tuner.fn, list(tuner.keys)
        self._routes: dict[Any, Route] = {}

    def router(self) -> Any:
        names = self._tuner.arg_names
        roles = "".join(_CONSTANT if name in self._keys else _DTYPE for name in names)
        places = {name: position for position, name in enumerate(names)}
        return native.launcher().tuner_router(roles.encode(), self._routes, self.learn, places, self._slow)

    def learn(self, key: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner = self._tuner
        with lock_of(tuner):
            result = self._slow(grid, *args, **kwargs)
        if key is not None and tuner.fn is self._wrapped and list(tuner.keys) == self._keys:
            entry = _cache_key(tuner, Call(args, kwargs))
            config = tuner.cache.get(entry) if len(tuner.configs) > 1 else tuner.configs[0]
            if type(config) is Config and type(tuner.cache) is dict and type(tuner.configs) is list:
                values, notes = config.all_kwargs(), ((vars(tuner), "best_config", config),)
                details = (*kwargs, *values), tuple(values.values())
                route = Route(self._target(config), tuple(_same_choice(tuner, entry, config)), notes, details)
                remember(self._routes, key, route)
        return result

    def _target(self, config: Config) -> Callable[..., Any]:
        if config.pre_hook is None:
            return self._below

        def after_hook(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            config.pre_hook(_by_name(self._tuner, grid, args, kwargs))
            return self._below(grid, *args, **kwargs)

        never_compile(after_hook.__code__)
        return after_hook


def with_heuristics(layer: Heuristics, slow: Callable[..., Any], below: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = layer.fn

    def launch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer.fn is not wrapped:
            return slow(grid, *args, **kwargs)
        for name, heuristic in layer.values.items():
            kwargs[name] = heuristic(_by_name(layer, grid, args, kwargs))
        return below(grid, *args, **kwargs)

    never_compile(launch.__code__)
    return launch


def _by_name(layer: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(layer.arg_names, args, strict=False)), "grid": grid, "warmup": False, **kwargs}


def _cache_key(tuner: Autotuner, call: Call) -> tuple[Any, ...]:
    arguments = {name: value for name, value in call.by_name(tuner).items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in arguments.values() if hasattr(value, "dtype"))
    return *(arguments[name] for name in tuner.keys if name in arguments), *dtypes


def _same_choice(tuner: Autotuner, entry: Any, config: Config) -> Iterator[Watch]:
    yield from same_attributes(tuner, "fn", "keys", "configs", "cache")
    yield same_size(tuner.configs)
    yield (tuner.cache, entry, config) if len(tuner.configs) > 1 else (tuner.configs, 0, config)
    yield from same_attributes(config, *vars(config))
    yield same_size(config.kwargs)
    yield from same_entries(config.kwargs, config.kwargs)
