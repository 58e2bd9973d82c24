"""What Inductor has fused into a launch. It exists only in generated code, so no stored graph holds it."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from .parameters import Operand, decode_parameters, encode_parameters
from .wrapper import PREFIX

# An operand that is 0, which no compiler can know. It keeps the kernel's arithmetic and a rule's apart.
ZERO = f"{PREFIX}zero"
# What a rule's statements call the value that the kernel stores, and the coordinates of each element with their masks.
VALUE, COORDINATE, MASK = "value", "i{}", "m{}"


@dataclasses.dataclass(frozen=True)
class Code:
    """A rule's Triton statements, for one way to address the elements."""

    lines: list[str]
    rank: int  # how many coordinates they read
    indices: dict[str, str]  # of each element in an epilogue's results, by operand
    mask: str  # of the elements that are accessed


@dataclasses.dataclass(frozen=True)
class Rule:
    """A pointwise kernel of Inductor's, which now runs where a kernel stores or loads the *raw* tensor.

    The launch still has its operands on the raw tensor, with their dtype. If that tensor no longer exists, they are on
    the `carried` result, or else on a tensor that stands in and is not accessed.
    """

    is_epilogue: bool
    label: str  # for users
    dtype: str  # of the raw tensor
    starts: dict[str, str]  # by operand on the raw tensor: an expression for its offset in elements
    size: str  # the operand that holds the number of elements
    blocks: str  # and the one that holds the grid of a kernel that only applies the rule
    operands: list[str]  # the tensors and integers that the statements read
    scalars: dict[str, str]  # what else they read, by name: expressions for the values that all elements share
    flat: Code  # its one coordinate is the element's index
    by_descriptor: dict[str, Code]  # by operand: the coordinates are those of a host descriptor
    results: dict[str, str]  # variables of the statements, by the operand that gets each; a prologue's has no operand
    carried: str | None  # a result that has the raw tensor's width and layout, and goes through the kernel's own store
    keeps_raw: bool  # something else needs the raw tensor
    start: str | None  # the raw value of the elements that the kernel does not write; never with `keeps_raw`
    is_wide: bool  # an index needs 64 bits
    is_cheap: bool  # it adds only a few instructions, and reads no whole tensor
    options: dict[str, Any]  # of Triton's compiler, on which its bits depend


@dataclasses.dataclass(frozen=True)
class Fusion:
    rules: tuple[Rule, ...] = ()
    operands: Mapping[str, Operand] = dataclasses.field(default_factory=dict)  # that the rules add to the launch
    overlaps: bool = False  # it is a programmatic dependent launch, which starts while the kernel before it runs

    def __bool__(self) -> bool:
        return bool(self.rules) or self.overlaps

    def __hash__(self) -> int:
        return hash(self.text)

    @functools.cached_property
    def text(self) -> str:
        rules = [dataclasses.asdict(rule) for rule in self.rules]
        return json.dumps({"rules": rules, "operands": encode_parameters(self.operands), "overlaps": self.overlaps})

    @staticmethod
    def from_text(text: str) -> "Fusion":
        data = json.loads(text)
        operands: Any = decode_parameters(data["operands"])
        return Fusion(tuple(map(_decode_rule, data["rules"])), operands, data["overlaps"])


def _decode_rule(data: dict[str, Any]) -> Rule:
    by_descriptor = {name: Code(**code) for name, code in data["by_descriptor"].items()}
    return Rule(**{**data, "flat": Code(**data["flat"]), "by_descriptor": by_descriptor})
