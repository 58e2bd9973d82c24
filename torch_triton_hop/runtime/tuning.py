"""Has the user's own autotuner choose a config on the real tensors, with its key, pruning, hooks and cache."""

import collections
import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Config

from ..analysis.accesses import target_for
from ..analysis.launches import launch_accesses
from ..analysis.operations import Access
from ..description.configured import configured
from ..description.descriptors import field_value, storable_fields
from ..description.identity import TunerId
from ..description.launch import Call, Description, Launch
from ..description.parameters import leaves
from ..description.tuning import Tuning
from ..errors import UnforeseenConfigError, explained
from . import tabled
from .checking import as_bytes
from .direct import call_arguments, device_of, run_directly
from .eager import has_driver, untimed
from .plan import NotCovered
from .site import load_binary

# What an autotuner leaves behind for its user to read.
_RESULTS = ("best_config", "bench_time", "configs_timings")

# By autotuner and `Tuning.number`.
LATEST_VARIANTS: dict[TunerId, dict[int, int]] = collections.defaultdict(dict)


@dataclasses.dataclass(frozen=True)
class Choice:
    """It holds for as long as `cache[key]` is `config`."""

    config: Config
    variant: int
    cache: Mapping[Any, Config]
    key: Any


def run_tuned(launch: Launch) -> Choice | None:
    """None during CUDA graph capture, when a new key gets a config for this launch only."""
    return _TunerCall(with_views(launch)).run()


def tuning_of(description: Description) -> Tuning:
    assert description.tuning is not None
    return description.tuning


def tuner_of(launch: Launch) -> Autotuner:
    return tuning_of(launch.description).tuner.resolve(launch.description.kernel)


def field_as_tuned(description: str, operand: str, field: str) -> Any:
    """What the hook of the config that a launch last ran has set a descriptor's field to."""
    tuning = tuning_of(Description.from_text(description))
    variant = LATEST_VARIANTS[tuning.tuner][tuning.number]
    return field_value(field, tuning.variants[variant].fields[operand][field])


def with_views(launch: Launch) -> Launch:
    """The launch on the user's views. A functional graph has only their bases."""
    views = {
        name: _view(launch.operands[name], launch.offsets.get(name, 0), **layout)
        for name, layout in launch.layouts.items()
    }
    offsets = {name: offset for name, offset in launch.offsets.items() if name not in views}
    return dataclasses.replace(launch, operands={**launch.operands, **views}, offsets=offsets, layouts={})


def _view(base: torch.Tensor, offset: int, dtype: str, shape: list[int], strides: list[int]) -> torch.Tensor:
    view = base.new_empty(0, dtype=getattr(torch, dtype))
    start = (base.storage_offset() * base.element_size() + offset) // view.element_size()
    return view.set_(base.untyped_storage(), start, shape, strides)


def check_descriptors(launch: Launch, variant: int, call: Call) -> None:
    """The grid was traced with the fields that the config's hook set then. `call` is what it has set now."""
    description = launch.description
    if not launch.descriptors:
        return
    by_name = call.by_name(description.kernel.resolve())
    actual = dict(leaf for item in by_name.items() for leaf in leaves(*item))
    for name, fields in launch.descriptors.items():
        expected = {**fields, **tuning_of(description).variants[variant].fields.get(name, {})}
        now = storable_fields({field: value for field, value in vars(actual[name]).items() if field != "base"})
        if now != {field: value for field, value in expected.items() if value is not False}:
            raise _unforeseen(launch, f"a pre_hook has made `{name}` {now}, where it made {expected} during tracing")


class _Cache:
    """Stands for an autotuner's cache: remembers the key, looks in each of `caches`, and stores in the first."""

    def __init__(self, caches: list[dict[Any, Config]]) -> None:
        self._chain = collections.ChainMap(*caches)
        self.key: Any = None

    def __contains__(self, key: tuple[Any, ...]) -> bool:
        # Eager tunes once for each tensor object that the key names. A graph has no objects, so go by the shape.
        self.key = tuple(tuple(getattr(each, "shape", ())) if hasattr(each, "data_ptr") else each for each in key)
        return self.key in self._chain

    def __getitem__(self, key: Any) -> Config:
        return self._chain[self.key]

    def __setitem__(self, key: Any, config: Config) -> None:
        self._chain[self.key] = config


class _Below:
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
                return tuple(self._grids[3 * index :][:3])
        raise UnforeseenConfigError(explained(f"No grid was traced for {meta}.", "List that config in `configs`."))


