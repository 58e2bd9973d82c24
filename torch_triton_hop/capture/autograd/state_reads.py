"""What Python state the instruction reads that Dynamo is about to trace."""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from ...compat.dynamo import method_name, type_of
from ...runtime.backward_check import ATTRIBUTE, CONTENTS, GLOBAL, ITEM, SIZE
from ...runtime.bytecode import is_library

_CONTAINERS = (list, Mapping, set, collections.deque)
_METHODS = {name for each in (list, dict, set, collections.deque) for name in vars(each)} - {"get", "__doc__"}
# These only move the values that they take from the stack. Any other instruction may look into a container.
_MOVING = (
    *("LOAD_", "STORE_", "PUSH_", "COPY", "DUP_", "SWAP", "ROT_", "POP_TOP", "RETURN_", "IS_OP", "JUMP_", "BUILD_"),
    *("PRECALL", "KW_NAMES", "MAKE_", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "FOR_ITER"),
)
_TESTS = ("POP_JUMP_", "JUMP_IF_", "TO_BOOL", "UNARY_NOT")
_SUBSCRIPTS = (("BINARY_SUBSCR", None), ("BINARY_OP", 26))  # the second from Python 3.14 on
_PLAIN_DESCRIPTORS = (types.MemberDescriptorType, types.FunctionType, staticmethod, classmethod)
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_UNKNOWN = object()


class Read(NamedTuple):
    kind: str
    owner: Any  # a tracker, or the name of a module
    key: Any = None


def next_reads(frame: Any) -> Iterator[Read]:
    """Leaves out the variables of torch, Triton and Python themselves."""
    instruction, stack = frame.instructions[frame.instruction_pointer], frame.stack
    operation, name = instruction.opname, instruction.argval
    if operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
        yield from () if _is_library_code(frame) else _variable(frame, operation, name)
    elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
        yield from _attribute(stack[-1], name)
        yield from _whole(CONTENTS, stack[-1]) if name in _METHODS else ()
    elif (operation, instruction.arg) in _SUBSCRIPTS:
        yield from _item(stack[-2], stack[-1])
    elif operation == "CONTAINS_OP":
        yield from _whole(CONTENTS, stack[-1]) if _type(stack[-1]) is list else _item(stack[-1], stack[-2])
    elif operands := _callee_and_arguments(frame):
        yield from _read_by_call(frame, *operands)
    elif operation.startswith(_TESTS):
        yield from () if operation.endswith("NONE") else _whole(SIZE, stack[-1])
    elif operation.startswith(("BINARY_", "INPLACE_", "COMPARE_")):
        yield from _nested(stack[-3:-2] if operation == "BINARY_SLICE" else stack[-2:])
    elif not operation.startswith(_MOVING):
        yield from _whole(CONTENTS, *stack[-1:])


def next_tested(frame: Any) -> list[Any]:
    """The trackers whose truth or identity the instruction tests, or the name of an attribute that it may not find."""
    operation = frame.instructions[frame.instruction_pointer].opname
    if len(operands := _callee_and_arguments(frame)) > 2 and _builtin(operands[0]) in (getattr, hasattr):
        return [_constant(operands[2])]
    return frame.stack[-2:] if operation == "IS_OP" else frame.stack[-1:] if operation.startswith(_TESTS) else []


def users_line_in(frame: Any) -> str:
    while _is_library_code(frame) and getattr(frame, "parent", None) is not None:
        frame = frame.parent
    return f"{frame.f_code.co_filename}:{frame.lineno}"


def _is_library_code(frame: Any) -> bool:
    return is_library(sys.modules.get(frame.f_globals.get("__name__")))


def _variable(frame: Any, operation: str, name: str) -> Iterator[Read]:
    module = sys.modules.get(frame.f_globals.get("__name__"))
    if operation == "LOAD_DEREF":
        if name in frame.f_code.co_freevars:
            yield Read(ATTRIBUTE, frame.symbolic_locals[name], "cell_contents")
    elif module is not None and vars(module) is frame.f_globals and name in frame.f_globals:
        yield Read(GLOBAL, module.__name__, name)


def _callee_and_arguments(frame: Any) -> list[Any]:
    """Empty unless the instruction is a call. It may take two more places: for `self` or a null, and for keywords."""
    instruction = frame.instructions[frame.instruction_pointer]
    if not (operation := instruction.opname).startswith("CALL") or operation.startswith("CALL_INTRINSIC"):
        return []
    if operation.endswith("_EX"):  # the callee, a null, a tuple, and a dict unless the argument is 0
        count = 3 + (instruction.arg != 0)
    else:
        count = instruction.arg + 1 + ("FUNCTION" not in operation) + operation.endswith("_KW")
    return [each for each in frame.stack[-count:] if type(each).__name__ != "NullVariable"]


