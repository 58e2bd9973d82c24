"""Guards on the values in tensors, for a branch whose condition is cheap to compute from the graph's inputs.

One guard computes all such conditions of a graph, in eager and before the graph runs.
"""

import collections
import contextlib
import functools
import itertools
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
from ...ops.arithmetic import compute
from ...ops.checks.assertions import raise_if
from ...ops.graph_utils import all_nodes, launches_of, storages_written
from ...ops.in_place.effects import example_of, storage_of
from ...ops.in_place.schemas import name_of, was_mutated, written_arguments
from ...ops.symfloat import note_floats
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
        self.checks: set[Node] = set()  # each is true if the graph raises before it gets to the later conditions
        self.always_raises = False  # one of those has failed while tracing, and is among the answers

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
        for node, value in self.run(read):
            if node in self.checks and value:
                return True
            if node in self.answers and type(answer := self.answers[node])(value) != answer:
                return False
        return True


class _OnlyCheapOps(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random, is_costly = torch.Tag.nondeterministic_seeded in op.tags, op.overloadpacket in flop_registry
        if is_random or is_costly or (op.namespace not in ("aten", "prim") and op is not compute):
            raise _NotRepeatable
        return op(*args, **(kwargs or {}))


def guard_condition(output: Any, condition: Node, kind: type[int] = bool) -> int | None:
    """Its value in this call as a `kind`, or None if no guard can compute it."""
    conditions, copies = vars(output).setdefault("triton_hop_conditions", (_Conditions(), {}))
    for failure in _checks_before(output, condition):
        if failure not in copies and not conditions.always_raises:
            _add_check(output, conditions, copies, failure)
    if conditions.always_raises:
        return kind(1)  # no call gets this far
    if (answer := _add_steps(output, conditions, copies, condition, kind)) is not None:
        _expect(conditions, copies[condition], answer)
    return answer


def _checks_before(output: Any, condition: Node) -> list[Node]:
    """The conditions of earlier checks on its inputs. They may protect it: on a GPU, a bad index ends the process."""
    steps = _steps_to(output, condition)
    checks = (node for each in output.tracers for node in each.graph.find_nodes(op="call_function", target=raise_if))
    return [node.args[0] for node in checks if any(map(steps.__contains__, _tensor_inputs(output, node.args[0])))]


def _tensor_inputs(output: Any, condition: Node) -> list[Node]:
    """They are kept, since each later guard asks again."""
    if condition not in (known := vars(output).setdefault("triton_hop_check_inputs", {})):
        inputs = (node for node in _steps_to(output, condition) if node.op == "placeholder")
        known[condition] = [node for node in inputs if isinstance(example_of(node), torch.Tensor)]
    return known[condition]


def _add_check(output: Any, conditions: _Conditions, copies: dict[Node, Node], failure: Node) -> None:
    if (fails := _add_steps(output, conditions, copies, failure, bool)) is None:
        return
    if fails:
        conditions.always_raises = True
        _expect(conditions, copies[failure], True)
    else:
        conditions.checks.add(copies[failure])


def _add_steps(
    output: Any, conditions: _Conditions, copies: dict[Node, Node], condition: Node, kind: type[int]
) -> int | None:
    """Has the guard compute the condition, if it can. Returns its value in this call."""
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
    for number in (each for each in map(example_of, new) if isinstance(each, torch.SymFloat)):
        note_floats(number)
    return answer


def _expect(conditions: _Conditions, copy: Node, answer: int) -> None:
    if not conditions.answers:
        install_guard(Guard(GlobalStateSource(), functools.partial(TENSOR_VALUES, conditions=conditions)))
    if type(answer) is int or copy not in conditions.answers:  # a value settles its truth too
        conditions.answers[copy] = answer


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
    writes = Writes.so_far(output)
    used = map(storage_of, (*steps, *output.root_tracer.graph.find_nodes(op="placeholder")))
    return writes.are_unknown or writes.replace_data or any(map(writes.reach, used))


class Writes:
    """What the graph that is being traced has written. Each node is analysed once, however many branches ask."""

    def __init__(self) -> None:
        self.are_unknown = False
        self.replace_data = False  # `x.data = y`, after which Dynamo resets the version
        self._seen: set[Node] = set()
        self._written: set[int | None] = set()
        self._holders: dict[int | None, list[Node]] = collections.defaultdict(list)
        self._inputs: dict[Node, list[int | None]] = {}  # with their storages

    @classmethod
    def so_far(cls, output: Any) -> "Writes":
        writes: Writes = vars(output).setdefault("triton_hop_writes", cls())
        finished = (all_nodes(each) for each in output.nn_modules.values() if isinstance(each, GraphModule))
        nodes = itertools.chain(*(each.graph.nodes for each in output.tracers), *finished)
        for node in itertools.filterfalse(writes._seen.__contains__, nodes):
            writes._add(node, node.graph is output.root_tracer.graph and node.op in ("placeholder", "get_attr"))
        return writes

    def _add(self, node: Node, is_input: bool) -> None:
        self._seen.add(node)
        self._holders[storage := storage_of(node)].append(node)
        self._written |= storages_written(launches := launches_of(node)) | {*map(storage_of, written_arguments(node))}
        self.are_unknown |= any(each.description.may_write_anything for each in launches)
        self.replace_data |= name_of(node) == "set_"
        if is_input and isinstance(fake := example_of(node), torch.Tensor):
            self._inputs[node] = [storage, *(storage_address(each) for _, each in inner_tensors(fake))]

    def changed_inputs(self) -> list[Node]:
        inputs = self._inputs.items()
        return [node for node, storages in inputs if was_mutated(example_of(node)) or any(map(self.reach, storages))]

    def reach(self, storage: int | None) -> bool:
        """It asks each tensor in the storage, since `.data` has a version of its own."""
        if storage is None or storage in self._written:
            return storage is not None
        holders = self._holders[storage]
        # A composite op may have changed its own result, which shows in its version too.
        is_private = len(holders) == 1 and holders[0].op != "placeholder" and len(holders[0].users) <= 1
        return not is_private and any(was_mutated(example_of(each)) for each in holders)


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
