"""Calls an autotuner's hooks and pruning on fake tensors, to learn what they will do on real ones."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._C import _storage_address
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import Autotuner, Config

from ...description.descriptors import make_descriptor, storable_fields
from ...description.launch import Call, Launch
from ...description.parameters import DataPtr, Descriptor, Operand, Scalar
from ...errors import UnsupportedLaunchError, explained
from ...runtime.bytecode import is_self_contained, may_make_configs, reach_of, within_reach
from ...runtime.tuning.proxies import key_in_graph
from ..snapshot import Snapshot
from ..values import RUN_IT_EAGERLY, example_of, specialized

_LAYOUT = {"device", "dim", "dtype", "element_size", "is_contiguous", "ndim", "numel", "shape", "size", "stride"}


@dataclasses.dataclass(frozen=True)
class HookEffects:
    fields: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # that it sets, by descriptor
    writes: frozenset[str] | None = frozenset()  # operands; None if it may write any memory
    does_more: bool = False  # than setting `fields`
    has_state: bool = False  # what it does may depend on more than its argument
    edits_in_place: frozenset[str] = frozenset()  # the descriptors whose list `block_shape` it changes, not replaces


class Rehearsal:
    """Tries out the callbacks of one autotuner. `launch` is the call of the autotuner, with traced values."""

    def __init__(self, tuner: Autotuner, launch: Launch) -> None:
        self._tuner, self._launch = tuner, launch
        self.states: list[Snapshot] = []  # of the hooks that were looked at
        examples = {name: launch.operands[name].example for name in launch.description.tensors}
        self._mode = detect_fake_mode(list(examples.values())) or FakeTensorMode()
        with self._offstage():
            self._fakes = {
                name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)
                for name, each in examples.items()
            }

    def configs(self) -> list[Config]:
        """The listed configs, and any that pruning makes up. Its decisions on sizes are then guarded."""
        listed = list(self._tuner.configs)
        if not may_make_configs(self._tuner.early_config_prune, listed):
            return listed
        return [*listed, *(config for config in self.survivors() if config not in listed)]

    def survivors(self) -> list[Config]:
        """What pruning leaves, under guards on the sizes that it looks at."""
        listed = list(self._tuner.configs)
        if self._tuner.early_config_prune is None:
            return listed
        return self._pruned(listed, example_of) or self._pruned(listed, lambda each: specialized(example_of(each)))

    def guard_survival(self, config: Config) -> None:
        """Guards that pruning keeps a config. Pruning it alone, where that works, takes the fewest guards."""
        is_listed = config in self._tuner.configs and self._tuner.early_config_prune is not None
        if not (is_listed and config in self._pruned([config], example_of)):
            self.survivors()

    def _pruned(self, configs: list[Config], number: Callable[[Any], Any]) -> list[Config]:
        """What pruning makes of copies of the configs, with `number` applied to each traced number.

        Empty if pruning fails on such values.
        """
        copies = [copy.copy(config) for config in configs]
        for config in copies:
            config.kwargs = dict(config.kwargs)
        state = Snapshot(self._tuner.early_config_prune)
        with contextlib.suppress(Exception), state, self._offstage(), _Watcher({}):
            (args, kwargs), _ = self._call(number)
            pruned = list(self._tuner.early_config_prune(copies, Call(args, {}).by_name(self._tuner), **kwargs))
            for config in pruned:
                vars(config).update({name: specialized(value) for name, value in vars(config).items()})
                config.kwargs = {name: specialized(value) for name, value in config.kwargs.items()}
            return pruned
        return []

    def key(self) -> tuple[Any, ...]:
        """What the autotuner will look for in its cache, under guards."""
        call, _ = self._call(example_of)
        probe = copy.copy(self._tuner)
        probe.cache = _KeyCatcher()
        with contextlib.suppress(_Caught), self._offstage():
            inspect.unwrap(Autotuner.run)(probe, *call.args, **call.kwargs)
        return specialized(key_in_graph(probe.cache.key))

    def hook_effects(self, config: Config) -> HookEffects:
        """What the config's pre_hook does to the launch's descriptors and tensors."""
        if (hook := config.pre_hook) is None:
            return HookEffects()
        self.states.append(state := Snapshot(hook))
        if not state.is_complete:
            return self._without_a_call(hook)
        (args, kwargs), descriptors = self._call(example_of)
        before = {name: dict(vars(each)) for name, each in descriptors.items()}
        watcher = _Watcher({_storage_address(fake): name for name, fake in self._fakes.items()})
        try:
            with state, self._offstage(), watcher:
                hook(Call(args, {**kwargs, **config.all_kwargs()}).by_name(self._tuner))
        except Exception as error:
            if descriptors:
                cause = f"A config's pre_hook cannot run on fake tensors, so its block shapes are not known: {error!r}"
                raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY)) from error
            return HookEffects(writes=None, does_more=True, has_state=not is_self_contained(hook))
        fields = {name: self._fields_set(name, each, before[name]) for name, each in descriptors.items()}
        fields = {name: each for name, each in fields.items() if each}
        edited = frozenset(name for name in fields if descriptors[name].block_shape is before[name]["block_shape"])
        if is_self_contained(hook) and any(hook is each.pre_hook for each in self._tuner.configs):
            return HookEffects(fields, frozenset(watcher.used), bool(watcher.used), False, edited)
        named = within_reach(hook, self._launch)  # it may do something else next time
        return HookEffects(
            fields, None if named is None else named | watcher.used, True, not is_self_contained(hook), edited
        )

    def _without_a_call(self, hook: Any) -> HookEffects:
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

    def _call(self, number: Callable[[Any], Any]) -> tuple[Call, dict[str, Any]]:
        """The autotuner's call on fake tensors, and the descriptors in it by operand."""
        launch = self._launch
        descriptors: dict[str, Any] = {}

        def stand_in(name: str, operand: Operand) -> Any:
            if isinstance(operand, Scalar):
                return number(launch.operands[name])
            if isinstance(operand, DataPtr):
                return _NoAddress()
            if isinstance(operand, Descriptor):
                fields = {field: number(value) for field, value in launch.descriptors[name].items()}
                return descriptors.setdefault(name, make_descriptor(operand, self._fakes[name], fields))
            return self._fakes[name]

        args, kwargs = launch.description.call_arguments(stand_in)
        return Call(args, {"grid": None, "warmup": False, **kwargs}), descriptors

    @contextlib.contextmanager
    def _offstage(self) -> Iterator[None]:
        """Nothing that happens here enters a graph, but a branch on a symbolic size is guarded."""
        shape_env = self._mode.shape_env
        no_new_symbols = shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext()
        with _disable_current_modes(), self._mode, no_new_symbols, torch._C._EnableTorchFunction():
            yield


class _Caught(Exception):
    pass


class _KeyCatcher:
    def __contains__(self, key: tuple[Any, ...]) -> bool:
        self.key = key
        raise _Caught


class _NoAddress:
    """Stands for a `data_ptr()`. Any use of it fails."""


class _Watcher(TorchFunctionMode):
    """Notes which operands are used for more than their layout. Refuses other tensors, lest a fake one be kept."""

    def __init__(self, operands: dict[int, str]) -> None:
        super().__init__()
        self._operands = operands  # by storage
        self.used: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__self__", function).__name__ if function.__name__ == "__get__" else function.__name__
        if name not in _LAYOUT:
            self.used.update(self._names((args, kwargs)))
        result = function(*args, **(kwargs or {}))
        self._names(result)  # raises for a new tensor
        return result

    def _names(self, values: Any) -> list[str]:
        storages = [_storage_address(each) for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
        if not self._operands.keys() >= set(storages):
            raise RuntimeError("it uses a tensor that is no argument of the launch")
        return [self._operands[storage] for storage in storages]
