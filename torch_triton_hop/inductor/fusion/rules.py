"""Makes the rules by which a launch can do the work of a pointwise kernel beside it, or says why it cannot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from ...compat.private import CeilDiv, OpOverload
from ...description.fusion import Rule
from ...description.launch import Launch
from ...description.parameters import Descriptor, Pointer, dtype_name
from ...runtime.fusion.kernels import BLOCK
from ..reinplace.liveness import memory_of
from .arithmetic import Refused
from .loop_bodies import Addressing, BodyWriter, Operands

aten = torch.ops.aten

_INT32_MAX, _BEYOND_ANY_TENSOR = 2**31 - 1, 2**60
# After these, a NaN may be gone.
_FIND_NAN = aten.isnan.default, aten.ne.Tensor, aten.eq.Tensor, aten.nan_to_num.default


class RuleMaker:
    """Traces the pointwise `nodes` once for each way in which the launch addresses the raw tensor."""

    def __init__(self, launch: Launch, raw: ir.Buffer, nodes: Sequence[SchedulerNode], operands: Operands) -> None:
        self._launch, self._raw, self._nodes, self._operands = launch, raw, nodes, operands
        self._starts = {name: _start(launch, name, raw) for name in operands_on(launch, raw)}
        self._flat = BodyWriter(nodes, raw, Addressing([raw.get_numel()], [1]), operands)
        self._by_descriptor = {
            name: BodyWriter(nodes, raw, _addressing(launch, name, start), operands)
            for name, start in self._starts.items()
            if name in launch.descriptors
        }
        written = memory_of([launch.operands[name] for name in launch.description.writes])
        if written & memory_of(self._flat.buffers):
            raise Refused("it reads another tensor that the kernel writes")

    def epilogue(self, results: Sequence[ir.Buffer], keeps_raw: bool, start: float | None) -> Rule:
        """`start` is what the raw tensor holds before the launch, or None if it is empty."""
        if start is None and not self._may_skip_unwritten(results):
            start = 0
        if start is not None and (keeps_raw or not self._pays_to_fill(results)):
            raise Refused("the result must be filled where the kernel may write nothing, which costs what it saves")
        width = self._raw.get_dtype().itemsize
        fitting = (each for each in results if each.get_dtype().itemsize == width and each.get_dtype() != torch.bool)
        carried = None if keeps_raw else next((each for each in fitting if not self._flat.moves(each)), None)
        return self._rule(
            {self._operands.name_of(each): each for each in results},
            is_epilogue=True,
            results={self._operands.name_of(each): str(self._flat.stored[each.get_name()]) for each in results},
            carried=None if carried is None else self._operands.name_of(carried),
            keeps_raw=keeps_raw,
            start=None if start is None else repr(float(start) if self._raw.dtype.is_floating_point else int(start)),
        )

    def prologue(self) -> Rule:
        results = {"": str(self._flat.stored[self._raw.get_name()])}
        return self._rule({}, is_epilogue=False, results=results, carried=None, keeps_raw=False, start=None)

    def _rule(self, stored: Mapping[str, ir.Buffer], **fields: Any) -> Rule:
        flat, count = self._flat, self._raw.get_numel()
        writers = [flat, *self._by_descriptor.values()]
        code, by_descriptor = flat.code(stored), {name: each.code(stored) for name, each in self._by_descriptor.items()}
        symbolic = [self._operands.name_of(each) for each in self._starts.values() if not each.is_number]
        if any((each.stored, each.scalars) != (flat.stored, flat.scalars) for each in writers):
            raise Refused("a descriptor covers only a row or a column of the tensor")
        return Rule(
            label=label_of(self._nodes, next(iter(self._starts)), fields["is_epilogue"]),
            dtype=dtype_name(self._raw.get_dtype()),
            starts={name: self._start_text(start) for name, start in self._starts.items()},
            size=self._operands.name_of(count),
            blocks=self._operands.name_of(CeilDiv(count, BLOCK)),
            operands=list(dict.fromkeys([*(name for each in writers for name in each.read), *symbolic])),
            scalars=flat.scalars,
            flat=code,
            by_descriptor=by_descriptor,
            is_wide=not all(map(_fits_32_bits, (self._raw, *flat.buffers, *stored.values()))),
            is_cheap=flat.is_cheap and not flat.whole_bytes and not any(map(flat.moves, stored.values())),
            options=flat.options,
            **fields,
        )

    def _start_text(self, start: sympy.Expr) -> str:
        return str(start) if start.is_number else self._operands.name_of(start)

    def _may_skip_unwritten(self, results: Sequence[ir.Buffer]) -> bool:
        """Whether garbage in the raw tensor would be garbage in each result too.

        `where(valid, raw, 0)` defines what the kernel has skipped, and so do `clamp` and `nan_to_num` together.
        """
        values = [self._flat.stored[each.get_name()] for each in results]
        are_floats = all(each.get_dtype().is_floating_point for each in (self._raw, *results))
        return are_floats and all(each.facts.keeps_nan for each in values) and not _may_find_nan(results)

    def _pays_to_fill(self, results: Sequence[ir.Buffer]) -> bool:
        """The fill reads and writes all that the rule does. Fusion saves a write and a read of the raw tensor."""
        added = self._flat.whole_bytes + sum(each.get_dtype().itemsize for each in results)
        return added <= 2 * self._raw.get_dtype().itemsize


def operands_on(launch: Launch, buffer: ir.Buffer) -> list[str]:
    return [name for name in launch.description.tensors if buffer.get_name() in memory_of(launch.operands[name])]


def label_of(nodes: Sequence[SchedulerNode], operand: str, is_epilogue: bool) -> str:
    """Such as "add, relu after `out`"."""
    origins = sorted({origin for node in nodes for origin in node.node.get_origins()})
    targets = (origin.meta.get("original_aten") or origin.target for origin in origins)
    ops = (each for each in targets if isinstance(each, OpOverload) and not each.is_view)
    names = dict.fromkeys(each.overloadpacket.__name__.replace("_to_copy", "cast") for each in ops)
    return f"{', '.join(names) or 'a copy'} {'after' if is_epilogue else 'before'} `{operand}`"


def _start(launch: Launch, operand: str, raw: ir.Buffer) -> sympy.Expr:
    """The operand's offset in the raw tensor, in elements."""
    kind, tensor = launch.description.operands[operand], launch.operands[operand]
    layout, dtype = raw.get_layout(), raw.get_dtype()
    if not isinstance(kind, Pointer | Descriptor) or kind.dtype != dtype_name(dtype) or dtype == torch.bool:
        raise Refused("the kernel is given the tensor as an address, as another dtype or as bools")
    if "." in operand:
        raise Refused("the kernel is given the tensor in a tuple")
    is_equal, offset = V.graph.sizevars.statically_known_equals, sympy.sympify(launch.offsets.get(operand, 0))
    is_whole = tensor.get_name() == raw.get_name() and is_equal(tensor.get_layout().offset, 0)
    if type(layout) is not ir.FixedLayout or not is_whole or not is_equal(layout.storage_size(), raw.get_numel()):
        raise Refused("the kernel's tensor has gaps, or is a part of another")
    if not V.graph.sizevars.statically_known_multiple_of(offset, dtype.itemsize):
        raise Refused("the kernel is given an address between two elements")
    return offset // dtype.itemsize if offset.is_number else sympy.expand(offset / dtype.itemsize)


