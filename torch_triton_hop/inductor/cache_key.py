"""Makes the plugin's own code a part of the keys of PyTorch's two graph caches."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton


def keyed_by_plugin(original_init: Callable[..., None]) -> Callable[..., None]:
    def init(details: Any, *args: Any, **kwargs: Any) -> None:
        original_init(details, *args, **kwargs)
        details.triton_hop = _source_hash(), triton.__version__

    return init


@functools.cache
def _source_hash() -> str:
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
