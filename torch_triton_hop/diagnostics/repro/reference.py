"""The minifier measures accuracy against the graph in float64. A launch in that keeps the dtypes of its trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...description.launch import Description
from ...errors import UnsupportedLaunchError, explained
from ...ops.graph_utils import all_nodes
from ...ops.hop import LaunchOperator, functional, written_bases


def patch_cast_to_fp64(original_cast: Callable[[GraphModule], GraphModule]) -> Callable[[GraphModule], GraphModule]:
    def cast_dtype_args_to_fp64(module: GraphModule) -> GraphModule:
        for node in [each for each in all_nodes(module) if isinstance(each.target, LaunchOperator)]:
            node.args = (node.target.name(), _traced_dtypes(node), *node.args)
            node.target = launch_on_rounded
            node.graph.owning_module.recompile()
        return original_cast(module)

    return cast_dtype_args_to_fp64


def _traced_dtypes(node: Any) -> dict[str, torch.dtype]:
    description = Description.from_text(node.args[0])
    dtypes = {
        name: _dtype_of(node.kwargs["arguments"][name], description.operands[name]) for name in description.tensors
    }
    if description.untracked or None in dtypes.values():
        cause = (
            f"`{description.kernel.short_name}` takes addresses, which cannot lead to float64 copies of its tensors."
        )
        raise UnsupportedLaunchError(explained(cause, "Set `torch._dynamo.config.same_two_models_use_fp64 = False`."))
    return dtypes


def _dtype_of(node: Node, operand: Any) -> Any:
    """The minifier makes inputs of intermediates, and those have no example."""
    example = node.meta.get("val", node.meta.get("example_value"))
    return getattr(torch, getattr(operand, "dtype", ""), None) if example is None else example.dtype


def launch_on_rounded(op_name: str, dtypes: dict[str, torch.dtype], description: str, /, **values: Any) -> Any:
    """Calls the op on copies of the operands' storages in the traced dtypes, and widens what it writes."""
    op, given = getattr(torch.ops.higher_order, op_name), values["arguments"]
    wide = {name: given[name] for name, dtype in dtypes.items() if given[name].dtype is torch.float64 is not dtype}
    copies = {each.untyped_storage(): _whole(each).to(dtypes[name]) for name, each in wide.items()}
    rounded = {
        name: copies[each.untyped_storage()].as_strided(each.shape, each.stride(), each.storage_offset())
        for name, each in wide.items()
    }
    results = op(description, **{**values, "arguments": {**given, **rounded}})
    if op is functional:
        bases = written_bases(description, values)
        return tuple(new.to(given[base.operands[0]].dtype) for new, base in zip(results, bases, strict=True))
    for name in wide.keys() & Description.from_text(description).writes:
        _whole(wide[name]).copy_(copies[wide[name].untyped_storage()])
    return results


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, in a tensor whose changes autograd does not see, as it sees none of a launch."""
    return tensor.data.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
