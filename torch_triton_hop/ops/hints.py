"""What a symbolic number is at the example's sizes. Asking adds no guard."""

from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def hint_of(value: Any, unknown: Any = None, *, each_symbol: int | None = None) -> Any:
    """Any other value stays. A number that comes from a tensor is `unknown`, or is computed with `each_symbol`."""
    if not isinstance(value, SYMBOLIC):
        return value
    node, hint = value.node, value.node.hint
    if hint is None and each_symbol is not None:
        hint = node.expr.xreplace(dict.fromkeys(node.expr.free_symbols, each_symbol))
    hint = unknown if hint is None else hint
    return None if hint is None else node.pytype(hint)
