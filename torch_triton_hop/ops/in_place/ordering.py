"""Turns the order in which a traced graph touches its refs into edges, which every later pass respects.

The ops that write form a chain of tokens. An ordinary op reads a `load` of the ref, which follows the last write.
A `fence` says which other refs a write concerns: only those that are loaded before or after it, so the graph
grows no faster than the program.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node

from ...compat.private import OpOverload, detect_fake_mode, storage_address
from ...description.launch import Description
from ..address_table import address_table
from ..checks.assertions import raise_if
from ..eager_backward import eager_backward
from ..graph_utils import all_nodes, reads_only_metadata, subgraphs_of
from ..hop import functional, in_place, written_bases
from ..strides import is_strided_fake
from .operators import borrow, call, claim, fence, finish, keep, load, op_named, store
from .partitioning import (
    IS_READ_AGAIN,
    RECOMPUTED,
    SAVED_UNCHECKED,
    is_forward,
    keep_from_recomputation,
    tag_for_partitioner,
)
from .recomputation import remove_snapshots
from .schemas import written_arguments, written_by

aten = torch.ops.aten

_SOURCE_KEYS = ("nn_module_stack", "stack_trace", "custom")  # the last one has the stream
_TOKENS = (fence, in_place, store)


def patch_create_graph(original_create: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    def create_graph(*args: Any, **kwargs: Any) -> GraphModule:
        module = original_create(*args, **kwargs)
        for each in reversed(list(module.modules())):
            if isinstance(each, GraphModule):
                if _calls(each.graph, keep) or not all(map(_is_linked, _calls(each.graph, in_place))):
                    _order(each)
                remove_snapshots(each.graph)
        tag_for_partitioner(module.graph)
        return module

    return create_graph


def _unlink(graph: Graph) -> None:
    """Takes out the chain that a decomposed program brings along. Its fences would take the new loads for refs."""
    fences = _calls(graph, fence)
    refs = dict.fromkeys(ref for each in fences for ref in each.args[0])
    if not all(ref.op in ("placeholder", "get_attr") or ref.target is claim for ref in refs):
        return  # the caller has computed its inputs, so they are no refs of this graph
    for ref in refs:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(keep, ([ref],))
    for node in reversed(graph.nodes):
        if node.target in (load, claim):
            node.replace_all_uses_with(node.args[0])
        if node.target in (load, claim, fence, finish):
            graph.erase_node(node)
        elif node.target is raise_if:
            node.update_arg(4, [each for each in node.args[4] if each.target not in _TOKENS])
        elif _is_linked(node):
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "after"}


def _order(module: GraphModule) -> None:
    _unlink(module.graph)
    nodes = list(module.graph.nodes)
    tangents = [node for node in nodes if node.op == "placeholder" and node.name.startswith("tangents")]
    # AOTAutograd looks for the write-backs of inputs at the very end.
    while nodes[-1].op == "output" or nodes[-1].target in (aten.copy_.default, keep):
        end = nodes.pop()
    body = [node for node in nodes if node.op != "placeholder"]
    forward = list(itertools.takewhile(is_forward, body)) if tangents else body
    backward = body[len(forward) :]
    chain = _Chain(module)
    chain.order(forward, backward[0] if backward else end, [])
    if backward:  # its chain starts from a gradient, so that no part of it can move into the forward
        chain.order(backward, end, [each for each in tangents if is_strided_fake(each.meta.get("val"))][:1])
    for node in _calls(module.graph, keep):
        module.graph.erase_node(node)
    module.recompile()


@dataclasses.dataclass(eq=False)
class _Ref:
    node: Node
    group: int  # refs that may overlap have the same
    escapes: bool = False
    adjoins: bool = False
    is_written: bool = False
    readers: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)  # in the forward, each with its load

    def protect_readers(self, writers_checkpoint: int | None) -> None:
        """A recomputed reader would find what is written now. In eager only one in another checkpoint does."""
        while self.readers:
            reader, loaded = self.readers.pop()
            if reader.meta.get("recompute") in RECOMPUTED and reader.meta.get("ac_graph_id") != writers_checkpoint:
                loaded.meta[IS_READ_AGAIN] = True
            else:
                keep_from_recomputation(reader)


@dataclasses.dataclass(frozen=True)
class _IndirectAccess:
    """What a launch, or a subgraph with launches, may do to memory that it is not given."""

    orders: bool = False
    writes: bool = False
    follows_addresses: bool = False

    @classmethod
    def of(cls, launches: Iterable[Node]) -> "_IndirectAccess":
        found = [Description.from_text(node.args[0]) for node in launches]
        return cls(
            any(each.untracked or each.waits or each.signals for each in found),
            any(each.sees_other_writes for each in found),
            any(each.untracked for each in found),
        )


class _Chain:
    """Goes through a graph's nodes in order, and knows at each which loads still hold."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._graph = module, module.graph
        self._refs = _find_refs(module.graph)
        self._ref_of = {node: ref for node, ref in self._refs.items() if node.op == "placeholder"}  # views too
        self._serials, self._borrowed = itertools.count(), set[Node]()

    def order(self, nodes: list[Node], end: Node, start_after: list[Node]) -> None:
        """Orders the forward or the backward, which ends before `end`."""
        self._token: Node | None = None
        self._start, self._start_after = nodes[0] if nodes else end, start_after
        self._loaded: dict[_Ref, dict[Node, Node]] = {}  # for each ref, the load in place of it and of its views
        self._stale: dict[_Ref, bool] = {}  # concerned by an op that did not name them, and whether it may write them
        self._follows_addresses = not start_after
        for node in nodes:
            self._current = node
            self._visit(node)
            if node in self._refs:
                self._claim(node)
        with self._graph.inserting_before(end):
            self._take_outputs(is_backward=bool(start_after))
            if aliases := _results_aliasing_saved(nodes):  # a later use keeps passes from reusing their memory
                self._append(fence, [], False, aliases)
        for ref in self._live():
            if ref.is_written and ref.node.op == "placeholder":  # so the next call writes it again
                ref.protect_readers(None)
        if self._token is not None:
            with self._graph.inserting_before(end):
                self._fence([ref for ref, is_written in self._stale.items() if is_written], writes=True)
                escaped = [ref.node for ref in self._live() if ref.escapes and self._follows_addresses]
                self._append(finish, escaped)
            if not start_after:  # or the backward would keep it too, as a side effect
                self._token.meta["partitioner_tag"] = "must_be_in_forward"

    def _take_outputs(self, is_backward: bool) -> None:
        """Takes each returned view anew, after the last write. Inductor may copy one, to the strides that it likes.

        A gradient is loaded, because compiled autograd uses one as soon as it can.
        """
        output, refs = self._graph.output_node(), {ref.node: ref.node for ref in self._live()}
        results, structure = pytree.tree_flatten(output.args[0])
        kinds = output.meta.get("desc") or [None] * len(results)
        for index, (node, kind) in enumerate(zip(results, kinds, strict=False)):
            if isinstance(node, Node) and node in self._ref_of and is_backward == bool(kind and kind.is_grad()):
                results[index] = self._replay(node, self._loads(self._ref_of[node]) if is_backward else refs)
        output.update_arg(0, pytree.tree_unflatten(results, structure))

    def _visit(self, node: Node) -> None:
        inputs = [each for each in node.all_input_nodes if each in self._ref_of]
        if node.target is keep or reads_only_metadata(node) or node.target is address_table:
            return
        if viewed := [each for each in inputs if _is_view_of(node, each)]:
            self._ref_of[node] = self._ref_of[viewed[0]]
        elif node.target is in_place:
            self._launch(node)
        elif node.target in (borrow, store) and node.args[0] in self._ref_of:
            self._store(node)
        elif node.target is call:
            written = written_by(op_named(node.args[0]), node.args[1:], node.kwargs)
            self._enclose(node, inputs, [each for each in written if each in self._ref_of], _IndirectAccess())
            keep_from_recomputation(node)
        elif inner := [each for module in subgraphs_of(self._module, node) for each in all_nodes(module)]:
            self._call_subgraph(node, inputs, inner)
        elif getattr(node.target, "namespace", None) == "streams":
            self._enclose(node, inputs, [], _IndirectAccess(orders=True))
        elif node.target is raise_if:  # all that is in the chain so far happens even if it fails
            self._read(node, inputs)
            node.update_arg(4, [*node.args[4], *filter(None, [self._token])])
        elif written_arguments(node):  # AOTAutograd's own, as when an input is given another storage
            self._read(node, [each for each in inputs if each is not node.args[0]])
        else:
            self._read(node, inputs)

    def _read(self, node: Node, inputs: Iterable[Node]) -> None:
        for each in inputs:
            ref = self._ref_of[each]
            with self._graph.inserting_before(node):
                node.replace_input_with(each, self._replay(each, self._loads(ref)))
            if is_forward(node):
                ref.readers.append((node, self._loaded[ref][ref.node]))

    def _launch(self, node: Node) -> None:
        writes = Description.from_text(node.args[0]).writes
        operands = (node.kwargs["arguments"][name] for name in writes)
        written = {self._ref_of[each]: None for each in operands if each in self._ref_of}
        reach = _IndirectAccess.of([node])
        with self._graph.inserting_before(node):
            self._before_write(list(written), reach, names_them=True)
        self._link(node)

    def _store(self, node: Node) -> None:
        """The fences around `borrow` and `store` order what Inductor makes of the ops in between."""
        ref = self._ref_of[node.args[0]]
        if node.target is borrow or node.args[0] not in self._borrowed:
            with self._graph.inserting_before(node):
                self._before_write([ref], _IndirectAccess(), names_them=False)
        if node.target is borrow:
            self._borrowed.add(node.args[0])
            node.update_kwarg("after", self._last_token())
            return
        self._borrowed.discard(node.args[0])
        if node.args[1] in self._ref_of:
            with self._graph.inserting_before(node):
                value = node.args[1]
                node.update_arg(1, self._replay(value, self._loads(self._ref_of[value])))
        self._link(node)
        with self._graph.inserting_before(node.next):
            self._before_write([ref], _IndirectAccess(), names_them=False)

    def _call_subgraph(self, node: Node, inputs: list[Node], inner: list[Node]) -> None:
        """A subgraph that keeps memory in place is given loads, which are no copies, and writes through them."""
        if not any(each.target is finish for each in inner):
            return self._read(node, inputs)
        self._enclose(node, inputs, inputs, _IndirectAccess.of(each for each in inner if each.target is in_place))
        keep_from_recomputation(node)

    def _enclose(self, node: Node, inputs: list[Node], written: list[Node], reach: _IndirectAccess) -> None:
        """Puts one of PyTorch's own ops into the chain, between two fences."""
        given = list(dict.fromkeys(map(self._ref_of.__getitem__, written)))
        with self._graph.inserting_before(node):
            self._before_write(given, reach, names_them=False)
            self._append(fence, [], False)
        self._read(node, inputs)
        results = [user for user in node.users if user.target is operator.getitem]
        with self._graph.inserting_before(max([node, *results]).next):
            self._append(fence, [], False, [each for each in results if _is_tensor(each)] or [node])
            self._before_write(given, reach, names_them=False)

    def _before_write(self, written: list[_Ref], reach: _IndirectAccess, names_them: bool) -> None:
        """Ends the loads of all that a write concerns. `names_them`: the op itself tells Inductor of `written`."""
        self._follows_addresses |= reach.follows_addresses
        groups = {ref.group for ref in written}
        adjoins = any(ref.adjoins for ref in written)
        concerned = {  # and whether the write is taken to change each
            ref: reach.writes or ref.group in groups
            for ref in self._live()
            if reach.orders or ref.group in groups or (adjoins and ref.adjoins)
        }
        named, unnamed = (set(written), []) if names_them else (set(), written)
        ended = [ref for ref in concerned if self._loaded.pop(ref, None) and ref not in named]
        self._fence(dict.fromkeys([*unnamed, *(ref for ref in ended if concerned[ref])]), writes=True)
        self._fence([ref for ref in ended if not concerned[ref]], writes=False)
        for ref, is_written in concerned.items():
            self._stale[ref] = self._stale.get(ref, False) or is_written
            if is_written:
                ref.is_written = True
                ref.protect_readers(self._current.meta.get("ac_graph_id"))
        for ref in written:
            del self._stale[ref]

    def _live(self) -> list[_Ref]:
        return [ref for ref in self._refs.values() if ref.node in self._ref_of]

    def _loads(self, ref: _Ref) -> dict[Node, Node]:
        if ref not in self._loaded:
            if ref in self._stale:
                self._fence([ref], self._stale.pop(ref))
            loaded = self._call(load, (ref.node,), ref.node.meta["val"])
            loaded.meta[SAVED_UNCHECKED] = ref.node.meta.get(SAVED_UNCHECKED, False)
            self._loaded[ref] = {ref.node: loaded}
        return self._loaded[ref]

    def _replay(self, view: Node, taken: dict[Node, Node]) -> Node:
        """The same view of what `taken` has in place of its ref."""
        if view not in taken and view in self._ref_of:
            taken[view] = self._graph.node_copy(view, lambda each: self._replay(each, taken))
            taken[view].meta.pop("recompute", None)
        return taken.get(view, view)

    def _claim(self, node: Node) -> None:
        """Gives a value that the graph has computed a ref, for all its users."""
        ref = self._refs[node]
        if node.op == "get_attr" or node in self._ref_of:
            self._ref_of[node] = ref
            return
        with self._graph.inserting_before(max(node, self._last_token()).next):  # a subgraph's fences follow its results
            ref.node = self._call(claim, (node, next(self._serials)), node.meta["val"])
            self._fence([ref], writes=False)  # or the partitioner could move the claim into the backward
        node.replace_all_uses_with(ref.node, lambda user: user > ref.node)
        self._ref_of[ref.node] = ref

    def _fence(self, refs: Iterable[_Ref], writes: bool) -> None:
        if nodes := [ref.node for ref in refs]:
            self._append(fence, nodes, writes)

    def _append(self, op: Any, *args: Any) -> None:
        self._token = self._call(op, args, None if op is finish else self._last_token().meta["val"])

    def _link(self, node: Node) -> None:
        if not _is_linked(node):
            node.update_kwarg("after", self._last_token())
            self._token = self._placed(node)

    def _call(self, op: Any, args: tuple[Any, ...], value: Any) -> Node:
        node = self._graph.call_function(op, args, {"after": self._last_token()})
        node.meta["val"] = value
        return self._placed(node)

    def _last_token(self) -> Node:
        if self._token is None:
            with self._graph.inserting_before(self._start):
                self._token = self._placed(self._graph.call_function(fence, ([], False, self._start_after)))
            with detect_fake_mode([each.meta.get("val") for each in self._graph.nodes]):
                self._token.meta["val"] = fence([], False)
        return self._token

    def _placed(self, node: Node) -> Node:
        node.meta["partitioner_tag"] = "must_be_in_backward" if self._start_after else "is_forward"
        node.meta.update({key: self._current.meta[key] for key in _SOURCE_KEYS if key in self._current.meta})
        keep_from_recomputation(node)
        return node


