"""Checks that the Python state which a traced backward reads is still what it was at the forward."""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.function import BackwardCFunction

from ..compat.frames import never_compiled
from ..errors import UnsafeGradientError, explained

GLOBAL, ATTRIBUTE, ITEM = "global", "attribute", "item"
SIZE, CONTENTS = "size", "contents"  # of a container
STATE_REMEDY = "Keep it in a tensor that you change in place, or put `apply` under `torch.compiler.disable`."
_ABSENT = object()


class Check(Protocol):
    def check(self) -> None: ...


class _Value(NamedTuple):
    owner: Any
    kind: str
    key: Any
    line: str
    value: Any


class _StateCheck:
    def __init__(self, values: list[_Value]) -> None:
        self._values = values

    def check(self) -> None:
        for each in self._values:
            if self._differs(each.owner, each, len(self._values)):
                name = "a variable of its closure" if each.key == "cell_contents" else f"the {each.kind} `{each.key}`"
                name = f"a {type(each.owner).__name__}" if each.kind in (SIZE, CONTENTS) else name
                cause = f"The backward of an autograd.Function reads {name}, which has changed since the forward."
                raise UnsafeGradientError(explained(cause, STATE_REMEDY, each.line))

    def _differs(self, owner: Any, read: _Value, depth: int) -> bool:
        """An object may be replaced by one in which the backward would find the same."""
        if (now := _read(owner, read.kind, read.key)) is read.value:
            return False
        if _is_method_of(now, owner) and _is_method_of(read.value, read.owner):  # its reads of `self` are checked too
            return now.__func__ is not read.value.__func__
        if depth and (inner := [each for each in self._values if each.owner is read.value]):
            return type(now) is not type(read.value) or any(self._differs(now, each, depth - 1) for each in inner)
        return not _is_equal(now, read.value)


@never_compiled
def check_before_backward(
    outputs: Sequence[Any], written: Sequence[Any], owners: list[Any], reads: Sequence[Any]
) -> None:
    """Compiled code calls it after a graph. Each read has a kind, a key and the user's line, and one of the owners."""
    pairs = zip(owners, reads, strict=True)
    values = [_Value(owner, kind, key, line, _read(owner, kind, key)) for owner, (kind, key, line) in pairs]
    check_in_backward_of((*outputs, *written), _StateCheck(values))


def check_in_backward_of(results: Sequence[Any], state_check: Check) -> None:
    nodes: Any = {each.grad_fn for each in results if isinstance(each, torch.Tensor)} - {None}
    for node in nodes:
        # The garbage collector cannot see into a hook, and an owner may hold the output. It does see into a `ctx`.
        if keeper := _nearest_function(node):
            vars(keeper).setdefault("triton_hop_state_checks", []).append(state_check)
            add_check(node, state_check)


def add_check(node: Any, owner: Check) -> None:
    """Has `owner.check()` called before the node's backward, for as long as something else keeps the owner alive."""
    node.register_prehook(functools.partial(_check, weakref.ref(owner)))


def _nearest_function(node: Any) -> Any:
    """The compiled graph's node, or that of a Function in a graph that runs as it is. None if there is neither."""
    nodes, seen = [node], {node}
    for each in nodes:
        if isinstance(each, BackwardCFunction):
            return each
        nodes += (new := {before for before, _ in each.next_functions} - seen - {None})
        seen |= new
    return None


@never_compiled
def _check(owner: Callable[[], Check | None], gradients: Any) -> None:
    if not torch.compiler.is_compiling() and (alive := owner()) is not None:  # compiled autograd would trace it
        alive.check()


def patch_end_capture(original_end: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled autograd traces the checks away, but each of its runs is handed the hooks."""

    def end_capture(*args: Any, **kwargs: Any) -> Any:
        original_run, compiled = original_end(*args, **kwargs)

        def run(compiled: Any, inputs: Any, sizes: Any, scalars: Any, hooks: Any, *rest: Any) -> Any:
            for hook in hooks:
                if getattr(hook, "func", None) is _check:
                    hook(None)
            return original_run(compiled, inputs, sizes, scalars, hooks, *rest)

        return run, compiled

    return end_capture


def _read(owner: Any, kind: str, key: Any) -> Any:
    try:
        if kind in (GLOBAL, ATTRIBUTE):
            return getattr(sys.modules[owner] if kind == GLOBAL else owner, key)
        if kind == ITEM and isinstance(owner, set):
            return key in owner
        if kind == ITEM:
            return owner.get(key, _ABSENT) if isinstance(owner, Mapping) else owner[key]
        return len(owner) if kind == SIZE else list(owner.items() if isinstance(owner, Mapping) else owner)
    except (AttributeError, LookupError, ValueError):
        return _ABSENT


def _is_method_of(value: Any, owner: Any) -> bool:
    return isinstance(value, types.MethodType) and value.__self__ is owner


def _is_equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(RuntimeError, ValueError):  # containers of tensors cannot be compared
        return not isinstance(one, torch.Tensor) and type(one) is type(other) and bool(one == other)
    return False
