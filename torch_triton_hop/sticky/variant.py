"""One build of a function, as its manifest records it, and whether it fits a call."""

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import torch
import triton

from ..errors import ArtifactError, ArtifactMismatchError, ForeignArtifactError, StaleArtifactError
from .guards.shapes import Sizes
from .guards.state import Circumstances, Place, is_within
from .guards.walk import STATE


def name_of(function: Any) -> str:
    """The function's name without its module, which is `__main__` only at times."""
    return getattr(function, "__qualname__", type(function).__qualname__)


def environment(device: torch.device) -> dict[str, str]:
    """The versions and hardware that an artifact for this device depends on.

    Digests of bytecode depend on Python's version, and a package's host code on the processor that built it.
    """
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
    sees_autograd: bool
    sources: dict[str, str]  # these two as in Circumstances
    facts: dict[str, str]
    afterwards: dict[str, str | None]  # what a call would make of the facts. A trace with these gave the same graph.
    tallies: list[str]  # paths that are not compared. Only stored variants of 0b7b100 have any.
    sizes: Sizes
    mutated: list[int]  # the inputs that a package writes
    results: Any  # see results.py
    artifact: Artifact

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Variant":
        nested = {"sizes": Sizes(**data["sizes"]), "artifact": Artifact(**data["artifact"])}
        variant = cls(**{**data, **nested, "places": [Place(*each) for each in data["places"]]})
        texts = (variant.environment, variant.sources, variant.facts, variant.afterwards)
        if not (all(isinstance(each, dict) for each in texts) and variant.facts.keys() >= variant.sizes.layouts.keys()):
            raise ValueError("a variant's paths do not agree")
        variant.sizes.validate()
        return variant

    def foreignness(self, function: str) -> ArtifactError | None:
        """The error to give if it was built for another function or environment."""
        if function != self.function:
            return ForeignArtifactError(f"is foreign: it was built for `{self.function}`, and this is `{function}`")
        here = environment(torch.device(self.device))
        different = {name: had for name, had in self.environment.items() if here.get(name) != had}
        changes = [f"{name} {had} (here: {here.get(name)})" for name, had in different.items()]
        return ForeignArtifactError(f"is foreign: it was built with {' and '.join(changes)}") if changes else None

    def circumstances(self, function: Any, arguments: Mapping[str, Any]) -> Circumstances:
        return Circumstances.of(function, arguments, self.places, self.sees_autograd)

    def misfits(self, call: Circumstances) -> list[ArtifactError]:
        """Why it does not fit, the likeliest cause first."""
        reasons: list[ArtifactError] = [
            StaleArtifactError(f"is stale: the code of `{path}`, {call.facts[path]}, has changed")
            for path in self._changed_sources(call)
        ]
        before, after = (self._other_facts(facts, call) for facts in (self.facts, self.facts | self.afterwards))
        reasons += before if len(before) <= len(after) else after
        if not reasons and (why := self.sizes.misfit([call.tensors[path] for path in self.sizes.layouts])):
            reasons.append(ArtifactMismatchError(f"does not fit this call: {why}"))
        return reasons

    def _other_facts(self, facts: Mapping[str, str | None], call: Circumstances) -> list[ArtifactError]:
        reasons: list[ArtifactError] = []
        for path in {**facts, **call.facts}:
            was, now = (each.get(path) or "not there" for each in (facts, call.facts))
            if was == now or any(is_within(path, each) for each in self.tallies) or self._predates(path):
                continue
            if self._is_global(path):
                reasons.append(StaleArtifactError(f"is stale: `{path}` is {now}, but was {was} when it was built"))
            else:
                reasons.append(ArtifactMismatchError(f"does not fit this call: `{path}` is {now}, and it takes {was}"))
        return reasons

    def _predates(self, path: str) -> bool:
        """Variants of 0b7b100 have a library's object without its state."""
        owner, state, _ = path.partition(f".{STATE}")
        return bool(state) and owner in self.facts and owner + state not in self.facts

    def would_change(self, call: Circumstances) -> bool:
        """Whether the function has yet to fill in a value, which the artifact cannot do."""
        settled = (path for path in self.afterwards if not any(is_within(path, each) for each in self.tallies))
        return any(call.facts.get(path) != self.afterwards[path] for path in settled)

    def _is_global(self, path: str) -> bool:
        return any(is_within(path, str(place)) for place in self.places)

    def _changed_sources(self, call: Circumstances) -> list[str]:
        present = (path for path in self.sources if path in call.sources)
        namesakes = (path for path in present if call.facts[path] in (self.facts.get(path), self.afterwards.get(path)))
        return [path for path in namesakes if self.sources[path] != call.sources[path]]

    def takes_the_calls_of(self, other: "Variant") -> bool:
        fields = ("function", "environment", "sources", "facts", "sizes")
        return all(getattr(self, name) == getattr(other, name) for name in fields)
