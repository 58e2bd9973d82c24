"""Lowers the ops that stand for memory (ops/in_place/operators.py). Only `store` and `call` generate code."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ..ops.address_table import address_table
from ..ops.eager_backward import eager_backward
from ..ops.in_place.operators import borrow, call, claim, fence, finish, load, op_named, store
from ..ops.in_place.partitioning import IS_READ_AGAIN
from ..ops.in_place.schemas import written_by
from .fx_wrapper import CallLine
from .ordered_ir import Chain, OrderedKernel
from .reinplace.liveness import later_users, memory_of, realize_readers_of, sharers_of
from .reinplace.report import note_copy
from .strides import with_strides

lowering.make_fallback(address_table, warn=False)


class Fence(OrderedKernel):
    """To the scheduler it mutates the refs, which is what orders their readers around it."""

    def __init__(
        self, device: torch.device, refs: Sequence[ir.IRNode], writes: bool, reads: Sequence[ir.IRNode] = ()
    ) -> None:
        tensors = [self.unwrap_storage_for_input(each) for each in (*refs, *reads)]
        super().__init__(None, ir.NoneLayout(device=device), tensors)
        self.writes = writes
        self.register(refs, is_ordered=True)

    def codegen(self, wrapper: Any) -> None:
        pass


class Finish(Fence):
    def codegen(self, wrapper: Any) -> None:
        if V.graph.fx_wrapper and self.inputs:  # an FX graph frees each tensor after its last use
            wrapper.writeline(CallLine(finish, [list(self.inputs)]))
        self._unmark_inputs()

    def _unmark_inputs(self) -> None:
        """An input that is only kept in order may still be copied into a CUDA graph, so it is not a mutated one."""
        writers = (each for each in V.graph.operations if getattr(each, "writes", True))
        written = {name for each in writers for output in each.get_outputs() for name in output.get_mutation_names()}
        positions = {name: index for index, name in enumerate(V.graph.graph_inputs)}
        for name in [each for each in V.graph.mutated_inputs if each not in written]:
            V.graph.mutated_inputs.discard(name)
            V.graph.mutated_input_idxs.remove(positions[name])


class Call(ir.FallbackKernel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Last of all it refuses to track what a built-in op such as `_foreach_add_` writes. The fences do that.
        with contextlib.suppress(NotImplementedError):
            super().__init__(*args, **kwargs)

    def has_side_effects(self) -> bool:
        return True


def _register(op: Any) -> Any:
    return lowering.register_lowering(op, type_promotion_kind=None)


@_register(load)
def _lower_load(ref: ir.TensorBox, after: None = None) -> ir.TensorBox:
    Chain.of_graph().loaded |= memory_of(ref)
    return ref


@_register(borrow)
def _lower_borrow(view: ir.TensorBox, after: None = None) -> ir.TensorBox:
    """As a view. Inductor mutates a whole buffer by pointing its box at another."""
    Chain.of_graph().loaded |= memory_of(view)
    if isinstance(view.data, ir.BaseView):
        return view
    storage, layout = ir.as_storage_and_layout(view)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout.as_fixed()))


@_register(store)
def _lower_store(view: ir.TensorBox, value: ir.TensorBox, after: None = None) -> None:
    if not _is_result_in_place(V.graph.current_node.args[1]):
        lowering.copy_(_lower_borrow(view), value)


def _is_result_in_place(value: Node) -> bool:
    """Whether Inductor has had the op write the borrowed view itself."""
    while value.target is not borrow and getattr(getattr(value.target, "_schema", None), "is_mutable", False):
        value = value.args[0]
    return value.target is borrow and value.args[0] is V.graph.current_node.args[0]


@_register(call)
def _lower_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    node, op = V.graph.current_node, op_named(name)
    operands, structure = pytree.tree_flatten((args, kwargs))
    pairs = zip(operands, pytree.tree_leaves((node.args[1:], node.kwargs)), strict=True)
    placed = structure.unflatten([_with_traced_strides(*pair) for pair in pairs])
    result = Call.create(op, *placed[0], **placed[1])
    if op is eager_backward:  # a result may be an operand
        V.graph.never_reuse_buffers.update(sorted(memory_of([placed, result])))
        V.graph.disable_cudagraphs_reason = "the backward of an autograd.Function depends on data"
    for view, given in zip(written_by(op, args, kwargs), written_by(op, *placed), strict=True):
        if memory_of(given) != memory_of(view):  # Inductor has not found the view's strides
            lowering.copy_(view, given)
    return pytree.tree_map_only(ir.IRNode, ir.TensorBox.create, result) if op._schema.returns else None


def _with_traced_strides(operand: Any, node: Any) -> Any:
    return with_strides(operand, node.meta["val"].stride()) if isinstance(operand, ir.TensorBox) else operand


@_register(fence)
def _lower_fence(refs: list[ir.TensorBox], writes: bool, needs: Sequence[Any] = (), after: None = None) -> None:
    refs = [each for each in refs if ir.is_storage_and_layout(each)]  # a tiny constant is inlined
    before_write(refs, is_written=writes)
    if needs:
        _chain_enclosed_calls()
    for device in dict.fromkeys(each.get_device() for each in refs):  # each may be in another CUDA graph partition
        Fence(device, [each for each in refs if each.get_device() == device], writes)
    Chain.of_graph().end = len(V.graph.operations)


def _chain_enclosed_calls() -> None:
    """Chains the calls of subgraphs and streams since the last fence. Inductor would move them, or remove them."""
    chain = Chain.of_graph()
    for operation in V.graph.operations[chain.end :]:
        if runs_subgraph(operation) or (isinstance(operation, ir.FallbackKernel) and operation.has_side_effects()):
            operation.has_side_effects = lambda: True
            chain.append(operation)


def runs_subgraph(operation: ir.Operation) -> bool:
    return any(isinstance(each, ir.Subgraph) for each in pytree.tree_leaves(list(vars(operation).values())))


@_register(finish)
def _lower_finish(refs: list[ir.TensorBox], after: None = None) -> None:
    if refs:
        graph = V.graph
        while getattr(graph, "parent", None) is not None:
            graph = graph.parent
        graph.disable_cudagraphs_reason = "a Triton launch follows the addresses of the graph's own tensors"
    if (last := Chain.of_graph().last) is not None:
        Finish(last.get_device(), [], False, [each for each in refs if ir.is_storage_and_layout(each)])


def before_write(refs: Sequence[ir.TensorBox], is_written: bool = True) -> None:
    """Computes now all that still needs the refs' values, and copies a load that is itself used later.

    The traced graph has no such load. Inductor makes one when it folds a copy, or moves a read by fusing it.
    """
    chain = Chain.of_graph()
    if not (memory := memory_of(refs) & chain.loaded):
        return
    if is_written:
        chain.loaded -= memory
    realize_readers_of(refs)
    for node in sharers_of(memory):
        if isinstance(value := V.graph.env[node], ir.TensorBox) and (loaded := _load_behind(node)) is not None:
            is_read_again = loaded.meta.get(IS_READ_AGAIN) or not is_written  # by the backward, if it is saved
            if any(user.op != "output" or not is_read_again for user in later_users(node)):
                V.graph.env[node] = with_strides(lowering.clone(value), node.meta["val"].stride())
                note_copy(value, "it is overwritten in place, and its old value is used afterwards")


def _load_behind(view: Node) -> Node | None:
    """None for the ref itself and its own views, which are addresses."""
    while view.target not in (load, claim, borrow) and view.all_input_nodes:
        view = view.all_input_nodes[0]
    return view if view.target is load else None
