"""Compiles a graph in pieces around its launches, which then run on real memory exactly as in eager.

This is for the launches that a functional graph cannot express: those that follow addresses of unknown origin, store
addresses, print or assert, and those that write inputs which share memory. Between two pieces every live tensor has
its current value at its final address, so nothing needs to be known about what a launch touches, and nothing is copied.
"""

import contextlib
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.backends.distributed import SubmodCompiler, propagate_dynamo_source, propagate_metadata
from torch._dynamo.eval_frame import innermost_fn
from torch._functorch._aot_autograd import graph_compile
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.split_module import split_module

from ..ops.addresses import address_table
from ..ops.definitions import COMPILING_LAUNCHES, COMPILING_PIECES, mutation, setting
from ..ops.launch_nodes import TracedLaunch, all_nodes, launches_of
from ..patching import replace
from ..user_code import line_of_node
from .graph_inputs import GraphInputs, Layout, launches_in, may_lose_gaps, passes_on_changed_views

Compiled = Callable[..., Any]
Backend = Callable[[GraphModule, Sequence[Any]], Compiled]

_log = logging.getLogger(__name__)

# split_module repeats these in each piece.
_MODES_THAT_SURVIVE_A_CUT = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)


def respecting_memory(original_call: Callable[..., Compiled]) -> Callable[..., Compiled]:
    def call_user_compiler(output: Any, module: GraphModule, inputs: Sequence[Any]) -> Compiled:
        launches = launches_in(module)
        has_tables = any(node.target is address_table for node in all_nodes(module))
        if _log.isEnabledFor(logging.INFO):
            _log_launches(module)
        if output.export or torch.compiler.is_exporting() or not (launches or has_tables):
            return original_call(output, module, inputs)
        backend, uses = output.compiler_fn, GraphInputs.of(module, inputs)
        layout = uses.layout(inputs)
        with setting(COMPILING_LAUNCHES, True):
            if reason := why_in_pieces(launches, has_tables, layout):
                _log.info("Compiling a graph in pieces, without the C launcher: %s", reason)
                with replace(output, "compiler_fn", lambda *graph: _compile_in_pieces(backend, *graph)):
                    return original_call(output, module, inputs)
            compiled = original_call(output, module, inputs)
        assert layout is not None
        return _checking_inputs(compiled, module, uses, layout) if uses.written or uses.mutated else compiled

    return call_user_compiler


def why_in_pieces(launches: Sequence[TracedLaunch], has_tables: bool, layout: Layout | None) -> str | None:
    """Why a graph cannot be compiled whole, or None if it can."""
    if has_tables:
        return "it builds a tensor of addresses"
    if layout is None:
        return "it changes an input that overlaps itself, shares memory with another, or is part of a larger tensor"
    return next(filter(None, map(_why_real_memory, launches)), None)


def _why_real_memory(launch: TracedLaunch) -> str | None:
    name = launch.description.kernel.short_name
    if launch.description.untracked:
        return f"`{name}` or one of its hooks uses an address of unknown origin, or stores an address"
    if launch.description.reports:
        return f"`{name}` prints or asserts"
    return f"an ordinary op changes an operand of `{name}` whose base has gaps" if may_lose_gaps(launch) else None


def _log_launches(module: GraphModule) -> None:
    for node in all_nodes(module):
        for launch in launches_of(node):
            name, writes = launch.description.kernel.short_name, list(launch.description.writes)
            _log.info("Captured `%s`, which writes %s, at %s", name, writes, line_of_node(node))


def _checking_inputs(compiled: Compiled, module: GraphModule, uses: GraphInputs, layout: Layout) -> Compiled:
    """Wraps `compiled`, so that inputs which share memory differently than `layout` says run uncompiled.

    Dynamo has no guard that tells a tensor from a view of a larger one.
    """
    compiled = innermost_fn(compiled)  # Dynamo will turn itself off around `run`
    is_simple = not layout and not uses.mutated & uses.launched_on

    def run(*inputs: Any) -> Any:
        if (is_simple and uses.are_apart(inputs)) or uses.layout(inputs) == layout:
            return compiled(*inputs)
        warnings.warn(
            "The inputs of a graph with a Triton launch share memory differently than when it was compiled, "
            "so it runs uncompiled. To avoid this, make the first call with inputs like these.",
            stacklevel=2,
        )
        return module(*inputs)

    return run


