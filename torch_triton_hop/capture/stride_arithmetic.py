"""Notes when the body of a `vmap` computes with a stride that steps over other examples.

The result may equal a size or a constant, so no later launch can tell which layout its numbers describe.
"""

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ops.vmap.history import open_vmaps
from ..utils.patching import wrap
from ..utils.user_code import is_users
from .dynamo.scope import current_translator

_COMPUTED = "triton_hop_computes_with_strides"
_OPERATORS = ("add", "sub", "mul", "floordiv", "truediv", "lshift", "rshift", "and", "or", "xor")
_BINARY: dict[str, Any] = {name: getattr(operator, f"__{name}__") for name in _OPERATORS}  # `%` only tests an alignment
_BINARY |= {"pow": pow, "divmod": divmod}
_REMAINDER = 6  # the argument of BINARY_OP for `%`
_UNARY: dict[str, Any] = {"neg": operator.neg, "abs": abs, "invert": operator.invert, "int": int, "float": float}


def note_computed() -> None:
    for each in _notes()[:1]:
        each[_COMPUTED] = True


def has_computed() -> bool:
    return any(_COMPUTED in each for each in _notes())


def _notes() -> list[dict[str, Any]]:
    """Those of the graph that Dynamo is tracing, and of the outermost vmap that runs as plain Python."""
    tx = current_translator()
    return [vars(each) for each in (*([tx.output] if tx else []), *open_vmaps.stack[:1])]


class NotesArithmetic:
    """A base for a marked number, in a body that runs as plain Python."""

    is_stride = True

    @property
    def proxy(self) -> Any:
        """The number without its mark."""
        raise NotImplementedError


def _noting(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(stride: Any, *others: Any) -> Any:
        result = operation(stride.proxy, *others)
        if not isinstance(result, torch.Tensor) and _may_pass_on(sys._getframe(1)):
            note_computed()
        return result

    return method


def _may_pass_on(frame: types.FrameType) -> bool:
    """A descriptor only checks its strides. An address adds an offset for the user."""
    module = frame.f_globals.get("__name__", "")
    if module.partition(".")[0] == "triton":
        return not _checks_descriptor(frame)
    return is_users(module) or module.endswith("nonstrict.data_ptr")


def _checks_descriptor(frame: Any) -> bool:
    """For a frame of Python's or of Dynamo's."""
    return frame.f_code.co_name == "__post_init__" and frame.f_globals.get("__name__", "").startswith("triton.")


for _name, _operation in _BINARY.items():
    setattr(NotesArithmetic, f"__{_name}__", _noting(_operation))
    setattr(NotesArithmetic, f"__r{_name}__", _noting(lambda right, left, apply=_operation: apply(left, right)))
for _name, _operation in _UNARY.items():
    setattr(NotesArithmetic, f"__{_name}__", _noting(_operation))


def strides_read_by(tx: Any) -> dict[int, Any]:
    """By their ids, Dynamo's variables that stand for such a stride."""
    return vars(tx.output).setdefault("triton_hop_strides", {})


def mark_strides(tx: Any, variables: Sequence[Any]) -> None:
    """From the first one to the end of this trace, each instruction is looked at. Other code pays nothing.

    The end of a backward's trace puts back the `step` from before it, so a later stride must wrap that again.
    """
    if variables and type(tx).step.__module__ != __name__:
        undo = wrap("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step", _patch_step)
        tx.output.add_cleanup_hook(undo.__exit__)
    strides_read_by(tx).update({id(each): each for each in variables})


def _patch_step(original_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Looks for an instruction that takes such a stride, and leaves another number."""

    def step(tx: Any) -> Any:
        if not (strides := strides_read_by(tx)) or not _may_compute(tx):
            return original_step(tx)
        before, is_call = list(tx.stack), tx.instructions[tx.instruction_pointer].opname.startswith("CALL")
        if not (goes_on := original_step(tx)) or not tx.stack:
            return goes_on
        taken = before[len(tx.stack) - 1 :]
        if is_call and not any(getattr(each, "__dict__", {}).get("fn") is len for each in taken):
            taken += [item for each in taken for item in _items(each)]  # as `sum(x.stride())` takes them
        if any(id(each) in strides for each in taken) and id(tx.stack[-1]) not in strides and _is_number(tx.stack[-1]):
            note_computed()
        return goes_on

    return step


def _may_compute(tx: Any) -> bool:
    if tx.instruction_pointer is None or _checks_descriptor(tx):
        return False
    instruction = tx.instructions[tx.instruction_pointer]
    if instruction.opname == "BINARY_OP":
        return instruction.arg != _REMAINDER
    return instruction.opname.startswith(("CALL", "UNARY", "BINARY", "INPLACE")) and "MODULO" not in instruction.opname


def _items(variable: Any) -> list[Any]:
    items = getattr(variable, "__dict__", {}).get("items")
    return items if isinstance(items, list) else []


def _is_number(variable: Any) -> bool:
    try:
        return issubclass(kind := variable.python_type(), int | float) and kind is not bool
    except NotImplementedError:
        return False
