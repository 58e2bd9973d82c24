"""Which operations order memory with another stream, device or the host: they wait (acquire) or signal (release).

Triton makes every atomic `acq_rel` unless told otherwise, so that alone says nothing. An atomic counts only if it
also looks like a flag, and not like a sum.
"""

import collections
import functools
import re
from collections.abc import Iterator

from . import op_effects as known
from .op_effects import Access
from .ttir import Module, Operation, Value, exits

_NEITHER: frozenset[Access] = frozenset()
_WAITS, _SIGNALS = frozenset({Access.WAIT}), frozenset({Access.SIGNAL})
_BOTH = _WAITS | _SIGNALS

# The bindings of Triton 3.6 cannot read an enum attribute, so these are found in the printed operation.
_ORDER = re.compile(r"(?:(\w+), )?(relaxed|acquire|release|acq_rel), (\w+),")
_INTEGER_CONSTANT = re.compile(r"= arith\.constant (?:dense<)?(-?\d+)>? :")
_ONE_INTEGER = re.compile(r"(?:tensor<(?:1x)+)?!tt\.ptr<i\d+[>,]")

_KEEP_AN_INTEGER = frozenset({"arith.extsi", "arith.extui", "tt.broadcast", "tt.splat"})
_PTX_FLOATS = frozenset({"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"})


class Ordering:
    def __init__(self, module: Module) -> None:
        self._module = module

    def of(self, operation: Operation) -> frozenset[Access]:
        """How an operation that accesses memory may order it: `Access.WAIT`, `Access.SIGNAL`, both or neither."""
        match operation.name:
            case "tt.load":
                return _WAITS if _is_volatile(operation) else _NEITHER
            case "tt.store":
                return _SIGNALS if self._is_one_integer(operation.operands[0]) and self._has_fence else _NEITHER
            case "tt.atomic_poll":
                return _WAITS
            case "tt.atomic_load" | "tt.atomic_store" | "tt.atomic_rmw" | "tt.atomic_cas":
                return self._of_atomic(operation) | (_WAITS if operation in self._polled else _NEITHER)
            case name if name in known.ASSEMBLY:
                return _of_assembly(operation)
        return _NEITHER if operation.name in known.MEMORY or operation.pure else _BOTH

    def _of_atomic(self, atomic: Operation) -> frozenset[Access]:
        if (order := _ORDER.search(atomic.text)) is None:
            return _BOTH
        kind, semantics, scope = order.groups()
        if semantics in ("acquire", "release"):
            return _WAITS if semantics == "acquire" else _SIGNALS
        if semantics == "relaxed" and not self._has_fence:
            return _NEITHER
        if not (scope == "sys" or kind in (None, "exch") or self._is_counter(atomic, kind)):
            return _NEITHER
        waits = _NEITHER if self._used.isdisjoint(atomic.results) else _WAITS
        return waits if self._changes_nothing(atomic, kind) else waits | _SIGNALS

    def _is_one_integer(self, pointer: Value) -> bool:
        return _ONE_INTEGER.match(self._module.types[pointer]) is not None

    def _is_counter(self, atomic: Operation, kind: str) -> bool:
        """Whether it updates a single integer. Triton's `atomic_max` and `atomic_min` cast a float's pointer to one."""
        pointer, made_by = atomic.operands[0], self._definitions.get(atomic.operands[0])
        if kind.endswith(("max", "min")) and made_by is not None and made_by.name == "tt.bitcast":
            pointer = made_by.operands[0]
        return self._is_one_integer(pointer)

    def _changes_nothing(self, atomic: Operation, kind: str | None) -> bool:
        """True of the usual ways to spell an atomic load, such as `atomic_add(flag, 0)`."""
        if atomic.name == "tt.atomic_cas":
            expected, new = map(self._integer, atomic.operands[1:3])
            return expected is not None and expected == new
        if kind in ("add", "or", "xor"):
            return self._integer(atomic.operands[1]) == 0
        return atomic.name == "tt.atomic_load"

    def _integer(self, value: Value) -> int | None:
        """The value, if it is a constant."""
        if (made_by := self._definitions.get(value)) is None:
            return None
        if made_by.name in _KEEP_AN_INTEGER:
            return self._integer(made_by.operands[0])
        constant = _INTEGER_CONSTANT.search(made_by.text)
        return int(constant[1]) if constant else None

    @functools.cached_property
    def _operations(self) -> list[Operation]:
        return [operation for function in self._module.functions.values() for operation in function.walk()]

    @functools.cached_property
    def _definitions(self) -> dict[Value, Operation]:
        return {result: operation for operation in self._operations for result in operation.results}

    @functools.cached_property
    def _used(self) -> set[Value]:
        return {operand for operation in self._operations for operand in operation.operands}

    @functools.cached_property
    def _has_fence(self) -> bool:
        """A fence makes a relaxed access next to it acquire or release."""
        return any(_is_fence(each) for operation in self._operations for each in _instructions(operation))

    @functools.cached_property
    def _polled(self) -> set[Operation]:
        """The operations that a `while` loop repeats, and whose results decide whether it goes on."""
        loops = (each for each in self._operations if each.name == "scf.while")
        return {operation for loop in loops for operation in _deciding(self._module, loop)}


