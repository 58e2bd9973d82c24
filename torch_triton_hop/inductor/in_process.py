"""Keeps a graph out of Inductor's compile subprocess, which has neither the plugin nor the user's kernels."""

from collections.abc import Callable
from typing import Any

from ..compat.compile_notes import compile_notes
from ..ops.graph_utils import uses_plugin_ops
from ..ops.hop import COMPILING_LAUNCHES, LAUNCH_MAY_FOLLOW


def patch_serialize_compile(original_serialize: Callable[..., Any]) -> Callable[..., Any]:
    """Every mode compiles in this process what it cannot serialize."""

    def serialize_compile(mode: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
        # A graph without our ops needs our passes too, if a launch elsewhere sees its memory.
        is_near_launch = compile_notes().has_launches or COMPILING_LAUNCHES.get() or LAUNCH_MAY_FOLLOW.get()
        return None if is_near_launch or uses_plugin_ops(gm) else original_serialize(mode, gm, *args, **kwargs)

    return serialize_compile
