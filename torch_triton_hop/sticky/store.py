"""The folder of one sticky cache: `manifest.json`, and an artifact for each variant, named by its hash.

A file gets its name only once it is whole, and the manifest names only files that are there. So readers need no lock.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from ..errors import DamagedArtifactError, ForeignArtifactError, UncacheableError, explained
from .variant import Artifact, Variant

FORMAT, FORMAT_VERSION = "torch_triton_hop.sticky_cache", 1

_LONGEST_FOLDER_NAME = 255
_SHA256 = re.compile("[0-9a-f]{64}")


def folder_name(name: str) -> str:
    """The folder for a cache's name. Distinct names get distinct folders, and none leads anywhere else."""
    if not isinstance(name, str) or not name:
        cause = f"The name of a sticky cache must be some text, not {name!r}."
        raise UncacheableError(explained(cause, 'Write `@sticky_cache("my_model")`.'))
    quoted = re.sub(r"^\.", "%2E", urllib.parse.quote(name, safe="", errors="surrogatepass"))
    if len(quoted) > _LONGEST_FOLDER_NAME:
        cause = (
            f"The name of a sticky cache takes {len(quoted)} characters as a folder, of at most {_LONGEST_FOLDER_NAME}."
        )
        raise UncacheableError(explained(cause, "Shorten it."))
    return quoted


def default_directory() -> Path:
    configured = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(configured) if os.path.isabs(configured) else Path.home() / ".cache") / "torch_triton_hop" / "sticky"


class Store:
    def __init__(self, directory: Path | None, name: str) -> None:
        self._is_private = directory is None
        self.folder = (directory or default_directory()) / folder_name(name)
        self._manifest = self.folder / "manifest.json"

    def variants(self) -> list[Variant]:
        """Those in the manifest, the newest first."""
        try:
            data = json.loads(self._manifest.read_bytes())
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ForeignArtifactError("is foreign: its manifest.json is not one of a sticky cache")
            if data["version"] != FORMAT_VERSION:
                cause = f"is foreign: its format version is {data['version']!r}, and ours is {FORMAT_VERSION}"
                raise ForeignArtifactError(cause)
            return [Variant.decode(each) for each in data["variants"]]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DamagedArtifactError(f"has a truncated or damaged manifest.json ({error!r})") from error

    def read(self, artifact: Artifact) -> bytes:
        path = self._path(artifact)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise DamagedArtifactError(f"is damaged: {path.name} is missing") from None
        if len(data) < artifact.size:
            raise DamagedArtifactError(f"is truncated: {path.name} has {len(data)} of its {artifact.size} bytes")
        if hashlib.sha256(data).hexdigest() != artifact.sha256:
            raise DamagedArtifactError(f"is damaged: {path.name} is not the file that was stored")
        return data

    def check_writable(self) -> None:
        """Raises unless an artifact could be stored. Call it before a build, which takes a while."""
        nearest = next(each for each in (self.folder, *self.folder.parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            cause = f"An artifact cannot be stored in {self.folder}: {nearest} is no folder that you may write."
            raise UncacheableError(explained(cause, "Give `sticky_cache` another directory."))

    def add(self, variant: Variant, data: bytes, is_outdated: Callable[[Variant], bool]) -> None:
        from filelock import FileLock  # it imports asyncio, which a process that only loads need not wait for

        self.folder.parent.mkdir(0o700 if self._is_private else 0o777, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / "lock"):
            variants = [variant]
            with contextlib.suppress(DamagedArtifactError, ForeignArtifactError):
                variants += [each for each in self.variants() if not is_outdated(each)]
            self._write(self._path(variant.artifact), data)
            manifest = {
                "format": FORMAT,
                "version": FORMAT_VERSION,
                "variants": list(map(dataclasses.asdict, variants)),
            }
            self._write(self._manifest, json.dumps(manifest, indent=1).encode())
            for path in set(self.folder.glob("*.pt2")) - {self._path(each.artifact) for each in variants}:
                if _SHA256.fullmatch(path.stem):
                    path.unlink()

    def _path(self, artifact: Artifact) -> Path:
        if not _SHA256.fullmatch(str(artifact.sha256)):
            raise DamagedArtifactError("has a damaged manifest.json, which names no artifact")
        return self.folder / f"{artifact.sha256}.pt2"

    def _write(self, path: Path, data: bytes) -> None:
        """Writes the file whole or not at all.

        The caller holds the lock, so one temporary name serves, and what a killed writer has left is overwritten.
        """
        unfinished = self.folder / "unfinished"
        with open(unfinished, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
