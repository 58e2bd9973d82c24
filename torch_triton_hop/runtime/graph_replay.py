"""The launches in a CUDA graph of the user's are seen only while it is captured. Each replay repeats their writes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .saved_tensors import CAPTURES, WATCHED, CapturedWrites

_NO_STORAGE = 0


def patch_capture_begin(original_begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        original_begin(graph, *args, **kwargs)
        CAPTURES[id(graph)] = CapturedWrites()
        WATCHED[_NO_STORAGE] = {}  # so that each launch reports what it writes

    return capture_begin


def patch_capture_end(original_end: Callable[..., None]) -> Callable[..., None]:
    """Only a graph with such writes gets a `replay` of its own. It holds the graph weakly, or that would be a cycle."""

    @functools.wraps(original_end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        writes = CAPTURES.pop(id(graph), None)
        if not CAPTURES:
            WATCHED.pop(_NO_STORAGE, None)
        original_end(graph, *args, **kwargs)
        if writes is not None and (writes.storages or writes.addresses):
            graph.replay = functools.partial(_replay, weakref.ref(graph), writes)

    return capture_end


def _replay(reference: Callable[[], Any], writes: CapturedWrites) -> None:
    if WATCHED:
        writes.repeat()
    type(graph := reference()).replay(graph)
