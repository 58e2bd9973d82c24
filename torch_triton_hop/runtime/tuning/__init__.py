"""Has the user's own autotuner choose a config on the real tensors, with its key, pruning, hooks and cache."""

import collections
import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Config

from ...analysis.accesses import Accesses, target_for
from ...analysis.op_effects import Access
from ...analysis.symbolic import launch_accesses
from ...caches.timings import Contest
from ...compat.triton_binary import loaded_function
from ...compat.triton_compiler import Specialization, has_driver, specialize
from ...description.configs import configured
from ...description.descriptors import field_value, storable_fields
from ...description.kernel_id import TunerId
from ...description.launch import Call, Description, Launch, tuning_of
from ...description.parameters import Scalar, parameter_name
from ...description.tuning import Tuning
from ...errors import UnforeseenConfigError, explained
from ...parallel.compiler import compile_together
from ..bytecode import within_reach
from ..launcher.call_site import bound_site, compiled_binary
from ..launcher.packing import NotCovered
from ..no_gpu import compiles, untimed
from ..storages import wait_for_pinned
from ..triton_launch import call_arguments, device_of, run_directly
from .lock import lock_of
from .proxies import Below, Cache, Grid
from .restore import save_written_memory

_log = logging.getLogger(__name__)

# What an autotuner leaves behind for its user to read.
_RESULTS = ("best_config", "bench_time", "configs_timings")

# By autotuner and `Tuning.number`.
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
    with lock_of(tuner_of(launch)):
        return _TunerCall(with_views(launch)).run()


def tuner_of(launch: Launch) -> Autotuner:
    return tuning_of(launch.description).tuner.resolve(launch.description.kernel)


def key_values(launch: Launch) -> list[Any]:
    """The launch's values on which its autotuner's key depends: the numbers it names, and the sizes of its tensors."""
    names, values = tuner_of(launch).keys, []
    for name, operand in launch.description.operands.items():
        if parameter_name(name) not in names:
            continue
        if isinstance(operand, Scalar):
            values.append(launch.operands[name])
        else:
            values += launch.layouts[name]["shape"] if launch.layouts else launch.operands[name].shape
    return values


def caches_of(tuner: Autotuner, device: torch.device) -> list[dict[Any, Config]]:
    """The caches to look in for this device. New choices go to the first.

    A choice that was not timed is kept apart, so that it does not pass for the GPU's.
    """
    if has_driver() and not can_time(device):
        return [vars(tuner).setdefault("_triton_hop_cpu_cache", {}), tuner.cache]
    return [tuner.cache]


def field_as_tuned(description: str, operand: str, field: str) -> Any:
    """What the hook of the config that a launch last ran has set a descriptor's field to."""
    tuning = tuning_of(Description.from_text(description))
    variant = LATEST_VARIANTS[tuning.tuner][tuning.number]
    return field_value(field, tuning.variants[variant].fields[operand][field])


def with_views(launch: Launch) -> Launch:
    """The launch with the user's views rebuilt from their bases, which are all that a functional graph has."""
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
    """Raises unless the config's hook has just set in `call` the fields that the grid was traced with."""
    description = launch.description
    if not launch.descriptors:
        return
    actual = call.by_operand(description.kernel.resolve())
    for name, fields in launch.descriptors.items():
        expected = {**fields, **tuning_of(description).variants[variant].fields.get(name, {})}
        now = storable_fields({field: value for field, value in vars(actual[name]).items() if field != "base"})
        if now != {field: value for field, value in expected.items() if value is not False}:
            raise unforeseen(launch, f"a pre_hook has made `{name}` {now}, where it made {expected} during tracing")


