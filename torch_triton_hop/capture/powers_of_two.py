"""`next_power_of_2` of a dynamic size, as Triton and libraries compute it: `n |= n >> 1; n |= n >> 2; ...`.

Each step doubles the symbolic expression, and sympy takes minutes to divide by the last one. But that *bit smear*
depends only on the bit length of `n`. So where it meets other arithmetic it becomes a constant, under a guard on the
range of `n`. The guard is as wide as a clamp allows: `min(next_power_of_2(n), 128)` is 128 for every `n > 64`.
"""

import dataclasses
import functools
import itertools
import operator
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.dynamo import takes_guards
from ..compat.private import FloorDiv
from ..runtime.kernel_search import frames_reach_kernel
from ..utils.user_code import runs_users_code
from .dynamo.scope import is_in_scope

_SMEARS = "triton_hop_smears"  # on a shape environment, by their expressions
_WIDEST = 64

_Method = Callable[[SymNode, SymNode], SymNode]


@dataclasses.dataclass(frozen=True)
class _BitSmear:
    """`number`, with ones in the `width` bits from its highest one down."""

    number: SymNode
    width: int


def patch_bitwise_or(original_or: _Method) -> _Method:
    def bitwise_or(left: SymNode, right: SymNode) -> SymNode:
        result = original_or(left, right)
        if result.is_int() and get_proxy_mode() is None:  # the mode calls this again
            _note_smear(left, right, result)
            _note_smear(right, left, result)
        return result

    return bitwise_or


def _note_smear(number: SymNode, shifted: SymNode, result: SymNode) -> None:
    so_far = _smears(result).get(number.expr, _BitSmear(number, 1))
    is_step = shifted.expr == FloorDiv(number.expr, 2**so_far.width)
    if is_step and not result.expr.is_number and (so_far.width > 1 or _may_launch()):
        vars(result.shape_env).setdefault(_SMEARS, {})[result.expr] = _BitSmear(so_far.number, 2 * so_far.width)


def patch_arithmetic(original: _Method) -> _Method:
    return lambda left, right: original(*(map(_folded, (left, right)) if _has_smears(left) else (left, right)))


def patch_floordiv(original: _Method) -> _Method:
    """A smear cannot be folded if it comes from a tensor. Sympy is then given a symbol in its place to simplify."""

    def divide(left: SymNode, right: SymNode) -> SymNode:
        if not (_has_smears(left) and sympy.Tuple(left.expr, right.expr).has(*_smears(left))):
            return original(left, right)
        symbols = {each: sympy.Dummy(integer=True) for each in _smears(left)}
        quotient = FloorDiv(left.expr.xreplace(symbols), right.expr.xreplace(symbols))
        expression = quotient.xreplace({symbol: smear for smear, symbol in symbols.items()})
        hint = None if None in (left.hint, right.hint) else left.hint // right.hint
        return SymNode(expression, left.shape_env, int, hint)

    return patch_arithmetic(divide)


def patch_shift(original: _Method) -> _Method:
    """A shift of the smear itself is the next step."""
    folding = patch_arithmetic(original)
    return lambda left, right: (original if _smears(left) and left.expr in _smears(left) else folding)(left, right)


def patch_clamp(original: _Method) -> _Method:
    """`min` or `max` with a constant leaves a smear symbolic, since the other half of a clamp may follow."""
    folding = patch_arithmetic(original)

    def method(left: SymNode, right: SymNode) -> SymNode:
        is_clamp = _smears(left) and (left.expr.is_number or right.expr.is_number)
        stays = is_clamp and _only_smear(left.expr + right.expr, left) is not None
        return (original if stays else folding)(left, right)

    return method


def patch_comparison(original: _Method) -> _Method:
    """`BLOCK <= 1024` needs a guard only on the side of 1024 on which the size lies."""

    def method(left: SymNode, right: SymNode) -> SymNode:
        if not _has_smears(left) or left.expr == right.expr:
            return original(left, right)
        if left.is_int() and right.is_int() and (difference := left.expr - right.expr).has(*_smears(left)):
            compare = getattr(operator, original.__name__)
            truth = _value_in_range(difference, left, lambda value: bool(compare(value, 0)))
            if truth is not None:
                return left.wrap_bool(truth)
        return original(_folded(left), _folded(right))

    return method


def without_smears(number: Any) -> Any:
    """For a symbolic number that is about to be fixed. A guard on a range is quicker to check than one on a smear."""
    return type(number)(_folded(number.node, is_needed=True)) if _smears(number.node) else number


