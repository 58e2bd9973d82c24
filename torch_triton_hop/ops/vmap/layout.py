"""Gives each example the layout that its kernel counts on.

`vmap` may interleave the examples in memory: under it `w @ x` has the stride (batch size,), where a loop gets (1,).
A kernel that is passed those strides must get that memory. One that is not counts on the loop's, and gets a copy.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...analysis.accesses import Accesses
from ...analysis.op_effects import Access
from ...compat.private import is_non_overlapping_and_dense_or_false
from ...description.launch import Call, Launch
from ...errors import BatchLayoutError, explained
from ..strides import owns_storage
from .batch import Batch, hint

_REMEDY = "Call `.contiguous()` on the tensor, before you read its strides or make another like it."


@contextlib.contextmanager
def laid_out_for_kernel(
    launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]
) -> Iterator[dict[str, Batch]]:
    """Gives the batches, with a copy in place of each whose examples the kernel takes to be apart."""
    with disable_proxy_modes_tracing():
        firsts = plan_copies(launch, batches, accesses)
    copies = {name: _separated(batches[name]) for name in dict.fromkeys(firsts.values())}
    yield {**batches, **{name: copies[first] for name, first in firsts.items()}}
    for name in dict.fromkeys(firsts[each] for each in launch.description.writes if each in firsts):
        batches[name].tensor.detach().copy_(copies[name].tensor)


def plan_copies(launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]) -> dict[str, str]:
    """The operands that need a copy, each with the first one that is the same tensor. Raises BatchLayoutError."""
    firsts, names = {}, [name for name, batch in batches.items() if _needs_copy(launch, name, batch, accesses)]
    for name in names:
        sharers = [each for each in batches if batches[each].shares_storage(batches[name])]
        equals = [each for each in sharers if each in names and batches[each].is_same(batches[name])]
        if equals != sharers and not set(sharers).isdisjoint(launch.description.writes):
            _refuse(launch, name, "it shares memory with another operand")
        firsts[name] = equals[0]
    return firsts


def _needs_copy(launch: Launch, name: str, batch: Batch, accesses: Callable[[], Accesses]) -> bool:
    strides, read = _stretched_strides(batch), launch.description.strides_read
    if not (strides or read) or not is_accessed(launch, name, accesses()):
        return False
    passed = _offset_numbers(launch, name, accesses())
    told = [each for key, each in passed.items() if key in read]  # not numbers that only happen to equal a stride
    if not all(_is_among(each, [*batch.tensor.stride()] if strides else []) for each in told):
        cause = f"`{name}` of `{launch.description.kernel.short_name}` is accessed with the stride of another tensor"
        raise BatchLayoutError(explained(f"{cause}, whose examples `vmap` has interleaved in memory.", _REMEDY))
    if all(_is_among(each, told) for each in strides):
        return False
    if name in read or _may_be_told(launch, batch, strides, [*passed.values()]):
        _refuse(launch, name, "the kernel's arguments do not show whether it is given their strides")
    if launch.description.untracked or name in accesses().operands(Access.INDEX):
        _refuse(launch, name, "the kernel loads addresses or offsets")
    is_dense = is_non_overlapping_and_dense_or_false(batch.tensor)
    if not (is_dense and owns_storage(mb_unwrap_functional_tensor(batch.tensor))):
        _refuse(launch, name, "it is a view, and the kernel is not given its strides")
    return True


def _may_be_told(launch: Launch, batch: Batch, strides: list[Any], numbers: list[Any]) -> bool:
    """Whether a number may come from these strides, which the code can read from another tensor too."""
    in_bytes = [stride * batch.tensor.element_size() for stride in strides]
    is_passed = any(_is_among(each, [*numbers, *_constants(launch)]) for each in (*strides, *in_bytes))
    others = [each for each in numbers if not _is_among(each, [0, *_own_numbers(batch)])]
    return is_passed or any(statically_known_true(each % size == 0) for each in others for size in _inner_sizes(batch))


def is_accessed(launch: Launch, name: str, accesses: Accesses) -> bool:
    return name in launch.description.writes or any(each.operand == name for each in accesses.reasons)


def _stretched_strides(batch: Batch) -> list[Any]:
    return [batch.tensor.stride(dim) for dim in batch.stretched_dims]


def _inner_sizes(batch: Batch) -> list[Any]:
    """The batch sizes that are a factor of some stride of the example."""
    widest = max(map(hint, _stretched_strides(batch)))
    return [batch.tensor.shape[dim] for dim in batch.spread_dims if hint(batch.tensor.stride(dim)) < widest]


def _own_numbers(batch: Batch) -> list[Any]:
    """What a kernel may be passed about an example that lies apart: its sizes, and their products."""
    sizes = [batch.tensor.shape[dim] for dim in batch.example_dims]
    return [math.prod(some) for count in range(len(sizes) + 1) for some in itertools.combinations(sizes, count)]


def _offset_numbers(launch: Launch, name: str, accesses: Accesses) -> dict[str, Any]:
    """The run-time numbers that go into an offset from this operand, by their names in `strides_read`."""
    if name in launch.descriptors:
        return launch.descriptor_strides(name)
    # A heuristic's result has an operand for each variant, such as `stride@0`.
    passed = {key: each for key, each in launch.operands.items() if (name, key.partition("@")[0]) in accesses.offsets}
    passed[""] = launch.offsets.get(name, 0)
    return {key: each for key, each in passed.items() if isinstance(each, int | torch.SymInt)}


def _constants(launch: Launch) -> list[int]:
    """The analysis does not tell where a constexpr goes, so any may be a stride."""
    description = launch.description
    args, kwargs = description.call_arguments(lambda *_: None)
    passed = Call(args, {name: each for name, each in kwargs.items() if name not in description.options}).flattened()
    derived = [each for variant in getattr(description.tuning, "variants", ()) for each in variant.derived.values()]
    return [number for each in (*passed, *derived) if type(number := getattr(each, "value", each)) is int]


def _is_among(number: Any, numbers: list[Any]) -> bool:
    """A symbolic number counts only if it is the same expression, which shows where it has come from."""
    return any(statically_known_true(number == each) for each in numbers)


def _separated(batch: Batch) -> Batch:
    """A dense copy with the batch outermost. The example's own dimensions keep their order in memory."""
    tensor = batch.tensor.detach()
    inner = sorted(batch.example_dims, key=lambda dim: -hint(tensor.stride(dim)))
    outer = tuple(dim for dim in batch.dims if dim is not None)
    order = [*outer, *inner]
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return Batch(copy.permute([order.index(dim) for dim in range(len(order))]), batch.dims, outer)


def _refuse(launch: Launch, name: str, reason: str) -> NoReturn:
    kernel = launch.description.kernel.short_name
    cause = f"`vmap` has interleaved the examples of `{name}` of `{kernel}` in memory, and {reason}."
    raise BatchLayoutError(explained(cause, _REMEDY))
