"""Has Dynamo trace a frame again, for instance to break the graph at a call that later code shows must run in eager."""

from typing import Any, NoReturn

from torch._dynamo.exc import RestartAnalysis

from ...compat.dynamo import break_graph
from ...errors import TritonHopError

CallLocation = tuple[Any, ...]


def restart(tx: Any, reason: str) -> NoReturn:
    """The next attempt may take another path, so it must not replay this one's speculations."""
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason=reason) from None


def call_location(tx: Any) -> CallLocation:
    """Names the call that is being traced, and raises the error with which an earlier attempt has marked it."""
    location, frame = [], tx
    while frame is not None:
        location += [frame.f_code, frame.instruction_pointer]
        frame = frame.parent
    if (error := _marked(tx).get(tuple(location))) is not None:
        break_graph(error)
    return tuple(location)


def break_at(tx: Any, location: CallLocation, error: TritonHopError) -> NoReturn:
    _marked(tx)[location] = error
    restart(tx, str(error))


def _marked(tx: Any) -> dict[CallLocation, TritonHopError]:
    """The log outlives a restart."""
    return vars(tx.speculation_log).setdefault("triton_hop_breaks", {})
