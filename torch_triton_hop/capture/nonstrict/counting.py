"""Counts the FLOPs of an eager launch. It makes no op for that, which other dispatch modes could refuse."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from triton.runtime.autotuner import Autotuner, Config

from ...analysis.costs import Costs
from ...compat.private import disable_current_modes
from ...compat.triton_compiler import sharing_ttir
from ...compat.triton_language import compilable
from ...description.configs import expand, key_of
from ...description.kernel_id import layers
from ...description.launch import Call, Launch
from ...ops.costs import first_costs
from ...ops.flops import count_costs, count_launch, counters_of
from ...ops.hop import op_values, setting
from ...utils import events

Describe = Callable[[Any, Call], Launch]

# While a launch is counted: the latest call of `run`. An autotuner's trials come before its real launch.
_LATEST: ContextVar[list[tuple[Any, Call]] | None] = ContextVar("latest_call", default=None)


def run_counted(run: Callable[..., Any], describe: Describe, kernel: Any, call: Call) -> Any:
    """Makes the launch, and counts it once in each `FlopCounterMode` that is on."""
    if (latest := _LATEST.get()) is not None:
        latest[0] = kernel, call
        return run(kernel, *call.args, **call.kwargs)
    function = [*layers(kernel)][-1]
    with_formula, others = counters_of(function)
    if with_formula:
        with disable_current_modes():
            launch = describe(kernel, call)
        for counter in with_formula:
            count_launch(counter, launch.description.to_text(), op_values(launch))
    with setting(_LATEST, latest := [(kernel, call)]):
        result = run(kernel, *call.args, **call.kwargs)
    if others:
        costs = _costs(describe, *latest[0])
        for counter in others:
            count_costs(counter, compilable(function), costs)
    return result


def _costs(describe: Describe, kernel: Any, call: Call) -> Costs | None:
    """`kernel` is an autotuner only if its launch was skipped for lack of data."""
    function = [*layers(kernel)][-1]
    with disable_current_modes(), events.mute(), sharing_ttir():
        return first_costs(expand(kernel, call, _chosen_or_all), lambda configured: describe(function, configured))


def _chosen_or_all(tuner: Autotuner, call: Call) -> Sequence[Config]:
    with contextlib.suppress(KeyError, TypeError):  # a symbolic size has no hash
        return [tuner.cache[key_of(tuner, call)]]
    return tuner.configs
