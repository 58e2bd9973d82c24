"""`triton.set_allocator` inside the compiled code.

The allocator is often a closure that exists only as a tracker, so the launches after the call get their scratch
memory from torch. The call itself is made once the graph has run, for the sake of the code that follows.
"""

from typing import Any

import triton
from torch._dynamo.variables import ConstantVariable, VariableTracker

from ..compat.dynamo import reconstruct_call
from .reading import DynamoTracer


class _DeferredCall(VariableTracker):
    """Dynamo replays only assignments, so this is a value that makes the call when it is rebuilt."""

    def __init__(self, allocator: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.allocator = allocator

    def reconstruct(self, codegen: Any) -> None:
        reconstruct_call(codegen, triton.set_allocator, self.allocator)


class _Holder:
    pass


def trace_set_allocator(tx: Any, allocator: VariableTracker) -> VariableTracker:
    tx.output.triton_hop_sets_allocator = True
    if tx.output.current_tracer is tx.output.root_tracer:  # a subgraph, as of an autograd.Function, has no effects
        tracer = DynamoTracer(tx)
        tracer.assign(tracer.constant(_Holder()), "result", _DeferredCall(allocator))
    return ConstantVariable.create(None)
