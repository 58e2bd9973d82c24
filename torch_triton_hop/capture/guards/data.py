"""Guards on the values in tensors, for a branch whose condition is cheap to compute from the graph's inputs.

One guard computes all such conditions of a graph, in eager and before the graph runs.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import FloatTensorSource, GlobalStateSource
from torch._guards import Guard
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from ...compat.private import HigherOrderOperator, TorchDispatchMode, disable_current_modes, storage_address
from ...ops.graph_utils import all_nodes, launches_of, storages_written
from ...ops.in_place.effects import example_of, storage_of
from ...ops.in_place.schemas import name_of, was_mutated, written_arguments
from ...runtime.subclasses import inner_tensors
from ...utils.patching import replace

_MOST_STEPS = 64  # from the inputs to one condition
_PURE_MODULES = ("torch", "_operator", "operator", "math", "builtins")


class _NotRepeatable(Exception):
    pass


class _Conditions:
    """A part of Dynamo's graph, copied so that it holds no fake tensors."""

    def __init__(self) -> None:
        self.graph = torch.fx.Graph()
        self.answers: dict[Node, bool | int] = {}

    def run(self, read: Callable[[Any], Any]) -> Iterator[tuple[Node, Any]]:
        values: dict[Node, Any] = {}
        for node in self.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = read(node.meta["source"])
            elif node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
            yield node, values[node]

    @torch.no_grad()
    def hold(self, read: Callable[[Any], Any]) -> bool:
        """Stops at the first that does not, since it may protect the later steps."""
        pairs = ((value, self.answers[node]) for node, value in self.run(read) if node in self.answers)
        return all(type(answer)(value) == answer for value, answer in pairs)


class _OnlyCheapOps(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random, is_costly = torch.Tag.nondeterministic_seeded in op.tags, op.overloadpacket in flop_registry
        if is_random or is_costly or op.namespace not in ("aten", "prim"):
            raise _NotRepeatable
        return op(*args, **(kwargs or {}))


def guard_condition(output: Any, condition: Node, kind: type[int] = bool) -> int | None:
    """Its value in this call as a `kind`, or None if no guard can compute it."""
    conditions, copies = vars(output).setdefault("triton_hop_conditions", (_Conditions(), {}))
    steps = _steps_to(output, condition)
    new = [node for node in steps if node not in copies]
    if len(steps) >= _MOST_STEPS or _may_have_changed(output, list(steps)):
        return None
    try:
        for node in new:
            copies[node] = _copy(conditions, node, copies) if (outer := steps[node]) is None else copies[outer]
        answer = kind(_evaluate(output, conditions, copies)[copies[condition]])
    except Exception:  # also what eager would raise
        for node in reversed(new):
            if (copy := copies.pop(node, None)) is not None and steps[node] is None:
                conditions.graph.erase_node(copy)
        return None
    if not conditions.answers:
        install_guard(Guard(GlobalStateSource(), functools.partial(TENSOR_VALUES, conditions=conditions)))
    if kind is int or copies[condition] not in conditions.answers:  # a value settles its truth too
        conditions.answers[copies[condition]] = answer
    return answer


def _steps_to(output: Any, condition: Node) -> dict[Node, Node | None]:
    """The nodes that it needs, up to the limit. An input of a subgraph comes with the node that it stands for."""
    lifted = {inner.node: outer.node for each in output.tracers for outer, inner in each.lifted_freevars.items()}
    steps: dict[Node, Node | None] = {}
    seen: set[Node] = set()

    def visit(node: Node) -> None:
        if node not in seen and len(seen) < _MOST_STEPS:
            seen.add(node)
            for each in [lifted[node]] if node in lifted else node.all_input_nodes:
                visit(each)
            steps[node] = lifted.get(node)

    visit(condition)
    return steps


def _copy(conditions: _Conditions, node: Node, copies: Mapping[Node, Node]) -> Node:
    if node.op == "placeholder":
        given, copy = node.meta["grapharg"], conditions.graph.placeholder(node.name)
        copy.meta["source"] = FloatTensorSource(given.source) if given.pass_arg_as_tensor else given.source
        return copy
    is_torchs = (
        node.op == "call_method" or str(getattr(node.target, "__module__", None)).partition(".")[0] in _PURE_MODULES
    )
    if isinstance(node.target, HigherOrderOperator) or "empty" in name_of(node) or not is_torchs:
        raise _NotRepeatable
    return conditions.graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))


