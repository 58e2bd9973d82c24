"""Has the user's own autotuner choose a config on the real tensors, with its key, pruning, hooks and cache."""

import collections
import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Config

from ...analysis.accesses import target_for
from ...analysis.symbolic import launch_accesses
from ...caches.timings import BenchmarkKey
from ...compat.triton_binary import load_function
from ...compat.triton_compiler import Specialization, has_driver, specialize
from ...description.configs import RESULT_ATTRIBUTES, compiles, key_in_graph, key_of, lock_of, tuner_of, with_grid
from ...description.descriptors import field_value
from ...description.kernel_id import TunerId
from ...description.launch import Call, Description, Launch, tuning_of
from ...parallel.compiler import compile_together
from ..binary import compiled_binary
from ..launcher.call_site import bind_launch
from ..launcher.packing import NotCovered
from ..no_gpu import placeholder_timing
from ..triton_launch import call_arguments, device_of, run_directly
from .checks import check_descriptors, configure_checked
from .proxies import GridProxy, KernelProxy
from .tensors import restore_memory, save_written_memory, with_views

_log = logging.getLogger(__name__)

# The variant that each launch last ran, by autotuner and `Tuning.number`.
LATEST_VARIANTS: dict[TunerId, dict[int, int]] = collections.defaultdict(dict)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The config that an autotuner has chosen for a key. It holds for as long as `cache[key]` is `config`."""

    config: Config
    variant: int
    cache: Mapping[Any, Config]
    key: Any


def run_tuned(launch: Launch) -> Choice | None:
    """Makes the launch, after tuning if its key is new, and returns the choice.

    Returns None for a new key during CUDA graph capture, which gets a config for this launch only.
    """
    with lock_of(tuner := tuner_of(launch)):
        return _TunerCall(tuner, with_views(launch)).run()


def caches_of(tuner: Autotuner, device: torch.device) -> list[dict[Any, Config]]:
    """The caches to look in for this device. New choices go to the first.

    A choice that was not timed is kept apart, so that it does not pass for the GPU's.
    """
    if device.type == "meta" or (has_driver() and not can_time(device)):
        return [vars(tuner).setdefault("_triton_hop_cpu_cache", {}), tuner.cache]
    return [tuner.cache]


def field_as_tuned(description: str, operand: str, field: str) -> Any:
    """What the hook of the config that a launch last ran has set a descriptor's field to."""
    tuning = tuning_of(Description.from_text(description))
    variant = LATEST_VARIANTS[tuning.tuner][tuning.number]
    return field_value(field, tuning.variants[variant].fields[operand][field])


