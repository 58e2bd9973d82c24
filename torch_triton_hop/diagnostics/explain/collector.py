"""Joins the events of each launch, from capture to run time, into the report.

Two launches may be equal in all else, so they are matched by the `call_id` in their descriptions.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node, Proxy

from ...analysis.accesses import Accesses
from ...capture.values import example_in_graph
from ...compat.private import RestartAnalysis, detect_fake_mode
from ...description.launch import Description, Launch
from ...description.parameters import parameter_name
from ...inductor.reinplace.report import is_backward
from ...ops.graph_utils import launches_of
from ...ops.hop import LaunchOperator, read_launch
from ...runtime.launcher.call_site import NOT_ON_ONE_GPU
from ...runtime.triton_launch import device_of
from ...utils import events
from ...utils.user_code import line_of_node
from .entries import Capture, make_captured_entry
from .report import C_LAUNCHER, INTERPRETER, NOT_RUN, TRITON, Copy, GraphBreak, LaunchEntry, Report
from .stack import LaunchStack


def counts_launches() -> bool:
    """Whether a launch belongs in the report now. It does not while the compiler traces or tries it."""
    return events.is_listening() and detect_fake_mode() is None


class Collector:
    def __init__(self) -> None:
        self.launches: list[LaunchEntry] = []
        self.graph_breaks: dict[GraphBreak, None] = {}  # each frame around a break reports it again
        # These three are by call id.
        self._captures: dict[str, Capture] = {}
        self._in_graphs: dict[str, bool] = {}  # for Dynamo's final graphs: whether it is hidden in a triton_op
        self._have_run: set[str] = set()

    def handle(self, event: events.Event) -> None:
        match event:
            case events.LaunchTraced(launch, accesses):
                self._captures[launch.description.call_id] = _read_capture(launch, accesses)
            case events.LaunchLowered(description, copies, refusals) if description.call_id in self._captures:
                entries = tuple(Copy(parameter_name(operand), reason) for operand, reason in copies)
                self._captures[description.call_id].copies[is_backward()] = entries
                self._captures[description.call_id].refusals[is_backward()] = refusals
            case events.LaunchRan(launch, config, reason, fusions) if counts_launches():
                self._have_run.add(call_id := launch.description.call_id)
                capture, path = self._captures.get(call_id), _find_path(launch, reason)
                self.launches.append(make_captured_entry(launch, capture, config, *path, fusions))
            case events.LaunchPacked(is_eager=True):
                self._amend_last(path=C_LAUNCHER, path_reason="no graph holds it, but the kernel has `fast_launch`")
            case events.LauncherFellBack(is_eager=True, reason=reason):
                self._amend_last(path_reason=f"no graph holds it, and `fast_launch` cannot take it: {reason}")

    def _amend_last(self, **fields: Any) -> None:
        """`fast_launch` tells which path it will take just after it has launched through Triton."""
        if counts_launches() and self.launches:
            self.launches[-1] = dataclasses.replace(self.launches[-1], **fields)

    @contextlib.contextmanager
    def record_graph(self, module: GraphModule) -> Iterator[None]:
        """Records the launches of a graph that the block compiles. They do not count if Dynamo then traces again."""
        earlier = dict(self._in_graphs)
        for name, each in module.named_modules():
            if isinstance(each, GraphModule):
                for node in each.graph.nodes:
                    self._record_node(node, in_backward="bwd_body" in name)
        try:
            yield
        except RestartAnalysis:
            self._in_graphs = earlier
            raise

    def _record_node(self, node: Node, in_backward: bool) -> None:
        is_hidden = not isinstance(node.target, LaunchOperator)
        call_ids = [each.description.call_id for each in launches_of(node)] if is_hidden else [self._identify(node)]
        for call_id in filter(self._captures.__contains__, call_ids):
            self._in_graphs[call_id], self._captures[call_id].in_backward = is_hidden, in_backward

    def _identify(self, node: Node) -> str:
        """The call id of a launch's node. A node from an exported program gets one here."""
        description = Description.from_text(node.args[0])
        if description.call_id not in self._captures:
            description = description.with_new_call_id()
            example = read_launch(node.args[0], node.kwargs).map(example_in_graph)
            self._captures[description.call_id] = Capture(line_of_node(node), example, None, {})
            node.args = (description.to_text(),)
            node.graph.owning_module.recompile()
        return description.call_id

    def finish(self, notes: Sequence[str]) -> Report:
        return Report((*self.launches, *self._list_not_run()), tuple(self.graph_breaks), tuple(notes))

    def _list_not_run(self) -> Iterator[LaunchEntry]:
        """The entries for launches that were captured but have not run.

        The body of a triton_op is traced again for each stage, so there only the line tells what has run.
        """
        lines = {(each.source, each.kernel) for each in self.launches}
        for call_id, is_hidden in self._in_graphs.items():
            capture = self._captures[call_id]
            line = capture.source, capture.example.description.kernel.short_name
            if not (call_id in self._have_run or (is_hidden and line in lines)):
                yield make_captured_entry(capture.example, capture, None, NOT_RUN, _why_not_run(capture))


def _read_capture(launch: Launch, accesses: Accesses) -> Capture:
    """Call it while the launch is being traced, since it reads the stack."""
    stack, description = LaunchStack(), launch.description
    passed = description.call_arguments(lambda *_: None).kwargs
    config = None if description.tuning else stack.config(description.kernel.resolve(), passed)
    names = {name: _variable_name(each.node) for name, each in launch.operands.items() if isinstance(each, Proxy)}
    return Capture(stack.source(), launch.map(example_in_graph), accesses, names, config)


def _variable_name(node: Node) -> str:
    """The variable that a node is named after. Dynamo calls the input `self.w` "l_self_parameters_w_"."""
    if (match := re.fullmatch(r"[lLgG]_(.*?)_?", node.name)) is None:
        return node.name
    path = re.sub(r"_(?:modules|parameters|buffers)_", ".", match[1])
    return re.sub(r"^args_(\d+)_?$", r"args[\1]", re.sub(r"^fn\.", "self.", path))  # own_frame's names


def _find_path(launch: Launch, fallback_reason: str | None) -> tuple[str, str | None]:
    """The path that a captured launch takes, and the reason for it."""
    if fallback_reason is None:
        return C_LAUNCHER, None
    device = device_of(launch).type
    if device == "cpu":
        also = "" if fallback_reason == NOT_ON_ONE_GPU else f" and {fallback_reason}"
        return INTERPRETER, f"its tensors are on the CPU{also}"
    return (NOT_RUN, "its tensors are on the meta device") if device == "meta" else (TRITON, fallback_reason)


def _why_not_run(capture: Capture) -> str:
    if capture.copies:
        return "it is compiled, but its branch, its loop or its backward pass was not reached"
    if not capture.example.description.writes:
        return "it was removed, because it writes nothing"
    return "it was removed because nothing uses what it writes, or it belongs to a backward pass that was not reached"
