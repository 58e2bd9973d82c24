"""What a grid function, a heuristic, a hook or a pruning function may read and change, judged from its bytecode."""

import dis
import functools
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from triton.runtime.autotuner import Config

from ..description.launch import Launch
from ..description.parameters import parameter_name
from ..description.source_hash import instructions_of, is_tritons, visible_names

_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "enumerate", "float", "getattr", "hasattr", "int", "isinstance", "len", "list"),
    *("max", "min", "range", "reversed", "setattr", "sorted", "str", "sum", "tuple", "zip"),
}
_WAYS_TO_MAKE_CONFIGS = {"Config", "copy", "deepcopy", "replace", "type", "__class__", "update", "setattr"}
LOCKS = (type(threading.Lock()), type(threading.RLock()))
ITEM_STORES = ("STORE_ATTR", "STORE_SUBSCR")
GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
# The methods that change a list, set, dict or deque. Reordering counts as removing.
ADDING_METHODS = ("add", "append", "appendleft", "extend", "insert", "update")
REMOVING_METHODS = ("clear", "discard", "pop", "popitem", "popleft", "remove", "reverse", "rotate")
_MAX_DEPTH = 6


@functools.lru_cache(maxsize=1024)
def keys_read(code: types.CodeType | None) -> frozenset[str] | None:
    """The keys that a function looks up in its first parameter, as in `meta["BLOCK"]`.

    None if it uses the parameter in any other way, and so may read any key.
    """
    if code is None or code.co_argcount == 0 or code.co_varnames[0] in code.co_cellvars or "locals" in code.co_names:
        return None
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    keys = set()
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
        return is_tritons(module_name(value)) or is_self_contained(value, (*callers, function))

    def is_harmless(instruction: dis.Instruction) -> bool:
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            return is_pure_code(visible[name]) if name in visible else name in _PURE_BUILTINS
        rebinds = instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
        return not rebinds and instruction.opname not in (*GLOBAL_STORES, "IMPORT_NAME")

    holds_no_state = all(_is_immutable(each) or is_pure_code(each) for each in fixed)
    return holds_no_state and all(map(is_harmless, instructions_of(code)))


def module_name(value: Any) -> str | None:
    return value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)


def _is_immutable(value: Any) -> bool:
    if type(value) is list:  # the names of arguments, as in `init_to_zero(["out"])`
        return bool(value) and all(isinstance(each, str) for each in value)
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


class Reach(NamedTuple):
    """The objects that some functions can get at, and the names by which they do."""

    objects: dict[int, Any]  # by id; closure cells are among them
    names: set[str]  # of the globals and attributes that its code uses

    @property
    def functions(self) -> list[types.FunctionType]:
        """The functions among the objects, without those of libraries."""
        return [each for each in self.objects.values() if isinstance(each, types.FunctionType) and not is_library(each)]

    @property
    def has_tensor(self) -> bool:
        return any(isinstance(each, torch.Tensor) for each in self.objects.values())

    def instructions(self) -> Iterator[tuple[types.FunctionType, dis.Instruction]]:
        """Each instruction of `functions`, with the function that it is in."""
        return ((function, each) for function in self.functions for each in instructions_of(function.__code__))


def reach_of(*functions: Any, opaque: tuple[type, ...] = ()) -> Reach:
    """What the functions can get at without their arguments, a few steps far. Libraries are not entered.

    Objects of the `opaque` types are left out.
    """
    reach, level = Reach({}, set()), [each for each in functions if each is not None]
    for _ in range(_MAX_DEPTH):
        level = [each for each in level if id(each) not in reach.objects and not issubclass(type(each), opaque)]
        known = len(reach.names)
        reach.objects.update({id(each): each for each in level})
        level = [neighbour for each in level for neighbour in _neighbours(each, reach.names)]
        if len(reach.names) > known:  # a method names attributes of an object that was reached before it
            level += [part for each in reach.objects.values() for part in _attributes(each, reach.names)]
    return reach


def _neighbours(value: Any, names: set[str]) -> list[Any]:
    if is_library(value):
        return []
    if isinstance(value, types.FunctionType):
        names |= (used := names_in(value.__code__))
        visible = visible_names(value)
        named = [visible[name] for name in (*used, *value.__code__.co_freevars) if name in visible]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, dict | list | tuple | set):
        return list(value.values() if isinstance(value, dict) else value)
    return [value.fget] if isinstance(value, property) else wrapped_by(value) or _attributes(value, names)


def wrapped_by(value: Any) -> list[Any]:
    """The function in a method or a `functools.partial`, and its bound arguments. Empty for any other value."""
    kind = type(value)  # `isinstance` would run a `__class__` property of the user's
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [value.__func__] if issubclass(kind, staticmethod | classmethod) else []


def _attributes(value: Any, names: set[str]) -> list[Any]:
    if is_library(value) or isinstance(value, types.FunctionType | types.MethodType | dict | list | tuple | set):
        return []
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    owners = (value, *(each for each in classes if not is_library(each)))
    attributes = (getattr(owner, "__dict__", {}) for owner in owners)
    return [each[name] for each in attributes for name in (*(names & each.keys()), "__call__") if name in each]


def is_library(value: Any) -> bool:
    if not isinstance(value, types.ModuleType | types.FunctionType | type):
        return False
    return (module_name(value) or "").partition(".")[0] in ("torch", "triton", *sys.stdlib_module_names)


def writable_operands(hook: Any, launch: Launch) -> frozenset[str] | None:
    """The operands that a config's hook may write, whatever its state. None if it may write any memory."""
    reach = reach_of(hook)
    if reach.has_tensor:
        return None
    keys = keys_read(hook.__code__) if isinstance(hook, types.FunctionType) else None
    named = {name for name in launch.description.tensors if keys is None or parameter_name(name) in keys}
    return frozenset(named if "base" in reach.names else named - launch.descriptors.keys())


def may_make_configs(prune: Any, listed: Sequence[Config]) -> bool:
    """Whether a pruning function seems to make, change or bring in configs. Most only choose among the listed ones."""
    reach = reach_of(prune)
    if any(isinstance(each, Config) and each not in listed for each in reach.objects.values()):
        return True
    stores = any(each.opname in ITEM_STORES for _, each in reach.instructions())
    return stores or not reach.names.isdisjoint(_WAYS_TO_MAKE_CONFIGS)


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that the code uses, also in its nested functions."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if type(each) is types.CodeType))
