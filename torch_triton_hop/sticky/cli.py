"""`python -m torch_triton_hop sticky`: lists the variants in a directory of sticky caches, and prunes them."""

import dataclasses
import datetime
import functools
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import ArtifactError
from .manifest import Manifest, default_directory, manifests_in
from .variant import StickyVariant

_SECONDS_PER_DAY = 24 * 60 * 60


@dataclasses.dataclass(frozen=True)
class _Row:
    cache: str
    manifest: Manifest
    variant: StickyVariant

    @property
    def identifier(self) -> str:
        return self.variant.artifact.sha256[:12]

    @functools.cached_property
    def built(self) -> float:
        path = self.manifest.path_of(self.variant.artifact)
        return path.stat().st_mtime if path.exists() else 0.0

    def __str__(self) -> str:
        variant, date = self.variant, datetime.datetime.fromtimestamp(self.built)
        code = hashlib.sha256(json.dumps(variant.source_hashes, sort_keys=True).encode()).hexdigest()[:8]
        environment = ", ".join(f"{name} {value}" for name, value in variant.environment.items())
        size = f"{variant.artifact.size / 2**20:.1f} MiB"
        columns = self.identifier, f"{date:%Y-%m-%d %H:%M}", size, self.cache, variant.function, f"code {code}"
        return "  ".join((*columns, environment))


def list_variants(directory: Path | None, remove: Sequence[str], older_than: float | None) -> bool:
    """Prints a line for each variant. If an identifier is unknown, returns False and removes nothing."""
    directory = directory or default_directory()
    if not directory.is_dir():
        print(f"There is no directory {directory}.")
        return False
    rows = list(_rows(directory))
    if unknown := set(remove) - {row.identifier for row in rows}:
        print(f"No variant in {directory} has the identifier {min(unknown)}.")
        return False
    oldest = -1.0 if older_than is None else time.time() - older_than * _SECONDS_PER_DAY
    for row, is_unwanted in [(row, row.identifier in remove or row.built < oldest) for row in rows]:
        if is_unwanted:
            row.manifest.remove(row.variant.__eq__)
        print(f"{'removed' if is_unwanted else 'kept   '}  {row}")
    if not rows:
        print(f"No folder in {directory} holds a sticky cache.")
    return True


def _rows(directory: Path) -> Iterator[_Row]:
    for folder in sorted(directory.iterdir()):
        for manifest in manifests_in(folder):
            try:
                yield from (_Row(folder.name, manifest, variant) for variant in manifest.variants())
            except (ArtifactError, OSError) as error:
                print(f"skipped  {manifest.folder} {error}")
