"""Has an exported graph check the strides on which host code may have branched.

A stride that only goes to a launch needs no check: the launch gets a copy with the traced strides. A static stride is
a plain `int`, which cannot be followed, so the source of the function that asks for it tells which is the case.
"""

import ast
import enum
import functools
import linecache
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ...compat.private import is_fake
from ...ops.checks.assert_layout import assert_layout, layout_of, note_maybe_copied
from ...ops.hop import HAS_LAUNCHED
from ...runtime.kernel_search import frames_reach_kernel
from ...utils.user_code import is_users, runs_users_code

QUERIES: tuple[str, ...] = ("stride", "is_contiguous", "dim_order")
_CARRIERS = (ast.BinOp, ast.Subscript, ast.Starred, ast.Tuple, ast.List, ast.keyword, ast.IfExp)


class Use(enum.IntEnum):
    PASSED = 0  # to a launch or a descriptor
    RETURNED = 1
    DECIDES_COPY = 2  # as in `if x.stride(-1) != 1: x = x.contiguous()`
    TESTED = 3  # or may be


def note_query(tracer: Any, frame: types.FrameType, name: str, tensor: torch.Tensor, dim: Any) -> None:
    """For code that runs as plain Python while it is traced."""
    frames = list(traced_frames(frame))
    if is_fake(tensor) and may_launch(tracer, frames) and (use := _use_in((each, each.f_lineno) for each in frames)):
        _record(tensor, dim if name == "stride" else None, int(use), f"{frame.f_code.co_filename}:{frame.f_lineno}")


def patch_stride_query(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """For strict export, which traces Dynamo's graph again."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        is_query = name in QUERIES and torch.compiler.is_exporting() and is_users(tx.f_globals.get("__name__"))
        if is_query and may_launch(tx.output, [tx.output.root_tx]) and (use := _use_in(_inlined_frames(tx))):
            has_dim = name == "stride" and args and args[0].is_python_constant()
            dim = args[0].as_python_constant() if has_dim else None
            arguments = tensor.as_proxy(), dim, int(use), f"{tx.f_code.co_filename}:{tx.lineno}"
            tx.output.create_proxy("call_function", _record, arguments, {})
        return original_call(tensor, tx, name, args, kwargs)

    return call_method


@torch.fx.node.has_side_effect
def _record(tensor: torch.Tensor, dim: int | None, use: int, line: str) -> None:
    if (mode := get_proxy_mode()) is None or tensor.layout is not torch.strided or tensor.is_nested:
        return
    if use == Use.DECIDES_COPY:
        note_maybe_copied(mode.tracer, tensor, line)
    else:
        assert_layout(tensor, *layout_of(tensor, dim), line)


def may_launch(tracer: Any, frames: list[Any]) -> bool:
    """It goes by names, because the branch that launches may be one that the example does not take."""
    found, codes = vars(tracer).setdefault("triton_hop_may_launch", {}), frozenset(each.f_code for each in frames)
    if HAS_LAUNCHED in vars(tracer):
        return True
    if codes not in found:
        found[codes] = frames_reach_kernel([(each.f_code, each.f_globals, each.f_locals) for each in frames])
    return found[codes]


def traced_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None and frame.f_code is not torch.fx.Tracer.trace.__code__:
        if runs_users_code(frame):
            yield frame
        frame = frame.f_back


def _inlined_frames(tx: Any) -> Iterator[tuple[Any, int]]:
    while tx is not None:
        yield tx, tx.lineno
        tx = tx.parent


def _use_in(stack: Iterable[tuple[Any, int]]) -> Use:
    """What becomes of the answer to a query. `stack` has the frames and their lines, innermost first."""
    names, found = QUERIES, set()
    for frame, line in stack:
        source = _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        uses = {use for call in source.calls_at(line, names) for use in source.uses_of(call)}
        found |= uses - {Use.RETURNED}
        if Use.RETURNED not in uses:
            return max(found) if uses else Use.TESTED
        names = (frame.f_code.co_name,)
    return Use.TESTED


class _Source:
    def __init__(self, text: str) -> None:
        nodes = list(ast.walk(ast.parse(text)))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._calls = [node for node in nodes if isinstance(node, ast.Call)]

    def calls_at(self, line: int, names: Sequence[str]) -> list[ast.Call]:
        calls = (each for each in self._calls if each.lineno <= line <= (each.end_lineno or line))
        return [each for each in calls if _name_of(each.func) in names]

    def uses_of(self, value: ast.AST) -> set[Use]:
        uses, seen, pending = set(), {value}, [value]
        for each in pending:
            if isinstance(found := self._follow(each), Use):
                uses.add(found)
            else:
                pending += set(found) - seen
                seen.update(found)
        return uses or {Use.PASSED}

    def _follow(self, value: ast.AST) -> Use | list[ast.AST]:
        """Its use, or the expressions that take it on."""
        match parent := self._parents[value]:
            case ast.Call(func=function) if (
                isinstance(function, ast.Subscript) or _name_of(function) == "TensorDescriptor"
            ):
                return Use.PASSED
            case ast.Return():
                return Use.RETURNED
            case ast.Assign():
                return self._reads_after(parent)
            case ast.Subscript(slice=tested) | ast.IfExp(test=tested) if tested is value:
                pass
            case _ if isinstance(parent, _CARRIERS):
                return [parent]
        return Use.DECIDES_COPY if self._decides_copy(value) else Use.TESTED

    def _reads_after(self, assignment: ast.Assign) -> Use | list[ast.AST]:
        targets = [each for target in assignment.targets for each in ast.walk(target)]
        scope = next(each for each in self._ancestors(assignment) if isinstance(each, ast.FunctionDef | ast.Module))
        nodes, names = list(ast.walk(scope)), {each.id for each in targets if isinstance(each, ast.Name)}
        is_stored = any(isinstance(each, ast.Attribute | ast.Subscript) for each in targets)
        if is_stored or any(isinstance(each, ast.Global | ast.Nonlocal) for each in nodes):
            return Use.TESTED
        return [
            each for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load) and each.id in names
        ]

    def _decides_copy(self, value: ast.AST) -> bool:
        owner = value.func.value if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) else None
        tensor = "" if owner is None else ast.unparse(owner)
        conditions = (ast.Compare, ast.BoolOp, ast.UnaryOp)
        match next(each for each in self._ancestors(value) if not isinstance(each, conditions)):
            case ast.If(body=[statement], orelse=[]):
                return ast.unparse(statement) == f"{tensor} = {tensor}.contiguous()"
            case ast.IfExp(body=first, orelse=second):
                return {ast.unparse(first), ast.unparse(second)} == {tensor, f"{tensor}.contiguous()"}
        return False

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


_parsed = functools.lru_cache(16)(_Source)


def _name_of(function: ast.expr) -> str | None:
    return getattr(function, "attr", getattr(function, "id", None))
