"""What a copy of the user's autotuner is given in place of its kernel and its grid."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...description.launch import Launch, tuning_of
from ...description.tuning import Tuning, variant_grid
from ...errors import UnforeseenConfigError, explained


class KernelProxy:
    """What an autotuner wraps, with another `run`."""

    def __init__(self, wrapped: Any, run: Callable[..., None]) -> None:
        self.fn, self.run = wrapped, run  # Triton follows `fn` down to the jitted function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fn, name)


class GridProxy(tuple[int, ...]):
    """The `grid` that hooks and pruning are given. The user's was a tuple or a function, so this is both."""

    _tuning: Tuning
    _grids: Sequence[int]

    @classmethod
    def of(cls, launch: Launch) -> "GridProxy":
        grid = cls(launch.grid[:3])
        grid._tuning, grid._grids = tuning_of(launch.description), launch.grid
        return grid

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        for index, variant in enumerate(self._tuning.variants):
            if all(meta.get(name, value) == value for name, value in variant.when.items()):
                return tuple(variant_grid(self._grids, index))
        raise UnforeseenConfigError(explained(f"No grid was traced for {meta}.", "List that config in `configs`."))
