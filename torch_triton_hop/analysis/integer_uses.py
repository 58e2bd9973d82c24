"""Which integer arguments a kernel's source may inspect: their width, or whether Triton made them a constant.

A kernel that inspects none has the same accesses for every mix of widths, and at most those if an integer is 1.
That holds even if it passes a type to a cast, since no branch is then taken or dropped because of the type.
"""

import ast
import collections
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import triton.language as tl

from ..compat.triton_language import compilable
from ..description.parameters import leaves
from ..description.source_hash import SourceHash, source_nodes, visible_names

Names = frozenset[str]  # of the kernel's parameters
_NONE: Names = frozenset()

# Attributes of a value that tell its type or its class, and functions that can tell those of their arguments.
_TELLING_ATTRIBUTES = {"dtype", "type", "handle", "value", "__class__"}
_TELLING_FUNCTIONS = {"isinstance", "hasattr", "getattr", "type", "constexpr", "str", "repr", "is_constexpr"}

# The type of the result comes from a pointer, whatever integers were added to that.
_LOADS = {"load", "load_tensor_descriptor", "make_block_ptr", "make_tensor_descriptor"}
_TAKE_A_TYPE = {"to", "cast", "zeros", "full", "dot", "sum", "cumsum"}


def inspected_parameters(kernel: Any, constants: Iterable[Any], integers: Names) -> Names:
    """Those of the parameters `integers` that the kernel or a helper may inspect. Constants may hold helpers too."""
    survey = SourceHash(kernel, *constants)
    own_names = frozenset(each.__name__ for each in survey.functions)
    inspected = _NONE
    for function in survey.functions:
        nodes = source_nodes(function)
        parameters = {each.arg for each in nodes if isinstance(each, ast.arg)}
        if function is compilable(kernel):
            given = {name: integers & {name} for name in parameters}
        else:  # calls are not followed, so a helper may have been given any of them
            given = dict.fromkeys(parameters, integers)
        inspected |= _Function(nodes, given, own_names).inspected() if nodes else integers
    return inspected


def compared_integers(kernel: Any, arguments: Mapping[str, Any]) -> set[int]:
    """The integers with which the source of the kernel or a helper compares something. It may branch at those.

    In the test of an `if`, those that a global, a default or one of the kernel's constant `arguments` holds count too.
    """
    found = []
    defaults = {each.name: each.default for each in compilable(kernel).params if each.has_default}
    for function in SourceHash(kernel).functions:
        nodes = source_nodes(function)
        known = {**visible_names(getattr(function, "fn", function)), **defaults, **arguments}
        sides = (each for node in nodes if isinstance(node, ast.Compare) for each in (node.left, *node.comparators))
        tested = (each for node in nodes if isinstance(node, ast.If | ast.IfExp) for each in ast.walk(node.test))
        found += [_value_of(each, {}) for each in sides] + [_value_of(each, known) for each in tested]
    return {value for _, value in leaves("", tuple(found)) if type(value) is int}


def _value_of(node: ast.AST, known: Mapping[str, Any]) -> Any:
    """Of a literal or a dotted name, or None."""
    value = None
    match node:
        case ast.Constant():
            value = node.value
        case ast.Name(id=name):
            value = known.get(name)
        case ast.Attribute(value=owner, attr=name):
            value = inspect.getattr_static(_value_of(owner, known), name, None)
    return value.value if isinstance(value, tl.constexpr) else value


class _Function:
    """Ignores the order of statements."""

    def __init__(self, nodes: list[ast.AST], given: dict[str, Names], own_names: Names) -> None:
        self._nodes, self._own_names = nodes, own_names
        self._variables: dict[str, Names] = collections.defaultdict(frozenset, given)
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def inspected(self) -> Names:
        questions = [(node, subject) for node in self._nodes for subject in _subjects(node)]
        decisive = [subject for node, subject in questions if not self._is_harmless(node)]
        if decisive:
            self._propagate()
        return _NONE.union(*map(self._typed_by, decisive))

    def _is_harmless(self, question: ast.AST) -> bool:
        return _is_pointee_type(self._parents[question]) or self._only_types_a_tensor(question)

    def _only_types_a_tensor(self, node: ast.AST, through_variable: bool = True) -> bool:
        """Whether the value goes nowhere but into casts and the like, directly or through one variable."""
        parent = self._parents[node]
        match self._parents[parent] if isinstance(parent, ast.keyword) else parent:
            case ast.Call(func=callee):
                return node is not callee and self._builtin_name(callee) in _TAKE_A_TYPE
            case ast.Attribute(attr="element_ty" | "scalar"):
                return self._only_types_a_tensor(parent, through_variable)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if through_variable:
                uses = (each for each in self._nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load))
                return all(self._only_types_a_tensor(use, False) for use in uses if use.id == name)
        return False

    def _propagate(self) -> None:
        flows = [(name, value) for node in self._nodes for target, value in _bindings(node) for name in _names(target)]
        before = None
        while self._variables != before:
            before = dict(self._variables)
            for name, value in flows:
                self._variables[name] |= self._typed_by(value)

    def _typed_by(self, node: ast.AST) -> Names:
        """The integers that the expression's type may depend on. For an expression that is a type: its value."""
        parts = ast.iter_child_nodes(node)
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, _NONE)
            case ast.Attribute() if _is_pointee_type(node):
                return _NONE
            case ast.Call(func=callee) if self._builtin_name(callee) in _LOADS:
                return _NONE
            case ast.Call(func=ast.Attribute(attr="to") as callee) if self._builtin_name(callee):
                parts = iter([*node.args, *node.keywords])
        return _NONE.union(*map(self._typed_by, parts))

    def _builtin_name(self, callee: ast.AST) -> str | None:
        """The name of a called function or method, unless the user has one of that name."""
        name = callee.attr if isinstance(callee, ast.Attribute) else None
        return None if name in self._own_names else name


def _is_pointee_type(node: ast.AST) -> bool:
    """`pointer.dtype.element_ty`. With `type` for `dtype`, it would also be the element type of a block of integers."""
    return isinstance(node, ast.Attribute) and node.attr == "element_ty" and getattr(node.value, "attr", "") == "dtype"


def _subjects(node: ast.AST) -> list[ast.expr]:
    """The expressions whose type or class the node asks for."""
    match node:
        case ast.Attribute(value=owner, attr=name) if name in _TELLING_ATTRIBUTES:
            return [owner]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _TELLING_FUNCTIONS:
            return node.args
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[other]):
            return [] if isinstance(other, ast.Constant) and other.value is None else [node.left, other]
    return []


def _bindings(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each target that the node stores a value in, with that value."""
    match node:
        case ast.Assign():
            yield from ((target, node.value) for target in node.targets)
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value is not None:
            yield node.target, node.value
        case ast.For() | ast.comprehension():
            yield node.target, node.iter
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append" | "extend" | "insert"))):
            yield owner, node.value


def _names(target: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
