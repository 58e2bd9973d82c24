"""Decides, while the graph is being lowered, whether a launch may overwrite a tensor.

By then Inductor has done its own re-inplacing, and its IR shows which values truly share a buffer. Fake
tensors do not: `cat` builds its inputs inside its result, and some fallback kernels return views.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._inductor import ir
from torch._inductor.virtualized import V

from ...ops.graph_utils import reads_only_metadata
from .aliases import stores_into
from .input_mutations import write_back_of
from .report import is_backward


def why_not_overwrite(tensor: ir.TensorBox) -> str | None:
    """Why the current node must not overwrite this realized tensor. None if nothing later needs its value."""
    memory, buffer = memory_of(tensor), _underlying(tensor)
    # A part of a larger buffer is what remains of a folded copy, and later views will take it to start at 0.
    if len(memory) != 1 or tensor.get_layout().offset != 0:
        return "Inductor holds it as a part or an alias of another tensor"
    sharers = sharers_of(memory)
    write_backs = {write_back_of(node) for node in sharers} - {None}
    if isinstance(buffer, ir.InputBuffer) and not isinstance(buffer, ir.DonatedBuffer):
        is_lent = any(_overwritten_anyway(write_back, sharers) for write_back in write_backs)
        return None if is_lent else why_input_is_kept()
    reader = min((user for node in sharers for user in later_users(node)), default=None)
    if reader is None:
        return None
    return "the graph returns or saves its old value" if reader.op == "output" else f"`{reader}` reads its old value"


def is_input(tensor: ir.TensorBox) -> bool:
    return isinstance(_underlying(tensor), ir.InputBuffer)


def why_input_is_kept() -> str:
    if is_backward():
        return "it is a saved tensor or an incoming gradient, whose old value others may still need"
    return "its old value is that of an input of the graph, which must keep it"


def _overwritten_anyway(write_back: torch.fx.Node, sharers: list[torch.fx.Node]) -> bool:
    """Whether the write-back will replace an input's value before anything else reads it.

    Otherwise the input's memory is the caller's.
    """
    destination, source = write_back.args[:2]
    if write_back < V.graph.current_node or source in sharers:
        return False
    uses = ((node, user) for node in sharers for user in later_users(node))
    return all(node is destination and stores_into(user, destination) for node, user in uses)


def realize_readers_of(tensors: Any) -> None:
    """Compute now whatever would read the tensors later. Inductor does this only for reads by the same name."""
    memory = memory_of(tensors)
    for node in _Index.of_graph().near(memory):
        for lazy in _tensors(V.graph.env[node]):
            is_pending = isinstance(_underlying(lazy), ir.Loops) and later_users(node)
            if is_pending and any(memory & _aliased_names(name) for name in lazy.get_read_names()):
                lazy.realize()


def sharers_of(memory: set[str]) -> list[torch.fx.Node]:
    """The live nodes whose values lie in these buffers."""
    return [node for node in _Index.of_graph().near(memory) if memory & memory_of(V.graph.env[node])]


class _Index:
    """The live nodes by the buffers that their values occupy or will read, so that no question scans them all.

    Lowering a node may move its inputs, and all that shares their memory. Only those are read again.
    """

    def __init__(self) -> None:
        self._last: torch.fx.Node = V.graph.current_node
        self._keys: dict[torch.fx.Node, set[Hashable]] = {}
        self._nodes: dict[Hashable, set[torch.fx.Node]] = collections.defaultdict(set)
        for node in V.graph.env:
            self._read(node)

    @classmethod
    def of_graph(cls) -> "_Index":
        index, current = getattr(V.graph, "triton_hop_index", None), V.graph.current_node
        if index is None or index._last.graph is not current.graph or index._last > current:
            index = V.graph.triton_hop_index = cls()
        index._catch_up(current)
        return index

    def near(self, keys: Iterable[Hashable]) -> list[torch.fx.Node]:
        return sorted({node for key in keys for node in self._nodes.get(key, ()) if node in V.graph.env})

    def _catch_up(self, current: torch.fx.Node) -> None:
        lowered = [self._last]
        while lowered[-1] is not current:
            lowered.append(lowered[-1].next)
        inputs = {each for node in lowered for each in node.all_input_nodes}
        for node in {*lowered, *inputs, *self.near(key for each in inputs for key in self._keys.get(each, ()))}:
            self._read(node)
        self._last = current

    def _read(self, node: torch.fx.Node) -> None:
        for key in self._keys.pop(node, ()):
            self._nodes[key].remove(node)
        self._keys[node] = {key for tensor in _tensors(V.graph.env.get(node)) for key in _keys_of(tensor)}
        for key in self._keys[node]:
            self._nodes[key].add(node)


def _keys_of(tensor: ir.IRNode) -> set[Hashable]:
    """What is not computed yet has no name. Its views share its loops."""
    if isinstance(loops := _underlying(tensor), ir.Loops):
        return {id(loops), *(alias for name in tensor.get_read_names() for alias in _aliased_names(name))}
    return {*memory_of(tensor)}


def memory_of(value: Any) -> set[str]:
    """The names of the buffers that a value occupies; none for what is not computed yet."""
    buffers = (_underlying(tensor) for tensor in _tensors(value))
    return {name for each in buffers if isinstance(each, ir.Buffer) for name in _aliased_names(each.get_name())}


def later_users(node: torch.fx.Node) -> list[torch.fx.Node]:
    return [user for user in node.users if user > V.graph.current_node and not reads_only_metadata(user)]


def _tensors(value: Any) -> Iterator[ir.IRNode]:
    values = pytree.tree_leaves(value) if isinstance(value, tuple | list | dict) else [value]
    return (each for each in values if isinstance(each, ir.IRNode))


def _underlying(tensor: ir.IRNode) -> ir.IRNode:
    while isinstance(tensor, ir.MutableBox | ir.BaseView):
        tensor = tensor.data
    return tensor


def _aliased_names(name: str) -> set[str]:
    buffer = _underlying(V.graph.try_get_buffer(name))
    if not isinstance(buffer, ir.Buffer):
        return {name}
    others = (*buffer.get_inputs_that_alias_output(), *buffer.get_mutation_names())
    return {name}.union(*(_aliased_names(other) for other in others if other != name))
