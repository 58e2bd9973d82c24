"""The process that takes a kernel from its first IR to its binary. It imports neither torch nor the user's code."""

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from triton.compiler import compiler

from ..compat.private import triton_ir

READY = b"triton_hop is ready\n"


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    module: str  # the text of the IR
    extension: str
    language: Any
    target: Any
    options: dict[str, Any]
    key: str  # in Triton's cache
    environment: dict[str, str]


class _Source(compiler.ASTSource):
    def __init__(self, job: Job, folder: Path) -> None:
        self.name, self.ext, self.language = job.name, job.extension, job.language
        self._path = folder / "module"
        self._path.write_text(job.module)

    def make_ir(self, target: Any, options: Any, codegen: Any, modules: Any, context: Any) -> Any:
        module = triton_ir.parse_mlir_module(str(self._path), context)
        module.context = context
        return module


def compile_job(job: Job) -> dict[str, bytes] | None:
    """The files of its entry in Triton's cache. None if it fails: the parent then gets Triton's own error by itself."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.clear()
        os.environ.update(job.environment, TRITON_CACHE_DIR=folder)
        os.environ.pop("TRITON_CACHE_MANAGER", None)
        compiler.get_cache_key = lambda *args, **kwargs: job.key  # it would need the source, and hash all of Triton
        try:
            binary = compiler.compile(_Source(job, Path(folder)), target=job.target, options=job.options)
        except Exception:
            return None
        return {name: Path(path).read_bytes() for name, path in binary.metadata_group.items()}


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with contextlib.suppress(BrokenPipeError, EOFError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Triton prints
        answers.write(READY)
        answers.flush()
        while True:
            pickle.dump(compile_job(pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
