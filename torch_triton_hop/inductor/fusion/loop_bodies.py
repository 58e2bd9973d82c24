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
from .arithmetic import Arithmetic, Facts, Refused, Value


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
    """Traces the loop bodies of `nodes`, which must all store element by element where the raw tensor has it."""

    def __init__(
        self, nodes: Sequence[SchedulerNode], raw: ir.Buffer, addressing: Addressing, operands: Operands
    ) -> None:
        super().__init__(raw.get_device())
        self.stored: dict[str, Value] = {}  # by buffer
        self.read: dict[str, None] = {}  # the operands that the statements read
        self.scalars: dict[str, str] = {}
        self.buffers: list[ir.Buffer] = []  # that it loads from, but for the raw one
        self.whole_bytes: Any = 0  # for each element, from the buffers that are not broadcast
        self._raw, self._addressing, self._operands = raw, addressing, operands
        coordinates = addressing.coordinates
        self._ranges = dict(zip(coordinates, addressing.shape, strict=True))
        self._flat = addressing.start + sum(map(sympy.Mul, coordinates, addressing.strides))
        if not addressing.is_masked:
            for dimension, (each, size) in enumerate(self._ranges.items()):
                self.lines.append(f"{MASK.format(dimension)} = ({each} >= 0) & ({each} < {self._text(size)})")
        with self.tracing():
            for node in nodes:
                self._trace(node)

    def code(self) -> Code:
        return Code(self.lines, len(self._ranges), self._text(self._flat), self._mask(set(self._ranges)))

    def _trace(self, node: SchedulerNode) -> None:
        """The body gets symbols of its own, which each index then loses for the coordinates."""
        (sizes, _), body = node.get_ranges(), node._body
        self._sizes = {sympy_index_symbol(f"d{dimension}"): size for dimension, size in enumerate(sizes)}
        renamed = dict(zip(body.iter_vars, self._sizes, strict=True))
        position = sympy_subs(body.get_write_expr(node.node.get_name()), renamed)
        self._position = V.graph.sizevars.simplify_with_ranges(position, self._sizes)
        self._inverse = _invert(self._position, self._sizes, self._flat, self._raw.get_numel())
        body(list(self._sizes), [])

    def _is_in_place(self, index: sympy.Expr) -> bool:
        sizevars = V.graph.sizevars
        return sizevars.statically_known_equals(sizevars.simplify_with_ranges(index, self._sizes), self._position)

    def _on_coordinates(self, index: sympy.Expr) -> sympy.Expr:
        """An index that keeps each element's position becomes the flat index again, which keeps its vectors."""
        sizevars = V.graph.sizevars
        index = sizevars.simplify_with_ranges(sympy.sympify(index), self._sizes)
        if (shift := sympy.expand(index - self._position)).free_symbols.isdisjoint(self._sizes) and self._position != 0:
            return self._flat + shift
        return sizevars.simplify_with_ranges(sympy_subs(index, self._inverse), self._ranges)

    def _text(self, expression: Any) -> str:
        expression = sympy.sympify(expression)
        sizes = sorted(expression.free_symbols - set(self._ranges), key=str)
        if not expression.is_integer or any(each not in V.graph.sizevars.backed_var_to_val for each in sizes):
            raise Refused("an index or a number in it depends on data, or is a float that changes")
        names = {size: self._use(size) for size in sizes}
        return f"({texpr(expression.xreplace({size: sympy_index_symbol(name) for size, name in names.items()}))})"

    def _use(self, value: Any) -> str:
        self.read[name := self._operands.name_of(value)] = None
        return name

    def _mask(self, symbols: set[sympy.Symbol]) -> str:
        return " & ".join(MASK.format(dimension) for dimension, each in enumerate(self._ranges) if each in symbols)

    def load(self, name: str, index: sympy.Expr) -> Value:
        if name in self.stored or name == self._raw.get_name():
            if not self._is_in_place(index):
                raise Refused("it moves elements")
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
            return self.loaded(f"tl.load({address}, {mask})", buffer.get_dtype(), Facts(is_shared=False))
        self.scalars[scalar := f"s{len(self.scalars)}"] = f"tl.load({address})"
        return self.loaded(scalar, buffer.get_dtype(), Facts(is_shared=True))

    def store(self, name: str, index: sympy.Expr, value: Value, mode: Any = None) -> None:
        if mode is not None or not self._is_in_place(index):
            raise Refused("it scatters")
        self.stored[name] = value

    def index_expr(self, expression: sympy.Expr, dtype: torch.dtype) -> Value:
        expression = self._on_coordinates(expression)
        computed = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        text = f"({self._text(expression)} + tl.full([], 0, tl.int64)).to({triton_type(computed)})"
        return self.assign(text, computed, Facts(is_shared=expression.free_symbols.isdisjoint(self._ranges)))

    value_expr: Callable[..., Value] = index_expr

    def output(self, *results: Any) -> None:
        pass


def _invert(position: sympy.Expr, sizes: Mapping[Any, Any], flat: sympy.Expr, count: Any) -> dict[Any, sympy.Expr]:
    """Each of a body's symbols, given that `position` is `flat`. The positions must be all that are below `count`."""
    sizevars, inverse = V.graph.sizevars, {}
    strides = dict(zip(sizes, sizevars.stride_vars(position, list(sizes)), strict=True))
    is_linear = sizevars.statically_known_equals(position, sum(map(sympy.Mul, strides, strides.values())))
    if not is_linear or not sizevars.statically_known_equals(sympy_product(sizes.values()), count):
        raise Refused("its result has another size or layout than the kernel's tensor")
    stride = sympy.S.One
    while strides:
        symbol = next((each for each in strides if sizevars.statically_known_equals(strides[each], stride)), None)
        if symbol is None:
            raise Refused("its result has gaps")
        del strides[symbol]
        inverse[symbol] = ModularIndexing(flat, stride, sizes[symbol]) if strides else FloorDiv(flat, stride)
        stride *= sizes[symbol]
    return inverse
