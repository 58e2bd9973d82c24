"""Views that an `autograd.Function` has made, as it does when it works in place and returns its input.

AOTAutograd makes a graph's output again from its base, if that is an input or lies behind another output too. The
gradient then goes straight to the base, past the Function's backward.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._dynamo.guards import install_guard
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node


def patch_backend_for_views(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        # Compiled autograd hands over a wrapper of its graph, whose outputs are gradients.
        if not isinstance(module, GraphModule) or not (exposed := _exposed_outputs(module, inputs)):
            return original_call(backend, module, inputs, **kwargs)
        outputs = list(module.graph.output_node().args[0])
        # Each gets a rank of its own. Inductor would return one tensor for two equal views, and join their gradients.
        highest = max(fake.ndim for fake in map(_differentiable, outputs) if fake is not None)
        added = {node: _hide(node, rank) for rank, node in enumerate(exposed, highest + 1)}
        module.recompile()
        compiled = original_call(backend, module, inputs, **kwargs)
        dims = [added.get(each) for each in outputs]
        return lambda *args: [
            result.squeeze(ones) if ones else result for result, ones in zip(compiled(*args), dims, strict=True)
        ]

    return compile_graph


def _exposed_outputs(module: GraphModule, inputs: Sequence[Any]) -> list[Node]:
    sharing: dict[int, dict[Node, torch.Tensor]] = {}
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if (fake := _differentiable(node)) is not None:
            sharing.setdefault(_storage_address(fake), {})[node] = given
    return [
        node
        for node in module.graph.output_node().all_input_nodes
        if node.op != "placeholder" and (fake := _differentiable(node)) is not None and fake._is_view()
        if _is_behind_function(fake) or _may_be_confused(sharing.get(_storage_address(fake), {}))
    ]


def _differentiable(node: Any) -> FakeTensor | None:
    fake: Any = node.meta.get("example_value") if isinstance(node, Node) else None
    return fake if type(fake) is FakeTensor and fake.requires_grad and torch._C._has_storage(fake) else None


def _may_be_confused(inputs: dict[Node, torch.Tensor]) -> bool:
    """Of the inputs that share memory AOTAutograd takes any for the base, though an earlier Function parts them.

    An answer of False is guarded.
    """
    bases = {id(each._base if each._is_view() else each) for each in inputs.values()}
    if len(bases) > 1 or any(map(_is_behind_function, inputs.values())):
        return True
    for node in inputs:
        if (source := getattr(node.meta.get("grapharg"), "source", None)) is not None:
            install_guard(source.make_guard(NO_FUNCTION_VIEW))
    return False


def NO_FUNCTION_VIEW(builder: Any, guard: Any) -> None:
    summary = f"{guard.name} is no view that an autograd.Function has made"
    builder.get_guard_manager(guard).add_lambda_guard(lambda given: not _is_behind_function(given), [summary], None)


def _is_behind_function(view: torch.Tensor) -> bool:
    """Whether its gradient must not reach its base through PyTorch's own view ops alone."""
    if (base := view._base) is None or not base.requires_grad:
        return False
    try:
        node, number = view.grad_fn, view.output_nr
    except RuntimeError:  # autograd will not make this view again after a write to the base
        return True
    if node is None:  # as after `mark_non_differentiable`
        return isinstance(base.grad_fn, BackwardCFunction)
    while node is not None and (node, number) != (base.grad_fn, base.output_nr):
        if isinstance(node, BackwardCFunction):
            return True
        node, number = next(iter(node.next_functions), (None, 0))
    return False


def _hide(node: Node, rank: int) -> tuple[int, ...]:
    """Returns the dimensions that it adds. `_unsafe_view` copies nothing, but is no view to autograd."""
    graph, output, fake = node.graph, node.graph.output_node(), node.meta["example_value"]
    with graph.inserting_before(output):
        padded = graph.call_function(operator.getitem, (node, (None,) * (rank - fake.ndim)))
        size = graph.call_method("size", (padded,))
        output.replace_input_with(node, graph.call_function(torch.ops.aten._unsafe_view.default, (padded, size)))
    return tuple(range(rank - fake.ndim))
