"""What Python state the instruction reads that Dynamo is about to trace."""

import collections
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from ..compat.dynamo import type_of
from ..runtime.backward_state import ATTRIBUTE, CONTENTS, GLOBAL, ITEM
from ..runtime.host_code import is_library

_CONTAINERS = (list, dict, set, collections.deque)
# These only move the values that they take from the stack. Any other instruction may look into a container.
_MOVING = (
    *("LOAD_", "STORE_", "PUSH_", "COPY", "DUP_", "SWAP", "ROT_", "POP_TOP", "RETURN_", "IS_OP", "JUMP_", "BUILD_"),
    *("PRECALL", "KW_NAMES", "MAKE_", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "FOR_ITER"),
)
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")
_SUBSCRIPTS = (("BINARY_SUBSCR", None), ("BINARY_OP", 26))  # the second from Python 3.14 on


class Read(NamedTuple):
    kind: str
    owner: Any  # a tracker, or the name of a module
    key: Any = None


def next_reads(frame: Any) -> Iterator[Read]:
    """Leaves out functions, classes and modules. Of a library's code, it takes only what that reads from objects."""
    if frame.instruction_pointer is None:
        return
    module = sys.modules.get(frame.f_globals.get("__name__"))
    instruction, stack = frame.instructions[frame.instruction_pointer], frame.stack
    operation, name = instruction.opname, instruction.argval
    if is_library(module):
        yield from _attribute(stack[-1], name) if operation == "LOAD_ATTR" else ()
    elif operation == "LOAD_GLOBAL":
        if module is not None and vars(module) is frame.f_globals and _is_data(frame.f_globals.get(name, len)):
            yield Read(GLOBAL, module.__name__, name)
    elif operation == "LOAD_DEREF" and name in frame.f_code.co_freevars:
        yield Read(ATTRIBUTE, frame.symbolic_locals[name], "cell_contents")
    elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
        if name == "get":  # the method takes two places on the stack, and the key will follow
            vars(frame).setdefault("triton_hop_lookups", {})[len(stack) + 1] = stack[-1]
        yield from _attribute(stack[-1], name) if name == "get" else _attribute_or_contents(stack[-1], name)
    elif (operation, instruction.arg) in _SUBSCRIPTS:
        yield from _item(stack[-2], stack[-1])
    elif operation.startswith("CALL") and not operation.startswith("CALL_INTRINSIC"):
        yield from _read_by_call(frame, operation, instruction.arg or 0)
    elif operation.startswith(_TESTS) or not operation.startswith(_MOVING):
        taken = 2 if operation.startswith(("BINARY_", "INPLACE_", "COMPARE_")) else 1
        yield from _contents(*stack[-3:-2] if operation == "BINARY_SLICE" else stack[-taken:])


def users_line_in(frame: Any) -> str:
    while is_library(sys.modules.get(frame.f_globals.get("__name__"))) and getattr(frame, "parent", None) is not None:
        frame = frame.parent
    return f"{frame.f_code.co_filename}:{frame.lineno}"


def next_tested(frame: Any) -> list[Any]:
    """The trackers whose truth or identity the instruction tests."""
    operation = "" if frame.instruction_pointer is None else frame.instructions[frame.instruction_pointer].opname
    return frame.stack[-2:] if operation == "IS_OP" else frame.stack[-1:] if operation.startswith(_TESTS) else []


def _read_by_call(frame: Any, operation: str, count: int) -> Iterator[Read]:
    stack, lookups = frame.stack, vars(frame).get("triton_hop_lookups", {})
    for position in [each for each in lookups if each < len(stack)]:
        yield from _item(lookups.pop(position), stack[position])
    # The callee lies below its arguments, with up to two more places: for `self` or a null, and for keywords.
    count += 1 + ("FUNCTION" not in operation) + operation.endswith(("_KW", "_EX"))
    operands = [each for each in stack[-count:] if not _is_null(each)]
    for position, builtin in enumerate(map(_builtin, operands[:-2])):
        if builtin in (getattr, hasattr) and operands[position + 2].is_python_constant():
            yield from _attribute(operands[position + 1], operands[position + 2].as_python_constant())
    is_inlined = any(isinstance(each.realize(), BaseUserFunctionVariable) for each in operands[:1])
    if operation.endswith("_EX") or not is_inlined:
        yield from _contents(*operands)


def _is_null(variable: Any) -> bool:
    return type(variable).__name__ == "NullVariable"


def _attribute_or_contents(owner: Any, name: str) -> Iterator[Read]:
    """A container's method may read all of it."""
    yield from _attribute(owner, name)
    if any(hasattr(each, name) for each in _CONTAINERS):
        yield from _contents(owner)


def _builtin(variable: Any) -> Any:
    """Realizing a lazy tracker would add a guard, so it looks at the value."""
    if not variable.is_realized():
        return variable.peek_value()
    is_builtin = type(variable.realize()).__name__.endswith("BuiltinVariable")  # some have a class of their own
    return variable.as_python_constant() if is_builtin else None


def _attribute(owner: Any, name: str) -> Iterator[Read]:
    value = vars(owner := owner.realize()).get("value")
    if value is None or isinstance(owner, ConstantVariable) or is_library(value):
        return
    if (found := inspect.getattr_static(value, name, None)) is None:  # a `__getattr__` may compute it anew each time
        is_stored = isinstance(value, torch.nn.Module) or not hasattr(type(value), "__getattr__")
    else:
        is_own = not isinstance(value, type | types.ModuleType) and name in getattr(value, "__dict__", ())
        is_stored = is_own or isinstance(found, types.MemberDescriptorType) or _is_data(found)
    if is_stored:
        yield Read(ATTRIBUTE, owner, name)


def _item(owner: Any, key: Any) -> Iterator[Read]:
    is_container = type_of(owner := owner.realize()) is list or issubclass(type_of(owner), dict)
    if is_container and key.is_python_constant() and isinstance(key.as_python_constant(), int | str):
        yield Read(ITEM, owner, key.as_python_constant())
    else:
        yield from _contents(owner)


def _contents(*owners: Any) -> Iterator[Read]:
    for owner in owners:
        if issubclass(type_of(owner) if owner.is_realized() else type(owner.peek_value()), _CONTAINERS):
            yield Read(CONTENTS, owner.realize())


def _is_data(value: Any) -> bool:
    return not (callable(value) or isinstance(value, types.ModuleType) or hasattr(type(value), "__get__"))
