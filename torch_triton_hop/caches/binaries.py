"""A binary's entry in Triton's own cache: checked before Triton reads it, and filled from wherever else it is kept."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch._inductor.runtime.cache_dir_utils import cache_dir
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.cache import _base32, get_cache_key, get_cache_manager

from ..compat.triton_compiler import Specialization
from ..compat.triton_language import compilable, compiling
from ..description.fingerprint import surroundings
from ..description.identity import known_kernels
from .store import Store, caches_are_off

Files = dict[str, bytes]

_store = Store("binaries")
_STAMP = "triton_hop_constants.v1"


@dataclasses.dataclass(frozen=True)
class Entry:
    key: str
    name: str  # of its metadata, and of the group of its files
    stamp: str | None  # Triton's key misses a constant that is reached as `module.NAME`; this does not

    @classmethod
    def of(cls, specialization: Specialization) -> "Entry":
        source, backend = specialization.source, make_backend(specialization.target)
        with compiling():
            key = get_cache_key(source, backend, specialization.options, get_cache_invalidating_env_vars())
        return cls(key, f"{source.name[:150]}.json", surroundings(source.fn).constants)

    @functools.cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.key.encode()).hexdigest()

    def make_ready(self) -> bool:
        """Whether Triton will find it. If not, Triton will compile it, and not trip over an old or damaged one."""
        manager = get_cache_manager(self.hash)
        files = _read(lambda: manager.get_group(self.name), manager.get_file(_STAMP))
        if self._fits(files):
            self._write_stamp(files)
            return True
        if files := next(filter(self._fits, self._copies()), {}):
            self.write(files)
            return True
        if manager.get_file(f"__grp__{self.name}"):
            manager.put_group(self.name, {})
        self._write_stamp({})
        return False

    def write(self, files: Files) -> None:
        manager = get_cache_manager(self.hash)
        self._write_stamp({})
        manager.put_group(self.name, {name: manager.put(data, name) for name, data in files.items() if name != _STAMP})

    def _write_stamp(self, present: Files) -> None:
        if self.stamp is not None and _STAMP not in present:
            with contextlib.suppress(OSError):  # a cache that was filled ahead of time may be read-only
                get_cache_manager(self.hash).put(self.stamp.encode(), _STAMP)

    def _fits(self, files: Files) -> bool:
        is_current = self.stamp is None or _STAMP not in files or files[_STAMP] == self.stamp.encode()
        return is_current and self.name in files and _are_whole(files)

    def _copies(self) -> Iterator[Files]:
        if caches_are_off():
            return
        for folder in (each / _base32(self.hash) for each in _other_cache_folders()):
            group = folder / f"__grp__{self.name}"
            yield _read(lambda group=group: json.loads(group.read_text())["child_paths"], folder / _STAMP)  # type: ignore[misc]
        packed = _store.get(self.hash) or {}
        yield {name: zlib.decompress(base64.b64decode(text)) for name, text in packed.items()}


def saving_binaries(original_serialize: Callable[[], Any]) -> Any:
    """Puts the binaries of every kernel that a graph has named into `torch.compiler.save_cache_artifacts()`."""

    def serialize() -> Any:
        caches = (
            cache for kernel in known_kernels() for cache in getattr(compilable(kernel), "device_caches", {}).values()
        )
        for binary in [
            each for binaries, *_ in caches for each in binaries.values() if isinstance(each, CompiledKernel)
        ]:
            files = _read(binary.metadata_group.copy, get_cache_manager(binary.hash).get_file(_STAMP))
            packed = {name: base64.b64encode(zlib.compress(data)).decode() for name, data in files.items()}
            _store.put_in_artifacts(binary.hash, packed)
        return original_serialize()

    return staticmethod(serialize)


def _other_cache_folders() -> list[Path]:
    """Unless the user has chosen a folder, Inductor moves Triton's cache into its own once it has made a kernel."""
    with contextlib.suppress(OSError):
        folders = [Path(knobs.cache.get_triton_dir("cache")), *Path(cache_dir(), "triton").glob("[0-9]*/")]
        if Path(knobs.cache.dir) in folders:
            return [folder for folder in folders if folder != Path(knobs.cache.dir)]
    return []


def _read(group: Callable[[], Mapping[str, str] | None], stamp: Path | str | None) -> Files:
    try:
        files = {name: Path(path).read_bytes() for name, path in (group() or {}).items()}
        return {**files, _STAMP: Path(stamp).read_bytes()} if files and stamp and Path(stamp).exists() else files
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _are_whole(files: Files) -> bool:
    binaries = [data for name, data in files.items() if name.endswith((".cubin", ".hsaco"))]
    try:
        texts = {name: data.decode() for name, data in files.items() if data not in binaries}
        has_metadata = all("target" in json.loads(text) for name, text in texts.items() if name.endswith(".json"))
        return has_metadata and len(binaries) == 1 and _is_whole_elf(binaries[0])
    except (ValueError, TypeError, struct.error):
        return False


def _is_whole_elf(data: bytes) -> bool:
    """Its tables of segments and sections come last."""
    magic, segments, sections, *sizes = struct.unpack_from("<4s28xQQ6x4H", data)
    return magic == b"\x7fELF" and max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) <= len(data)