class _TunerCall:
    """One call of a copy of the autotuner. The copy shares its cache, but launches and benchmarks through us."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._tuner, self._device = launch, tuner_of(launch), device_of(launch)
        self._copy = copy.copy(self._tuner)
        self._capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._on_cpu = not can_time(self._device)
        self._on_trial: Callable[[], None] | None = None
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        self._pruned: Sequence[Config] = ()
        self._contest: Contest | None = None
        self._earlier_timings: dict[Config, Any] | None = None
        self._has_winner = False
        self._variant = 0

    def run(self) -> Choice | None:
        tuner, call = self._copy, call_arguments(self._launch)
        tuner.fn = Below(self._tuner.fn, self._run_kernel)
        caches = self._caches()
        tuner.cache = cache = Cache(caches)
        tuner._bench = self._bench_untimed if self._on_cpu or self._capturing else self._bench
        tuner.prune_configs = self._prune
        tuner.cache_results &= not (self._on_cpu or self._capturing)
        if self._capturing:  # what follows tuning, such as reset_to_zero, must not be replayed
            tuner.pre_hook = lambda *args, **kwargs: None
        try:
            with _on_device(self._device):
                Autotuner.run(tuner, *call.args, grid=Grid.of(self._launch), warmup=False, **call.kwargs)
            vars(self._tuner).update({name: value for name, value in vars(tuner).items() if name in _RESULTS})
            if self._contest is not None and self._earlier_timings is None:
                self._contest.keep(tuner.configs_timings)
            self._log_choice()
            home = next(each for each in caches if cache.key in each)
            is_temporary = self._capturing and home is caches[0]
            return None if is_temporary else Choice(tuner.best_config, self._variant, home, cache.key)
        finally:
            vars(tuner).clear()  # it refers back to us, and we hold tensors

    def _log_choice(self) -> None:
        """Logs a choice only when it is new, since some graphs come here on each launch."""
        if self._contest is not None:
            how = f"the fastest of {len(self._pruned)}" + (
                "" if self._earlier_timings is None else " by stored timings"
            )
        elif self._has_winner:
            how = "the first that compiles, since none can be timed"
        else:
            return
        name, key = self._launch.description.kernel.short_name, self._copy.cache.key
        _log.info("Autotuned `%s` for the key %s: %s (%s)", name, key, self._copy.best_config.all_kwargs(), how)

    def _caches(self) -> list[Any]:
        return [{}, self._tuner.cache] if self._capturing else caches_of(self._tuner, self._device)

    def _run_kernel(self, *args: Any, **kwargs: Any) -> None:
        """What the copy calls in place of the kernel, both for a trial and for the real launch."""
        if self._on_trial is not None:
            self._on_trial()
            return
        launch = self._configured(self._copy.best_config)
        check_descriptors(self._launch, self._variant, Call(args, kwargs))
        tuning = tuning_of(self._launch.description)
        LATEST_VARIANTS[tuning.tuner][tuning.number] = self._variant
        if self._contest is None:
            run_directly(launch)
        else:  # for its own first launch, Triton 3.6 would run the C compiler
            bound_site(launch)()

    def _prune(self, kwargs: dict[str, Any]) -> Sequence[Config]:
        self._pruned = list(type(self._tuner).prune_configs(self._copy, kwargs))
        return self._pruned

    def _bench(self, *args: Any, config: Config, **kwargs: Any) -> Any:
        """The copy's benchmark. Its first call looks for stored timings, or has all configs compiled at once."""
        if self._contest is None:
            key, description = self._copy.cache.key, self._launch.description
            self._contest = Contest(self._tuner, description, key, self._pruned, self._device)
            self._earlier_timings = self._contest.earlier_timings()
            if self._earlier_timings is None:
                compile_together(self._specializations())
        return self._time(config, kwargs) if self._earlier_timings is None else self._earlier_timings[config]

    def _specializations(self) -> Iterator[Specialization]:
        for launch in map(self._configured, self._pruned):
            with contextlib.suppress(AssertionError, KeyError, TypeError, ValueError):  # timing it will raise that
                yield specialize(launch.description.kernel.resolve(), *call_arguments(launch), target_for(self._device))

    def _time(self, config: Config, kwargs: dict[str, Any]) -> Any:
        """Has the autotuner benchmark one config, and then restores the memory that the trials wrote."""
        self._on_trial = bound_site(self._configured(config))
        call = call_arguments(self._launch)  # descriptors of its own
        nargs = self._copy.nargs
        self._copy.nargs = dict(zip(self._tuner.arg_names, call.args, strict=False))
        if self._saved is None:
            self._saved = save_written_memory(self._launch)
        try:
            return type(self._tuner)._bench(self._copy, *call.args, config=config, **{**kwargs, **call.kwargs})
        finally:
            self._on_trial, self._copy.nargs = None, nargs
            wait_for_pinned(memory for memory, _ in self._saved)
            for memory, contents in self._saved:
                memory.copy_(contents)

    def _bench_untimed(self, *args: Any, config: Config, **kwargs: Any) -> list[float]:
        """The benchmark where nothing can be timed. The first config that compiles wins; the rest are skipped."""
        if self._has_winner:
            return untimed(is_usable=False)
        launch = self._configured(config)
        if self._on_cpu:
            self._has_winner = compiles(lambda: launch_accesses(launch, target_for(None)))
        else:
            with contextlib.suppress(NotCovered):
                self._has_winner = compiles(lambda: _load(launch, self._device.index))
        return untimed(is_usable=self._has_winner)

    def _configured(self, config: Config) -> Launch:
        """The plain launch for a config. Notes its variant in `self._variant`."""
        tuning, values = tuning_of(self._launch.description), config.all_kwargs()
        variant = tuning.variant_for(values)
        if variant is None:
            raise unforeseen(self._launch, f"its grid or heuristics were not traced for the config ({config})")
        self._variant, launch = variant, configured(self._launch, variant, values)
        if not any(config is listed for listed in self._tuner.configs):
            _check_accesses(launch, config)
        if _has_unlisted_hook(self._tuner, config):
            _check_hook(self._launch, config)
        return launch


