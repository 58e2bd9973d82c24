"""Describes the call of an autotuner with several configs, so that the choice can wait for the real tensors.

All that the traced code computes from a config (the grid, the heuristics below the autotuner, block shapes) is traced
once for each group of configs that cannot differ in it.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from triton.runtime.autotuner import Autotuner, Config, Heuristics

from ...compat.triton_compiler import star_position
from ...compat.triton_language import KERNEL_TYPES, compilable
from ...description.configs import call_pre_hook, configured
from ...description.descriptors import field_value
from ...description.kernel_id import KernelId, TunerId
from ...description.launch import Call, Description, Launch, tuning_of
from ...description.parameters import DataPtr, Descriptor, Parameter, Scalar, item_name, operands_in, parameter_name
from ...description.source_hash import SourceHash
from ...description.tuning import ConfigVariant, Tuning, derived_operand, shared_values
from ...errors import KernelCompilationError, UnsupportedLaunchError, explained
from ...fast.api import plain_type
from ...runtime.bytecode import keys_read, reach_of
from ..launch import analyze_launches, bind, call_with_arguments, finish_launch, read_kernel, split_off_grid, trace_grid
from ..operands import Operands, constant
from ..snapshot import Snapshot
from ..values import RUN_IT_EAGERLY, DeferredField, TracedDescriptor, Tracer
from .dry_run import DryRun, HookEffects


def describe_tuned_launch(tracer: Tracer, tuner: Any, call: Call, number: int = 0) -> tuple[Launch, list[Snapshot]]:
    """The Launch for `tuner.run(*call.args, **call.kwargs)`. Also snapshots of its hooks' state.

    `number` is for `Tuning.number`. Raises UnsupportedLaunchError if no graph can hold it.
    """
    return _TunedCall(tracer, tuner, call).describe(number)


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A config that the autotuner may choose."""

    values: dict[str, Any]
    effects: HookEffects


