"""A narrow way into Dynamo's trackers.

Their protocol (`var_getattr`, `call_method` and so on) was replaced in torch 2.14. Calling Python's builtins
on a tracker works the same in every version.
"""

import functools
import types
from typing import Any, NoReturn

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import Unsupported
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import ConstantVariable, VariableTracker

from ..errors import TritonHopError
from ..patching import Undo


def get_attribute(tx: Any, owner: VariableTracker, name: str) -> VariableTracker:
    return call_builtin(tx, getattr, owner, ConstantVariable.create(name))


def get_items(tx: Any, sequence: VariableTracker) -> list[VariableTracker]:
    return list(call_builtin(tx, list, sequence).items)


def call_builtin(tx: Any, builtin: Any, *args: VariableTracker) -> VariableTracker:
    return VariableTracker.build(tx, builtin).call_function(tx, [each.realize() for each in args], {}).realize()


def reconstruct_call(codegen: Any, function: Any, *args: VariableTracker) -> None:
    """Emit the bytecode for a call of an importable function."""
    codegen.add_push_null(lambda: codegen.load_import_from(function.__module__, function.__name__))
    for each in args:
        codegen(each)
    codegen.call_function(len(args), False)


def type_of(variable: VariableTracker) -> type:
    try:
        return variable.python_type()
    except NotImplementedError:
        return object


def break_graph(error: TritonHopError) -> NoReturn:
    """With `fullgraph=True` the user gets it, as both an `Unsupported` and the error that it is."""
    error_type: type = type(error)
    raise _graph_break_type(error_type)(str(error), error_type.__name__) from error.__cause__


@functools.cache
def _graph_break_type(error_type: type) -> Any:
    return type(error_type.__name__, (error_type, Unsupported), {"__module__": error_type.__module__})


def never_compile(code: types.CodeType) -> Undo:
    """Dynamo may still inline this code, but never starts a graph in it or in anything that it calls."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return Undo(lambda: set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)))