def _load(launch: Launch, gpu: int) -> None:
    binary = compiled_binary(launch)
    if loaded_function(binary, gpu) is None:
        raise NotCovered


def can_time(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type in ("cpu", "meta"):
        return contextlib.nullcontext()
    return torch.get_device_module(device).device(device)


def _check_accesses(launch: Launch, config: Config) -> None:
    """Raises if a config that pruning has made up uses memory in a way that the graph does not expect."""
    description = launch.description
    if description.may_write_anything:
        return
    with contextlib.suppress(CompileTimeAssertionFailure):
        found = launch_accesses(launch, target_for(device_of(launch)))
        if (surprise := next(_unexpected(found, description), None)) is not None:
            raise unforeseen(launch, f"the config ({config}) {surprise}, and the traced configs do not")


def calls_hook(tuning: Tuning, tuner: Autotuner, config: Config) -> bool:
    """Whether each launch must call the config's hook."""
    return config.pre_hook is not None and (tuning.calls_hooks or _has_unlisted_hook(tuner, config))


def _has_unlisted_hook(tuner: Autotuner, config: Config) -> bool:
    return config.pre_hook is not None and not any(config.pre_hook is each.pre_hook for each in tuner.configs)


def _check_hook(launch: Launch, config: Config) -> None:
    """Raises if a hook that pruning has brought in may write what the graph takes to stay the same."""
    written = within_reach(config.pre_hook, launch)
    if not launch.description.may_write_anything and (written is None or written.difference(launch.description.writes)):
        raise unforeseen(launch, f"the hook of the config ({config}) may write what the traced configs do not")


def _unexpected(found: Accesses, description: Description) -> Iterator[str]:
    """What a config does that the description leaves out, in words."""
    for access, expected, words in (
        (Access.WRITE, description.writes, "writes `{}`"),
        (Access.WAIT, description.waits, "waits on `{}`"),
        (Access.SIGNAL, description.signals, "signals through `{}`"),
        (Access.INDEX, description.indexed, "accesses `{}` at a loaded offset"),
    ):
        yield from map(words.format, sorted(found.operands(access).difference(expected)))
    if found.untracked_reads_only and not description.untracked:
        yield "reads through an address of unknown origin"
    elif found.untracked and not found.untracked_reads_only:
        yield "stores an address, or writes or waits through one of unknown origin"


def unforeseen(launch: Launch, what: str) -> UnforeseenConfigError:
    cause = f"The graph cannot launch `{launch.description.kernel.short_name}`: {what}."
    remedy = "Have pruning only choose among the listed configs, and a hook depend only on its argument."
    return UnforeseenConfigError(explained(cause, remedy, launch.description.kernel.location()))
