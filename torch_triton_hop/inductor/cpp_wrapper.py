"""A launch under `cpp_wrapper=True`, whose C++ is a Python extension and so can call the same site."""

import json
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor.codegen.cpp_utils import cexpr

from ..runtime import entry
from ..runtime.launcher import call_site
from .cpp_literals import string_literal

# A Python error is already set when this returns early, and the wrapper's caller raises it.
_CALL = """\
static PyObject* site = nullptr;
if (site == nullptr) {{
    RAIIPyObject module(PyImport_ImportModule("{module}"));
    if (!module) return;
    site = PyObject_CallMethod(module.get(), "{factory}", "s", {arguments});
    if (site == nullptr) return;
}}
RAIIPyObject result(PyObject_CallFunction(site, "({formats})", {operands}));
if (!result) return;"""


def call_code(wrapper: Any, site_arguments: Sequence[Any], codes: Sequence[tuple[str, str]]) -> str:
    formats, operands = zip(*codes, strict=True)
    call = _CALL.format(
        module=entry.__name__,
        factory=entry.launch_site_for_cpp.__name__,
        arguments=string_literal(json.dumps(site_arguments)),
        formats="".join(formats),
        operands=", ".join(operands),
    )
    return "\n".join(wrapper.generate_scoped_gil_acquire([], call))


def operand_code(role: str, value: Any) -> tuple[str, str]:
    """The format for Py_BuildValue, and the C++ expression."""
    if role == call_site.TENSOR:
        return "L", f"reinterpret_cast<long long>(static_cast<AtenTensorHandle>({value.codegen_reference()}))"
    if not isinstance(value, sympy.Expr):
        return "N", f"PyBool_FromLong({cexpr(value)})"
    if value.is_integer:
        return "L", f"static_cast<long long>({cexpr(value)})"
    return "d", f"double({cexpr(value)})"
