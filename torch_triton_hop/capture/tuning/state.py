"""Breaks the graph where the traced code and an autotuner would communicate through Python objects.

A graph runs its autotuners after it has been traced, and Dynamo applies Python's side effects after it has run, so each
would see the other's changes at the wrong time. The exception is `best_config`, which can be chosen ahead.
"""

from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner

from ...compat.dynamo import break_graph
from ...compat.private import VariableTracker
from ...description.configs import RESULT_ATTRIBUTES
from ...description.kernel_id import layers
from ...description.launch import Launch
from ...errors import UnsupportedLaunchError, explained
from ...runtime.bytecode import reach_of
from ..dynamo.restart import CallLocation, break_at
from ..dynamo.side_effects import changed_by_traced_code
from ..snapshot import Snapshot
from ..values import RUN_IT_EAGERLY
from .best_config import trace_best_config


class _TracedLaunch(NamedTuple):
    tuner: Autotuner
    launch: Launch | None  # None inside a `triton_op`
    tracer: Any  # of the graph or subgraph that holds it


def count_launches(tx: Any, tuner: Autotuner) -> int:
    """How often this trace has launched the autotuner."""
    return sum(each.tuner is tuner for each in _traced_launches(tx))


def note_launched(tx: Any, tuner: Autotuner, launch: Launch | None = None) -> None:
    _traced_launches(tx).append(_TracedLaunch(tuner, launch, tx.output.current_tracer))


def _traced_launches(tx: Any) -> list[_TracedLaunch]:
    return vars(tx.output).setdefault("triton_hop_tuners", [])


def read_tuning_result(tx: Any, kernel: Any, attribute: str) -> VariableTracker | None:
    """A variable tracker for an attribute, such as `best_config`, that a launch in this trace will set.

    None if no launch will. Breaks the graph if the value cannot be known ahead.
    """
    # Compared by `vars`, which a kernel shares with what `fast_launch` makes of it.
    launched = [each for each in _traced_launches(tx) if vars(each.tuner) is vars(kernel)]
    if attribute not in (*RESULT_ATTRIBUTES, "cache") or not launched:
        return None
    tuner, launch, tracer = launched[-1]
    try:
        # A launch in another subgraph, such as a branch or a backward, may not be the last one that runs.
        if attribute == "best_config" and launch is not None and tracer is tx.output.current_tracer:
            return trace_best_config(tx, tuner, launch)
        cause = f"`{attribute}` is read after an autotuned launch, which chooses its config when the graph runs."
        raise UnsupportedLaunchError(explained(cause, "Read it outside of the compiled code, or allow a break."))
    except UnsupportedLaunchError as error:
        break_graph(error)


def check_nothing_is_pending(tx: Any, kernel: Any) -> None:
    """Raises UnsupportedLaunchError if the traced code has changed an object that the launch will look at."""
    used = {id(each) for each in layers(kernel)}
    names: set[str] = set()
    if isinstance(kernel, Autotuner) and len(kernel.configs) > 1:
        callbacks = kernel.pre_hook, kernel.post_hook, kernel.early_config_prune, kernel.perf_model
        objects, names = reach_of(*callbacks, *(config.pre_hook for config in kernel.configs))
        used |= {*objects, id(kernel.cache), id(kernel.configs), *map(id, kernel.configs)}
        used |= {id(config.kwargs) for config in kernel.configs}
    if (changed := changed_by_traced_code(tx, used, names)) is not None:
        cause = f"The traced code changes `{changed}`, which the kernel or its autotuner then uses."
        raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))


def note_hook_states(tx: Any, place: CallLocation, states: list[Snapshot]) -> None:
    changing = ((place, each) for each in states if each.changed_objects or each.changed_globals)
    vars(tx.output).setdefault("triton_hop_hook_states", []).extend(changing)


def check_hooks_change_nothing_traced(output: Any) -> None:
    """Has a launch run in eager if its hook changes state that the traced code reads, since that read is stale."""
    if not (states := vars(output).get("triton_hop_hook_states")):
        return
    sources = [each.originating_source for each in output.guards]
    read = {getattr(source, field, None) for source in sources for field in ("global_name", "member")}
    for place, state in states:
        if state.changed_globals & read or state.changed_objects & output.side_effects.id_to_variable.keys():
            cause = "A config's pre_hook changes Python state that the traced code uses."
            break_at(output.root_tx, place, UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY)))
