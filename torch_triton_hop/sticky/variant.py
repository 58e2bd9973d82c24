"""A variant is one build of a function: its guards and its artifact, as a manifest records them."""

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import torch
import triton

from ..errors import ArtifactError, ArtifactMismatchError, ForeignArtifactError, StaleArtifactError
from .guards.shapes import ShapeGuards
from .guards.state import GlobalSource, GuardState, is_within

# The fields of StickyVariant and ShapeGuards that have another name in a manifest.
_JSON_KEYS = {
    "global_sources": "places",
    "guards_autograd": "sees_autograd",
    "source_hashes": "sources",
    "guards": "facts",
    "guards_after_call": "afterwards",
    "unguarded_paths": "tallies",
    "shape_guards": "sizes",
    "alignments": "residues",
    "absent_attributes": "blanks",
}
_FIELDS = {key: field for field, key in _JSON_KEYS.items()}


def name_of(function: Any) -> str:
    """The function's name without its module, which is `__main__` only at times."""
    return getattr(function, "__qualname__", type(function).__qualname__)


def environment(device: torch.device) -> dict[str, str]:
    """The versions and hardware that an artifact for this device depends on.

    Hashes of bytecode depend on Python's version, and a package's host code on the processor that built it.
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
class StickyVariant:
    function: str
    device: str
    environment: dict[str, str]
    global_sources: list[GlobalSource]
    guards_autograd: bool  # whether `guards` covers the grad mode and `requires_grad`
    source_hashes: dict[str, str]  # this and the next are those of a GuardState
    guards: dict[str, str]
    # The guards that a first call changes, as `self.scale = self.scale or 2` does. The graph holds for both states.
    guards_after_call: dict[str, str | None]
    unguarded_paths: list[str]  # only variants that release 0b7b100 has stored have any
    shape_guards: ShapeGuards
    mutated: list[int]  # the inputs that a package writes
    results: Any  # see results.py
    artifact: Artifact

    def encode(self) -> dict[str, Any]:
        return dataclasses.asdict(self, dict_factory=lambda items: _rename(dict(items), _JSON_KEYS))

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "StickyVariant":
        fields = _rename(data, _FIELDS)
        fields["global_sources"] = [GlobalSource(*each) for each in fields["global_sources"]]
        fields["shape_guards"] = ShapeGuards(**_rename(fields["shape_guards"], _FIELDS))
        fields["artifact"] = Artifact(**fields["artifact"])
        variant = cls(**fields)
        dicts = (variant.environment, variant.source_hashes, variant.guards, variant.guards_after_call)
        if not (all(isinstance(each, dict) for each in dicts) and variant.guards.keys() >= set(variant.input_paths)):
            raise ValueError("a variant's paths do not agree")
        variant.shape_guards.validate()
        return variant

    @property
    def input_paths(self) -> list[str]:
        return list(self.shape_guards.layouts)

    def guard_state(self, function: Any, arguments: Mapping[str, Any]) -> GuardState:
        stored = self.guards | self.guards_after_call
        return GuardState(function, arguments, self.global_sources, self.guards_autograd, stored)

    def find_mismatches(self, function: Any, arguments: Mapping[str, Any]) -> list[ArtifactError]:
        """Why it does not fit this call, the likeliest cause first. Each message continues "The sticky cache ..."."""
        if incompatibility := self._find_incompatibility(name_of(function)):
            return [ForeignArtifactError(f"is foreign: {incompatibility}")]
        state = self.guard_state(function, arguments)
        before = self._check_guards(self.guards, state)
        after = self._check_guards(self.guards | self.guards_after_call, state)
        reasons = self._check_source_hashes(state) + min(before, after, key=len)
        if not reasons and (why := self.shape_guards.find_mismatch([state.tensors[each] for each in self.input_paths])):
            reasons.append(ArtifactMismatchError(f"does not fit this call: {why}"))
        return reasons

    def needs_eager_call(self, state: GuardState) -> bool:
        """Whether the function has yet to fill in a value, which the artifact cannot do."""
        changes = self.guards_after_call.items()
        return any(state.guards.get(path) != guard for path, guard in changes if not self._is_unguarded(path))

    def has_same_guards(self, other: "StickyVariant") -> bool:
        fields = ("function", "environment", "source_hashes", "guards", "shape_guards")
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def _find_incompatibility(self, function: str) -> str | None:
        if function != self.function:
            return f"it was built for `{self.function}`, and this is `{function}`"
        here = environment(torch.device(self.device))
        different = {name: had for name, had in self.environment.items() if here.get(name) != had}
        changes = [f"{name} {had} (here: {here.get(name)})" for name, had in different.items()]
        return f"it was built with {' and '.join(changes)}" if changes else None

    def _check_source_hashes(self, state: GuardState) -> list[ArtifactError]:
        """Reports edited code. If a path holds a function of another name, its guard reports that instead."""
        return [
            StaleArtifactError(f"is stale: the code of `{path}`, {state.guards[path]}, has changed")
            for path, stored in self.source_hashes.items()
            if state.source_hashes.get(path, stored) != stored
            and state.guards[path] in (self.guards.get(path), self.guards_after_call.get(path))
        ]

    def _check_guards(self, guards: Mapping[str, str | None], state: GuardState) -> list[ArtifactError]:
        reasons: list[ArtifactError] = []
        for path in {**guards, **state.guards}:
            was, now = (each.get(path) or "not there" for each in (guards, state.guards))
            if was == now or self._is_unguarded(path):
                continue
            if any(is_within(path, str(source)) for source in self.global_sources):
                reasons.append(StaleArtifactError(f"is stale: `{path}` is {now}, but was {was} when it was built"))
            else:
                reasons.append(ArtifactMismatchError(f"does not fit this call: `{path}` is {now}, and it takes {was}"))
        return reasons

    def _is_unguarded(self, path: str) -> bool:
        return any(is_within(path, each) for each in self.unguarded_paths)


def _rename(data: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in data.items()}
