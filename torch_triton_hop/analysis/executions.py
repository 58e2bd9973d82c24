"""How often each operation of a slice runs over a whole grid.

All programs are evaluated at once. An integer is an array with an axis for each axis of the grid and each enclosing
loop, and has size 1 along those that it does not depend on. A *weight* is such an array too: how often each of its
points runs the current block. None stands for an integer or a weight that is unknown.
"""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from . import integers
from .slicing import NUM_PROGRAMS, PROGRAM_ID, Slice
from .ttir import Block, Operation, Value

Array: TypeAlias = np.ndarray | None
Arrival = tuple[Array, list[Array]]  # a weight, and the values that come with it

MAX_POINTS = 2**20  # in one array
MAX_WORK = 2**25  # points in all arrays together, which bounds both time and memory
_LEAST_WORK = 2**8  # what NumPy's overhead for one array counts as
_MAX_EXACT = 2**53  # weights are floats, which cannot wrap around


@functools.lru_cache(maxsize=256)
def count_executions(
    code: Slice, arguments: tuple[int | None, ...], grid: tuple[int, ...]
) -> Mapping[Operation, int | None]:
    """Leaves out what never runs. `arguments` are those of the entry function, with None for all but integers."""
    entry, types = code.module.functions[code.module.entry], code.module.types
    widths = [integers.width(types[value]) for value in entry.regions[0][0].arguments]
    pairs = zip(arguments, widths, strict=True)
    values = [integers.constant(number, bits) if bits and number is not None else None for number, bits in pairs]
    evaluation = _Evaluation(code, grid)
    with np.errstate(all="ignore"):
        evaluation.call(entry, values, np.full((1, 1, 1), float(min(grid) > 0)))
    counts = {block: int(count) if count < _MAX_EXACT else None for block, count in evaluation.counts.items()}
    return {operation: count for block, count in counts.items() for operation in code.operations[block]}


