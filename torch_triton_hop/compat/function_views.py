"""Views that an `autograd.Function` has made, as it does when it works in place and returns its input.

AOTAutograd makes a graph's output again from its base, if that is an input or lies behind another output too. The
gradient then goes straight to the base, past the Function's backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _storage_address
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node

from .dynamo_gaps import HAS_GAPS


def hiding_views(original_call: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(backend: Any, module: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
        # Compiled autograd hands over a wrapper of its graph, whose outputs are gradients.
        if isinstance(module, GraphModule) and (exposed := _exposed_outputs(module, inputs)):
            for node in exposed:
                _hide(node)
            module.recompile()
        return original_call(backend, module, inputs, **kwargs)

    return compile_graph if HAS_GAPS else original_call


def _exposed_outputs(module: GraphModule, inputs: Sequence[Any]) -> list[Node]:
    sharing: dict[int, list[torch.Tensor]] = {}
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if (fake := _differentiable(node)) is not None:
            sharing.setdefault(_storage_address(fake), []).append(given)
    return [
        node
        for node in module.graph.output_node().all_input_nodes
        if node.op != "placeholder" and (fake := _differentiable(node)) is not None and fake._is_view()
        if _is_behind_function(fake) or _may_be_confused(sharing.get(_storage_address(fake), []))
    ]


def _differentiable(node: Node) -> FakeTensor | None:
    fake = node.meta.get("example_value")
    return fake if type(fake) is FakeTensor and fake.requires_grad and torch._C._has_storage(fake) else None


def _may_be_confused(inputs: list[torch.Tensor]) -> bool:
    """Of the inputs that share memory AOTAutograd takes any for the base, though an earlier Function parts them."""
    bases = {id(each._base if each._is_view() else each) for each in inputs}
    return len(bases) > 1 or any(map(_is_behind_function, inputs))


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


def _hide(node: Node) -> None:
    """`_unsafe_view` copies nothing, and autograd does not take its result for a view."""
    graph, output, fake = node.graph, node.graph.output_node(), node.meta["example_value"]
    with graph.inserting_before(output):
        hidden = graph.call_function(torch.ops.aten._unsafe_view.default, (node, graph.call_method("size", (node,))))
    with fake.fake_mode:
        hidden.meta["example_value"] = torch.ops.aten._unsafe_view(fake.detach(), fake.shape)
    output.replace_input_with(node, hidden)
