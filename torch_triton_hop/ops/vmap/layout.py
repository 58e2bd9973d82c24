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
    if not (strides := _stretched_strides(batch)) or not _is_accessed(launch, name, accesses()):
        return False
    numbers, sizes = _offset_numbers(launch, name, accesses()), _own_numbers(batch)
    if _is_told(launch, name, strides, numbers, sizes):
        return False
    if name in launch.description.strides_read or _may_be_told(launch, batch, strides, numbers, sizes):
        _refuse(launch, name, "the kernel's arguments do not show whether it is given their strides")
    if launch.description.untracked or name in accesses().operands(Access.INDEX):
        _refuse(launch, name, "the kernel loads addresses or offsets")
    is_dense = is_non_overlapping_and_dense_or_false(batch.tensor)
    if not (is_dense and owns_storage(mb_unwrap_functional_tensor(batch.tensor))):
        _refuse(launch, name, "it is a view, and the kernel is not given its strides")
    return True


def _is_told(launch: Launch, name: str, strides: list[Any], numbers: list[Any], sizes: list[Any]) -> bool:
    """Whether the kernel is given these strides, and not numbers that only happen to equal them."""
    if not all(_is_among(stride, numbers) for stride in strides):
        return False
    read = launch.description.strides_read
    if name in launch.descriptors or name in read:
        return True
    return bool(read) and not any(_is_among(stride, sizes) for stride in strides)  # as for an output like the input


def _may_be_told(launch: Launch, batch: Batch, strides: list[Any], numbers: list[Any], sizes: list[Any]) -> bool:
    """Whether a number may come from these strides, which the code can read from another view too."""
    in_bytes = [stride * batch.tensor.element_size() for stride in strides]
    is_passed = any(_is_among(each, [*numbers, *_constants(launch)]) for each in (*strides, *in_bytes))
    others = [each for each in numbers if not _is_among(each, [0, *sizes])]
    return is_passed or any(statically_known_true(each % size == 0) for each in others for size in _inner_sizes(batch))


def _is_accessed(launch: Launch, name: str, accesses: Accesses) -> bool:
    return name in launch.description.writes or any(each.operand == name for each in accesses.reasons)


def _stretched_strides(batch: Batch) -> list[Any]:
    """The strides of an example that step over other examples."""
    shape, strides = batch.tensor.shape, batch.tensor.stride()
    spans = [hint(strides[dim]) * hint(shape[dim]) for dim in _batch_dims(batch)]
    steps = (strides[dim] for dim in batch.example_dims if hint(shape[dim]) > 1)
    return [each for each in steps if any(hint(each) >= span for span in spans)] if hint(batch.tensor.numel()) else []


def _batch_dims(batch: Batch) -> list[int]:
    """Those whose examples are several, and in different places."""
    dims = (dim for dim in batch.dims if dim is not None)
    return [dim for dim in dims if hint(batch.tensor.shape[dim]) > 1 and hint(batch.tensor.stride(dim)) > 0]


def _inner_sizes(batch: Batch) -> list[Any]:
    """The batch sizes that are a factor of some stride of the example."""
    widest = max(map(hint, _stretched_strides(batch)))
    return [batch.tensor.shape[dim] for dim in _batch_dims(batch) if hint(batch.tensor.stride(dim)) < widest]


def _own_numbers(batch: Batch) -> list[Any]:
    """What a kernel may be passed about an example that lies apart: its sizes, and their products."""
    sizes = [batch.tensor.shape[dim] for dim in batch.example_dims]
    return [math.prod(some) for count in range(len(sizes) + 1) for some in itertools.combinations(sizes, count)]


def _offset_numbers(launch: Launch, name: str, accesses: Accesses) -> list[Any]:
    """The run-time numbers that go into an offset from this operand."""
    if name in launch.descriptors:
        return list(launch.descriptors[name]["strides"])
    # A heuristic's result has an operand for each variant, such as `stride@0`.
    passed = (each for key, each in launch.operands.items() if (name, key.partition("@")[0]) in accesses.offsets)
    return [each for each in (*passed, launch.offsets.get(name, 0)) if isinstance(each, int | torch.SymInt)]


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
    order = [*(dim for dim in batch.dims if dim is not None), *inner]
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return Batch(copy.permute([order.index(dim) for dim in range(len(order))]), batch.dims)


def _refuse(launch: Launch, name: str, reason: str) -> NoReturn:
    kernel = launch.description.kernel.short_name
    cause = f"`vmap` has interleaved the examples of `{name}` of `{kernel}` in memory, and {reason}."
    remedy = "Call `.contiguous()` on the tensor, before you read its strides or make another like it."
    raise BatchLayoutError(explained(cause, remedy))
