"""What the capture tells the later stages about the graph that is being compiled.

The notes are on PyTorch's tracing context, which a backward graph still has when it is compiled on its first run.
"""

import dataclasses
from collections.abc import Sequence

from torch._guards import Source, TracingContext

COPIES_VIEW = "a Triton launch is given an input that is a part of a larger storage, and whose address is not static"


@dataclasses.dataclass
class CompileNotes:
    has_launches: bool = False
    misaligned: tuple[int, ...] = ()  # the positions of the inputs that Inductor must not replace by aligned copies
    seems_aligned_to_inductor: bool = False  # at least one of those
    # Of the launches' inputs that CUDA graphs copy:
    whole_inputs: Sequence[Source] = ()  # those that fill their storage
    copies_view: bool = False  # one does not
    can_add_guards: bool = True  # False under `aot_compile`, which has built its guards by then


def compile_notes() -> CompileNotes:
    """Outside of a compilation they are blank."""
    context = TracingContext.try_get()
    return CompileNotes() if context is None else vars(context).setdefault("triton_hop_notes", CompileNotes())
