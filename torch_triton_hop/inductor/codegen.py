"""Writes launches into a Python or C++ wrapper. Consecutive ones become one call of one site."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch._inductor.codegen.wrapper import CommentLine, FreeIfNotReusedLine
from torch._inductor.utils import LineContext
from torch._inductor.virtualized import V

from ..description.launch import Launch
from ..runtime import entry
from ..runtime.launcher import call_site
from ..runtime.launcher.packing import Slot, filled
from . import cpp_wrapper

# A new class of any operand has all of a run planned again.
_MOST_LAUNCHES, _MOST_OPERANDS = 64, 128
_INERT_LINES = CommentLine, FreeIfNotReusedLine, LineContext


@dataclasses.dataclass
class _Run:
    name: str
    gpu: int | None
    call: str  # its line in the wrapper
    definition: str  # and in the header
    launches: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    slots: dict[tuple[str, Any], Slot] = dataclasses.field(default_factory=dict)  # by role and code

    def add(self, template: Launch, operands: Sequence[tuple[str, Any]]) -> None:
        slots = [self.slots.setdefault(operand, Slot(len(self.slots))) for operand in operands]
        self.launches.append((template.description.to_text(), entry.dump_template(filled(template, slots))))

    def site_arguments(self) -> tuple[Any, ...]:
        return self.launches, "".join(role for role, _ in self.slots), self.gpu


def write_launch(wrapper: Any, name: str, template: Launch, slots: Sequence[tuple[str, Any]], gpu: int | None) -> None:
    """Adds the launch to the wrapper's last run if it can join that, and else to a new one."""
    operands = [(role, _operand_code(wrapper, role, value)) for role, value in slots]  # may write lines of its own
    run = getattr(wrapper, "triton_hop_run", None)
    if run is None or not _can_join(wrapper, run, gpu, len(operands)):
        run = wrapper.triton_hop_run = _start(wrapper, name, gpu)
    run.add(template, operands)
    codes = [code for _, code in run.slots]
    if V.graph.cpp_wrapper:
        run.call = _rewrite(wrapper.lines, run.call, cpp_wrapper.call_code(wrapper, run.site_arguments(), codes))
    else:
        definition = f"{run.name} = {entry.launch_site.__name__}{run.site_arguments()!r}"
        run.definition = _rewrite(outermost(wrapper).header._lines, run.definition, definition)
        run.call = _rewrite(wrapper.lines, run.call, f"{run.name}({', '.join(codes)})")


def outermost(wrapper: Any) -> Any:
    """The wrapper of the main graph, in whose module subgraphs and graph partitions become functions."""
    while getattr(wrapper, "parent_wrapper", None) is not None:
        wrapper = wrapper.parent_wrapper
    return wrapper


def _operand_code(wrapper: Any, role: str, value: Any) -> Any:
    if V.graph.cpp_wrapper:
        return cpp_wrapper.operand_code(role, value)
    return value.codegen_reference() if role == call_site.TENSOR else wrapper.codegen_sizevar(value)


def _can_join(wrapper: Any, run: _Run, gpu: int | None, operand_count: int) -> bool:
    """Whether the run has room, and only comments and frees follow it. A launch may move up past those."""
    has_room = len(run.launches) < _MOST_LAUNCHES and len(run.slots) + operand_count <= _MOST_OPERANDS
    last = next((line for line in reversed(wrapper.lines) if type(line) not in _INERT_LINES), None)
    return has_room and run.gpu == gpu and last is run.call


def _rewrite(lines: list[Any], old: str, new: str) -> str:
    """Replaces the line that is the very object `old`, and returns `new`."""
    lines[next(index for index in reversed(range(len(lines))) if lines[index] is old)] = new
    return new


def _start(wrapper: Any, name: str, gpu: int | None) -> _Run:
    """A new, empty run, with a line reserved for its call and, in Python, one for its definition."""
    if not V.graph.cpp_wrapper:
        outermost(wrapper).add_import_once(f"from {entry.__name__} import {entry.launch_site.__name__}")
        outermost(wrapper).header._lines.append(name)
    wrapper.lines.append(name)
    return _Run(name, gpu, name, name)
