"""What a copy of the user's autotuner is given in place of its cache, its kernel and its grid."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton.runtime.autotuner import Config

from ...description.launch import Launch, tuning_of
from ...description.tuning import Tuning, variant_grid
from ...errors import UnforeseenConfigError, explained


def key_in_graph(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """An autotuner's key with a shape in place of each tensor.

    Eager tunes once for each tensor object that the key names, but a graph has no such objects.
    """
    return tuple(tuple(getattr(each, "shape", ())) if hasattr(each, "data_ptr") else each for each in key)


class Cache:
    """Stands for an autotuner's cache: remembers the key, looks in each of `caches`, and stores in the first."""

    def __init__(self, caches: list[dict[Any, Config]]) -> None:
        self._chain = collections.ChainMap(*caches)
        self.key: Any = None

    def __contains__(self, key: tuple[Any, ...]) -> bool:
        self.key = key_in_graph(key)
        return self.key in self._chain

    def __getitem__(self, key: Any) -> Config:
        return self._chain[self.key]

    def __setitem__(self, key: Any, config: Config) -> None:
        self._chain[self.key] = config


class Below:
    """Stands for what an autotuner wraps."""

    def __init__(self, wrapped: Any, run: Callable[..., None]) -> None:
        self.fn, self.run = wrapped, run  # Triton follows `fn` down to the jitted function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fn, name)


class Grid(tuple[int, ...]):
    """The `grid` that hooks and pruning are given. The user's was a tuple or a function, so this is both."""

    _tuning: Tuning
    _grids: Sequence[int]

    @classmethod
    def of(cls, launch: Launch) -> "Grid":
        grid = cls(launch.grid[:3])
        grid._tuning, grid._grids = tuning_of(launch.description), launch.grid
        return grid

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        for index, variant in enumerate(self._tuning.variants):
            if all(meta.get(name, value) == value for name, value in variant.when.items()):
                return tuple(variant_grid(self._grids, index))
        raise UnforeseenConfigError(explained(f"No grid was traced for {meta}.", "List that config in `configs`."))
