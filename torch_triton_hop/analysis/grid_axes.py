"""Which axes of its grid a kernel can see."""

import re

from .op_effects import ASSEMBLY, OPAQUE
from .ttir import Operation

AXES = frozenset(range(3))

_QUERIES = ("tt.get_program_id", "tt.get_num_programs")
_NAMED_AXIS = re.compile(r"tt\.get_\w+ ([xyz]) :")
_GRID_REGISTERS = re.compile(r"ctaid|cluster|workgroup|ttmp")  # NVIDIA's and AMD's
_VENDORS_MATH = re.compile(r'symbol = "__(nv|ocml|triton_hip)_')


def axes_read(operation: Operation) -> frozenset[int]:
    """Those whose program id or size the operation may read. All of them, if its text does not tell."""
    if operation.name in _QUERIES:
        found = _NAMED_AXIS.search(operation.text)
        return frozenset({"xyz".index(found[1])}) if found else AXES
    if operation.name in ASSEMBLY:
        return AXES if _GRID_REGISTERS.search(operation.assembly) else frozenset()
    return AXES if operation.name in OPAQUE and not _VENDORS_MATH.search(operation.text) else frozenset()