def _read_by_call(frame: Any, callee: Any, *arguments: Any) -> Iterator[Read]:
    yield from _whole(CONTENTS, *_owners_of(arguments))  # as in `map(options.get, keys)`
    if frame.instructions[frame.instruction_pointer].opname.endswith("_EX"):
        yield from _whole(CONTENTS, callee, *arguments, *_owners_of([callee]))
    elif owners := _owners_of([callee]):
        is_lookup = method_name(callee.realize()) == "get"
        yield from _item(owners[0], arguments[0]) if is_lookup else (*_whole(CONTENTS, *owners), *_nested(arguments))
    elif (builtin := _builtin(callee)) in (getattr, hasattr):
        yield from _attribute(arguments[0], name) if isinstance(name := _constant(arguments[1]), str) else ()
    elif builtin in (len, bool):
        yield from _whole(SIZE, *arguments)
    elif builtin in (enumerate, iter, list, reversed, tuple, zip):
        yield from _whole(CONTENTS, *arguments)
    elif builtin not in (callable, id, isinstance, type) and not _is_traced_into(callee):
        yield from _nested(arguments)


def _owners_of(variables: Sequence[Any]) -> list[Any]:
    """The containers of which some of these are builtin methods."""
    methods = (each.realize() for each in variables if each.is_realized() or issubclass(_type(each), _BOUND))
    owners = (vars(each).get("obj") for each in methods if not isinstance(each, BaseUserFunctionVariable))
    return [each for each in owners if isinstance(each, VariableTracker) and issubclass(_type(each), _CONTAINERS)]


def _is_traced_into(callee: Any) -> bool:
    kind = type_of(callee := callee.realize())
    is_forwarding = issubclass(kind, functools.partial | torch.nn.Module)
    return isinstance(callee, BaseUserFunctionVariable) or is_forwarding or not is_library(kind)


def _builtin(variable: Any) -> Any:
    """Realizing a lazy tracker would add a guard, so it looks at the value."""
    if not variable.is_realized():
        return value if callable(value := variable.peek_value()) else None
    is_builtin = type(variable.realize()).__name__.endswith("BuiltinVariable")  # some have a class of their own
    return variable.as_python_constant() if is_builtin else None


def _type(variable: Any) -> type:
    return type_of(variable) if variable.is_realized() else type(variable.peek_value())


def _constant(key: Any) -> Any:
    """The value of a key. Dynamo fixes a size that is one, so this adds no guard."""
    if isinstance(key := key.realize(), SymNodeVariable):
        return key.evaluate_expr()
    if isinstance(key, TupleVariable):
        items = tuple(map(_constant, key.items))
        return _UNKNOWN if any(each is _UNKNOWN for each in items) else items
    return key.as_python_constant() if key.is_python_constant() else _UNKNOWN


def _attribute(owner: Any, name: str) -> Iterator[Read]:
    value = vars(owner := owner.realize()).get("value", vars(owner).get("fn_cls"))  # the second of a Function
    if owner.is_tensor():
        yield from () if hasattr(torch.Tensor, name) else [Read(ATTRIBUTE, owner, name)]
    elif value is not None and not isinstance(owner, ConstantVariable):
        yield from [Read(ATTRIBUTE, owner, name)] if _is_plain_attribute(value, name) else ()


def _is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute again gives the same object, unless it has been assigned."""
    if type(owner).__module__.startswith("torch.backends"):  # these keep their flags in C++
        return isinstance(getattr(owner, name, None), bool | str)
    if is_library(owner):
        return False
    if (found := inspect.getattr_static(owner, name, None)) is None:  # a `__getattr__` may compute it anew each time
        return isinstance(owner, torch.nn.Module) or not hasattr(type(owner), "__getattr__")
    is_own = not isinstance(owner, type | types.ModuleType) and name in getattr(owner, "__dict__", ())
    is_computed = hasattr(type(found), "__get__") and not isinstance(found, _PLAIN_DESCRIPTORS)
    return is_own or not is_computed


def _item(owner: Any, key: Any) -> Iterator[Read]:
    if issubclass(kind := _type(owner), Mapping | set):
        is_known = (value := _constant(key)) is not _UNKNOWN
    else:
        is_known = kind is list and key.is_python_constant() and type(value := key.as_python_constant()) is int
    yield from [Read(ITEM, owner.realize(), value)] if is_known else _whole(CONTENTS, owner)


def _whole(kind: str, *owners: Any) -> Iterator[Read]:
    return (Read(kind, each.realize()) for each in owners if issubclass(_type(each), _CONTAINERS))


def _nested(values: Sequence[Any]) -> Iterator[Read]:
    pending, seen = list(values), set()
    for value in pending:
        if issubclass(_type(value), (*_CONTAINERS, tuple)) and id(value := value.realize()) not in seen:
            seen.add(id(value))
            pending += items.values() if isinstance(items := items_of(value), dict) else items
            yield from _whole(CONTENTS, value)


def items_of(container: Any) -> Any:
    """The trackers in a container's tracker: a list, or a dict whose keys each have a `vt`."""
    return vars(vars(container).get("_dict_vt") or vars(container).get("_base_vt") or container).get("items", {})


def is_from_outside(variable: Any) -> bool:
    """Whether the object was there before the traced code."""
    return variable.source is not None and "New" not in type(variable.mutation_type).__name__
