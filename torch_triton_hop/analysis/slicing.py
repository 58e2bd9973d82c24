"""Cuts a TTIR module down to what decides how often some of its operations run."""

import collections
import dataclasses
import graphlib
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from . import integers
from .ttir import Block, Module, Operation, Value, exits

PROGRAM_ID, NUM_PROGRAMS = "tt.get_program_id", "tt.get_num_programs"
_MAX_OPERATIONS = 200_000

Edge = tuple[Block, Sequence[Value]]  # where a branch leads, and the arguments that it passes


class UnsliceableError(Exception):
    """The module recurses, is too large, or has branches that cannot be followed."""


def expand_calls(module: Module) -> Module:
    """A copy in which each call has a callee of its own, so that what holds for a callee holds for one call."""
    expansion = _Expansion(module)
    return Module(expansion.functions, expansion.copy_function(module.entry, ()), expansion.types)


class _Expansion:
    def __init__(self, module: Module) -> None:
        self.functions: dict[str, Operation] = {}
        self.types: dict[Value, str] = {}
        self._module = module
        self._numbers = itertools.count()

    def copy_function(self, name: str, callers: tuple[str, ...]) -> str:
        if name in callers:
            raise UnsliceableError
        symbol = f"{name}.{next(self._numbers)}"
        self.functions[symbol] = self._copy(self._module.functions[name], {}, (*callers, name))
        return symbol

    def _copy(self, operation: Operation, renamed: dict[Value, Value], callers: tuple[str, ...]) -> Operation:
        if next(self._numbers) > _MAX_OPERATIONS:
            raise UnsliceableError

        def copy_block(block: Block) -> Block:
            operations = [self._copy(each, renamed, callers) for each in block.operations]
            return Block(self._rename(block.arguments, renamed), operations)

        return dataclasses.replace(
            operation,
            operands=self._rename(operation.operands, renamed),
            results=self._rename(operation.results, renamed),
            regions=[list(map(copy_block, region)) for region in operation.regions],
            symbol=self.copy_function(operation.symbol or "", callers) if operation.name == "tt.call" else None,
        )

    def _rename(self, values: list[Value], renamed: dict[Value, Value]) -> list[Value]:
        for value in values:
            if value not in renamed:
                renamed[value] = len(self.types)
                self.types[renamed[value]] = self._module.types[value]
        return [renamed[value] for value in values]


class Slice:
    """The backward slice of the control flow around `counted`, in a module from `expand_calls`."""

    def __init__(self, module: Module, counted: Collection[Operation]) -> None:
        self.module = module
        self.rules: dict[Operation, integers.Rule] = {}
        self.edges: dict[Block, list[Edge]] = {}
        self.order: dict[Operation, list[Block]] = {}  # a function's blocks, each after those that lead to it
        self._needs: dict[Value | Operation, list[Value | Operation]] = collections.defaultdict(list)
        for function in module.functions.values():
            self._add_function(function)
        self.live = self._closure(counted)
        owners = [each for function in module.functions.values() for each in (function, *function.walk())]
        blocks = [block for owner in owners for region in owner.regions for block in region]
        self.operations = {block: [each for each in block.operations if each in self.live] for block in blocks}

    def _closure(self, roots: Iterable[Operation]) -> set[Value | Operation]:
        live: set[Value | Operation] = set()
        pending: list[Value | Operation] = list(roots)
        while pending:
            if (each := pending.pop()) not in live:
                live.add(each)
                pending += self._needs[each]
        return live

    def _add_function(self, function: Operation) -> None:
        (body,) = function.regions
        for block in body:
            self.edges[block] = _edges(block.operations[-1], body)
            for target, passed in self.edges[block]:
                self._pass(passed, target.arguments)
        self._needs[function] += [operands[0] for operands in exits(body, "cf.cond_br")]
        successors = {block: [target for target, _ in self.edges[block]] for block in body}
        try:
            self.order[function] = list(graphlib.TopologicalSorter(successors).static_order())[::-1]
        except graphlib.CycleError as error:
            raise UnsliceableError from error
        self._add_nested(function)

    def _add_nested(self, owner: Operation) -> None:
        for operation in (each for region in owner.regions for block in region for each in block.operations):
            self._needs[operation].append(owner)
            if self._add_flows(operation):
                for result in operation.results:
                    self._needs[result].append(operation)
            self._add_nested(operation)

    def _add_flows(self, operation: Operation) -> bool:
        """Returns whether the operation's results can be computed."""
        if operation.name == "tt.call":
            self._add_call(operation)
        elif operation.name == "scf.for":
            self._add_for(operation)
        elif operation.name == "scf.while":
            self._add_while(operation)
        elif operation.name == "scf.if":
            self._needs[operation] += operation.operands
            for yielded in exits([block for region in operation.regions for block in region], "scf.yield"):
                self._pass(yielded, operation.results)
        elif rule := integers.rule_for(operation, self.module.types):
            self.rules[operation] = rule
            self._needs[operation] += operation.operands
        else:
            return operation.name in (PROGRAM_ID, NUM_PROGRAMS)
        return True

    def _add_call(self, call: Operation) -> None:
        callee = self.module.functions[call.symbol or ""]
        self._needs[callee].append(call)
        self._needs[call].append(callee)
        self._pass(call.operands, callee.regions[0][0].arguments)
        for returned in exits(callee.regions[0], "tt.return"):
            self._pass(returned, call.results)

    def _add_for(self, loop: Operation) -> None:
        ((body,),) = loop.regions
        self._needs[loop] += loop.operands[:3]
        self._pass(loop.operands[3:], body.arguments[1:])
        self._pass(body.operations[-1].operands, body.arguments[1:])
        self._pass(body.arguments[1:], loop.results)

    def _add_while(self, loop: Operation) -> None:
        (test,), (body,) = loop.regions
        condition, *passed = test.operations[-1].operands
        self._needs[loop].append(condition)
        self._pass(loop.operands, test.arguments)
        self._pass(body.operations[-1].operands, test.arguments)
        self._pass(passed, body.arguments)
        self._pass(passed, loop.results)

    def _pass(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._needs[target].append(source)


def _edges(terminator: Operation, body: list[Block]) -> list[Edge]:
    """The bindings give no successors, but the text numbers a region's blocks in their order."""
    targets = [body[int(number)] for number in re.findall(r"\^bb(\d+)", terminator.text)]
    if len(targets) != {"tt.return": 0, "cf.br": 1, "cf.cond_br": 2}.get(terminator.name):
        raise UnsliceableError
    passed = iter(terminator.operands[1:] if terminator.name == "cf.cond_br" else terminator.operands)
    return [(target, list(itertools.islice(passed, len(target.arguments)))) for target in targets]
