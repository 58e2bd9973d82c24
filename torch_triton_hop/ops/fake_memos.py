"""Fake tensors remember `.item()`, `nonzero()` and small constants until their version changes.

A launch changes no version, in eager or here, so it has to make them forget.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ..compat.private import FakeTensor, has_storage, storage_address
from ..description.launch import Launch
from ..runtime.batched import whole_batch

_MEMOS = [name for name in vars(FakeTensor) if name.endswith("_memo") and name != "nested_int_memo"]
_PLAIN_TYPES = (FakeTensor, torch.Tensor, torch.nn.Parameter)


def forget_written_values(tx: Any, launch: Launch) -> None:
    """Has Dynamo's fake tensors forget what the launch overwrites. `launch` holds proxies."""
    values = (node.meta.get("example_value") for tracer in tx.output.tracers for node in tracer.graph.nodes)
    written = [launch.operands[name].node.meta["example_value"] for name in launch.description.writes]
    if _remembers_values(tx.fake_mode):
        for fake in _changed_among(values, written, launch):
            _forget(fake)


def forget_tracked_values(launch: Launch, tracked: Any) -> None:
    """The same under `make_fx`, which remembers small constants too. `tracked` has its record of each tensor."""
    written = [launch.operands[name] for name in launch.description.writes]
    for tensor in _changed_among([*tracked.keys(), *written], written, launch):
        if isinstance(tensor, FakeTensor):
            _forget(tensor)
        if tensor in tracked:
            tracked[tensor].constant = None


def _changed_among(values: Iterable[Any], written: list[torch.Tensor], launch: Launch) -> list[torch.Tensor]:
    """The tensors among `values` whose contents the launch may change."""
    storages = {storage_address(whole_batch(each)) for each in written}
    tensors = (each for each in map(whole_batch, values) if type(each) in _PLAIN_TYPES and each.layout is torch.strided)
    unwrapped = filter(has_storage, tensors)  # by `grad`
    return [each for each in unwrapped if launch.description.untracked or storage_address(each) in storages]


def _forget(fake: FakeTensor) -> None:
    for memo in _MEMOS:
        setattr(fake, memo, None)
    if fake.constant is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)
        fake.constant = None


def _remembers_values(mode: Any) -> bool:
    has_symbols = mode.shape_env.unbacked_symint_counter or mode.shape_env.unbacked_symfloat_counter
    return bool(mode.fake_tensor_converter.constant_storage_mapping or has_symbols)