def _compile_in_pieces(backend: Backend, module: GraphModule, inputs: Sequence[Any]) -> Compiled:
    for each in module.modules():
        if isinstance(each, GraphModule):
            _keep_addressed_tensors_alive(each)
    if any(map(_sets_unknown_mode, module.graph.nodes)):
        return module.forward
    _inline_fixed_sizes(module)
    numbers = _number_pieces(module)
    _recompute_floats_in_each_piece(module, numbers)
    outer = split_module(module, None, numbers.__getitem__, keep_original_order=True)
    propagate_dynamo_source(module, outer)
    propagate_metadata(module, outer)
    with _settings_for_pieces():
        _PieceCompiler(outer, backend, detect_fake_mode(inputs)).run(*inputs)
    outer.recompile()
    return outer.forward


@contextlib.contextmanager
def _settings_for_pieces() -> Iterator[None]:
    with (
        # A backward graph that is compiled later would be given the metadata of whichever piece came last.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        # Compiled that early, it cannot know whether the caller retains it, so it must spare its saved tensors.
        replace(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        setting(COMPILING_PIECES, True),
    ):
        yield


class _PieceCompiler(SubmodCompiler):
    def compile_submod(self, piece: GraphModule, args: Any, kwargs: Any) -> Any:
        if any(_stays_uncompiled(piece, node) for node in piece.graph.nodes) or passes_on_changed_views(piece):
            return piece
        return super().compile_submod(piece, args, kwargs)


def _sets_unknown_mode(node: Node) -> bool:
    """Whether the node may change global state that a cut would lose. A call that gives no value is taken to."""
    harmless = (mutation, _keep_alive, operator.setitem, *_MODES_THAT_SURVIVE_A_CUT)
    if node.op != "call_function" or node.target in harmless:
        return False
    return not isinstance(node.target, torch._ops.OperatorBase) and "example_value" not in node.meta


def _inline_fixed_sizes(module: GraphModule) -> None:
    """Puts a constant in place of each size that a guard has fixed since it was traced.

    AOTAutograd cannot return a constant from a piece.
    """

    def fixed(node: Node) -> Any:
        size = node.meta.get("example_value")
        is_fixed = isinstance(size, torch.SymInt) and size.node.expr.is_number and node.op != "placeholder"
        return int(size) if is_fixed else node

    for node in module.graph.nodes:
        if node.op != "output":
            node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), fixed)


def _number_pieces(module: GraphModule) -> dict[Node, int]:
    """The number of each node's piece. Odd pieces stay uncompiled, and even ones lie between them."""
    numbers, number = {}, 0
    for node in module.graph.nodes:
        if node.op.startswith("call") and not _unpacks_tuple(node):
            is_in_uncompiled_piece = number % 2 == 1
            if _stays_uncompiled(module, node) != is_in_uncompiled_piece:
                number += 1
        numbers[node] = number
    for node in module.graph.find_nodes(op="get_attr"):  # a subgraph belongs with the op that runs it
        numbers[node] = min(map(numbers.__getitem__, node.users), default=0)
    return numbers


def _recompute_floats_in_each_piece(module: GraphModule, numbers: dict[Node, int]) -> None:
    """Has each piece compute the symbolic floats that it uses for itself.

    A changing float argument arrives as `tensor.item()`, and a backend can neither return nor take the number.
    """

    def within(user: Node, value: Node) -> Node:
        is_float = isinstance(value.meta.get("example_value"), torch.SymFloat)
        if not is_float or value.op == "placeholder" or free_unbacked_symbols(value.meta["example_value"]):
            return value
        with module.graph.inserting_before(user):
            copy = module.graph.node_copy(value, lambda operand: within(user, operand))
        numbers[copy] = numbers[user]
        return copy

    for user in list(module.graph.nodes):
        for value in user.all_input_nodes:
            if numbers[value] != numbers[user]:
                user.replace_input_with(value, within(user, value))


def _unpacks_tuple(node: Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[0].meta.get("example_value"), tuple | list)


def _stays_uncompiled(module: GraphModule, node: Node) -> bool:
    attributes = (getattr(module, each.target, None) for each in node.all_input_nodes if each.op == "get_attr")
    inner = (inner for each in attributes if isinstance(each, GraphModule) for inner in all_nodes(each))
    return any(launches_of(each) or each.target in (address_table, _keep_alive) for each in (node, *inner))


def _keep_addressed_tensors_alive(module: GraphModule) -> None:
    """Adds a use at the end of the graph for each tensor whose address may be stored.

    A table or a launch may store it for a later launch, which the graph does not see as a use.
    """
    storers = filter(_may_store_addresses, module.graph.nodes)
    operands = [operand for node in storers for operand in node.all_input_nodes]
    if operands:
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(_keep_alive, tuple(operands))
        module.recompile()


def _may_store_addresses(node: Node) -> bool:
    return node.target is address_table or any(launch.description.untracked for launch in launches_of(node))


def _keep_alive(*operands: Any) -> None:
    pass
