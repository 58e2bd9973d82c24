"""Faults in how Dynamo traces an `autograd.Function`. No Triton is involved, but libraries of kernels meet them."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.utils._pytree as pytree
from torch._C import _storage_address
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import AutogradFunctionVariable, ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._functorch.autograd_function import DynamoAutogradFunctionTraceHelper, autograd_function_apply
from torch._functorch.vmap import _get_name
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...errors import UnsafeGradientError, explained
from ..dynamo import Handler, break_graph, type_of
from .dynamo import patch_item_through_integer

_FROM_2_14 = torch.__version__ >= "2.14"
# The lowest class of Python through which every `apply` goes. Newer versions have written `Function.apply` in C++.
_APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
OWNER_OF_APPLY = torch.autograd.function._SingleLevelFunction if _APPLY_IS_PYTHON else torch.autograd.Function
_FOREIGN_RESULT = "returns a tensor that requires grad and is no argument", "Pass it to `apply`, or detach it."


def patch_intermediate_outputs(original_collect: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Every value that the forward computes is made one more output, in case it is kept somewhere.

    If one shares memory with a real output, autograd can send that output's gradient to it, which is then lost.
    From torch 2.12 on, Dynamo asks to leave such values out, and fails if one was kept after all.
    """

    def collect_intermediate_outputs(tx: Any, tracer: Any, outputs: Sequence[Any], *rest: Any) -> list[Any]:
        if tracer.source_target != "autograd.Function":
            return original_collect(tx, tracer, outputs, *rest)
        extras = original_collect(tx, tracer, outputs)
        tensors = [each for each in outputs if each.is_tensor()]
        inputs = {id(outer.node.meta.get("example_value")): outer for outer in tracer.lifted_freevars}
        for extra in extras:
            if extra.is_tensor() and id(fake_of(extra)) in inputs:  # as after a `.contiguous()` that does nothing
                extra.triton_hop_input = inputs[id(fake_of(extra))]
        return [apart for extra in extras if (apart := _apart_from(tensors, extra, tx)) is not None]

    return collect_intermediate_outputs


def _apart_from(outputs: list[Any], extra: Any, tx: Any) -> VariableTracker | None:
    """What to output for `extra`. Its tracker is noted on the one whose result it will take."""
    if not extra.is_tensor() or not any(_share_memory(fake_of(extra), fake_of(each)) for each in outputs):
        return extra
    # As after a `.to()` that does nothing.
    same = next((each for each in outputs if fake_of(each) is fake_of(extra)), None)
    leader = same or wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "detach", (extra.as_proxy(),), {}))
    vars(leader).setdefault("triton_hop_followers", []).append(extra)
    return None if same else leader


def fake_of(variable: Any) -> torch.Tensor:
    return variable.as_proxy().node.meta["example_value"]


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    have_memory = torch._C._has_storage(one) and torch._C._has_storage(other)
    return one is other or (have_memory and _storage_address(one) == _storage_address(other))


def patch_overwrite_proxy(original_overwrite: Callable[..., None]) -> Callable[..., None]:
    """Also for a size that a later guard has fixed: it comes back as a constant, which Dynamo refuses."""

    def overwrite_tensor_vt_proxy(variables: Sequence[Any], results: Any) -> None:
        returned = zip(variables, results.items, strict=False)
        pairs = [(variable, result) for variable, result in returned if not isinstance(result, ConstantVariable)]
        original_overwrite([variable for variable, _ in pairs], type(results)([result for _, result in pairs]))
        for variable, result in pairs:
            for follower in vars(variable).pop("triton_hop_followers", ()):
                follower.proxy, follower.requires_grad = result.proxy, result.requires_grad
            if (given := vars(variable).pop("triton_hop_input", None)) is not None:
                variable.proxy = given

    return overwrite_tensor_vt_proxy


def patch_add_call(original_add: Handler) -> Handler:
    """Dynamo runs a finished forward once more, and fails if a number from `.item()` is not among its results."""

    def add_call_function(tx: Any, function: Any, args: Any, kwargs: Any, results: Any, *rest: Any) -> VariableTracker:
        if function is autograd_function_apply:
            # A float is bound only by a result that is that float, and not by one such as `int(float * 2)`.
            floats = {each.node.expr for each in pytree.tree_leaves(results) if isinstance(each, torch.SymFloat)}
            returned = floats | {each for each in free_unbacked_symbols(results) if each.is_integer}
            pending = tx.output.shape_env.pending_fresh_unbacked_symbols
            pending[:] = [each for each in pending if each in returned]
        return original_add(tx, function, args, kwargs, results, *rest)

    return add_call_function