def _addressing(launch: Launch, operand: str, start: sympy.Expr) -> Addressing:
    fields: Mapping[str, Any] = launch.descriptors[operand]
    variants = launch.description.tuning.variants if launch.description.tuning else ()
    set_by_hooks = {field for variant in variants for field in variant.fields.get(operand, ())}
    if set_by_hooks - {"block_shape"} or fields.keys() - {"shape", "strides", "block_shape", "padding"}:
        raise Refused("a config's hook changes the descriptor's layout, or the descriptor changes its values")
    shape, strides = (list(map(sympy.sympify, fields[name])) for name in ("shape", "strides"))
    extent = sympy.sympify(sum(map(sympy.Mul, shape, strides))).xreplace(V.graph.sizevars.backed_var_to_val)
    if extent.is_number and extent > _BEYOND_ANY_TENSOR:
        raise Refused("the descriptor counts on addresses that wrap around, as a ragged one does")
    return Addressing(shape, strides, start, is_masked=False)


def _fits_32_bits(buffer: ir.Buffer) -> bool:
    """On a GPU this guards the size, as Inductor would for its own kernel."""
    sizevars, size = V.graph.sizevars, buffer.get_layout().storage_size()
    if sizevars.statically_known_leq(size, _INT32_MAX):
        return True
    has_hint = sympy.sympify(size).free_symbols <= sizevars.backed_var_to_val.keys()
    return buffer.get_device().type == "cuda" and has_hint and sizevars.evaluate_expr(sympy.Le(size, _INT32_MAX))


def _may_find_nan(results: Sequence[ir.Buffer]) -> bool:
    """Whether the graph looks for NaN anywhere from these results on."""
    if not hasattr(V.graph, "triton_hop_before_nan"):
        found = V.graph.triton_hop_before_nan = set()
        for node in reversed(V.graph.graph.nodes):
            if node.target in _FIND_NAN or not found.isdisjoint(node.users):
                found.add(node)
    return any(not V.graph.triton_hop_before_nan.isdisjoint(each.get_origins()) for each in results)


def constant_in(node: Any) -> float | None:
    """The number with which a scheduler node fills its buffer, if that is all that it does."""
    if type(node) is not SchedulerNode or node.is_reduction() or node.read_writes.reads:
        return None
    calls = [each for each in node._body.root_block.graph.nodes if each.op == "call_method"]
    if [each.target for each in calls] != ["constant", "store"]:
        return None
    value = calls[0].args[1]
    return None if value == 0 and math.copysign(1, value) < 0 else value  # Triton would drop the sign