class _TunerCall:
    """One call of a copy of the autotuner. The copy launches and benchmarks through this object."""

    def __init__(self, tuner: Autotuner, launch: Launch) -> None:
        self._launch, self._tuner, self._device = launch, tuner, device_of(launch)
        self._call = with_grid(call_arguments(launch), GridProxy.of(launch))
        self._key = key_in_graph(key_of(tuner, self._call))
        self._copy = copy.copy(tuner)
        self._capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._cannot_time = not can_time(self._device)
        self._on_trial: Callable[[], None] | None = None  # launches the config that is being timed
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._pruned: Sequence[Config] = ()
        self._benchmark_key: BenchmarkKey | None = None  # set once benchmarking starts
        self._stored_timings: dict[Config, Any] | None = None
        self._has_winner = False  # for `_bench_untimed`
        self._variant = 0  # of the chosen config

    def run(self) -> Choice | None:
        # A choice that is made during CUDA graph capture is not timed, so it goes to a cache that is thrown away.
        caches = [{}, self._tuner.cache] if self._capturing else caches_of(self._tuner, self._device)
        cache = next((each for each in caches if self._key in each), caches[0])
        tuner, tritons_key = self._copy, key_of(self._tuner, self._call)
        tuner.cache = {tritons_key: cache[self._key]} if self._key in cache else {}
        tuner.fn = KernelProxy(self._tuner.fn, self._run_kernel)
        tuner._bench = self._bench_untimed if self._cannot_time or self._capturing else self._bench
        tuner.prune_configs = self._prune
        tuner.cache_results &= not (self._cannot_time or self._capturing)
        if self._capturing:  # what follows tuning, such as reset_to_zero, must not be replayed
            tuner.pre_hook = lambda *args, **kwargs: None
        try:
            with _on_device(self._device):
                Autotuner.run(tuner, *self._call.args, **self._call.kwargs)
            vars(self._tuner).update({name: value for name, value in vars(tuner).items() if name in RESULT_ATTRIBUTES})
            if self._benchmark_key is not None and self._stored_timings is None:
                self._benchmark_key.store_timings(tuner.configs_timings)
            self._log_choice()
            is_temporary = self._capturing and cache is caches[0]
            return None if is_temporary else Choice(tuner.best_config, self._variant, cache, self._key)
        finally:
            for config in tuner.cache.values():  # as in eager, a choice stays even if its launch raises
                cache[self._key] = config
            vars(tuner).clear()  # it refers back to us, and we hold tensors

    def _log_choice(self) -> None:
        """Logs a choice only when it is new, since some graphs come here on each launch."""
        if self._benchmark_key is not None:
            source = "" if self._stored_timings is None else " by stored timings"
            how = f"the fastest of {len(self._pruned)}{source}"
        elif self._has_winner:
            how = "the first that compiles, since none can be timed"
        else:
            return
        name, values = self._launch.description.kernel.short_name, self._copy.best_config.all_kwargs()
        _log.info("Autotuned `%s` for the key %s: %s (%s)", name, self._key, values, how)

    def _run_kernel(self, *args: Any, **kwargs: Any) -> None:
        """What the copy calls in place of the kernel, both for a trial and for the real launch."""
        if self._on_trial is not None:
            self._on_trial()
            return
        self._variant, launch = configure_checked(self._launch, self._tuner, self._copy.best_config)
        check_descriptors(self._launch, self._variant, Call(args, kwargs))
        tuning = tuning_of(self._launch.description)
        LATEST_VARIANTS[tuning.tuner][tuning.number] = self._variant
        if self._benchmark_key is None:
            run_directly(launch)
        else:  # for its own first launch, Triton 3.6 would run the C compiler
            bind_launch(launch)()

    def _prune(self, kwargs: dict[str, Any]) -> Sequence[Config]:
        self._pruned = list(type(self._tuner).prune_configs(self._copy, kwargs))
        return self._pruned

    def _bench(self, *args: Any, config: Config, **kwargs: Any) -> Any:
        """The copy's benchmark. Its first call looks for stored timings, or has all configs compiled at once."""
        if self._benchmark_key is None:
            description = self._launch.description
            self._benchmark_key = BenchmarkKey(self._tuner, description, self._key, self._pruned, self._device)
            self._stored_timings = self._benchmark_key.load_timings()
            if self._stored_timings is None:
                compile_together(self._specializations())
        return self._time(config, kwargs) if self._stored_timings is None else self._stored_timings[config]

    def _specializations(self) -> Iterator[Specialization]:
        for launch in map(self._configured, self._pruned):
            with contextlib.suppress(AssertionError, KeyError, TypeError, ValueError):  # timing it will raise that
                yield specialize(launch.description.kernel.resolve(), *call_arguments(launch), target_for(self._device))

    def _time(self, config: Config, kwargs: dict[str, Any]) -> Any:
        """Has the autotuner benchmark one config, and then restores the memory that the trials wrote."""
        self._on_trial = bind_launch(self._configured(config))
        call = call_arguments(self._launch)  # descriptors of its own
        nargs = self._copy.nargs
        self._copy.nargs = dict(zip(self._tuner.arg_names, call.args, strict=False))
        if self._saved is None:
            self._saved = save_written_memory(self._launch)
        try:
            return type(self._tuner)._bench(self._copy, *call.args, config=config, **{**kwargs, **call.kwargs})
        finally:
            self._on_trial, self._copy.nargs = None, nargs
            restore_memory(self._saved)

    def _bench_untimed(self, *args: Any, config: Config, **kwargs: Any) -> list[float]:
        """The benchmark where nothing can be timed. The first config that compiles wins; the rest are skipped."""
        if self._has_winner:
            return placeholder_timing(is_usable=False)
        launch = self._configured(config)
        if self._cannot_time:
            self._has_winner = compiles(lambda: launch_accesses(launch, target_for(None)))
        else:
            with contextlib.suppress(NotCovered):
                self._has_winner = compiles(lambda: _load(launch, self._device.index))
        return placeholder_timing(is_usable=self._has_winner)

    def _configured(self, config: Config) -> Launch:
        return configure_checked(self._launch, self._tuner, config)[1]


def _load(launch: Launch, gpu: int) -> None:
    if load_function(compiled_binary(launch), gpu) is None:
        raise NotCovered


def can_time(device: torch.device) -> bool:
    """Whether configs can be benchmarked on this device. Tests replace it, to benchmark in the interpreter."""
    return device.type not in ("cpu", "meta")


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type in ("cpu", "meta"):
        return contextlib.nullcontext()
    return torch.get_device_module(device).device(device)
