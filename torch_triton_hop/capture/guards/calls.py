"""Calls that are made for real while Dynamo traces, and made again by the guards before each run of the graph."""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.source import CallFunctionNoArgsSource
from torch._dynamo.variables import VariableTracker

from .saved import install_global


class _Call(functools.partial[Any]):
    """Saved guards are built again from a pickle of it, which must therefore give the answer that was traced."""

    answer: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_answered, self.answer)


def _answered(answer: Any) -> Any:
    return answer


def guarded_call(tx: Any, call: Callable[[], Any]) -> VariableTracker:
    """To Dynamo the answer is one more input, so whatever the traced code uses of it is guarded."""
    installed = _Call(call)
    installed.answer = call()
    source = CallFunctionNoArgsSource(install_global(tx.output, "__triton_hop_guarded_call", installed, call))
    return VariableTracker.build(tx, installed.answer, source).realize()
