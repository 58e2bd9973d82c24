"""Lowers the ops that check an exported graph. As fallback kernels they would be removed as dead."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ..ops.checks import assertions
from ..ops.checks.assert_layout import assert_layout
from .aoti.codegen import include_header
from .codegen import outermost
from .cpp_literals import string_literal

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CHECK = """\
{{
    int64_t addresses[2] = {{}};
    int64_t count;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel({tensor}, &count));
    {reads}
    int64_t address = addresses[0] + {offset};
    if (count && {broken}) throw std::runtime_error({message});
}}"""


class Assertion(ir.ExternKernel):
    """`lines` makes the code from the names of the tensors and the text of the numbers."""

    def __init__(self, tensors: list[ir.IRNode], numbers: Sequence[Any], lines: Callable[..., list[str]]) -> None:
        inputs = self.unwrap_storage([self.realize_input(each) for each in tensors])
        device = tensors[0].get_device() if tensors else torch.device("cpu")
        super().__init__(None, ir.NoneLayout(device=device), inputs, tuple(map(sympy.sympify, numbers)))
        self.lines = lines
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        tensors = [each.codegen_reference() for each in self.inputs]
        lines = self.lines(tensors, *map(wrapper.codegen_sizevar, map(sympy.sympify, self.constant_args)))
        wrapper.writelines(lines if V.graph.cpp_wrapper else [f"{self.get_name()} = {line}" for line in lines])


def _cpp_check(tensors: list[str], offset: str, modulus: str) -> str:
    read = "addresses[{index}] = triton_hop::EagerAddress({tensor});"
    if V.graph.aot_mode:
        include_header(outermost(V.graph.wrapper_code), V.graph.device_type)
    else:
        read = "AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr({tensor}, (void**)&addresses[{index}]));"
    return _CHECK.format(
        tensor=tensors[0],
        reads=" ".join(read.format(index=index, tensor=each) for index, each in enumerate(tensors)),
        offset=offset,
        broken=f"address % {modulus}" if len(tensors) == 1 else "address == addresses[1]",
        message=string_literal(assertions.BROKEN_ASSUMPTION),
    )


@lowering.register_lowering(assertions.assert_address, type_promotion_kind=None)
def _lower_assertion(tensor: ir.TensorBox, other: ir.TensorBox | None, offset: Any, modulus: int) -> None:
    def lines(tensors: list[str], offset: str, modulus: str) -> list[str]:
        if V.graph.cpp_wrapper:
            return _cpp_check(tensors, offset, modulus).splitlines()
        return [f"torch.ops.triton_hop.assert_address({', '.join([*tensors, 'None'][:2])}, {offset}, {modulus})"]

    Assertion([tensor] if other is None else [tensor, other], [offset, modulus], lines)


@lowering.register_lowering(assertions.assert_comparison, type_promotion_kind=None)
def _lower_comparison(left: Any, name: str, right: Any, answer: bool, line: str) -> None:
    def lines(tensors: list[str], left: str, right: str) -> list[str]:
        if not V.graph.cpp_wrapper:
            return [f"torch.ops.triton_hop.assert_comparison({left}, {name!r}, {right}, {answer}, {line!r})"]
        message = string_literal(assertions.other_size_branch(line))
        return [f"if ((({left}) {_SIGNS[name]} ({right})) != {int(answer)}) throw std::runtime_error({message});"]

    Assertion([], [left, right], lines)


@lowering.register_lowering(assertions.assert_apart, type_promotion_kind=None)
def _lower_apart(tensors: list[ir.TensorBox], groups: list[int], written: list[int]) -> None:
    if not V.graph.cpp_wrapper:  # a package checks that with its other inputs
        call = f"torch.ops.triton_hop.assert_apart([{{}}], {list(groups)}, {list(written)})"
        Assertion(tensors, [], lambda names: [call.format(", ".join(names))])


@lowering.register_lowering(assert_layout, type_promotion_kind=None)
def _lower_layout(tensor: ir.TensorBox, *traced: Any) -> None:
    """Guards, or a package's own checks, have fixed the strides of the inputs."""
