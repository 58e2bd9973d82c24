"""Calls that are made for real while Dynamo traces, and made again by the guards before each run of the graph."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.variables import VariableTracker


def guarded_call(tx: Any, call: Callable[[], Any]) -> VariableTracker:
    """To Dynamo the answer is one more input, so whatever the traced code uses of it is guarded."""
    source = CallFunctionNoArgsSource(GlobalSource(tx.output.install_global("__triton_hop_guarded_call", call)))
    return VariableTracker.build(tx, call(), source).realize()
