"""Which of a kernel's arguments each memory operation can reach: a forward, flow-insensitive fixpoint.

A function is solved once for each pattern of arguments (address, number, or either; loaded or not) that it is called
with, and the summary is applied at each such call. That keeps callers apart and the work near-linear in the TTIR.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from . import op_effects as known
from .memory_order import Ordering
from .op_effects import Access
from .origins import FOREIGN, LOADED, NOTHING, Origins, positions
from .ttir import Block, Module, Operation, Value, exits

# Only a value in registers is an address. A `memdesc` is a place on the chip, whatever its elements are.
_POINTER = re.compile(r"(tensor<(\d+x)*)?!(tt\.ptr|\w+\.tensordesc)")
_WIDE_INTEGER = re.compile(r"(tensor<(\d+x)*)?i64\b")


@dataclasses.dataclass(frozen=True)
class Effect:
    access: Access
    argument: int | None  # a position among the entry function's arguments; None for an address of unknown origin
    operation: Operation
    number: int | None = None  # for Access.OFFSET, the position of the argument that goes into the offset


def find_effects(module: Module, pointers: Collection[int]) -> list[Effect]:
    """Each access that the module may make, with the argument whose memory it reaches.

    `pointers` are the positions of the entry function's arguments that the host made from tensors.
    """
    count = len(module.functions[module.entry].regions[0][0].arguments)
    parameters = tuple(Origins(1 << index, False) if index in pointers else FOREIGN for index in range(count))
    effects = []
    for (access, operation), reached in _Program(module).summary(module.entry, parameters).effects.items():
        arguments = [*positions(reached.addresses), *([None] if reached.foreign else [])]
        numbers = list(positions(reached.numbers & ~reached.addresses)) if access is Access.OFFSET else [None]
        effects += [Effect(access, argument, operation, number) for argument in arguments for number in numbers]
    displacements = [each for each in effects if each.access is Access.OFFSET and each.argument is not None]
    effects = [each for each in effects if each.access is not Access.OFFSET]
    effects += _through_tensor_maps(effects)
    effects += _through_shared_memory(effects)
    effects += _ordering(module, effects) + displacements
    # A foreign value that is stored is just data, and an unknown address is no less known for being indexed.
    return [each for each in effects if each.argument is not None or each.access not in (Access.ESCAPE, Access.INDEX)]


def _ordering(module: Module, effects: list[Effect]) -> list[Effect]:
    """An operation that waits or signals does so through whatever it reads or writes."""
    ordering = Ordering(module)
    reached = dict.fromkeys((each.argument, each.operation) for each in effects if each.access is not Access.ESCAPE)
    return [
        Effect(access, argument, operation)
        for argument, operation in reached
        for access in sorted(ordering.of(operation), key=str)
    ]


def _through_shared_memory(effects: list[Effect]) -> list[Effect]:
    """An address of unknown origin may be any that the kernel has put in shared memory."""
    escapes = (each for each in effects if each.access is Access.ESCAPE and known.stays_on_chip(each.operation.name))
    stored = sorted({each.argument for each in escapes if each.argument is not None})
    unknown = (each for each in effects if each.argument is None and each.access is not Access.ESCAPE)
    return [Effect(each.access, argument, each.operation) for each in unknown for argument in stored]


def _through_tensor_maps(effects: list[Effect]) -> list[Effect]:
    """Using a tensor map that the kernel built (Triton 3.2) touches the tensor that it describes."""
    creations = [effect for effect in effects if effect.operation.name == known.TENSOR_MAP_CREATE]
    return [
        Effect(use.access, described.argument, use.operation)
        for workspace in creations
        if workspace.access is Access.WRITE
        for described in creations
        if described.access is Access.ESCAPE and described.operation is workspace.operation
        for use in effects
        if use.operation.name in known.TENSOR_MAP_USES and use.argument == workspace.argument
    ]


@dataclasses.dataclass(frozen=True)
class _Summary:
    results: list[Origins]
    effects: dict[tuple[Access, Operation], Origins]


class _Program:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.being_solved: set[str] = set()
        self._summaries: dict[tuple[str, tuple[Origins, ...]], _Summary] = {}

    def summary(self, name: str, arguments: Sequence[Origins]) -> _Summary:
        parameters = tuple(each.as_parameter(index) for index, each in enumerate(arguments))
        if (name, parameters) not in self._summaries:
            self.being_solved.add(name)
            self._summaries[name, parameters] = _Function(self, self.module.functions[name]).solve(parameters)
            self.being_solved.remove(name)
        return self._summaries[name, parameters]


@dataclasses.dataclass(frozen=True)
class _Flow:
    """`target` includes `transfer(the origins of sources)`."""

    sources: Sequence[Value]
    target: Value
    transfer: Callable[[list[Origins]], Origins]


def _computed(sources: list[Origins]) -> Origins:
    return Origins.union(sources) | FOREIGN


def _loaded(sources: list[Origins]) -> Origins:
    return Origins.union(sources) | LOADED


def _loaded_if_given_an_address(sources: list[Origins]) -> Origins:
    return _loaded(sources) if any(each.addresses for each in sources) else _computed(sources)


def _compared(sources: list[Origins]) -> Origins:
    """The result holds no address, but can be cast to a number and go into an offset."""
    return _computed(sources)._replace(addresses=0, numbers=0)


def _counted(sources: list[Origins]) -> Origins:
    start, end, step = sources
    return _computed([start, end.as_bound(), step])


def _with_offsets(sources: list[Origins]) -> Origins:
    return sources[0].offset_by(Origins.union(sources[1:]))


def _shaped(lists: int, sources: list[Origins]) -> Origins:
    base, *others = sources
    rank = len(others) // lists
    return _with_offsets([base, *(each.as_bound() for each in others[:rank]), *others[rank:]])


class _Function:
    """Turns a function's operations into flows between values, and solves them."""

    def __init__(self, program: _Program, function: Operation) -> None:
        self._program = program
        self._function = function
        self._flows: list[_Flow] = []
        self._accesses: list[tuple[Access, Operation, Sequence[Value]]] = []
        self._addressings: list[tuple[Operation, Sequence[Value]]] = []  # an address, and offsets that go with it
        self._calls: list[tuple[str, Sequence[Value]]] = []

    def solve(self, parameters: Sequence[Origins]) -> _Summary:
        (body,) = self._function.regions
        self._add_region(body)
        origins = self._propagate(dict(zip(body[0].arguments, parameters, strict=True)))
        effects: dict[tuple[Access, Operation], Origins] = collections.defaultdict(lambda: NOTHING)
        for access, operation, values in self._accesses:
            effects[access, operation] |= Origins.union(origins[value] for value in values)
        for operation, values in self._addressings:
            address = _with_offsets([origins[value] for value in values])
            effects[Access.OFFSET, operation] |= address
            if address.loaded:
                effects[Access.INDEX, operation] |= address
        for callee, arguments in self._calls:
            actuals = [origins[value] for value in arguments]
            for key, reached in self._program.summary(callee, actuals).effects.items():
                effects[key] |= reached.in_caller(actuals)
        returned = zip(*exits(body, "tt.return"), strict=True)
        return _Summary([Origins.union(origins[value] for value in values) for values in returned], effects)

    def _propagate(self, parameters: dict[Value, Origins]) -> dict[Value, Origins]:
        origins: dict[Value, Origins] = collections.defaultdict(lambda: NOTHING, parameters)
        readers = collections.defaultdict(list)
        for index, flow in enumerate(self._flows):
            for source in flow.sources:
                readers[source].append(index)
        pending = collections.OrderedDict.fromkeys(range(len(self._flows)))
        while pending:
            flow = self._flows[pending.popitem(last=False)[0]]
            grown = origins[flow.target] | flow.transfer([origins[source] for source in flow.sources])
            if grown != origins[flow.target]:
                origins[flow.target] = grown
                pending.update(dict.fromkeys(readers[flow.target]))
        return origins

    def _flow(
        self,
        sources: Sequence[Value],
        targets: Iterable[Value],
        transfer: Callable[[list[Origins]], Origins] = Origins.union,
    ) -> None:
        self._flows += [_Flow(sources, target, transfer) for target in targets]

    def _pairwise(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._flow([source], [target])

    def _add_region(self, region: list[Block]) -> None:
        for block in region:
            for operation in block.operations:
                if operation.name.startswith("cf."):
                    self._add_branch(operation, region)
                elif operation.regions:
                    self._add_structured(operation)
                else:
                    self._add_simple(operation)

    def _add_branch(self, branch: Operation, region: list[Block]) -> None:
        """The bindings give no successors, so a branch may lead to any block that takes its operands."""
        types = self._program.module.types
        for block in region[1:]:
            if branch.name != "cf.br":
                self._flow(branch.operands[1:], block.arguments)
            elif [types[value] for value in branch.operands] == [types[value] for value in block.arguments]:
                self._pairwise(branch.operands, block.arguments)

    def _add_structured(self, operation: Operation) -> None:
        if operation.name == "scf.for":
            self._enter_for(operation)
        elif operation.name == "scf.while":
            self._enter_while(operation)
        elif operation.name == known.WARP_SPECIALIZE:
            self._enter_partitions(operation)
        else:
            self._enter_other(operation)
        for region in operation.regions:
            self._add_region(region)
        self._leave(operation)

    def _enter_for(self, loop: Operation) -> None:
        (body,) = loop.regions
        counter, *carried = body[0].arguments
        self._flow(loop.operands[:3], [counter], _counted)
        for values in (loop.operands[3:], *exits(body, "scf.yield")):
            self._pairwise(values, carried)

    def _enter_while(self, loop: Operation) -> None:
        condition, body = loop.regions
        for values in (loop.operands, *exits(body, "scf.yield")):
            self._pairwise(values, condition[0].arguments)
        for values in exits(condition, "scf.condition"):
            self._pairwise(values[1:], body[0].arguments)

    def _enter_partitions(self, operation: Operation) -> None:
        """Each partition takes all the captured values, which are the operands of one of the two operations."""
        (partitions,) = operation.regions[1][0].operations
        for region in partitions.regions:
            self._pairwise([*operation.operands, *partitions.operands], region[0].arguments)

    def _enter_other(self, operation: Operation) -> None:
        if operation.name in ("scf.if", known.PARTITIONS):
            return
        if operation.name not in known.COMBINING:
            self._add_unknown(operation)
        inner = [value for region in operation.regions for block in region for value in block.arguments]
        self._flow(_everything_passing_through(operation), inner, _computed)

    def _leave(self, operation: Operation) -> None:
        if operation.name == "scf.for":
            self._pairwise(operation.regions[0][0].arguments[1:], operation.results)
        elif operation.name == "scf.while":
            self._pairwise(operation.regions[1][0].arguments, operation.results)
        elif operation.name in ("scf.if", known.WARP_SPECIALIZE):
            for region in operation.regions:
                for values in (*exits(region, "scf.yield"), *exits(region, "ttg.warp_yield")):
                    self._pairwise(values, operation.results)
        else:
            self._flow(_everything_passing_through(operation), operation.results, _computed)

    def _add_simple(self, operation: Operation) -> None:
        name, operands, results = operation.name, operation.operands, operation.results
        if name in known.MEMORY:
            self._add_memory(operation)
        elif name == "tt.call":
            self._add_call(operation)
        elif name in known.DISPLACING:
            self._flow(operands, results, _with_offsets)
        elif name in known.SHAPING:
            self._flow(operands, results, functools.partial(_shaped, known.SHAPING[name]))
        elif name in known.REARRANGING:
            self._flow(operands, results)
        elif name == "arith.select":
            self._flow(operands[1:], results)
        elif name == "arith.addi":
            self._flow(operands, results, lambda each: each[0].plus(each[1]))
        elif name == "arith.subi":
            self._flow(operands, results, lambda each: each[0].minus(each[1]))
        elif name in ("arith.cmpi", "arith.cmpf"):
            self._flow(operands, results, _compared)
        elif known.touches_no_memory(name):
            self._flow(operands, results, _computed)
        elif known.stays_on_chip(name):
            self._accesses.append((Access.ESCAPE, operation, operands))
            self._flow(operands, results, _loaded)
        elif name in known.OPAQUE and operation.pure:
            self._add_pure_opaque(operation)
        elif name not in known.TERMINATORS:
            self._add_unknown(operation)

    def _add_memory(self, operation: Operation) -> None:
        address, *others = operation.operands
        accesses = known.MEMORY[operation.name]
        self._accesses += [(access, operation, [address]) for access in accesses]
        if Access.WRITE in accesses:
            stored = others[:1] if operation.name == known.TENSOR_MAP_CREATE else others
            self._accesses.append((Access.ESCAPE, operation, stored))
        self._addressings.append((operation, [address, *self._offsets(operation)]))
        if operation.name == known.TENSOR_MAP_CREATE:  # the tensor that it describes, with its strides
            self._addressings.append((operation, others))
        self._flow(others, operation.results, _loaded)  # a masked load passes its `other` through

    def _offsets(self, operation: Operation) -> list[Value]:
        """What a memory operation adds to its address itself."""
        if not operation.name.startswith(known.DESCRIPTOR_USES):
            return []
        rows = operation.operands[1:2] if operation.name.endswith(known.TAKING_ROWS) else []
        return [*rows, *(value for value in operation.operands if self._program.module.types[value] == "i32")]

    def _add_call(self, call: Operation) -> None:
        callee = call.symbol or ""
        if callee in self._program.being_solved:  # recursion
            self._add_unknown(call)
            return
        self._calls.append((callee, call.operands))
        for index, result in enumerate(call.results):
            self._flow(call.operands, [result], functools.partial(self._returned, callee, index))

    def _returned(self, callee: str, index: int, arguments: list[Origins]) -> Origins:
        results = self._program.summary(callee, arguments).results
        return results[index].in_caller(arguments) if results else NOTHING  # it may never return

    def _add_pure_opaque(self, operation: Operation) -> None:
        """Pure assembly writes nothing, but nothing stops it from loading."""
        self._access_whatever_reaches(operation, [Access.READ], foreign_integers=False)
        takes_pointer = any(_POINTER.match(self._program.module.types[value]) for value in operation.operands)
        self._flow(operation.operands, operation.results, _loaded if takes_pointer else _loaded_if_given_an_address)

    def _add_unknown(self, operation: Operation) -> None:
        self._access_whatever_reaches(operation, [Access.READ, Access.WRITE], foreign_integers=True)
        self._flow(operation.operands, operation.results, _loaded)

    def _access_whatever_reaches(self, operation: Operation, accesses: list[Access], foreign_integers: bool) -> None:
        """Records that the operation makes these accesses through any operand that may hold an address.

        With `foreign_integers`, that includes a 64-bit integer that comes from no argument.
        """
        types = self._program.module.types
        may_be_address = [v for v in operation.operands if _is_address_type(types[v], foreign_integers)]
        derived = -id(operation)  # no MLIR value has a negative id
        self._flow(operation.operands, [derived], lambda each: NOTHING.offset_by(Origins.union(each)))
        self._accesses += [(access, operation, [derived, *may_be_address]) for access in accesses]
        self._addressings.append((operation, [derived]))  # it may add any operand to any other


def _is_address_type(type_name: str, integers: bool) -> bool:
    return bool(_POINTER.match(type_name) or (integers and _WIDE_INTEGER.match(type_name)))


def _everything_passing_through(operation: Operation) -> list[Value]:
    ends = [block.operations[-1] for region in operation.regions for block in region]
    return [*operation.operands, *(value for end in ends for value in end.operands)]
