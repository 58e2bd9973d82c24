"""Lowers the ops that check an exported graph. As fallback kernels they would be removed as dead."""

import itertools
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
from .cpp_literals import COMPARISON_SIGNS, string_literal
from .fx_wrapper import CallLine
from .in_place import runs_subgraph
from .ordered_ir import Chain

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
    """Calls the op that is being lowered, with the arguments that `arguments` makes of the tensors and the numbers.

    `cpp` makes the same check in C++, from the code of those.
    """

    def __init__(
        self,
        tensors: list[ir.IRNode],
        numbers: Sequence[Any],
        arguments: Callable[..., list[Any]],
        cpp: Callable[..., str] | None = None,
    ) -> None:
        inputs = self.unwrap_storage([self.realize_input(each) for each in tensors])
        # A check of data must stay out of CUDA graphs, which would replay its first outcome.
        is_on_host = not tensors or V.graph.current_node.target is assertions.raise_if
        device = torch.device("cpu") if is_on_host else tensors[0].get_device()
        super().__init__(None, ir.NoneLayout(device=device), inputs, tuple(map(sympy.sympify, numbers)))
        self.op, self.arguments, self.cpp = V.graph.current_node.target, arguments, cpp
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        numbers = list(map(sympy.sympify, self.constant_args))
        if V.graph.fx_wrapper:
            wrapper.writeline(CallLine(self.op, self.arguments(list(self.inputs), *numbers)))
            return
        tensors = [_Code(each.codegen_reference()) for each in self.inputs]
        codes = [_Code(wrapper.codegen_sizevar(each)) for each in numbers]
        if not V.graph.cpp_wrapper:
            arguments = ", ".join(map(repr, self.arguments(tensors, *codes)))
            call = f"torch.ops.{self.op}({arguments})"
            call = f"{call} if {codes[0]} else None" if self.op is assertions.raise_if else call  # spares the dispatch
            wrapper.writeline(f"{self.get_name()} = {call}")
        elif self.cpp is not None:
            wrapper.writelines(self.cpp(tensors, *codes).splitlines())


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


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
    tensors = [tensor] if other is None else [tensor, other]
    Assertion(tensors, [offset, modulus], lambda given, *numbers: [*[*given, None][:2], *numbers], _cpp_check)


@lowering.register_lowering(assertions.assert_comparison, type_promotion_kind=None)
def _lower_comparison(left: Any, name: str, right: Any, answer: bool, line: str) -> None:
    def cpp(tensors: list[str], left: str, right: str) -> str:
        message = string_literal(assertions.other_size_branch(line))
        return (
            f"if ((({left}) {COMPARISON_SIGNS[name]} ({right})) != {int(answer)}) throw std::runtime_error({message});"
        )

    Assertion([], [left, right], lambda _, left, right: [left, name, right, answer, line], cpp)


@lowering.register_lowering(assertions.raise_if, type_promotion_kind=None)
def _lower_raise(fails: Any, error: str, message: str, block: str, tensors: list[Any], numbers: Any) -> None:
    def arguments(given: list[Any], fails: Any, *numbers: Any) -> list[Any]:
        return [fails, error, message, block, given, list(numbers)]

    def cpp(tensors: list[str], fails: str, *numbers: str) -> str:
        return f"if ({fails}) throw std::runtime_error({string_literal(message)});"

    given = [each for each in tensors if each is not None]  # a token has no value
    graph, check = V.graph, Assertion(given, [fails, *(numbers or ())], arguments, cpp)
    recent = itertools.takewhile(lambda each: getattr(each, "op", None) is not check.op, graph.operations[-2::-1])
    for earlier in filter(None, [Chain.of_graph().last, *filter(_may_draw, recent)]):
        graph.additional_buffer_deps[check.get_operation_name()].add(earlier.get_name())

    def register_after_check(operation: ir.Operation) -> str:
        """What follows may count on the check, as an index does."""
        graph.additional_buffer_deps[name := type(graph).register_operation(graph, operation)].add(check.get_name())
        return name

    graph.register_operation = register_after_check
    _keep_callers(graph)


def _may_draw(operation: ir.Operation) -> bool:
    """Whether it may advance a random generator. A higher-order op has no tags to say so."""
    op, seeded = getattr(operation, "op_overload", None), torch.Tag.nondeterministic_seeded
    return runs_subgraph(operation) or (op is not None and seeded in getattr(op, "tags", [seeded]))


def _keep_callers(graph: Any) -> None:
    """The call of a subgraph is registered after its body is lowered, and is dead if its results are unused."""
    if (parent := getattr(graph, "parent", None)) is None:
        return
    original_register = parent.register_operation

    def register(operation: Any) -> str:
        if runs_subgraph(operation):
            operation.has_side_effects = lambda: True
            parent.register_operation = original_register
        return original_register(operation)

    parent.register_operation = register
    _keep_callers(parent)


@lowering.register_lowering(assertions.assert_apart, type_promotion_kind=None)
def _lower_apart(tensors: list[ir.TensorBox], groups: list[int], written: list[int]) -> None:
    if not V.graph.cpp_wrapper:  # a package checks that with its other inputs
        Assertion(tensors, [], lambda given: [given, list(groups), list(written)])


@lowering.register_lowering(assert_layout, type_promotion_kind=None)
def _lower_layout(tensor: ir.TensorBox, *traced: Any) -> None:
    """Guards, or a package's own checks, have fixed the strides of the inputs. An FX graph has neither."""
    if V.graph.fx_wrapper and V.aot_compilation and V.graph.current_node.args[0].op == "placeholder":
        Assertion([tensor], [], lambda given: [*given, *traced])
