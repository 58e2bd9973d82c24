"""`triton_hop::assert_address`: checks what an exported graph, which has no guards, has assumed of an address."""

import torch

from ..errors import InputMismatchError, explained

# Of every allocation, in bytes. CUDA's caching allocator gives 512, and cudaMalloc 256.
_ALIGNMENT = {"cuda": 256}
_LEAST_ALIGNMENT = 64

BROKEN_ASSUMPTION = explained(
    "The traced code looked at a tensor's address, and this call would have given it another answer.",
    "Pass tensors that are aligned like the example inputs and do not overlap, such as clones.",
)


def allocation_alignment(device: torch.device) -> int:
    return _ALIGNMENT.get(device.type, _LEAST_ALIGNMENT)


@torch.library.custom_op("triton_hop::assert_address", mutates_args=())
def _assert_address(tensor: torch.Tensor, other: torch.Tensor | None, offset: int, modulus: int) -> None:
    """The address plus `offset` is not `other`'s; with no `other`, it is a multiple of `modulus`."""
    address = tensor.data_ptr() + offset
    if tensor.numel() and (address % modulus if other is None else address == other.data_ptr()):
        raise InputMismatchError(BROKEN_ASSUMPTION)


_assert_address.register_fake(lambda tensor, other, offset, modulus: None)
assert_address = torch.fx.node.has_side_effect(torch.ops.triton_hop.assert_address.default)
