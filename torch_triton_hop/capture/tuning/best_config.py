"""`kernel.best_config`, read after an autotuned launch: the choice is made while the graph is traced, and guarded.

A key that the autotuner has not seen is tuned on random tensors, since the launch's own tensors do not exist yet.
"""

import dataclasses
import functools
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from ...compat.private import (
    GuardBuilder,
    VariableTracker,
    disable_current_modes,
    install_guard,
    storage_address,
    unset_fake_temporarily,
)
from ...description.address import Address
from ...description.configs import key_in_graph, key_of, traced_call
from ...description.kernel_id import KernelId, TunerId
from ...description.launch import Launch, tuning_of
from ...description.parameters import DataPtr, Pointer, dtype_name
from ...errors import UnsupportedLaunchError, explained
from ...ops.hints import SYMBOLIC, hint_of
from ...runtime.triton_launch import device_of, element_type
from ...runtime.tuning import caches_of, run_tuned
from ..guards.calls import guarded_call
from ..values import example_in_graph, specialized

_RUN_IT_ONCE = "Run the function once in eager with such inputs before you compile it, or allow a graph break."


def trace_best_config(tx: Any, tuner: Autotuner, launch: Launch) -> VariableTracker:
    """A variable tracker for the config that the launch will run with. `launch` holds proxies."""
    examples = launch.map(example_in_graph)
    call, device = traced_call(_as_launched(examples), lambda _: None), device_of(examples)  # no key names an address
    key = specialized(key_in_graph(key_of(tuner, call)))
    config = functools.partial(_chosen, tuning_of(launch.description).tuner, launch.description.kernel, device, key)
    if config() is None:
        if any(id(each) in tx.output.side_effects.id_to_variable for each in caches_of(tuner, device)):
            raise _not_tuned("the traced code has read its cache")
        _tune(tuner, examples)
        if config() is None:
            raise _not_tuned("its key on real tensors is not the traced one")
    variable = guarded_call(tx, config)
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return variable


def _chosen(tuner: TunerId, kernel: KernelId, device: torch.device, key: Any) -> Any:
    """It takes names and not objects, so that its guard can be saved."""
    return next((cache[key] for cache in caches_of(tuner.resolve(kernel), device) if key in cache), None)


def _as_launched(examples: Launch) -> Launch:
    """Gives each reinterpreted tensor the dtype that the autotuner's key will have at run time."""
    operands = dict(examples.operands)
    for name, operand in examples.description.operands.items():
        if isinstance(operand, Pointer) and operand.dtype != dtype_name(operands[name].dtype):
            operands[name] = Address(0, element_type(operand.dtype))
    return dataclasses.replace(examples, operands=operands)


def _tune(tuner: Autotuner, examples: Launch) -> None:
    """Random indices could send the kernel anywhere, so only floats will do."""
    description = examples.description
    for name in description.tensors:
        if not examples.operands[name].is_floating_point() or isinstance(description.operands[name], DataPtr):
            raise _not_tuned(f"random numbers cannot stand in for `{name}`")
    if description.untracked or description.reports:
        raise _not_tuned("its kernel or its hooks may do more than write its arguments")
    earlier = vars(tuner).get("best_config")
    with disable_current_modes(), unset_fake_temporarily(), torch.no_grad():
        run_tuned(examples.map(_RandomInputs()))
    # The graph's own launch sets it, and the traced code may have read what it was.
    del tuner.best_config
    if earlier is not None:
        tuner.best_config = earlier


class _RandomInputs:
    """Maps fake tensors to random ones with the same layouts and aliasing, and symbolic numbers to their hints."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return _hint(example)
        if (storage := self._storages.get(storage_address(example))) is None:
            count = -(-_hint(example.untyped_storage().nbytes()) // example.element_size())
            noise = torch.rand(count, device=example.device, generator=torch.Generator(example.device))
            storage = self._storages[storage_address(example)] = noise.to(example.dtype).untyped_storage()
        layout = _hint(example.storage_offset()), [*map(_hint, example.shape)], [*map(_hint, example.stride())]
        return torch.empty(0, dtype=example.dtype, device=example.device).set_(storage, *layout)


def _hint(number: Any) -> Any:
    if isinstance(number, SYMBOLIC) and number.node.hint is None:
        raise _not_tuned("one of its numbers comes from a tensor")
    return hint_of(number)


def _not_tuned(reason: str) -> UnsupportedLaunchError:
    cause = f"`best_config` is read after a launch with a new key, which cannot be tuned ahead because {reason}."
    return UnsupportedLaunchError(explained(cause, _RUN_IT_ONCE))
