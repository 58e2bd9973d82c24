"""One build of a function, as its manifest records it, and whether it fits a call."""

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import torch
import triton

from ..errors import ArtifactError, ArtifactMismatchError, ForeignArtifactError, StaleArtifactError
from .circumstances import Circumstances, Place, is_within
from .sizes import Sizes


def name_of(function: Any) -> str:
    """Without its module, which is `__main__` only at times."""
    return getattr(function, "__qualname__", type(function).__qualname__)


def environment(device: torch.device) -> dict[str, str]:
    """Digests of bytecode depend on Python's version, and a package's host code on the processor that built it."""
    versions = {"torch": str(torch.__version__), "Triton": triton.__version__}
    versions["Python"] = ".".join(platform.python_version_tuple()[:2])
    if device.type == "cpu":
        return versions
    is_there = device.type == "cuda" and device.index < torch.cuda.device_count()
    gpu = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if is_there else "none"
    return {**versions, "GPU": gpu, "CPU": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}


@dataclasses.dataclass(frozen=True)
class Artifact:
    kind: str  # "package", or "program" for an exported program
    size: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Variant:
    function: str
    device: str
    environment: dict[str, str]
    places: list[Place]  # the globals that the function reads
    sources: dict[str, str]  # these two as in Circumstances
    facts: dict[str, str]
    ignored: list[str]  # the paths that the function itself changes, to no effect on its graph
    sizes: Sizes
    mutated: list[int]  # the inputs that a package writes
    results: Any  # see results.py
    artifact: Artifact

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Variant":
        nested = {"sizes": Sizes(**data["sizes"]), "artifact": Artifact(**data["artifact"])}
        variant = cls(**{**data, **nested, "places": [Place(*each) for each in data["places"]]})
        texts = (variant.environment, variant.sources, variant.facts)
        if not (
            all(isinstance(each, dict) for each in texts)
            and variant.facts.keys() >= {*variant.sources, *variant.sizes.layouts}
        ):
            raise ValueError("a variant's paths do not agree")
        variant.sizes.validate()
        return variant

    def foreignness(self, function: str) -> ArtifactError | None:
        if function != self.function:
            return ForeignArtifactError(f"is foreign: it was built for `{self.function}`, and this is `{function}`")
        here = environment(torch.device(self.device))
        changes = [
            f"{name} {had} (here: {here.get(name)})" for name, had in self.environment.items() if here.get(name) != had
        ]
        return ForeignArtifactError(f"is foreign: it was built with {' and '.join(changes)}") if changes else None

    def misfits(self, call: Circumstances) -> list[ArtifactError]:
        """Why it does not fit, the likeliest cause first."""
        stale = (
            f"is stale: the code of `{path}`, {self.facts[path]}, has changed" for path in self.changed_sources(call)
        )
        reasons: list[ArtifactError] = list(map(StaleArtifactError, stale))
        for path in {**self.facts, **call.facts}:
            was, now = (each.get(path, "not there") for each in (self.facts, call.facts))
            if was == now or any(is_within(path, each) for each in self.ignored):
                continue
            if any(is_within(path, str(place)) for place in self.places):
                reasons.append(StaleArtifactError(f"is stale: `{path}` is {now}, but was {was} when it was built"))
            else:
                reasons.append(ArtifactMismatchError(f"does not fit this call: `{path}` is {now}, and it takes {was}"))
        if not reasons and (why := self.sizes.misfit([call.tensors[path] for path in self.sizes.layouts])):
            reasons.append(ArtifactMismatchError(f"does not fit this call: {why}"))
        return reasons

    def changed_sources(self, call: Circumstances) -> list[str]:
        namesakes = (path for path in self.sources if self.facts[path] == call.facts.get(path))
        return [path for path in namesakes if self.sources[path] != call.sources.get(path)]

    def takes_the_calls_of(self, other: "Variant") -> bool:
        fields = ("function", "environment", "sources", "facts", "sizes")
        return all(getattr(self, name) == getattr(other, name) for name in fields)