def starts_nested_smear(number: torch.SymInt) -> bool:
    """Whether it is the first step of a smear of a number from a tensor, which holds a smear already."""
    smear = (smears := _smears(number.node)).get(number.node.expr)
    return smear is not None and smear.width == 2 and number.node.hint is None and smear.number.expr.has(*smears)


def patch_bit_length(original_bit_length: Callable[[torch.SymInt], int]) -> Callable[[torch.SymInt], int]:
    """As in `1 << (n - 1).bit_length()`. PyTorch would guard the whole value."""

    def bit_length(number: torch.SymInt) -> int:
        hint = number.node.hint
        if hint is None or hint < 0 or not _may_launch():
            return original_bit_length(number)
        length = int(hint).bit_length()
        return length if _hold_in_range(_folded(number.node), length, length, True) else original_bit_length(number)

    return bit_length


def _may_launch() -> bool:
    """Whether the traced code may. The body of a `triton_op` runs as plain Python, even below Dynamo."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    traced = filter(runs_users_code, itertools.takewhile(lambda frame: not _is_a_tracer(frame), frames))
    return is_in_scope() or frames_reach_kernel([(each.f_code, each.f_globals, each.f_locals) for each in traced])


def _is_a_tracer(frame: types.FrameType) -> bool:
    is_dynamo = frame.f_globals.get("__name__") in ("torch._dynamo.utils", "torch._dynamo.output_graph")
    return is_dynamo or frame.f_code is torch.fx.Tracer.trace.__code__


def _smears(node: SymNode) -> dict[sympy.Expr, _BitSmear]:
    return getattr(node.shape_env, _SMEARS, {})


def _has_smears(node: SymNode) -> bool:
    return bool(_smears(node)) and get_proxy_mode() is None


def _folded(node: SymNode, is_needed: bool = False) -> SymNode:
    """The number with a constant for each part that depends only on a smear."""

    def fold(part: sympy.Expr) -> sympy.Expr:
        if not part.has(*_smears(node)):
            return part
        if (value := _value_in_range(part, node, is_needed=is_needed)) is not None:
            return value
        return part if part in _smears(node) else part.func(*map(fold, part.args))

    if (expression := fold(node.expr)) == node.expr:
        return node
    return SymNode(expression, node.shape_env, node.pytype, node.hint, fx_node=node.fx_node)


def _only_smear(expression: sympy.Expr, node: SymNode) -> sympy.Expr | None:
    """The smear, if the expression is a function of just one."""
    found = next((each for each in sympy.preorder_traversal(expression) if each in _smears(node)), None)
    return found if found is not None and expression.xreplace({found: sympy.S.One}).is_number else None


def _value_in_range(
    expression: sympy.Expr, node: SymNode, convert: Callable[[Any], Any] = lambda value: value, is_needed: bool = False
) -> Any:
    """What a function of one smear is now, under the widest guard that keeps it so. None if it must stay symbolic."""
    if (found := _only_smear(expression, node)) is None:
        return None
    smear = _smears(node)[found]
    if smear.number.hint is None or not 0 <= smear.number.hint < 2**smear.width:
        return None
    length = int(smear.number.hint).bit_length()
    value = convert(_evaluated(expression, found, length))

    def is_same(bits: int) -> bool:
        return convert(_evaluated(expression, found, bits)) == value

    *_, shortest = itertools.takewhile(is_same, range(length, -1, -1))
    *_, longest = itertools.takewhile(is_same, range(length, smear.width + 1))
    may_guard = is_needed or not torch.compiler.is_exporting()  # or the program would take fewer sizes
    return value if _hold_in_range(smear.number, shortest, longest, may_guard) else None


@functools.lru_cache(maxsize=4096)
def _evaluated(expression: sympy.Expr, smear: sympy.Expr, bits: int) -> sympy.Expr:
    return expression.xreplace({smear: sympy.Integer(2**bits - 1)})


def _hold_in_range(number: SymNode, shortest: int, longest: int, may_guard: bool) -> bool:
    """Whether the number's bit length is known to lie in this range. If `may_guard`, a guard sees to that."""
    shape_env = number.shape_env
    bounds = [number.expr >= 2**shortest // 2, *([number.expr < 2**longest] if longest < _WIDEST else [])]
    if may_guard and takes_guards(shape_env):
        return all(shape_env.evaluate_expr(each) for each in bounds)
    return all(statically_known_true(torch.SymBool(SymNode(each, shape_env, bool, True))) for each in bounds)
