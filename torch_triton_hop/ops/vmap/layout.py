"""Gives each example the layout that its kernel counts on.

`vmap` may interleave the examples in memory: under it `w @ x` has the stride (batch size,), where a loop gets (1,).
A kernel that is not passed those strides counts on the loop's, and gets a copy. One that is passed them gets a copy
and its strides if that is what a loop has, since Triton specializes on them, which decides the order of its sums.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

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

REMEDY = "Call `.contiguous()` on the tensor, before you read its strides or make another like it."
_ORDERED = frozenset({"tt.reduce", "tt.scan", "tt.dot", "tt.dot_scaled", "tt.make_tensor_descriptor"})


class Copies(NamedTuple):
    firsts: dict[str, str]  # the operands that get one, each with the first that is the same tensor
    strides: dict[str, tuple[str, int]]  # the numbers that become a copy's stride, with its operand and dimension


def depends_on_alignment(accesses: Accesses) -> bool:
    return not _ORDERED.isdisjoint(accesses.operations)


@contextlib.contextmanager
def laid_out_for_kernel(
    launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]
) -> Iterator[tuple[Launch, dict[str, Batch]]]:
    """Gives the launch and its batches, with copies in place of those whose examples must lie apart."""
    with disable_proxy_modes_tracing():
        firsts, strides = plan_copies(launch, batches, accesses)
        told = {name for name in firsts if _told_strides(launch, name, accesses())}
    copies = {name: _separated(batches[name], name in told) for name in dict.fromkeys(firsts.values())}
    numbers = {key: copies[firsts[name]].tensor.stride(dim) for key, (name, dim) in strides.items()}
    yield launch.with_operands(numbers), {**batches, **{name: copies[first] for name, first in firsts.items()}}
    for name in dict.fromkeys(firsts[each] for each in launch.description.writes if each in firsts):
        batches[name].tensor.detach().copy_(copies[name].tensor)


def plan_copies(launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]) -> Copies:
    """Raises BatchLayoutError."""
    _check_strides_have_tensors(launch, batches)
    names = [name for name, batch in batches.items() if _needs_copy(launch, name, batch, accesses)]
    told, strides = _plan_strides_of_loop(launch, batches, accesses)
    firsts = {}
    for name in (*names, *told):
        if reason := _why_no_copy(launch, name, batches, names if name in names else told, accesses()):
            _refuse(launch, name, reason)
        firsts[name] = _same_tensors(name, batches, names if name in names else told)[0]
    return Copies(firsts, strides)


def _check_strides_have_tensors(launch: Launch, batches: Mapping[str, Batch]) -> None:
    """Another tensor's stride may stand for a size, which it is only in a loop."""
    for key, number in _marked_numbers(launch).items():
        if not any(_is_among(number, _stretched_strides(each)) for each in batches.values()):
            _refuse_other_stride(launch, key, "is")


def _needs_copy(launch: Launch, name: str, batch: Batch, accesses: Callable[[], Accesses]) -> bool:
    """Whether the kernel counts on examples that lie apart, and they do not."""
    strides, read = _stretched_strides(batch), launch.description.strides_read
    if not (strides or read) or not is_accessed(launch, name, accesses()):
        return False
    told = [*_told_strides(launch, name, accesses()).values()]
    if not all(_is_among(each, [*batch.tensor.stride()] if strides else []) for each in told):
        _refuse_other_stride(launch, name, "is accessed with")
    if all(_is_among(each, told) for each in strides):
        return False
    if name in read or _may_be_told(launch, batch, strides, [*_offset_numbers(launch, name, accesses()).values()]):
        _refuse(launch, name, "the kernel's arguments do not show whether it is given their strides")
    return True


