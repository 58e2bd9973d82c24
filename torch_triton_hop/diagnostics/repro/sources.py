"""Finds the source of a plain function or a lambda, such as a heuristic or a config's hook."""

import ast
import copy
import functools
import linecache
import types
from typing import Any

from .unpacking import compile_function


def source_of(function: types.FunctionType) -> str | None:
    """Its definition without decorators. None if no text, or more than one, compiles to its code."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    candidates = {_unparse(each) for each in _definitions(text).get(code.co_firstlineno, ())}
    matches = [each for each in candidates if _compiles_to(each, code)]
    return matches[0] if len(matches) == 1 else None


def names_in_source(source: str) -> tuple[set[str], set[str]]:
    """The variables and the attributes that it names."""
    nodes = list(ast.walk(ast.parse(source)))
    variables = {each.id for each in nodes if isinstance(each, ast.Name)}
    return variables, {each.attr for each in nodes if isinstance(each, ast.Attribute)}


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Any]]:
    """By their first line."""
    found: dict[int, list[Any]] = {}
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # a notebook's cell, or a file that is being edited
        return found
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _unparse(node: Any) -> str:
    bare = copy.copy(node)
    bare.decorator_list = []
    return f"{ast.unparse(bare)}\n"


def _compiles_to(source: str, code: types.CodeType) -> bool:
    try:
        return _outline(compile_function(source, code.co_freevars, "")) == _outline(code)
    except SyntaxError:  # an inner lambda that needs the scope around it
        return False


def _outline(code: types.CodeType) -> tuple[Any, ...]:
    """Not the instructions, which depend on the code around the function."""
    constants = [_outline(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_name, code.co_varnames, code.co_names, code.co_freevars, constants
