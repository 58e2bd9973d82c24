"""Virtual pointers and descriptors, which a kernel takes for real ones, and whose loads and stores run a rule.

One holds the real value, the offset of each element in the raw tensor, and the rule's operands. It has no handle, so
what is not modelled here, such as an atomic or a cast, fails to compile. The compiler and the interpreter share
`TritonSemantic`, so both run this code.
"""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language import core
from triton.language.semantic import TritonSemantic

VECTOR_BYTES = 16

_HANDLERS: dict[str, Callable[..., Any]] = {}  # by method of TritonSemantic


class NotVirtual(Exception):
    """The kernel does something with a fused operand that a rule cannot follow."""


class NoHandle:
    """Triton's builder rejects it, and names its class in the error."""

    def set_attr(self, name: str, value: Any) -> None:
        """The interpreter sets hints like this, without asking the semantic layer."""


@dataclasses.dataclass(frozen=True)
class Role:
    """What is known of a virtual value when it is compiled."""

    operand: str
    rule: Any  # a jitted function; with None, the kernel must compile to what it does with the real value
    is_stored: bool
    is_carrier: bool  # what the rule returns is stored through the real value
    block: tuple[int, ...] = ()  # of a block pointer or a descriptor
    pads_with_nan: bool = False


class VirtualType(core.base_type):
    """It includes the role, so Triton compiles a helper anew for each fused operand, and refuses to merge two."""

    def __init__(self, kind: type, role: Role, parts: Any) -> None:
        self._kind, self._role, self._parts = kind, role, parts

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "to_ir":
            raise AttributeError(name)
        return getattr(self._parts.types[0], name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VirtualType) and self.mangle() == other.mangle()

    def __hash__(self) -> int:
        return hash(self.mangle())

    def mangle(self) -> str:
        role = repr((self._role.operand, self._role.block, self._role.pads_with_nan))
        return f"V{hashlib.sha256(role.encode()).hexdigest()[:12]}{self._parts.mangle()}V"

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        self._parts._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[Any, int]:
        parts, cursor = self._parts._unflatten_ir(handles, cursor)
        return self._kind(self._role, *parts), cursor


class Virtual:
    """`place` is empty without a rule and in a host descriptor. Else it starts with the offset.

    A block pointer or a device descriptor adds its sizes and strides to that, and a block pointer then its corner.
    """

    handle = NoHandle()

    def __init__(self, role: Role, real: Any, place: Iterable[Any], operands: Iterable[Any]) -> None:
        self.role, self.real, self.place, self.operands = role, real, list(place), list(operands)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "strides", "numel"):
            return getattr(self.real, name)
        raise AttributeError(name)

    @property
    def type(self) -> VirtualType:
        return VirtualType(self.__class__, self.role, self._parts().type)

    def _parts(self) -> Any:
        return core.tuple([self.real, core.tuple(self.place), core.tuple(self.operands)])

    def _flatten_ir(self, handles: list[Any]) -> None:
        self._parts()._flatten_ir(handles)

    def _set_name(self, builder: Any, name: str) -> None:
        pass

    def changed(self, real: Any, of_offset: Callable[[Any], Any]) -> "Virtual":
        return self.__class__(self.role, real, map(of_offset, self.place), self.operands)

    def has_rule_for(self, is_store: bool) -> bool:
        if self.role.is_stored != is_store:
            raise NotVirtual(f"the kernel also {'writes' if is_store else 'reads'} `{self.role.operand}`")
        return self.role.rule is not None

    def apply(self, semantic: Any, value: Any, coordinates: Sequence[Any], mask: Any) -> Any:
        arguments = [value, mask, *coordinates, *self.operands]
        if (generator := getattr(semantic, "triton_hop_generator", None)) is None:  # it is the interpreter's
            return self.role.rule(*arguments)
        arguments = [tl.constexpr(None) if each is None else each for each in arguments]
        return generator().call_JitFunction(self.role.rule, arguments, {})


class VirtualPointer(Virtual, tl.tensor):
    pass


class VirtualDescriptor(Virtual, tl.tensor_descriptor):
    block_type = property(lambda self: self.real.block_type)
    block_shape = property(lambda self: self.real.block_shape)
    dtype = property(lambda self: self.real.dtype)


@core.builtin
def virtual(
    real: Any, operand: Any, rule: Any, flags: Any, start: Any, operands: Any, _semantic: Any = None
) -> Virtual:
    """What a wrapper passes for an operand. `flags` are those of `Role`; a host descriptor's rule knows its start."""
    is_stored, is_carrier, pads_with_nan = map(_plain, flags)
    role = Role(_plain(operand), _plain(rule), is_stored, is_carrier, (), pads_with_nan)
    if isinstance(real, tl.tensor_descriptor):
        return VirtualDescriptor(dataclasses.replace(role, block=_sizes(real.block_shape)), real, [], operands)
    return VirtualPointer(role, real, [] if role.rule is None else [start], operands)


