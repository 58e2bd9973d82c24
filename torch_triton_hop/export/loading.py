"""Gives a loaded program back what its export assumed of sizes, so that a package built from it can check that."""

import copy
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from ..compat.private import detect_fake_mode

_LOADED = "triton_hop_loaded_program"


def patch_deserialize(original_deserialize: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    """Keeps a loaded program for `restore_guards`. Its guards are Python, which loading alone should not run."""

    def deserialize(*args: Any, **kwargs: Any) -> ExportedProgram:
        program = original_deserialize(*args, **kwargs)
        if program._guards_code:  # its launches may be inside triton_ops, and show only later
            mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
            if getattr(mode, "shape_env", None) is not None:
                setattr(mode.shape_env, _LOADED, copy.copy(program))
        return program

    return deserialize


def restore_guards(shape_env: Any) -> None:
    """Adds the guards of the program that was loaded into this shape environment, if one was."""
    if (program := getattr(shape_env, "__dict__", {}).pop(_LOADED, None)) is None:
        return
    # Those on the tensor behind an example that was a view say nothing of a package's inputs.
    program._guards_code = [
        code for code in program._guards_code if "._base" not in code and "storage_offset" not in code
    ]
    module = program.module()
    for check in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module._guards_fn(*(node.meta["val"] for node in check.args))  # on symbolic sizes, each becomes a guard
