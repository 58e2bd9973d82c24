"""Breaks the graph at a call that has been traced already, once later code shows that it must run in eager."""

from typing import Any, NoReturn

from torch._dynamo.exc import RestartAnalysis

from ...compat.dynamo import break_graph
from ...errors import TritonHopError

Place = tuple[Any, ...]


def place_of(tx: Any) -> Place:
    """Names the call that is being traced, and raises the error with which an earlier attempt has marked it."""
    place, frame = [], tx
    while frame is not None:
        place += [frame.f_code, frame.instruction_pointer]
        frame = frame.parent
    if (error := _marked(tx).get(tuple(place))) is not None:
        break_graph(error)
    return tuple(place)


def break_at(tx: Any, place: Place, error: TritonHopError) -> NoReturn:
    _marked(tx)[place] = error
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason=str(error))


def _marked(tx: Any) -> dict[Place, TritonHopError]:
    """The log outlives a restart."""
    return vars(tx.speculation_log).setdefault("triton_hop_breaks", {})
