"""Counts a launch with the formula that `register_flop_formula` has for its kernel, or else by its TTIR."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._functorch import config
from torch.fx import Node
from torch.utils.flop_counter import flop_registry
from triton.runtime.jit import JITFunction

from ..analysis.costs import Costs
from ..compat import private
from ..compat.custom_ops import op_name, triton_op_body
from ..compat.features import FLOP_COUNTS
from ..compat.frames import never_compiled
from ..description.launch import Description
from ..runtime.subclasses import is_wrapper
from ..runtime.tuning.tensors import with_views
from .costs import node_costs, op_costs
from .hop import LaunchOperator, PluginOperator, functional, layouts_in, read_launch


def has_formula(description: Description) -> bool:
    return _key_of(description.kernel.resolve(), flop_registry) is not None


def has_flops(node: Node) -> bool:
    """Whether the launch has a formula, or a known count, which may be 0."""
    return has_formula(Description.from_text(node.args[0])) or _derived_flops(node) is not None


def _derived_flops(node: Node) -> int | None:
    return None if (costs := node_costs(node)) is None else costs.flops


def counters_of(kernel: Any) -> tuple[list[Any], list[Any]]:
    """Each `FlopCounterMode` that is on: those that have a formula for this jitted function, and the others."""
    modes = () if FLOP_COUNTS.missing else private.dispatch_modes()
    counters = [each.counter for each in modes if isinstance(each, private.FlopCountingMode)]
    with_formula = [each for each in counters if _key_of(kernel, each.flop_registry) is not None]
    return with_formula, [each for each in counters if each not in with_formula]


def _key_of(kernel: Any, registry: Mapping[Any, Any]) -> JITFunction | None:
    """It goes by the Python function, since `fast_launch` makes another object of a kernel."""
    return next((each for each in registry if isinstance(each, JITFunction) and each.fn is kernel.fn), None)


def patch_counter_dispatch(original_dispatch: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, PluginOperator):
            result = op(*args, **kwargs)
            if isinstance(op, LaunchOperator):
                count_launch(mode.counter, args[0], kwargs)
            return result
        if (body := _body_to_count(mode.counter, op)) is not None:
            if pytree.tree_any_only(torch.Tensor, is_wrapper, (args, kwargs)):
                return NotImplemented  # the subclass calls the op again, on the tensors inside
            with mode:
                return body(*args, **(kwargs or {}))
        return original_dispatch(mode, op, types, args, kwargs)

    return dispatch


def _body_to_count(counter: Any, op: Any) -> Callable[..., Any] | None:
    """The function of a `triton_op`, unless the op has a formula of its own."""
    has_none = isinstance(op, private.OpOverload) and op.overloadpacket not in counter.flop_registry
    return triton_op_body(op_name(op)) if has_none else None


def count_launch(counter: Any, description: str, values: Mapping[str, Any]) -> None:
    kernel = Description.from_text(description).kernel.resolve()
    if (key := _key_of(kernel, counter.flop_registry)) is not None:
        counter._count_flops(key, None, (), _formula_arguments(key, description, values))
    else:
        count_costs(counter, kernel, op_costs(description, values))


def count_costs(counter: Any, kernel: JITFunction, costs: Costs | None) -> None:
    """Counts a launch that has no formula."""
    if costs is not None and costs.flops is not None:
        for module in set(counter.mod_tracker.parents) if costs.flops else ():
            counter.flop_counts[module][kernel] += costs.flops
    elif getattr(counter, "skip_unsupported", False):
        counter._unsupported_ops[kernel.__name__] += 1
        warnings.warn(f"The Triton kernel {kernel.__name__} has no FLOP formula, and counts as 0.", stacklevel=1)


def _formula_arguments(kernel: JITFunction, description: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of PyTorch's own op, for which users have written their formulas. We have no side table."""
    launch = with_views(dataclasses.replace(read_launch(description, values), layouts=layouts_in(values)))
    passed = launch.description.call_arguments(lambda name, _: launch.operands[name]).by_name(kernel)
    defaults = {each.name: each.default for each in kernel.params if each.has_default}
    return {
        "kernel_idx": None,
        "constant_args_idx": None,
        "grid": [tuple(launch.grid[start : start + 3]) for start in range(0, len(launch.grid), 3)],
        "tma_descriptor_metadata": launch.descriptors,
        "kwargs": {name: value for name, value in {**defaults, **passed}.items() if name in kernel.arg_names},
    }


def patch_countable(original_countable: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Our ops stay out of `flop_registry`, because Inductor benchmarks the ops in there on random inputs."""

    def countable_fx(node: Node) -> bool:
        if isinstance(node.target, LaunchOperator):
            return has_formula(Description.from_text(node.args[0])) or bool(_derived_flops(node))
        return original_countable(node)

    return countable_fx


def patch_is_costly(original_is_costly: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Under a memory budget the partitioner recomputes an op as if for free, unless this has it weigh the op's cost."""

    def is_non_builtin_to_include(node: Node) -> bool:
        if node.target is not functional:
            return original_is_costly(node)
        if config.is_non_builtin_to_include or has_formula(Description.from_text(node.args[0])):
            return True
        # That estimator would run the kernel on uninitialized memory, from which it may take indices.
        return config.activation_memory_budget_runtime_estimator != "profile" and bool(_derived_flops(node))

    return is_non_builtin_to_include
