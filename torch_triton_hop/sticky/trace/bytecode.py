"""What the bytecode of a function that has run tells of the variables that it uses."""

import contextlib
import dis
import importlib.util
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

# What follows the `int` in `n.__class__ is int`, `n.__class__ in (int, float)` and `case int():`.
_TYPE_TESTS = ("IS_OP", "COMPARE_OP", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "LOAD_CONST")


def names_in(code: types.CodeType) -> list[str]:
    """The names of the globals, attributes and imports in the code. A string may be one too, as for `getattr`."""
    return [
        *code.co_names,
        *code.co_freevars,
        *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier()),
    ]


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


def name_at(frame: types.FrameType) -> Any:
    """The attribute that the frame is reading or writing, if that is what it does."""
    steps = [step for step in _steps(frame.f_code) if step.offset <= frame.f_lasti]
    return steps[-1].argval if steps[-1].opname in ("LOAD_ATTR", "STORE_ATTR") else None


def tests_exact_type(code: types.CodeType) -> bool:
    """Whether it may ask for the type of a number in another way than with `isinstance` and `type`."""
    steps = _steps(code)
    compares = any(
        first.opname == "LOAD_GLOBAL" and first.argval in ("int", "float", "bool") and second.opname in _TYPE_TESTS
        for first, second in itertools.pairwise(steps)
    )
    return compares and ("__class__" in code.co_names or any(step.opname == "MATCH_CLASS" for step in steps))


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
