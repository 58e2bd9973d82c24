"""The timings of an autotuner's configs, so that the next process need not take them again."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Config

from ..compat.private import get_cache_invalidating_env_vars
from ..description.launch import Description, tuning_of
from .settings import keeps_timings
from .store import Store

_store = Store("timings")
_MOST_KEYS = 4096


@dataclasses.dataclass(frozen=True)
class BenchmarkKey:
    """All that the timings of an autotuner's configs depend on.

    Triton's key is not enough: it leaves out most constexprs and a descriptor's dtype, though they decide which configs
    compile.
    """

    tuner: Autotuner
    description: Description
    key: Any  # the autotuner's
    configs: Sequence[Config]  # those that pruning has left
    device: torch.device

    def load_timings(self) -> dict[Config, Any] | None:
        """The timings that were stored under this key, if any.

        They are given only once in a process, because whoever clears the autotuner's cache wants new ones.
        """
        loaded = vars(self.tuner).setdefault("_triton_hop_loaded_keys", set())
        if self.key in loaded or not keeps_timings():
            return None
        if len(loaded) == _MOST_KEYS:
            loaded.clear()
        loaded.add(self.key)
        timings = _store.get(self._text())
        return None if timings is None else dict(zip(self.configs, timings, strict=True))

    def store_timings(self, timings: dict[Config, Any]) -> None:
        if keeps_timings():
            with contextlib.suppress(TypeError, KeyError):  # the user's do_bench may return anything that compares
                _store.put(self._text(), [timings[config] for config in self.configs])
                _store.put(_tuner_name(self.description), True)

    def _text(self) -> str:
        gpu = torch.get_device_module(self.device).get_device_name(self.device)
        description = self.description
        call = _tuner_name(description), description.parameters, description.options, tuning_of(description).variants
        configs, settings = [config.all_kwargs() for config in self.configs], get_cache_invalidating_env_vars()
        return repr((call, self.key, configs, gpu, settings, _source_of(self.tuner._do_bench)))


def was_ever_timed(description: Description) -> bool:
    """Whether timings have been stored for the launch's autotuner, under any key."""
    return keeps_timings() and _store.get(_tuner_name(description)) is not None


def _tuner_name(description: Description) -> str:
    return str(tuning_of(description).tuner)


def _source_of(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _source_of(function.func), function.args, function.keywords
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return type(function).__qualname__
