"""Judges from a function's bytecode whether it is safe to call once more, as the guards do with a guarded call."""

import dis
import functools
import itertools
import os
import types
from collections.abc import Collection
from typing import Any

from ...description.source_hash import instructions_of
from ...runtime import bytecode
from ...runtime.bytecode import Reach, reach_of
from .disable import is_traced_through

_ARITHMETIC = ("BINARY_OP", "BINARY_ADD", "BINARY_SUBTRACT", "INPLACE_")
# Code that names one of these may give another result each time, or do something on the way.
_UNREPEATABLE = {*bytecode.REMOVING_METHODS, "next", "send", "read", "write", "print", "time", "uuid", "secrets"}
_TENSOR_MAKERS = {"random", "tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "item"}
_STORES = (*bytecode.ITEM_STORES, *bytecode.GLOBAL_STORES, "DELETE_ATTR", "DELETE_SUBSCR")
_MUTATORS = {*bytecode.ADDING_METHODS, "setattr"}
_NEVER_FALL_THROUGH = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD", "RAISE_VARARGS", "RERAISE")


def reach_of_uncached(function: Any) -> Reach:
    return reach_of(function.__wrapped__ if hasattr(function, "cache_info") else function, os.environ)


def may_make_tensor(function: Any) -> bool:
    return not reach_of_uncached(function).names.isdisjoint(_TENSOR_MAKERS)


def is_repeatable(function: Any) -> bool:
    """Whether it is called only for its result, and no tensor is involved."""
    reach = reach_of_uncached(function)
    codes = [each.__code__ for each in reach.functions if is_traced_through(each)]
    writers = _MUTATORS | {code.co_name for code in codes if _always_writes(code, _MUTATORS)}
    return (
        _returns_value(function.__code__)
        and not _always_writes(function.__code__, writers)
        and not reach.names & (_UNREPEATABLE | _TENSOR_MAKERS)
        and not reach.has_tensor
        and not any(map(_updates_counter, codes))
    )


@functools.lru_cache(maxsize=4096)
def may_fill_cache(code: types.CodeType) -> bool:
    """Whether it stores something on some of its paths, and returns a value on one that does not."""
    stores = any(_stores(each, code) for each in dis.get_instructions(code))
    return stores and _returns_value(code) and not _always_writes(code, _MUTATORS)


def _always_writes(code: types.CodeType, writers: Collection[str]) -> bool:
    """Whether each path to a `return` stores something or names a writer. A cache hit does neither."""
    instructions = list(dis.get_instructions(code))
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    waiting, seen = {0}, set()
    while waiting:
        seen.add(index := waiting.pop())
        each = instructions[index]
        if each.opname in ("RETURN_VALUE", "RETURN_CONST"):
            return False
        if _stores(each, code) or (each.opcode in dis.hasname and each.argval in writers):
            continue
        if each.opcode in (*dis.hasjrel, *dis.hasjabs) and not each.opname.startswith("SETUP_"):  # not to a handler
            waiting.add(index_at[each.argval])
        if not each.opname.startswith(_NEVER_FALL_THROUGH):
            waiting.add(index + 1)
        waiting -= seen
    return True


def _stores(instruction: dis.Instruction, code: types.CodeType) -> bool:
    """Whether the instruction stores anywhere but in a local variable."""
    is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
    return is_nonlocal or instruction.opname in _STORES


def _returns_value(code: types.CodeType) -> bool:
    """A function that returns nothing is called for its effect."""
    return any(
        (each.opname == "RETURN_CONST" and each.argval is not None)
        or (each.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None))
        for before, each in itertools.pairwise(dis.get_instructions(code))
    )


def _updates_counter(code: types.CodeType) -> bool:
    """Whether it stores the result of arithmetic, as `self.calls += 1` does."""
    has_computed = False
    for each in instructions_of(code):
        if each.opname.startswith(("STORE_", "RETURN_", "POP_")):
            if has_computed and each.opname in (*_STORES, "STORE_DEREF"):
                return True
            has_computed = False
        has_computed |= each.opname.startswith(_ARITHMETIC) and each.argrepr != "[]"
    return False
