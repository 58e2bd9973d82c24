"""Fake tensors remember `.item()`, `nonzero()` and small constants until their version changes.

A launch changes no version, in eager or here, so it has to make them forget.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import FakeTensor

from ..description.launch import Launch

_MEMOS = [name for name in vars(FakeTensor) if name.endswith("_memo") and name != "nested_int_memo"]


def forget_written_values(tx: Any, launch: Launch) -> None:
    """`launch` holds proxies."""
    description, converter = launch.description, tx.fake_mode.fake_tensor_converter
    if not converter.constant_storage_mapping and not _has_data_dependent_symbols(tx):
        return
    written = {_storage_address(launch.operands[name].node.meta["example_value"]) for name in description.writes}
    for fake in _traced_tensors(tx):
        if description.untracked or _storage_address(fake) in written:
            for memo in _MEMOS:
                setattr(fake, memo, None)
            if fake.constant is not None:
                converter.invalidate_constant_aliases(fake.constant)
                fake.constant = None


def _has_data_dependent_symbols(tx: Any) -> bool:
    shape_env = tx.fake_mode.shape_env
    return bool(shape_env.unbacked_symint_counter or shape_env.unbacked_symfloat_counter)


def _traced_tensors(tx: Any) -> Iterator[FakeTensor]:
    values = (node.meta.get("example_value") for tracer in tx.output.tracers for node in tracer.graph.nodes)
    return (value for value in values if isinstance(value, FakeTensor) and value.layout is torch.strided)
