"""A graph runs its autotuners after it has been traced, and Dynamo applies Python's side effects after it has run.

So the traced code and an autotuner must not tell each other anything through Python objects. Where they would, the
graph breaks.
"""

from typing import Any

from triton.runtime.autotuner import Autotuner

from ..compat.dynamo import break_graph
from ..description.identity import layers
from ..errors import UnsupportedLaunchError, explained
from .host_code import reach_of
from .values import RUN_IT_EAGERLY

_LEFT_BY_TUNING = ("best_config", "bench_time", "cache", "configs_timings")


def note_launched(tx: Any, tuner: Autotuner) -> int:
    """Returns how often this trace has launched it now."""
    launched = vars(tx.output).setdefault("triton_hop_tuners", [])
    launched.append(tuner)
    return launched.count(tuner)


def check_read(tx: Any, kernel: Any, attribute: str) -> None:
    launched = getattr(tx.output, "triton_hop_tuners", ())  # `fast_launch` makes two objects with one state
    if attribute in _LEFT_BY_TUNING and any(vars(kernel) is vars(each) for each in launched):
        cause = f"`{attribute}` is read after an autotuned launch, which chooses its config when the graph runs."
        break_graph(UnsupportedLaunchError(explained(cause, "Read it outside of the compiled code, or allow a break.")))


def check_nothing_is_pending(tx: Any, kernel: Any) -> None:
    """Of what the launch will look at when the graph runs, the traced code must have changed nothing."""
    used = {id(each) for each in layers(kernel)}
    names: set[str] = set()
    if isinstance(kernel, Autotuner) and len(kernel.configs) > 1:
        callbacks = kernel.pre_hook, kernel.post_hook, kernel.early_config_prune, kernel.perf_model
        objects, names = reach_of(*callbacks, *(config.pre_hook for config in kernel.configs))
        used |= {*objects, id(kernel.cache), id(kernel.configs), *map(id, kernel.configs)}
    effects = tx.output.side_effects
    tracked = effects.id_to_variable
    for identity in tracked.keys() if names else used & tracked.keys():
        variable = tracked[identity]
        is_used = identity in used or getattr(variable.source, "global_name", None) in names
        if is_used and effects.is_modified(variable):
            cause = f"The traced code changes `{variable.source.name}`, which the kernel or its autotuner then uses."
            raise UnsupportedLaunchError(explained(cause, RUN_IT_EAGERLY))
