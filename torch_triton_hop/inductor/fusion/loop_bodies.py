"""Turns one of Inductor's pointwise kernels into statements on the coordinates at which a kernel accesses a tensor."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.triton import texpr
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_index_symbol, sympy_product, sympy_subs, triton_type
from torch._inductor.virtualized import V

from ...compat.private import FloorDiv, ModularIndexing
from ...description.fusion import COORDINATE, MASK, VALUE, Code
from ...description.wrapper import PREFIX
from .arithmetic import UNCERTAIN_FMA, Arithmetic, Facts, Refused, Value


@dataclasses.dataclass(frozen=True)
class Addressing:
    """How a kernel finds an element of the raw tensor: at `start`, plus each coordinate times its stride."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    start: Any = 0
    is_masked: bool = True  # the rule is given the mask. Else it masks what lies outside of `shape`.

    @property
    def coordinates(self) -> list[sympy.Symbol]:
        return [sympy_index_symbol(COORDINATE.format(dimension)) for dimension in range(len(self.shape))]


class Operands:
    """The buffers and sizes that the rules of one launch add to it, by name."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self.values = dict(known)

    def name_of(self, value: Any) -> str:
        for name, known in self.values.items():
            if known is value or (isinstance(value, sympy.Basic) and isinstance(known, sympy.Basic) and known == value):
                return name
        self.values[name := f"{PREFIX}{len(self.values)}"] = value
        return name


class BodyWriter(Arithmetic):
    """Traces the loop bodies of `nodes`, which must each make one element from one of the raw tensor."""

    def __init__(
        self, nodes: Sequence[SchedulerNode], raw: ir.Buffer, addressing: Addressing, operands: Operands
    ) -> None:
        super().__init__(raw.get_device())
        self.stored: dict[str, Value] = {}  # by buffer
        self.read: dict[str, None] = {}  # the operands that the statements read
        self.scalars: dict[str, str] = {}
        self.buffers: list[ir.Buffer] = []  # that it loads from, but for the raw one
        self.whole_bytes: Any = 0  # for each element, from the buffers that are not broadcast
        self._transposes = False
        self._raw, self._addressing, self._operands = raw, addressing, operands
        coordinates = addressing.coordinates
        self._ranges = dict(zip(coordinates, addressing.shape, strict=True))
        self._flat = addressing.start + sum(map(sympy.Mul, coordinates, addressing.strides))
        self._indices = {raw.get_name(): self._flat}  # of the element at the coordinates, in it and in what is stored
        if not addressing.is_masked:
            for dimension, (each, size) in enumerate(self._ranges.items()):
                self.loads.append(f"{MASK.format(dimension)} = ({each} >= 0) & ({each} < {self._text(size)})")
        with self.tracing():
            for node in nodes:
                self._trace(node)
        if self.has_fma and self._transposes:  # Inductor's kernel then has two layouts, and may convert the product
            raise Refused(UNCERTAIN_FMA)

    def code(self, results: Mapping[str, ir.Buffer]) -> Code:
        indices = {operand: self._text(self._indices[each.get_name()]) for operand, each in results.items()}
        return Code([*self.loads, *self.lines], len(self._ranges), indices, self._mask(set(self._ranges)))

    def moves(self, result: ir.Buffer) -> bool:
        """Whether it has its elements in other places than the raw tensor."""
        return self._indices[result.get_name()] != self._flat

    def _trace(self, node: SchedulerNode) -> None:
        """The body gets symbols of its own. They follow from one of its indices, the anchor, whose value is known."""
        (sizes, _), body = node.get_ranges(), node._body
        self._sizes = {sympy_index_symbol(f"d{dimension}"): size for dimension, size in enumerate(sizes)}
        reads = ((index, value) for name, value in self._indices.items() for index in body.get_all_read_expr(name))
        anchor, self._anchor_value = next(reads, (body.get_write_expr(node.node.get_name()), self._flat))
        anchor = sympy_subs(anchor, dict(zip(body.iter_vars, self._sizes, strict=True)))
        self._anchor = V.graph.sizevars.simplify_with_ranges(anchor, self._sizes)
        self._inverse = _invert(self._anchor, self._sizes, self._anchor_value, self._raw.get_numel())
        body(list(self._sizes), [])

    def _on_coordinates(self, index: sympy.Expr) -> sympy.Expr:
        """An index that moves with the anchor is not taken apart into dimensions, which keeps its vectors."""
        sizevars = V.graph.sizevars
        index = sizevars.simplify_with_ranges(sympy.sympify(index), self._sizes)
        if (shift := sympy.expand(index - self._anchor)).free_symbols.isdisjoint(self._sizes):
            return self._anchor_value + shift
        if set(self._sizes) <= index.free_symbols:
            self._transposes |= self._innermost(index) != self._innermost(self._anchor)
        return sizevars.simplify_with_ranges(sympy_subs(index, self._inverse), self._ranges)

    def _innermost(self, index: sympy.Expr) -> list[bool]:
        return [stride == 1 for stride in V.graph.sizevars.stride_vars(index, list(self._sizes))]

    def _text(self, expression: Any, cast: str = "") -> str:
        """`cast` follows each name in it."""
        expression = sympy.sympify(expression)
        is_backed = expression.free_symbols - set(self._ranges) <= V.graph.sizevars.backed_var_to_val.keys()
        if not is_backed or not all(
            getattr(each, "is_integer", False) for each in sympy.preorder_traversal(expression)
        ):
            raise Refused("an index or a number in it depends on data, or is a float that changes")
        return f"({texpr(self._on_operands(expression, cast))})"

    def _on_operands(self, expression: sympy.Expr, cast: str) -> sympy.Expr:
        """The host computes each part that has no coordinate, since that may be negative or need 64 bits."""
        if expression.is_Integer:
            return expression
        if expression in self._ranges:
            return sympy_index_symbol(f"{expression}{cast}")
        if expression.free_symbols.isdisjoint(self._ranges):
            return sympy.Symbol(f"{self._use(expression)}{cast}", integer=True, nonnegative=expression.is_nonnegative)
        return expression.func(*(self._on_operands(each, cast) for each in expression.args))

    def _use(self, value: Any) -> str:
        self.read[name := self._operands.name_of(value)] = None
        return name

    def _mask(self, symbols: set[sympy.Symbol]) -> str:
        return " & ".join(MASK.format(dimension) for dimension, each in enumerate(self._ranges) if each in symbols)

    def load(self, name: str, index: sympy.Expr) -> Value:
        if name in self._indices:
            if self._on_coordinates(index) != self._indices[name]:
                raise Refused("it combines several of the kernel's elements")
            # As in Inductor's kernel, what an earlier body has stored is passed on before it is rounded.
            return self.stored.get(name) or self.loaded(VALUE, self._raw.get_dtype(), Facts(False, keeps_nan=True))
        buffer = V.graph.get_buffer(V.graph.scheduler.mutation_real_name.get(name, name))
        if buffer.get_device() != self._raw.get_device():
            raise Refused("it reads a tensor on another device")
        self.buffers.append(buffer)
        is_whole, index = set(self._sizes) <= index.free_symbols, self._on_coordinates(index)
        address = f"{self._use(buffer)} + {self._text(index)}"
        if mask := self._mask(index.free_symbols):
            self.whole_bytes += buffer.get_dtype().itemsize if is_whole else 0
            return self.loaded(f"tl.load({address}, {mask})", buffer.get_dtype(), Facts(is_shared=not is_whole))
        self.scalars[scalar := f"s{len(self.scalars)}"] = f"tl.load({address})"
        return self.loaded(scalar, buffer.get_dtype(), Facts(is_shared=True))

    def store(self, name: str, index: sympy.Expr, value: Value, mode: Any = None) -> None:
        index = self._on_coordinates(index)
        if mode is not None or self._indices.setdefault(name, index) != index:
            raise Refused("it scatters")
        self.stored[name] = value

    def index_expr(self, expression: sympy.Expr, dtype: torch.dtype) -> Value:
        expression = self._on_coordinates(expression)
        computed = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        wide = self._text(expression, cast=".to(tl.int64)")  # unlike an address, it is not bounded by a tensor's size
        text = f"({wide} + tl.full([], 0, tl.int64)).to({triton_type(computed)})"
        return self.assign(text, computed, Facts(is_shared=True))

    value_expr: Callable[..., Value] = index_expr

    def output(self, *results: Any) -> None:
        pass


def _invert(position: sympy.Expr, sizes: Mapping[Any, Any], flat: sympy.Expr, count: Any) -> dict[Any, sympy.Expr]:
    """Each of a body's symbols, given that `position` is `flat`. The positions must be all that are below `count`."""
    sizevars, inverse = V.graph.sizevars, {}
    strides = dict(zip(sizes, sizevars.stride_vars(position, list(sizes)), strict=True))
    is_linear = sizevars.statically_known_equals(position, sum(map(sympy.Mul, strides, strides.values())))
    if not is_linear or not sizevars.statically_known_equals(sympy_product(sizes.values()), count):
        raise Refused("it does not use each element of the kernel's tensor once")
    stride = sympy.S.One
    while strides:
        symbol = next((each for each in strides if sizevars.statically_known_equals(strides[each], stride)), None)
        if symbol is None:
            raise Refused("it does not use each element of the kernel's tensor once")
        del strides[symbol]
        inverse[symbol] = ModularIndexing(flat, stride, sizes[symbol]) if strides else FloorDiv(flat, stride)
        stride *= sizes[symbol]
    return inverse