def _plan_strides_of_loop(
    launch: Launch, batches: Mapping[str, Batch], accesses: Callable[[], Accesses]
) -> tuple[list[str], dict[str, tuple[str, int]]]:
    """The operands that are passed with other strides than a loop's, and those numbers. Not descriptors."""
    if not (marked := _marked_numbers(launch)):
        return [], {}
    told = {name: _told_strides(launch, name, accesses()) for name in batches if is_accessed(launch, name, accesses())}
    names = [name for name in told if told[name] and name not in launch.descriptors]  # those specialize nothing
    names = [name for name in names if batches[name].is_allocated_interleaved]
    strides = {}
    for key, number in marked.items():
        users = [name for name in told if key in told[name]]
        if users and set(users).isdisjoint(names):
            continue
        places = [(name, dim) for name in users or names for dim in _dims_with_stride(batches[name], number)]
        in_loop = [_stride_in_loop(batches[name], dim) for name, dim in places]
        if users and not (set(users) <= set(names) and all(_is_among(each, in_loop[:1]) for each in in_loop)):
            return [], {}  # one number serves tensors whose strides differ in a loop, so only this layout fits it
        if places:
            strides[key] = places[0]
    can_copy = not any(_why_no_copy(launch, name, batches, names, accesses()) for name in names)
    return (names, strides) if can_copy or depends_on_alignment(accesses()) else ([], {})


def _why_no_copy(
    launch: Launch, name: str, batches: Mapping[str, Batch], copied: list[str], accesses: Accesses
) -> str | None:
    tensor = batches[name].tensor
    if launch.description.untracked or name in accesses.operands(Access.INDEX):
        return "the kernel loads addresses or offsets"
    if not (is_non_overlapping_and_dense_or_false(tensor) and owns_storage(mb_unwrap_functional_tensor(tensor))):
        return "it is a view, for which no copy can stand in"
    sharers = [each for each in batches if batches[each].shares_storage(batches[name])]
    if _same_tensors(name, batches, copied) != sharers and not set(sharers).isdisjoint(launch.description.writes):
        return "it shares memory with another operand"
    return None


def _same_tensors(name: str, batches: Mapping[str, Batch], among: list[str]) -> list[str]:
    sharers = (each for each in among if batches[each].shares_storage(batches[name]))
    return [each for each in sharers if batches[each].is_same(batches[name])]


def _marked_numbers(launch: Launch) -> dict[str, Any]:
    read, tensors = launch.description.strides_read, launch.description.tensors
    return {key: each for key, each in launch.operands.items() if key in read and key not in tensors}


def _told_strides(launch: Launch, name: str, accesses: Accesses) -> dict[str, Any]:
    """Not numbers that only happen to equal a stride."""
    passed = _offset_numbers(launch, name, accesses)
    return {key: each for key, each in passed.items() if key in launch.description.strides_read}


def _dims_with_stride(batch: Batch, stride: Any) -> list[int]:
    return [dim for dim in batch.stretched_dims if _is_among(stride, [batch.tensor.stride(dim)])]


def _stride_in_loop(batch: Batch, dim: int) -> Any:
    order = _order(batch, batch.allocated)
    return math.prod(batch.tensor.shape[each] for each in order[order.index(dim) + 1 :])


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


def _order(batch: Batch, outer: tuple[int, ...]) -> list[int]:
    """The dimensions of a copy, outermost first. All but `outer` keep their order in memory."""
    inner = (dim for dim in range(batch.tensor.dim()) if dim not in outer)
    return [*outer, *sorted(inner, key=lambda dim: -hint(batch.tensor.stride(dim)))]


def _separated(batch: Batch, as_in_loop: bool) -> Batch:
    """A dense copy with the batch outermost. In a loop, the slices of an input would stay interleaved."""
    outer = batch.allocated if as_in_loop else tuple(dim for dim in batch.dims if dim is not None)
    order = _order(batch, outer)
    copy = batch.tensor.detach().permute(order).clone(memory_format=torch.contiguous_format)
    return Batch(copy.permute([order.index(dim) for dim in range(len(order))]), batch.dims, outer)


def _refuse_other_stride(launch: Launch, name: str, verb: str) -> NoReturn:
    cause = f"`{name}` of `{launch.description.kernel.short_name}` {verb} the stride of another tensor"
    raise BatchLayoutError(explained(f"{cause}, whose examples `vmap` has interleaved in memory.", REMEDY))


def _refuse(launch: Launch, name: str, reason: str) -> NoReturn:
    kernel = launch.description.kernel.short_name
    cause = f"`vmap` has interleaved the examples of `{name}` of `{kernel}` in memory, and {reason}."
    raise BatchLayoutError(explained(cause, REMEDY))
