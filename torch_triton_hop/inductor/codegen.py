"""Writes launches into a Python or C++ wrapper. A batch of them is one call of a call site."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import WrapperLine
from torch._inductor.virtualized import V

from ..description.fusion import Fusion
from ..description.launch import Launch
from ..runtime import entry
from ..runtime.launcher import call_site
from ..runtime.launcher.packing import Slot, fill_slots
from .cpp_literals import string_literal
from .debugging import provenance_comment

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
class _Member:
    template: Launch
    fusion: Fusion
    operands: Sequence[tuple[str, Any]]  # the role and the code of each

    def texts(self, slots: dict[tuple[str, Any], Slot]) -> tuple[str, ...]:
        template = fill_slots(self.template, [slots[each] for each in self.operands])
        texts = self.template.description.to_text(), entry.dump_template(template)
        return (*texts, self.fusion.text) if self.fusion else texts


@dataclasses.dataclass
class BatchLine(WrapperLine):
    """It starts with one launch, and batches.py joins it with others."""

    wrapper: Any
    name: str
    gpu: int | None
    members: list[_Member]
    operands: dict[tuple[str, Any], None]

    def take_over(self, later: "BatchLine") -> None:
        self.members += later.members
        self.operands |= later.operands

    def codegen(self, code: Any) -> None:
        slots = {operand: Slot(index) for index, operand in enumerate(self.operands)}
        arguments = [each.texts(slots) for each in self.members], "".join(role for role, _ in slots), self.gpu
        codes = [text for _, text in slots]
        if V.graph.cpp_wrapper:
            call = _cpp_call(self.wrapper, arguments, codes)
        else:
            outermost(self.wrapper).header.writeline(f"{self.name} = {entry.launch_site.__name__}{arguments!r}")
            call = f"{self.name}({', '.join(codes)})"
        code.writeline(call + provenance_comment(self.wrapper, (each.template for each in self.members)))


def write_launch(
    wrapper: Any, name: str, template: Launch, fusion: Fusion, slots: Sequence[tuple[str, Any]], gpu: int | None
) -> None:
    operands = [(role, _operand_code(wrapper, role, value)) for role, value in slots]  # may write lines of its own
    if not V.graph.cpp_wrapper:
        outermost(wrapper).add_import_once(f"from {entry.__name__} import {entry.launch_site.__name__}")
    wrapper.writeline(BatchLine(wrapper, name, gpu, [_Member(template, fusion, operands)], dict.fromkeys(operands)))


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
