"""The most that a kernel can write, wait on, signal or index whatever its constexprs are, read from its source.

TTIR is exact, but for one config only, and making it for a hundred takes seconds. Once it has shown every effect that
the source allows, the other configs can add none. This follows only the plainest code, and gives up on all else.
"""

import ast
import builtins
import collections
from collections.abc import Mapping
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITFunction

from ..compat.triton_language import compilable
from ..description.parameters import Descriptor, Operand, Pointer, Scalar, parameter_name
from ..description.source_hash import is_tritons, visible_names
from .op_effects import Access

Roots = frozenset[str]  # the tensor parameters whose address, or pointer type, a value may hold
_NONE: Roots = frozenset()
_LOADED: Roots = frozenset({"<loaded>"})  # among the roots of a value that may be computed from a loaded one

# Triton's builtins and methods, by name. Any other must not be given an address.
_READS = {"load", "load_tensor_descriptor"}
_WRITES = {"store", "store_tensor_descriptor", "scatter"}  # and atomic_*
_SUMS = {"atomic_add", "atomic_max", "atomic_min", "atomic_and", "atomic_or", "atomic_xor"}
_PASSES_ON = {
    *("advance", "make_block_ptr", "make_tensor_descriptor", "multiple_of", "max_contiguous", "max_constancy"),
    *("where", "broadcast_to", "expand_dims", "reshape", "trans", "permute"),
}
_REFUSED = {
    *("device_print", "print", "pointer_type", "getattr", "setattr", "append"),
    *("inline_asm", "inline_asm_elementwise", "extern_elementwise"),
}
_PLAIN_ATTRIBUTES = {"shape", "block_shape", "numel"}
# The position and keyword of an argument that only selects or limits the others, and is no part of the result.
_DECIDING = {"where": (0, "condition"), "make_block_ptr": (1, "shape"), "make_tensor_descriptor": (1, "shape")}


class _TooIntricate(Exception):
    pass


def possible_effects(kernel: Any, operands: Mapping[str, Operand]) -> set[tuple[Access, str]] | None:
    """The operands that the kernel's source may write, wait on, signal or index, under any constexprs.

    None if the source is too intricate to tell, or does not show that the kernel neither prints nor uses or stores
    unknown addresses.
    """
    tensors = {name: operand for name, operand in operands.items() if not isinstance(operand, Scalar)}
    pointers = {parameter_name(name) for name, operand in tensors.items() if not isinstance(operand, Descriptor)}
    integers = {parameter_name(name) for name, operand in tensors.items() if not _points_to_floats(operand)}
    flows = _Flows(frozenset(pointers), frozenset(integers))
    try:
        flows.solve(compilable(kernel), {name: frozenset([name]) for name in map(parameter_name, tensors)})
    except _TooIntricate:
        return None
    return {
        (access, name) for access, roots in flows.effects.items() for name in tensors if parameter_name(name) in roots
    }


def _points_to_floats(operand: Operand) -> bool:
    return isinstance(operand, Pointer) and "float" in operand.dtype


class _Flows:
    """A fixpoint that ignores the order of statements, and which call a helper's argument came from."""

    def __init__(self, pointers: Roots, integers: Roots) -> None:
        self.pointers, self.integers = pointers, integers
        self.effects: dict[Access, set[str]] = collections.defaultdict(set)
        self.has_unknown_address = False
        self._bodies: dict[int, _Body] = {}  # by id, since hashing a jitted function walks all that it refers to

    def solve(self, kernel: JITFunction, parameters: Mapping[str, Roots]) -> None:
        self.variables_of(kernel).update(parameters)
        before = None
        while (now := [dict(body.variables) for body in self._bodies.values()]) != before:
            before, self.has_unknown_address = now, False
            for body in list(self._bodies.values()):
                body.run(body.statements)
        if self.has_unknown_address:
            raise _TooIntricate

    def variables_of(self, function: JITFunction) -> dict[str, Roots]:
        if id(function) not in self._bodies:
            self._bodies[id(function)] = _Body(self, function)
        return self._bodies[id(function)].variables


