"""Which locals must outlive a graph break because an address may lead to them.

Eager keeps a local until its function returns. Dynamo frees at a break those that are not named again. One
that is kept becomes an argument of the function that resumes, whose frame holds it through all later breaks.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable, TensorVariable, VariableTracker

from ...compat.private import has_storage, storage_address
from ...ops.graph_utils import all_nodes, launches_of
from ...runtime.kernel_search import globals_named, reaches_kernel


def kept_at_break(tx: Any, takes_addresses: bool) -> set[str]:
    """The locals to keep of `tx`, the frame that is being compiled or one that is inlined in it."""
    names = {name for name in tx.symbolic_locals if not name.startswith(("__", "."))}  # those are Dynamo's
    if takes_addresses or _has_untracked_launch(tx.output):
        return names
    # What a launch at the break does is not known, so the graph is not made to compute anything more for it.
    return _already_in_memory(tx, names) if _may_launch_eagerly(tx) else set()


def _has_untracked_launch(output: Any) -> bool:
    subgraphs = (each for each in output.nn_modules.values() if isinstance(each, torch.fx.GraphModule))
    nodes = (*output.graph.nodes, *(node for each in subgraphs for node in all_nodes(each)))
    return any(launch.description.untracked for node in nodes for launch in launches_of(node))


def _already_in_memory(tx: Any, names: set[str]) -> set[str]:
    """Those of the locals that hold what the frame was given, or what it hands to the code that runs at the break."""
    handed = _within(tx.output.current_tx.stack)
    # One tensor holds its whole storage. Each other view would be one more output, which a backward fills with zeros.
    holders = {name for name in names if _holds_for_good(tx, name, handed)}
    exposed = set(map(_identity, handed)) - {None, *(_identity(tx.symbolic_locals[name]) for name in holders)}
    parts = {name: _within(tx.symbolic_locals[name]) for name in names}
    return holders | {name for name in names if any(each.source or _identity(each) in exposed for each in parts[name])}


def _holds_for_good(tx: Any, name: str, handed: list[Any]) -> bool:
    """Whether the local is one of the tensors that are handed on, and the rest of the function leaves it bound."""
    local = tx.symbolic_locals[name]
    if not issubclass(type(local), TensorVariable) or not any(local is each for each in handed):
        return False
    later = tx.instructions[tx.indexof[tx.current_instruction] :]
    return not any(each.opname in ("STORE_FAST", "DELETE_FAST") and each.argval == name for each in later)


def _within(value: Any) -> list[Any]:
    found: list[Any] = []
    VariableTracker.visit(found.append, value)
    return found


def _identity(variable: Any) -> int | None:
    if issubclass(type(variable), TensorVariable):  # `isinstance` would realize a lazy tracker, which adds guards
        return _storage(variable.as_proxy().node.meta.get("example_value")) or id(variable)
    return None if issubclass(type(variable), ConstantVariable) else id(variable)


def _storage(value: Any) -> int | None:
    return storage_address(value) if isinstance(value, torch.Tensor) and has_storage(value) else None


def _may_launch_eagerly(tx: Any) -> bool:
    """Whether the break is at a call that may reach a kernel, as far as the callee's code shows."""
    if not tx.current_instruction.opname.startswith("CALL"):
        return False
    if getattr(tx.speculation_log, "names_kernels", False):
        return True
    return reaches_kernel(value for each in _within(tx.output.current_tx.stack) for value in _values_of(each))


def _values_of(variable: Any) -> Iterator[Any]:
    if not variable.is_realized():
        yield variable.peek_value()
    elif type(variable) is NestedUserFunctionVariable:
        yield from globals_named(variable.get_code(), variable.f_globals)
    else:
        yield from (vars(variable).get(field) for field in ("fn", "value", "wrapper_obj"))
