"""Names the user's line in the stacks that PyTorch records, whose frames tell their files but not their modules."""

import functools
import importlib.util
import linecache
import os
import re
from collections.abc import Iterable
from typing import Any

UNKNOWN_LINE = "an unknown line"


def cite(file: str, line: int) -> str:
    return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")


def innermost_users_line(places: Iterable[tuple[str, int]]) -> str:
    """`places` go from the outermost frame to the innermost."""
    own = [place for place in places if not place[0].startswith(_library_folders())]
    return cite(*own[-1]) if own else UNKNOWN_LINE


def line_of_node(node: Any) -> str:
    """For a node of an FX graph."""
    found = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return innermost_users_line((file, int(line)) for file, line in found)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, ("torch", "triton", __package__)))
    return tuple(os.path.dirname(spec.origin or "") + os.sep for spec in specs)
