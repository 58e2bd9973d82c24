"""Processes that run worker.py, each fed by a thread of its own.

The standard library's pools either fork a process that has CUDA and threads, or run the user's script again.
"""

import contextlib
import logging
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..errors import WorkerError, explained
from . import worker

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 20
_START = f"import sys; sys.path[:] = sys.argv[1:]; import {worker.__name__} as worker; worker.serve()"
_REMEDY = "If memory ran out, use fewer: pass `workers`, or set TORCHINDUCTOR_COMPILE_THREADS. With 1, none is started."


_Task = tuple[worker.Job, Callable[[Any], object], Future[None]]


class NoWorkerError(WorkerError):
    """A worker could not be started."""


class Pool:
    """Workers start when there is work for them, and exit when there has been none for a while."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()  # None tells a thread to end
        self._lock = threading.Lock()
        self._threads: dict[threading.Thread, _Process] = {}  # each with the worker that it feeds
        self._unfinished = 0
        self._is_closed = False

    def submit(self, job: worker.Job, then: Callable[[Any], object]) -> Future[None]:
        """Queues the job. `then` is given the worker's answer, in another thread, before the future is done."""
        future: Future[None] = Future()
        with self._lock:
            self._tasks.put((job, then, future))
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self._size()):
                process = _Process()
                thread = threading.Thread(target=self._feed, args=(process,), name=__name__, daemon=True)
                self._threads[thread] = process
                thread.start()
        return future

    def close(self) -> None:
        """Kills the workers, and drops the work that is left."""
        with self._lock:
            self._is_closed, threads = True, list(self._threads)
            for process in self._threads.values():
                process.kill()
        for _ in threads:
            self._tasks.put(None)
        for thread in threads:
            thread.join()

    def _feed(self, process: "_Process") -> None:
        while (task := self._next_task()) is not None:
            job, then, future = task
            try:
                if not self._is_closed:
                    start = time.perf_counter()
                    then(process.run(job))
                    _log.debug("A worker spent %.2f s compiling `%s`", time.perf_counter() - start, job.name)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                self._unfinished -= 1
        process.end()

    def _next_task(self) -> _Task | None:
        with contextlib.suppress(queue.Empty):
            return self._tasks.get(timeout=_IDLE_SECONDS)
        with self._lock:  # or a task could be queued for a thread that is about to end
            with contextlib.suppress(queue.Empty):
                return self._tasks.get_nowait()
            del self._threads[threading.current_thread()]
        return None


class _Process:
    """One worker. It starts on first use, and again after it has died."""

    def __init__(self) -> None:
        self._child: Any = None

    def run(self, job: worker.Job) -> Any:
        if self._child is None or self._child.poll() is not None:
            self._start()
        try:
            pickle.dump(job, self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            cause = f"The process that was compiling `{job.name}` {self.end()}."
            raise WorkerError(explained(cause, _REMEDY)) from None

    def kill(self) -> None:
        if (child := self._child) is not None:
            child.kill()

    def end(self) -> str:
        """Kills the worker, and returns how it ended, for a message."""
        if self._child is None:
            return "did not start"
        self.kill()
        with contextlib.suppress(OSError), self._child:  # closes its pipes, and waits
            pass
        status, self._child = self._child.wait(), None
        return f"ended with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"

    def _start(self) -> None:
        self.end()
        with contextlib.suppress(OSError):
            command = [sys.executable or "", "-c", _START, *map(str, sys.path)]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if any(line.endswith(worker.READY) for line in self._child.stdout):  # start-up code may print
                return
        raise NoWorkerError(explained(f"A process for compiling kernels {self.end()} before it was ready.", _REMEDY))
