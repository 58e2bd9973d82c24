"""Has an exported graph check a comparison of sizes that tracing has answered by taking each size for more than 1.

Such an answer leaves no guard. To refuse every size of 0 or 1 instead would refuse each batch of one.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.dynamo import type_of
from ...ops.checks.assertions import assert_comparison
from ...utils.user_code import is_users, runs_users_code
from .. import powers_of_two
from .export_strides import may_launch, traced_frames

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_FORWARDING = ("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.proxy_tensor", powers_of_two.__name__)


def patch_sym_dispatch(original_dispatch: Callable[..., Any]) -> Callable[..., Any]:
    def __sym_dispatch__(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _COMPARISONS and torch.compiler.is_exporting():
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") in _FORWARDING:
                frame = frame.f_back
            if runs_users_code(frame) and may_launch(mode.tracer, list(traced_frames(frame))):
                _assert(
                    mode.tracer, args[0], function.__name__, args[1], f"{frame.f_code.co_filename}:{frame.f_lineno}"
                )
        return original_dispatch(mode, function, types, args, kwargs)

    return __sym_dispatch__


def patch_symnode_comparison(original_compare: Callable[..., Any]) -> Callable[..., Any]:
    """For strict export, which traces Dynamo's graph again."""

    def _comparison_with_symnode(builtin: Any, tx: Any, left: Any, right: Any) -> Any:
        is_asked = (
            builtin.fn in _COMPARISONS and torch.compiler.is_exporting() and is_users(tx.f_globals.get("__name__"))
        )
        if is_asked and type_of(left) is type_of(right) is int and may_launch(tx.output, [tx.output.root_tx]):
            arguments = left.as_proxy(), builtin.fn.__name__, right.as_proxy(), f"{tx.f_code.co_filename}:{tx.lineno}"
            tx.output.create_proxy("call_function", _record, arguments, {})
        return original_compare(builtin, tx, left, right)

    return _comparison_with_symnode


@torch.fx.node.has_side_effect
def _record(*comparison: Any) -> None:
    if (mode := get_proxy_mode()) is not None:
        with disable_proxy_modes_tracing():
            _assert(mode.tracer, *comparison)


def _assert(tracer: Any, left: Any, name: str, right: Any, line: str) -> None:
    if not all(isinstance(each, int | torch.SymInt) for each in (left, right)):
        return
    compare = getattr(operator, name)
    result = compare(left, right)
    answer = statically_known_true(result)
    if (answer or statically_known_true(torch.sym_not(result))) and _differs_if_small(compare, left - right, answer):
        arguments = tracer.unwrap_proxy(left), name, tracer.unwrap_proxy(right), answer, line
        tracer.create_proxy("call_function", assert_comparison, arguments, {}).node.meta["val"] = None


def _differs_if_small(compare: Callable[[Any, Any], Any], difference: Any, answer: bool) -> bool:
    if not isinstance(difference, torch.SymInt) or difference.node.hint is None:
        return False
    expression = difference.node.expr
    choices = [[each] for each in expression.free_symbols] + [expression.free_symbols]
    try:
        smaller = [expression.xreplace(dict.fromkeys(each, sympy.Integer(size))) for each in choices for size in (0, 1)]
    except ZeroDivisionError:
        return True
    return any(not each.is_number or compare(int(each), 0) != answer for each in smaller)
