"""The settings of Inductor that the plugin follows. Importing Inductor takes seconds, so these avoid it if they can."""

import os
import sys
from pathlib import Path

import torch

_MOST_WORKERS = 32


def inductor_is_loaded() -> bool:
    return "torch._inductor.config" in sys.modules


def cache_folder() -> Path:
    from ..compat.private import cache_dir

    return Path(cache_dir())


def caches_are_off() -> bool:
    return torch.compiler.config.force_disable_caches


def keeps_timings() -> bool:
    return torch._inductor.config.autotune_local_cache


def worker_count() -> int:
    if inductor_is_loaded():
        chosen = torch._inductor.config.compile_threads
    else:
        chosen = os.getenv("TORCHINDUCTOR_COMPILE_THREADS")
    return int(chosen or min(len(os.sched_getaffinity(0)), _MOST_WORKERS))
