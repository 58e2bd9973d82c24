"""A narrow way into Dynamo's trackers.

Their protocol (`var_getattr`, `call_method` and so on) was replaced in torch 2.14. Calling Python's builtins
on a tracker works the same in every version.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import ObservedAttributeError, TorchRuntimeError, Unsupported, handle_observed_exception
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, UserMethodVariable, VariableTracker

from ..errors import TritonHopError, UnsupportedLaunchError, explained

Handler = Callable[..., VariableTracker]


def get_attribute(tx: Any, owner: VariableTracker, name: str) -> VariableTracker:
    return call_builtin(tx, getattr, owner, ConstantVariable.create(name))


def has_attribute(tx: Any, owner: VariableTracker, name: str) -> bool:
    """Dynamo's own `hasattr` gives up on some classes with `__getattr__`."""
    try:
        get_attribute(tx, owner, name)
    except ObservedAttributeError:
        handle_observed_exception(tx)
        return False
    return True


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


def before_attribute_reads(tracker: Any, find: Callable[[Any, Any, str], VariableTracker | None]) -> None:
    """Has a tracker class ask `find(tx, its value, name)` first, for each `getattr` and `hasattr`."""

    def asking(original: Handler, is_hasattr: bool) -> Handler:
        def method(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> VariableTracker:
            if (found := find(tx, variable.value, name)) is None:
                return original(variable, tx, name, *args, **kwargs)
            return ConstantVariable.create(True) if is_hasattr else found

        return method

    for name in ("var_getattr", "tp_getattro_impl", "call_obj_hasattr"):
        if hasattr(tracker, name):
            setattr(tracker, name, asking(getattr(tracker, name), name == "call_obj_hasattr"))


class UnknownInteger:
    """For a tracker of an integer whose value is not known.

    From torch 2.13 on, containers would compare and hash it by its identity.
    """

    def richcompare_impl(self, tx: Any, other: VariableTracker, op: str) -> VariableTracker:
        if type_of(other.realize()) is not int:
            return ConstantVariable.create(NotImplemented)
        return call_builtin(tx, getattr(operator, op), self, other)

    def hash_impl(self, tx: Any) -> NoReturn:
        cause = "An address is used as a key of a dict or a set, and is not known while tracing."
        break_graph(UnsupportedLaunchError(explained(cause, "Do this outside of the compiled code, or allow a break.")))

    def call_obj_hasattr(self, tx: Any, name: str) -> VariableTracker:
        return ConstantVariable.create(hasattr(0, name))

    def nb_int_impl(self, tx: Any) -> Any:
        return self

    tp_richcompare_impl, tp_hash_impl = richcompare_impl, hash_impl


def function_of(callee: VariableTracker) -> types.FunctionType | None:
    """Of a function or a method. None for one that the traced code has made."""
    return callee.get_function() if isinstance(callee, UserFunctionVariable | UserMethodVariable) else None


def type_of(variable: VariableTracker) -> type:
    try:
        return variable.python_type()
    except NotImplementedError:
        return object


def trackers_in(tx: Any, value: Any) -> list[Any]:
    """The trackers in a value, and in the attributes and cells that the traced code has assigned."""
    found: list[Any] = []
    VariableTracker.visit(found.append, value, seen := dict[int, Any]())
    for each in found:
        VariableTracker.visit(found.append, tx.output.side_effects.store_attr_mutations.get(each), seen)
    return found


def method_name(method: Any) -> str | None:
    """For the tracker of a bound builtin method. Each version of torch keeps the name in another field."""
    fields = vars(method)
    return getattr(fields.get("descriptor"), "__name__", None) or fields.get("name") or fields.get("method_name")


def takes_guards(shape_env: Any) -> bool:
    """False where a new guard would be dropped, as when a backward is compiled at its first run."""
    return not (shape_env.frozen or shape_env._suppress_guards_tls())


def patch_handler_cache(original_cache: dict[Any, Handler]) -> dict[Any, Handler]:
    return {}


def patch_handler_table(original_table: Any) -> Any:
    return staticmethod(functools.cache(original_table.__wrapped__))


def may_break_graph(tx: Any) -> bool:
    """Not under `fullgraph=True`, which export implies, nor in a region of `error_on_graph_break`."""
    output = tx.output
    return not (output.root_tx.one_graph or output.current_tx.error_on_graph_break)


def is_exported(output: Any) -> bool:
    """For Dynamo's output graph. Neither sign covers every way to export."""
    return output.export or torch.compiler.is_exporting()


def break_graph(error: TritonHopError) -> NoReturn:
    """With `fullgraph=True` the user gets it, as both an `Unsupported` and the error that it is."""
    error_type: type = type(error)
    raise _also_a(Unsupported, error_type)(str(error), error_type.__name__) from error.__cause__


def end_compilation(error: TritonHopError) -> NoReturn:
    """The user gets it even where a graph break is allowed."""
    error_type: type = type(error)
    raise _also_a(TorchRuntimeError, error_type)(str(error)) from error.__cause__


@functools.cache
def _also_a(dynamos_type: type, error_type: type) -> Any:
    return type(error_type.__name__, (error_type, dynamos_type), {"__module__": error_type.__module__})


def in_compiled_autograd() -> bool:
    return getattr(compiled_autograd, "in_compiled_autograd_region", False)