class _TunerCall:
    """One call of a copy of the autotuner. The copy shares its cache, but launches and benchmarks through us."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._tuner, self._device = launch, tuner_of(launch), device_of(launch)
        self._copy = copy.copy(self._tuner)
        self._capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._on_cpu = not can_time(self._device)
        self._on_trial: Launch | None = None
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._has_winner = False
        self._variant = 0

    def run(self) -> Choice | None:
        tuner, call = self._copy, call_arguments(self._launch)
        tuner.fn = _Below(self._tuner.fn, self._run_kernel)
        tuner.cache = cache = _Cache(caches := self._caches())
        tuner._bench = self._bench_untimed if self._on_cpu or self._capturing else self._bench
        tuner.cache_results &= not (self._on_cpu or self._capturing)
        if self._capturing:  # what follows tuning, such as reset_to_zero, must not be replayed
            tuner.pre_hook = lambda *args, **kwargs: None
        try:
            with _current(self._device):
                Autotuner.run(tuner, *call.args, grid=Grid.of(self._launch), warmup=False, **call.kwargs)
            vars(self._tuner).update({name: value for name, value in vars(tuner).items() if name in _RESULTS})
            home = next(each for each in caches if cache.key in each)
            is_passing = self._capturing and home is caches[0]
            return None if is_passing else Choice(tuner.best_config, self._variant, home, cache.key)
        finally:
            vars(tuner).clear()  # it refers back to us, and we hold tensors

    def _caches(self) -> list[Any]:
        """Choices go to the first. One that was not timed must not pass for the GPU's."""
        if self._capturing:
            return [{}, self._tuner.cache]
        if self._on_cpu and has_driver():
            return [vars(self._tuner).setdefault("_triton_hop_cpu_cache", {}), self._tuner.cache]
        return [self._tuner.cache]

    def _run_kernel(self, *args: Any, **kwargs: Any) -> None:
        if self._on_trial is not None:
            run_directly(self._on_trial)
            return
        launch = self._configured(self._copy.best_config)
        check_descriptors(self._launch, self._variant, Call(args, kwargs))
        tuning = tuning_of(self._launch.description)
        LATEST_VARIANTS[tuning.tuner][tuning.number] = self._variant
        run_directly(launch)

    def _bench(self, *args: Any, config: Config, **kwargs: Any) -> Any:
        self._on_trial, call = self._configured(config), call_arguments(self._launch)  # descriptors of its own
        self._copy.nargs, nargs = dict(zip(self._tuner.arg_names, call.args, strict=False)), self._copy.nargs
        if self._saved is None:
            self._saved = _save_written_memory(self._launch)
        try:
            return type(self._tuner)._bench(self._copy, *call.args, config=config, **{**kwargs, **call.kwargs})
        finally:
            self._on_trial, self._copy.nargs = None, nargs
            for memory, contents in self._saved:
                memory.copy_(contents)

    def _bench_untimed(self, *args: Any, config: Config, **kwargs: Any) -> list[float]:
        """The first config that compiles wins, so the others need not be compiled."""
        if self._has_winner:
            return [math.inf]
        launch, timing = self._configured(config), [math.inf]
        if self._on_cpu:
            timing = untimed(lambda: launch_accesses(launch, target_for(None)))
        else:
            with contextlib.suppress(NotCovered):
                timing = untimed(lambda: load_binary(launch, self._device.index))
        self._has_winner = math.isfinite(timing[0])
        return timing

    def _configured(self, config: Config) -> Launch:
        tuning, values = tuning_of(self._launch.description), config.all_kwargs()
        variant = tuning.variant_for(values)
        if variant is None:
            raise _unforeseen(self._launch, f"its grid or heuristics were not traced for the config ({config})")
        self._variant, launch = variant, configured(self._launch, variant, values)
        if not any(config is listed for listed in self._tuner.configs):
            _check_writes(launch, config)
        return launch


def can_time(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return (
        contextlib.nullcontext() if device.type in ("cpu", "meta") else torch.get_device_module(device).device(device)
    )


def _check_writes(launch: Launch, config: Config) -> None:
    """For a config that pruning has made up."""
    description = launch.description
    with contextlib.suppress(CompileTimeAssertionFailure):
        found = launch_accesses(launch, target_for(device_of(launch)))
        covered = found.operands(Access.WRITE) <= set(description.writes) and not found.untracked
        if not (covered or description.untracked):
            raise _unforeseen(launch, f"the config ({config}) writes memory that the traced configs do not")


def _save_written_memory(launch: Launch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A benchmark launches the kernel many times. Only the launch after it may leave a trace."""
    torch.get_device_module(device_of(launch)).synchronize()  # another stream may be writing another part of a storage
    storages = [launch.operands[name].untyped_storage() for name in launch.description.writes]
    storages += tabled.STORAGES if launch.description.untracked else ()
    return [(memory, _copy_of(memory)) for memory in map(as_bytes, {each._cdata: each for each in storages}.values())]


def _copy_of(memory: torch.Tensor) -> torch.Tensor:
    try:
        return memory.clone()
    except torch.OutOfMemoryError:
        return memory.cpu()


def _unforeseen(launch: Launch, what: str) -> UnforeseenConfigError:
    cause = f"The graph cannot launch `{launch.description.kernel.short_name}`: {what}."
    remedy = "Have pruning only choose among the listed configs, and a hook depend only on its argument."
    return UnforeseenConfigError(explained(cause, remedy, launch.description.kernel.location()))
