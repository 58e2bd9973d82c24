"""The abstract value of the analysis: where the address in a TTIR value may have come from."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_ALWAYS = 1


class Origins(NamedTuple):
    """Two bit sets over the parameters of the enclosing function; parameter i is bit i + 1.

    A value is *foreign* if it may be something other than a parameter's address plus an offset: a constant or
    a loaded number, say. Memory reached through a foreign value could be anyone's.
    """

    addresses: int  # parameters whose address may flow into the value
    foreign_if: int  # the value is foreign if one of these parameters is; bit 0 means it is regardless

    @staticmethod
    def parameter(index: int) -> "Origins":
        return Origins(2 << index, 2 << index)

    @staticmethod
    def union(each: Iterable["Origins"]) -> "Origins":
        return functools.reduce(operator.or_, each, NOTHING)

    def __or__(self, other: "Origins") -> "Origins":
        return Origins(self.addresses | other.addresses, self.foreign_if | other.foreign_if)

    @property
    def is_foreign(self) -> bool:
        return bool(self.foreign_if & _ALWAYS)

    def parameters(self) -> Iterator[int]:
        return _members(self.addresses)

    def displaced_by(self, offset: "Origins") -> "Origins":
        """An offset can lead into another tensor only if it was computed from that tensor's address."""
        return Origins(self.addresses | offset.addresses, self.foreign_if)

    def plus(self, other: "Origins") -> "Origins":
        """An integer sum is foreign only if both terms are, so either term's condition is a safe answer."""
        if self.is_foreign or not other.foreign_if:
            return other.displaced_by(self)
        return self.displaced_by(other)

    def minus(self, other: "Origins") -> "Origins":
        """The distance between two addresses is no address."""
        return self.displaced_by(other) | (FOREIGN if other.addresses else NOTHING)

    def substitute(self, actuals: Sequence["Origins"]) -> "Origins":
        """From the terms of a callee's parameters to those of the caller, given the origins of the arguments."""
        addresses = Origins.union(actuals[index] for index in _members(self.addresses)).addresses
        foreign_if = Origins.union(actuals[index] for index in _members(self.foreign_if)).foreign_if
        return Origins(addresses, foreign_if | self.foreign_if & _ALWAYS)


NOTHING = Origins(0, 0)
FOREIGN = Origins(0, _ALWAYS)


def _members(bits: int) -> Iterator[int]:
    bits &= ~_ALWAYS
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 2
        bits ^= lowest
