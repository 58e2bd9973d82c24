"""Tunes once, on the example inputs, and turns each autotuned launch into the launch of its chosen config."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from triton.runtime.autotuner import Config

from ..analysis.accesses import target_for
from ..analysis.symbolic import launch_accesses
from ..capture.nonstrict.data_ptr import AddressOf
from ..capture.nonstrict.tracer import read_traced
from ..capture.snapshot import Snapshot
from ..capture.tuning.dry_run import DryRun
from ..compat.private import is_fake, unset_fake_temporarily
from ..description.configs import (
    call_pre_hook,
    compiles,
    configured,
    key_values,
    must_call_hook,
    traced_call,
    tuner_of,
    with_grid,
)
from ..description.launch import Launch, tuning_of
from ..inductor.aoti.binaries import cannot_package
from ..ops.hints import SYMBOLIC, hint_of
from ..ops.hop import PluginOperator, functional, in_place, op_values, read_launch, written_bases
from ..ops.on_copies import in_storage
from ..ops.strides import allocate_like, owns_storage
from ..runtime.triton_launch import device_of
from ..runtime.tuning.proxies import GridProxy


class Choices:
    """The configs that the autotuners chose on the example inputs."""

    def __init__(self) -> None:
        self._configs: dict[str, dict[str, Config]] = {}  # by description, and then by the autotuner's key

    @classmethod
    def tuned_on(cls, module: GraphModule, examples: Sequence[Any]) -> "Choices":
        """Runs the functional graph, and changes none of the examples. Fake or meta examples give no choices."""
        choices, tensors = cls(), [each for each in examples if isinstance(each, torch.Tensor)]
        if not any(is_fake(each) or each.is_meta for each in tensors):
            gpus = {each.device.index for each in tensors if each.is_cuda}
            with unset_fake_temporarily(), torch.no_grad(), torch.random.fork_rng(sorted(gpus)):
                _TuningInterpreter(module, choices).run(*_copy_mutable_inputs(module, examples))
        return choices

    def record(self, description: str, launch: Launch) -> None:
        self._configs.setdefault(description, {})[repr(key_values(launch))] = tuner_of(launch).best_config

    def configure(self, description: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The description and values of an autotuned op under its config, whose hook is traced here.

        It is called for either op, while that is being functionalized.
        """
        launch = read_launch(description, values)
        dry_run = DryRun(tuner_of(launch), _with_traced_views(launch).map(read_traced))
        config = self._chosen(description, launch) or _first_usable_config(launch, dry_run)
        if any(isinstance(each, SYMBOLIC) for each in key_values(launch)):  # or eager would not prune again either
            dry_run.guard_not_pruned(config)
        if must_call_hook(tuning_of(launch.description), tuner_of(launch), config):
            if "serial" in values:
                values = _with_written_bases_copied(description, values)
                launch = read_launch(description, values)
            _trace_hook(_with_traced_views(launch), config)
        plain = _configured(launch, config)
        values = {**values, **op_values(dataclasses.replace(plain, offsets=values.get("offsets", {})))}
        return plain.description.to_text(), values

    def _chosen(self, description: str, launch: Launch) -> Config | None:
        by_key = self._configs.get(description, {})
        key = [hint_of(each) for each in key_values(launch)]
        return by_key.get(repr(key), next(iter(by_key.values()), None))


class _TuningInterpreter(Interpreter):
    """Runs a graph and its subgraphs, and records the config that each autotuned launch has chosen."""

    def __init__(self, module: GraphModule, choices: Choices) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._choices = choices

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return _TuningInterpreter(value, self._choices).run if isinstance(value, GraphModule) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if target in (functional, in_place) and (launch := read_launch(args[0], kwargs)).description.tuning is not None:
            self._choices.record(args[0], launch)
        return result


def _copy_mutable_inputs(module: GraphModule, examples: Sequence[Any]) -> Iterator[Any]:
    """The examples, with a copy of each storage that the graph may change, in place or in the memory around a view."""
    copy_of = functools.cache(torch.UntypedStorage.clone)
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        targets = (user.target for user in node.users)
        is_mutated = any(isinstance(each, PluginOperator) and each is not functional for each in targets)
        may_change = isinstance(example, torch.Tensor) and (is_mutated or not owns_storage(example))
        yield in_storage(example, copy_of(example.untyped_storage())) if may_change else example


def _first_usable_config(launch: Launch, dry_run: DryRun) -> Config:
    """The first config that pruning keeps and that compiles for the example's sizes."""
    target, name = target_for(device_of(launch)), launch.description.kernel.short_name
    warnings.warn(f"The example inputs do not launch `{name}` on real memory, so it is not tuned.", stacklevel=1)
    for config in dry_run.pruned_configs():
        example = _configured(launch, config).map(lambda value: hint_of(value, unknown=2))
        if compiles(functools.partial(launch_accesses, example, target)):
            return config
    raise cannot_package(launch, "none of its configs compiles", "Fix the configs.")


def _configured(launch: Launch, config: Config) -> Launch:
    variant = tuning_of(launch.description).variant_for(config.all_kwargs())
    if variant is None:
        raise cannot_package(launch, f"the config ({config}) was not traced", "List it in `configs`.")
    return configured(launch, variant, config.all_kwargs())


def _with_written_bases_copied(description: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The op's values with copies for a hook to write, since the functional op must not change its arguments."""
    arguments = dict(values["arguments"])
    for base in written_bases(description, values):
        tensor = arguments[base.operands[0]]
        arguments.update(dict.fromkeys(base.operands, allocate_like(tensor, base.strides).copy_(tensor)))
    return {**values, "arguments": arguments}


def _with_traced_views(launch: Launch) -> Launch:
    """Like `runtime.tuning.tensors.with_views`, but with ops that can be traced."""
    operands = dict(launch.operands)
    for name, layout in launch.layouts.items():
        base, dtype = operands[name], getattr(torch, layout["dtype"])
        base = base if base.dtype == dtype else base.view(dtype)
        start = base.storage_offset() + launch.offsets[name] // dtype.itemsize
        operands[name] = base.as_strided(layout["shape"], layout["strides"], start)
    return dataclasses.replace(launch, operands=operands)


def _trace_hook(launch: Launch, config: Config) -> None:
    call = traced_call(launch, lambda name: AddressOf(launch.operands[name], launch.offsets.get(name, 0)))
    if (state := Snapshot(config.pre_hook)).is_complete:
        with state, torch.no_grad():
            call_pre_hook(tuner_of(launch), config, *with_grid(call, GridProxy.of(launch)))
    if state.may_have_changed:
        cause = "its config's pre_hook may change Python state, and a package runs no Python"
        raise cannot_package(launch, cause, "Keep that state in a tensor argument.")
