"""Writes launches and assertions into the FX graph that Inductor makes under `fx_wrapper`."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import torch.utils._pytree as pytree
from torch._inductor import ir
from torch._inductor.codegen.wrapper import WrapperLine
from torch._inductor.codegen.wrapper_fxir import SymbolBuffer, replace_floor_div
from torch._inductor.virtualized import V
from torch.fx import Node

from ..compat import private
from ..description.launch import Launch
from ..ops.checks.assert_layout import assert_layout, layout_of
from ..ops.graph_utils import holds_launches
from ..ops.hop import COMPILING_LAUNCHES, mutation, op_values
from ..runtime.launcher.packing import fill_slots


@dataclasses.dataclass
class CallLine(WrapperLine):
    """A call of an op that returns nothing or `symbol`. Its arguments may hold IR nodes and sympy expressions."""

    op: Callable[..., None]
    args: Sequence[Any]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    symbol: sympy.Symbol | None = None

    def codegen_fx(self, converter: Any) -> Callable[[WrapperLine], None]:
        def generate(line: WrapperLine) -> None:
            args, kwargs = pytree.tree_map(lambda each: _fx_value(converter, each), (tuple(self.args), self.kwargs))
            node = converter.gm.graph.call_function(self.op, args, kwargs)
            if self.symbol is not None:
                converter._record_allocation(SymbolBuffer(self.symbol), node)
                converter._generate_size_proxy(node, self.symbol)

        return generate


def _fx_value(converter: Any, value: Any) -> Any:
    if isinstance(value, ir.IRNode):
        return converter._generate_buffer(value)
    if not isinstance(value, sympy.Basic):
        return value
    result = converter._sympy_interp(replace_floor_div(V.graph.sizevars.simplify(value)))
    return getattr(result, "node", result)  # a proxy, or a constant


def write_launch(wrapper: Any, template: Launch, slots: Sequence[tuple[str, Any]]) -> None:
    """The launch becomes a `triton_hop_mutation` again, on the buffers that Inductor has given it."""
    launch = _on_buffers(fill_slots(template, [value for _, value in slots]))
    if V.aot_compilation:
        _check_inputs(wrapper, launch)
    layouts = {"layouts": launch.layouts} if launch.layouts else {}
    wrapper.writeline(CallLine(mutation, [launch.description.to_text()], {**op_values(launch), **layouts}))


def _on_buffers(launch: Launch) -> Launch:
    """With each view as an offset into its buffer. The kernel needs only the address."""
    operands, offsets = dict(launch.operands), dict(launch.offsets)
    for name, view in launch.operands.items():
        if isinstance(view, ir.ReinterpretView):
            operands[name] = V.graph.get_buffer(view.get_name())
            offsets[name] = offsets.get(name, 0) + view.get_layout().offset * view.get_dtype().itemsize
    return dataclasses.replace(launch, operands=operands, offsets={name: at for name, at in offsets.items() if at != 0})


def patch_as_strided(original_create: Callable[..., Node]) -> Callable[..., Node]:
    """Inductor counts a view's offset from the start of the storage, though an input may start elsewhere."""

    def create_as_strided(converter: Any, tensor: Node, size: Any, stride: Any, offset: Any) -> Node:
        view, root = original_create(converter, tensor, size, stride, offset), tensor
        while root.target is torch.as_strided:
            root = root.args[0]
        if root.target is not torch.empty_strided and _has_launches(V.graph):
            with view.graph.inserting_before(view):
                start = view.graph.call_function(torch.ops.aten.sym_storage_offset.default, (root,))
                view.update_arg(3, view.graph.call_function(operator.add, (start, view.args[3])))
        return view

    return create_as_strided


def patch_wrap_triton(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """With the plugin, `wrap_triton` does not register a kernel with PyTorch's own op, which Inductor needs."""
    return lambda kernel: private.TraceableTritonKernelWrapper(kernel, None, None)


def _has_launches(graph: Any) -> bool:
    while getattr(graph, "parent", None) is not None:
        graph = graph.parent
    if not hasattr(graph, "triton_hop_has_launches"):
        graph.triton_hop_has_launches = COMPILING_LAUNCHES.get() or holds_launches(graph.module)
    return graph.triton_hop_has_launches


def _check_inputs(wrapper: Any, launch: Launch) -> None:
    """A graph that is compiled ahead of time has no guards, and a kernel counts on the strides of the examples."""
    checked = vars(wrapper).setdefault("triton_hop_checked", set())
    examples = {node.name: node.meta.get("val") for node in V.graph.graph.find_nodes(op="placeholder")}
    for buffer in (launch.operands[name] for name in launch.description.tensors):
        if (name := buffer.get_name()) in examples and name not in checked:
            checked.add(name)
            where = launch.description.kernel.location()
            wrapper.writeline(CallLine(assert_layout, [buffer, *layout_of(examples[name]), where]))