def patch_item_of_bool(original_call: Handler) -> Handler:
    """In a forward, reads a bool as an integer. The partitioner would save the bool without the symbol behind it."""

    def call_method(tensor: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        in_function = tx.output.current_tracer.source_target == "autograd.Function"
        return (through_integer if in_function else original_call)(tensor, tx, name, args, kwargs)

    through_integer = patch_item_through_integer(original_call)
    return call_method


def patch_call_apply(original_apply: Handler) -> Handler:
    def call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if any("apply" in vars(each) for each in variable.fn_cls.__mro__ if not each.__module__.startswith("torch.")):
            refuse("has an `apply` of its own", "Move that code into a function that calls `apply`.")
        _guard_backward(variable)
        for each in (*args, *kwargs.values()):
            _refresh_requires_grad(each)
        if not torch.is_grad_enabled() or any(map(_requires_grad, (*args, *kwargs.values()))):
            return original_apply(variable, tx, args, kwargs)
        # Autograd has nothing to record. Dynamo would inline the forward with gradients on.
        set_grad_enabled = VariableTracker.build(tx, torch._C._set_grad_enabled)
        set_grad_enabled.call_function(tx, [ConstantVariable.create(False)], {})
        try:
            result = original_apply(variable, tx, args, kwargs)
        finally:
            set_grad_enabled.call_function(tx, [ConstantVariable.create(True)], {})
        if any(map(_requires_grad, outputs_of(result))):
            refuse(*_FOREIGN_RESULT)
        return result

    return call_apply


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def _guard_backward(variable: Any) -> None:
    """Dynamo guards the methods of a Function with a `setup_context` by hand, and forgets this one."""
    function = variable.fn_cls
    if (
        has_setup_context(function)
        and variable.source is not None
        and isinstance(function.backward, types.FunctionType)
    ):
        install_guard(AttrSource(variable.source, "backward").make_guard(GuardBuilder.CLOSURE_MATCH))


def patch_inline_for_name(original_inline: Handler) -> Handler:
    """`vmap(Function.apply)` asks for the method's name, for its error messages, and Dynamo may not know it."""

    def inline(tx: Any, callee: Any, args: Sequence[Any], *rest: Any, **options: Any) -> VariableTracker:
        owner = vars(args[0].realize()).get("obj") if callee.get_code() is _get_name.__code__ else None
        if isinstance(owner, AutogradFunctionVariable):
            return ConstantVariable.create("apply")
        return original_inline(tx, callee, args, *rest, **options)

    return inline


def patch_requires_grad(original_read: Handler) -> Handler:
    def method_attr_requires_grad(tensor: Any, tx: Any) -> Any:
        _refresh_requires_grad(tensor)
        return original_read(tensor, tx)

    return method_attr_requires_grad


def _refresh_requires_grad(variable: Any) -> None:
    """A write through another view can give a tensor a gradient. Its fake knows that, but its tracker does not."""
    if _requires_grad(variable):
        variable.realize().requires_grad = True


def _check_none_is_foreign(outputs: list[Any], args: Sequence[Any]) -> None:
    """Autograd would give it a new history. What a forward makes itself requires grad only if it is a view."""
    given = {id(fake_of(each)) for each in args if each.is_tensor()}
    if any(
        _requires_grad(each) and not fake_of(each)._is_view() and id(fake_of(each)) not in given for each in outputs
    ):
        refuse(*_FOREIGN_RESULT)


def _requires_grad(variable: Any) -> bool:
    return bool(variable.is_tensor() and fake_of(variable).requires_grad)


def outputs_of(result: Any) -> list[Any]:
    """As autograd counts them: to it, a list is one output that is no tensor."""
    if not issubclass(type_of(result), tuple):
        return [result]
    return list(getattr(result, "_tuple_vt", result).items)  # where torch 2.11 keeps the items of a subclass


def patch_inline_for_forward(original_inline: Handler) -> Handler:
    """Sees what a forward returns before Dynamo's helper makes a tuple of it, and so gives a list's items gradients."""
    helper = DynamoAutogradFunctionTraceHelper.fwd_trace_helper.__code__
    caller_of_forward = next(each for each in helper.co_consts if isinstance(each, types.CodeType))

    def inline(tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
        result = original_inline(tx, *args, **kwargs)
        if tx.f_code is caller_of_forward and "outs" not in tx.symbolic_locals:  # its later calls are not the forward
            _check_containers(tx, result)
        return result

    return inline


def _check_containers(tx: Any, result: VariableTracker) -> None:
    if not (result.is_tensor() or issubclass(type_of(result), tuple)):
        refuse("returns neither a tensor nor a tuple", "Return one flat tuple.")
    if any(_contains_tensor(tx, each) for each in outputs_of(result)):
        refuse("returns tensors in an object that autograd does not look into", "Return one flat tuple.")


def _contains_tensor(tx: Any, variable: Any) -> bool:
    """By the walk with which Dynamo finds a subgraph's outputs, whatever the kind of object. Integers do not count."""
    reached: list[VariableTracker] = []
    stored_attributes = {"side_effects": tx.output.side_effects} if torch.__version__ >= "2.12" else {}
    VariableTracker.visit(reached.append, variable, **stored_attributes)
    dtypes = (fake_of(each).dtype for each in reached if each.is_tensor())
    return not variable.is_tensor() and any(each.is_floating_point or each.is_complex for each in dtypes)


def patch_trace_forward(original_trace: Callable[..., Any]) -> Callable[..., Any]:
    def trace_forward_graph(variable: Any, tx: Any, ctx: Any, tracer: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if not _FROM_2_14 and _repeats([each for each in args if _requires_grad(each)]):
            refuse("is given one tensor twice", "Pass `x.view_as(x)` the second time.")
        traced = original_trace(variable, tx, ctx, tracer, args, kwargs)
        _, result, *_ = traced
        outputs = outputs_of(result)
        if _repeats([each for each in outputs if each.is_tensor()]):
            refuse("returns one tensor twice", "Return it once.")
        _check_none_is_foreign(outputs, args)
        if not _FROM_2_14 and "dirty_tensors" in tx.output.side_effects.store_attr_mutations.get(ctx, ()):
            refuse("calls `mark_dirty`", "Use torch 2.14 or later.")
        _marked_among(outputs, [each.as_proxy() for each in getattr(ctx, "dirty_tensors", None) or ()])
        if ctx.non_differentiable:
            _check_non_differentiable(ctx.non_differentiable, args, result)
            ctx.non_differentiable = _marked_among(outputs, ctx.non_differentiable)
        return traced

    return trace_forward_graph


def _repeats(tensors: list[Any]) -> bool:
    return len({each.as_proxy().node for each in tensors}) < len(tensors)


def _check_non_differentiable(marked: Sequence[torch.fx.Proxy], args: Sequence[Any], result: Any) -> None:
    """Dynamo returns a view in the place of an input, and so loses the mark."""
    inputs = {id(fake_of(each)) for each in args if each.is_tensor() and fake_of(each).is_floating_point()}
    if any(id(each.node.meta["example_value"]) in inputs for each in marked):
        refuse("marks an input as non-differentiable", "Mark and return its `detach()`.")
    if result.is_tensor():
        refuse("marks its only output as non-differentiable", "Detach the result of `apply` instead.")


def _marked_among(outputs: list[Any], marked: Sequence[torch.fx.Proxy]) -> tuple[torch.fx.Proxy, ...]:
    """Dynamo finds a marked output by its node, and then numbers it among the tensors alone."""
    fakes = {id(each.node.meta["example_value"]) for each in marked}
    found = {index: each for index, each in enumerate(outputs) if each.is_tensor() and id(fake_of(each)) in fakes}
    if not all(each.is_tensor() for each in outputs[: max(found, default=0)]):
        refuse("returns a marked tensor after something that is no tensor", "Return the tensors first.")
    return tuple(each.as_proxy() for each in found.values())


def patch_context_method(original_call: Handler) -> Handler:
    """After a graph break, a forward is compiled on its own with autograd's context, and Dynamo drops the mark."""

    def call_method(ctx: Any, tx: Any, name: str, args: Sequence[Any], kwargs: Any) -> VariableTracker:
        if name == "mark_non_differentiable" and isinstance(ctx.value, torch.autograd.function.BackwardCFunction):
            refuse("marks an output while its forward is compiled alone", "Compile the call of `apply`.")
        return original_call(ctx, tx, name, args, kwargs)

    return call_method


def refuse(what: str, remedy: str) -> NoReturn:
    cause = f"An autograd.Function {what}, and Dynamo would get its gradients wrong."
    break_graph(UnsafeGradientError(explained(cause, f"{remedy} Or allow a graph break.")))


def patch_rewritten_backward(original_rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward that reads strides Dynamo makes each gradient contiguous, also that of an output that is None."""

    def autograd_function_backward_rewritten(backward: Callable[..., Any]) -> Callable[..., Any]:
        def with_contiguous_gradients(ctx: Any, *gradients: torch.Tensor | None) -> Any:
            return backward(ctx, *[None if each is None else each.contiguous() for each in gradients])

        return with_contiguous_gradients

    return autograd_function_backward_rewritten


def read_sizes_from_inputs(module: torch.fx.GraphModule) -> None:
    """In each backward, takes a symbol from the input that holds it, and not from a gradient's stride.

    Dynamo traces a backward as if each gradient had the strides of its output, which a slice's gradient does not.
    """
    for name, body in module.named_modules():
        if name.rpartition(".")[2].startswith("bwd_body"):
            inputs = {_symbol(node): node for node in body.graph.find_nodes(op="placeholder")}
            for target in (torch.ops.aten.sym_stride.int, torch.ops.aten.sym_storage_offset.default):
                for node in body.graph.find_nodes(op="call_function", target=target):
                    if node.args[0].op == "placeholder" and _symbol(node) in inputs.keys() - {None}:
                        node.replace_all_uses_with(inputs[_symbol(node)])
            body.recompile()


def _symbol(node: torch.fx.Node) -> Any:
    value = node.meta.get("example_value")
    return value.node.expr if isinstance(value, torch.SymInt) else None