@functools.cache
def install_hooks() -> None:
    """They act only on virtual values, and they stay, since compiled code may outlive `uninstall()`."""
    for name, handler in _HANDLERS.items():
        if hasattr(TritonSemantic, name):
            setattr(TritonSemantic, name, _hooked(getattr(TritonSemantic, name), handler))
    original_init = CodeGenerator.__init__

    @functools.wraps(original_init)
    def init(generator: Any, *args: Any, **kwargs: Any) -> None:
        original_init(generator, *args, **kwargs)
        generator.semantic.triton_hop_generator = weakref.ref(generator)  # only it can call a jitted function

    CodeGenerator.__init__ = init


def _hooked(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(semantic: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Virtual) for each in args[:2]):
            return handler(semantic, functools.partial(original, semantic), *args, **kwargs)
        return original(semantic, *args, **kwargs)

    return method


def _handles(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _sizes(shape: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(_plain, shape))


def _as_index(semantic: Any, value: Any, offset: Any) -> Any:
    """An offset may wrap around on the way. Only one that is accessed must fit."""
    return semantic.cast(semantic.to_tensor(_plain(value)), offset.dtype)


@_handles("add")
def _add(semantic: Any, add: Any, left: Any, right: Any, *rest: Any) -> Virtual:
    pointer, distance = (left, right) if isinstance(left, Virtual) else (right, left)
    real = add(pointer.real, distance, *rest)
    return pointer.changed(real, lambda offset: add(offset, _as_index(semantic, distance, offset), False))


@_handles("sub")
def _sub(semantic: Any, sub: Any, pointer: Virtual, distance: Any, *rest: Any) -> Virtual:
    negated = semantic.minus(semantic.to_tensor(_plain(distance)))  # in its own type, as Triton does it
    real = sub(pointer.real, distance, *rest)
    return pointer.changed(real, lambda offset: semantic.add(offset, _as_index(semantic, negated, offset), False))


@_handles("expand_dims", "broadcast_impl_shape", "splat", "reshape", "permute")
def _rearrange(semantic: Any, rearrange: Any, pointer: Virtual, *args: Any, **kwargs: Any) -> Virtual:
    if args and args[-1] is True:
        raise NotVirtual("the kernel lets Triton reorder the pointers")  # and so their offsets in another way
    return pointer.changed(rearrange(pointer.real, *args, **kwargs), lambda each: rearrange(each, *args, **kwargs))


@_handles("max_contiguous", "max_constancy")
def _hint_run(semantic: Any, hint: Any, pointer: Virtual, lengths: Sequence[int]) -> Virtual:
    return pointer.changed(hint(pointer.real, lengths), lambda offset: hint(offset, lengths))


@_handles("multiple_of")
def _hint_alignment(semantic: Any, hint: Any, pointer: Virtual, divisors: Sequence[int]) -> Virtual:
    """A hint on a pointer counts bytes, and no more is known of the tensor's own alignment than a vector's."""
    itemsize = pointer.dtype.element_ty.primitive_bitwidth // 8
    in_elements = [max(min(each, VECTOR_BYTES) // itemsize, 1) for each in divisors]
    return pointer.changed(hint(pointer.real, divisors), lambda offset: hint(offset, in_elements))


@_handles("make_tensor_descriptor")
def _make_descriptor(
    semantic: Any, make: Any, base: Virtual, shape: Any, strides: Any, block: Any, padding: Any = "zero"
) -> Virtual:
    role = dataclasses.replace(base.role, block=_sizes(block), pads_with_nan=_plain(padding) == "nan")
    real = make(base.real, shape, strides, block, padding)
    return VirtualDescriptor(role, real, _with_geometry(semantic, base, shape, strides), base.operands)


@_handles("make_block_ptr")
def _make_block_pointer(
    semantic: Any, make: Any, base: Virtual, shape: Any, strides: Any, corner: Any, block: Any, order: Any
) -> Virtual:
    real = make(base.real, shape, strides, corner, block, order)
    role = dataclasses.replace(base.role, block=_sizes(real.type.element_ty.shape))
    return VirtualPointer(role, real, _with_geometry(semantic, base, shape, strides, corner), base.operands)


def _with_geometry(semantic: Any, base: Virtual, *groups: Any) -> list[Any]:
    if not base.place:
        return []
    (offset,) = base.place
    return [offset, *(_as_index(semantic, each, offset) for group in groups for each in _items(group))]


def _items(group: Any) -> list[Any]:
    """A block pointer with one dimension may be given a number for a tuple."""
    return list(group) if isinstance(group, core.tuple | tuple | list) else [group]


@_handles("advance")
def _advance(semantic: Any, advance: Any, pointer: Virtual, steps: Any) -> Virtual:
    fixed, corner = pointer.place[: -len(pointer.role.block)], pointer.place[-len(pointer.role.block) :]
    pairs = zip(corner, _items(steps), strict=False)
    moved = [semantic.add(each, _as_index(semantic, step, each), False) for each, step in pairs]
    return VirtualPointer(pointer.role, advance(pointer.real, steps), [*fixed, *moved], pointer.operands)


def _coordinates(semantic: Any, block: Sequence[int], corner: Sequence[Any]) -> list[Any]:
    """For each dimension of a block, its indices, shaped so that they broadcast against the others."""
    coordinates = []
    for dimension, (size, first) in enumerate(zip(block, corner, strict=True)):
        indices = semantic.add(semantic.arange(0, size), semantic.to_tensor(_plain(first)), False)
        for other in range(len(block)):
            indices = indices if other == dimension else semantic.expand_dims(indices, other)
        coordinates.append(indices)
    return coordinates


def _locate_block(semantic: Any, block: Virtual, corner: Sequence[Any], checked: Iterable[int]) -> tuple[Any, Any]:
    """The coordinates and the mask to give the rule for a block. That of a host descriptor makes its own mask."""
    coordinates = _coordinates(semantic, block.role.block, corner)
    if not block.place:
        return coordinates, None
    rank = len(coordinates)
    offset, shape, strides = block.place[0], block.place[1 : 1 + rank], block.place[1 + rank : 1 + 2 * rank]
    mask = semantic.full(list(block.role.block), True, tl.int1)
    for each, stride in zip(coordinates, strides, strict=True):
        offset = semantic.add(offset, semantic.mul(each, stride, False), False)
    for dimension in checked:
        each = coordinates[dimension]
        is_inside = semantic.and_(semantic.greater_equal(each, 0), semantic.less_than(each, shape[dimension]))
        mask = semantic.and_(mask, is_inside)
    return [offset], mask


def _locate(semantic: Any, pointer: Virtual, mask: Any, rest: Sequence[Any]) -> tuple[Any, Any]:
    """`rest` are the further arguments of a load or a store. For a block pointer they start with what is checked."""
    if block := pointer.role.block:
        checked = _sizes(_items(_plain(rest[0]))) if _plain(rest[0]) is not None else ()
        return _locate_block(semantic, pointer, pointer.place[-len(block) :], checked)
    if mask is None:
        return pointer.place, None
    offset, mask = semantic.broadcast_impl_value(pointer.place[0], mask)
    return [offset], mask


def _rounded(semantic: Any, value: Any, dtype: tl.dtype, shape: Sequence[int]) -> Any:
    value = semantic.cast(value, dtype)
    return semantic.broadcast_impl_shape(value, list(shape)) if shape else value


def _padding(semantic: Any, is_nan: bool, dtype: tl.dtype) -> Any:
    return semantic.cast(semantic.to_tensor(float("nan") if is_nan else 0.0), dtype)


@_handles("store")
def _store(semantic: Any, store: Any, pointer: Virtual, value: Any, mask: Any, *rest: Any) -> Any:
    if pointer.has_rule_for(is_store=True):
        coordinates, active = _locate(semantic, pointer, mask, rest)
        raw = _rounded(semantic, value, pointer.dtype.element_ty.scalar, _sizes(coordinates[0].shape))
        value = pointer.apply(semantic, raw, coordinates, active)
        if not pointer.role.is_carrier:
            return None
    return store(pointer.real, value, mask, *rest)


@_handles("descriptor_store")
def _store_block(semantic: Any, store: Any, descriptor: Virtual, value: Any, corner: Any) -> Any:
    if descriptor.has_rule_for(is_store=True):
        coordinates, active = _locate_block(semantic, descriptor, corner, range(len(corner)))
        value = descriptor.apply(semantic, semantic.cast(value, descriptor.dtype), coordinates, active)
        if not descriptor.role.is_carrier:
            return None
    return store(descriptor.real, value, corner)


@_handles("load")
def _load(semantic: Any, load: Any, pointer: Virtual, mask: Any, other: Any, *rest: Any) -> Any:
    if not pointer.has_rule_for(is_store=False):
        return load(pointer.real, mask, other, *rest)
    coordinates, active = _locate(semantic, pointer, mask, rest)
    dtype = pointer.dtype.element_ty.scalar
    if other is None:
        other = _padding(semantic, bool(pointer.role.block) and _plain(rest[1]) == "nan", dtype)
    return pointer.apply(semantic, _rounded(semantic, other, dtype, _sizes(coordinates[0].shape)), coordinates, active)


@_handles("descriptor_load")
def _load_block(semantic: Any, load: Any, descriptor: Virtual, corner: Any, *rest: Any) -> Any:
    if not descriptor.has_rule_for(is_store=False):
        return load(descriptor.real, corner, *rest)
    coordinates, active = _locate_block(semantic, descriptor, corner, range(len(corner)))
    padding = _padding(semantic, descriptor.role.pads_with_nan, descriptor.dtype)
    padding = semantic.broadcast_impl_shape(padding, list(descriptor.role.block))
    return descriptor.apply(semantic, padding, coordinates, active)
