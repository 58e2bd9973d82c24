"""Readies a graph's launches for a package, at the step where AOTInductor functionalizes the graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.private import V, detect_fake_mode
from ..description.launch import Launch
from ..errors import UnsupportedModeError, explained
from ..inductor.aoti.binaries import cannot_package
from ..inductor.aoti.codegen import gpu_for
from ..inductor.launch_ir import computed_constexprs
from ..ops.address_table import address_table
from ..ops.graph_utils import all_nodes, holds_launches
from ..ops.hints import SYMBOLIC
from ..ops.hop import CONFIGURING, functional, in_place, read_launch, setting
from .loading import restore_guards
from .shared_buffers import merge_overlapping_buffers
from .tuning import Choices


def patch_aot_export_module(original_export: Callable[..., Any]) -> Callable[..., Any]:
    def aot_export_module(model: Any, inputs: Sequence[Any], **options: Any) -> Any:
        is_package = not torch._inductor.config.fx_wrapper  # an FX graph runs in Python, and can hold any launch
        has_launches = isinstance(model, GraphModule) and holds_launches(model)
        if has_launches and is_package:
            _check_inputs(model)
        shape_env = getattr(detect_fake_mode(inputs), "shape_env", None)
        merged = merge_overlapping_buffers(model) if has_launches else contextlib.nullcontext()
        with _recording_guards(shape_env), merged:
            module, signature = original_export(model, inputs, **options)
            nodes = (node for node in all_nodes(module) if node.target in (functional, in_place))
            launches = [read_launch(node.args[0], node.kwargs) for node in nodes]
            if launches:
                restore_guards(shape_env)
            if not is_package:
                return module, signature
            if launches and isinstance(model, GraphModule):  # those in a triton_op show only now
                _check_inputs(model)
            _check_graph(module, launches)
            if all(launch.description.tuning is None for launch in launches):
                return module, signature
            choices = Choices.tuned_on(module, _real_inputs(model, signature))
            with setting(CONFIGURING, choices.configure):
                return original_export(model, inputs, **options)

    return aot_export_module


@contextlib.contextmanager
def _recording_guards(shape_env: Any) -> Iterator[None]:
    """Export has frozen the shape environment, which would drop the guards of a triton_op's body, a hook or pruning."""
    with contextlib.ExitStack() as stack:
        if shape_env is not None:
            stack.callback(setattr, shape_env, "frozen", shape_env.frozen)
            shape_env.frozen = False
        yield


def _real_inputs(model: Any, signature: Any) -> list[Any]:
    """What the functional graph takes: the model's parameters and buffers, and then the example inputs."""
    state = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return [*(state[name] for name in (*signature.parameters, *signature.buffers)), *V.real_inputs]


def _check_inputs(model: GraphModule) -> None:
    """Refuses an input that is a dynamic number. AOTInductor would pass None, which a kernel may well accept."""
    for node in model.graph.find_nodes(op="placeholder"):
        if node.users and isinstance(node.meta.get("val"), SYMBOLIC):
            cause = f"The input `{node.name}` is a dynamic number, and a package takes only tensors."
            raise UnsupportedModeError(explained(cause, "Pass a tensor, and call `.item()` on it."))


def _check_graph(module: GraphModule, launches: list[Launch]) -> None:
    """Refuses what a package cannot hold. Raised from inside Inductor, these errors would come wrapped."""
    if any(node.target is address_table for node in all_nodes(module)):
        cause = "A table of `data_ptr()`s cannot be part of a package, which is free to move and reuse memory."
        raise UnsupportedModeError(explained(cause, "Use torch.compile, or pass one tensor and offsets into it."))
    for launch in launches:
        if launch.description.untracked:
            cause = f"`{launch.description.kernel.short_name}` uses addresses of unknown origin or stores addresses."
            remedy = "Use torch.compile, or pass one tensor and offsets into it."
            raise UnsupportedModeError(explained(cause, remedy, launch.description.kernel.location()))
        for name in computed_constexprs(launch.map(_expression_of)):
            name = name.partition("@")[0]
            why = f"the constexpr `{name}` comes from a tensor, and a package cannot compile a binary for each value"
            raise cannot_package(launch, why, "Pass it as a run-time number, or use a fixed upper bound.")
        gpu_for(launch, {launch.operands[name].meta["val"].device for name in launch.description.tensors})


def _expression_of(value: Any) -> Any:
    example = value.meta["val"] if isinstance(value, Node) else value
    return example.node.expr if isinstance(example, SYMBOLIC) else example
