"""A binary's entry in Triton's own cache: checked before Triton reads it, and filled from wherever else it is kept."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager

from ..compat.private import base32, get_cache_invalidating_env_vars
from ..compat.triton_compiler import Specialization
from ..compat.triton_language import LANGUAGE_LOCK, compiling
from ..description.kernel_id import binary_caches, known_kernels, was_edited
from ..description.source_hash import SourceHash
from .settings import cache_folder, caches_are_off, inductor_is_loaded
from .store import FORMAT_VERSION, Store

Files = dict[str, bytes]

_log = logging.getLogger(__name__)
_store = Store("binaries")
_CHECKSUM_FILE = "triton_hop.seal"  # in the entry's group of files, so it goes when Triton writes them again


@dataclasses.dataclass(frozen=True)
class Entry:
    """One binary's files in Triton's cache, to which the plugin adds a checksum file.

    That file holds a hash of the others, and `missed`: a hash of what the kernel depends on, if Triton's key misses
    some of that. It is then part of the key too, so that two versions of a kernel never meet in one entry.
    """

    key: str
    name: str  # of its metadata, and of the group of its files
    missed: str | None
    tritons_key: str  # that a process without the plugin looks under

    @classmethod
    def of(cls, specialization: Specialization) -> "Entry":
        """From now on, Triton finds this key for the specialization's source too."""
        source, backend = specialization.source, make_backend(specialization.target)
        source_hash = SourceHash(source.fn, *source.constants.values())
        is_missed = source_hash.exceeds_triton_key or any(map(was_edited, source_hash.functions))
        missed = source_hash.portable_digest if is_missed else None
        settings = specialization.options, get_cache_invalidating_env_vars()
        with compiling(), _clear_hashes_on_error(source_hash.functions):
            vars(source).pop("hash", None)
            tritons_key = get_cache_key(source, backend, *settings)
            if missed:
                source.hash = functools.partial(str, hashlib.sha256(f"{source.hash()}{missed}".encode()).hexdigest())
            return cls(get_cache_key(source, backend, *settings), f"{source.name[:150]}.json", missed, tritons_key)

    @property
    def _under_tritons_key(self) -> "Entry":
        return dataclasses.replace(self, key=self.tritons_key)

    @functools.cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()

    def make_ready(self) -> bool:
        """Returns whether Triton will find the binary, after fetching it from wherever else it is kept.

        If not, an old or damaged one is put out of Triton's sight, so that it compiles.
        """
        manager = get_cache_manager(self.hash)
        files = self._files()
        is_tritons_own = self.name in files and _CHECKSUM_FILE not in files and self.missed is None
        if is_tritons_own or self._is_intact(files):
            return True
        if copy := next(filter(self._is_intact, self._copies()), None):
            self.write(copy)
            return True
        if manager.get_file(f"__grp__{self.name}"):
            manager.put_group(self.name, {})  # to Triton, an empty group is a miss
        elif self.missed:  # under its own key, Triton might not have had to write
            manager.put(b"", "lock")  # raises if read-only; PyTorch's export of the folder allows no other stray file
        return False

    def write(self, files: Files) -> dict[str, str]:
        """Stores the files with a checksum, and returns their paths."""
        manager = get_cache_manager(self.hash)
        checked = {**files, _CHECKSUM_FILE: _checksum(files, self.missed)}
        paths = {name: manager.put(data, name) for name, data in checked.items()}
        manager.put_group(self.name, paths)
        if self.key != self.tritons_key and not self._under_tritons_key._files():
            self._under_tritons_key.write(files)
        return paths

    def compile(self, by_triton: Callable[[], Any]) -> Any:
        """Returns `by_triton()`, which finds the binary in Triton's cache or makes it. A new one gets a checksum."""
        try:
            is_new = not self.make_ready()
        except OSError:  # a cache that was filled ahead of time may be read-only
            with in_scratch_folder():
                return by_triton()
        _log.debug("Cache %s: the binary of `%s`", "miss" if is_new else "hit", self.name.removesuffix(".json"))
        binary = by_triton()
        if is_new and getattr(binary, "future", None):  # under triton.AsyncCompileMode
            binary.future.add_done_callback(lambda job: None if job.exception() else self._add_checksum(job.result()))
        elif is_new:
            self._add_checksum(binary)
        return binary

    def _add_checksum(self, binary: Any) -> None:
        with contextlib.suppress(OSError):
            # There are no files if Triton had it in memory, where it may be an old one.
            if binary is not None and self.name in (files := self._files()):
                binary.metadata_group = self.write(files)

    def _files(self) -> Files:
        return _read(lambda: get_cache_manager(self.hash).get_group(self.name))

    def _is_intact(self, files: Files) -> bool:
        return files.get(_CHECKSUM_FILE) == _checksum(files, self.missed)

    def _copies(self) -> Iterator[Files]:
        """The entry's files in Triton's other cache folders, and in what `load_cache_artifacts` has brought."""
        if self.key != self.tritons_key:
            yield self._under_tritons_key._files()
            yield from self._under_tritons_key._copies()
        if caches_are_off() or not inductor_is_loaded():
            return
        for folder in _other_cache_folders():
            yield _read(functools.partial(_paths_in, folder / base32(self.hash) / f"__grp__{self.name}"))
        packed = _store.get(self.hash) or {}
        yield {name: zlib.decompress(base64.b64decode(text)) for name, text in packed.items()}


