"""What Dynamo gets wrong about the gradients and the context that a Function's backward is given."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.variables import ConstantVariable, VariableTracker

from ...utils.patching import replace
from .autograd_function import fake_of, outputs_of, refuse


def patch_trace_backward(original_trace: Callable[..., Any]) -> Callable[..., Any]:
    def trace_backward_graph(variable: Any, tx: Any, ctx: Any, tracer: Any, result: Any, *rest: Any) -> Any:
        outputs, before = outputs_of(result), attributes_of(tx, ctx)
        differentiable = [each for each in outputs if _is_differentiable(each, ctx)]
        is_materialized = "materialize_grads" not in before or before["materialize_grads"].as_python_constant()
        if not is_materialized and len(differentiable) > 1:
            refuse("may be given None for one of several gradients", "Drop `set_materialize_grads(False)`.")
        for each in differentiable:  # as the backward finds one that was saved
            each.requires_grad = True
        absent = [not is_materialized and not any(each is other for other in differentiable) for each in outputs]
        earlier = len(getattr(tx.output, "local_generators", []))
        with replace(tx, "inline_user_function_return", _calling_backward(tx.inline_user_function_return, absent)):
            traced = original_trace(variable, tx, ctx, tracer, result, *rest)
        generators = getattr(tx.output, "local_generators", [])
        generators[earlier:] = itertools.filterfalse(_was_abandoned, generators[earlier:])
        return traced

    return trace_backward_graph


def _was_abandoned(generator: Any) -> bool:
    """Dynamo may give up a first attempt at a backward within a generator. From 2.16 on, it fails to close that."""
    return getattr(getattr(generator.inline_tracer, "frame_state", None), "name", None) == "FRAME_EXECUTING"


def attributes_of(tx: Any, ctx: Any) -> dict[str, Any]:
    return tx.output.side_effects.store_attr_mutations.get(ctx, {})


def _is_differentiable(output: Any, ctx: Any) -> bool:
    if not output.is_tensor() or any(output.as_proxy() is each for each in ctx.non_differentiable or ()):
        return False
    return fake_of(output).is_floating_point() or fake_of(output).is_complex()


def _calling_backward(inline: Callable[..., VariableTracker], absent: list[bool]) -> Callable[..., VariableTracker]:
    def inline_backward(backward: Any, args: Sequence[Any], *rest: Any, **options: Any) -> VariableTracker:
        start = len(args) - len(absent)
        gradients = [
            ConstantVariable.create(None) if no else each for each, no in zip(args[start:], absent, strict=True)
        ]
        versions = [(fake_of(each), fake_of(each)._version) for each in gradients if each.is_tensor()]
        result = inline(backward, [*args[:start], *gradients], *rest, **options)
        if any(fake._version != version for fake, version in versions):
            refuse("changes its incoming gradient with an in-place op", "Use the op that returns a new tensor.")
        return result

    return inline_backward
