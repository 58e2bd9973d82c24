"""Calls an autotuner's hooks and pruning on fake tensors, to learn what they will do on real ones."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._C import _storage_address
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.autotuner import Autotuner, Config

from ..description.descriptors import make_descriptor, storable_fields
from ..description.launch import Call, Launch
from ..description.parameters import DataPtr, Descriptor, Operand, Scalar
from ..errors import UnsupportedLaunchError, explained
from .host_code import is_self_contained, may_make_configs
from .values import RUN_IT_EAGERLY, SYMBOLIC, TracedNumber, example_of, specialized


@dataclasses.dataclass(frozen=True)
class HookEffects:
    fields: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # that it sets, by descriptor
    writes: frozenset[str] | None = frozenset()  # operands; None if it may write any memory
    does_more: bool = False  # than setting `fields`


class Rehearsal:
    """`launch` is the call of the autotuner, with traced values."""

    def __init__(self, tuner: Autotuner, launch: Launch) -> None:
        self._tuner, self._launch = tuner, launch
        examples = {name: launch.operands[name].example for name in launch.description.tensors}
        self._mode = detect_fake_mode(list(examples.values())) or FakeTensorMode()
        with self._offstage():
            self._fakes = {
                name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device)
                for name, each in examples.items()
            }

    def configs(self) -> list[Config]:
        """The listed ones, and any that pruning makes up for these arguments."""
        tuner, listed = self._tuner, list(self._tuner.configs)
        if not may_make_configs(tuner.early_config_prune):
            return listed
        copies = [copy.copy(config) for config in listed]
        for config in copies:
            config.kwargs = dict(config.kwargs)
        (args, kwargs), _ = self._call(_hint)
        # If it fails on fakes, a config that it makes later is checked then.
        with contextlib.suppress(Exception), self._offstage(), _Watcher({}):
            nargs = dict(zip(tuner.arg_names, args, strict=False))
            pruned = _specialized_configs(tuner.early_config_prune(copies, nargs, **kwargs))
            if made_up := [config for config in pruned if config not in listed]:
                self._fix_sizes()
                return [*listed, *made_up]
        return listed

    def _fix_sizes(self) -> None:
        """Other sizes would bring other configs, so they need a graph of their own."""
        for value in self._launch.operands.values():
            if isinstance(value, TracedNumber) and isinstance(value.example, torch.SymInt):
                specialized(value)

    def hook_effects(self, config: Config) -> HookEffects:
        if config.pre_hook is None:
            return HookEffects()
        (args, kwargs), descriptors = self._call(example_of)
        before = {name: dict(vars(each)) for name, each in descriptors.items()}
        watcher = _Watcher({_storage_address(fake): name for name, fake in self._fakes.items()})
        try:
            with self._offstage(), watcher:
                config.pre_hook(Call(args, {**kwargs, **config.all_kwargs()}).by_name(self._tuner))
        except Exception as error:
            if descriptors:
                cause = f"A config's pre_hook cannot run on fake tensors, so its block shapes are not known: {error!r}"
                raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY)) from error
            return HookEffects(writes=None, does_more=True)
        fields = {name: self._fields_set(name, each, before[name]) for name, each in descriptors.items()}
        does_more = watcher.saw_ops or not is_self_contained(config.pre_hook)
        return HookEffects({name: each for name, each in fields.items() if each}, frozenset(watcher.writes), does_more)

    def _fields_set(self, name: str, descriptor: Any, before: dict[str, Any]) -> dict[str, Any]:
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
        launch = self._launch
        descriptors: dict[str, Any] = {}

        def stand_in(name: str, operand: Operand) -> Any:
            if isinstance(operand, Scalar | DataPtr):
                return number(launch.operands[name]) if isinstance(operand, Scalar) else _NoAddress()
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
        with _disable_current_modes(), self._mode, no_new_symbols:
            yield


def _specialized_configs(configs: Any) -> list[Config]:
    configs = list(configs)
    for config in configs:
        config.kwargs = {name: specialized(value) for name, value in config.kwargs.items()}
    return configs


def _hint(value: Any) -> Any:
    value = example_of(value)
    if isinstance(value, list):
        return [_hint(item) for item in value]
    return value.node.hint if isinstance(value, SYMBOLIC) else value


class _NoAddress:
    """Any use of it fails."""


class _Watcher(TorchDispatchMode):
    def __init__(self, operands: dict[int, str]) -> None:
        super().__init__()
        self._operands = operands  # by storage
        self._temporaries: dict[int, torch.Tensor] = {}
        self.writes: set[str] = set()
        self.saw_ops = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_ops |= op.namespace != "prim"
        passed = {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **(kwargs or {})}
        written = [passed.get(each.name) for each in op._schema.arguments if each.alias_info and each.is_write]
        for storage in _storages(written).keys() - self._temporaries.keys():
            self.writes.add(self._operands[storage])  # a KeyError for memory that is not the launch's
        result = op(*args, **(kwargs or {}))
        given = _storages(passed)
        self._temporaries.update({storage: each for storage, each in _storages(result).items() if storage not in given})
        return result


def _storages(values: Any) -> dict[int, torch.Tensor]:
    return {_storage_address(each): each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)}
