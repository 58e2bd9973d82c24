"""Lets a float that changes from call to call reach a launch without a compilation for each value.

Dynamo passes such a float as a tensor and calls `.item()`. AOTAutograd then turns arithmetic on it back into tensor
arithmetic, and fixes its value if anything else uses it. So a launch gets an `.item()` of its own, with a symbol that
has no value to be fixed to.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from ..compat.private import SymT, TensorifyScalarRestartAnalysis, TensorifyState, symbol_is_type
from ..utils.patching import replace
from .arithmetic import compute
from .checks.assertions import raise_if
from .hop import LaunchOperator


@torch.library.custom_op("triton_hop::float_in", mutates_args=(), schema="(Tensor holder) -> Scalar")
def _float_in(holder: torch.Tensor) -> float:
    """Like `.item()`, but with a new symbol: for `.item()` a fake tensor remembers the one that has a value."""
    return holder.item()


_float_in.register_fake(lambda holder: holder.fake_mode.shape_env.create_unbacked_symfloat())
float_in = torch.ops.triton_hop.float_in.default


@torch.library.custom_op("triton_hop::int_in", mutates_args=(), schema="(Tensor holder) -> SymInt")
def _int_in(holder: torch.Tensor) -> int:
    """Like `.item()`, but also where the graph may break. For a random number, or an address."""
    return int(holder.item())


_int_in.register_fake(lambda holder: holder.fake_mode.shape_env.create_unbacked_symint())
int_in = torch.ops.triton_hop.int_in.default


def patch_tensorify(original_pass: Callable[..., None]) -> Callable[..., None]:
    def tensorify_python_scalars(module: GraphModule, shape_env: Any, *args: Any, **kwargs: Any) -> None:
        symbols: set[sympy.Symbol] = getattr(shape_env, "triton_hop_floats", set())
        if not symbols or torch._inductor.config.triton.cudagraphs:  # a CUDA graph would replay the first value
            return original_pass(module, shape_env, *args, **kwargs)
        users = (
            node
            for node in module.graph.nodes
            if isinstance(node.target, LaunchOperator) or node.target in (raise_if, compute)
        )
        for launch in list(users):
            for operand in launch.all_input_nodes:
                launch.replace_input_with(operand, _without_value(operand, launch, shape_env))
        names, is_fixed = set(map(str, symbols)), TensorifyState.should_specialize
        with replace(TensorifyState, "should_specialize", lambda name: name in names or is_fixed(name)):
            original_pass(module, shape_env, *args, **kwargs)  # takes them for dealt with
        _restart_if_fixed(symbols, shape_env)

    return tensorify_python_scalars


def note_floats(number: Any) -> None:
    """Records the float symbols in a number that one of our ops or guards takes, so that they stay symbolic."""
    vars(number.node.shape_env).setdefault("triton_hop_floats", set()).update(_float_symbols(number))


def floats_from_tensors(value: Any) -> set[sympy.Symbol]:
    """The symbols in a number that stand for the `.item()` of a floating-point tensor."""
    return _float_symbols(value, SymT.UNBACKED_FLOAT)


def _float_symbols(value: Any, kind: SymT = SymT.FLOAT) -> set[sympy.Symbol]:
    if not isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool):
        return set()
    return {symbol for symbol in value.node.expr.free_symbols if symbol_is_type(symbol, kind)}


def _without_value(node: Node, launch: Node, shape_env: Any) -> Node:
    """`node`, computed once more from symbols that have no value."""
    if not _float_symbols(node.meta.get("val")) or node.op != "call_function":
        return node
    with node.graph.inserting_before(launch):
        copy = node.graph.node_copy(node, lambda operand: _without_value(operand, launch, shape_env))
    if copy.meta.pop("partitioner_tag", None) and "partitioner_tag" in launch.meta:  # it may be in the backward
        copy.meta["partitioner_tag"] = launch.meta["partitioner_tag"]
    if node.target is torch.ops.aten._local_scalar_dense.default:
        copy.target = float_in
        with shape_env.ignore_fresh_unbacked_symbols():
            value = shape_env.create_unbacked_symfloat()
        copy.meta.update(val=value, unbacked_bindings={value.node.expr: ()})
    else:
        copy.meta["val"] = node.target(*torch.fx.map_arg(copy.args, lambda operand: operand.meta["val"]))
    return copy


def _restart_if_fixed(symbols: set[sympy.Symbol], shape_env: Any) -> None:
    """Restarts Dynamo with a constant for each float whose value some other op has needed after all.

    PyTorch's caches would not know of that dependence.
    """
    equalities = (guard.expr for guard in shape_env.guards if isinstance(guard.expr, sympy.Eq))
    fixed = symbols & {*shape_env.replacements, *(symbol for each in equalities for symbol in each.free_symbols)}
    if names := [name for name in map(str, fixed) if not TensorifyState.should_specialize(name)]:
        for name in names:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis
