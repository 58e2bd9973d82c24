"""What a package with launches does with its inputs, before anything else.

AOTInductor takes dtypes, strides and all that tracing has assumed of sizes on trust. A kernel that is given other
inputs reads and writes out of bounds, so these packages check.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import sympy
from torch._inductor import config
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.virtualized import V

from ...compat.private import storage_address
from ...description.parameters import dtype_name
from ...ops.checks.assert_layout import assert_layout
from ...ops.checks.shape_guards import size_conditions
from ..cpp_literals import string_literal
from ..ordered_ir import OrderedKernel
from .codegen import has_header, include_header

# In a package's metadata: treat its inputs like this even if it has no launch.
CHECKS_INPUTS = "triton_hop_checks_inputs"


def patch_wrapper_decl(original_declare: Callable[[Any], None]) -> Callable[[Any], None]:
    """Adds the checks to the package's entry point, which the wrapper declares once all its other lines are known."""

    def write_wrapper_decl(wrapper: Any) -> None:
        graph = V.graph
        is_asked = graph.aot_mode and CHECKS_INPUTS in config.aot_inductor.metadata
        if graph.is_const_graph or not (is_asked or has_header(wrapper)):
            return original_declare(wrapper)
        include_header(wrapper, graph.device_type)
        aligned = list(filter(_needs_alignment, (graph.graph_input_names[i] for i in graph.inputs_to_check or ())))
        graph.inputs_to_check = []  # AOTInductor would copy them before the checks
        original_declare(wrapper)
        with wrapper.prefix.indent():
            wrapper.prefix.writelines([*_checks(), *_stride_checks()])
            if not is_asked:  # a sticky cache has a finer test
                wrapper.prefix.writelines(list(_overlap_check(aligned)))
            for name in aligned:
                is_written = int(name in graph.mutated_inputs)
                wrapper.prefix.writeline(f"triton_hop::AlignedInput aligned_{name}({name}, {is_written});")
                wrapper.writeline(f"aligned_{name}.write_back();")

    return write_wrapper_decl


def _needs_alignment(name: str) -> bool:
    """Whether anything but a launch uses the input. A launch has a binary for any address."""
    others = (each for each in V.graph.operations if not isinstance(each, OrderedKernel))
    return any(name in (*each.get_read_names(), *_written(each)) for each in others)


def _written(operation: Any) -> list[str]:
    return [name for output in operation.get_outputs() for name in output.get_mutation_names()]


def _checks() -> Iterator[str]:
    symbols: set[sympy.Symbol] = set()
    shape_env = V.graph.sizevars.shape_env
    for position, (name, buffer) in enumerate(V.graph.graph_inputs_original.items()):
        layout = buffer.get_layout()
        sizes = [shape_env.replace(sympy.sympify(each)) for each in layout.size]
        strides = [shape_env.replace(sympy.sympify(each)) for each in layout.stride]
        symbols.update(*(each.free_symbols for each in (*sizes, *strides)))
        dtype, device = dtype_name(layout.dtype), layout.device.type
        arguments = [name, str(position), f'"a {dtype} tensor of rank {len(sizes)} on {device}"']
        arguments += [f"aoti_torch_dtype_{dtype}()", f"aoti_torch_device_type_{device}()"]
        arguments += [_int64_list(sizes), _int64_list(strides)]
        yield f"triton_hop::check_input({', '.join(arguments)});"
    for condition in size_conditions(shape_env):
        if condition.free_symbols <= symbols:
            yield _check(condition)


def _stride_checks() -> Iterator[str]:
    """`check_input` lets a dimension of size 1 have any stride."""
    for node in V.graph.graph.find_nodes(op="call_function", target=assert_layout):
        tensor, dims, strides, _ = node.args
        for dim, stride in zip(dims, strides, strict=True):
            if stride >= 0 and tensor.name in V.graph.graph_inputs:
                place = f"{V.graph.graph_input_names.index(tensor.name)}, {dim % tensor.meta['val'].dim()}"
                yield f"triton_hop::check_stride({tensor.name}, {place}, {stride});"


def _overlap_check(needing_alignment: Collection[str]) -> Iterator[str]:
    """Inputs that shared a storage in the example are kept in place, unless one is replaced by an aligned copy."""
    graph, groups = V.graph, dict[int, int]()
    examples = {node.name: node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")}
    entries = []
    for name, buffer in graph.graph_inputs_original.items():
        group = groups.setdefault(storage_address(examples[name]), len(groups))
        flags = (str(name in each).lower() for each in (graph.mutated_inputs, needing_alignment))
        entries.append(f"{{{name}, {buffer.get_dtype().itemsize}, {group}, {', '.join(flags)}}}")
    if len(entries) > 1 and not graph.mutated_inputs.isdisjoint(graph.graph_inputs_original):
        yield f"triton_hop::check_apart({{{', '.join(entries)}}});"


def _int64_list(values: list[sympy.Expr]) -> str:
    return "{" + ", ".join(f"int64_t({cexpr(each)})" for each in values) + "}"


def _check(condition: Any) -> str:
    symbols = ", ".join(sorted(map(str, condition.free_symbols)))
    cause = string_literal(f"The package holds only if {str(condition)[:200]}, but the sizes [{symbols}] are ")
    message = f'{cause} + triton_hop::listed({{{symbols}}}) + ". Export it again with such inputs."'
    return f"if (!({cexpr(condition)})) triton_hop::fail({message});"