def patch_serialize_artifacts(original_serialize: Callable[[], Any]) -> Any:
    """Puts the binaries of every kernel that a graph has named into `torch.compiler.save_cache_artifacts()`."""

    def serialize() -> Any:
        caches = (cache for kernel in known_kernels() for cache in binary_caches(kernel))
        for binary in [each for cache in caches for each in list(cache.values()) if isinstance(each, CompiledKernel)]:
            files = _read(binary.metadata_group.copy)
            files.setdefault(_CHECKSUM_FILE, _checksum(files, missed=None))
            packed = {name: base64.b64encode(zlib.compress(data)).decode() for name, data in files.items()}
            if len(files) > 1:  # its folder may have gone
                _store.put_in_artifacts(binary.hash, packed)
        return original_serialize()

    return staticmethod(serialize)


def _checksum(files: Files, missed: str | None) -> bytes:
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != _CHECKSUM_FILE}
    return json.dumps({"version": FORMAT_VERSION, "missed": missed, "files": hashes}, sort_keys=True).encode()


@contextlib.contextmanager
def _clear_hashes_on_error(functions: list[Any]) -> Iterator[None]:
    """If the block fails, clears the placeholders that Triton has left for these functions' hashes.

    No edit of the source would change a placeholder.
    """
    try:
        yield
    except Exception:
        for function in functions:
            if str(getattr(function, "hash", "")).startswith("recursion:"):
                function.hash = None
        raise


@contextlib.contextmanager
def in_scratch_folder() -> Iterator[None]:
    """Gives Triton an empty cache folder, which is deleted after the block."""
    with LANGUAGE_LOCK, tempfile.TemporaryDirectory() as folder, knobs.cache.scope():
        knobs.cache.dir = folder
        yield


def _other_cache_folders() -> list[Path]:
    """The other folders that Triton's cache may have been in.

    Unless the user has chosen a folder, Inductor moves Triton's cache into its own once it has made a kernel.
    """
    with contextlib.suppress(OSError):
        folders = [Path(knobs.cache.get_triton_dir("cache")), *cache_folder().glob("triton/[0-9]*/")]
        if Path(knobs.cache.dir) in folders:
            return [folder for folder in folders if folder != Path(knobs.cache.dir)]
    return []


def _paths_in(group: Path) -> Mapping[str, str]:
    return json.loads(group.read_text())["child_paths"]


def _read(group: Callable[[], Mapping[str, str] | None]) -> Files:
    try:
        return {name: Path(path).read_bytes() for name, path in (group() or {}).items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
