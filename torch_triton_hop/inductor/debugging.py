"""Shows a launch to Inductor's aids for debugging: provenance, the printer of intermediates, and profiler ranges."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.virtualized import V

from ..compat.workarounds.inductor import tracks_provenance
from ..description.launch import Launch
from ..runtime.launcher.call_site import SCALAR, TENSOR
from .cpp_literals import string_literal

_RECORD_INPUT = """\
AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_tensor_to_ivalue({tensor}, &triton_hop_inputs[{index}]));
RAIIC10IValueHandle triton_hop_input_{index}(triton_hop_inputs[{index}]);
"""
_RECORD = """\
{{
std::vector<C10IValueHandle> triton_hop_inputs({count});
{inputs}RAIIAtenRecordFunctionHandle triton_hop_range({name}, nullptr, triton_hop_inputs);
{call}
}}"""


def identifier_of(launch: Launch) -> str:
    """The kernel's name, in a form that is safe anywhere in generated code."""
    return re.sub(r"\W", "_", launch.description.kernel.short_name, flags=re.ASCII)


def provenance_comment(wrapper: Any, launches: Iterable[Launch]) -> str:
    """For the end of the line that makes the launches. Tools find that line by a kernel's name."""
    return (
        f"  {wrapper.comment} {', '.join(dict.fromkeys(map(identifier_of, launches)))}" if tracks_provenance() else ""
    )


def print_operands(
    wrapper: Any, launch: Launch, slots: Sequence[tuple[str, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Has `aot_inductor.debug_intermediate_value_printer` print or save the operands before and after the block."""
    if config.aot_inductor.debug_intermediate_value_printer == "0":
        return contextlib.nullcontext()
    types: dict[str, Any] = _buffers(slots)
    numbers = (value for role, value in slots if role == SCALAR and isinstance(value, sympy.Expr))
    types.update({wrapper.codegen_sizevar(value): int for value in numbers if value.is_integer})
    wrapper.debug_printer.set_printer_args(list(types), identifier_of(launch), list(types.values()), None)
    return wrapper.debug_printer


def profiled(call: str, launch: Launch, slots: Sequence[tuple[str, Any]]) -> str:
    """A package's call, in a range of PyTorch's profiler if `cpp.enable_kernel_profile` asks for one."""
    if not config.cpp.enable_kernel_profile:
        return call
    inputs = [_RECORD_INPUT.format(tensor=name, index=index) for index, name in enumerate(_buffers(slots))]
    name = string_literal(launch.description.kernel.short_name)
    return _RECORD.format(count=len(inputs), inputs="".join(inputs), name=name, call=call)


def _buffers(slots: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """The dtypes of the whole buffers that a launch is given, by name."""
    return {value.get_name(): V.graph.get_dtype(value.get_name()) for role, value in slots if role == TENSOR}
