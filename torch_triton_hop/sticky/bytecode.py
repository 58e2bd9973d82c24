"""What the bytecode of a function that has run tells of the variables that it uses."""

import contextlib
import dis
import importlib.util
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def names_in(code: types.CodeType) -> list[str]:
    """The names of the globals, attributes and imports in the code. A string may be one too, as for `getattr`."""
    return [*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())]


def globals_in(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    for step in _steps(code):
        if step.opname.endswith("_GLOBAL") and (step.argval in namespace or step.opname != "LOAD_GLOBAL"):
            yield step.argval
    if callable(namespace.get(code.co_name)):  # it may have been reached by a way that shows nowhere, as through an op
        yield code.co_name


def imports_in(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    steps = _steps(code)
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                yield from (name, name.partition(".")[0])


def is_only_tallied(name: str, codes: Iterable[types.CodeType]) -> bool:
    """Whether the name occurs, and only in lines like `self.calls += 1` and `calls.append(...)`."""
    lines = [line for code in codes for line in _lines(code) if any(_uses(step, name) for step in line)]
    return bool(lines) and all(_is_tally(line, name) for line in lines)


def _is_tally(line: list[dis.Instruction], name: str) -> bool:
    for step, following in itertools.pairwise(line):
        if _uses(step, name) and following.argval == "append":
            return sum(_uses(each, name) for each in line) == 1
        adds_in_place = following.opname == "INPLACE_ADD" or following.argrepr == "+="
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and adds_in_place:
            return True
    return False


def _uses(step: dis.Instruction, name: str) -> bool:
    return isinstance(step.argval, str) and step.argval == name and step.opname not in ("LOAD_CLOSURE", "MAKE_CELL")


def _lines(code: types.CodeType) -> list[list[dis.Instruction]]:
    starts = dict(dis.findlinestarts(code))
    lines: list[list[dis.Instruction]] = [[]]
    for step in _steps(code):
        if step.offset in starts:
            lines.append([])
        lines[-1].append(step)
    return lines


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
