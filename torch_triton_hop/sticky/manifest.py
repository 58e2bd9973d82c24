"""Reads and writes the folder of one sticky cache: `manifest.json`, and an artifact for each variant.

Files are written atomically, and the manifest names only files that exist, so readers need no lock. Other programs and
versions may use the folder too, so a build never overwrites or deletes their files.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import ArtifactError, DamagedArtifactError, ForeignArtifactError, UncacheableError, explained
from .variant import Artifact, StickyVariant

FORMAT, FORMAT_VERSION = "torch_triton_hop.sticky_cache", 1

_LONGEST_NAME = 255
_SUBFOLDER = f"{FORMAT}.{FORMAT_VERSION}"
_SHA256 = re.compile("[0-9a-f]{64}")


def folder_name(name: str) -> str:
    """The folder for a cache's name. Distinct names get distinct folders, and none leads anywhere else."""
    if not isinstance(name, str) or not name:
        cause = f"The name of a sticky cache must be some text, not {name!r}."
        raise UncacheableError(explained(cause, 'Write `@sticky_cache("my_model")`.'))
    quoted = re.sub(r"^\.", "%2E", urllib.parse.quote(name, safe="", errors="surrogatepass"))
    if len(quoted) > _LONGEST_NAME:
        cause = f"The name of a sticky cache takes {len(quoted)} characters as a folder, of at most {_LONGEST_NAME}."
        raise UncacheableError(explained(cause, "Shorten it."))
    return quoted


def default_directory() -> Path:
    configured = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(configured) if os.path.isabs(configured) else Path.home() / ".cache") / "torch_triton_hop" / "sticky"


class CacheFolder:
    """One cache's folder. Builds go into a subfolder if the folder has another program's manifest or lock."""

    def __init__(self, directory: Path | None, name: str) -> None:
        self._is_private = directory is None
        self.folder = (directory or default_directory()) / folder_name(name)
        self._outer, self._inner = manifests_in(self.folder)

    def variants(self) -> list[tuple[StickyVariant, "Manifest"]]:
        """The newest first. If there is none, raises what is wrong with a manifest."""
        found, errors = [], []
        for manifest in (self._inner, self._outer):
            try:
                found += [(variant, manifest) for variant in manifest.variants()]
            except ArtifactError as error:
                errors.append(error)
        if errors and not found:
            raise errors[0]
        return found

    def check_writable(self) -> None:
        """Raises unless an artifact could be stored. Call it before a build, which takes a while."""
        nearest = next(each for each in (self.folder, *self.folder.parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            cause = f"An artifact cannot be stored in {self.folder}: {nearest} is no folder that you may write."
            raise UncacheableError(explained(cause, "Give `sticky_cache` another directory."))

    def add(self, variant: StickyVariant, data: bytes) -> None:
        self.folder.parent.mkdir(0o700 if self._is_private else 0o777, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        (self._outer if self._outer.is_ours() and not self._inner.folder.exists() else self._inner).add(variant, data)


def manifests_in(folder: Path) -> tuple["Manifest", "Manifest"]:
    return Manifest(folder), Manifest(folder / _SUBFOLDER)


@dataclasses.dataclass(frozen=True)
class Manifest:
    folder: Path

    def variants(self) -> list[StickyVariant]:
        try:
            data = json.loads((self.folder / "manifest.json").read_bytes())
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ForeignArtifactError("is foreign: its manifest.json is not one of a sticky cache")
            if data["version"] != FORMAT_VERSION:
                cause = f"is foreign: its format version is {data['version']!r}, and ours is {FORMAT_VERSION}"
                raise ForeignArtifactError(cause)
            variants = [StickyVariant.decode(each) for each in data["variants"]]
            if not all(_SHA256.fullmatch(each.artifact.sha256) for each in variants):
                raise ValueError("a variant names no artifact")
            return variants
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (AttributeError, IsADirectoryError, LookupError, TypeError, ValueError) as error:
            raise DamagedArtifactError(f"has a truncated or damaged manifest.json ({error!r})") from error

    def is_ours(self) -> bool:
        """Whether the manifest and the lock may be written. Nobody can tell whose a damaged manifest is."""
        try:
            self.variants()
            with contextlib.suppress(FileNotFoundError):
                return (self.folder / "lock").read_bytes() == b""
        except (ArtifactError, IsADirectoryError):
            return False
        return True

    def path_of(self, artifact: Artifact) -> Path:
        return self.folder / f"{artifact.sha256}.pt2"

    def read(self, artifact: Artifact) -> bytes:
        path = self.path_of(artifact)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise DamagedArtifactError(f"is damaged: {path.name} is missing") from None
        if len(data) < artifact.size:
            raise DamagedArtifactError(f"is truncated: {path.name} has {len(data)} of its {artifact.size} bytes")
        if hashlib.sha256(data).hexdigest() != artifact.sha256:
            raise DamagedArtifactError(f"is damaged: {path.name} is not the file that was stored")
        return data

    def add(self, variant: StickyVariant, data: bytes) -> None:
        """Stores a variant. It replaces one with the very same guards, which could never be chosen again."""
        self.folder.mkdir(exist_ok=True)
        with self._edit() as variants:
            self._write(self.path_of(variant.artifact), data)
            variants[:] = [variant, *(each for each in variants if not variant.has_same_guards(each))]

    def remove(self, is_unwanted: Callable[[StickyVariant], bool]) -> None:
        with self._edit() as variants:
            variants[:] = [each for each in variants if not is_unwanted(each)]

    @contextlib.contextmanager
    def _edit(self) -> Iterator[list[StickyVariant]]:
        """Stores what the block makes of the variants, and deletes the artifacts of those that it takes out."""
        from filelock import FileLock  # it imports asyncio, which a process that only loads need not wait for

        with FileLock(self.folder / "lock"):
            variants = []
            with contextlib.suppress(*[ArtifactError] if self.folder.name == _SUBFOLDER else []):  # that is always ours
                variants = self.variants()
            before = {self.path_of(each.artifact) for each in variants}
            yield variants
            data = {"format": FORMAT, "version": FORMAT_VERSION, "variants": [each.encode() for each in variants]}
            self._write(self.folder / "manifest.json", json.dumps(data, indent=1).encode())
            for path in before - {self.path_of(each.artifact) for each in variants}:
                path.unlink(missing_ok=True)

    def _write(self, path: Path, data: bytes) -> None:
        """Writes the file atomically.

        The caller holds the lock, so one temporary name serves, and what a killed writer has left is overwritten.
        """
        unfinished = self.folder / f"{FORMAT}.unfinished"
        with open(unfinished, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