def _is_volatile(load: Operation) -> bool:
    return not load.text or "isVolatile = true" in load.text or "cacheModifier = cv" in load.text


def _deciding(module: Module, loop: Operation) -> Iterator[Operation]:
    """A backward slice from the loop's condition, which stays in the loop and in the functions that it calls."""
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    definitions = {}
    for operation in _executed_by(module, loop):
        definitions.update(dict.fromkeys(operation.results, operation))
        for value, inputs in _dependences(module, operation):
            sources[value] += inputs
    pending = [values[0] for values in _exits(loop, "scf.condition")]
    while pending:
        value = pending.pop()
        pending += sources.pop(value, ())
        if value in definitions:
            yield definitions.pop(value)


def _executed_by(module: Module, loop: Operation) -> Iterator[Operation]:
    pending, called = [loop], set()
    while pending:
        owner = pending.pop()
        for operation in (owner, *owner.walk()):
            yield operation
            if operation.name == "tt.call" and operation.symbol not in called:
                called.add(operation.symbol)
                pending.append(module.functions[operation.symbol or ""])


def _dependences(module: Module, operation: Operation) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that the operation defines, with those that it may depend on, through data or through control."""
    inner = [value for region in operation.regions for block in region for value in block.arguments]
    if operation.name == "scf.while":  # by position, so that a running total does not count as the condition
        before, after = (region[0].arguments for region in operation.regions)
        for values in (operation.operands, *_exits(operation, "scf.yield")):
            yield from ((target, [source]) for target, source in zip(before, values, strict=True))
        for test, *values in _exits(operation, "scf.condition"):
            for targets in (after, operation.results):
                yield from ((target, [source, test]) for target, source in zip(targets, values, strict=True))
    elif operation.name == "tt.call":
        inputs = [*operation.operands, *_handed_on(module.functions[operation.symbol or ""])]
        yield from ((result, inputs) for result in operation.results)
    else:
        inputs = [*operation.operands, *_handed_on(operation)]
        yield from ((value, inputs) for value in (*operation.results, *inner))


def _handed_on(operation: Operation) -> list[Value]:
    """What the blocks of its regions yield, return or branch on."""
    return [value for region in operation.regions for block in region for value in block.operations[-1].operands]


def _exits(loop: Operation, terminator: str) -> list[list[Value]]:
    return [values for region in loop.regions for values in exits(region, terminator)]


def _instructions(operation: Operation) -> list[list[str]]:
    """The opcode and the qualifiers of each instruction in an operation's assembly."""
    code = re.sub(r"//.*|(?<![\w:.])[\w$%]+:(?!:)|@!?[\w$%]+|[{}]", " ", operation.assembly)
    return [re.split(r"\.|::", words[0]) for line in re.split(r"[;\n]", code) if (words := line.split())]


def _is_fence(instruction: list[str]) -> bool:
    return instruction[0] in ("fence", "membar") and {"proxy", "cta", "cluster", "mbarrier_init"}.isdisjoint(
        instruction
    )


def _of_assembly(operation: Operation) -> frozenset[Access]:
    return _NEITHER.union(*map(_of_instruction, _instructions(operation)))


def _of_instruction(instruction: list[str]) -> frozenset[Access]:
    opcode, *qualifiers = instruction
    if _is_fence(instruction) or opcode == "call" or "_" in opcode:  # only other vendors' opcodes have underscores
        return _BOTH
    if opcode == "multimem":
        opcode = qualifiers[0].removesuffix("_reduce")
    possible = {"ld": _WAITS, "st": _SIGNALS, "red": _SIGNALS, "atom": _BOTH}.get(opcode, _NEITHER)
    if "shared" in qualifiers:
        return _NEITHER
    if "acquire" in qualifiers or "release" in qualifiers:
        return possible & (_WAITS if "acquire" in qualifiers else _SIGNALS)
    if opcode in ("atom", "red"):
        return possible if "acq_rel" in qualifiers or _PTX_FLOATS.isdisjoint(qualifiers) else _NEITHER
    return _NEITHER if {"volatile", "relaxed", "mmio", "cv", "wt"}.isdisjoint(qualifiers) else possible
