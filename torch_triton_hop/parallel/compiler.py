"""Hands binaries to the workers. Triton's front end needs the user's objects, so that part runs here."""

import atexit
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import triton
from triton import knobs
from triton.compiler import make_backend

from ..caches.binaries import Entry, Files
from ..caches.settings import caches_are_off, worker_count
from ..compat.triton_compiler import Specialization, answering_for
from ..description.kernel_id import note_version
from ..description.source_hash import fingerprint
from .pool import NoWorkerError, Pool
from .worker import Job

_pending: dict[str, Future[None]] = {}  # by the entry's hash; one that fails stays until someone waits for it


def start(specialization: Specialization, pool: Pool) -> Future[None] | None:
    """Has a worker compile the binary into Triton's cache. Returns None if there is nothing for one to do.

    A kernel that does not compile is left for its launch to report.
    """
    if _must_compile_here() or _is_patched(specialization.target):
        return None
    try:
        entry = Entry.of(specialization)
        if (future := _pending.get(entry.hash)) is not None or entry.make_ready():
            return future
        job = _job(specialization, entry)
    except Exception:  # Triton's front end raises many types
        return None
    future = pool.submit(job, functools.partial(_store_files, entry))
    if pool is _shared_pool():
        _pending[entry.hash] = future
        future.add_done_callback(functools.partial(_forget_unless_failed, entry))
    return future


def _store_files(entry: Entry, files: Files | None) -> None:
    if files:  # or the kernel does not compile
        entry.write(files)


def _forget_unless_failed(entry: Entry, done: Future[None]) -> None:
    if done.exception() is None:
        _pending.pop(entry.hash, None)


def has_workers() -> bool:
    """Whether workers are of any use. While caches are off, Inductor throws away the folder that they would fill."""
    return worker_count() > 1 and not caches_are_off() and not _must_compile_here()


def compile_here(specialization: Specialization) -> Any:
    """Triton's compiled kernel, from its cache if a worker has made it. Needs no GPU."""
    source, target, options = specialization.source, specialization.target, vars(specialization.options)
    with answering_for(target):
        return Entry.of(specialization).compile(lambda: triton.compile(source, target=target, options=options))


def compile_ahead(specializations: Iterable[Specialization]) -> None:
    """Starts compiling each in a worker, and does not wait. The launch that needs one of them will."""
    if has_workers():
        for each in specializations:
            start(each, _shared_pool())


def compile_together(specializations: Iterable[Specialization]) -> None:
    """Compiles them in the workers and waits. Does nothing for a single one, which gains nothing by a worker."""
    listed = list(specializations) if has_workers() else []
    if len(listed) > 1:
        compile_ahead(listed)
        for each in listed:
            wait_for(Entry.of(each))


def wait_for(entry: Entry) -> None:
    """Waits until no worker is compiling the entry."""
    if (future := _pending.get(entry.hash)) is None:
        return
    try:
        future.result()
    except NoWorkerError as error:
        warnings.warn(f"Compiling in this process. {error}", stacklevel=1)
    except OSError:  # the cache's folder has gone, or is full
        pass
    finally:
        if future.done():
            _pending.pop(entry.hash, None)


def patch_do_compile(original_compile: Callable[..., Any]) -> Callable[..., Any]:
    """Has Triton's launch, when a binary is not in memory, wait for the workers and check the cache's entry."""
    if getattr(original_compile, "__module__", None) == __name__:
        return original_compile

    def _do_compile(
        kernel: Any, key: Any, signature: Any, device: Any, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> Any:
        note_version(kernel, fingerprint(kernel))
        source = kernel.ASTSource(kernel, signature, constexprs, attrs)
        entry = Entry.of(Specialization(source, options, kernel.device_caches[device][2], {}))
        wait_for(entry)
        arguments = _KernelWithSource(kernel, source), key, signature, device, constexprs, options, attrs, warmup
        return entry.compile(lambda: original_compile(*arguments))

    return _do_compile


class _KernelWithSource:
    """The kernel, but Triton compiles it from this source, which has the entry's key."""

    def __init__(self, kernel: Any, source: Any) -> None:
        self._kernel, self.ASTSource = kernel, lambda *_: source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _must_compile_here() -> bool:
    """Whether a setting is on with which a worker would make another binary, or Triton would not take it."""
    settings = knobs.compilation
    is_debugged = settings.always_compile or settings.override or settings.dump_ir or settings.use_ir_loc
    is_debugged = is_debugged or settings.instrumentation_mode
    return bool(is_debugged or knobs.runtime.add_stages_inspection_hook is not None or not knobs.propagate_env)


def _is_patched(target: Any) -> bool:
    """Whether this process has replaced a stage of Triton's compiler."""
    backend = type(make_backend(target))
    stages = (getattr(backend, name) for name in vars(backend) if name.startswith(("make_", "add_stages")))
    return any(getattr(stage, "__globals__", {}).get("__name__") != backend.__module__ for stage in stages)


def _job(specialization: Specialization, entry: Entry) -> Job:
    with answering_for(specialization.target):
        source, module = specialization.source, str(specialization.generate_ttir())
    target, options = specialization.target, vars(specialization.options)
    return Job(source.name, module, source.ext, source.language, target, options, entry.key, dict(os.environ))


@functools.cache
def _shared_pool() -> Pool:
    return Pool(worker_count)


def _forget_workers() -> None:
    """For a forked process, which has none of its parent's threads, and would wait for ever."""
    _pending.clear()
    _shared_pool.cache_clear()


os.register_at_fork(after_in_child=_forget_workers)
atexit.register(lambda: _shared_pool().close())
