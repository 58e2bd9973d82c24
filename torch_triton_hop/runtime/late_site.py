"""Precompiled code is loaded before its guards run, when its kernels may not exist yet, or may have been edited."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ..description.launch import Description
from ..errors import TritonHopError

Site = Callable[..., None]


def now_or_at_first_call(make_site: Callable[[], Site], descriptions: Iterable[str]) -> Site:
    """The call site. If this process has not traced its launches, a function that makes it at its first call."""
    if all(map(_is_known, descriptions)):
        return make_site()

    def first_call(*operands: Any) -> None:
        site.__setstate__((make_site(), (), {}, None))  # later calls pass through no Python
        site(*operands)

    site: Any = functools.partial(first_call)
    return site


def _is_known(text: str) -> bool:
    try:
        tuning = Description.from_text(text).tuning
    except TritonHopError:
        return False
    return tuning is None or tuning.tuner.is_traced
