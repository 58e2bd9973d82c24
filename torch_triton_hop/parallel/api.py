"""The public `warmup` and `precompile`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from ..caches.binaries import Entry
from ..caches.settings import worker_count
from ..compat.triton_binary import await_binary
from ..compat.triton_compiler import HOPPER, Specialization, has_driver, specialize, star_position
from ..compat.triton_language import compilable
from ..description.address import Address
from ..description.configs import compile_each, expand, jitted_function, prune, with_grid
from ..description.kernel_id import note_version
from ..description.launch import Call
from ..description.source_hash import fingerprint
from ..errors import NotAKernelError, UnknownTargetError, explained
from ..utils.patching import replace
from ..utils.user_code import users_line
from .compiler import compile_here, compile_together, patch_do_compile, start
from .pool import Pool

_BAR_WIDTH = 30


def warmup(kernel: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Compile what `kernel[grid](*args, **kwargs)` needs, and launch nothing. A dtype may stand for an aligned tensor.

    Returns Triton's compiled kernels: one for each autotune config that survives pruning and compiles.
    """
    cases = _cases(jitted_function(kernel, "warmup"), kernel, Call(args, kwargs), _local_target())
    compile_together(case.specialization for case in cases)
    return _binaries(cases)


def precompile(
    launches: Iterable[Sequence[Any]], workers: int | None = None, *, target: str | GPUTarget | None = None
) -> list[Any]:
    """`warmup` for many launches at once, each given as `(kernel, args)` or `(kernel, args, kwargs)`.

    `workers` is the number of processes, by default one for each core. `target` names a GPU, such as "sm_90" or
    "gfx942", that need not be present. By default it is the current GPU, or else a Hopper.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"precompile() needs at least one worker, not {workers}")
    gpu = _local_target() if target is None else _parse_target(target)
    groups = [_cases(*_unpack(launch), gpu) for launch in launches]
    distinct = {Entry.of(case.specialization).hash: case.specialization for cases in groups for case in cases}
    with contextlib.closing(Pool(lambda: workers or worker_count())) as pool:
        for future in _with_progress(_compile_in_pool(distinct.values(), pool), len(distinct)):
            if future is not None:
                future.result()
    return [binary for cases in groups for binary in _binaries(cases)]


@dataclasses.dataclass(frozen=True)
class _Case:
    """One call of a jitted function, below all autotuners and heuristics."""

    function: Any
    call: Call
    specialization: Specialization

    def binary(self) -> Any:
        """Triton's compiled kernel: from its cache if a worker has made it, or else compiled now, which may raise."""
        chosen = self.specialization
        if not (has_driver() and isinstance(self.function, JITFunction) and chosen.target == _local_target()):
            return compile_here(chosen)
        note_version(self.function, fingerprint(self.function))
        compile_checked = functools.partial(patch_do_compile(type(self.function)._do_compile), self.function)
        with replace(self.function, "_do_compile", compile_checked):  # as `install()` has it
            binary = await_binary(self.function.run(*self.call.args, grid=None, warmup=True, **self.call.kwargs))
        if binary is not None:  # a jit_cache_hook may veto it
            binary._init_handles()
        return binary


class _PlaceholderTensor(Address):
    """A tensor that was given as a dtype.

    It has nothing else, because a heuristic that read some made-up size would pick another binary.
    """

    def __init__(self, dtype: Any) -> None:
        super().__init__(0, dtype, extent=0)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_"):  # a hook clears or fills it
            return lambda *args, **kwargs: self
        cause = f"A dtype stands for a tensor here, so it has no `{name}`."
        raise AttributeError(explained(cause, 'Pass `torch.empty(..., device="meta")` in its place.', users_line()))


def _unpack(launch: Sequence[Any]) -> tuple[Any, Any, Call]:
    match launch:
        case [kernel, [*args]]:
            return jitted_function(kernel, "precompile"), kernel, Call(tuple(args), {})
        case [kernel, [*args], dict(kwargs)]:
            return jitted_function(kernel, "precompile"), kernel, Call(tuple(args), kwargs)
    cause = f"precompile() was given a {type(launch).__name__} that is no launch."
    raise NotAKernelError(explained(cause, "Give each as (kernel, args) or (kernel, args, kwargs).", users_line()))


def _cases(function: Any, kernel: Any, call: Call, target: GPUTarget) -> list[_Case]:
    calls = expand(kernel, with_grid(_with_tensors(compilable(function), call), None, warmup=True), prune)
    return [_Case(function, each, specialize(function, *each, target)) for each in map(_without_grid, calls)]


def _without_grid(call: Call) -> Call:
    """Takes out the keywords that `with_grid` has added for hooks and heuristics."""
    return Call(call.args, {name: value for name, value in call.kwargs.items() if name not in ("grid", "warmup")})


def _with_tensors(function: Any, call: Call) -> Call:
    """The call with a placeholder tensor for each dtype that is not given for a constexpr."""
    takes_tensor = {each.name: not each.is_constexpr for each in function.params}
    names = function.arg_names[: star_position(function)]
    by_position = [takes_tensor[name] for name in names] + [True] * len(call.args)
    args = tuple(_as_tensor(each) if wanted else each for each, wanted in zip(call.args, by_position, strict=False))
    kwargs = {name: _as_tensor(each) if takes_tensor.get(name) else each for name, each in call.kwargs.items()}
    return Call(args, kwargs)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, tuple):
        items = list(map(_as_tensor, value))
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return _PlaceholderTensor(value) if isinstance(value, torch.dtype | tl.dtype) else value


def _binaries(cases: list[_Case]) -> list[Any]:
    return [binary for binary in compile_each(_Case.binary, cases) if binary is not None]


def _compile_in_pool(specializations: Iterable[Specialization], pool: Pool) -> Iterator[Any]:
    """Starts them all, and yields for each when it is done: its future, or None if no worker was needed."""
    running = set()
    for each in specializations:
        if (future := start(each, pool)) is None:
            yield None
        else:
            running.add(future)
        done, running = concurrent.futures.wait(running, timeout=0)
        yield from done
    yield from concurrent.futures.as_completed(running)


def _with_progress(items: Iterator[Any], total: int) -> Iterator[Any]:
    if not (total and sys.stderr is not None and sys.stderr.isatty()):
        yield from items
        return
    try:
        _draw_bar(0, total)
        for count, item in enumerate(items, 1):
            _draw_bar(count, total)
            yield item
    finally:
        print(file=sys.stderr)


def _draw_bar(count: int, total: int) -> None:
    bar = "#" * (_BAR_WIDTH * count // total)
    print(f"\rCompiling kernels [{bar:{_BAR_WIDTH}}] {count}/{total}", end="", file=sys.stderr, flush=True)


def _local_target() -> GPUTarget:
    return driver.active.get_current_target() if has_driver() else HOPPER


def _parse_target(target: Any) -> GPUTarget:
    if isinstance(target, GPUTarget):
        return target
    if isinstance(target, str) and (match := re.fullmatch(r"(?:sm_?|cuda:)([7-9]\d|1\d\d)a?", target)):
        return GPUTarget("cuda", int(match[1]), 32)
    if isinstance(target, str) and (match := re.fullmatch(r"(?:hip:)?(gfx(9|1\d)[0-9a-f]{2})", target)):
        return GPUTarget("hip", match[1], 64 if match[2] == "9" else 32)
    remedy = 'Name it like "sm_90" or "gfx942", or pass Triton\'s GPUTarget.'
    raise UnknownTargetError(explained(f"{target!r} names no GPU.", remedy, users_line()))