class _Body:
    def __init__(self, flows: _Flows, function: JITFunction) -> None:
        self._flows, self.statements = flows, function.parse().body[0].body
        self.variables: dict[str, Roots] = collections.defaultdict(frozenset)  # "return" is one too
        lines = (each for statement in self.statements for each in ast.walk(statement))
        self._discarded = {each.value for each in lines if isinstance(each, ast.Expr)}
        self._locals = set(function.fn.__code__.co_varnames + function.fn.__code__.co_cellvars)
        self._outside = {**vars(builtins), **visible_names(function.fn)}

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    self._assign(targets, self._value(value))
                case (
                    ast.AugAssign(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._assign([target], self._value(value))
                case ast.For(target=target, iter=value):
                    self._assign([target], self._value(value))
                case ast.Return(value=value):
                    self.variables["return"] |= self._value(value)
                case ast.Expr(value=value) | ast.If(test=value) | ast.While(test=value) | ast.Assert(test=value):
                    self._value(value)
                case ast.Pass():
                    pass
                case _:
                    raise _TooIntricate
            self.run([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])

    def _assign(self, targets: list[ast.expr], roots: Roots) -> None:
        for target in targets:
            if isinstance(target, ast.Tuple):
                self._assign(target.elts, roots)
            elif isinstance(target, ast.Name):
                self.variables[target.id] |= roots
            else:
                raise _TooIntricate

    def _value(self, node: ast.AST | None) -> Roots:
        match node:
            case None:
                return _NONE
            case ast.Name() | ast.Attribute() if self._is_outside(node):
                if isinstance(_unwrapped(self._outer_value(node)), JITFunction | tl.pointer_type):
                    raise _TooIntricate
                return _NONE
            case ast.Name(id=name):
                return self.variables[name]
            case ast.Attribute(value=ast.Attribute(value=owner, attr="dtype"), attr="element_ty"):
                self._value(owner)  # for its effects
                return _NONE
            case ast.Attribute(value=owner, attr="dtype"):
                return self._value(owner) & self._flows.pointers
            case ast.Attribute(value=owner, attr=name):
                roots = self._value(owner)
                return _NONE if name in _PLAIN_ATTRIBUTES else roots
            case ast.Call():
                return self._call(node)
            case ast.Lambda() | ast.ListComp() | ast.GeneratorExp() | ast.NamedExpr() | ast.Starred():
                raise _TooIntricate
        roots = _NONE.union(*map(self._value, ast.iter_child_nodes(node)))
        return roots & _LOADED if isinstance(node, ast.Compare) else roots

    def _call(self, call: ast.Call) -> Roots:
        args, kwargs = [*map(self._value, call.args)], {each.arg: self._value(each.value) for each in call.keywords}
        if self._is_outside(call.func):
            callee = _unwrapped(self._outer_value(call.func))
            if isinstance(callee, JITFunction):
                return self._call_helper(callee, args, kwargs)
            module = getattr(callee, "__module__", None)
            if not (isinstance(callee, ConstexprFunction) or is_tritons(module) or module == "builtins"):
                raise _TooIntricate
            return self._call_builtin(call, callee.__name__, args, kwargs) | _read_from_the_chip(callee)
        if isinstance(call.func, ast.Attribute) and _is_tritons_method(call.func.attr):
            return self._call_builtin(call, call.func.attr, [self._value(call.func.value), *args], kwargs)
        raise _TooIntricate

    def _call_helper(self, helper: JITFunction, args: list[Roots], kwargs: Mapping[Any, Roots]) -> Roots:
        given = _NONE.union(*args, *kwargs.values())
        if is_tritons(helper.fn.__module__) and given <= _LOADED:
            return given | _read_from_the_chip(helper.fn)
        if len(args) > len(helper.arg_names) or not kwargs.keys() <= set(helper.arg_names):
            raise _TooIntricate
        variables = self._flows.variables_of(helper)
        for name, roots in (*zip(helper.arg_names, args, strict=False), *kwargs.items()):
            variables[name] |= roots
        return variables["return"]

    def _call_builtin(self, call: ast.Call, name: str, args: list[Roots], kwargs: Mapping[Any, Roots]) -> Roots:
        address = args[0] - _LOADED if args else _NONE
        others = _NONE.union(*args[1:], *kwargs.values()) - _LOADED
        writes = name in _WRITES or name.startswith("atomic_")
        if name in _PASSES_ON:
            return address | others | _loaded_part(call, name, args, kwargs)
        if name in _REFUSED or others or (address and not writes and name not in _READS):
            raise _TooIntricate
        if not (writes or name in _READS):
            return _loaded_part(call, name, args, kwargs)
        self._flows.has_unknown_address |= not address
        if writes:
            self._flows.effects[Access.WRITE] |= address
        flags = address & self._flows.pointers
        if self._may_be_indexed(call, name, args, kwargs):
            self._flows.effects[Access.INDEX] |= flags
        if name == "load" and _may_be_volatile(call, len(args)):
            self._flows.effects[Access.WAIT] |= flags
        if name.startswith("atomic_") and not self._is_plain_sum(call, name, args):
            self._flows.effects[Access.WAIT] |= flags
            self._flows.effects[Access.SIGNAL] |= flags
        return _LOADED

    def _may_be_indexed(self, call: ast.Call, name: str, args: list[Roots], kwargs: Mapping[Any, Roots]) -> bool:
        """Whether a loaded value is in the address, or in the offsets that follow what may be a descriptor."""
        if name == "scatter":
            return bool(_loaded_part(call, name, args, kwargs))
        has_offsets = name.endswith("_tensor_descriptor") or not self._is_outside(call.func)
        return kwargs.get("offsets", _NONE).union(*args[: 2 if has_offsets else 1]) >= _LOADED

    def _is_plain_sum(self, call: ast.Call, name: str, args: list[Roots]) -> bool:
        """Whether the source shows that an atomic neither waits nor signals, by the rule in `memory_order.py`."""
        if call not in self._discarded or not 0 < len(args) <= 3 or name not in _SUMS:
            return False
        semantics = _literal(call, "sem", "acq_rel")
        is_local = _literal(call, "scope", "gpu") in ("gpu", "cta")
        return semantics == "relaxed" or (semantics == "acq_rel" and is_local and not args[0] & self._flows.integers)

    def _is_outside(self, node: ast.AST) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._locals

    def _outer_value(self, node: Any) -> Any:
        try:
            if isinstance(node, ast.Name):
                return self._outside[node.id]
            return getattr(self._outer_value(node.value), node.attr)
        except (AttributeError, KeyError):
            raise _TooIntricate from None


def _loaded_part(call: ast.Call, name: str, args: list[Roots], kwargs: Mapping[Any, Roots]) -> Roots:
    """`_LOADED` if a builtin computes its result from a loaded argument."""
    deciding = _end_of_range(call) if name == "range" else _DECIDING.get(name, ())
    return _LOADED & _NONE.union(*(roots for key, roots in (*enumerate(args), *kwargs.items()) if key not in deciding))


def _end_of_range(call: ast.Call) -> tuple[int, ...]:
    """Its position, unless the loop may count down: Triton then computes the counter from the end too."""
    steps = [*call.args[2:3], *(each.value for each in call.keywords if each.arg == "step")]
    if not all(isinstance(step, ast.Constant) for step in steps):  # a negative literal is no ast.Constant
        return ()
    return (1,) if len(call.args) > 1 or _literal(call, "arg2", False) is not False else (0,)


def _read_from_the_chip(function: Any) -> Roots:
    """`_LOADED` for what may hide impure assembly, such as `globaltimer`, or gives Gluon's shared memory."""
    is_extra = ".extra." in (getattr(function, "__module__", None) or "")
    return _LOADED if is_extra or function.__name__.startswith("allocate_") else _NONE


def _may_be_volatile(load: ast.Call, positional: int) -> bool:
    is_cached = _literal(load, "cache_modifier", "") not in (".cv", None)
    return positional > 3 or _literal(load, "volatile", False) is not False or not is_cached


def _literal(call: ast.Call, keyword: str, default: Any) -> Any:
    """The value of a keyword argument, or None if it is not written out."""
    for each in call.keywords:
        if each.arg in (keyword, None):
            return each.value.value if isinstance(each.value, ast.Constant) else None
    return default


def _unwrapped(value: Any) -> Any:
    return compilable(value.value if isinstance(value, tl.constexpr) else value)


def _is_tritons_method(name: str) -> bool:
    return any(hasattr(owner, name) for owner in (tl.tensor, tl.tensor_descriptor, tl.dtype))
