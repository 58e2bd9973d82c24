"""The abstract value of the analysis: where the address in a TTIR value may have come from."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Origins(NamedTuple):
    # A bit for each parameter of the enclosing function whose address may flow into the value.
    addresses: int
    # The value may be something other than such an address plus an offset: a constant or a loaded number, say.
    # Memory reached through a foreign value could be anyone's.
    foreign: bool
    # The value may be computed from one that was loaded from memory. For an address, that means its offset.
    loaded: bool = False
    # A bit for each parameter that may be a number and go into the value. For an address, that means its offset.
    numbers: int = 0

    @staticmethod
    def union(each: Iterable["Origins"]) -> "Origins":
        return functools.reduce(operator.or_, each, NOTHING)

    def __or__(self, other: "Origins") -> "Origins":
        return self._with(other, foreign=self.foreign or other.foreign)

    def offset_by(self, offset: "Origins") -> "Origins":
        """An offset can lead into another tensor only if it was computed from that tensor's address."""
        return self._with(offset, foreign=self.foreign)

    def plus(self, other: "Origins") -> "Origins":
        return self._with(other, foreign=self.foreign and other.foreign)

    def minus(self, other: "Origins") -> "Origins":
        """The distance between two addresses is no address."""
        return self._with(other, foreign=self.foreign or bool(other.addresses))

    def _with(self, other: "Origins", foreign: bool) -> "Origins":
        addresses, numbers = self.addresses | other.addresses, self.numbers | other.numbers
        return Origins(addresses, foreign, self.loaded or other.loaded, numbers)

    def as_bound(self) -> "Origins":
        """A loop's end or a block's shape only limits which offsets are used, and is no part of them."""
        return self._replace(loaded=False, numbers=0)

    def as_parameter(self, index: int) -> "Origins":
        """How a callee sees this argument."""
        return Origins(bool(self.addresses) << index, self.foreign, self.loaded, 1 << index)

    def in_caller(self, arguments: Sequence["Origins"]) -> "Origins":
        """How the caller that passed `arguments` sees this value of its callee."""
        return self._replace(
            addresses=Origins.union(arguments[index] for index in positions(self.addresses)).addresses,
            numbers=Origins.union(arguments[index] for index in positions(self.numbers)).numbers,
        )


def positions(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


NOTHING = Origins(0, False)
FOREIGN = Origins(0, True)
LOADED = Origins(0, True, loaded=True)
