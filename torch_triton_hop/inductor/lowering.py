"""Lowers launches. The functional op too writes its bases in place, unless something still needs their old values."""

from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V

from ..compat.features import CUDA_GRAPHS, INDUCTOR, PACKAGES
from ..compat.private import is_non_overlapping_and_dense_or_false
from ..description.launch import Launch
from ..description.parameters import Descriptor
from ..ops.distances import byte_distance
from ..ops.hop import Base, functional, in_place, read_bases, read_launch
from ..ops.in_place.operators import claim
from ..ops.symfloat import float_in
from .in_place import before_write
from .launch_ir import TritonLaunch
from .reinplace.liveness import is_input, memory_of, realize_readers_of, why_input_is_kept, why_not_overwrite
from .reinplace.report import RemainingCopy, copies_for_ref, name_of, note_copy
from .strides import expression, with_strides

aten = torch.ops.aten

lowering.register_lowering(float_in, type_promotion_kind=None)(lowering._local_scalar_dense)


@lowering.register_lowering(byte_distance, type_promotion_kind=None)
def _lower_distance(view: ir.TensorBox, base: ir.TensorBox) -> sympy.Expr:
    return expression(V.graph.current_node.meta["val"])


@lowering.register_lowering(functional, type_promotion_kind=None)
def _lower_functional(description: str, **values: Any) -> tuple[ir.TensorBox, ...]:
    _require_features()
    launch, bases = read_launch(description, values), read_bases(description, values)
    copies: list[RemainingCopy] = []
    tensors = [_place(launch, base, copies) for base in bases]
    _separate(bases, tensors, copies)
    operands = {name: tensor for base, tensor in zip(bases, tensors, strict=True) for name in base.operands}
    operands.update(_whole_floats(launch))
    written = tuple(tensor for base, tensor in zip(bases, tensors, strict=True) if base.written)
    realize_readers_of(written)
    TritonLaunch(launch.with_operands(operands), written, copies)
    return written


@lowering.register_lowering(in_place, type_promotion_kind=None)
def _lower_in_place(description: str, **values: Any) -> None:
    _require_features()
    launch, bases = read_launch(description, values), read_bases(description, values)
    tensors = [with_strides(launch.operands[base.operands[0]], base.strides) for base in bases]
    operands = {name: tensor for base, tensor in zip(bases, tensors, strict=True) for name in base.operands}
    written = [tensor for base, tensor in zip(bases, tensors, strict=True) if base.written]
    before_write(written)
    launch = launch.with_operands({**operands, **_whole_floats(launch)})
    copies = [each for base, ref in zip(bases, tensors, strict=True) for each in copies_for_ref(ref, _name(base))]
    TritonLaunch(launch, written, copies, is_ordered=True)


@lowering.register_lowering(claim, type_promotion_kind=None)
def _lower_claim(value: ir.TensorBox, serial: int, after: None = None) -> ir.TensorBox:
    source, strides = V.graph.current_node.args[0], V.graph.current_node.meta["val"].stride()
    ref = with_strides(value, strides)
    if reason := why_input_is_kept() if is_input(ref) else why_not_overwrite(ref):
        ref = _new_memory(ref, source, strides)
        if not _is_uninitialized(source):
            note_copy(ref, reason)
    realize_readers_of(ref)
    return ref


def _require_features() -> None:
    INDUCTOR.require()
    PACKAGES.require(V.graph.aot_mode)
    CUDA_GRAPHS.require(config.triton.cudagraphs)


def _fx_node(operand: str) -> torch.fx.Node:
    return V.graph.current_node.kwargs["arguments"][operand]


def _name(base: Base) -> str:
    return name_of(base, V.graph.current_node)


def _whole_floats(launch: Launch) -> dict[str, float]:
    """The float operands that sympy has made integers of, as it does of `size * 0.0`, as floats again."""
    whole = (name for name, value in launch.operands.items() if isinstance(value, sympy.Integer))
    floats = (name for name in whole if isinstance(_fx_node(name).meta["val"], float | torch.SymFloat))
    return {name: float(launch.operands[name]) for name in floats}


def _place(launch: Launch, base: Base, copies: list[RemainingCopy]) -> ir.TensorBox:
    """The memory that the kernel gets for a base.

    Inductor folds `y.copy_(x)` into `x`. The copy comes back here if the kernel could tell.
    """
    given = launch.operands[base.operands[0]]
    tensor = with_strides(given, base.strides)
    if memory_of(tensor) != memory_of(given):
        copies.append(RemainingCopy(_name(base), "Inductor holds it with other strides than the kernel counts on"))
    if _misaligns_descriptor(launch, base):
        return _copy(tensor, base, "Inductor holds it at an address that is not aligned for a descriptor", copies)
    if base.written and (reason := why_not_overwrite(tensor)):
        return _copy(tensor, base, reason, copies)
    return tensor


def _separate(bases: list[Base], tensors: list[ir.TensorBox], copies: list[RemainingCopy]) -> None:
    """Where Inductor has merged a written base with one that eager keeps apart, puts a copy of that in `tensors`."""
    memories = [memory_of(tensor) for tensor in tensors]
    for index, base in enumerate(bases):
        if not base.written:
            continue
        for other in range(len(bases)):
            if other != index and memories[index] & memories[other]:
                reason = f"Inductor has merged it with `{_name(base)}`, which the launch writes"
                tensors[other] = _copy(tensors[other], bases[other], reason, copies)
                memories[other] = memory_of(tensors[other])


def _misaligns_descriptor(launch: Launch, base: Base) -> bool:
    example = _fx_node(base.operands[0]).meta["val"]
    start = expression(example.storage_offset()) * example.element_size()
    described = (name for name in base.operands if isinstance(launch.description.operands[name], Descriptor))
    addresses = (sympy.sympify(start + launch.offsets[name]) for name in described)
    hints = (address.xreplace(V.graph.sizevars.backed_var_to_val) for address in addresses)
    return any(hint.is_number and hint % 16 != 0 for hint in hints)


def _copy(tensor: ir.TensorBox, base: Base, reason: str, copies: list[RemainingCopy]) -> ir.TensorBox:
    """New memory with the base's value and eager's strides. If that takes a copy, it is noted in `copies`."""
    node = _fx_node(base.operands[0])
    if not _is_uninitialized(node):
        copies.append(RemainingCopy(_name(base), reason))
    return _new_memory(tensor, node, base.strides)


def _new_memory(tensor: ir.TensorBox, node: torch.fx.Node, eager_strides: Any) -> ir.TensorBox:
    size, strides = tensor.get_size(), [expression(stride) for stride in eager_strides]
    if _is_uninitialized(node):
        return lowering.empty_strided(size, strides, dtype=tensor.get_dtype(), device=tensor.get_device())
    if is_non_overlapping_and_dense_or_false(node.meta["val"]):
        return with_strides(lowering.clone(tensor), strides)
    # The kernel can see the gaps between the elements too.
    storage, layout = ir.as_storage_and_layout(tensor)
    extent = ir.FixedLayout(layout.device, layout.dtype, size, strides).storage_size()
    flat = ir.FixedLayout(layout.device, layout.dtype, [extent], [sympy.S.One], layout.offset)
    copy = with_strides(lowering.clone(ir.TensorBox(ir.ReinterpretView(data=storage, layout=flat))), [1])
    return lowering.as_strided(copy, size, strides)


def _is_uninitialized(node: torch.fx.Node) -> bool:
    if node.target is aten.permute.default:
        return _is_uninitialized(node.args[0])
    return node.target in (aten.empty.memory_format, aten.empty_strided.default)