def _find_refs(graph: Graph) -> dict[Node, _Ref]:
    refs: dict[Node, _Ref] = {}
    for marker in _calls(graph, keep):
        known = [refs[node].group for node in marker.args[0] if node in refs]
        for node in marker.args[0]:
            ref = refs.setdefault(node, _Ref(node, known[0] if known else id(marker)))
            ref.escapes |= marker.kwargs.get("escapes", False)
            ref.adjoins |= marker.kwargs.get("adjoins", False)
    return refs


def _results_aliasing_saved(nodes: list[Node]) -> list[Node]:
    """The results of eager backwards, which may be saved tensors, without those that eager overwrites too."""
    calls = (node for node in nodes if node.target is call and op_named(node.args[0]) is eager_backward)
    results = (user for node in calls for user in node.users if user.target is operator.getitem)
    return [each for each in results if not any(_overwrites(user, each) for user in each.users)]


def _overwrites(node: Node, value: Node) -> bool:
    bases = written_bases(node.args[0], node.kwargs) if node.target is functional else ()
    return node.target is claim or any(node.kwargs["arguments"][each.operands[0]] is value for each in bases)


def _is_linked(node: Node) -> bool:
    """Whether it is part of a chain already, as in a decomposed program that is traced again."""
    return node.kwargs.get("after") is not None


def _calls(graph: Graph, op: Any) -> list[Node]:
    return graph.find_nodes(op="call_function", target=op)


def _is_view_of(node: Node, source: Node) -> bool:
    storages = [
        {storage_address(fake) for fake in pytree.tree_leaves(each.meta.get("val")) if is_strided_fake(fake)}
        for each in (node, source)
    ]
    is_in_place = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    return bool(storages[0]) and storages[0] == storages[1] and not is_in_place


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