def _may_have_changed(output: Any, steps: list[Node]) -> bool:
    """Whether the graph has written one of the steps, or any input, with which they may overlap in another call."""
    nodes = _nodes_so_far(output)
    used = [each for each in (*steps, *output.root_tracer.graph.find_nodes(op="placeholder")) if storage_of(each)]
    is_unknown = any(each.description.may_write_anything for node in nodes for each in launches_of(node))
    return is_unknown or _replaces_data(nodes) or not _written_storages(nodes).isdisjoint(map(storage_of, used))


def changed_inputs(output: Any) -> tuple[list[Node], bool]:
    """Those that the graph has written so far, and whether it has given a tensor other memory."""
    written = _written_storages(nodes := _nodes_so_far(output))

    def is_changed(node: Node) -> bool:
        if not isinstance(fake := example_of(node), torch.Tensor):
            return False
        inner = (storage_address(each) for _, each in inner_tensors(fake))
        return was_mutated(fake) or not written.isdisjoint([storage_of(node), *inner])

    inputs = (node for node in output.root_tracer.graph.nodes if node.op in ("placeholder", "get_attr"))
    return list(filter(is_changed, inputs)), _replaces_data(nodes)


def _nodes_so_far(output: Any) -> list[Node]:
    finished = (each for each in output.nn_modules.values() if isinstance(each, GraphModule))
    nodes = [node for each in output.tracers for node in each.graph.nodes]
    return nodes + [node for each in finished for node in all_nodes(each)]


def _replaces_data(nodes: list[Node]) -> bool:
    return any(name_of(each) == "set_" for each in nodes)  # `x.data = y`, after which Dynamo resets the version


def _written_storages(nodes: list[Node]) -> set[Any]:
    launches = [launch for node in nodes for launch in launches_of(node)]
    written = storages_written(launches) | {storage_of(each) for node in nodes for each in written_arguments(node)}
    holders = collections.Counter(map(storage_of, nodes))

    def is_mutated(node: Node) -> bool:
        """A composite op may have changed its own result, which shows in its version too."""
        is_private = node.op != "placeholder" and len(node.users) <= 1 and holders[storage_of(node)] == 1
        return was_mutated(example_of(node)) and not is_private

    # By memory, since `.data` has a version of its own.
    return (written | {storage_of(each) for each in nodes if storage_of(each) and is_mutated(each)}) - {None}


def _evaluate(output: Any, conditions: _Conditions, copies: Mapping[Node, Node]) -> dict[Node, Any]:
    with _modes_of_the_call(output), disable_current_modes(), torch.no_grad(), _OnlyCheapOps():
        values = dict(conditions.run(lambda source: reader_of(source, output.global_scope)(output.root_tx.f_locals)))
    for node, copy in copies.items():  # the guard runs outside of any autocast that the code enters
        if isinstance(fake := example_of(node), torch.Tensor) and fake.dtype != values[copy].dtype:
            raise _NotRepeatable
    return values


@contextlib.contextmanager
def _modes_of_the_call(output: Any) -> Iterator[None]:
    """Dynamo's own way to go back to them ends by taking the present modes for those of the call."""
    context = output.tracing_context.global_context
    with replace(context, "global_state", context.global_state), output.restore_global_state():
        yield


def reader_of(source: Any, global_scope: dict[str, Any]) -> Callable[[Mapping[str, Any]], Any]:
    """A function that finds the source's value from the locals of a frame."""
    return eval(f"lambda L: {source.name}", {**_get_closure_vars(), "G": global_scope})


def TENSOR_VALUES(builder: Any, guard: Guard, conditions: _Conditions) -> None:
    sources = (node.meta["source"] for node in conditions.graph.find_nodes(op="placeholder"))
    readers = {each: reader_of(each, builder.runtime_global_scope) for each in sources}
    summary = f"the code takes the same branches on the values in {', '.join(each.name for each in readers)}"
    builder.guard_manager.root.add_epilogue_lambda_guard(
        lambda scope: conditions.hold(lambda source: readers[source](scope)), [summary], None
    )
