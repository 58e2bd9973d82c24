"""Joins the launches of a wrapper into batches, after Inductor has planned its memory.

What prepares a later launch, such as an allocation, moves above the batch. What is freed meanwhile moves below it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._inductor.codegen.wrapper import (
    AllocateLine,
    CommentLine,
    FreeIfNotReusedLine,
    FreeLine,
    NullLine,
    ReinterpretLine,
    ReuseLine,
)
from torch._inductor.utils import LineContext
from torch._inductor.virtualized import V

from ..compat.dynamo import in_compiled_autograd
from ..compat.workarounds.inductor import size_assertion_lines
from .codegen import BatchLine

# A new class of any operand has the whole batch packed again.
_MOST_LAUNCHES, _MOST_OPERANDS = 64, 128
_FREES = FreeIfNotReusedLine, FreeLine
_INERT = CommentLine, LineContext, NullLine, *size_assertion_lines()
_PREPARATIONS = AllocateLine, ReinterpretLine, ReuseLine


def patch_wrapper_passes(original_run_passes: Callable[..., None]) -> Callable[..., None]:
    def run_wrapper_ir_passes(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original_run_passes(wrapper, *args, **kwargs)
        if any(isinstance(line, BatchLine) for line in wrapper.lines):
            wrapper.lines[:] = list(_batched(wrapper))

    return run_wrapper_ir_passes


def _batched(wrapper: Any) -> Iterator[Any]:
    batch: BatchLine | None = None
    frees: list[Any] = []  # that follow the batch
    waiting: list[Any] = []  # the lines since its last launch
    for line in wrapper.lines:
        if not isinstance(line, BatchLine):
            waiting.append(line)
        elif batch is not None and _has_room(batch, line) and _can_move(wrapper, frees, waiting):
            yield from _move_up(wrapper, waiting, frees)
            batch.take_over(line)
            waiting = []
        else:
            yield from [*([batch] if batch else []), *frees, *waiting]
            batch, frees, waiting = line, [], []
    yield from [batch, *frees, *waiting]


def _has_room(batch: BatchLine, later: BatchLine) -> bool:
    fits = len(batch.members) < _MOST_LAUNCHES and len(batch.operands | later.operands) <= _MOST_OPERANDS
    return fits and batch.gpu == later.gpu


def _can_move(wrapper: Any, frees: Sequence[Any], lines: Sequence[Any]) -> bool:
    """No allocation passes a free, so the peak of memory stays as it is. In C++, reusing a buffer empties its name."""
    has_freed = any(map(_returns_memory, frees))
    for line in lines:
        if type(line) in _FREES:
            has_freed |= _returns_memory(line)
        elif type(line) in _PREPARATIONS:
            if V.graph.cpp_wrapper or (has_freed and type(line) is AllocateLine):
                return False
        elif type(line) not in _INERT and not (type(line) is str and _is_comment(wrapper, line)):
            return False
    return True


def _returns_memory(free: Any) -> bool:
    """The caller holds the inputs, but for those of a backward graph."""
    is_backward = V.graph.is_backward or in_compiled_autograd()
    if free.node.get_name() in V.graph.graph_inputs and not is_backward:
        return False
    return type(free) is not _DeleteNameLine and not getattr(free, "is_reused", False)


def _is_comment(wrapper: Any, line: str) -> bool:
    return line.startswith(wrapper.comment) and "\n" not in line


class _DeleteNameLine(FreeLine):
    """Deletes the name of a buffer that lives on under another."""


def _move_up(wrapper: Any, lines: Sequence[Any], frees: list[Any]) -> Iterator[Any]:
    """Yields the lines that go above the batch, and adds the others to `frees`."""
    for line in lines:
        if type(line) in _FREES:
            frees.append(line)
            continue
        if type(line) is ReuseLine and line.delete_old and line.node.get_name() not in V.graph.get_output_names():
            line.delete_old = False
            frees.append(_DeleteNameLine(wrapper, line.node))
        yield line
