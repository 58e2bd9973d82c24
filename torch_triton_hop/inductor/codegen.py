"""Writes launches into a Python or C++ wrapper. Consecutive ones form a batch, which is one call of a call site."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import CommentLine, FreeIfNotReusedLine
from torch._inductor.utils import LineContext
from torch._inductor.virtualized import V

from ..description.fusion import Fusion
from ..description.launch import Launch
from ..runtime import entry
from ..runtime.launcher import call_site
from ..runtime.launcher.packing import Slot, fill_slots
from .cpp_literals import string_literal
from .debugging import provenance_comment

# A new class of any operand has the whole batch packed again.
_MOST_LAUNCHES, _MOST_OPERANDS = 64, 128
_INERT_LINES = FreeIfNotReusedLine, LineContext

# With `cpp_wrapper=True` the C++ is a Python extension, and so can use the same call site.
# A Python error is already set when this returns early, and the wrapper's caller raises it.
_CPP_CALL = """\
static PyObject* site = nullptr;
if (site == nullptr) {{
    RAIIPyObject module(PyImport_ImportModule("{module}"));
    if (!module) return;
    site = PyObject_CallMethod(module.get(), "{factory}", "s", {arguments});
    if (site == nullptr) return;
}}
RAIIPyObject result(PyObject_CallFunction(site, "({formats})", {operands}));
if (!result) return;"""


@dataclasses.dataclass
class _Batch:
    name: str
    gpu: int | None
    call: str  # its line in the wrapper
    definition: str  # and in the header
    templates: list[Launch] = dataclasses.field(default_factory=list)
    launches: list[tuple[str, ...]] = dataclasses.field(default_factory=list)
    slots: dict[tuple[str, Any], Slot] = dataclasses.field(default_factory=dict)  # by role and code

    def add(self, template: Launch, fusion: Fusion, operands: Sequence[tuple[str, Any]]) -> None:
        slots = [self.slots.setdefault(operand, Slot(len(self.slots))) for operand in operands]
        self.templates.append(template)
        texts = template.description.to_text(), entry.dump_template(fill_slots(template, slots))
        self.launches.append((*texts, fusion.text) if fusion else texts)

    def call_site_arguments(self) -> tuple[Any, ...]:
        return self.launches, "".join(role for role, _ in self.slots), self.gpu


def write_launch(
    wrapper: Any, name: str, template: Launch, fusion: Fusion, slots: Sequence[tuple[str, Any]], gpu: int | None
) -> None:
    """Adds the launch to the wrapper's last batch if it can join that, and else to a new one."""
    operands = [(role, _operand_code(wrapper, role, value)) for role, value in slots]  # may write lines of its own
    batch = getattr(wrapper, "triton_hop_batch", None)
    if batch is None or not _can_join(wrapper, batch, gpu, len(operands)):
        batch = wrapper.triton_hop_batch = _start_batch(wrapper, name, gpu)
    batch.add(template, fusion, operands)
    codes, kernels = [code for _, code in batch.slots], provenance_comment(wrapper, batch.templates)
    if V.graph.cpp_wrapper:
        call = _cpp_call(wrapper, batch.call_site_arguments(), codes)
    else:
        definition = f"{batch.name} = {entry.launch_site.__name__}{batch.call_site_arguments()!r}"
        batch.definition = _rewrite(outermost(wrapper).header._lines, batch.definition, definition)
        call = f"{batch.name}({', '.join(codes)})"
    batch.call = _rewrite(wrapper.lines, batch.call, call + kernels)
    _move_below_comments(wrapper, batch.call)


def outermost(wrapper: Any) -> Any:
    """The wrapper of the main graph, in whose module subgraphs and graph partitions become functions."""
    while getattr(wrapper, "parent_wrapper", None) is not None:
        wrapper = wrapper.parent_wrapper
    return wrapper


def _operand_code(wrapper: Any, role: str, value: Any) -> Any:
    if V.graph.cpp_wrapper:
        return _cpp_operand(role, value)
    return value.codegen_reference() if role == call_site.TENSOR else wrapper.codegen_sizevar(value)


def _cpp_call(wrapper: Any, call_site_arguments: Sequence[Any], codes: Sequence[tuple[str, str]]) -> str:
    formats, operands = zip(*codes, strict=True)
    call = _CPP_CALL.format(
        module=entry.__name__,
        factory=entry.launch_site_for_cpp.__name__,
        arguments=string_literal(json.dumps(call_site_arguments)),
        formats="".join(formats),
        operands=", ".join(operands),
    )
    return "\n".join(wrapper.generate_scoped_gil_acquire([], call))


def _cpp_operand(role: str, value: Any) -> tuple[str, str]:
    """The format for Py_BuildValue, and the C++ expression."""
    if role == call_site.TENSOR:
        return "L", f"reinterpret_cast<long long>(static_cast<AtenTensorHandle>({value.codegen_reference()}))"
    if not isinstance(value, sympy.Expr):
        return "N", f"PyBool_FromLong({cexpr(value)})"
    if value.is_integer:
        return "L", f"static_cast<long long>({cexpr(value)})"
    return "d", f"double({cexpr(value)})"


def _can_join(wrapper: Any, batch: _Batch, gpu: int | None, operand_count: int) -> bool:
    """Whether the batch has room, and only comments and frees follow it. A launch may move up past those."""
    has_room = len(batch.launches) < _MOST_LAUNCHES and len(batch.slots) + operand_count <= _MOST_OPERANDS
    lines = (line for line in reversed(wrapper.lines) if type(line) not in _INERT_LINES)
    last = next((line for line in lines if not _is_comment(wrapper, line)), None)
    return has_room and batch.gpu == gpu and last is batch.call


def _rewrite(lines: list[Any], old: str, new: str) -> str:
    """Replaces the line that is the very object `old`, and returns `new`."""
    lines[_position(lines, old)] = new
    return new


def _move_below_comments(wrapper: Any, call: str) -> None:
    """The comments of each launch that joins a batch go above the call, where tools look for them."""
    start = _position(wrapper.lines, call)
    wrapper.lines[start:] = sorted(wrapper.lines[start:], key=lambda line: not _is_comment(wrapper, line))


def _is_comment(wrapper: Any, line: Any) -> bool:
    return type(line) is CommentLine or (type(line) is str and line.startswith(wrapper.comment) and "\n" not in line)


def _position(lines: list[Any], line: str) -> int:
    return next(index for index in reversed(range(len(lines))) if lines[index] is line)


def _start_batch(wrapper: Any, name: str, gpu: int | None) -> _Batch:
    """A new, empty batch, with a line reserved for its call and, in Python, one for its definition."""
    if not V.graph.cpp_wrapper:
        outermost(wrapper).add_import_once(f"from {entry.__name__} import {entry.launch_site.__name__}")
        outermost(wrapper).header._lines.append(name)
    wrapper.lines.append(name)
    return _Batch(name, gpu, name, name)
