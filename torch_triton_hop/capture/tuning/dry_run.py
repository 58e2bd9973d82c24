"""Calls an autotuner's hooks and pruning on fake tensors, to learn what they will do on real ones."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.overrides import TorchFunctionMode
from triton.runtime.autotuner import Autotuner, Config

from ...compat.private import (
    EnableTorchFunction,
    FakeTensorMode,
    detect_fake_mode,
    disable_current_modes,
    storage_address,
)
from ...description.configs import call_pre_hook, has_unlisted_hook, prune_early, traced_call, with_grid
from ...description.descriptors import storable_fields
from ...description.launch import Call, Launch
from ...errors import UnsupportedLaunchError, explained
from ...runtime.bytecode import is_self_contained, may_make_configs, reach_of, writable_operands
from ..snapshot import Snapshot
from ..values import RUN_IT_EAGERLY, example_of, specialized

_LAYOUT_QUERIES = {
    "device",
    "dim",
    "dtype",
    "element_size",
    "is_contiguous",
    "ndim",
    "numel",
    "shape",
    "size",
    "stride",
}


@dataclasses.dataclass(frozen=True)
class HookEffects:
    """What a config's pre_hook does."""

    fields: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # that it sets, by descriptor
    writes: frozenset[str] | None = frozenset()  # operands; None if it may write any memory
    does_more: bool = False  # than setting `fields`
    has_state: bool = False  # what it does may depend on more than its argument
    edits_in_place: frozenset[str] = frozenset()  # the descriptors whose list `block_shape` it changes, not replaces


