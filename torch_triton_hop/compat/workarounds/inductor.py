"""Faults of Inductor that launches would expose, and what differs between its versions."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch._inductor.codegen import wrapper
from torch._inductor.dependencies import MemoryDep, StarDep, WeakDep
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import FakeTensorUpdater

from ...utils.patching import replace
from ..compile_notes import compile_notes


def builds_twice(graph: Any) -> bool:
    """Whether AOTInductor also builds the C++ as a Python extension, to tune its kernels. It can from 2.14 on."""
    return getattr(graph, "is_dual_wrapper_mode", False)


def tracks_provenance() -> bool:
    """Newer versions have other options that turn it on."""
    config = torch._inductor.config
    return bool(
        getattr(config, "effective_provenance_tracking_level", lambda: config.trace.provenance_tracking_level)()
    )


def reinplace_ops(module: torch.fx.GraphModule) -> None:
    """Runs Inductor's re-inplacing alone. Its helper takes the graph in older versions, and later the module."""
    takes_graph = "graph" in inspect.signature(FakeTensorUpdater).parameters
    reinplace.reinplace_inplaceable_ops(FakeTensorUpdater(module.graph if takes_graph else module), module.graph)


def no_inplace_index_put_on_retyped_views() -> contextlib.AbstractContextManager[None]:
    """Inductor would make an `index_put` in place even on a view of another dtype, and add in the base's dtype."""
    op, rules = torch.ops.aten.index_put.default, reinplace.inplaceable_ops

    def check(node: torch.fx.Node) -> bool:
        view = node.args[0]
        while view.target is not torch.ops.aten.view.dtype and getattr(view.target, "is_view", False):
            view = view.args[0]
        return view.target is not torch.ops.aten.view.dtype and rules[op].extra_check(node)

    return replace(reinplace, "inplaceable_ops", {**rules, op: dataclasses.replace(rules[op], extra_check=check)})


def separate_results_of_regions(module: torch.fx.GraphModule) -> None:
    """A partitioned region may return what it was given, to save it. Inductor would reuse that memory meanwhile."""
    for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        region = getattr(module, call.args[0].target).graph
        inputs = region.find_nodes(op="placeholder")
        given = dict(zip(inputs, call.args[2:], strict=True))
        for user in [each for each in call.users if each.target is operator.getitem]:
            result = region.output_node().args[0][user.args[1]]
            if _viewed(result) in given and isinstance(result.meta.get("val"), torch.Tensor):
                with module.graph.inserting_before(user):
                    user.replace_all_uses_with(_in_caller(module.graph, result, given))
                module.graph.erase_node(user)


def _viewed(node: Any) -> Any:
    while getattr(getattr(node, "target", None), "is_view", False):
        node = node.args[0]
    return node


def _in_caller(graph: torch.fx.Graph, node: torch.fx.Node, given: dict[torch.fx.Node, Any]) -> Any:
    return given[node] if node in given else graph.node_copy(node, lambda each: _in_caller(graph, each, given))


def patch_fusable_weak_dep(original_fusable: Callable[..., bool]) -> Callable[..., bool]:
    """Keeps a read from being fused with a write to other elements of the same buffer.

    Before 2.16 the scheduler looks for such reads under the buffer's first name only. A buffer that has been
    mutated once has another, so `kernel(x); x.copy_(x.flip(0))` would overwrite what it has yet to read.
    """

    def fusable_weak_dep(scheduler: Any, dependency: WeakDep, reader: Any, writer: Any) -> bool:
        if not original_fusable(scheduler, dependency, reader, writer):
            return False
        first_names = scheduler.mutation_real_name
        (write,) = (each for each in writer.read_writes.writes if each.name == dependency.mutating_buf)
        return all(
            isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
            for read in reader.read_writes.reads
            if not isinstance(read, WeakDep) and first_names.get(read.name) == first_names[write.name]
        )

    return fusable_weak_dep


def patch_placeholder_for_bools(original_placeholder: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a backward graph have a symbolic bool for an input, which Inductor refuses before 2.16.

    One is saved when forward and backward launches share it. Its symbols are saved too, so the backward can work it out
    again.
    """

    def placeholder(graph: Any, *args: Any, **kwargs: Any) -> Any:
        value = original_placeholder(graph, *args, **kwargs)
        if graph.is_backward and isinstance(value, Boolean) and not isinstance(value, sympy.Expr):
            graph.graph_inputs[graph.graph_input_names[-1]] = sympy.S.Zero
        return value

    return placeholder


def patch_subgraph_lowering(original_init: Callable[..., None]) -> Callable[..., None]:
    """A backward may overwrite some of its inputs. Before 2.15 a subgraph takes their positions for its own inputs'."""

    def init(graph: Any, *args: Any, **kwargs: Any) -> None:
        original_init(graph, *args, **kwargs)
        if compile_notes().has_launches:
            graph.bw_donated_idxs = None

    return init


def patch_recompute_body(original_recompute: Callable[..., None]) -> Callable[..., None]:
    """The CPU backend reshapes a loop to fuse it. Before 2.14 the loop then forgets the writes that it must follow."""

    def recompute_size_and_body(node: Any, *args: Any, **kwargs: Any) -> None:
        added = [each for each in node.read_writes.reads if isinstance(each, StarDep | WeakDep)]
        original_recompute(node, *args, **kwargs)
        if added or node.mutation_renames:
            reads = functools.reduce(type(node.read_writes).with_read, added, node.read_writes)
            node.set_read_writes(reads.rename(node.mutation_renames))

    return recompute_size_and_body


def has_streams_or_pools(scheduler: Any) -> bool:
    """Whether the graph's nodes are on several streams or memory pools, which torch 2.11 cannot express."""
    return getattr(scheduler, "_multi_stream_nodes", False) or getattr(scheduler, "_mempool_nodes", False)


def may_use_other_libdevice() -> bool:
    """Whether Inductor links its kernels with the CUDA toolkit's libdevice, which torch 2.11 never does."""
    config = torch._inductor.config
    uses_toolkits = getattr(config.eager_numerics, "use_pytorch_libdevice", None)
    return uses_toolkits is not None and (uses_toolkits or config.emulate_precision_casts)


def size_assertion_lines() -> list[type]:
    """The lines of a wrapper that check an input just before its first use. Older versions check all at the start."""
    names = "AssertSizeStrideLine", "GroupedAssertSizeStrideLine"
    return [getattr(wrapper, name) for name in names if hasattr(wrapper, name)]
