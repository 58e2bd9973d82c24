"""Reads from two TTGIRs whether a kernel's own arithmetic is rounded alike in both. A rule can change its layouts."""

import collections
import re
from collections.abc import Iterator

from ...description.wrapper import FILE_PREFIX

_ALIAS = re.compile(r"^(#\w+) = (.*)$", re.MULTILINE)
_PLACE = re.compile(r'"([^"]*)":(\d+:\d+)')
_PRODUCT = re.compile(r"(%[\w.$-]+) = arith\.mulf")
_SUM = re.compile(r"= arith\.(?:add|sub)f (%[\w.$#-]+), (%[\w.$#-]+).* : (.*) loc\((.*)\)$", re.MULTILINE)
_ORDERED_BY_LAYOUT = [
    re.compile(rf"{start}(.*) loc\(", re.MULTILINE)
    for start in (
        r"^ *\}\) : ",  # ends the region of a reduction or a scan
        r"= tt\.(?:reshape .*allow_reorder|cat ).* : ",  # as before the sum of a whole block
        r"= \w+\.\w*(?:dot|mma)\w* .* -> ",
    )
]


def rounds_alike(plain: str, fused: str) -> bool:
    before, after = _Module(plain), _Module(fused)
    return before.layouts() == after.layouts() and set(before.sums()) == set(after.sums())


class _Module:
    def __init__(self, text: str) -> None:
        self._text, self._aliases = text, dict(_ALIAS.findall(text))

    def layouts(self) -> collections.Counter[str]:
        """Of its reductions, scans and dots, which add in the order of their layout. A rule has none of those."""
        found = (kind for pattern in _ORDERED_BY_LAYOUT for kind in pattern.findall(self._text))
        return collections.Counter(map(self._spelled_out, found))

    def sums(self) -> Iterator[tuple[object, ...]]:
        """Each of the kernel's own sums that becomes an FMA, by its place in the source.

        A change of layout between a product and its sum prevents that. Of two products, the layout chooses one.
        """
        products = set(_PRODUCT.findall(self._text))
        for left, right, kind, location in _SUM.findall(self._text):
            places = _PLACE.findall(self._spelled_out(location))
            generated = {file for file, _ in places if file.startswith(FILE_PREFIX)}  # the wrapper, and any rule
            if (taken := {left, right} & products) and len(generated) < 2:
                line_and_column = places[0][1] if places else None  # a cached binary may name another copy's file
                yield line_and_column, len(taken), self._spelled_out(kind) if len(taken) == 2 else None

    def _spelled_out(self, text: str) -> str:
        """Aliases are numbered in the order of their use, so equal layouts may have different names."""
        return re.sub(r"#\w+(?![\w.])", lambda name: self._spelled_out(self._aliases.get(name[0], "")), text)
