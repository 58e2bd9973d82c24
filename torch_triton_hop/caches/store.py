"""JSON entries in Inductor's cache folder, which `torch.compiler.save_cache_artifacts` takes along."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

import torch
import triton

from ..analysis import accesses
from ..compat import private
from ..compat.private import CacheArtifactManager, libtriton
from ..utils.patching import Undo, replace
from .settings import cache_folder, caches_are_off

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class Store:
    """JSON values by key. An entry is missing if it is damaged, was made with other versions, or cannot be read."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def get(self, key: str) -> Any:
        if caches_are_off():
            return None
        name = self._name(key)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            entry = json.loads((cache_folder() / name).read_bytes())
            if entry == _entry(name, entry["text"]):
                _record(name, entry)
                _log.debug("Cache hit: %s", name)
                return json.loads(entry["text"])
        _log.debug("Cache miss: %s", name)
        return None

    def put(self, key: str, value: Any) -> None:
        if not caches_are_off():
            name = self._name(key)
            entry = _entry(name, json.dumps(value))
            _record(name, entry)
            with contextlib.suppress(OSError):
                _write_atomically(cache_folder() / name, json.dumps(entry))

    def put_in_artifacts(self, key: str, value: Any) -> None:
        """Like `put`, but only for `save_cache_artifacts`: nothing is written to the folder."""
        name = self._name(key)
        _record(name, _entry(name, json.dumps(value)))

    def _name(self, key: str) -> str:
        return f"triton_hop/{self._kind}/{_digest(repr((key, versions(), _triton_build())))}.json"


def versions() -> tuple[str, ...]:
    return _source_hash(), str(torch.__version__), triton.__version__


def _entry(name: str, text: str) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "text": text, "check": _digest(name + text)}


def _record(name: str, entry: dict[str, Any]) -> None:
    """Notes the entry for `save_cache_artifacts`.

    This kind of artifact is any JSON file in the cache folder, so loading it needs no plugin.
    """
    CacheArtifactManager.record_artifact(private.AutotuneCacheArtifact.type(), name, entry)


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    draft.write_text(text)
    os.replace(draft, path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:40]


@functools.cache
def _source_hash() -> str:
    return _hash_of_sources(Path(__file__).parents[1])


@functools.cache
def _triton_build() -> tuple[Any, ...]:
    """Tells builds of one version apart. Triton's own key takes a second, because it hashes the whole library."""
    sources = (_hash_of_sources(Path(triton.__file__).with_name(name)) for name in ("compiler", "language"))
    return os.path.getsize(libtriton.__file__), *sources


def _hash_of_sources(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def store_analyses() -> Undo:
    """Gives the analysis its store on disk. It imports no torch, and so cannot find the folder itself."""
    return replace(accesses, "disk", Store("analyses"))
