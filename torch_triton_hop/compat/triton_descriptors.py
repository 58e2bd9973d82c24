"""The kinds of host-side TMA descriptor that this Triton has."""

from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

DESCRIPTOR_TYPES = {"": TensorDescriptor, "gluon": hopper.TensorDescriptor}
if hasattr(hopper, "TensorDescriptorIm2Col"):  # not in 3.6
    DESCRIPTOR_TYPES["gluon_im2col"] = hopper.TensorDescriptorIm2Col


def descriptor_kind(cls: type) -> str | None:
    return next((kind for kind, known in DESCRIPTOR_TYPES.items() if issubclass(cls, known)), None)
