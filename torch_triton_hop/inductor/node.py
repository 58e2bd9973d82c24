"""A launch in Inductor's IR, and the code that it becomes."""

import re
from collections.abc import Iterable
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from ..description.launch import Launch
from ..errors import UnsupportedModeError, explained
from ..runtime import site
from ..runtime.direct import choose_device
from ..runtime.plan import Slot


class TritonLaunch(ir.ExternKernel):
    """`launch` holds realized tensors, and sympy expressions or plain numbers."""

    def __init__(self, launch: Launch, written: Iterable[ir.IRNode]) -> None:
        self.slots: list[tuple[str, Any]] = []  # the role and the value of each run-time operand
        self.template = self._template(launch)
        tensors = [value for role, value in self.slots if role == site.TENSOR]
        numbers = [value for role, value in self.slots if role != site.TENSOR]
        self.devices = {tensor.get_device() for tensor in tensors}
        layout = ir.NoneLayout(device=choose_device(tensor.get_device() for tensor in tensors))
        super().__init__(None, layout, tensors, tuple(numbers))
        self.mutation_outputs = [ir.MutationOutput(layout, tensor, self) for tensor in written]
        V.graph.register_operation(self)

    def _template(self, launch: Launch) -> Launch:
        def slot_for(role: str, value: Any) -> Any:
            if isinstance(value, sympy.Integer):
                return int(value)
            if not isinstance(value, ir.IRNode | sympy.Basic):
                return value
            if isinstance(value, ir.IRNode):
                role, value = site.TENSOR, self.unwrap_storage_for_input(value)
            for index, (known_role, known) in enumerate(self.slots):
                if known_role == role and (known is value or (role != site.TENSOR and known == value)):
                    return Slot(index)
            self.slots.append((role, value))
            return Slot(len(self.slots) - 1)

        operands = {name: slot_for(site.SCALAR, value) for name, value in launch.operands.items()}
        offsets = {name: slot_for(site.OFFSET, value) for name, value in launch.offsets.items() if value != 0}
        with_slots = Launch(launch.description, launch.grid, operands, launch.descriptors, offsets)
        return with_slots.map(lambda value: slot_for(site.SIZE, value))

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_device(self) -> Any:
        return self.layout.device

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        kernel = self.template.description.kernel
        if V.graph.cpp_wrapper or V.graph.fx_wrapper:
            cause = f"The launch of `{kernel.name}` can only be part of Inductor's Python wrapper."
            raise UnsupportedModeError(explained(cause, "Turn `cpp_wrapper` off; AOTInductor is not supported."))
        name = re.sub(r"\W", "_", f"launch_{kernel.short_name}_{self.get_operation_name()}", flags=re.ASCII)
        self._define_site(_outermost(wrapper), name)
        operands = (
            value.codegen_reference() if role == site.TENSOR else wrapper.codegen_sizevar(value)
            for role, value in self.slots
        )
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{name}({', '.join(operands)})")

    def _define_site(self, wrapper: Any, name: str) -> None:
        device = self.get_device()
        gpu = device.index if device.type == "cuda" and self.devices == {device} else None
        roles = "".join(role for role, _ in self.slots)
        arguments = self.template.description.to_text(), site.dump_template(self.template), roles, gpu
        wrapper.add_import_once(f"from {site.__name__} import {site.launch_site.__name__}")
        wrapper.header.writeline(f"{name} = {site.launch_site.__name__}{arguments!r}")


def _outermost(wrapper: Any) -> Any:
    """Subgraphs and graph partitions become functions in the module of the main graph."""
    while getattr(wrapper, "parent_wrapper", None) is not None:
        wrapper = wrapper.parent_wrapper
    return wrapper
