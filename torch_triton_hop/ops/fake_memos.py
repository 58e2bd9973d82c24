"""Fake tensors remember `.item()`, `nonzero()` and small constants until their version changes.

A launch changes no version, in eager or here, and nor does any write to a tensor that is kept in place. So each has to
make them forget. It must spare the others: tracing counts on two reads of one mask having the same size.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import private
from ..compat.private import FakeTensor, has_storage, storage_address
from ..description.launch import Launch
from ..runtime.batched import whole_batch

_MEMOS = [name for name in vars(FakeTensor) if name.endswith("_memo") and name != "nested_int_memo"]
_PLAIN_TYPES = (FakeTensor, torch.Tensor, torch.nn.Parameter)
_with_memos = WeakIdKeyDictionary()


def patch_set_memo(original_set: Callable[..., None]) -> Callable[..., None]:
    def set_memo(descriptor: Any, fake: FakeTensor, value: Any) -> None:
        if value is not None:
            _with_memos[fake] = None
        original_set(descriptor, fake, value)

    return set_memo


def forget_values(mode: Any, written: Iterable[Any], anywhere: bool = False) -> None:
    """Has the mode's fake tensors forget what lies in the written storages, or with `anywhere` in any storage."""
    constants = (ref() for refs in mode.fake_tensor_converter.constant_storage_mapping.values() for ref in refs)
    remembering = [each for each in itertools.chain(list(_with_memos), constants) if _belongs_to(each, mode)]
    for fake in _changed_among(remembering, written, anywhere):
        if not _holds_python_float(fake):
            _forget(fake)


def forget_launched_values(mode: Any, launch: Launch) -> None:
    forget_values(mode, _written_by(launch), launch.description.untracked)


def forget_tracked_values(launch: Launch, tracked: Any) -> None:
    """The same under `make_fx`, which remembers small constants too. `tracked` has its record of each tensor."""
    written = _written_by(launch)
    for tensor in _changed_among([*tracked.keys(), *written], written, launch.description.untracked):
        if isinstance(tensor, FakeTensor):
            _forget(tensor)
        if tensor in tracked:
            tracked[tensor].constant = None


def _belongs_to(fake: FakeTensor | None, mode: Any) -> bool:
    return fake is not None and fake.fake_mode is mode


def _holds_python_float(fake: Any) -> bool:
    """Dynamo passes a float that changes in a tensor of its own, which no kernel can reach."""
    if not isinstance(number := fake.item_memo, torch.SymFloat):
        return False
    sources = number.node.shape_env.var_to_sources.get(number.node.expr, [])
    # Looked up late, since a sticky cache's runtime mode must not import Dynamo.
    return any(not isinstance(each, private.CallMethodItemSource) for each in sources)


def _written_by(launch: Launch) -> list[Any]:
    return [launch.operands[name] for name in launch.description.writes]


def _changed_among(values: list[Any], written: Iterable[Any], anywhere: bool) -> list[torch.Tensor]:
    """The tensors among `values` whose contents the write may change."""
    storages = {storage_address(whole_batch(each)) for each in written}
    tensors = (each for each in map(whole_batch, values) if type(each) in _PLAIN_TYPES and each.layout is torch.strided)
    unwrapped = filter(has_storage, tensors)  # by `grad`
    return [each for each in unwrapped if anywhere or storage_address(each) in storages]


def _forget(fake: FakeTensor) -> None:
    _with_memos.pop(fake, None)
    for memo in _MEMOS:
        setattr(fake, memo, None)
    if fake.constant is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)
        fake.constant = None
