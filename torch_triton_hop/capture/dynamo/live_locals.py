"""Which locals must outlive a graph break because an address may lead to them.

Eager keeps a local until its function returns. Dynamo frees at a break those that are not named again. One
that is kept becomes an argument of the function that resumes, whose frame holds it through all later breaks.
With `nested_graph_breaks`, an inlined function resumes without a frame, so its locals are kept anew at each break.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable, TensorVariable

from ...compat.dynamo import trackers_in
from ...compat.private import has_storage, storage_address
from ...ops.graph_utils import all_nodes, launches_of
from ...runtime.kernel_search import globals_named, reaches_kernel
from .scope import is_in_scope

_INHERITED = "triton_hop_callers_"


def kept_at_break(tx: Any, values: dict[str, Any], live: set[str], takes_addresses: bool) -> dict[str, Any]:
    """What to keep of the locals of `tx`, the frame that is being compiled or one that is inlined in it."""
    own = {name: value for name, value in values.items() if not name.startswith(("__", "."))}  # those are Dynamo's
    kept = {name: value for name, value in own.items() if name.startswith(_INHERITED)}
    if (caller := tx.parent) is not None and caller.next_instruction.opname == "RETURN_VALUE":  # it is never resumed
        callers = kept_at_break(caller, caller.symbolic_locals, set(), takes_addresses)
        kept |= {_INHERITED + name: value for name, value in callers.items()}
    if takes_addresses or _has_untracked_launch(tx.output):
        return kept | own
    if _may_launch_unseen(tx):  # what that does is not known, so the graph is not made to compute anything more for it
        kept |= {name: own[name] for name in _already_in_memory(tx, own, _handed_on(tx, live))}
    return kept


def _has_untracked_launch(output: Any) -> bool:
    subgraphs = (each for each in output.nn_modules.values() if isinstance(each, torch.fx.GraphModule))
    nodes = (*output.graph.nodes, *(node for each in subgraphs for node in all_nodes(each)))
    return any(launch.description.untracked for node in nodes for launch in launches_of(node))


def _handed_on(tx: Any, live: set[str]) -> list[Any]:
    """What the code at and after the break can reach, except for the arguments of a frame that is sure to hold them."""
    values = [tx.stack, [tx.symbolic_locals[name] for name in live if tx.parent is not None]]
    callee = tx.output.current_tx
    while callee is not tx:
        values += callee.stack, callee.symbolic_locals
        callee = callee.parent
    return trackers_in(tx, values)


def _already_in_memory(tx: Any, own: dict[str, Any], handed: list[Any]) -> list[str]:
    """Those of the locals that hold what the frame was given, or what it hands on."""
    # One tensor holds its whole storage. Each other view would be one more output, which a backward fills with zeros.
    holders = [name for name, local in own.items() if _holds_for_good(tx, name, local, handed)]
    exposed = set(map(_identity, handed)) - {None, *(_identity(own[name]) for name in holders)}
    parts = {name: trackers_in(tx, local) for name, local in own.items()}
    return holders + [name for name in own if any(each.source or _identity(each) in exposed for each in parts[name])]


def _holds_for_good(tx: Any, name: str, local: Any, handed: list[Any]) -> bool:
    """Whether the local is one of the tensors that are handed on, and the rest of the function leaves it bound."""
    if not issubclass(type(local), TensorVariable) or not any(local is each for each in handed):
        return False
    later = tx.instructions[tx.indexof[tx.current_instruction] :]
    return not any(each.opname in ("STORE_FAST", "DELETE_FAST") and each.argval == name for each in later)


def _identity(variable: Any) -> int | None:
    if issubclass(type(variable), TensorVariable):  # `isinstance` would realize a lazy tracker, which adds guards
        return _storage(variable.as_proxy().node.meta.get("example_value")) or id(variable)
    return None if issubclass(type(variable), ConstantVariable) else id(variable)


def _storage(value: Any) -> int | None:
    return storage_address(value) if isinstance(value, torch.Tensor) and has_storage(value) else None


def _may_launch_unseen(tx: Any) -> bool:
    """Whether the call at the break, or the rest of an inlined one, may reach a kernel, as far as the code shows."""
    if tx.output.current_tx.parent is not None and is_in_scope():
        return True
    if not tx.current_instruction.opname.startswith("CALL"):
        return False
    if getattr(tx.speculation_log, "names_kernels", False):
        return True
    return reaches_kernel(value for each in trackers_in(tx, tx.output.current_tx.stack) for value in _values_of(each))


def _values_of(variable: Any) -> Iterator[Any]:
    if not variable.is_realized():
        yield variable.peek_value()
    elif type(variable) is NestedUserFunctionVariable:
        yield from globals_named(variable.get_code(), variable.f_globals)
    else:
        yield from (vars(variable).get(field) for field in ("fn", "value", "wrapper_obj"))
