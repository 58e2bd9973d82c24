"""Where the graph may not break, a backward that needs data or `random` becomes one op, which runs its Python code."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...compat.dynamo import Handler, break_graph, get_attribute, get_items, may_break_graph
from ...compat.workarounds.autograd_function import fake_of
from ...errors import UnsafeGradientError, explained
from ...ops.eager_backward import Backward, Gradient, eager_backward
from ...ops.hints import hint_of
from ...utils.patching import replace
from ...utils.user_code import cite
from ..dynamo.restart import call_location, restart
from ..dynamo.scope import runs_once
from ..guards.saved import will_be_saved
from .backward_state import note_reads, note_saved
from .context import ContextOperands

# There is no one type of error for code that needs the values in a tensor. The last two phrases are the plugin's.
_NEEDS_DATA = re.compile(
    r"data.dependent|dynamic shape operator|\b(tolist|numpy|item)\(\)|contents of a tensor|`random\b", re.IGNORECASE
)


def patch_function_call(original_call: Handler) -> Handler:
    def call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if may_break_graph(tx) or not runs_once(tx) or kwargs or will_be_saved(tx.output):
            return original_call(variable, tx, args, kwargs)
        saved: list[Any] = []
        with replace(variable, "trace_backward_graph", _tracing_or_calling(variable, args, saved)):
            result = original_call(variable, tx, args, kwargs)
        # Only now does a saved result have the fake tensor that the caller's ops change.
        if saved:
            note_saved(tx, saved, call_location(tx), _line_of(variable.bwd_fn))
        return result

    return call_function


def _tracing_or_calling(variable: Any, args: Sequence[Any], saved: list[Any]) -> Callable[..., Any]:
    """Adds to `saved` the saved tensors of a backward that is called."""
    original_trace, function = variable.trace_backward_graph, variable.bwd_fn

    def trace_backward_graph(tx: Any, ctx: Any, tracer: Any, result: Any, *rest: Any) -> Any:
        in_eager = vars(tx.speculation_log).setdefault("triton_hop_eager_backwards", set())  # it outlives a restart
        if function in in_eager:
            with replace(tx, "inline_user_function_return", _calling(tx, function, ctx, args, result, saved)):
                return original_trace(tx, ctx, tracer, result, *rest)
        draws = len(tx.output.random_calls)
        try:
            with replace(tx.output, "triton_hop_in_backward", True):
                return original_trace(tx, ctx, tracer, result, *rest)
        except (Unsupported, UserError, GuardOnDataDependentSymNode) as error:
            if not _NEEDS_DATA.search(str(error)) and len(tx.output.random_calls) == draws:
                raise
        in_eager.add(function)
        restart(tx, "a backward depends on data")

    return trace_backward_graph


def _calling(
    tx: Any, function: Any, ctx: Any, args: Sequence[Any], result: VariableTracker, saved: list[Any]
) -> Handler:
    """What takes the place of inlining the backward."""
    location, line, absent = call_location(tx), _line_of(function), _always_none(function)
    needed = [position for position, each in enumerate(args) if each.is_tensor() and fake_of(each).requires_grad]
    outgoing = [_gradient_of(fake_of(args[each]), each) for each in needed if each not in absent]

    def add_op(gradients: Sequence[Any]) -> VariableTracker:
        operands = ContextOperands(tx, args, result)
        builders = operands.add_context(ctx), operands.add(TupleVariable(list(gradients)))
        saved.extend(each for each in get_items(tx, get_attribute(tx, ctx, "saved_tensors")) if each.is_tensor())
        note_reads(tx, dict.fromkeys(operands.reads, line), location)
        key = Backward(function, line, *builders, outgoing, [each for each in needed if each in absent]).register()
        sizes = [size.as_proxy() for each in outgoing for size in _sizes(tx, args[each.position])]
        node = tx.output.create_proxy("call_function", eager_backward, (key, *operands.proxies(), sizes), {})
        results = dict(zip((each.position for each in outgoing), get_items(tx, wrap_fx_proxy(tx, node)), strict=True))
        return TupleVariable([results.get(position, ConstantVariable.create(None)) for position in range(len(args))])

    def inline_backward(callee: Any, given: Sequence[Any], *rest: Any, **options: Any) -> VariableTracker:
        if callee.source is not None:  # Dynamo gives it none if the Function has a `setup_context`
            source = AttrSource(callee.source, "__func__") if inspect.ismethod(function) else callee.source
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        with replace(tx, "inline_user_function_return", inline):  # reading `ctx` may inline functions
            return add_op(given[next(index for index, each in enumerate(given) if each is ctx) + 1 :])

    inline = tx.inline_user_function_return
    return inline_backward


def _line_of(function: Any) -> str:
    code = inspect.unwrap(function).__code__
    return cite(code.co_filename, code.co_firstlineno)


def _sizes(tx: Any, tensor: VariableTracker) -> list[VariableTracker]:
    return get_items(tx, get_attribute(tx, tensor, "shape"))


def _gradient_of(fake: torch.Tensor, position: int) -> Gradient:
    """It is expected in the layout of its argument, unless that is expanded."""
    if fake.layout is not torch.strided or fake.is_nested:
        cause = "The backward of an autograd.Function must run in eager, and an argument is not a dense tensor."
        break_graph(UnsafeGradientError(explained(cause, "Allow a graph break.")))
    strides = [hint_of(each, unknown=0) for each in fake.stride()]
    order = sorted(range(fake.ndim), key=lambda dim: -strides[dim] if all(strides) else dim)
    return Gradient(position, fake.dtype, fake.device, tuple(order))


def _always_none(function: Any) -> set[int]:
    """The positions at which each `return` has a literal None. Any other None is an error."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return set()
    returned = [_nones_in(each.value) for each in ast.walk(tree) if isinstance(each, ast.Return)]
    return set.intersection(*returned) if returned else set()


def _nones_in(value: ast.expr | None) -> set[int]:
    items = value.elts if isinstance(value, ast.Tuple) else []
    known = next((index for index, each in enumerate(items) if isinstance(each, ast.Starred)), len(items))
    return {index for index, each in enumerate(items[:known]) if isinstance(each, ast.Constant) and each.value is None}