class _TunedCall:
    def __init__(self, tracer: Tracer, tuner: Any, call: Call) -> None:
        self._tracer, self._tuner = tracer, tracer.read(tuner)
        self._heuristics, self._kernel = _read_inner_layers(tracer, tuner)
        self._parameters = {each.name: each for each in compilable(self._kernel).params}
        self._grid, self._call = split_off_grid(tracer, call)
        self._given = call.by_name(self._tuner)
        self._operands = Operands(tracer.may_break)
        self._deferred_fields: set[tuple[str, str]] = set()  # that an earlier launch's hook sets: operand and field

    def describe(self, number: int) -> tuple[Launch, list[Snapshot]]:
        launch = self._normalize()
        dry_run = DryRun(self._tuner, launch)
        candidates = [self._candidate(config, dry_run) for config in dry_run.configs()]
        _complete_fields(candidates, launch)
        descriptors = self._hooked_descriptors(candidates, launch)
        variants, grids = self._trace_variants(candidates, descriptors)
        calls_hooks = any(each.effects.does_more for each in candidates)
        have_state = any(each.effects.has_state for each in candidates)
        tuning = Tuning(TunerId.of(self._tuner), variants, calls_hooks, number if descriptors else 0, have_state)
        description = dataclasses.replace(launch.description, tuning=tuning)
        launch = dataclasses.replace(launch, description=description, grid=grids)
        accesses = analyze_launches(launch, self._distinct_launches(launch, candidates))
        writes_anywhere = any(each.effects.writes is None for each in candidates)
        writes_anywhere |= reach_of(self._tuner.pre_hook, self._tuner.post_hook).has_tensor
        launch = finish_launch(launch, accesses, self._written_by_hooks(launch, candidates), writes_anywhere)
        self._defer_tuned_fields(launch.description, descriptors)
        return launch, dry_run.states

    def _normalize(self) -> Launch:
        traced = self._call.map(self._tracer.read).by_name(self._tuner)
        passed = {name: value for name, value in traced.items() if name in self._parameters}
        parameters = {name: self._add(name, self._fill_deferred_fields(name, value)) for name, value in passed.items()}
        options = {name: constant(name, value).value for name, value in traced.items() if name not in passed}
        positional, own_scratch = len(self._call.args), self._tracer.own_scratch
        description = Description(KernelId.of(self._kernel), parameters, positional, options, own_scratch=own_scratch)
        for name, operand in description.operands.items():
            if parameter_name(name) in self._tuner.keys and isinstance(operand, DataPtr | Descriptor):
                cause = f"The autotuner's key names `{name}`, which is an address or a descriptor."
                raise UnsupportedLaunchError(explained(cause, "Name sizes in the key."))
        for name in description.tensors:
            if self._operands.values[name].is_object and _may_look_at(self._tuner, parameter_name(name)):
                cause = f"The autotuner may look at `{name}`, an object of which a graph keeps only the tensor."
                raise UnsupportedLaunchError(explained(cause, "Pass the tensor, or allow a graph break."))
        return self._operands.launch(description, [])

    def _add(self, name: str, value: Any) -> Parameter:
        add = self._operands.add_constexpr if self._parameters[name].is_constexpr else self._operands.add
        return add(name, value)

    def _fill_deferred_fields(self, name: str, value: Any) -> Any:
        """The argument, with an example in each descriptor field that an earlier launch's autotuning will set.

        Such a descriptor is fit for this launch only if its hooks set the field again, which `_candidate` checks.
        """
        if not isinstance(value, TracedDescriptor):
            return value
        examples = {field: each.example for field, each in value.fields.items() if isinstance(each, DeferredField)}
        self._deferred_fields |= {(name, field) for field in examples}
        return dataclasses.replace(value, fields={**value.fields, **examples})

    def _candidate(self, config: Config, dry_run: DryRun) -> _Candidate:
        values = config.all_kwargs()
        if conflicts := sorted(values.keys() & self._given.keys()):
            cause = f"Conflicting meta-parameters: {', '.join(conflicts)}."
            raise KernelCompilationError(explained(cause, "Do not pass what the autotuner's configs set."))
        derived = (name for name, _ in self._heuristics)
        bind(self._kernel, Call(self._call.args, dict.fromkeys((*self._call.kwargs, *values, *derived))))
        effects = dry_run.hook_effects(config)
        for name, field in self._deferred_fields:
            if field not in effects.fields.get(name, {}):
                cause = f"The {field} of `{name}` is what an earlier launch's autotuning will leave in it."
                raise UnsupportedLaunchError(explained(cause, "Have each config's pre_hook assign it."))
        return _Candidate(values, effects)

    def _hooked_descriptors(self, candidates: list[_Candidate], launch: Launch) -> dict[str, Any]:
        """The tracer's own values for the descriptors that hooks set, by operand."""
        values = dict(leaf for item in self._given.items() for leaf in self._leaves(*item))
        lists = {name: self._tracer.attribute(values[name], "block_shape") for name in launch.descriptors}
        for effects, name in itertools.product((each.effects for each in candidates), candidates[0].effects.fields):
            shared = lists if name in effects.edits_in_place else values
            aliases = [other for other in lists if shared[other] is shared[name]]
            if any(effects.fields.get(alias) != effects.fields[name] for alias in aliases):
                cause = f"{' and '.join(aliases)} share their block shape, and a pre_hook sets it through only one."
                raise UnsupportedLaunchError(explained(cause, "Have it set each."))
        return {name: values[name] for name in candidates[0].effects.fields}

    def _leaves(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        items = self._tracer.items(value) if name not in self._operands.values else None
        if items is None:
            yield name, value
        for index, item in enumerate(items or ()):
            yield from self._leaves(item_name(name, index), item)

    def _trace_variants(
        self, candidates: list[_Candidate], descriptors: Mapping[str, Any]
    ) -> tuple[tuple[ConfigVariant, ...], list[Any]]:
        variants: list[ConfigVariant] = []
        grids: list[Any] = []
        for index, (when, candidate) in enumerate(self._groups(candidates)):
            for name, descriptor in descriptors.items():
                for field, value in candidate.effects.fields[name].items():
                    self._tracer.assign(descriptor, field, self._tracer.constant(field_value(field, value)))
            results: dict[str, Any] = {}
            for name, heuristic in self._heuristics:
                traced = {**self._given, **results}
                results[name] = call_with_arguments(self._tracer, heuristic, traced, candidate.values)
            call = Call(self._call.args, {**self._call.kwargs, **results})
            grids += trace_grid(self._tracer, self._kernel, self._grid, call, candidate.values)
            variants.append(ConfigVariant(when, candidate.effects.fields, self._derived(results, index)))
        return tuple(variants), grids

    def _groups(self, candidates: list[_Candidate]) -> list[tuple[dict[str, Any], _Candidate]]:
        """Groups the configs by as few of their values as tell their grids, heuristics and block shapes apart.

        Returns the values that each group shares, and one of its members.
        """
        every = {name for each in candidates for name in each.values}
        read = self._read_by_traced_code(every)
        for names in (read, read | (every & self._parameters.keys()), every):
            groups: dict[str, list[_Candidate]] = {}
            for each in candidates:
                groups.setdefault(repr(shared_values(each.values, sorted(names))), []).append(each)
            if all(each.effects.fields == group[0].effects.fields for group in groups.values() for each in group):
                return [(_constants(first.values, sorted(names)), first) for first, *_ in groups.values()]
        cause = "Two configs have equal values, but their hooks set different block shapes."
        raise UnsupportedLaunchError(explained(cause, "Tell them apart by a constexpr."))

    def _read_by_traced_code(self, names: set[str]) -> set[str]:
        """Those of the names that a heuristic or the grid function may look up."""
        read: set[str] = set()
        for _, heuristic in self._heuristics:
            keys = keys_read(self._tracer.code(heuristic))
            read.update(names if keys is None else keys)
        if self._tracer.items(self._grid) is None:  # a grid function is given the kernel's parameters only
            keys = keys_read(self._tracer.code(self._grid))
            read.update(self._parameters if keys is None else keys)
        return names & read

    def _derived(self, results: Mapping[str, Any], index: int) -> dict[str, Parameter]:
        operands = Operands(self._tracer.may_break)
        derived: dict[str, Parameter] = {}
        for name, result in results.items():
            value, parameter = self._tracer.read(result), self._parameters.get(name)
            if parameter is None:  # a launch option
                derived[name] = constant(name, value)
            elif parameter.is_constexpr:
                derived[name] = operands.add_constexpr(name, value, may_vary=True)
            else:
                derived[name] = operands.add(name, value)
            if any(not isinstance(operand, Scalar) for _, operand in operands_in(name, derived[name])):
                cause = f"The heuristic for `{name}`, below an autotuner, gives a tensor."
                raise UnsupportedLaunchError(explained(cause, "Put that heuristic above the autotuner."))
        self._operands.values.update({derived_operand(name, index): each for name, each in operands.values.items()})
        return derived

    def _distinct_launches(self, launch: Launch, candidates: list[_Candidate]) -> Iterator[Launch]:
        """The launch under each config that may have a TTIR of its own.

        Configs that differ only in launch options have the same TTIR, unless the kernel asks for those.
        """
        tuning, seen = tuning_of(launch.description), set()
        reads_options = SourceHash(self._kernel).mentions("num_warps", "num_threads", "num_ctas")
        for each in candidates:
            variant = tuning.variant_for(each.values)
            key = repr((variant, each.values if reads_options else shared_values(each.values, self._parameters)))
            if variant is not None and key not in seen:
                seen.add(key)
                yield configured(launch, variant, each.values)

    def _written_by_hooks(self, launch: Launch, candidates: list[_Candidate]) -> list[str]:
        tuner, tensors = self._tuner, launch.description.tensors
        # The autotuner's own hooks may keep state between their calls, so they get no dry run.
        if tuner.user_defined_pre_hook or tuner.user_defined_post_hook:
            return tensors
        by_configs = [name for each in candidates for name in (each.effects.writes or ())]
        return [*by_configs, *(name for name in tensors if name in (*tuner.reset_to_zero, *tuner.restore_value))]

    def _defer_tuned_fields(self, description: Description, descriptors: Mapping[str, Any]) -> None:
        """Marks each field of a descriptor that depends on the config as unknown until the graph runs."""
        first, *others = tuning_of(description).variants
        for name, descriptor in descriptors.items():
            for field, value in first.fields[name].items():
                if any(each.fields[name][field] != value for each in others):
                    place = description.to_text(), name, field
                    self._tracer.assign(descriptor, field, self._tracer.deferred(field_value(field, value), place))


def _constants(values: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: constant(name, value).value for name, value in shared_values(values, names).items()}


def _complete_fields(candidates: list[_Candidate], launch: Launch) -> None:
    """Gives every candidate a value for each descriptor field that some config's hook sets."""
    places = {(name, field) for each in candidates for name, fields in each.effects.fields.items() for field in fields}
    for each in candidates:
        for name, field in sorted(places):
            each.effects.fields.setdefault(name, {}).setdefault(field, launch.descriptors[name].get(field, False))


def _read_inner_layers(tracer: Tracer, tuner: Any) -> tuple[list[tuple[str, Any]], Any]:
    """The heuristics under an autotuner, by the name that each sets, and the kernel under those."""
    heuristics, layer = [], tracer.attribute(tuner, "fn")
    while not isinstance(below := tracer.read(layer), KERNEL_TYPES):
        if plain_type(below).run is not Heuristics.run:
            cause = f"Below the autotuner is a {type(below).__qualname__}, and not a kernel or its heuristics."
            raise UnsupportedLaunchError(explained(cause, f"Merge the two. Or: {RUN_IT_EAGERLY}"))
        functions = tracer.attribute(layer, "values")
        heuristics += [(name, tracer.entry(functions, name)) for name in below.values]
        layer = tracer.attribute(layer, "fn")
    if star_position(below) is not None:
        raise UnsupportedLaunchError(explained("The autotuned kernel takes `*args`.", "Pass a tuple."))
    return heuristics, read_kernel(tracer, layer)


def run_only_config(_tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
    """`Autotuner.run` for a single config. There is nothing to choose, so its hook is traced like any other code."""
    config = _tuner.configs[0]
    call_pre_hook(_tuner, config, args, kwargs)
    return _tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _may_look_at(tuner: Any, name: str) -> bool:
    callbacks = (tuner.user_defined_pre_hook, tuner.user_defined_post_hook, tuner.early_config_prune, tuner.perf_model)
    is_named = name in (*tuner.keys, *tuner.reset_to_zero, *tuner.restore_value)
    return is_named or any(callbacks) or any(config.pre_hook for config in tuner.configs)
