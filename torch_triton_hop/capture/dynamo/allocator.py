"""`triton.set_allocator` inside the compiled code.

The allocator is often a closure that exists only as a tracker, so the launches after the call get their scratch
memory from torch. The call itself is made once the graph has run, for the sake of the code that follows.
"""

from typing import Any

import triton
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, VariableTracker

from ...compat.dynamo import reconstruct_call
from .tracer import DynamoTracer


class _DeferredCall(VariableTracker):
    """Dynamo replays only assignments, so this is a value that makes the call when it is rebuilt."""

    def __init__(self, allocator: VariableTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.allocator = allocator

    def reconstruct(self, codegen: Any) -> None:
        reconstruct_call(codegen, triton.set_allocator, self.allocator)


class _Holder:
    pass


HOLDER = _Holder()  # code that was saved finds it by an import


def trace_set_allocator(tx: Any, allocator: VariableTracker) -> VariableTracker:
    tx.output.triton_hop_sets_allocator = True
    if _runs_with_graph(tx.output.current_tracer):
        holder = VariableTracker.build(tx, HOLDER, AttrSource(tx.import_source(__name__), "HOLDER"))
        DynamoTracer(tx).assign(holder.realize(), "result", _DeferredCall(allocator))
    return ConstantVariable.create(None)


def _runs_with_graph(tracer: Any) -> bool:
    """True of the forward of an autograd.Function, which may have side effects. A backward or a branch may not."""
    return tracer.parent is None or (tracer.allow_side_effects_in_hop and _runs_with_graph(tracer.parent))
