"""Ops that check the user's data, and what an exported graph, which has no guards, has assumed of its inputs."""

import collections
import operator
import pkgutil
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compat.private import storage_address
from ...errors import InputMismatchError, explained
from ...runtime.storages import overlap

# Of every allocation, in bytes. CUDA's caching allocator gives 512, and cudaMalloc 256.
_ALIGNMENT = {"cuda": 256}
_LEAST_ALIGNMENT = 64

BROKEN_ASSUMPTION = explained(
    "The traced code looked at a tensor's address, and this call would have given it another answer.",
    "Pass tensors that are aligned like the example inputs and do not overlap, such as clones.",
)
OVERLAPPING_INPUTS = explained(
    "An input that the graph writes overlaps another, and they did not share a storage when it was traced.",
    "Pass clones, or export with examples that share a storage.",
)


def allocation_alignment(device: torch.device) -> int:
    return _ALIGNMENT.get(device.type, _LEAST_ALIGNMENT)


@torch.library.custom_op("triton_hop::assert_address", mutates_args=())
def _assert_address(tensor: torch.Tensor, other: torch.Tensor | None, offset: int, modulus: int) -> None:
    """The address plus `offset` is not `other`'s; with no `other`, it is a multiple of `modulus`."""
    address = tensor.data_ptr() + offset
    if tensor.numel() and (address % modulus if other is None else address == other.data_ptr()):
        raise InputMismatchError(BROKEN_ASSUMPTION)


_assert_address.register_fake(lambda tensor, other, offset, modulus: None)
assert_address = torch.fx.node.has_side_effect(torch.ops.triton_hop.assert_address.default)


@torch.library.custom_op("triton_hop::assert_apart", mutates_args=())
def _assert_apart(tensors: Sequence[torch.Tensor], groups: Sequence[int], written: Sequence[int]) -> None:
    """No tensor in one of the groups that are written overlaps a tensor in another group."""
    sharers: dict[int, list[tuple[torch.Tensor, int]]] = collections.defaultdict(list)
    changed = set(written)
    for tensor, group in zip(tensors, groups, strict=True):
        for other, its_group in (earlier := sharers[storage_address(tensor)]):
            if group != its_group and not changed.isdisjoint((group, its_group)) and overlap(tensor, other):
                raise InputMismatchError(OVERLAPPING_INPUTS)
        earlier.append((tensor, group))


_assert_apart.register_fake(lambda tensors, groups, written: None)
assert_apart = torch.fx.node.has_side_effect(torch.ops.triton_hop.assert_apart.default)


def other_size_branch(line: str) -> str:
    cause = "Code that compares sizes was traced for sizes above 1, and this call would have given it another answer."
    return explained(cause, "Trace again with these inputs, and keep that size static.", line)


@torch.library.custom_op("triton_hop::assert_comparison", mutates_args=())
def _assert_comparison(left: int, name: str, right: int, answer: bool, line: str) -> None:
    """`name` is that of a function in `operator`."""
    if getattr(operator, name)(left, right) != answer:
        raise InputMismatchError(other_size_branch(line))


_assert_comparison.register_fake(lambda left, name, right, answer, line: None)
assert_comparison = torch.fx.node.has_side_effect(torch.ops.triton_hop.assert_comparison.default)


RAISING_BLOCKS: dict[str, Callable[..., None]] = {}  # the user's code, which takes a check's tensors and numbers


def _raise_if(fails: int, error: str, message: str, block: str, tensors: Any, numbers: Any) -> None:
    """A branch on data that only raises. Without the block it makes an `error`, but cannot call its `__init__`."""
    if fails:
        if block in RAISING_BLOCKS:
            RAISING_BLOCKS[block](tensors, numbers)
        kind = pkgutil.resolve_name(error)
        if isinstance(kind.__str__, types.FunctionType):  # it may read what `__init__` sets
            kind = type(kind.__name__, (kind,), {"__str__": BaseException.__str__, "__module__": kind.__module__})
        raise kind.__new__(kind, message)


def _fake_raise_if(fails: Any, error: str, message: str, block: str, tensors: Any, numbers: Any) -> None:
    """The dispatcher also sends a real call here if it has a meta tensor, such as the token that orders the check."""
    if any(type(each) is torch.Tensor for each in tensors):
        _raise_if(fails, error, message, block, tensors, numbers)


_SCHEMA = "(SymInt fails, str error, str message, str block, Tensor[] tensors, Scalar[]? numbers) -> ()"
_check = torch.library.custom_op("triton_hop::raise_if", _raise_if, mutates_args=(), schema=_SCHEMA)
_check.register_fake(_fake_raise_if)
raise_if = torch.fx.node.has_side_effect(torch.ops.triton_hop.raise_if.default)
