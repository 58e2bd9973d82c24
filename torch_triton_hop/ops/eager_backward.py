"""`triton_hop::eager_backward`: the Python backward of an autograd.Function, run as it is by a compiled backward.

It may write every tensor that it is given, so those are kept in place. A result may be a saved tensor itself.
"""

import contextlib
import dataclasses
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..compat.private import (
    DispatchKey,
    SetExcludeDispatchKeyGuard,
    current_autograd_node,
    keeps_graph,
    storage_address,
)
from ..errors import UnsafeGradientError, explained


class Operands(NamedTuple):
    tensors: Sequence[torch.Tensor]
    numbers: Sequence[Any]
    copies: list[Any]  # the lists and dicts that were made of them, in the place of the forward's own
    held: list[torch.Tensor]  # those made of them that stand for a tensor that others hold too
    made: dict[Any, Any]  # by its builder

    def fingerprint(self) -> list[list[int]]:
        return [list(map(id, each.values() if isinstance(each, dict) else each)) for each in self.copies]


Builder = Callable[[Operands], Any]


class Gradient(NamedTuple):
    """What the graph expects for one argument of `apply`."""

    position: int
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # of the dimensions in memory, outermost first

    def allocate(self, shape: Sequence[Any], device: Any = None) -> torch.Tensor:
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=device or self.device)


@dataclasses.dataclass(frozen=True)
class Backward:
    function: Callable[..., Any]
    line: str
    attributes: Builder  # of `ctx`
    incoming: Builder
    outgoing: Sequence[Gradient]
    absent: Sequence[int]  # positions that require grad, and for which its source shows None

    def register(self) -> str:
        """The key has all that generated code depends on, since the graph caches see nothing else."""
        key = f"{self.function.__qualname__} {len(_BACKWARDS)} {[tuple(each) for each in self.outgoing]}"
        _BACKWARDS[key] = self
        return key

    def shapes(self, sizes: Sequence[Any]) -> list[tuple[Gradient, list[Any]]]:
        remaining = iter(sizes)
        return [(each, list(itertools.islice(remaining, len(each.order)))) for each in self.outgoing]

    def error(self, what: str) -> UnsafeGradientError:
        cause = f"The backward of an autograd.Function depends on data or `random`, so it runs in eager. It {what}."
        return UnsafeGradientError(explained(cause, "Put `apply` under `torch.compiler.disable`.", self.line))


_BACKWARDS: dict[str, Backward] = {}


def _run(key: str, tensors: list[torch.Tensor], numbers: list[Any], sizes: list[int]) -> list[torch.Tensor]:
    backward, held = _BACKWARDS[key], list[torch.Tensor]()
    with _as_in_eager():
        results, originals = _call(key, Operands(tensors, numbers, [], held, {}))
        # Autograd may make a result the `.grad` of a leaf, and add to it. So it must not be what others still use.
        in_use = [*(tensors if keeps_graph() else ()), *(each() for each in originals)]
        shared = {storage_address(each) for each in in_use if each is not None}
        return [_conform(result, *each, shared) for result, each in zip(results, backward.shapes(sizes), strict=True)]


def _call(key: str, operands: Operands) -> tuple[list[torch.Tensor], list[weakref.ref[torch.Tensor]]]:
    """Aliases of the results, and weak references to the results and the incoming gradients."""
    backward = _BACKWARDS[key]
    incoming, attributes = backward.incoming(operands), backward.attributes(operands)
    before = operands.fingerprint()
    with _context(key, attributes) as ctx:
        returned = backward.function(ctx, *incoming)
    if operands.fingerprint() != before:
        raise backward.error("changes an object in `ctx` that the compiled code has made, of which it has a copy")
    aliases = (each for each in operands.held if id(each) not in map(id, operands.tensors))
    if any(vars(each) or (each.is_leaf and each.grad is not None) for each in aliases):
        raise backward.error("sets `.grad` or another attribute of a tensor in `ctx`, of which it has an alias")
    checked = _checked(backward, returned, len(ctx.needs_input_grad))
    results = [checked[each.position] for each in backward.outgoing]
    originals = [weakref.ref(each) for each in (*results, *incoming) if each is not None]
    return [each.detach() for each in results], originals


@contextlib.contextmanager
def _as_in_eager() -> Iterator[None]:
    """An op runs below autograd, but a backward may turn gradients on."""
    with (
        SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def _context(key: str, attributes: dict[str, Any]) -> Iterator[Any]:
    """A `ctx`. In a graph that is retained, the next backward finds what this one has set."""
    node = current_autograd_node()
    ctx = (None if node is None else node.metadata.pop(key, None)) or types.SimpleNamespace(**attributes)
    ctx.saved_tensors = attributes["saved_tensors"]
    yield ctx
    if keeps_graph() and node is not None:
        del ctx.saved_tensors
        node.metadata[key] = ctx
    elif keeps_graph() and list(map(id, vars(ctx).values())) != list(map(id, attributes.values())):
        raise _BACKWARDS[key].error("changes `ctx`, which compiled autograd cannot keep for a second backward")


def _checked(backward: Backward, returned: Any, count: int) -> Sequence[Any]:
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) < count or any(each is not None for each in results[count:]):
        raise backward.error(f"returns {len(results)} gradients for {count} arguments")
    if any(results[position] is not None for position in backward.absent):
        raise backward.error("returns a gradient where its source shows None")
    if any(results[each.position] is None for each in backward.outgoing):
        raise backward.error("returns None for an argument that requires grad, where the graph counts on a gradient")
    return results


def _conform(result: torch.Tensor, gradient: Gradient, shape: list[int], shared: set[int]) -> torch.Tensor:
    """Converts a result as autograd does. Copies it if it is shared, or is not laid out as the graph expects."""
    result = result.sum_to_size(shape).to(gradient.device, gradient.dtype)
    if (
        result.storage_offset()
        or storage_address(result) in shared
        or not result.permute(gradient.order).is_contiguous()
    ):
        return gradient.allocate(shape).copy_(result)
    shared.add(storage_address(result))
    return result.as_strided(shape, gradient.allocate(shape, "meta").stride()).detach()


def _fake(key: str, tensors: Any, numbers: Any, sizes: list[Any]) -> list[torch.Tensor]:
    return [each.allocate(shape) for each, shape in _BACKWARDS[key].shapes(sizes)]


_LIBRARY = torch.library.Library("triton_hop", "FRAGMENT")
_LIBRARY.define("eager_backward(str key, Tensor(a!)[] tensors, Scalar[] numbers, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("eager_backward", _run, "CompositeExplicitAutograd")
torch.library.register_fake("triton_hop::eager_backward", _fake, lib=_LIBRARY)
eager_backward = torch.fx.node.has_side_effect(torch.ops.triton_hop.eager_backward.default)
