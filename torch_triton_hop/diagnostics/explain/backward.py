"""Runs the backward pass of one call, and of nothing that the caller computed before it."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree


def run_backward(results: Any, first_node: int, arguments: Any) -> list[str]:
    """Runs it for the results that require gradients, and returns notes for the report.

    `first_node` is the number that autograd gave the call's first node.
    """
    outputs = [each for each in _tensors(results) if _is_new(each.grad_fn, first_node)]
    if not (edges := _edges_to_older_nodes([each.grad_fn for each in outputs], first_node)):
        return []
    try:
        with _preserve_gradients(each for each in _tensors(arguments) if each.retains_grad):
            torch.autograd.grad(outputs, edges, list(map(torch.ones_like, outputs)), allow_unused=True)
    except Exception as error:  # the caller may never want these gradients
        cause = str(error).strip().partition("\n")[0]
        return [f"The backward pass stopped, so launches may be missing. {type(error).__name__}: {cause}"]
    return []


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])


def _is_new(node: Any, first_node: int) -> bool:
    """Whether the call made this node. That of a leaf has the largest number, whenever it was made."""
    return node is not None and not hasattr(node, "variable") and node._sequence_nr() >= first_node


def _edges_to_older_nodes(roots: list[Any], first_node: int) -> list[Any]:
    """The edges at which the gradient leaves the call's own nodes.

    Left out are those that an older node leads to as well: autograd would run that node, and free what it has saved.
    """
    new = _reachable(roots, lambda node: _is_new(node, first_node))
    edges = {edge: None for node in new for edge in node.next_functions if edge[0] is not None and edge[0] not in new}
    behind = _reachable([earlier for node, _ in edges for earlier, _ in node.next_functions], lambda node: True)
    return [torch.autograd.graph.GradientEdge(*edge) for edge in edges if edge[0] not in behind]


def _reachable(roots: list[Any], admits: Any) -> dict[Any, None]:
    found: dict[Any, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in found and admits(node):
            found[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return found


@contextlib.contextmanager
def _preserve_gradients(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Restores the tensors' `.grad`, which even `torch.autograd.grad` fills after `retain_grad()`."""
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        yield
