"""Gives a loaded program back what its export assumed of sizes, so that a package built from it can check that."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from ..ops.definitions import LaunchOperator
from ..ops.launch_nodes import all_nodes


def restoring_guards(original_deserialize: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    def deserialize(*args: Any, **kwargs: Any) -> ExportedProgram:
        program = original_deserialize(*args, **kwargs)
        nodes = all_nodes(program.graph_module)
        if program._guards_code and any(isinstance(node.target, LaunchOperator) for node in nodes):
            module = program.module()
            for check in module.graph.find_nodes(op="call_module", target="_guards_fn"):
                module._guards_fn(*(node.meta["val"] for node in check.args))  # on symbolic sizes, each is a guard
        return program

    return deserialize
