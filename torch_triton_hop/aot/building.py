"""Readies a graph's launches for a package, at the step where AOTInductor functionalizes the graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch._guards import detect_fake_mode
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from ..errors import UnsupportedModeError, explained
from ..inductor.package.writing import gpu_for
from ..ops.addresses import address_table
from ..ops.definitions import CONFIGURING, functional, read_launch
from ..ops.launch_nodes import all_nodes
from .tuning import Choices


def preparing_launches(original_export: Callable[..., Any]) -> Callable[..., Any]:
    def aot_export_module(model: Any, inputs: Sequence[Any], **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # Export has frozen it, and so it would drop the guards of a triton_op's body, a hook or pruning.
            if (shape_env := getattr(detect_fake_mode(inputs), "shape_env", None)) is not None:
                stack.callback(setattr, shape_env, "frozen", shape_env.frozen)
                shape_env.frozen = False
            module, signature = original_export(model, inputs, **options)
            if not any(launch.description.tuning for launch in _checked_launches(module)):
                return module, signature
            state = dict(
                model.named_parameters(remove_duplicate=False), **dict(model.named_buffers(remove_duplicate=False))
            )
            examples = [*(state[name] for name in (*signature.parameters, *signature.buffers)), *V.real_inputs]
            stack.callback(CONFIGURING.reset, CONFIGURING.set(Choices.tuned_on(module, examples).configure))
            return original_export(model, inputs, **options)

    return aot_export_module


def _checked_launches(module: GraphModule) -> list[Any]:
    """Raises for what no package can hold. From inside Inductor, the error would come wrapped."""
    launches = []
    for node in all_nodes(module):
        if node.target is address_table:
            cause = "A table of `data_ptr()`s cannot be part of a package, which is free to move and reuse memory."
            raise UnsupportedModeError(explained(cause, "Use torch.compile, or pass one tensor and offsets into it."))
        if node.target is functional:
            launches.append(launch := read_launch(node.args[0], node.kwargs))
            gpu_for(launch, {launch.operands[name].meta["val"].device for name in launch.description.tensors})
    return launches
