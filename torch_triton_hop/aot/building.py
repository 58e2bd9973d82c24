"""Readies a graph's launches for a package, at the step where AOTInductor functionalizes the graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch._guards import detect_fake_mode
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from ..capture.values import SYMBOLIC
from ..description.launch import Launch
from ..errors import UnsupportedModeError, explained
from ..inductor.package.writing import gpu_for
from ..ops.addresses import address_table
from ..ops.definitions import CONFIGURING, functional, read_launch
from ..ops.launch_nodes import all_nodes, holds_launches
from .loading import restore_guards
from .tuning import Choices


def preparing_launches(original_export: Callable[..., Any]) -> Callable[..., Any]:
    def aot_export_module(model: Any, inputs: Sequence[Any], **options: Any) -> Any:
        if isinstance(model, GraphModule) and holds_launches(model):
            _check_inputs(model)
        with contextlib.ExitStack() as stack:
            # Export has frozen it, and so it would drop the guards of a triton_op's body, a hook or pruning.
            if (shape_env := getattr(detect_fake_mode(inputs), "shape_env", None)) is not None:
                stack.callback(setattr, shape_env, "frozen", shape_env.frozen)
                shape_env.frozen = False
                restore_guards(shape_env)
            module, signature = original_export(model, inputs, **options)
            launches = [
                read_launch(node.args[0], node.kwargs) for node in all_nodes(module) if node.target is functional
            ]
            if launches and isinstance(model, GraphModule):  # those in a triton_op show only now
                _check_inputs(model)
            _check_graph(module, launches)
            if all(launch.description.tuning is None for launch in launches):
                return module, signature
            state = dict(
                (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
            )
            examples = [*(state[name] for name in (*signature.parameters, *signature.buffers)), *V.real_inputs]
            stack.callback(CONFIGURING.reset, CONFIGURING.set(Choices.tuned_on(module, examples).configure))
            return original_export(model, inputs, **options)

    return aot_export_module


def _check_inputs(model: GraphModule) -> None:
    """AOTInductor would pass None for a number, which a kernel may well accept."""
    for node in model.graph.find_nodes(op="placeholder"):
        if node.users and isinstance(node.meta.get("val"), SYMBOLIC):
            cause = f"The input `{node.name}` is a dynamic number, and a package takes only tensors."
            raise UnsupportedModeError(explained(cause, "Pass a tensor, and call `.item()` on it."))


def _check_graph(module: GraphModule, launches: list[Launch]) -> None:
    """From inside Inductor, these errors would come wrapped."""
    if any(node.target is address_table for node in all_nodes(module)):
        cause = "A table of `data_ptr()`s cannot be part of a package, which is free to move and reuse memory."
        raise UnsupportedModeError(explained(cause, "Use torch.compile, or pass one tensor and offsets into it."))
    for launch in launches:
        gpu_for(launch, {launch.operands[name].meta["val"].device for name in launch.description.tensors})