class DryRun:
    """Tries out the callbacks of one autotuner. `launch` is the call of the autotuner, with traced values."""

    def __init__(self, tuner: Autotuner, launch: Launch) -> None:
        self._tuner, self._launch = tuner, launch
        self.states: list[Snapshot] = []  # of the hooks that were looked at
        examples = {name: launch.operands[name].example for name in launch.description.tensors}
        self._mode = detect_fake_mode(list(examples.values())) or FakeTensorMode()
        with self._outside_graph():
            self._fakes = {
                name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)
                for name, each in examples.items()
            }

    def configs(self) -> list[Config]:
        """The listed configs, and any that pruning makes up. Its decisions on sizes are then guarded."""
        listed = list(self._tuner.configs)
        if not may_make_configs(self._tuner.early_config_prune, listed):
            return listed
        return [*listed, *(config for config in self.pruned_configs() if config not in listed)]

    def pruned_configs(self) -> list[Config]:
        """What pruning leaves, under guards on the sizes that it looks at."""
        listed = list(self._tuner.configs)
        if self._tuner.early_config_prune is None:
            return listed
        return self._prune(listed, example_of) or self._prune(listed, lambda each: specialized(example_of(each)))

    def guard_not_pruned(self, config: Config) -> None:
        """Guards that pruning keeps a config. Pruning it alone, where that works, takes the fewest guards."""
        is_listed = config in self._tuner.configs and self._tuner.early_config_prune is not None
        if not (is_listed and config in self._prune([config], example_of)):
            self.pruned_configs()

    def _prune(self, configs: list[Config], number: Callable[[Any], Any]) -> list[Config]:
        """What pruning makes of copies of the configs, with `number` applied to each traced number.

        Empty if pruning fails on such values.
        """
        copies = [copy.copy(config) for config in configs]
        for config in copies:
            config.kwargs = dict(config.kwargs)
        state = Snapshot(self._tuner.early_config_prune)
        with contextlib.suppress(Exception), state, self._outside_graph(), _TensorUses({}):
            pruned = prune_early(self._tuner, copies, self._call(number))
            for config in pruned:
                vars(config).update({name: specialized(value) for name, value in vars(config).items()})
                config.kwargs = {name: specialized(value) for name, value in config.kwargs.items()}
            return pruned
        return []

    def hook_effects(self, config: Config) -> HookEffects:
        """What the config's pre_hook does to the launch's descriptors and tensors."""
        if (hook := config.pre_hook) is None:
            return HookEffects()
        self.states.append(state := Snapshot(hook))
        if not state.is_complete:
            return self._assume_any_effects(hook)
        call, has_state = self._call(example_of), not is_self_contained(hook)
        descriptors = {
            name: each for name, each in call.by_operand(self._tuner).items() if name in self._launch.descriptors
        }
        before = {name: dict(vars(each)) for name, each in descriptors.items()}
        uses = _TensorUses({storage_address(fake): name for name, fake in self._fakes.items()})
        try:
            with state, self._outside_graph(), uses:
                call_pre_hook(self._tuner, config, *call)
        except Exception as error:
            if descriptors:
                cause = f"A config's pre_hook cannot run on fake tensors, so its block shapes are not known: {error!r}"
                raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY)) from error
            return HookEffects(writes=None, does_more=True, has_state=has_state)
        fields = {name: self._fields_set(name, each, before[name]) for name, each in descriptors.items()}
        fields = {name: each for name, each in fields.items() if each}
        edited = frozenset(name for name in fields if descriptors[name].block_shape is before[name]["block_shape"])
        if not has_state and not has_unlisted_hook(self._tuner, config):
            return HookEffects(fields, frozenset(uses.operands), bool(uses.operands), False, edited)
        writable = writable_operands(hook, self._launch)  # it may do something else next time
        return HookEffects(fields, None if writable is None else writable | uses.operands, True, has_state, edited)

    def _assume_any_effects(self, hook: Any) -> HookEffects:
        if self._launch.descriptors and not reach_of(hook).names.isdisjoint(("block_shape", "setattr")):
            cause = "A config's pre_hook sets block shapes, and has effects that forbid a call during tracing."
            raise UnsupportedLaunchError(explained(cause, f"Move those out of the hook. Or: {RUN_IT_EAGERLY}"))
        return HookEffects(writes=None, does_more=True, has_state=True)

    def _fields_set(self, name: str, descriptor: Any, before: dict[str, Any]) -> dict[str, Any]:
        """The fields that a hook has set in a descriptor, whose attributes were `before`."""
        after, traced = dict(vars(descriptor)), self._launch.descriptors[name]
        sizes = ((after.pop(field), example_of(traced[field])) for field in ("shape", "strides"))
        if after.pop("base") is not before["base"] or any(list(map(str, a)) != list(map(str, b)) for a, b in sizes):
            cause = f"A config's pre_hook changes the tensor, shape or strides of `{name}`."
            raise UnsupportedLaunchError(explained(cause, "Have it set only the block shape."))
        stored = storable_fields({field: specialized(value) for field, value in after.items()})
        return {
            field: value
            for field, value in stored.items()
            if after[field] is not before.get(field) or value != traced.get(field)
        }

    def _call(self, number: Callable[[Any], Any]) -> Call:
        """The autotuner's call on fake tensors, with `number` applied to each traced number."""
        launch = self._launch
        numbers = {
            name: number(launch.operands[name]) for name in launch.description.operands if name not in self._fakes
        }
        descriptors = {
            name: {field: number(value) for field, value in fields.items()}
            for name, fields in launch.descriptors.items()
        }
        fake = dataclasses.replace(launch, operands={**numbers, **self._fakes}, descriptors=descriptors)
        return with_grid(traced_call(fake, lambda _: _NoAddress()), None)

    @contextlib.contextmanager
    def _outside_graph(self) -> Iterator[None]:
        """Nothing that happens here enters a graph, but a branch on a symbolic size is guarded."""
        shape_env = self._mode.shape_env
        no_new_symbols = shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext()
        with disable_current_modes(), self._mode, no_new_symbols, EnableTorchFunction():
            yield


class _NoAddress:
    """A placeholder for a `data_ptr()`. Any use of it fails."""


class _TensorUses(TorchFunctionMode):
    """Notes which operands are used for more than their layout. Refuses other tensors, as a hook may keep a fake."""

    def __init__(self, by_storage: dict[int, str]) -> None:
        super().__init__()
        self._by_storage = by_storage  # the operands' names
        self.operands: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__self__", function).__name__ if function.__name__ == "__get__" else function.__name__
        if name not in _LAYOUT_QUERIES:
            self.operands.update(self._names((args, kwargs)))
        result = function(*args, **(kwargs or {}))
        self._names(result)  # raises for a new tensor
        return result

    def _names(self, values: Any) -> list[str]:
        storages = [storage_address(each) for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
        if not self._by_storage.keys() >= set(storages):
            raise RuntimeError("it uses a tensor that is no argument of the launch")
        return [self._by_storage[storage] for storage in storages]
