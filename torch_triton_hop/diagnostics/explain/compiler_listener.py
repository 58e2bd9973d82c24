"""Notes what Dynamo and Inductor make of each launch, and where graphs break."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule, Node, Proxy

from ...analysis.accesses import Accesses
from ...capture import launch as describe
from ...capture.tuning import variants
from ...capture.values import example_in_graph
from ...compat.recompile import BREAK_REPORT
from ...description.kernel_id import KernelId
from ...description.launch import Description, Launch
from ...description.parameters import parameter_name
from ...inductor.launch_ir import TritonLaunch
from ...inductor.reinplace.report import is_backward
from ...ops.graph_utils import launches_of
from ...ops.hop import LaunchOperator, read_launch
from ...utils.patching import replace, wrap
from ...utils.user_code import innermost_users_line, line_of_node
from .collector import Journal, unlabelled
from .entries import Capture
from .report import Copy, GraphBreak
from .stack import CallSite

Function = Callable[..., Any]


@contextlib.contextmanager
def watching_compiler(journal: Journal) -> Iterator[None]:
    named = KernelId._named
    with (
        replace(KernelId, "_named", lambda kernel: named(unlabelled(kernel))),
        replace(describe, "finished", _labelling(journal, describe.finished)),
        replace(variants, "finished", _labelling(journal, variants.finished)),
        replace(TritonLaunch, "codegen", _noting_copies(journal, TritonLaunch.codegen)),
        wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", lambda call: _noting_graphs(journal, call)),
        wrap(BREAK_REPORT, lambda original: _noting_breaks(journal, original)),
    ):
        yield


def _labelling(journal: Journal, original_finished: Function) -> Function:
    def finished(traced: Launch, accesses: Accesses, *args: Any, **kwargs: Any) -> Launch:
        launch = original_finished(traced, accesses, *args, **kwargs)
        if not journal.is_own_thread():
            return launch
        site, description = CallSite(), launch.description
        passed = description.call_arguments(lambda *_: None).kwargs
        config = None if description.tuning else site.config(description.kernel.resolve(), passed)
        capture = Capture(site.source(), launch.map(example_in_graph), accesses, _names(launch), config)
        return dataclasses.replace(launch, description=journal.labelled(description, capture))

    return finished


def _names(launch: Launch) -> dict[str, str]:
    nodes = {name: each.node for name, each in launch.operands.items() if isinstance(each, Proxy)}
    return {name: _as_in_source(node.name) for name, node in nodes.items()}


def _as_in_source(name: str) -> str:
    """The variable that a node is named after. Dynamo calls the input `self.w` "l_self_parameters_w_"."""
    if (match := re.fullmatch(r"[lLgG]_(.*?)_?", name)) is None:
        return name
    path = re.sub(r"_(?:modules|parameters|buffers)_", ".", match[1])
    return re.sub(r"^args_(\d+)_?$", r"args[\1]", re.sub(r"^fn\.", "self.", path))  # own_frame's names


def _noting_graphs(journal: Journal, original_call: Function) -> Function:
    """Notes the launches in Dynamo's final graphs. It may trace code several times, and only those count."""

    def call_user_compiler(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not journal.is_own_thread():
            return original_call(output, module, *args, **kwargs)
        earlier = dict(journal.in_graphs)
        _note_graph(journal, module)
        try:
            return original_call(output, module, *args, **kwargs)
        except RestartAnalysis:
            journal.in_graphs = earlier
            raise

    return call_user_compiler


def _note_graph(journal: Journal, module: GraphModule) -> None:
    for name, each in module.named_modules():
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                _note_node(journal, node, in_backward="bwd_body" in name)


def _note_node(journal: Journal, node: Node, in_backward: bool) -> None:
    is_hidden = not isinstance(node.target, LaunchOperator)
    descriptions = [each.description for each in launches_of(node)] if is_hidden else [_labelled_node(journal, node)]
    for description in descriptions:
        if (capture := journal.capture_of(description)) is not None:
            journal.in_graphs[description.kernel], capture.in_backward = is_hidden, in_backward


def _labelled_node(journal: Journal, node: Node) -> Description:
    """The description of a launch's node. One from an exported program has no label yet, and gets it here."""
    description = Description.from_text(node.args[0])
    if journal.capture_of(description) is None:
        example = read_launch(node.args[0], node.kwargs).map(example_in_graph)
        description = journal.labelled(description, Capture(line_of_node(node), example, None, {}))
        node.args = (description.to_text(),)
        node.graph.owning_module.recompile()
    return description


def _noting_copies(journal: Journal, original_codegen: Function) -> Function:
    def codegen(node: TritonLaunch, wrapper: Any) -> None:
        if (capture := journal.capture_of(node.template.description)) is not None:
            copies = (Copy(parameter_name(operand), reason) for operand, reason in node.remaining_copies())
            capture.copies[is_backward()] = tuple(copies)
        original_codegen(node, wrapper)

    return codegen


def _noting_breaks(journal: Journal, original_log: Function) -> Function:
    def log_graph_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
        if journal.is_own_thread() and not exc.logged:
            stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            source = innermost_users_line((frame.filename, frame.lineno) for frame in stack)
            journal.graph_breaks[GraphBreak(source, _cause(str(exc)))] = None
        original_log(tracer, code_options, reason, exc)

    return log_graph_break


def _cause(message: str) -> str:
    """The message of a graph break without Dynamo's hints, links and stack."""
    cause = re.split(r"\n\s*(?:Hint:|Developer debug context:|For more details|from user code:)", message)[0]
    return "\n".join(line.strip().removeprefix("Explanation: ") for line in cause.splitlines() if line.strip())
