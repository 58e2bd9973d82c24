"""Rewrites a jitted function into Python that has the semantics of Triton's compiler.

Triton's own rewriter loses closures, writes into the user's globals, and leaves `and`, `or`, `not` and loop
counters with Python's meaning, which gives wrong numbers and no error.
"""

import ast
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice as libdevice_stubs
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter

from ...compat.triton_language import compilable
from ...description.source_hash import visible_names


class FunctionRewriter:
    """Rewrites and calls the jitted functions of one launch, with their globals as they are at that launch."""

    def __init__(self) -> None:
        self._prepared: dict[Any, Callable[..., Any]] = {}
        self.files: set[str] = set()  # of the user's code

    def call(self, jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
        if jitted.fn not in self._prepared:
            self._prepared[jitted.fn] = self._prepare(compilable(jitted))
        return self._prepared[jitted.fn](*args, **kwargs)

    def _prepare(self, jitted: Any) -> Callable[..., Any]:
        original = jitted.fn
        definition = next(line for line, text in enumerate(jitted.raw_src) if text.lstrip().startswith("def "))
        code = _rewrite(jitted.src, original.__code__.co_filename, jitted.starting_line_number + definition)
        names = {name: _as_patched(value) for name, value in visible_names(original).items()}
        function = types.FunctionType(code, {**vars(interpreter), **_HELPERS, **names}, None, original.__defaults__)
        function.__kwdefaults__ = original.__kwdefaults__
        if not jitted.__module__.startswith("triton."):
            self.files.add(code.co_filename)
        return function


def scalar(value: Any, dtype: tl.dtype) -> tl.tensor:
    if dtype.is_floating():
        semantic = interpreter.interpreter_semantic
        return semantic.cast(semantic.full([], value, tl.float64), dtype)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _as_patched(value: Any) -> Any:
    """The interpreter patches modules, which `from triton.language import load` bypasses."""
    if isinstance(value, types.FunctionType | type) and value.__module__ in (tl.core.__name__, tl.math.__name__):
        return getattr(tl, value.__name__, value)
    return value


@functools.lru_cache(maxsize=1024)
def _rewrite(source: str, file: str, line: int) -> types.CodeType:
    tree = _TritonSemantics().visit(interpreter.ASTTransformer().visit(_ResolvedCalls().visit(ast.parse(source))))
    ast.increment_lineno(ast.fix_missing_locations(tree), line - 1)
    name = tree.body[0].name
    codes = compile(tree, file, "exec").co_consts
    return next(code for code in codes if isinstance(code, types.CodeType) and code.co_name == name)


class _ResolvedCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not _is_range(node):
            node.func = _call(_resolve, node.func, node.func)
        return node


class _TritonSemantics(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        terms = [ast.Lambda(nothing, value) for value in node.values]
        return _call(_logical, node, ast.Constant(isinstance(node.op, ast.Or)), *terms)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(_logical_not, node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        return _call(_value, node, node.value) if node.attr == "value" and isinstance(node.ctx, ast.Load) else node

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and _is_range(node.iter):
            node.iter = _call(_run_time_range, node.iter, *node.iter.args, keywords=node.iter.keywords)
        return node


def _is_range(call: ast.Call) -> bool:
    return ast.unparse(call.func).rpartition(".")[2] == "range"


def _call(helper: Any, at: ast.expr, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(f"_hop{helper.__name__}", ast.Load()), list(args), keywords or []), at)


def _resolve(callee: Any) -> Any:
    """What the compiler would call. The interpreter knows only the builtins of `triton.language` itself."""
    function = callee.value if isinstance(callee, tl.constexpr) else callee
    if not isinstance(function, types.FunctionType):
        return callee
    if function.__module__ == libdevice_stubs.__name__:
        function = getattr(libdevice, function.__name__)
    is_builtin = tl.core.is_builtin(function)
    return functools.partial(function, _semantic=interpreter.interpreter_semantic) if is_builtin else function


def _logical(is_or: bool, *terms: Callable[[], Any]) -> Any:
    """Compile-time terms short-circuit; tensors combine element by element."""
    tensors, value = [], None
    for term in terms:
        value = term()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    if not tensors:
        return value
    return functools.reduce(lambda left, right: left.logical_or(right) if is_or else left.logical_and(right), tensors)


def _logical_not(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _value(constant: Any) -> Any:
    """The compiler wraps each constant argument in a `constexpr`, and the interpreter does not."""
    return getattr(constant, "value", constant)


def _run_time_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[tl.tensor]:
    """A `range` whose counter is a tensor, which wraps around and rounds `//` and `%` towards zero."""
    semantic = interpreter.interpreter_semantic
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [semantic.to_tensor(bound) for bound in (start, stop, 1 if step is None else step)]
    dtype = functools.reduce(semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    return (scalar(index, dtype) for index in range(*map(operator.index, bounds)))


_HELPERS = {f"_hop{each.__name__}": each for each in (_logical, _logical_not, _resolve, _run_time_range, _value)}
