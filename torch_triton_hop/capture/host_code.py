"""What the bytecode of a grid function, a heuristic, a hook or a pruning function gives away."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from ..description.fingerprint import is_tritons, visible_names

_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "enumerate", "float", "getattr", "hasattr", "int", "isinstance", "len", "list"),
    *("max", "min", "range", "reversed", "setattr", "sorted", "str", "sum", "tuple", "zip"),
}
_WAYS_TO_MAKE_CONFIGS = {"Config", "copy", "deepcopy", "replace", "type", "__class__", "update", "setattr"}


@functools.lru_cache(maxsize=1024)
def keys_read(code: types.CodeType | None) -> frozenset[str] | None:
    """The keys, if a function uses its first parameter only as in `meta["BLOCK"]`."""
    if code is None or code.co_argcount == 0 or code.co_varnames[0] in code.co_cellvars or "locals" in code.co_names:
        return None
    instructions, keys = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"], set()
    for index, instruction in enumerate(instructions):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if "FAST" not in instruction.opname or code.co_varnames[0] not in names:
            continue
        match instructions[index + 1 : index + 3]:
            case [key, use] if _is_lookup(key, use) and names.index(code.co_varnames[0]) == len(names) - 1:
                keys.add(key.argval)
            case _:
                return None
    return frozenset(keys)


def _is_lookup(key: dis.Instruction, use: dis.Instruction) -> bool:
    is_subscript = use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]")
    return is_subscript and key.opname == "LOAD_CONST" and isinstance(key.argval, str)


def is_self_contained(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Whether it can reach nothing that changes, and change nothing, but through its arguments."""
    if not isinstance(function, types.FunctionType) or function in callers:
        return False
    code, visible = function.__code__, visible_names(function)
    fixed = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    fixed += [visible.get(name, NotImplemented) for name in code.co_freevars]

    def is_pure_code(value: Any) -> bool:
        home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        return is_tritons(home) or is_self_contained(value, (*callers, function))

    def is_harmless(instruction: dis.Instruction) -> bool:
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            return is_pure_code(visible[name]) if name in visible else name in _PURE_BUILTINS
        rebinds = instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
        return not rebinds and instruction.opname not in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")

    return all(_is_immutable(each) or is_pure_code(each) for each in fixed) and all(map(is_harmless, _walk(code)))


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


def may_make_configs(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """Whether a pruning function seems to make or change configs. Most only choose among them."""
    function = getattr(function, "func", None) or getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType) or function in callers or is_tritons(function.__module__):
        return False
    visible, instructions = visible_names(function), list(_walk(function.__code__))
    names = {each.argval for each in instructions if each.opname.startswith("LOAD_") and "CONST" not in each.opname}
    if names & _WAYS_TO_MAKE_CONFIGS or any(each.opname in ("STORE_ATTR", "STORE_SUBSCR") for each in instructions):
        return True
    return any(may_make_configs(visible[name], (*callers, function)) for name in names if name in visible)


def _walk(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _walk(inner)
