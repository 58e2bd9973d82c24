"""Triton's autotuner keeps the arguments of the call that it is in, so only one thread may be in it."""

import threading
from typing import Any


def lock_of(tuner: Any) -> threading.RLock:
    """The autotuner's own lock, made on first use."""
    return vars(tuner).get("_triton_hop_lock") or vars(tuner).setdefault("_triton_hop_lock", threading.RLock())
