"""What a graph holds of an autotuned launch. The config itself is chosen at run time, by the user's own autotuner."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import constants
from .kernel_id import TunerId
from .parameters import Parameter, decode_parameters, encode_parameters


@dataclasses.dataclass(frozen=True)
class ConfigVariant:
    """A group of configs that share a grid, block shapes and heuristics' results. The grid is in `Launch.grid`."""

    when: Mapping[str, Any]  # the values that those configs share
    fields: Mapping[str, Mapping[str, Any]]  # by operand: what their pre_hook sets in a descriptor
    derived: Mapping[str, Parameter]  # the results of the heuristics below the autotuner


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The part of a description that only an autotuned launch has."""

    tuner: TunerId
    variants: tuple[ConfigVariant, ...]
    calls_hooks: bool  # some config's pre_hook does more than `fields` says, so each launch must call it
    number: int = 0  # of this launch among the autotuner's in one graph, if that decides what a descriptor is left with
    hooks_have_state: bool = False  # so a CUDA graph cannot replay what they do

    def variant_for(self, values: Mapping[str, Any]) -> int | None:
        """The index of the variant for the config whose `all_kwargs()` are `values`, or None if none was traced."""
        for index, variant in enumerate(self.variants):
            if shared_values(values, variant.when) == variant.when:
                return index
        return None

    def encode(self) -> dict[str, Any]:
        variants = [
            [constants.encode_values(each.when), constants.encode_values(each.fields), encode_parameters(each.derived)]
            for each in self.variants
        ]
        data = {"tuner": str(self.tuner), "variants": variants, "calls_hooks": self.calls_hooks, "number": self.number}
        return {**data, "hooks_have_state": True} if self.hooks_have_state else data

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Tuning":
        variants = tuple(
            ConfigVariant(constants.decode_values(when), constants.decode_values(fields), decode_parameters(derived))
            for when, fields, derived in data["variants"]
        )
        tuner = TunerId.parse(data["tuner"])
        return cls(tuner, variants, data["calls_hooks"], data["number"], "hooks_have_state" in data)


def variant_grid(grids: Sequence[Any], variant: int) -> Sequence[Any]:
    """One variant's three sizes in the `Launch.grid` of an autotuned launch."""
    return grids[3 * variant : 3 * variant + 3]


def shared_values(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A config's values for these names, with None for one that it does not set."""
    return {name: values.get(name) for name in names}


def derived_operand(name: str, variant: int) -> str:
    """The name in `Launch.operands` of a heuristic's symbolic result."""
    return f"{name}@{variant}"
