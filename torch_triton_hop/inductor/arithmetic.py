"""Lowers `triton_hop::compute` to one line of the wrapper, which defines the result's symbol."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, resolve_unbacked_bindings

from ..compat.private import OrderedSet
from ..ops.arithmetic import compute
from .cpp_literals import COMPARISON_SIGNS
from .fx_wrapper import CallLine

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and_": "&&", "or_": "||", **COMPARISON_SIGNS}
_REST = (
    'if (b == 0) throw std::runtime_error("float division by zero"); '
    "double rest = std::fmod(a, b); bool wraps = rest != 0 && (rest < 0) != (b < 0);"
)
# The body of a C++ function of `a` and `b`.
_CPP = {
    **{name: f"return a {sign} b;" for name, sign in _SIGNS.items()},
    "isinf": "return std::isinf(a);",
    "isfinite": "return std::isfinite(a);",
    "min": "return b < a ? b : a;",
    "max": "return b > a ? b : a;",
    "pow": (
        "double power = std::pow(a, b); if (std::isfinite(a) && std::isfinite(b) && !std::isfinite(power)) "
        'throw std::runtime_error("`**` has no finite real result"); return power;'
    ),
    "mod": f"{_REST} return std::copysign(wraps ? rest + b : rest, b);",
    "floordiv": f"{_REST} return std::copysign(std::round((a - rest) / b) - wraps, a / b);",
}


class Computation(ir.ExternKernel):
    def __init__(self, symbol: sympy.Symbol, function: str, numbers: Sequence[Any]) -> None:
        super().__init__(None, ir.NoneLayout(device=torch.device("cpu")), [], tuple(numbers))
        self.symbol, self.function = symbol, function
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def get_unbacked_symbol_defs(self) -> Any:
        return OrderedSet([self.symbol])

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        """The inherited method overlooks a comparison."""
        symbolic = [each for each in self.constant_args if isinstance(each, sympy.Basic)]
        return OrderedSet((free_unbacked_symbols if unbacked_only else free_symbols)(symbolic))

    def codegen(self, wrapper: Any) -> None:
        if V.graph.fx_wrapper:
            wrapper.writeline(CallLine(compute, [self.function, *self.constant_args], symbol=self.symbol))
            return
        numbers = ", ".join(
            wrapper.codegen_sizevar(each) if isinstance(each, sympy.Basic) else wrapper.val_to_arg_str(float(each))
            for each in self.constant_args
        )
        if V.graph.cpp_wrapper:
            kind, body = "int64_t" if self.symbol.is_integer else "double", _CPP[self.function]
            wrapper.writeline(f"{kind} {self.symbol} = [](double a, double b = 0) {{ {body} }}({numbers});")
            wrapper.unbacked_symbol_decls.add(str(self.symbol))
        else:
            wrapper.writeline(f"{self.symbol} = torch.ops.{compute}({self.function!r}, {numbers})")
            wrapper.writeline(f"{self.get_name()} = None")


@lowering.register_lowering(compute, type_promotion_kind=None)
def _lower_compute(function: str, *numbers: Any) -> sympy.Expr:
    node = V.graph.current_node
    (symbol,) = resolve_unbacked_bindings(V.graph.sizevars.shape_env, node.meta["unbacked_bindings"])
    Computation(symbol, function, [each for each in numbers if each is not None])
    return node.meta["val"].node.expr