class _Evaluation:
    def __init__(self, code: Slice, grid: Sequence[int]) -> None:
        self.counts: dict[Block, float] = collections.defaultdict(float)  # infinite if unknown
        self._code, self._grid = code, grid
        self._values: dict[Value, Array] = {}
        self._axes = 3
        self._work = 0

    def call(self, function: Operation, arguments: list[Array], weight: Array) -> list[Array]:
        arrivals: dict[Block, list[Arrival]] = collections.defaultdict(list)
        arrivals[function.regions[0][0]].append((weight, arguments))
        returns = []
        for block in self._code.order[function]:
            if not (reaching := [each for each in arrivals[block] if _may_run(each[0])]):
                continue
            weight, arguments = self._join(reaching)
            last, edges = self._run(block, arguments, weight), self._code.edges[block]
            if not edges:
                returns.append((weight, last))
                continue
            weights = self._split(weight, last[0]) if len(edges) == 2 else [weight]
            for (target, passed), share in zip(edges, weights, strict=True):
                arrivals[target].append((share, self._read(passed)))
        return self._join(returns)[1] if returns else []

    def _run(self, block: Block, arguments: Sequence[Array], weight: Array) -> list[Array]:
        """Returns the operands of the block's terminator."""
        if _may_run(weight):
            self.counts[block] += self._total(weight)
            self._bind(block.arguments, arguments)
            for operation in self._code.operations[block]:
                self._bind(operation.results, self._evaluate(operation, self._read(operation.operands), weight))
            return self._read(block.operations[-1].operands)
        return [None] * len(block.operations[-1].operands)

    def _evaluate(self, operation: Operation, operands: list[Array], weight: Array) -> list[Array]:
        name = operation.name
        if rule := self._code.rules.get(operation):
            is_undefined = name in integers.DIVISIONS and self._may_hold(np.logical_not, operands[1], weight)
            return [] if is_undefined else [self._apply(rule, *operands)]
        if name in (PROGRAM_ID, NUM_PROGRAMS):
            return [self._ask_grid(operation)]
        if name == "tt.call":
            return self.call(self._code.module.functions[operation.symbol or ""], operands, weight)
        if name == "scf.if":
            return self._if(operation, operands[0], weight)
        if name == "scf.for":
            return self._for(operation.regions[0][0], operands, weight)
        if name == "scf.while":
            return self._while(operation, operands, weight)
        for block in (block for region in operation.regions for block in region):
            self._run(block, [], None)
        return []

    def _ask_grid(self, operation: Operation) -> Array:
        axis = next((axis for axis, letter in enumerate("xyz") if f"{operation.name} {letter}" in operation.text), None)
        if axis is None:
            return None
        size = self._grid[axis]
        return self._range(size, axis) if operation.name == PROGRAM_ID else integers.constant(size, 32)

    def _if(self, branch: Operation, condition: Array, weight: Array) -> list[Array]:
        shares = zip(branch.regions, self._split(weight, condition), strict=True)
        taken = [(share, self._run(region[0], [], share)) for region, share in shares if region and _may_run(share)]
        return self._join(taken)[1] if taken and not self._code.live.isdisjoint(branch.results) else []

    def _for(self, body: Block, operands: list[Array], weight: Array) -> list[Array]:
        """Takes single steps only while a carried integer matters."""
        start, end, step, *carried = operands
        is_undefined = self._may_hold(lambda step: step <= 0, step, weight)
        trips = None if is_undefined else self._apply(_trips, start, end, step)
        while trips is not None and self._may_step() and self._knows_any(body.arguments[1:], carried):
            running = self._split(weight, trips)[0]
            if not _may_run(running):
                return carried
            carried = self._choose(trips, self._run(body, [start, *carried], running), carried)
            start, trips = self._apply(np.add, start, step), self._apply(lambda left: left - (left > 0), trips)
        self._run_together(body, start, step, trips, weight)
        return []

    def _run_together(self, body: Block, start: Array, step: Array, trips: Array, weight: Array) -> None:
        """Runs all iterations as one, along a new axis if the counter matters and that fits."""
        index = None
        if trips is not None and body.arguments[0] in self._code.live:
            index = self._range(int(trips.max()), self._axes)
        spread = self._apply(lambda weight, index, trips: weight * (index < trips), weight, index, trips)
        if spread is None:
            self._run(body, [], self._apply(np.multiply, weight, trips))
            return
        self._axes += 1
        self._run(body, [self._apply(lambda start, index, step: start + index * step, start, index, step)], spread)
        self._axes -= 1

    def _while(self, loop: Operation, carried: list[Array], weight: Array) -> list[Array]:
        (test,), (body,) = loop.regions
        left: list[Arrival] = []
        while weight is not None and self._may_step():
            condition, *passed = self._run(test, carried, weight)
            weight, leaving = self._split(weight, condition)
            if _may_run(leaving):
                left = [self._join([*left, (leaving, passed)])]
            if not _may_run(weight):
                return left[0][1] if left else []
            carried = self._run(body, passed, weight)
        self._run(test, [], None)
        self._run(body, [], None)
        return []

    def _may_step(self) -> bool:
        """Half of the work is kept for what can be counted without taking steps."""
        return self._work < MAX_WORK // 2

    def _knows_any(self, names: Sequence[Value], values: Sequence[Array]) -> bool:
        return any(name in self._code.live and value is not None for name, value in zip(names, values, strict=True))

    def _may_hold(self, predicate: integers.Rule, value: Array, weight: Array) -> bool:
        """Whether it may hold at a point that runs."""
        return _may_run(self._split(weight, self._apply(predicate, value))[0])

    def _split(self, weight: Array, condition: Array) -> list[Array]:
        """The weights of the points where the condition is true, and false."""
        if condition is not None and (condition.all() or not condition.any()):
            return [weight, np.zeros(1)] if condition.all() else [np.zeros(1), weight]
        taken = self._apply(lambda weight, condition: weight * (condition != 0), weight, condition)
        return [taken, self._apply(np.subtract, weight, taken)]

    def _join(self, arrivals: Sequence[Arrival]) -> Arrival:
        """No point is in more than one of the arrivals."""
        weight, values = arrivals[0]
        for share, others in arrivals[1:]:
            weight, values = self._apply(np.add, weight, share), self._choose(share, others, values)
        return weight, values

    def _choose(self, condition: Array, these: Sequence[Array], others: Sequence[Array]) -> list[Array]:
        return [self._apply(np.where, condition, *pair) for pair in zip(these, others, strict=True)]

    def _total(self, weight: Array) -> float:
        if weight is None:
            return math.inf
        repeats = (size for size, points in zip(self._grid, weight.shape[::-1], strict=False) if points == 1)
        return float(weight.sum()) * math.prod(repeats)

    def _range(self, size: int, axis: int) -> Array:
        """Axes count from the right, as in broadcasting."""
        return np.arange(size).reshape(size, *[1] * axis) if self._affords(size) else None

    def _apply(self, rule: integers.Rule, *operands: Array) -> Array:
        known = [each for each in operands if each is not None]
        if len(known) < len(operands):
            self._work += _LEAST_WORK
            return None
        return rule(*known) if self._affords(np.broadcast(*known).size if known else 1) else None

    def _affords(self, points: int) -> bool:
        self._work += max(points, _LEAST_WORK) if points <= MAX_POINTS else _LEAST_WORK
        return points <= MAX_POINTS and self._work <= MAX_WORK

    def _read(self, names: Iterable[Value]) -> list[Array]:
        return [self._values.get(name) for name in names]

    def _bind(self, names: Sequence[Value], values: Sequence[Array]) -> None:
        """The names beyond `values` become unknown."""
        for index, name in enumerate(names):
            self._values[name] = values[index] if index < len(values) and name in self._code.live else None


def _may_run(weight: Array) -> bool:
    return weight is None or bool(weight.any())


def _trips(start: np.ndarray, end: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Unsigned, since the distance between two 64-bit integers may need all 64 bits."""
    return np.where((start < end) & (step > 0), (end - start - 1).view(np.uint64) // step.view(np.uint64) + 1, 0)
