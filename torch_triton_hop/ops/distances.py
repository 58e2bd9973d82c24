"""`triton_hop::byte_distance`: how far a view starts after the tensor that it is a view of.

Subtracting their storage offsets will not do. A graph reads a symbolic one at run time, and takes a constant one for
granted, though nothing guards where in its storage an input starts.
"""

from typing import Any

import torch


def start_in_bytes(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def fixed_distance(view: torch.Tensor, base: torch.Tensor) -> int | None:
    """The bytes from the start of `base` to that of `view`, or None if that is symbolic."""
    distance = _distance(view, base)
    return None if isinstance(distance, torch.SymInt) and not distance.node.expr.is_number else int(distance)


def _distance(view: torch.Tensor, base: torch.Tensor) -> Any:
    return start_in_bytes(view) - start_in_bytes(base)


_op = torch.library.custom_op(
    "triton_hop::byte_distance", _distance, mutates_args=(), schema="(Tensor view, Tensor base) -> SymInt"
)
_op.register_fake(_distance)
byte_distance = torch.ops.triton_hop.byte_distance.default
