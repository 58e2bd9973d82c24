"""Reads from two binaries whether a kernel's arithmetic, and that of its rules, is rounded as it is without fusion.

A rule can change the kernel's layouts, and the instructions around its sums.
"""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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
_OPERATION = re.compile(r"(%[\w.$-]+) = ([\w.]+) ([^:\n]*).* loc\((.*)\)$", re.MULTILINE)
_VALUE = re.compile(r"%[\w.$#-]+")
_MAY_BE_PRODUCTS = ("arith.mulf", "arith.divf", "math.", "tt.extern_elementwise")
_KEEP_VALUES = ("tt.broadcast", "tt.expand_dims", "tt.splat", "arith.negf")
_CONVERSIONS = ("ttg.convert_layout", "ttg.local_")
_PTX_FILE = re.compile(r'\.file\s+(\d+) "([^"]*)"')
_PTX_LINE = re.compile(r"\s*(?:@!?%p\d+ )?([\w.:$]+)\s*([^;/]*)")
_REGISTER = re.compile(r"%\w+")
# Without `.rn`, the assembler is free to join them.
_FREE_PRODUCT = re.compile(r"(mul|div\.full|div\.approx)(\.ftz)?\.b?f\d+(x2)?")
_FREE_SUM = re.compile(r"(add|sub)(\.ftz)?\.b?f\d+(x2)?")


def why_rounded_differently(plain: Mapping[str, str], fused: Mapping[str, str]) -> str | None:
    """Each is the `asm` of a binary."""
    before, after = _Module(plain["ttgir"]), _Module(fused["ttgir"])
    (own_before, _), (own_after, in_rules) = (_left_to_assembler(each["ptx"]) for each in (plain, fused))
    if before.layouts() != after.layouts() or set(before.sums()) != set(after.sums()) or own_before != own_after:
        return "it would change the order of the kernel's own sums"
    # A branch or a change of layout may part a rule's product from its sum. Inductor's kernel joins them.
    if any("mul" in opcode for opcode, *_ in in_rules) or after.converts_a_rules_product():
        return "a product and a sum in it would no longer be one FMA"
    return None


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
            if (taken := {left, right} & products) and not self._is_in_rule(location):
                places = _PLACE.findall(self._spelled_out(location))
                line_and_column = places[0][1] if places else None  # a cached binary may name another copy's file
                yield line_and_column, len(taken), self._spelled_out(kind) if len(taken) == 2 else None

    def converts_a_rules_product(self) -> bool:
        is_converted: dict[str, bool] = {}  # by each value that may be a product
        for result, operation, operands, location in _OPERATION.findall(self._text):
            given = [is_converted[each] for each in _VALUE.findall(operands) if each in is_converted]
            if operation in ("arith.addf", "arith.subf") and any(given) and self._is_in_rule(location):
                return True
            is_converted.pop(result, None)  # another region may have used the name
            if operation.startswith(_MAY_BE_PRODUCTS):
                is_converted[result] = False
            elif given and operation.startswith((*_KEEP_VALUES, *_CONVERSIONS)):
                is_converted[result] = given[0] or operation.startswith(_CONVERSIONS)
        return False

    def _is_in_rule(self, location: str) -> bool:
        """Then it has two generated files, since the wrapper is one too."""
        files = {file for file, _ in _PLACE.findall(self._spelled_out(location))}
        return sum(each.startswith(FILE_PREFIX) for each in files) > 1

    def _spelled_out(self, text: str) -> str:
        """Aliases are numbered in the order of their use, so equal layouts may have different names."""
        return re.sub(r"#\w+(?![\w.])", lambda name: self._spelled_out(self._aliases.get(name[0], "")), text)


class _Instruction(NamedTuple):
    opcode: str
    position: int
    block: int


def _left_to_assembler(ptx: str) -> tuple[set[tuple[Any, ...]], set[tuple[Any, ...]]]:
    """Each sum of a product that is no FMA yet, in the kernel and in its rules, with what decides about that.

    That is a branch between the two, and how the other term is made if it comes after the product.
    """
    generated = {number for number, file in _PTX_FILE.findall(ptx) if FILE_PREFIX in file}
    made: dict[str, _Instruction] = {}
    own, in_rules = set[tuple[Any, ...]](), set[tuple[Any, ...]]()
    block, file, place = 0, None, ["0", "0"]
    for position, found in enumerate(filter(None, map(_PTX_LINE.match, ptx.splitlines()))):
        opcode, registers = found[1], _REGISTER.findall(found[2])
        block += opcode.startswith(("$L__BB", "bra"))
        if opcode == ".loc":
            file, *place = re.findall(r"\d+", found[2])[:3]
        terms = [made[each] for each in registers[1:] if each in made]
        for product in terms if _FREE_SUM.fullmatch(opcode) else ():
            if _FREE_PRODUCT.fullmatch(product.opcode):
                later = [each.opcode for each in terms if each.position > product.position]
                (in_rules if file in generated else own).add((product.opcode, *place, product.block != block, *later))
        if opcode.startswith("neg.") and terms:
            made[registers[0]] = terms[0]
        elif not opcode.startswith(("st.", "ld.param")):  # a parameter is there from the start
            is_vector = found[2].startswith("{")
            results = _REGISTER.findall(found[2].partition("}")[0]) if is_vector else registers[:1]
            made.update(dict.fromkeys(results, _Instruction(opcode, position, block)))
    return own, in_rules
