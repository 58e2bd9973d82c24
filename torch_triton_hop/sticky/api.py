"""The `@sticky_cache` decorator, and the environment variable that selects its mode."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from ..compat.modes import has_tracing_mode
from ..compat.private import are_functorch_transforms_active
from ..errors import StickyModeError, explained
from .cache import StickyCache
from .manifest import folder_name

Function = TypeVar("Function", bound=Callable[..., Any])

MODE_VARIABLE = "TORCH_COMPILE_STICKY_CACHE"
_MODES = ("fallback", "compile", "runtime", "auto")


def sticky_cache(name: str, directory: str | os.PathLike[str] | None = None) -> Callable[[Function], Function]:
    """Compiles a function, or a module's `forward`, ahead of time once, so that later processes only load it.

    TORCH_COMPILE_STICKY_CACHE is read on each call. `fallback`, the default, runs the function itself; `compile`
    builds and stores; `runtime` only loads; `auto` loads what fits, and else builds.
    """
    folder_name(name)  # raises now for a name that no folder can have
    absolute = None if directory is None else Path(directory).expanduser().absolute()

    def decorate(function: Function) -> Function:
        cache_for = functools.cache(lambda mode: StickyCache(function, name, absolute, mode))

        @functools.wraps(function, updated=())
        def cached(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            mode = parse_mode(os.environ.get(MODE_VARIABLE, ""))
            if mode == "fallback" or _is_traced():
                return function(*args, **kwargs)
            return cache_for(mode).run(args, kwargs)

        return cast(Function, cached)

    return decorate


@functools.lru_cache(maxsize=16)
def parse_mode(setting: str) -> str:
    mode = setting.strip().lower() or "fallback"
    if mode not in _MODES:
        raise StickyModeError(explained(f"{MODE_VARIABLE} is {setting!r}.", f"Set it to one of {', '.join(_MODES)}."))
    return mode


def _is_traced() -> bool:
    """Whether something is tracing the call, such as another sticky cache's build, and needs the function itself."""
    return has_tracing_mode() or are_functorch_transforms_active()
